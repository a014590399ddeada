#include "experts/arguments.h"

#include <climits>

#include "base/names.h"
#include "call/validate.h"
#include "groups/group.h"

namespace collectives::detail {
namespace {

void check_range(std::string_view what, auto value, std::size_t most) {
  if (value < 1 || std::cmp_greater(value, most))
    throw_invalid("{} is {}, but must be from 1 to {}", what, value, most);
}

void check_memory(const Dispatch& plan, std::string_view what, const ConstBuffer& buffer) {
  validate_buffer(what, buffer);
  // Even an empty one decides where the rows that come are put.
  if (buffer.device().is_cuda())
    Access::cpu_group_of(plan.group).check_placement({buffer.data(), 1, buffer.type(), buffer.device()});
}

void check_elements(std::string_view what, const ConstBuffer& buffer, std::size_t rows, std::size_t each) {
  if (buffer.count() != rows * each)
    throw_invalid("{} has {} elements, but must have {} x {}", what, buffer.count(), rows, each);
}

template <class Number>
void read_numbers(const ConstBuffer& experts, int all_experts, int top_k, std::vector<int>& numbers) {
  numbers.clear();
  for (const Number expert : std::span(static_cast<const Number*>(experts.data()), experts.count())) {
    if (expert < -1 || expert >= all_experts) {
      throw_invalid("token {} chooses expert {}, but the experts are 0 to {}, and -1 is none",
                    numbers.size() / top_k, expert, all_experts - 1);
    }
    numbers.push_back(static_cast<int>(expert));
  }
}

}  // namespace

void check_layout(const ExpertLayout& layout, int ranks) {
  constexpr int most_experts = 1 << 16;
  check_range("experts_per_rank", layout.experts_per_rank, most_experts / ranks);
  check_range("top_k", layout.top_k, most_experts);
  check_range("the width", layout.width, std::size_t{1} << 28);
}

void check_dispatch(const Dispatch& plan, const ConstBuffer& tokens, const ConstBuffer& experts,
                    const Buffer& rows) {
  const ExpertLayout& layout = plan.layout;
  check_memory(plan, "`tokens`", tokens);
  check_memory(plan, "`experts`", experts);
  if (experts.type() != DataType::int32 && experts.type() != DataType::int64 && experts.count() != 0)
    throw_invalid("`experts` is {}, but must be int32 or int64", to_string(experts.type()));
  if (tokens.count() % layout.width != 0)
    throw_invalid("`tokens` has {} elements, but must have a multiple of the width, {}", tokens.count(),
                  layout.width);
  // An int numbers the rows of a rank that gets them all.
  const std::size_t count = tokens.count() / layout.width;
  if (const int most = INT_MAX / plan.group.size() / layout.top_k; std::cmp_greater(count, most))
    throw_invalid("there are {} tokens, but a rank can have at most {}", count, most);
  check_elements("`experts`", experts, count, layout.top_k);
  if (buffers_overlap(tokens, rows))
    throw_invalid("`tokens` lies in the rows of the last dispatch, which this one overwrites");
}

void read_experts(const Dispatch& plan, const ConstBuffer& experts, std::vector<int>& numbers) {
  const auto read =
      experts.type() == DataType::int64 ? read_numbers<std::int64_t> : read_numbers<std::int32_t>;
  read(experts, plan.layout.experts_per_rank * plan.group.size(), plan.layout.top_k, numbers);
}

void check_combine(const Dispatch& plan, const ConstBuffer& results, const ConstBuffer& weights,
                   const Buffer& out, const Buffer& rows) {
  if (plan.route.rows.empty()) throw_invalid("there has been no dispatch() to invert");
  const ExpertLayout& layout = plan.layout;
  const std::size_t tokens = plan.route.owners.size() / layout.top_k;
  const auto check = [&](std::string_view what, const ConstBuffer& buffer, DataType type, std::size_t count,
                         std::size_t each) {
    validate_buffer(what, buffer);
    if (buffer.type() != type)
      throw_invalid("{} is {}, but must be {}", what, to_string(buffer.type()), to_string(type));
    if (buffer.device() != rows.device())
      throw_invalid("{} is in {}, but the tokens were in {}", what, describe_place(buffer),
                    describe_place(rows));
    check_elements(what, buffer, count, each);
  };
  if (!is_training_float(results.type()))
    throw_invalid("`results` is {}, but must be float32, float16 or bfloat16", to_string(results.type()));
  check("`results`", results, results.type(), plan.own_rows(), layout.width);
  check("`out`", out, results.type(), tokens, layout.width);
  if (weights.count() != 0) check("`weights`", weights, DataType::float32, tokens, layout.top_k);
  if (buffers_overlap(out, results) || buffers_overlap(out, weights))
    throw_invalid("`out` overlaps `results` or `weights`");
}

}  // namespace collectives::detail
