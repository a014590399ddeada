#pragma once

#include <vector>

#include "planner/analyze/choice.h"
#include "planner/analyze/rank_costs.h"

namespace collectives::detail {

/// The costs of the chosen layers, for each process that has any. It uses up the trace's spans. Throws
/// invalid_argument if a clock was asked for that is not there.
std::vector<RankCosts> measure_layers(Trace& trace, TraceDialect dialect,
                                      const pipeline::AnalysisOptions& options);

}  // namespace collectives::detail
