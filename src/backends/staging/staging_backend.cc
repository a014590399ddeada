// A staged call waits for the caller's stream and then does everything before it returns, which is one
// way to be ordered on that stream. Its copies run on streams of its own.
#include "backends/staging/staging_backend.h"

#include <bit>
#include <map>

#include "backends/staging/blocks.h"
#include "backends/staging/stream_wait.h"
#include "base/errors.h"
#include "cuda/device_task.h"

namespace collectives::detail {
namespace {

using HostMemory = std::shared_ptr<std::byte>;

/// A larger message waits in ordinary memory, since pinned memory is kept for as long as the group.
constexpr std::size_t most_pinned_message_bytes = std::size_t{64} << 20;

HostMemory allocate_pageable(std::size_t bytes) {
  return {static_cast<std::byte*>(::operator new(bytes)), [](void* data) { ::operator delete(data); }};
}

bool needs_staging(const ConstBuffer& buffer) { return buffer.device().is_cuda() && buffer.count() != 0; }

/// What staging holds on a GPU. Make it, and take from it, with that device current.
class Dock {
 public:
  explicit Dock(const Cuda& runtime)
      : cuda(runtime),
        downloads(cuda.make_stream()),
        uploads(cuda.make_stream()),
        mark(cuda.make_event(false)) {}

  /// The memory comes back here when it is dropped, on any thread.
  HostMemory take(std::size_t bytes) {
    if (bytes > most_pinned_message_bytes) return allocate_pageable(bytes);
    const std::size_t size = std::bit_ceil(std::max<std::size_t>(bytes, 4096));
    std::unique_lock lock(mutex_);
    const auto spare = spare_.extract(size);
    lock.unlock();
    HostMemory memory = spare ? spare.mapped() : cuda.allocate_pinned(size);
    return {memory.get(), [this, size, memory](void*) {
              const std::lock_guard return_lock(mutex_);
              spare_.emplace(size, memory);
            }};
  }

  const Cuda& cuda;
  const OwnedStream downloads;
  const OwnedStream uploads;
  const Event mark;

 private:
  std::mutex mutex_;
  std::multimap<std::size_t, HostMemory> spare_;
};

/// Copies in one direction: on a stream, or at once for a rank whose own buffers are in CPU memory.
struct Conveyor {
  void copy(std::byte* to, Bytes from) const {
    cuda != nullptr ? cuda->copy(to, from.data(), from.size(), stream) : copy_bytes(to, from);
  }
  void finish() const {
    if (cuda != nullptr) cuda->synchronize(stream);
  }

  const Cuda* cuda = nullptr;
  Stream stream{};
};

/// The same stretch of every block of a call, packed in host memory. It is a call of the same kind.
class Piece {
 public:
  Piece(const Op& whole, int ranks, std::size_t share, HostMemory in, HostMemory out)
      : whole_(whole),
        in_blocks_(input_has_blocks(whole.kind) ? ranks : 1),
        out_blocks_(output_has_blocks(whole.kind) ? ranks : 1),
        share_(share),
        in_(std::move(in)),
        out_(std::move(out)) {}

  void load(std::size_t number, const Conveyor& conveyor) {
    in_counts_.clear();
    in_bytes_ = 0;
    for_each_block(whole_.in, whole_.in_counts, in_blocks_, [&](int /*index*/, Bytes block) {
      const Bytes part = slice(block, number * share_, share_);
      conveyor.copy(in_.get() + in_bytes_, part);
      in_bytes_ += part.size();
      in_counts_.push_back(part.size() / element());
    });
  }

  Op op(std::size_t number) {
    out_counts_.clear();
    std::size_t out_count = 0;
    for_each_block(whole_.out, whole_.out_counts, out_blocks_, [&](int /*index*/, MutableBytes block) {
      out_count += out_counts_.emplace_back(slice(block, number * share_, share_).size() / element());
    });
    Op piece = whole_;
    piece.in = ConstBuffer(in_.get(), in_bytes_ / element(), whole_.in.type());
    piece.out = Buffer(out_.get(), out_count, whole_.in.type());
    if (!piece.in_counts.empty()) piece.in_counts = in_counts_;
    if (!piece.out_counts.empty()) piece.out_counts = out_counts_;
    return piece;
  }

  void store(std::size_t number, const Conveyor& conveyor) const {
    const std::byte* next = out_.get();
    for_each_block(whole_.out, whole_.out_counts, out_blocks_, [&](int /*index*/, MutableBytes block) {
      const MutableBytes part = slice(block, number * share_, share_);
      conveyor.copy(part.data(), {next, part.size()});
      next += part.size();
    });
  }

 private:
  std::size_t element() const { return size_of(whole_.in.type()); }

  const Op& whole_;
  int in_blocks_;
  int out_blocks_;
  std::size_t share_;
  HostMemory in_;
  HostMemory out_;
  std::size_t in_bytes_ = 0;
  std::vector<std::size_t> in_counts_;
  std::vector<std::size_t> out_counts_;
};

/// A posted transfer, which finishes once its host copy has been dealt with.
class StagedTransfer final : public Completion {
 public:
  explicit StagedTransfer(std::shared_ptr<Completion> on_host) : on_host_(std::move(on_host)) {}
  bool wait_until(TimePoint until) override { return finished() || on_host_->wait_until(until); }

 private:
  std::shared_ptr<Completion> on_host_;
};

class StagingBackend final : public Backend {
 public:
  StagingBackend(std::unique_ptr<Backend> cpu, Device device, Team& team)
      : cpu_(std::move(cpu)),
        device_(device),
        team_(team),
        cuda_(device.is_cuda() ? load_cuda().cuda : nullptr) {}

  ~StagingBackend() override {
    cpu_.reset();
    if (!dock_) return;
    try {
      DeviceTask(*cuda_, device_.index(), [dock = std::move(dock_)] {}).wait_for(std::chrono::seconds(1));
    } catch (const std::exception&) {
      // Without a thread, it is already freed.
    }
  }

  std::string_view name() const noexcept override { return cpu_->name(); }

  void run(const Op& op, Stream stream, Watch& watch) override {
    const bool staged = needs_staging(op.in) || needs_staging(op.out);
    const bool may_be_large = is_large(watch.call());
    if (op.kind == OpKind::barrier && stream != Stream()) synchronize(stream, watch);
    if (!staged && !may_be_large) return cpu_->run(op, stream, watch);
    std::optional<DeviceScope> scope;
    if (staged) {
      scope.emplace(*cuda_, device_.index());
      await_stream(stream, watch);
    }
    if (!may_be_large) return run_in_pieces(op, staged, staging_piece_bytes, 1, watch);

    const std::optional<std::size_t> longest = longest_staged_block(op, staged, watch);
    if (!longest) return cpu_->run(op, stream, watch);
    const bool has_blocks = input_has_blocks(op.kind) || output_has_blocks(op.kind);
    const std::size_t share =
        std::max<std::size_t>(staging_piece_bytes / (has_blocks ? team_.size() : 1) / 64, 1) * 64;
    run_in_pieces(op, staged, share, (*longest + share - 1) / share, watch);
  }

  std::shared_ptr<std::byte> allocate_shared(std::size_t bytes, Watch& watch) override {
    return cpu_->allocate_shared(bytes, watch);
  }

  void exchange(std::span<const Transfer> transfers, Stream stream, Watch& watch) override {
    if (std::ranges::none_of(transfers, needs_staging, &Transfer::buffer)) {
      return cpu_->exchange(transfers, stream, watch);
    }
    const DeviceScope scope(*cuda_, device_.index());
    await_stream(stream, watch);
    std::vector<HostMemory> copies(transfers.size());
    std::vector<Transfer> on_host(transfers.begin(), transfers.end());
    for (std::size_t index = 0; index < transfers.size(); ++index) {
      if (!needs_staging(transfers[index].buffer())) continue;
      copies[index] = start_download(transfers[index]);
      on_host[index] = relocated(transfers[index], copies[index].get(), Device::cpu());
    }
    cuda_->synchronize(dock_->downloads.get());
    cpu_->exchange(on_host, stream, watch);
    for (std::size_t index = 0; index < transfers.size(); ++index)
      start_upload(transfers[index], copies[index]);
    cuda_->synchronize(dock_->uploads.get());
  }

  std::shared_ptr<Completion> post(const Transfer& transfer, Stream stream, Watch& watch) override {
    return post_on_host(transfer, stream, watch,
                        [&](const Transfer& on_host) { return cpu_->post(on_host, stream, watch); });
  }

  std::shared_ptr<Completion> post_from_any(const Transfer& receive, const OnMatch& on_match, Stream stream,
                                            Watch& watch) override {
    return post_on_host(receive, stream, watch, [&](const Transfer& on_host) {
      return cpu_->post_from_any(on_host, on_match, stream, watch);
    });
  }

  bool can_post_beside_a_call(const Transfer& transfer) const noexcept override {
    return !needs_staging(transfer.buffer());
  }

  void synchronize(std::optional<Stream> stream, Watch& watch) override {
    if (!stream || cuda_ == nullptr) return;
    const DeviceScope scope(*cuda_, device_.index());
    await_stream(*stream, watch);
  }

 private:
  template <class Post>
  std::shared_ptr<Completion> post_on_host(const Transfer& transfer, Stream stream, Watch& watch,
                                           const Post& post) {
    if (!needs_staging(transfer.buffer())) return post(transfer);
    const DeviceScope scope(*cuda_, device_.index());
    await_stream(stream, watch);
    const HostMemory copy = start_download(transfer);
    cuda_->synchronize(dock_->downloads.get());
    const auto on_host = post(relocated(transfer, copy.get(), Device::cpu()));
    auto staged = std::make_shared<StagedTransfer>(on_host);
    on_host->on_finish([this, transfer, copy, staged](const std::exception_ptr& error) {
      staged->finish(error ? error : deliver(transfer, copy));
    });
    return staged;
  }

  /// Whether any rank's buffer may be larger than a piece. Ranks whose calls match find the same.
  bool is_large(const Signature& call) const {
    if (call.kind == OpKind::all_to_all_v) return true;
    const bool counts_one_block = call.kind != OpKind::all_gather_v &&
                                  call.kind != OpKind::reduce_scatter_v &&
                                  (input_has_blocks(call.kind) || output_has_blocks(call.kind));
    return call.count * size_of(call.data_type()) * (counts_one_block ? team_.size() : 1) >
           staging_piece_bytes;
  }

  void await_stream(Stream stream, Watch& watch) {
    if (cuda_->is_capturing(stream)) {
      throw_invalid(
          "the stream is being captured, but of the backends only nccl supports that, and this is {}",
          name());
    }
    if (!dock_) dock_ = std::make_shared<Dock>(*cuda_);
    cuda_->record(dock_->mark, stream);
    // Until its data is there this rank has not joined the call, and it is the one that others wait for.
    const Signature& call = watch.call();
    if (is_collective(call.kind)) team_.status().reach(call.sequence - 1);
    const TimePoint since = Clock::now();
    Watch failures(team_, call, no_timeout);
    for (Pacer pacer(team_); !cuda_->has_happened(dock_->mark);) {
      if (!pacer.pause()) continue;
      failures.poll(std::span<const int>());
      check_own_stream(failures, since, watch.timeout());
    }
    if (is_collective(call.kind)) team_.status().reach(call.sequence);
  }

  /// Compares the whole call's signatures, and finds the longest block on any rank. It is nullopt if the
  /// call should go to the CPU backend as it is: no rank stages, or counts differ, which that explains
  /// before it touches a buffer.
  std::optional<std::size_t> longest_staged_block(const Op& op, bool staged, Watch& watch) {
    Signature call = watch.call();
    const std::uint64_t balance = call.kind == OpKind::all_to_all_v ? std::exchange(call.count, 0) : 0;
    std::size_t longest = 0;
    const auto measure = [&](int /*index*/, Bytes block) { longest = std::max(longest, block.size()); };
    for_each_block(op.in, op.in_counts, input_has_blocks(op.kind) ? team_.size() : 1, measure);
    for_each_block(op.out, op.out_counts, output_has_blocks(op.kind) ? team_.size() : 1, measure);

    const std::array<std::uint64_t, 3> mine = {longest, balance, staged ? 1U : 0U};
    reports_.resize(mine.size() * team_.size());
    // The counts are there only for an error message to quote.
    const auto counts = op.kind == OpKind::all_gather_v ? op.out_counts : op.in_counts;
    Watch comparing(team_, call, watch.timeout());
    cpu_->run({.kind = OpKind::all_gather, .in = mine, .out = reports_, .in_counts = counts}, {}, comparing);
    std::uint64_t imbalance = 0;
    std::uint64_t stagers = 0;
    for (std::size_t at = 0; at < reports_.size(); at += mine.size()) {
      longest = std::max<std::size_t>(longest, reports_[at]);
      imbalance += reports_[at + 1];
      stagers += reports_[at + 2];
    }
    return imbalance == 0 && stagers != 0 ? std::optional(longest) : std::nullopt;
  }

  /// While one piece is communicated, the next is downloaded and the last uploaded. Every piece goes under
  /// the whole call's signature.
  void run_in_pieces(const Op& op, bool staged, std::size_t share, std::size_t count, Watch& watch) {
    const Conveyor down = staged ? Conveyor{cuda_, dock_->downloads.get()} : Conveyor{};
    const Conveyor up = staged ? Conveyor{cuda_, dock_->uploads.get()} : Conveyor{};
    const auto room_for = [&](const ConstBuffer& buffer) {
      const std::size_t bytes =
          std::min(buffer.size_bytes(), std::max<std::size_t>(staging_piece_bytes, 64 * team_.size()));
      return staged ? dock_->take(bytes) : allocate_pageable(bytes);
    };
    std::vector<Piece> pieces;
    while (pieces.size() < std::min<std::size_t>(count, 2)) {
      pieces.emplace_back(op, team_.size(), share, room_for(op.in), room_for(op.out));
    }
    pieces[0].load(0, down);
    for (std::size_t number = 0; number < count; ++number) {
      down.finish();
      if (number + 1 < count) pieces[(number + 1) % 2].load(number + 1, down);
      cpu_->run(pieces[number % 2].op(number), {}, watch);
      up.finish();
      pieces[number % 2].store(number, up);
    }
    up.finish();
  }

  /// A message is staged whole, because its receiver, which may not stage, expects one message.
  HostMemory start_download(const Transfer& transfer) {
    const ConstBuffer buffer = transfer.buffer();
    HostMemory copy = dock_->take(buffer.size_bytes());
    if (transfer.is_send())
      cuda_->copy(copy.get(), buffer.data(), buffer.size_bytes(), dock_->downloads.get());
    return copy;
  }

  void start_upload(const Transfer& transfer, const HostMemory& copy) {
    if (transfer.is_send() || !copy) return;
    cuda_->copy(target_of(transfer), copy.get(), transfer.buffer().size_bytes(), dock_->uploads.get());
  }

  std::exception_ptr deliver(const Transfer& transfer, const HostMemory& copy) {
    if (transfer.is_send()) return nullptr;
    try {
      const DeviceScope scope(*cuda_, device_.index());
      start_upload(transfer, copy);
      cuda_->synchronize(dock_->uploads.get());
      return nullptr;
    } catch (const Error& error) {
      team_.fail(team_.own_failure(error.code(), fmt::format("failed: {}", error.what())));
      return std::make_exception_ptr(team_.error(signature_of(transfer)));
    }
  }

  std::unique_ptr<Backend> cpu_;
  Device device_;
  Team& team_;
  const Cuda* cuda_;
  std::shared_ptr<Dock> dock_;  // made by the first call that needs the GPU
  std::vector<std::uint64_t> reports_;
};

}  // namespace

std::unique_ptr<Backend> with_staging(std::unique_ptr<Backend> cpu, Device device, Team& team) {
  return std::make_unique<StagingBackend>(std::move(cpu), device, team);
}

}  // namespace collectives::detail
