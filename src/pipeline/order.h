// The order in which each stage computes, and the slots that it needs for that.
#pragma once

#include <collectives/schedule.h>

#include <vector>

namespace collectives::detail {

/// By stage.
using StepLists = std::vector<std::vector<pipeline::Step>>;

/// Whether the last stage passes activations on to the first.
constexpr bool is_ring(int stages, int chunks) { return stages > 1 && chunks > 1; }

/// The steps of make_schedule(), without the exchanges. The counts have been checked.
StepLists order_computations(pipeline::Schedule schedule, int stages, int micro_batches, int chunks);

/// Puts the exchanges between the computations of `micro_batches`.
StepLists add_exchanges(const StepLists& computations, int micro_batches, int chunks);

/// 1 if the step takes a slot of its chunk, -1 if it frees one, and otherwise 0.
int slots_taken(pipeline::Schedule schedule, const pipeline::Step& step);

/// The most slots that each chunk has in use during a stage's steps.
std::vector<int> count_slots(pipeline::Schedule schedule, const std::vector<pipeline::Step>& steps,
                             int chunks);

}  // namespace collectives::detail
