#include "pipeline/packet.h"

#include <cstring>
#include <new>
#include <stdexcept>

#include "base/errors.h"
#include "base/memory.h"
#include "base/sizes.h"

namespace collectives::detail {
namespace {

/// What CUDA's allocator gives, and so what kernels may count on.
constexpr std::size_t tensor_alignment = 256;
constexpr std::size_t manifest_alignment = alignof(std::max_align_t);

/// A record is followed by the shape and, unless they are in the payload, by the elements.
struct TensorRecord {
  std::uint64_t count;
  std::uint64_t payload_offset;
  std::uint32_t dimensions;
  std::uint16_t type;
  std::uint16_t in_payload;
};

}  // namespace

Packet::Packet(const StageStreams& streams, bool is_result)
    : streams_(streams), device_(is_result ? Device::cpu() : streams.device()), manifest_(envelope_bytes) {}

bool Packet::goes_in_payload(const Tensor& tensor) const {
  const Device device = tensor.data.device();
  if (device == streams_.device()) return true;
  if (device.is_cpu() || tensor.data.count() == 0) return false;
  throw_invalid(
      "a tensor is on CUDA device {}, but this stage is on {}", device.index(),
      streams_.device().is_cpu() ? "the CPU" : fmt::format("CUDA device {}", streams_.device().index()));
}

void Packet::append(const void* data, std::size_t bytes) {
  const std::size_t at = header_.manifest_bytes;
  header_.manifest_bytes = round_up(at + bytes, manifest_alignment);
  if (manifest_.size() < header_.manifest_bytes) manifest_.resize(header_.manifest_bytes);
  copy_bytes(manifest_.data() + at, {static_cast<const std::byte*>(data), bytes});
}

void Packet::describe(const Tensor& tensor, bool in_payload) {
  const TensorRecord record{tensor.data.count(), round_up(header_.payload_bytes, tensor_alignment),
                            static_cast<std::uint32_t>(tensor.shape.size()),
                            static_cast<std::uint16_t>(tensor.data.type()), in_payload};
  append(&record, sizeof record);
  append(tensor.shape.data(), tensor.shape.size() * sizeof(std::int64_t));
  if (in_payload) {
    header_.payload_bytes = record.payload_offset + tensor.data.size_bytes();
  } else {
    append(tensor.data.data(), tensor.data.size_bytes());
  }
}

void Packet::pack(const PacketLabel& label, const pipeline::Tensors& tensors,
                  const pipeline::Tensors& parameters) {
  header_ = {label, round_up(sizeof header_, manifest_alignment), 0,
             static_cast<std::uint32_t>(tensors.size()), static_cast<std::uint32_t>(parameters.size())};
  for (const Tensor& tensor : tensors) describe(tensor, goes_in_payload(tensor));
  for (const Tensor& parameter : parameters) describe(parameter, false);
  std::memcpy(manifest_.data(), &header_, sizeof header_);
  if (header_.payload_bytes == 0) return;

  const Stream stream = streams_.current();
  reserve_payload(stream);
  acquire(stream);
  std::size_t end = 0;
  for (const Tensor& tensor : tensors) {
    if (!goes_in_payload(tensor)) continue;
    const std::size_t offset = round_up(end, tensor_alignment);
    const Bytes bytes = bytes_of(tensor.data);
    if (streams_.cuda() != nullptr) {
      streams_.cuda()->copy(payload_.get() + offset, bytes.data(), bytes.size(), stream);
    } else {
      copy_bytes(payload_.get() + offset, bytes);
    }
    end = offset + bytes.size();
  }
  release(stream);
}

void Packet::unpack() {
  tensors_.clear();
  parameters_.clear();
  std::size_t at = 0;
  const auto next = [&](std::size_t bytes) {
    return manifest_.data() + std::exchange(at, round_up(at + bytes, manifest_alignment));
  };
  next(sizeof header_);
  for (std::uint32_t index = 0; index < header_.tensors + header_.parameters; ++index) {
    TensorRecord record{};
    std::memcpy(&record, next(sizeof record), sizeof record);
    const auto type = static_cast<DataType>(record.type);
    const std::span shape(
        reinterpret_cast<const std::int64_t*>(next(record.dimensions * sizeof(std::int64_t))),
        record.dimensions);
    const Buffer data = record.in_payload != 0
                            ? Buffer(payload_.get() + record.payload_offset, record.count, type, device_)
                            : Buffer(next(record.count * size_of(type)), record.count, type);
    (index < header_.tensors ? tensors_ : parameters_).add(data, shape);
  }
}

Buffer Packet::envelope() noexcept { return std::span(manifest_).first(envelope_bytes); }

void Packet::make_room(Stream stream) {
  std::memcpy(&header_, manifest_.data(), sizeof header_);
  if (manifest_.size() < header_.manifest_bytes) manifest_.resize(header_.manifest_bytes);
  reserve_payload(stream);
}

Buffer Packet::rest_of_manifest() noexcept {
  return slice(std::span(manifest_).first(header_.manifest_bytes), envelope_bytes, manifest_.size());
}

Buffer Packet::payload() const noexcept {
  return {payload_.get(), header_.payload_bytes, DataType::uint8, device_};
}

void Packet::reserve_payload(Stream stream) {
  if (header_.payload_bytes <= capacity_) return;
  const std::size_t bytes = std::max<std::size_t>(header_.payload_bytes, capacity_ + capacity_ / 2);
  acquire(streams_.home());  // which frees the old memory
  payload_.reset();
  capacity_ = 0;
  if (device_.is_cuda()) {
    payload_ = streams_.cuda()->allocate(bytes, stream, streams_.home());
  } else if (streams_.cuda() != nullptr) {
    payload_ = streams_.cuda()->allocate_pinned(bytes);
  } else {
    static constexpr std::align_val_t alignment{tensor_alignment};
    payload_ = {static_cast<std::byte*>(::operator new(bytes, alignment)),
                [](std::byte* data) { ::operator delete(data, alignment); }};
  }
  capacity_ = bytes;
}

void Packet::acquire(Stream stream) const {
  if (last_use_) streams_.cuda()->order_after(last_use_, stream);
}

void Packet::release(Stream stream) {
  if (streams_.cuda() == nullptr) return;
  if (!last_use_) last_use_ = streams_.cuda()->make_event(false);
  streams_.cuda()->record(last_use_, stream);
}

Packet& PacketPool::take(const Key& key) {
  const Entry* resting = streams_.cuda() != nullptr ? latest_ : nullptr;
  const auto spare =
      std::ranges::find_if(entries_, [&](const Entry& entry) { return !entry.key && &entry != resting; });
  if (spare == entries_.end()) {
    entries_.push_back({key, Packet(streams_, for_results_)});
    latest_ = &entries_.back();
    return entries_.back().packet;
  }
  spare->key = key;
  latest_ = &*spare;
  return spare->packet;
}

PacketPool::Entry& PacketPool::entry_of(const Key& key) {
  const auto found = std::ranges::find(entries_, std::optional(key), &Entry::key);
  if (found == entries_.end()) throw std::logic_error("a step comes before the one that it depends on");
  return *found;
}

Packet& PacketPool::find(const Key& key) { return entry_of(key).packet; }

void PacketPool::give_back(const Key& key) { entry_of(key).key.reset(); }

}  // namespace collectives::detail
