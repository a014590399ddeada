// The first group of a world: the one that init() makes, or that survivors make with their newcomers.
#pragma once

#include "groups/group.h"

namespace collectives::detail {

/// What a rank tells the others about its settings when it joins.
struct Note {
  static Note of(const Member& member);
  std::string pack() const;

  std::string backends;
  bool traces = false;
  bool has_gpu = false;
};

/// What the members tell their newcomers besides who is who.
struct Welcome {
  static Welcome unpack(std::string_view bytes);
  std::string pack() const;

  /// The newcomers have this world rank and the higher ones.
  int first_newcomer = 0;
  ShrinkReport report{};
  /// Of the traces, by the wall clock, or zero.
  Clock::rep trace_origin = 0;
};

/// Registers a group of all the plane's members, and opens the plane.
GroupPair open_world(const std::shared_ptr<ControlPlane>& plane, Settings settings);

/// How long a newcomer that falls silent can hold up the making of a world. GPUs may need longer than that.
Milliseconds joining_time(const Admission& world);
/// GroupPair::connect() for such a world.
void connect_with_newcomers(const GroupPair& world);

/// A world with newcomers counts only once the survivors have decided so. Each of them then calls this.
void confirm_newcomers(const GroupPair& world, const Welcome& welcome);
/// Whether they have. It waits until they do, or give the world up.
bool await_confirmation(const GroupPair& world, const Welcome& welcome);

}  // namespace collectives::detail
