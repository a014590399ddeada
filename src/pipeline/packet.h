// Tensors on their way between stages, or kept for a backward pass.
#pragma once

#include <collectives/layer.h>
#include <collectives/work.h>

#include <array>
#include <deque>
#include <vector>

#include "pipeline/streams.h"

namespace collectives::detail {

enum class PacketKind : std::int32_t { activations, gradients, result, request, stop };

inline constexpr auto packet_kind_names =
    std::to_array<std::string_view>({"activations", "gradients", "result", "activations", "stop"});

struct PacketLabel {
  std::int64_t step = 0;
  std::int32_t micro_batch = 0;
  PacketKind kind = PacketKind::activations;
  /// In a batch, how many it has. In a stream, how many were in flight once this one was submitted.
  std::int64_t micro_batches = 0;
};

/// A copy of some tensors, in two pieces. The manifest is on the CPU, and holds the shapes, the parameters,
/// and the tensors that a GPU stage has on the CPU. The payload holds the others, on the stage's device or,
/// for a result, on the CPU. Both keep their memory, and their addresses, until a packet needs more.
class Packet {
 public:
  /// Enough for the shapes and parameters of most micro-batches, which then need no second message.
  static constexpr std::size_t envelope_bytes = 1024;

  Packet(const StageStreams& streams, bool is_result);

  /// Copies in the order of the current stream.
  void pack(const PacketLabel& label, const pipeline::Tensors& tensors, const pipeline::Tensors& parameters);
  /// Makes tensors() and parameters() show the contents.
  void unpack();
  const pipeline::Tensors& tensors() const noexcept { return tensors_; }
  const pipeline::Tensors& parameters() const noexcept { return parameters_; }

  /// The start of the manifest. It has a fixed size, and tells the other sizes.
  Buffer envelope() noexcept;
  /// Call it once the envelope has arrived. Device memory exists from this point of `stream`.
  void make_room(Stream stream);
  Buffer rest_of_manifest() noexcept;
  Buffer payload() const noexcept;
  const PacketLabel& label() const noexcept { return header_.label; }

  /// On a GPU, each use of the payload lies between these two.
  void acquire(Stream stream) const;
  void release(Stream stream);

 private:
  struct Header {
    PacketLabel label{};
    std::uint64_t manifest_bytes = 0;
    std::uint64_t payload_bytes = 0;
    std::uint32_t tensors = 0;
    std::uint32_t parameters = 0;
  };

  bool goes_in_payload(const Tensor& tensor) const;
  void describe(const Tensor& tensor, bool in_payload);
  void append(const void* data, std::size_t bytes);
  void reserve_payload(Stream stream);

  const StageStreams& streams_;
  Device device_;
  Header header_;
  std::vector<std::byte> manifest_;
  std::shared_ptr<std::byte> payload_;
  std::size_t capacity_ = 0;
  Event last_use_;
  pipeline::Tensors tensors_;
  pipeline::Tensors parameters_;
};

/// Packets in use, each under a key, and spare ones.
class PacketPool {
 public:
  struct Key {
    PacketKind kind = PacketKind::activations;
    std::int64_t number = 0;
    int chunk = 0;

    friend bool operator==(const Key&, const Key&) = default;
  };

  PacketPool(const StageStreams& streams, bool for_results) : streams_(streams), for_results_(for_results) {}

  /// A GPU stage alternates, so that a transfer can use one packet while the layers use the other.
  Packet& take(const Key& key);
  Packet& find(const Key& key);
  void give_back(const Key& key);

 private:
  struct Entry {
    std::optional<Key> key;
    Packet packet;
  };

  Entry& entry_of(const Key& key);

  const StageStreams& streams_;
  bool for_results_;
  std::deque<Entry> entries_;
  const Entry* latest_ = nullptr;
};

}  // namespace collectives::detail
