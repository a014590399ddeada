// Runs trials of any scenario, and checks what is the same in all: hangs, crashes and leaks.
#pragma once

#include <map>

#include "soak/scenario.h"

namespace collectives::soak {

/// Adds the defects that a rank has reported to `findings`, and returns its other reports.
std::vector<Event> read_reports(int rank, const std::string& output, std::vector<Finding>& findings);

/// What the command that a scenario starts does.
void act_as_rank(const Scenario& scenario, const TrialOptions& options);

class Tally {
 public:
  void add(const Verdict& verdict);
  bool clean() const { return defects_ == decltype(defects_){}; }
  std::string table() const;

 private:
  struct Row {
    int trials = 0;
    int mid_call = 0;
    std::vector<Clock::duration> detections;
  };

  std::map<std::string, Row> rows_;
  std::array<int, defect_names.size()> defects_{};
};

}  // namespace collectives::soak
