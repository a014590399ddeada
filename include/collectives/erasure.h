// A Reed-Solomon code, on the CPU and on GPUs. Link to collectives::checkpoint.
#pragma once

#include <collectives/buffer.h>
#include <collectives/types.h>

#include <memory>
#include <span>

namespace collectives::checkpoint {

/// Makes m parity shards from k data shards, so that any k of the k + m give back the rest.
///
/// The k + m shards that belong together are a stripe. They have one size in bytes, and any type and
/// alignment. A call takes any number of stripes, one after another, which may differ in size. All its shards
/// are on one device, and one that it writes overlaps no other. On the CPU a call has finished when it
/// returns, and on a GPU it is ordered on `stream`. Both give the same bytes.
///
/// This is a shared handle, which several threads may call at once.
class ErasureCode {
 public:
  /// The limit on k + m.
  static constexpr int max_shards = 256;

  ErasureCode(int data_shards, int parity_shards);
  // There is no moved-from state: moving a handle copies it.
  ErasureCode(const ErasureCode&) = default;
  ErasureCode& operator=(const ErasureCode&) = default;
  ~ErasureCode() = default;

  int data_shards() const noexcept;
  int parity_shards() const noexcept;

  /// `data` holds k shards of each stripe, and `parity` m.
  void encode(std::span<const ConstBuffer> data, std::span<const Buffer> parity, Stream stream = {}) const;
  /// `shards` holds all k + m of each stripe, data first. Those at the positions in `lost`, of which there
  /// are at most m, are written from the others.
  void rebuild(std::span<const Buffer> shards, std::span<const int> lost, Stream stream = {}) const;

 private:
  class State;
  std::shared_ptr<State> state_;
};

}  // namespace collectives::checkpoint
