// What the table and the picture of a plan both say.
#pragma once

#include <collectives/planner.h>

namespace collectives::detail {

/// "1f1b, 4 stages, 8 micro-batches".
std::string describe_schedule(const pipeline::Plan& plan, pipeline::Objective objective);

/// For each stage, such as "Embedding, 6 x Block". The plan fits the layers.
std::vector<std::string> describe_contents(const pipeline::LayerCosts& costs, const pipeline::Plan& plan);

/// For each stage, such as "4 full, 1 selective", or empty.
std::vector<std::string> describe_recompute(const pipeline::Plan& plan);

/// With about five digits, and at least all those before the point.
std::string format_figure(double value);

/// At most `most` characters of valid UTF-8. Whatever a terminal or XML would not take as text becomes '?'.
std::string printable(std::string_view text, std::size_t most);

}  // namespace collectives::detail
