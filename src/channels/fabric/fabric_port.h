// One reliable endpoint of libfabric, with the objects around it.
#pragma once

#include <vector>

#include "base/memory.h"
#include "channels/fabric/fabric_library.h"

namespace collectives::detail {

/// One thread at a time may call it, or destroy its memory. Failures throw.
class FabricPort {
 public:
  /// Memory that messages can be sent from and received into. Forked children do not get it, so a fork
  /// cannot move pages that a card has pinned.
  struct Memory {
    Mapping mapping;
    FabricObject<fid_mr> region;
  };

  /// Stands for an operation, and stays in place until it is complete.
  struct Operation {
    /// The provider's to use. It comes first, since its address is what libfabric hands back.
    fi_context2 context{};
    /// Null for a receive.
    void* sender = nullptr;
    std::size_t slot = 0;
  };

  struct Completion {
    Operation* operation = nullptr;
    std::size_t received_bytes = 0;
    /// Zero, or one of libfabric's error numbers.
    int error = 0;
  };

  explicit FabricPort(const std::string& local_address);

  /// Ends all operations. Only then may the memory of an unfinished one go.
  void close() noexcept { endpoint_.reset(); }

  const std::string& address() const noexcept { return address_; }
  bool has_sockets() const { return uses_sockets(*info_); }
  fi_addr_t add_peer(const std::string& address);
  Memory register_memory(std::size_t bytes);

  /// These return false if the provider cannot take the operation now, as while it connects.
  bool send(const Memory& memory, Bytes message, fi_addr_t peer, Operation& operation);
  bool receive(const Memory& memory, MutableBytes room, Operation& operation);

  /// Drives the provider, and replaces `completions` with some of what has finished.
  void progress(std::vector<Completion>& completions);
  /// What becomes readable when progress() has work. It is negative if the provider has no such descriptor.
  int descriptor() const noexcept { return descriptor_; }
  /// Returns false if progress() has work already, which the descriptor may not show.
  bool prepare_to_sleep();

 private:
  void open_queue();

  FabricInfo info_;
  FabricObject<fid_fabric> fabric_;
  FabricObject<fid_domain> domain_;
  FabricObject<fid_cq> queue_;
  FabricObject<fid_av> peers_;
  FabricObject<fid_ep> endpoint_;
  std::string address_;
  int descriptor_ = -1;
  std::uint64_t next_key_ = 0;
};

}  // namespace collectives::detail
