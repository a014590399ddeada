// Which layers each stage of a pipeline runs, and how. Link to collectives::pipeline.
#pragma once

#include <collectives/schedule.h>

#include <string>
#include <string_view>
#include <vector>

namespace collectives::pipeline {

/// What a layer computes again in its backward pass, rather than keep. The pipeline does `full` itself; the
/// modes in between mean what the layer makes of them.
enum class Recompute { none, selective, communication, both, full };

/// The enumerator's name.
std::string_view to_string(Recompute mode) noexcept;

/// A plan counts body layers only. The head goes before them on the first stage, and the tail after them on
/// the last.
struct Plan {
  /// layers[s][c] is the number of layers in chunk c of stage s, so {{18}, {12}} has two stages. The model
  /// runs through chunk 0 of every stage, then chunk 1, and so on.
  std::vector<std::vector<int>> layers{};
  Schedule schedule = Schedule::forward_only;
  /// The usual length of a batch, which decides LayerSetup::slots. Pipeline::run() takes others too.
  int micro_batches = 1;
  /// One for each body layer, in the model's order. Empty means none.
  std::vector<Recompute> recompute{};

  friend bool operator==(const Plan&, const Plan&) = default;
};

/// A value for Plan::layers in which the chunks differ by at most one layer, the earlier ones having more.
/// More chunks than layers is invalid_argument.
std::vector<std::vector<int>> split_evenly(int layers, int stages, int chunks = 1);

/// Throws invalid_argument, naming the field, if the plan contradicts itself. A Pipeline also checks that it
/// fits the layers and the group.
void validate(const Plan& plan);

/// The plan as the text of a plan file. docs/pipeline.md has the format.
std::string to_json(const Plan& plan);
/// A bad file, or one with a misspelt or repeated field, is invalid_argument, naming `source` or `path` and
/// the field. Other fields are ignored.
Plan parse_plan(std::string_view json, std::string_view source = "text");
Plan load_plan(const std::string& path);

}  // namespace collectives::pipeline
