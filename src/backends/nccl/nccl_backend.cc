#include "backends/nccl/nccl_backend.h"

#include "backends/cpu/agreement.h"
#include "backends/nccl/launch_gate.h"
#include "backends/nccl/watchdog.h"
#include "backends/staging/blocks.h"
#include "backends/staging/stream_wait.h"
#include "base/errors.h"
#include "base/names.h"

namespace collectives::detail {
namespace {

using State = NcclCommunicator::State;
using DeviceMemory = std::shared_ptr<std::byte>;

bool is_empty(const ConstBuffer& buffer) { return buffer.count() == 0; }
bool is_on_cpu(const ConstBuffer& buffer) { return buffer.device().is_cpu(); }

/// The end of one flight.
class Posted final : public Completion {
 public:
  Posted(Watchdog& watchdog, std::uint64_t number, Milliseconds timeout, const Cuda& cuda, int device,
         bool on_cpu)
      : watchdog_(watchdog),
        number_(number),
        timeout_(timeout),
        cuda_(cuda),
        device_(device),
        on_cpu_(on_cpu) {}

  bool wait_until(TimePoint until) override {
    if (finished()) return true;
    try {
      return watchdog_.await([this] { return finished(); }, timeout_, until);
    } catch (const Error&) {
      return Completion::wait_until(until);  // whoever saw the failure first finishes it
    }
  }

  bool order_before(Stream stream) override {
    if (on_cpu_ || (finished() && error())) return false;
    const DeviceScope scope(cuda_, device_);
    captured_end_ ? cuda_.order_after(captured_end_, stream) : watchdog_.order_after(number_, stream);
    return true;
  }

  /// A captured call has finished once it is captured, but other streams of the capture can join it.
  void finish_in_capture(Stream stream) {
    captured_end_ = cuda_.make_event(false);
    cuda_.record(captured_end_, stream);
    finish();
  }

 private:
  Watchdog& watchdog_;
  std::uint64_t number_;
  Milliseconds timeout_;
  const Cuda& cuda_;
  int device_;
  bool on_cpu_;
  Event captured_end_;
};

class NcclBackend final : public Backend {
 public:
  /// Needs the device current.
  NcclBackend(const Cuda& cuda, Device device, std::unique_ptr<NcclCommunicator> communicator, Watch& watch)
      : cuda_(cuda),
        device_(device),
        compute_capability_(cuda.properties(device.index()).compute_capability),
        team_(watch.team()),
        closing_timeout_(std::min(watch.timeout(), longest_closing_wait)),
        communicator_(std::move(communicator)),
        gate_(device.index(), watch),
        lane_(cuda.make_stream()),
        copies_(cuda.make_stream()),
        mark_(cuda.make_event(false)) {
    constexpr std::array<std::byte, 1> zero{};
    DeviceMemory token = copy_to_device(zero, true);
    barrier_token_ = Buffer(token.get(), 1, DataType::uint8, device);
    communicator_->keep(std::move(token));
    team_.status().defer();
    watchdog_.emplace(cuda, device.index(), team_, *communicator_, closing_timeout_);
  }

  ~NcclBackend() override {
    try {
      DeviceTask(cuda_, device_.index(), [this] {
        watchdog_->flush(closing_timeout_);
        watchdog_.reset();
        mark_ = lane_ = copies_ = bridge_ = bridge_mark_ = nullptr;
        communicator_->close(!team_.failed());
      }).get();
    } catch (const std::exception& error) {
      team_.plane()->logger().write(LogLevel::warn, error.what());
    }
  }

  std::string_view name() const noexcept override { return "nccl"; }
  bool supports_capture() const noexcept override { return true; }
  bool would_capture(Stream stream) const override {
    const DeviceScope scope(cuda_, device_.index());
    return cuda_.is_capturing(stream);
  }

  void run(const Op& op, Stream stream, Watch& watch) override {
    if (is_reduction(op.kind) && is_bitwise(op.reduction)) {
      throw_invalid(
          "NCCL has no {}, only sum, product, min, max and avg; cpu_group() has it, for CUDA buffers too",
          to_string(op.reduction));
    }
    if (is_reduction(op.kind) && is_float8(op.in.type()) && std::stoi(compute_capability_) < 9) {
      throw_invalid(
          "NCCL reduces {} on compute capability 9.0 or later, and this GPU has {}; cpu_group() can, for "
          "CUDA buffers too",
          to_string(op.in.type()), compute_capability_);
    }
    const DeviceScope scope(cuda_, device_.index());
    if (op.kind == OpKind::barrier) {
      if (!launch({.kind = op.kind, .out = barrier_token_}, stream, watch)) await_all(watch.timeout());
    } else if (op.in.device().is_cuda()) {
      launch(op, stream, watch);
    } else {
      run_from_cpu(op, watch);
    }
  }

  void exchange(std::span<const Transfer> transfers, Stream stream, Watch& watch) override {
    check_own_pairs(transfers, watch);
    const DeviceScope scope(cuda_, device_.index());
    Flight& flight = watchdog_->prepare(watch);
    if (std::ranges::none_of(transfers, is_on_cpu, &Transfer::buffer)) {
      launch(flight, transfers, stream, watch);
      return;
    }
    if (std::ranges::all_of(transfers, is_on_cpu, &Transfer::buffer)) stream = lane_.get();
    if (cuda_.is_capturing(stream))
      throw_invalid("the stream is being captured, but a buffer is in CPU memory");
    const DeviceCopies staged = copy_transfers_to_device(transfers);
    launch(flight, staged.transfers, stream, watch);
    await_all(watch.timeout());
    bring_back(transfers, staged);
  }

  std::shared_ptr<Completion> post(const Transfer& transfer, Stream stream, Watch& watch) override {
    check_own_pairs({&transfer, 1}, watch);
    const DeviceScope scope(cuda_, device_.index());
    const bool on_cpu = is_on_cpu(transfer.buffer());
    Flight& flight = watchdog_->prepare(watch);
    auto posted =
        std::make_shared<Posted>(*watchdog_, flight.number, flight.timeout, cuda_, device_.index(), on_cpu);
    if (on_cpu) {
      const DeviceCopies staged = copy_transfers_to_device({&transfer, 1});
      flight.on_landing = [this, transfer, staged] { bring_back({&transfer, 1}, staged); };
      flight.completion = posted;
      launch(flight, staged.transfers, lane_.get(), watch);
    } else if (cuda_.is_capturing(stream)) {
      launch(flight, {&transfer, 1}, stream, watch);
      posted->finish_in_capture(stream);
    } else {
      flight.completion = posted;
      launch(flight, {&transfer, 1}, stream, watch);
    }
    return posted;
  }

  std::shared_ptr<Completion> follow_last_call(Stream stream, Milliseconds timeout) override {
    auto posted =
        std::make_shared<Posted>(*watchdog_, watchdog_->submitted(), timeout, cuda_, device_.index(), false);
    const DeviceScope scope(cuda_, device_.index());
    if (!cuda_.is_capturing(stream)) return watchdog_->follow_last(posted) ? posted : nullptr;
    posted->finish_in_capture(stream);
    return posted;
  }

  void synchronize(std::optional<Stream> stream, Watch& watch) override {
    const DeviceScope scope(cuda_, device_.index());
    if (stream && cuda_.is_capturing(*stream)) {
      throw_invalid(
          "the stream is being captured, so there is nothing on it to wait for; end the capture first");
    }
    await_all(watch.timeout());
    if (!stream) return;
    cuda_.record(mark_, *stream);
    const TimePoint since = Clock::now();
    // The state is looked at after the event, since an abort or an error also ends a kernel.
    for (Pacer pacer(team_); !(cuda_.has_happened(mark_) && watchdog_->step()) && !team_.failed();) {
      if (!pacer.pause()) continue;
      watchdog_->has_captured() ? poll_members(watch) : check_own_stream(watch, since, watch.timeout());
    }
    if (team_.failed()) throw team_.error(watch.call());
  }

  std::unique_ptr<Backend> split(const SplitRanks& lists, const BackendRequest& request, Watch* child,
                                 Watch& parent) override {
    // NCCL splits only an idle communicator, and nothing tells whether a graph is replaying its calls.
    if (gate_.holds_anywhere(watchdog_->has_captured(), parent))
      return Backend::split(lists, request, child, parent);
    // Whatever becomes of the child, this rank takes part in the split, or the other children would wait.
    const DeviceChoice choice =
        child == nullptr ? DeviceChoice{} : choose_for_devices(request, device_, *child);
    std::optional<int> colour;
    for (const std::vector<int>& list : lists) {
      if (choice.nccl && !choice.anyone_moved && std::ranges::count(list, team_.rank()) != 0) {
        colour = std::ranges::min(list);
      }
    }
    std::unique_ptr<Backend> backend;
    DeviceTask(cuda_, device_.index(), [&] {
      await_all(parent.timeout());
      auto communicator = communicator_->split(colour, colour ? child->team().rank() : 0,
                                               colour ? child->team().size() : 0, parent);
      if (colour) backend = std::make_unique<NcclBackend>(cuda_, device_, std::move(communicator), *child);
    }).get();
    if (child != nullptr && !backend) backend = make_chosen_backend(choice, request, *child);
    return backend;
  }

 private:
  /// Transfers whose CPU buffers have copies on the device.
  struct DeviceCopies {
    std::vector<Transfer> transfers;
    std::vector<DeviceMemory> copies;
  };

  /// Returns whether the call was captured.
  bool launch(const Op& op, Stream stream, Watch& watch) {
    const bool captured = cuda_.is_capturing(stream);
    const LaunchGate::Turn turn = gate_.pass(op, captured, watch);
    const bool moves_data = !is_empty(op.in) || !is_empty(op.out);
    Flight& flight = watchdog_->prepare(watch);
    submit(flight, moves_data, captured, stream);
    if (moves_data) issue(op, stream, watch);
    mark_launched(flight, stream, watch);
    return captured;
  }

  void launch(Flight& flight, std::span<const Transfer> transfers, Stream stream, Watch& watch) {
    for (const Transfer& transfer : transfers) {
      if (transfer.peer() != team_.rank()) flight.transfers.push_back(signature_of(transfer));
    }
    const bool moves_data = !std::ranges::all_of(transfers, is_empty, &Transfer::buffer);
    submit(flight, moves_data, cuda_.is_capturing(stream), stream);
    watchdog_->await_clearance(flight);
    if (moves_data) {
      const LaunchGate::Turn turn = gate_.take_turn(watch);
      issue(transfers, stream, watch);
    }
    mark_launched(flight, stream, watch);
  }

  /// A flight goes to the watchdog before NCCL sees it, since NCCL may wait for peers to connect.
  void submit(Flight& flight, bool moves_data, bool captured, Stream stream) {
    if (captured) watchdog_->note_capture();
    flight.captured = captured;
    flight.on_stream = moves_data && !captured;
    if (flight.on_stream) cuda_.record(flight.start, stream);
    watchdog_->submit();
  }

  /// A non-blocking communicator launches from a thread of its own, where cudaStreamPerThread is another
  /// stream.
  template <class Work>
  void issue(const Work& work, Stream stream, Watch& watch) {
    const auto order = [this](Stream earlier, Stream later) {
      cuda_.record(bridge_mark_, earlier);
      cuda_.order_after(bridge_mark_, later);
    };
    const bool bridged = cuda_.is_per_thread(stream);
    if (bridged && !bridge_) {
      bridge_mark_ = cuda_.make_event(false);
      bridge_ = cuda_.make_stream();
    }
    if (bridged) order(stream, bridge_.get());
    State state = communicator_->issue(work, bridged ? bridge_.get() : stream);
    for (Backoff backoff(team_.cores()); state == State::in_progress && backoff.pause();) {
      state = communicator_->state();
    }
    if (state != State::ready)
      watchdog_->await_launch([this] { return communicator_->state() == State::ready; }, watch.timeout());
    if (bridged) order(bridge_.get(), stream);
  }

  void mark_launched(Flight& flight, Stream stream, Watch& watch) {
    if (flight.on_stream) cuda_.record(flight.end, stream);
    flight.launched = true;
    // The watchdog's thread may have ended before it saw the flight.
    if (team_.failed()) watchdog_->await_launch([] { return false; }, watch.timeout());
  }

  void await_all(Milliseconds timeout) {
    watchdog_->await([this] { return watchdog_->has_landed(watchdog_->submitted()); }, timeout);
  }

  /// NCCL pairs a rank's sends to itself with its receives, in order, and only within one group call.
  void check_own_pairs(std::span<const Transfer> transfers, Watch& watch) const {
    const auto next_own = [&](auto from, bool is_send) {
      return std::find_if(from, transfers.end(), [&](const Transfer& transfer) {
        return transfer.peer() == team_.rank() && transfer.is_send() == is_send;
      });
    };
    auto send = next_own(transfers.begin(), true);
    auto receive = next_own(transfers.begin(), false);
    for (; send != transfers.end() && receive != transfers.end();
         send = next_own(send + 1, true), receive = next_own(receive + 1, false)) {
      if (send->buffer().type() != receive->buffer().type() ||
          send->buffer().count() != receive->buffer().count()) {
        watch.fail(transfer_mismatch(team_, team_.rank(), signature_of(*send), signature_of(*receive)));
      }
    }
    if (send == receive) return;
    throw_invalid(
        "the peer is {}, this rank itself, and nothing in the call matches it; nccl runs even isend and "
        "irecv "
        "in order, so both ends must be in one exchange",
        team_.rank());
  }

  // CPU buffers are copied whole, since peers with CUDA buffers make one call. The copies are made on an idle
  // stream and waited for, so no failure can leave one of them pending on the caller's memory.

  DeviceMemory copy_to_device(const ConstBuffer& buffer, bool with_contents) {
    const DeviceMemory memory = cuda_.allocate(buffer.size_bytes(), copies_.get(), copies_.get());
    if (with_contents) cuda_.copy(memory.get(), buffer.data(), buffer.size_bytes(), copies_.get());
    cuda_.synchronize(copies_.get());
    // A pair's members go in reverse order, so the stream outlives what is freed on it.
    return {std::make_shared<std::pair<OwnedStream, DeviceMemory>>(copies_, memory), memory.get()};
  }

  /// After a failure NCCL may use the memory until its abort has finished.
  DeviceMemory upload(const ConstBuffer& buffer, bool with_contents) {
    if (is_empty(buffer)) return nullptr;
    const DeviceMemory memory = copy_to_device(buffer, with_contents);
    return {memory.get(), [this, memory](void*) {
              if (team_.failed()) communicator_->keep(memory);
            }};
  }

  void download(void* to, const DeviceMemory& from, std::size_t bytes) {
    cuda_.copy(to, from.get(), bytes, copies_.get());
    cuda_.synchronize(copies_.get());
  }

  void run_from_cpu(const Op& op, Watch& watch) {
    const DeviceMemory in = upload(op.in, true);
    const DeviceMemory out = upload(op.out, false);
    Op on_device = op;
    on_device.in = ConstBuffer(in.get(), op.in.count(), op.in.type(), device_);
    on_device.out = Buffer(out.get(), op.out.count(), op.out.type(), device_);
    launch(on_device, lane_.get(), watch);
    await_all(watch.timeout());
    download(op.out.data(), out, op.out.size_bytes());
  }

  DeviceCopies copy_transfers_to_device(std::span<const Transfer> transfers) {
    DeviceCopies staged;
    for (const Transfer& transfer : transfers) {
      const bool on_cpu = is_on_cpu(transfer.buffer());
      staged.copies.push_back(on_cpu ? upload(transfer.buffer(), transfer.is_send()) : nullptr);
      staged.transfers.push_back(on_cpu ? relocated(transfer, staged.copies.back().get(), device_)
                                        : transfer);
    }
    return staged;
  }

  void bring_back(std::span<const Transfer> transfers, const DeviceCopies& staged) {
    const DeviceScope scope(cuda_, device_.index());
    for (std::size_t index = 0; index < transfers.size(); ++index) {
      if (transfers[index].is_send() || !staged.copies[index]) continue;
      download(target_of(transfers[index]), staged.copies[index], transfers[index].buffer().size_bytes());
    }
  }

  const Cuda& cuda_;
  Device device_;
  std::string compute_capability_;
  Team& team_;
  Milliseconds closing_timeout_;
  std::unique_ptr<NcclCommunicator> communicator_;
  LaunchGate gate_;
  OwnedStream lane_;  // where calls on CPU buffers run
  OwnedStream copies_;
  OwnedStream bridge_;  // where calls on cudaStreamPerThread run, from the first
  Event bridge_mark_;
  Event mark_;
  Buffer barrier_token_;
  std::optional<Watchdog> watchdog_;
};

}  // namespace

std::unique_ptr<Backend> make_nccl_backend(Device device, Watch& watch) {
  const Cuda& cuda = *load_cuda().cuda;
  std::unique_ptr<Backend> backend;
  DeviceTask(cuda, device.index(), [&] {
    backend = std::make_unique<NcclBackend>(cuda, device,
                                            NcclCommunicator::create(cuda, device.index(), watch), watch);
  }).get();
  return backend;
}

}  // namespace collectives::detail
