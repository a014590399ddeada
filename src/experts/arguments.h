// The checks of a TokenExchange's arguments. They throw invalid_argument.
#pragma once

#include "experts/row_mover.h"

namespace collectives::detail {

void check_layout(const ExpertLayout& layout, int ranks);
/// `rows` are those of the last dispatch.
void check_dispatch(const Dispatch& plan, const ConstBuffer& tokens, const ConstBuffer& experts,
                    const Buffer& rows);
/// From CPU memory.
void read_experts(const Dispatch& plan, const ConstBuffer& experts, std::vector<int>& numbers);
void check_combine(const Dispatch& plan, const ConstBuffer& results, const ConstBuffer& weights,
                   const Buffer& out, const Buffer& rows);

}  // namespace collectives::detail
