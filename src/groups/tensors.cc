// A dictionary travels as a byte string that lists its tensors, then as one message for each that is not
// empty.
#include <collectives/tensor.h>
#include <fmt/format.h>

#include <new>

#include "base/text.h"
#include "base/wire.h"
#include "call/validate.h"
#include "cuda/runtime.h"
#include "groups/byte_strings.h"

namespace collectives {
namespace detail {
namespace {

/// The number of elements, or nullopt if a size is negative or the product overflows.
std::optional<std::size_t> count_of(const std::vector<std::int64_t>& shape) {
  if (std::ranges::any_of(shape, [](std::int64_t size) { return size < 0; })) return std::nullopt;
  if (std::ranges::count(shape, 0) != 0) return 0;
  std::size_t count = 1;
  for (const std::int64_t size : shape) {
    if (__builtin_mul_overflow(count, static_cast<std::size_t>(size), &count)) return std::nullopt;
  }
  return count;
}

/// Empty if the tensor can be sent.
std::string find_fault(const Tensor& tensor, Device own_device) {
  if (count_of(tensor.shape) != tensor.data.count()) {
    return fmt::format("its shape is [{}], but the sizes must be 0 or more and multiply to its {} elements",
                       fmt::join(tensor.shape, ", "), tensor.data.count());
  }
  if (const Device device = tensor.data.device(); device.is_cuda() && device != own_device) {
    return fmt::format("it is on CUDA device {}, but must be on the CPU{}", device.index(),
                       own_device.is_cpu() ? ", since the group has no GPU"
                                           : fmt::format(" or on CUDA device {}", own_device.index()));
  }
  try {
    validate(Transfer::send(tensor.data, 0), 1);
  } catch (const Error& error) {
    return error.what();
  }
  return {};
}

/// Starts with why the dictionary is refused, if it is, so that its receivers are refused too.
std::string make_manifest(const TensorDict& tensors, Device own_device) {
  WireWriter manifest;
  manifest.put(std::string_view());
  for (const auto& [name, tensor] : tensors) {
    if (const std::string fault = find_fault(tensor, own_device); !fault.empty()) {
      return encode(fmt::format("cannot send the tensor {}: {}", quote(name), fault));
    }
    manifest.put(name).put(tensor.shape).put(tensor.data.type());
    manifest.put(static_cast<char>(tensor.data.device().is_cuda()));
  }
  return manifest.take();
}

std::shared_ptr<void> allocate_by_default(const TensorSpec& spec, Stream stream) {
  if (spec.device.is_cuda()) {
    const CudaInstallation& installed = load_cuda();
    if (installed.cuda == nullptr) throw Error(ErrorCode::unavailable, installed.problem);
    if (spec.size_bytes == 0) return nullptr;
    const DeviceScope scope(*installed.cuda, spec.device.index());
    return installed.cuda->allocate(spec.size_bytes, stream, stream);
  }
  static constexpr std::align_val_t cache_line{64};
  return {::operator new(spec.size_bytes, cache_line),
          [](void* data) { ::operator delete(data, cache_line); }};
}

Tensor make_tensor(const TensorSpec& spec, const TensorAllocator& allocate, Stream stream) {
  std::shared_ptr<void> memory = allocate ? allocate(spec) : allocate_by_default(spec, stream);
  const Buffer data(memory.get(), spec.size_bytes / size_of(spec.type), spec.type, spec.device);
  Tensor tensor{data, spec.shape, std::move(memory)};
  if (const std::string fault = find_fault(tensor, spec.device); !fault.empty()) {
    throw_invalid("the allocator's memory for the tensor {} cannot be used: {}", quote(spec.name), fault);
  }
  return tensor;
}

/// One rank's part in moving a dictionary.
struct Shipment {
  GroupCoordinator& group;
  std::string_view call;
  OpKind step;
  int sender;
  /// Sends or receives one payload.
  std::function<void(ProcessGroup&, Buffer)> move;

  /// Returns a reader of the manifest's tensors.
  WireReader open(std::string_view manifest) const {
    WireReader reader(manifest);
    const auto refusal = reader.get<std::string>();
    if (refusal.empty()) return reader;
    throw Error(ErrorCode::invalid_argument,
                fmt::format("invalid argument in {}, {}: rank {} {}",
                            Access::cpu_group_of(group).team().label(), call, sender, refusal),
                {group.ranks()[sender]});
  }

  void carry(bool sent_from_cuda, Buffer data) const {
    if (data.count() != 0) move(sent_from_cuda ? group.device_group() : group.cpu_group(), data);
  }

  void send(std::string_view manifest, const TensorDict& tensors) const {
    open(manifest);
    finish_or_fail(group, step, [&] {
      for (const auto& [name, tensor] : tensors) carry(tensor.data.device().is_cuda(), tensor.data);
    });
  }

  TensorDict receive(std::string_view manifest, const TensorAllocator& allocate, Stream stream) const {
    WireReader reader = open(manifest);
    TensorDict tensors;
    std::exception_ptr no_memory;
    finish_or_fail(group, step, [&] {
      while (!reader.done()) {
        TensorSpec spec{.name = reader.get<std::string>(),
                        .shape = reader.get<std::vector<std::int64_t>>(),
                        .type = reader.get<DataType>()};
        const bool sent_from_cuda = reader.get<char>() != 0;
        spec.device = sent_from_cuda ? group.device() : Device::cpu();
        spec.size_bytes = count_of(spec.shape).value_or(0) * size_of(spec.type);
        Tensor tensor;
        try {
          if (!no_memory) tensor = make_tensor(spec, allocate, stream);
        } catch (...) {
          no_memory = std::current_exception();
        }
        if (no_memory) {
          // The sender goes on regardless, so the rest is taken into scratch memory to stay in step.
          spec.device = Device::cpu();
          tensor = make_tensor(spec, {}, stream);
        }
        carry(sent_from_cuda, tensor.data);
        if (!no_memory) tensors.set(spec.name, std::move(tensor));
      }
    });
    if (no_memory) std::rethrow_exception(no_memory);
    return tensors;
  }
};

}  // namespace
}  // namespace detail

using detail::ByteStringKind;
using detail::OpKind;
using detail::Shipment;

void TensorDict::set(std::string_view name, Tensor tensor) {
  if (const auto found = std::ranges::find(entries_, name, &Entry::first); found != entries_.end()) {
    found->second = std::move(tensor);
  } else {
    entries_.emplace_back(name, std::move(tensor));
  }
}

const Tensor& TensorDict::at(std::string_view name) const {
  if (const auto found = std::ranges::find(entries_, name, &Entry::first); found != end())
    return found->second;
  std::vector<std::string> names;
  names.reserve(size());
  for (const Entry& entry : entries_) names.push_back(detail::quote(entry.first));
  detail::throw_invalid("there is no tensor named {} among {{{}}}", detail::quote(name),
                        fmt::join(names, ", "));
}

bool TensorDict::contains(std::string_view name) const noexcept {
  return std::ranges::find(entries_, name, &Entry::first) != end();
}

TensorDict GroupCoordinator::broadcast_tensors(const TensorDict& tensors, int root,
                                               const TensorAllocator& allocate, const CallOptions& options) {
  const auto turn = detail::Access::take_turn(*this, OpKind::broadcast, options);
  const std::string manifest =
      broadcast_byte_string(*this, ByteStringKind::broadcast_tensors,
                            rank() == root ? detail::make_manifest(tensors, device()) : "", root, options);
  const Shipment shipment{*this, "broadcast_tensors", OpKind::broadcast, root,
                          [&](ProcessGroup& over, Buffer data) { over.broadcast(data, root, options); }};
  if (rank() != root) return shipment.receive(manifest, allocate, options.stream);
  shipment.send(manifest, tensors);
  return tensors;
}

void GroupCoordinator::send_tensors(const TensorDict& tensors, int peer, const CallOptions& options) {
  const auto turn = detail::Access::take_turn(*this, OpKind::send, options);
  const std::string manifest = detail::make_manifest(tensors, device());
  send_byte_string(*this, ByteStringKind::send_tensors, manifest, peer, 0, options);
  const Shipment shipment{*this, "send_tensors", OpKind::send, rank(),
                          [&](ProcessGroup& over, Buffer data) { over.send(data, peer, 0, options); }};
  shipment.send(manifest, tensors);
}

TensorDict GroupCoordinator::recv_tensors(int peer, const TensorAllocator& allocate,
                                          const CallOptions& options) {
  const auto turn = detail::Access::take_turn(*this, OpKind::recv, options);
  const Shipment shipment{*this, "recv_tensors", OpKind::recv, peer,
                          [&](ProcessGroup& over, Buffer data) { over.recv(data, peer, 0, options); }};
  return shipment.receive(receive_byte_string(*this, ByteStringKind::send_tensors, peer, 0, options),
                          allocate, options.stream);
}

}  // namespace collectives
