// Loading libfabric, and choosing one of its providers.
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>

#include <memory>
#include <string_view>

#include "base/shared_library.h"
#include "base/sizes.h"

namespace collectives::detail {

/// The longest message, which RxM still sends at once, without a rendezvous.
inline constexpr std::size_t fabric_message_bytes = 16 * kib;

/// The few functions that libfabric exports. The rest are inline, and call through its objects.
struct Libfabric {
  /// Its problem also says when there is no provider that fits.
  SharedLibrary library;
  COLLECTIVES_IMPORT(fi_getinfo);
  COLLECTIVES_IMPORT(fi_dupinfo);
  COLLECTIVES_IMPORT(fi_freeinfo);
  COLLECTIVES_IMPORT(fi_fabric);
  COLLECTIVES_IMPORT(fi_strerror);
};

/// Loads it on the first call.
const Libfabric& libfabric();

using FabricInfo = std::unique_ptr<fi_info, void (*)(fi_info*)>;

/// The provider that libfabric prefers for the numeric `local_address`. Failing that, one whose card has
/// another address or none. Throws `unavailable` if there is neither.
FabricInfo choose_fabric_provider(const std::string& local_address);

/// Whether the provider carries messages over the kernel's sockets.
bool uses_sockets(const fi_info& info);

/// Throws ErrorCode::system if `result` is one of libfabric's negative error numbers.
void check_fabric(ssize_t result, std::string_view action);

struct CloseFabricObject {
  template <class Object>
  void operator()(Object* object) const noexcept {
    fi_close(&object->fid);
  }
};

template <class Object>
using FabricObject = std::unique_ptr<Object, CloseFabricObject>;

}  // namespace collectives::detail
