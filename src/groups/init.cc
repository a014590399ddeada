#include <collectives/init.h>

#include <numeric>

#include "base/errors.h"
#include "base/hash.h"
#include "base/wire.h"
#include "bootstrap/join.h"
#include "bootstrap/launcher_notice.h"
#include "bootstrap/newcomer.h"
#include "control/overlay.h"
#include "control/topology.h"
#include "cuda/runtime.h"
#include "groups/world.h"

namespace collectives {
namespace detail {
namespace {

/// A newcomer that the members cannot reach would otherwise hold up every repair() and grow().
constexpr int most_invitations = 8;

void check_same_backends(Team& world) {
  Opinions opinions = world.opinions();
  for (int rank = 0; rank < world.size(); ++rank) opinions.add(rank, Note::of(world.member(rank)).backends);
  if (opinions.unanimous()) return;
  throw world.make_error(
      opinions.violation("the ranks disagree on the backends",
                         "Give every rank the same COLLECTIVES_CPU_BACKEND, "
                         "COLLECTIVES_DEVICE_BACKEND and COLLECTIVES_ENCRYPT, or the same options."),
      forming);
}

/// Rank 0's clock at the start is the origin of every trace, and each rank learns it from its parent in a
/// tree. A reading that the parent sends was taken between the question and the answer, which bounds the
/// offset between the two clocks.
TimePoint agree_on_origin(Watch& watch) {
  constexpr std::uint64_t topic = hash_text("clock");
  constexpr int samples = 4;
  Team& world = watch.team();
  const auto now = [] { return Clock::now().time_since_epoch().count(); };
  Clock::rep origin = now();
  if (world.rank() != 0) {
    const int parent = parent_in_tree(world.rank());
    Clock::rep least = std::numeric_limits<Clock::rep>::min();
    Clock::rep most = std::numeric_limits<Clock::rep>::max();
    for (int left = samples; left > 0; --left) {
      const Clock::rep asked = now();
      world.send(parent, topic);
      const std::string answer = world.receive(parent, topic, watch).body;
      WireReader reader(answer);
      origin = reader.get<Clock::rep>();
      const auto reading = reader.get<Clock::rep>();
      least = std::max(least, asked - reading);
      most = std::min(most, now() - reading);
    }
    // Ranks of one machine share a clock, so an offset that could be zero is.
    origin += least <= 0 && most >= 0 ? 0 : std::midpoint(least, most);
  }
  for (const int distance : link_distances(world.size() - world.rank())) {
    const int child = world.rank() + distance;
    for (int left = parent_in_tree(child) == world.rank() ? samples : 0; left > 0; --left) {
      world.receive(child, topic, watch);
      world.send(child, topic, encode(origin, now()));
    }
  }
  return TimePoint(Clock::duration(origin));
}

/// Adds what follows from this rank's place in the world.
Settings settings_in(const ControlPlane& plane, Settings settings, int gpus) {
  const Admission& world = plane.world();
  if (gpus > 0) settings.device = Device::cuda(world.local_rank % gpus);
  if (const std::string& folder = plane.config().trace_folder; !folder.empty()) {
    const int rank = world.members[world.rank].world_rank;
    settings.tracer = std::make_shared<Tracer>(
        fmt::format("{}/world-{:08x}-rank-{}.json", folder, world.job->facts.id >> 32, rank), rank,
        world.next_world_rank, plane.logger());
  }
  return settings;
}

GroupPair form_first_world(Admission admission, const Settings& settings, int gpus) {
  const auto plane = std::make_shared<ControlPlane>(std::move(admission), LinkUpLimit{settings.timeout});
  GroupPair world = open_world(plane, settings_in(*plane, settings, gpus));
  check_same_backends(world.cpu->team());
  if (std::ranges::any_of(plane->world().members, &Note::traces, Note::of)) {
    Watch watch(world.cpu->team(), forming, settings.timeout);
    const TimePoint origin = agree_on_origin(watch);
    if (const auto& tracer = world.cpu->settings().tracer) tracer->set_origin(origin);
  }
  world.connect();
  return world;
}

/// Empty if the members have gone on without this attempt.
GroupPair accept_invitation(Admission admission, const Settings& settings, int gpus) {
  const Welcome welcome = Welcome::unpack(admission.welcome);
  const LinkUpLimit limit{joining_time(admission), [] { return false; }};
  const auto plane = std::make_shared<ControlPlane>(std::move(admission), limit);
  GroupPair world = open_world(plane, settings_in(*plane, settings, gpus));
  if (const auto& tracer = world.cpu->settings().tracer; tracer && welcome.trace_origin != 0)
    tracer->set_origin(from_wall_time(welcome.trace_origin));
  connect_with_newcomers(world);
  world.cpu->epoch.is_first_here = true;
  world.cpu->epoch.report = welcome.report;
  return await_confirmation(world, welcome) ? world : GroupPair();
}

GroupPair join_running_job(Admission admission, const Settings& settings, int gpus) {
  const std::shared_ptr<Job> job = admission.job;
  for (;; admission = await_another_invitation(job)) {
    Error problem(ErrorCode::timeout, "the members went on without it");
    try {
      if (GroupPair world = accept_invitation(std::move(admission), settings, gpus); world.cpu) return world;
    } catch (const Error& error) {
      problem = error;
    }
    job->logger().write(LogLevel::info, fmt::format("an attempt to join failed: {}", problem.what()));
    const bool is_unfit =
        problem.code() != ErrorCode::peer_lost && problem.code() != ErrorCode::timeout &&
        (problem.culprits().empty() || std::ranges::count(problem.culprits(), job->self.world_rank) != 0);
    if (!is_unfit && job->invitations < most_invitations) continue;
    tell_launcher(job->self.launcher_socket, {Notice::Kind::gave_up});
    throw Error(problem.code(), fmt::format("init() was invited to the job at {}, but could not join: {}",
                                            to_string(job->home), problem.what()));
  }
}

template <class Join>
GroupCoordinator start_world(const GroupOptions& options, const Join& join) {
  validate(options);
  Config config = Config::from_environment();
  Settings settings = Settings{.name = {},
                               .cpu_backend = config.cpu_backend,
                               .device_backend = config.device_backend,
                               .timeout = config.timeout}
                          .with(options, "world");
  config.timeout = settings.timeout;
  if (options.log) config.log_sink = std::make_shared<LogSink>(options.log);
  const int gpus = options.device ? 0 : load_cuda().device_count;
  if (!options.device) settings.why_cpu = load_cuda().problem;
  const Note note{
      .backends = fmt::format("cpu_backend {}, device_backend {}{}{}", to_string(settings.cpu_backend),
                              to_string(settings.device_backend), describe({.channels = options.channels}),
                              config.encrypt ? "" : ", encryption off"),
      .traces = !config.trace_folder.empty(),
      .has_gpu = gpus > 0 || settings.device.is_cuda()};
  Admission admission = join(JoinOptions{config, options.name, note.pack(), note.backends});
  const auto form = admission.welcome.empty() ? form_first_world : join_running_job;
  const GroupPair world = form(std::move(admission), settings, gpus);
  const Team& team = world.cpu->team();
  tell_launcher(config.launcher_socket,
                {.kind = Notice::Kind::joined, .job = team.plane()->world().job->facts.id});
  team.plane()->logger().write(
      LogLevel::info, fmt::format("joined {} ranks; CPU group on {}, device group on {}", team.size(),
                                  world.cpu->backend->name(), world.device->backend->name()));
  return Access::coordinator(world);
}

}  // namespace
}  // namespace detail

GroupCoordinator init(const GroupOptions& options) {
  return detail::start_world(options, detail::join_from_environment);
}

GroupCoordinator init(int rank, int size, std::string_view address, const GroupOptions& options) {
  return detail::start_world(
      options, [&](const detail::JoinOptions& join) { return join_at(rank, size, address, join); });
}

GroupCoordinator init(int rank, int size, Store& store, const GroupOptions& options) {
  return detail::start_world(
      options, [&](const detail::JoinOptions& join) { return join_through(rank, size, store, join); });
}

}  // namespace collectives
