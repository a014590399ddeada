// The processes of a node, which start in batches: the ranks together, and each replacement by itself.
#pragma once

#include <poll.h>

#include <list>
#include <map>

#include "launch/output.h"
#include "launch/reaper.h"

namespace collectives::detail {

/// A process's index counts all that were started before it.
class Processes {
 public:
  explicit Processes(const JobSpec& spec) : spec_(spec) {}

  /// Their output is labelled from `first_rank` up.
  void start(std::vector<ProcessSpec> processes, int first_rank);

  /// Adds the descriptors that are readable when there is an event.
  void add_waits(std::vector<pollfd>& waits) const;
  /// See Reaper.
  std::optional<ProcessEvent> next_event();
  void signal(std::size_t index, int signal);
  void signal_all(int signal);

  /// Their descendants too.
  void kill_all();
  /// Passes on the rest of their output, and returns what was captured, by index.
  std::map<std::size_t, std::string> finish();

 private:
  struct Batch {
    Batch(const JobSpec& spec, std::vector<ProcessSpec> processes, int first_rank, std::size_t first_index);

    std::size_t first;
    std::size_t size;
    OutputRelay output;
    std::optional<Reaper> reaper;
  };

  void retire(std::list<Batch>::iterator batch);

  const JobSpec& spec_;
  std::list<Batch> batches_;
  std::size_t started_ = 0;
  std::map<std::size_t, std::string> captured_;
};

}  // namespace collectives::detail
