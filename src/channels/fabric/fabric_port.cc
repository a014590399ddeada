#include "channels/fabric/fabric_port.h"

#include <array>

#include "base/errors.h"
#include "base/thread.h"

namespace collectives::detail {
namespace {

/// Calls one of libfabric's functions that end in a place for the new object, and a context.
template <class Object, class Open, class... Arguments>
void open_fabric_object(FabricObject<Object>& owner, std::string_view action, Open open,
                        Arguments... arguments) {
  Object* object = nullptr;
  check_fabric(open(arguments..., &object, nullptr), action);
  owner.reset(object);
}

bool was_posted(ssize_t result, std::string_view action) {
  if (result == -FI_EAGAIN) return false;
  check_fabric(result, action);
  return true;
}

}  // namespace

FabricPort::FabricPort(const std::string& local_address) : info_(choose_fabric_provider(local_address)) {
  const SignalsBlocked blocked;  // for any thread that the provider starts
  open_fabric_object(fabric_, "open a fabric", libfabric().fi_fabric, info_->fabric_attr);
  open_fabric_object(domain_, "open a domain", fi_domain, fabric_.get(), info_.get());
  open_queue();
  fi_av_attr table{};
  open_fabric_object(peers_, "open an address vector", fi_av_open, domain_.get(), &table);
  open_fabric_object(endpoint_, "open an endpoint", fi_endpoint, domain_.get(), info_.get());
  check_fabric(fi_ep_bind(endpoint_.get(), &peers_->fid, 0), "bind an address vector");
  check_fabric(fi_ep_bind(endpoint_.get(), &queue_->fid, FI_TRANSMIT | FI_RECV), "bind a completion queue");
  check_fabric(fi_enable(endpoint_.get()), "enable an endpoint");

  std::array<char, 256> name{};
  std::size_t length = name.size();
  check_fabric(fi_getname(&endpoint_->fid, name.data(), &length), "name an endpoint");
  address_.assign(name.data(), length);
}

void FabricPort::open_queue() {
  fi_cq_attr attributes{};
  attributes.format = FI_CQ_FORMAT_MSG;
  attributes.wait_obj = FI_WAIT_FD;
  fid_cq* queue = nullptr;
  if (fi_cq_open(domain_.get(), &attributes, &queue, nullptr) == 0) {
    queue_.reset(queue);
    if (fi_control(&queue_->fid, FI_GETWAIT, &descriptor_) != 0) descriptor_ = -1;
    return;
  }
  attributes.wait_obj = FI_WAIT_NONE;
  open_fabric_object(queue_, "open a completion queue", fi_cq_open, domain_.get(), &attributes);
}

fi_addr_t FabricPort::add_peer(const std::string& address) {
  // The provider reads as many bytes as its own addresses have.
  if (info_->addr_format != FI_ADDR_STR && address.size() != address_.size()) {
    throw_invalid(
        "the peer's address does not fit libfabric's provider {}; give all ranks the same FI_PROVIDER",
        info_->fabric_attr->prov_name);
  }
  fi_addr_t peer = FI_ADDR_NOTAVAIL;
  const int added = fi_av_insert(peers_.get(), address.c_str(), 1, &peer, 0, nullptr);
  check_fabric(added == 0 ? -FI_EADDRNOTAVAIL : added, "take the peer's address");
  return peer;
}

FabricPort::Memory FabricPort::register_memory(std::size_t bytes) {
  Memory memory{.mapping = Mapping(make_memory_file(bytes), bytes), .region = nullptr};
  // The region allows no remote access, so its key is never used. It only has to be unique.
  open_fabric_object(memory.region, "register memory, which `ulimit -l` may limit", fi_mr_reg, domain_.get(),
                     memory.mapping.data(), bytes, std::uint64_t{FI_SEND | FI_RECV}, std::uint64_t{0},
                     next_key_++, std::uint64_t{0});
  if ((info_->domain_attr->mr_mode & FI_MR_ENDPOINT) != 0) {
    check_fabric(fi_mr_bind(memory.region.get(), &endpoint_->fid, 0), "bind registered memory");
    check_fabric(fi_mr_enable(memory.region.get()), "enable registered memory");
  }
  return memory;
}

bool FabricPort::send(const Memory& memory, Bytes message, fi_addr_t peer, Operation& operation) {
  return was_posted(fi_send(endpoint_.get(), message.data(), message.size(), fi_mr_desc(memory.region.get()),
                            peer, &operation),
                    "send");
}

bool FabricPort::receive(const Memory& memory, MutableBytes room, Operation& operation) {
  return was_posted(fi_recv(endpoint_.get(), room.data(), room.size(), fi_mr_desc(memory.region.get()),
                            FI_ADDR_UNSPEC, &operation),
                    "receive");
}

void FabricPort::progress(std::vector<Completion>& completions) {
  completions.clear();
  std::array<fi_cq_msg_entry, 32> entries{};
  const ssize_t count = fi_cq_read(queue_.get(), entries.data(), entries.size());
  if (count == -FI_EAVAIL) {
    fi_cq_err_entry failure{};
    if (fi_cq_readerr(queue_.get(), &failure, 0) != 1 || failure.op_context == nullptr) return;
    completions.push_back({.operation = static_cast<Operation*>(failure.op_context),
                           .error = failure.err != 0 ? failure.err : FI_EOTHER});
  } else if (was_posted(count, "read its completion queue")) {
    for (const fi_cq_msg_entry& entry : std::span(entries).first(static_cast<std::size_t>(count)))
      completions.push_back(
          {.operation = static_cast<Operation*>(entry.op_context), .received_bytes = entry.len});
  }
}

bool FabricPort::prepare_to_sleep() {
  fid* queue = &queue_->fid;
  return descriptor_ < 0 || fi_trywait(fabric_.get(), &queue, 1) != -FI_EAGAIN;
}

}  // namespace collectives::detail
