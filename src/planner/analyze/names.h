// The names that the user asks for, and help when they match nothing.
#pragma once

#include <collectives/analyze.h>

#include <map>
#include <string>
#include <vector>

#include "planner/analyze/trace.h"

namespace collectives::detail {

struct WantedNames {
  /// The body's come first.
  std::vector<WantedName> names;
  /// Of the model, if a file gave it.
  std::string model;
};

/// From the options and, for the kinds that they leave open, from the file `model_layers` unless that is
/// empty.
WantedNames gather_wanted_names(const pipeline::AnalysisOptions& options, const std::string& model_layers);

/// The names that take the most time in the traces seen so far.
class LikelyNames {
 public:
  void add(const Trace& trace);
  void add(const std::string& name, double time);

  /// Lines for an error, those most like `wanted` first. Empty if no name could be a layer's.
  std::string describe(std::string_view wanted) const;
  /// A line that says how to record the modules, if the traces lack them. Otherwise empty.
  std::string advise_recording() const;

 private:
  struct Entry {
    double time = 0;
    int instances = 0;
  };

  std::map<std::string, Entry> entries_;
  bool is_pytorch_ = false;
  bool has_modules_ = false;
  bool is_compiled_ = false;
};

}  // namespace collectives::detail
