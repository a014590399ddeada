// Takes the place of gpu_platform.cc in a build without NCCL's header.
#include "base/errors.h"
#include "sweep/gpu_platform.h"

namespace collectives::bench {

std::unique_ptr<Platform> make_gpu_platform(GroupCoordinator& /*world*/, bool /*with_bare*/) {
  detail::throw_error(ErrorCode::unavailable, "the benchmark was built without NCCL");
}

}  // namespace collectives::bench
