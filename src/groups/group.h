#pragma once

#include <collectives/group.h>

#include <memory>

#include "backends/backend.h"
#include "call/recorder.h"
#include "groups/placement.h"
#include "groups/settings.h"
#include "groups/untaken_errors.h"
#include "groups/worker.h"

namespace collectives::detail {

inline constexpr Signature forming{.kind = OpKind::form_group};

struct GroupPair;
struct Operation;
struct Succession;

/// A coordinator's place in the line that shrink(), repair() and grow() continue. Its CPU group holds it.
struct Epoch {
  /// Whether it came from init(), or from a coordinator that did by way of those three.
  bool is_whole_job = false;
  /// Whether this process joined with it.
  bool is_first_here = false;
  ShrinkReport report;
  std::atomic<bool> is_over{false};
  /// Whether a thread is in one of the three.
  std::atomic<bool> is_ending{false};
  std::shared_ptr<Succession> succession;
};

/// The state behind a ProcessGroup, and the one path that every call takes: it is validated, numbered,
/// recorded and handed to the backend, and whatever goes wrong becomes the group's error.
class Group : public std::enable_shared_from_this<Group> {
 public:
  class Turn;

  /// It cannot take calls until it has a backend.
  static std::shared_ptr<Group> make(std::shared_ptr<ControlPlane> plane, std::uint64_t id,
                                     std::vector<int> plane_ranks, Settings settings, bool is_device_group);

  Team& team() noexcept { return team_; }
  const Settings& settings() const noexcept { return settings_; }
  const Recorder& recorder() const noexcept { return recorder_; }
  /// How many collectives have been called, refused ones too.
  std::uint64_t sequence() const noexcept { return sequence_.load(std::memory_order_relaxed); }
  UntakenErrors& untaken_errors() noexcept { return untaken_errors_; }
  /// Null in a job without GPUs.
  Placement* placement() const noexcept { return placement_.get(); }
  bool in_forked_child() const noexcept { return mark_.in_child(); }
  void refuse_if_forked() const;

  // Where a coordinator with GPUs has chosen this group for a call, `other` is its other one.
  void run(Op&& op, const CallOptions& options, Group* other = nullptr);
  void exchange(std::span<const Transfer> transfers, const CallOptions& options, Group* other);
  std::shared_ptr<Operation> post(const Transfer& transfer, const CallOptions& options, Group* other);
  /// As run(), and returns the call's end.
  std::shared_ptr<Operation> start_on_stream(Op&& op, const CallOptions& options, Group* other);
  /// Leaves run() to the worker that serves `handle`'s async(), once the arguments have passed.
  std::shared_ptr<Operation> queue(Op&& op, const CallOptions& options, const GroupPair& handle,
                                   Group* other);
  /// With `waits`, the receive has finished when this returns.
  std::shared_ptr<Operation> post_from_any(const Buffer& data, int tag, int& sender, bool waits,
                                           const CallOptions& options, Group* other);
  /// Needs a Turn.
  std::shared_ptr<std::byte> allocate_shared(std::size_t bytes, const CallOptions& options);
  /// A coordinator passes its device group, which the function may use too.
  std::shared_ptr<Operation> submit(std::function<void()> calls, std::shared_ptr<Group> device_group);
  void synchronize(std::optional<Stream> stream, const CallOptions& options);
  void throw_if_failed() {
    if (team_.failed()) throw_team_error({.kind = OpKind::between_calls});
  }
  /// Throws an error that the application has yet to be told of, if there is one.
  void throw_untold_error();
  /// Waits for what async() has queued.
  [[gnu::always_inline]] void catch_up(const CallOptions& options = {}) {
    if (mark_.in_child() || worker_.is_ahead()) wait_for_worker(options);
    if (cpu_sibling_) catch_up_with_coordinator(options);
  }

  /// Runs `body(Watch&)` as a call of this group.
  template <class Body>
  [[gnu::always_inline]] void perform(const Signature& call, Milliseconds timeout, const Body& body) {
    if (team_.failed()) throw_team_error(call);
    const InCall in_call;
    const TimePoint start = settings_.tracer ? Clock::now() : TimePoint();
    const std::uint64_t entry = recorder_.begin(call);
    team_.status().begin(call);
    try {
      Watch watch(team_, call, timeout);
      body(watch);
    } catch (const std::exception& error) {
      throw_failure(error, call, entry, start);
    }
    recorder_.end(entry, CallRecord::State::returned);
    if (settings_.tracer) settings_.tracer->add_call(team_.label(), call, start);
  }

  /// Checks a call's transfers and options, and returns its timeout.
  Milliseconds admit(const Signature& call, std::span<const Transfer> transfers, const CallOptions& options);
  /// Says which call was refused, and in which group.
  [[noreturn]] void refuse(const Signature& call, const Error& error);
  /// The same for a collective that has yet to take its number. Needs a Turn.
  [[noreturn]] void refuse_collective(OpKind kind, const Error& error) {
    refuse({.sequence = take_number(), .kind = kind}, error);
  }
  /// Throws unless a CUDA buffer is on this rank's device.
  void check_placement(const ConstBuffer& buffer) const;

 private:
  Group(std::shared_ptr<ControlPlane> plane, std::uint64_t id, std::vector<int> plane_ranks,
        Settings settings, bool is_device_group);

  friend struct GroupPair;

  bool is_worker_thread() const noexcept {
    return worker_.is_this_thread() || (cpu_sibling_ && cpu_sibling_->worker_.is_this_thread());
  }
  std::uint64_t take_number() noexcept {
    sequence_.store(sequence() + 1, std::memory_order_relaxed);
    return sequence();
  }
  /// Makes the task of async() that this thread is running, if any, last until the call has left its stream.
  void extend_task(Stream stream, const Watch& watch) {
    if (is_device_group_ && Worker::in_task()) add_last_call_to_task(stream, watch);
  }
  void add_last_call_to_task(Stream stream, const Watch& watch);
  /// Returns the timeout, and fills in all of `call` but its number.
  Milliseconds check_collective(Op& op, const CallOptions& options, Signature& call) const;
  /// Runs `body` with the transfers known to the Placement, and passes what that makes of each to `note`.
  template <class Note, class Body>
  void count_transfers(std::span<const Transfer> transfers, const Note& note, const Body& body);
  std::shared_ptr<Operation> start_transfer(const Transfer& transfer, const CallOptions& options,
                                            Group* other, bool has_turn);
  [[noreturn]] void throw_team_error(const Signature& call);
  void wait_for_worker(const CallOptions& options);
  void catch_up_with_coordinator(const CallOptions& options);
  Milliseconds timeout_of(const CallOptions& options) const;
  /// Returns the timeout.
  Milliseconds check_transfers(std::span<const Transfer> transfers, const CallOptions& options) const;
  Error refusal(const Signature& call, const std::exception& error) const;
  [[noreturn]] void throw_failure(const std::exception& error, const Signature& call, std::uint64_t entry,
                                  TimePoint start);

  ForkMark mark_;
  Settings settings_;
  bool is_device_group_;
  std::shared_ptr<Group> cpu_sibling_;  // of a device group; its worker runs the coordinator's tasks
  /// Names the thread whose Turn it is.
  std::atomic<std::uintptr_t> caller_{0};
  /// Written only during a Turn. Collectives that were refused outside one are added at the next.
  std::atomic<std::uint64_t> sequence_{0};
  std::atomic<std::uint64_t> refused_outside_{0};
  Recorder recorder_;
  Team team_;
  UntakenErrors untaken_errors_{team_};
  std::shared_ptr<Placement> placement_;
  std::shared_ptr<void> placement_checks_;  // a device group's, which outlives neither team

 public:
  // Set while the coordinator is formed, before any handle to it exists.
  std::unique_ptr<Backend> backend;
  Epoch epoch;
  /// The standing answer that goes with the group: to others who want its key, or to its newcomers.
  Team::Subscription standing_answer;

  /// Claims on the keys of failed new_group() calls whose mail a rank has yet to read.
  std::vector<Team::Subscription> spoilt_keys;

 private:
  Worker worker_;  // last, so that it stops first
};

/// A thread's use of a group, for one call or for a task of several. It waits for what async() has queued,
/// and then refuses to start if another thread is in the group or an earlier error has yet to be thrown. A
/// collective that it refuses uses up its number, like any other.
///
/// The application does not choose when the worker or a callback runs, so a clash with those is waited out.
class Group::Turn {
 public:
  [[gnu::always_inline]] Turn(Group& group, OpKind kind, const CallOptions& options = {},
                              Group* other = nullptr)
      : group_(group) {
    if (calling_back == &group) [[unlikely]] {
      refuse(kind, "it could wait, so a completion callback of the group cannot make it");
    }
    group.catch_up(options);
    if (!try_take(group.is_worker_thread())) [[unlikely]] {
      contend(kind);
    }
    if (is_outermost_ && (other != nullptr || group.untaken_errors_.any() ||
                          group.refused_outside_.load(std::memory_order_relaxed) != 0)) [[unlikely]] {
      settle_earlier_calls(kind, other);
    }
  }
  /// For a callback, which cannot wait for another thread's call. See taken().
  Turn(Group& group, std::try_to_lock_t /*tag*/) noexcept : group_(group) { try_take(true); }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() { release(); }

  bool taken() const noexcept { return is_held_here(group_); }
  static bool is_held_here(const Group& group) noexcept {
    return (group.caller_ & ~by_library) == this_thread();
  }
  /// Refuses an async() that races with another thread's call.
  static void refuse_if_contended(Group& group);

 private:
  static constexpr std::uintptr_t by_library = 1;

  static std::uintptr_t this_thread() noexcept { return reinterpret_cast<std::uintptr_t>(&calling_back); }
  [[gnu::always_inline]] bool try_take(bool is_library) noexcept {
    std::uintptr_t nobody = 0;
    return is_outermost_ = group_.caller_.compare_exchange_strong(
               nobody, this_thread() | (is_library ? by_library : 0), std::memory_order_acquire);
  }
  void release() noexcept {
    if (is_outermost_) group_.caller_.store(0, std::memory_order_release);
  }
  void contend(OpKind kind);
  [[noreturn]] void refuse(OpKind kind, std::string_view why);
  void settle_earlier_calls(OpKind kind, Group* other);

  Group& group_;
  bool is_outermost_ = false;
};

/// A coordinator's two groups.
struct GroupPair {
  /// Registers both with the control plane. `id` names the coordinator, and is the same on all members.
  static GroupPair make(const std::shared_ptr<ControlPlane>& plane, std::uint64_t id,
                        const std::vector<int>& plane_ranks, const Settings& settings);

  /// Gives both their backends, the device group first. All members must have made the pair by now.
  void connect() const { connect(cpu->settings().timeout); }
  void connect(Milliseconds timeout) const;
  /// The last step of forming. No member goes on before all have their backends, so whatever one does next
  /// shows in the others' calls on the group, and not in the call that makes it.
  void await_members(Milliseconds timeout) const;

  std::shared_ptr<Group> cpu;
  std::shared_ptr<Group> device;
};

/// The way between the public handles and what is behind them.
struct Access {
  static GroupPair groups_of(const Communicator& handle) { return {handle.cpu_, handle.cuda_}; }
  static Group& cpu_group_of(const Communicator& handle) { return *handle.cpu_; }
  /// See Group::run().
  static Group* other_group(const Communicator& handle, const Group& chosen) {
    if (chosen.placement() == nullptr || handle.cpu_ == handle.cuda_) return nullptr;
    return (&chosen == handle.cpu_.get() ? handle.cuda_ : handle.cpu_).get();
  }
  /// For a task of several calls that starts on the CPU group.
  static Group::Turn take_turn(const Communicator& handle, OpKind kind, const CallOptions& options = {}) {
    return {*handle.cpu_, kind, options, other_group(handle, *handle.cpu_)};
  }
  static ProcessGroup process_group(const std::shared_ptr<Group>& group) { return ProcessGroup(group); }
  static GroupCoordinator coordinator(const GroupPair& groups) { return {groups.cpu, groups.device}; }
};

}  // namespace collectives::detail
