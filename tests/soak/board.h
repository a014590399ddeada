// The memory that a trial of the membership scenario shares with all its processes.
#pragma once

#include <array>
#include <atomic>
#include <span>

#include "soak/scenario.h"

namespace collectives::soak {

/// What a process is doing, and so where a second fault can strike.
enum class Phase { none, repair, grow, restore };

struct Board {
  static constexpr const char* descriptor_variable = "SOAK_BOARD";
  static constexpr const char* seat_variable = "SOAK_SEAT";
  static constexpr int usual_size = 6;
  static constexpr std::size_t most_processes = 1024;

  /// One process.
  struct Seat {
    std::atomic<int> pid;
    std::atomic<bool> has_ended;
    /// The last fault in which an error may name it, or the others may leave it out.
    std::atomic<int> suspect_in;
    /// The signal that it was last sent, until it is resumed.
    std::atomic<int> signal;
    /// Zero until it has joined.
    std::atomic<std::uint64_t> group;
    std::atomic<int> group_size;
    /// When the step began that ended in its last whole save.
    std::atomic<TimePoint> saved_at;
  };

  /// The process that first enters `phase` strikes a random one, after the delay.
  struct Ambush {
    std::atomic<Phase> phase;
    std::atomic<bool> is_under_way;
    std::atomic<bool> has_struck;
    int signal;
    std::uint32_t victim;
    std::chrono::microseconds delay;
  };

  struct Succession {
    std::atomic<std::uint64_t> from;
    std::atomic<std::uint64_t> to;
  };

  static std::shared_ptr<Board> map(int descriptor);
  std::span<Seat> taken_seats() { return std::span(seats).first(processes); }
  bool is_suspect(const Seat& seat) const { return seat.suspect_in == fault; }
  void strike(Seat& seat, int signal);
  /// The group's successor, or zero. Unless there is one, `proposed` becomes it.
  std::uint64_t successor_of(std::uint64_t group, std::uint64_t proposed = 0);

  /// Counts from 1.
  std::atomic<int> fault;
  std::atomic<bool> is_network_at_fault;
  std::atomic<TimePoint> disturbed_at;
  std::atomic<int> wanted_size;
  std::atomic<bool> is_finished;
  /// The latest version whose save has returned on some rank.
  std::atomic<std::uint64_t> saved_version;
  std::atomic<int> arrivals;
  Ambush ambush;
  std::atomic<std::size_t> processes;
  std::array<Seat, most_processes> seats;
  std::array<Succession, most_processes> successions;
};

/// What each process of such a trial does.
void keep_working(const TrialOptions& options);

}  // namespace collectives::soak
