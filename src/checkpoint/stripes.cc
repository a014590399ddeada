#include "checkpoint/stripes.h"

#include <collectives/task_group.h>

#include "base/pages.h"
#include "checkpoint/combination.h"

namespace collectives::detail {
namespace {

constexpr int source_tag = 0;
constexpr int target_tag = 1;

/// Empty before the first chunk and after the last.
std::size_t chunk_length(const RemoteStripe& stripe, const RemoteShard& shard, std::ptrdiff_t chunk) {
  if (chunk < 0) return 0;
  return std::min(stripe.chunk_bytes, shard.size - std::min(shard.size, chunk * stripe.chunk_bytes));
}

/// Whether there is anything to send: without parity, the sources are only visited.
bool moves(const RemoteStripe& stripe) { return !stripe.targets.empty(); }

std::vector<int> positions_of(const std::vector<RemoteShard>& shards) {
  std::vector<int> positions(shards.size());
  std::ranges::transform(shards, positions.begin(), &RemoteShard::position);
  return positions;
}

/// A stripe as its worker has it: two chunks of each shard, of which one travels while the other is coded.
class Workbench {
 public:
  explicit Workbench(const RemoteStripe& stripe)
      : stripe_(stripe),
        combination_(static_cast<int>(stripe.sources.size()), positions_of(stripe.sources),
                     positions_of(stripe.targets)) {
    for (const auto* shards : {&stripe.sources, &stripe.targets}) {
      for (const RemoteShard& shard : *shards)
        slot_bytes_ = std::max(slot_bytes_, chunk_length(stripe, shard, 0));
    }
    scratch_ = allocate_zeroed(2 * (stripe.sources.size() + stripe.targets.size()) * slot_bytes_);
  }

  const RemoteStripe& stripe() const noexcept { return stripe_; }
  MutableBytes source(std::size_t index, std::ptrdiff_t chunk) const {
    return {static_cast<std::byte*>(scratch_.get()) + (2 * index + chunk % 2) * slot_bytes_, slot_bytes_};
  }
  MutableBytes target(std::size_t index, std::ptrdiff_t chunk) const {
    return source(stripe_.sources.size() + index, chunk);
  }

  void code(std::ptrdiff_t chunk) const {
    std::size_t length = 0;
    for (const RemoteShard& shard : stripe_.targets)
      length = std::max(length, chunk_length(stripe_, shard, chunk));
    if (length == 0) return;
    std::vector<ConstBuffer> in;
    std::vector<Buffer> out;
    for (const RemoteShard& shard : stripe_.sources) {
      const MutableBytes slot = source(in.size(), chunk).first(length);
      std::ranges::fill(slice(slot, chunk_length(stripe_, shard, chunk), length), std::byte{});
      in.emplace_back(slot);
    }
    while (out.size() < stripe_.targets.size()) out.emplace_back(target(out.size(), chunk).first(length));
    combination_.apply(in, out);
  }

 private:
  const RemoteStripe& stripe_;
  Combination combination_;
  std::size_t slot_bytes_ = 0;
  std::shared_ptr<void> scratch_;
};

/// A chunk takes five steps: its sources are visited, they travel, it is coded, its targets travel, and they
/// are visited. Each step has five chunks in hand, one at each of those.
class StripeFlow {
 public:
  StripeFlow(Communicator& group, const std::vector<RemoteStripe>& stripes)
      : group_(group), stripes_(stripes) {
    for (const RemoteStripe& stripe : stripes) {
      if (stripe.worker == group.rank() && moves(stripe)) benches_.emplace_back(stripe);
      for (const auto* shards : {&stripe.sources, &stripe.targets}) {
        for (const RemoteShard& shard : *shards) {
          chunks_ = std::max(chunks_, static_cast<std::ptrdiff_t>((shard.size + stripe.chunk_bytes - 1) /
                                                                  stripe.chunk_bytes));
        }
      }
    }
  }

  void run() {
    compute::TaskGroup tasks(2);
    for (std::ptrdiff_t step = 0; step < chunks_ + 4; ++step) {
      tasks.run([this, step] { visit(&RemoteStripe::sources, step); });
      tasks.run([this, step] {
        for (const Workbench& bench : benches_) bench.code(step - 2);
        visit(&RemoteStripe::targets, step - 4);
      });
      travel(step - 1, step - 3);
      tasks.wait();
    }
  }

 private:
  using Shards = std::vector<RemoteShard> RemoteStripe::*;

  /// Calls `use(stripe, shard, bytes)` for that chunk of each of this rank's shards that has one.
  template <class Use>
  void for_own(Shards shards, std::ptrdiff_t chunk, const Use& use) const {
    for (const RemoteStripe& stripe : stripes_) {
      for (const RemoteShard& shard : stripe.*shards) {
        const std::size_t length = shard.rank == group_.rank() ? chunk_length(stripe, shard, chunk) : 0;
        if (length != 0) use(stripe, shard, shard.bytes.subspan(chunk * stripe.chunk_bytes, length));
      }
    }
  }

  void visit(Shards shards, std::ptrdiff_t chunk) const {
    for_own(shards, chunk, [chunk](const RemoteStripe& stripe, const RemoteShard& shard, MutableBytes bytes) {
      if (shard.visit) shard.visit(bytes, chunk * stripe.chunk_bytes);
    });
  }

  void travel(std::ptrdiff_t source_chunk, std::ptrdiff_t target_chunk) {
    std::vector<Transfer> transfers;
    for_own(&RemoteStripe::sources, source_chunk,
            [&](const RemoteStripe& stripe, const RemoteShard&, MutableBytes bytes) {
              if (moves(stripe)) transfers.push_back(Transfer::send(bytes, stripe.worker, source_tag));
            });
    for_own(&RemoteStripe::targets, target_chunk,
            [&](const RemoteStripe& stripe, const RemoteShard&, MutableBytes bytes) {
              transfers.push_back(Transfer::recv(bytes, stripe.worker, target_tag));
            });
    for (const Workbench& bench : benches_) {
      const RemoteStripe& stripe = bench.stripe();
      for (std::size_t at = 0; at < stripe.sources.size(); ++at) {
        const std::size_t length = chunk_length(stripe, stripe.sources[at], source_chunk);
        if (length == 0) continue;
        transfers.push_back(Transfer::recv(bench.source(at, source_chunk).first(length),
                                           stripe.sources[at].rank, source_tag));
      }
      for (std::size_t at = 0; at < stripe.targets.size(); ++at) {
        const std::size_t length = chunk_length(stripe, stripe.targets[at], target_chunk);
        if (length == 0) continue;
        transfers.push_back(Transfer::send(bench.target(at, target_chunk).first(length),
                                           stripe.targets[at].rank, target_tag));
      }
    }
    if (!transfers.empty()) group_.exchange(transfers);
  }

  Communicator& group_;
  const std::vector<RemoteStripe>& stripes_;
  std::vector<Workbench> benches_;
  std::ptrdiff_t chunks_ = 0;
};

}  // namespace

std::size_t chunk_bytes_for(int shards) {
  constexpr std::size_t scratch_bytes = std::size_t{4} << 20;
  constexpr std::size_t page = 4096;
  return std::max<std::size_t>(scratch_bytes / 2 / shards / page, 1) * page;
}

void compute_targets(Communicator& group, const std::vector<RemoteStripe>& stripes) {
  StripeFlow(group, stripes).run();
}

}  // namespace collectives::detail
