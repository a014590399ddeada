#include "channels/fabric/fabric_library.h"

#include <array>
#include <csignal>

#include "base/config.h"
#include "base/errors.h"
#include "base/thread.h"

namespace collectives::detail {
namespace {

/// Puts back the signal handlers that were changed in a scope. Intel's PSM libraries, which libfabric links
/// to, take SIGSEGV, SIGINT, SIGTERM and others when they are loaded.
class SignalHandlersKept {
 public:
  SignalHandlersKept() noexcept {
    for (int signal = 1; signal < standard_signals; ++signal) ::sigaction(signal, nullptr, &saved_[signal]);
  }
  SignalHandlersKept(const SignalHandlersKept&) = delete;
  SignalHandlersKept& operator=(const SignalHandlersKept&) = delete;
  ~SignalHandlersKept() {
    for (int signal = 1; signal < standard_signals; ++signal) {
      struct sigaction now{};
      ::sigaction(signal, nullptr, &now);
      if (now.sa_handler != saved_[signal].sa_handler) ::sigaction(signal, &saved_[signal], nullptr);
    }
  }

 private:
  static constexpr int standard_signals = 32;

  std::array<struct sigaction, standard_signals> saved_{};
};

/// The providers that fit, best first. A null `local_address` means any.
FabricInfo list_fabric_providers(const Libfabric& api, const char* local_address) {
  const FabricInfo hints(api.fi_dupinfo(nullptr), api.fi_freeinfo);
  if (!hints) throw std::bad_alloc();
  hints->caps = FI_MSG | FI_REMOTE_COMM;
  hints->mode = FI_CONTEXT | FI_CONTEXT2;
  hints->ep_attr->type = FI_EP_RDM;
  hints->ep_attr->max_msg_size = fabric_message_bytes;
  hints->domain_attr->threading = FI_THREAD_DOMAIN;
  hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
  hints->domain_attr->mr_mode =
      FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
  fi_info* found = nullptr;
  const std::uint64_t flags = local_address == nullptr ? 0 : FI_SOURCE | FI_NUMERICHOST;
  if (api.fi_getinfo(FI_VERSION(1, 9), local_address, nullptr, flags, hints.get(), &found) != 0)
    found = nullptr;
  return {found, api.fi_freeinfo};
}

std::string no_fabric_provider(std::string_view where) {
  const auto chosen = environment_variable("FI_PROVIDER");
  return fmt::format(
      "libfabric has no provider of reliable messages between hosts{}{}; `fi_info -t FI_EP_RDM` lists "
      "what it has",
      where, chosen ? fmt::format(" that FI_PROVIDER=\"{}\" allows", *chosen) : "");
}

const Libfabric* load_libfabric() {
  // Providers may start threads, and a signal that came now would meet their handlers.
  const SignalsBlocked blocked;
  const SignalHandlersKept kept;
  auto* const api = new Libfabric{.library = open_system_library("libfabric.so.1")};
  std::string& problem = api->library.problem;
  if (!problem.empty()) {
    problem =
        fmt::format("cannot load libfabric: {}; install it, as Debian's package libfabric1 does", problem);
  } else if (!list_fabric_providers(*api, nullptr)) {
    problem = no_fabric_provider("");
  }
  return api;
}

}  // namespace

const Libfabric& libfabric() {
  // Never destroyed: a group held in a static variable may outlive every other static.
  static const Libfabric* const api = load_libfabric();
  return *api;
}

FabricInfo choose_fabric_provider(const std::string& local_address) {
  const Libfabric& api = libfabric();
  if (FabricInfo bound = list_fabric_providers(api, local_address.c_str())) return bound;
  const FabricInfo all = list_fabric_providers(api, nullptr);
  for (const fi_info* info = all.get(); info != nullptr; info = info->next) {
    // Sockets must stay on the network that the job was given.
    if (!uses_sockets(*info)) return {api.fi_dupinfo(info), api.fi_freeinfo};
  }
  throw Error(ErrorCode::unavailable, no_fabric_provider(" at " + local_address));
}

bool uses_sockets(const fi_info& info) {
  const std::string_view name = info.fabric_attr->prov_name;
  const std::string_view core = name.substr(0, name.find(';'));
  return core == "tcp" || core == "net" || core == "sockets" || core == "udp";
}

void check_fabric(ssize_t result, std::string_view action) {
  if (result >= 0) return;
  throw_error(ErrorCode::system, "libfabric cannot {}: {}", action,
              libfabric().fi_strerror(static_cast<int>(-result)));
}

}  // namespace collectives::detail
