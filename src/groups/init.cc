#include <collectives/init.h>

#include <numeric>

#include "base/errors.h"
#include "base/hash.h"
#include "base/wire.h"
#include "control/topology.h"
#include "cuda/runtime.h"
#include "groups/group.h"
#include "net/tls.h"

namespace collectives {
namespace detail {
namespace {

/// What a rank tells the others about its settings when it joins.
struct Note {
  std::string backends;
  bool traces;
  bool has_gpu;
};

Note note_of(const Member& member) {
  WireReader reader(member.note);
  return {reader.get<std::string>(), reader.get<char>() != 0, reader.get<char>() != 0};
}

void check_same_backends(Team& world) {
  Opinions opinions = world.opinions();
  for (int rank = 0; rank < world.size(); ++rank) opinions.add(rank, note_of(world.member(rank)).backends);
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
  const bool traces = !config.trace_folder.empty();
  const std::string backends =
      fmt::format("cpu_backend {}, device_backend {}{}{}", to_string(settings.cpu_backend),
                  to_string(settings.device_backend), describe({.channels = options.channels}),
                  config.encrypt ? "" : ", encryption off");
  const int gpus = options.device ? 0 : load_cuda().device_count;
  const bool has_gpu = gpus > 0 || settings.device.is_cuda();
  const auto plane = std::make_shared<ControlPlane>(
      join(JoinOptions{config, options.name,
                       encode(backends, static_cast<char>(traces), static_cast<char>(has_gpu))}),
      config);
  if (gpus > 0) settings.device = Device::cuda(plane->world().local_rank % gpus);
  if (!options.device) settings.why_cpu = load_cuda().problem;
  settings.has_gpus = std::ranges::any_of(plane->world().members, &Note::has_gpu, note_of);

  // Ids are seen in file names and on networks that are not encrypted.
  const auto id = WireReader(encode(derive_key(plane->world().secret, "world id"))).get<std::uint64_t>();
  if (traces) {
    settings.tracer = std::make_shared<Tracer>(
        fmt::format("{}/world-{:08x}-rank-{}.json", config.trace_folder, id >> 32, plane->rank()),
        plane->rank(), plane->size(), plane->logger());
  }
  std::vector<int> ranks(static_cast<std::size_t>(plane->size()));
  std::iota(ranks.begin(), ranks.end(), 0);
  const GroupPair world = GroupPair::make(plane, id, ranks, settings);
  plane->open();
  check_same_backends(world.cpu->team());
  if (std::ranges::any_of(plane->world().members, &Note::traces, note_of)) {
    Watch watch(world.cpu->team(), forming, settings.timeout);
    const TimePoint origin = agree_on_origin(watch);
    if (traces) settings.tracer->set_origin(origin);
  }
  world.connect();
  plane->logger().write(LogLevel::info,
                        fmt::format("joined {} ranks; CPU group on {}, device group on {}", plane->size(),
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
