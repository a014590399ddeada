#pragma once

#include <collectives/group.h>

#include <memory>

#include "backends/backend.h"
#include "core/recorder.h"
#include "groups/settings.h"
#include "groups/worker.h"

namespace collectives::detail {

inline constexpr Signature forming{.kind = OpKind::form_group};

/// The state behind a ProcessGroup, and the one path that every call takes: it is validated, numbered,
/// recorded and handed to the backend, and whatever goes wrong becomes the group's error.
class Group {
 public:
  /// It cannot take calls until it has a backend.
  static std::shared_ptr<Group> make(std::shared_ptr<ControlPlane> plane, std::uint64_t id,
                                     std::vector<int> world_ranks, Settings settings, bool is_device_group);

  Team& team() noexcept { return team_; }
  const Settings& settings() const noexcept { return settings_; }
  const Recorder& recorder() const noexcept { return recorder_; }
  /// How many collectives have been called, refused ones too.
  std::uint64_t sequence() const noexcept { return sequence_; }
  bool in_forked_child() const noexcept { return mark_.in_child(); }
  void refuse_if_forked() const;

  void run(Op&& op, const CallOptions& options);
  void exchange(std::span<const Transfer> transfers, const CallOptions& options);
  std::shared_ptr<Completion> post(const Transfer& transfer, const CallOptions& options);
  std::shared_ptr<std::byte> allocate_shared(std::size_t bytes, const CallOptions& options);
  std::shared_ptr<Completion> submit(std::function<void()> calls, bool from_coordinator);
  void synchronize(std::optional<Stream> stream, const CallOptions& options);
  /// What every direct call does first: wait for what async() has queued.
  void catch_up(const CallOptions& options = {}) {
    if (mark_.in_child() || worker_.is_ahead()) wait_for_worker(options);
    if (cpu_sibling_) catch_up_with_coordinator(options);
  }

  /// Runs `body(Watch&)` as a call of this group.
  template <class Body>
  void perform(const Signature& call, Milliseconds timeout, const Body& body) {
    if (team_.failed()) throw team_.error(call);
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

  /// Says which call was refused, and in which group.
  [[noreturn]] void refuse(const Signature& call, const Error& error);

 private:
  Group(std::shared_ptr<ControlPlane> plane, std::uint64_t id, std::vector<int> world_ranks,
        Settings settings, bool is_device_group);

  friend struct GroupPair;

  void wait_for_worker(const CallOptions& options);
  void catch_up_with_coordinator(const CallOptions& options);
  void check_placement(const ConstBuffer& buffer) const;
  Milliseconds timeout_of(const CallOptions& options) const;
  /// Returns the timeout.
  Milliseconds admit(const Signature& call, std::span<const Transfer> transfers, const CallOptions& options);
  Error refusal(const Signature& call, const std::exception& error) const;
  [[noreturn]] void throw_failure(const std::exception& error, const Signature& call, std::uint64_t entry,
                                  TimePoint start);

  ForkMark mark_;
  Settings settings_;
  bool is_device_group_;
  std::shared_ptr<Group> cpu_sibling_;  // of a device group; its worker runs the coordinator's tasks
  std::uint64_t sequence_ = 0;
  Recorder recorder_;
  Team team_;

 public:
  // Set while the coordinator is formed, before any handle to it exists.
  std::unique_ptr<Backend> backend;
  ShrinkReport shrink_report;
  Team::Subscription claim_on_key;

  bool was_shrunk = false;
  /// Claims on the keys of failed new_group() calls whose mail a rank has yet to read.
  std::vector<Team::Subscription> spoilt_keys;

 private:
  Worker worker_;  // last, so that it stops first
};

/// A coordinator's two groups.
struct GroupPair {
  /// Registers both with the control plane. `id` names the coordinator, and is the same on all members.
  static GroupPair make(const std::shared_ptr<ControlPlane>& plane, std::uint64_t id,
                        const std::vector<int>& world_ranks, const Settings& settings);

  /// Gives both their backends, the device group first. All members must have made the pair by now.
  void connect() const;
  /// The last step of forming. No member goes on before all have their backends, so whatever one does next
  /// shows in the others' calls on the group, and not in the call that makes it.
  void await_members() const;

  std::shared_ptr<Group> cpu;
  std::shared_ptr<Group> device;
};

/// The way between the public handles and what is behind them.
struct Access {
  static GroupPair groups_of(const Communicator& handle) { return {handle.cpu_, handle.cuda_}; }
  static Group& cpu_group_of(const Communicator& handle) { return *handle.cpu_; }
  static ProcessGroup process_group(const std::shared_ptr<Group>& group) { return ProcessGroup(group); }
  static GroupCoordinator coordinator(const GroupPair& groups) { return {groups.cpu, groups.device}; }
};

}  // namespace collectives::detail
