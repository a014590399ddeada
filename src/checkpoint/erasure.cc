#include <collectives/erasure.h>

#include <bitset>
#include <map>
#include <mutex>

#include "base/errors.h"
#include "checkpoint/combination.h"
#include "checkpoint/cuda/combiner.h"

namespace collectives::checkpoint {
namespace {

using detail::Combination;
using detail::throw_invalid;

std::string name_of(Device device) {
  return device.is_cpu() ? "the CPU" : fmt::format("cuda:{}", device.index());
}

/// Of shards of one size.
bool overlap(const ConstBuffer& a, const ConstBuffer& b, std::size_t size) {
  const auto first = reinterpret_cast<std::uintptr_t>(a.data());
  const auto second = reinterpret_cast<std::uintptr_t>(b.data());
  return (first < second ? second - first : first - second) < size;
}

/// `shard(position)` gives the stripe's shards, and `is_written(position)` says which of them are outputs.
template <class Shard, class IsWritten>
void check_stripe(std::size_t stripe, int shards, Device device, const Shard& shard,
                  const IsWritten& is_written) {
  const std::size_t size = shard(0).size_bytes();
  for (int position = 0; position < shards; ++position) {
    const ConstBuffer& one = shard(position);
    if (one.size_bytes() != size) {
      throw_invalid("shard {} of stripe {} has {} bytes, but must have the {} of shard 0", position, stripe,
                    one.size_bytes(), size);
    }
    if (one.device() != device) {
      throw_invalid("shard {} of stripe {} is on {}, but must be on {} like the first", position, stripe,
                    name_of(one.device()), name_of(device));
    }
    if (one.data() == nullptr && size != 0) throw_invalid("shard {} of stripe {} is null", position, stripe);
    if (!is_written(position)) continue;
    for (int other = 0; other < shards; ++other) {
      if (other == position || !overlap(one, shard(other), size)) continue;
      throw_invalid("shard {} of stripe {} is to be written, but overlaps shard {}", position, stripe, other);
    }
  }
}

}  // namespace

class ErasureCode::State {
 public:
  State(int data_shards, int parity_shards) : parity(Combination::for_parity(data_shards, parity_shards)) {}

  void apply(const Combination& combination, std::span<const ConstBuffer> in, std::span<const Buffer> out,
             Stream stream) {
    if (out.empty()) return;
    const Device device = out[0].device();
    if (device.is_cpu()) {
      combination.apply(in, out);
    } else {
      gpu(device.index()).apply(combination, in, out, stream);
    }
  }

  const Combination parity;

 private:
  const detail::GpuCombiner& gpu(int index) {
    const std::lock_guard lock(mutex_);
    std::unique_ptr<detail::GpuCombiner>& combiner = gpus_[index];
    if (!combiner) combiner = detail::make_gpu_combiner(index);
    return *combiner;
  }

  std::mutex mutex_;
  std::map<int, std::unique_ptr<detail::GpuCombiner>> gpus_;
};

ErasureCode::ErasureCode(int data_shards, int parity_shards) {
  if (data_shards < 1 || parity_shards < 0 || parity_shards > max_shards - data_shards) {
    throw_invalid(
        "there is no code of {} data and {} parity shards: it takes at least 1 and 0, and at most {} in all",
        data_shards, parity_shards, max_shards);
  }
  state_ = std::make_shared<State>(data_shards, parity_shards);
}

int ErasureCode::data_shards() const noexcept { return static_cast<int>(state_->parity.inputs()); }
int ErasureCode::parity_shards() const noexcept { return static_cast<int>(state_->parity.outputs()); }

void ErasureCode::encode(std::span<const ConstBuffer> data, std::span<const Buffer> parity,
                         Stream stream) const {
  const int k = data_shards();
  const int m = parity_shards();
  const std::size_t stripes = data.size() / k;
  if (data.size() != stripes * k || parity.size() != stripes * m) {
    throw_invalid("encode() got {} data and {} parity shards, but takes {} and {} for each stripe",
                  data.size(), parity.size(), k, m);
  }
  for (std::size_t stripe = 0; stripe < stripes; ++stripe) {
    const auto shard = [&](int position) -> const ConstBuffer& {
      return position < k ? data[stripe * k + position] : parity[stripe * m + position - k];
    };
    check_stripe(stripe, k + m, data[0].device(), shard, [k](int position) { return position >= k; });
  }
  state_->apply(state_->parity, data, parity, stream);
}

void ErasureCode::rebuild(std::span<const Buffer> shards, std::span<const int> lost, Stream stream) const {
  const int k = data_shards();
  const int width = k + parity_shards();
  if (shards.size() % width != 0) {
    throw_invalid("rebuild() got {} shards, but takes {} for each stripe", shards.size(), width);
  }
  std::bitset<max_shards> is_lost;
  for (const int position : lost) {
    if (position < 0 || position >= width) {
      throw_invalid("shard {} is given as lost, but the shards are numbered 0 to {}", position, width - 1);
    }
    if (is_lost[position]) throw_invalid("shard {} is given as lost twice", position);
    is_lost[position] = true;
  }
  if (std::ssize(lost) > parity_shards()) {
    throw_invalid("{} shards are lost, but this code can bear the loss of {}", lost.size(), parity_shards());
  }
  std::vector<int> known;
  for (int position = 0; std::ssize(known) < k; ++position) {
    if (!is_lost[position]) known.push_back(position);
  }

  std::vector<ConstBuffer> in;
  std::vector<Buffer> out;
  for (std::size_t stripe = 0; stripe < shards.size() / width; ++stripe) {
    const auto shard = [&](int position) -> const Buffer& { return shards[stripe * width + position]; };
    check_stripe(stripe, width, shards[0].device(), shard,
                 [&](int position) { return is_lost.test(position); });
    for (const int position : known) in.push_back(shard(position));
    for (const int position : lost) out.push_back(shard(position));
  }
  state_->apply(Combination(k, known, lost), in, out, stream);
}

}  // namespace collectives::checkpoint
