// How a layer-cost file spells things, which is also how errors name them.
#pragma once

#include <collectives/layer_costs.h>

#include <array>
#include <string>
#include <string_view>

namespace collectives::detail {

struct ModeFields {
  pipeline::Recompute mode;
  const char* memory;
  const char* time;
  const char* coefficient;
  double default_coefficient;
};

/// In the order of Recompute.
inline constexpr auto mode_fields = std::to_array<ModeFields>({
    {pipeline::Recompute::none, "memory_activation", "backward_time", "backward_coef", 0},
    {pipeline::Recompute::selective, "memory_select_rec", "select_rec_time", "select_rec_coef", 0.04},
    {pipeline::Recompute::communication, "memory_select_comm", "select_comm_time", "select_comm_coef", 0.125},
    {pipeline::Recompute::both, "memory_both_comm_select", "both_comm_select_time", "both_comm_select_coef",
     0.165},
    {pipeline::Recompute::full, "memory_recompute", "recompute_time", "recompute_coef", 0.5},
});

inline constexpr const char* weights_share_field = "backward_weights_share";
inline constexpr std::string_view allowed_shares = "a number from 0 to 1";

/// No sum or product of figures this large overflows.
inline constexpr double largest_cost = 1e30;
inline constexpr std::string_view allowed_costs = "a number from 0 to 1e30";

/// Throws invalid_argument, naming `what`, unless `value` is one of allowed_costs.
void check_cost(std::string_view what, double value);
/// Checks a speed or a bandwidth, which costs are divided by.
void check_rate(std::string_view what, double value);

/// "<field> of layer "<name>"".
std::string field_of_layer(std::string_view field, std::string_view name);

}  // namespace collectives::detail
