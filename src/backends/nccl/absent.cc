// Takes the place of this folder in a build without NCCL's header.
#include "backends/nccl/nccl_backend.h"

namespace collectives::detail {

const SharedLibrary& load_nccl() {
  static const SharedLibrary none{.problem = "the library was built without NCCL"};
  return none;
}

std::unique_ptr<Backend> make_nccl_backend(Device /*device*/, Watch& watch) {
  watch.fail({.code = ErrorCode::unavailable, .cause = load_nccl().problem});
}

}  // namespace collectives::detail
