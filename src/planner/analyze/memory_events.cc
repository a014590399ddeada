#include "planner/analyze/memory_events.h"

#include <algorithm>
#include <array>
#include <initializer_list>

#include "base/text.h"

namespace collectives::detail {
namespace {

/// A petabyte, which keeps every sum within what a layer-cost file takes.
constexpr std::int64_t max_tensor_bytes = std::int64_t{1} << 50;

constexpr std::uint32_t operand_set(std::initializer_list<int> operands) {
  std::uint32_t set = 0;
  for (const int operand : operands) set |= 1U << operand;
  return set;
}

struct WeightedOperator {
  /// Behind "aten::".
  std::string_view name;
  /// A bit for each operand that is a weight, a bias or a running statistic.
  std::uint32_t operands;
};

constexpr auto weighted_operators = std::to_array<WeightedOperator>({
    {"linear", operand_set({1, 2})},
    {"bilinear", operand_set({2, 3})},
    {"addmm", operand_set({0, 2})},
    {"embedding", operand_set({0})},
    {"embedding_bag", operand_set({0})},
    {"conv1d", operand_set({1, 2})},
    {"conv2d", operand_set({1, 2})},
    {"conv3d", operand_set({1, 2})},
    {"conv_transpose1d", operand_set({1, 2})},
    {"conv_transpose2d", operand_set({1, 2})},
    {"conv_transpose3d", operand_set({1, 2})},
    {"layer_norm", operand_set({2, 3})},
    {"group_norm", operand_set({2, 3})},
    {"rms_norm", operand_set({2})},
    {"batch_norm", operand_set({1, 2, 3, 4})},
    {"instance_norm", operand_set({1, 2, 3, 4})},
    {"prelu", operand_set({1})},
    {"lstm", operand_set({2})},
    {"gru", operand_set({2})},
    {"_native_multi_head_attention", operand_set({5, 6, 7, 8})},
    {"_transformer_encoder_layer_fwd", operand_set({3, 4, 5, 6, 10, 11, 12, 13, 14, 15, 16, 17})},
});

/// `type` is as C++ spells it. An operand that was not passed has none, and takes no room.
std::int64_t element_bytes(std::string_view type) {
  if (type.empty()) return 0;
  if (type == "signed char" || type == "unsigned char" || type.starts_with("c10::Float8")) return 1;
  if (type == "c10::Half" || type == "c10::BFloat16") return 2;
  if (type == "float") return 4;
  if (type == "double" || type == "c10::complex<float>") return 8;
  return unknown_bytes;
}

/// Walks the text of a JSON list whose strings hold no comma or bracket.
class ListItems {
 public:
  explicit ListItems(std::string_view list) : rest_(list.starts_with('[') ? list.substr(1) : "") {}

  /// Without spaces and quotes.
  std::optional<std::string_view> next() {
    int depth = 0;
    for (std::size_t end = 0; end < rest_.size(); ++end) {
      depth += static_cast<int>(rest_[end] == '[') - static_cast<int>(rest_[end] == ']');
      if (depth > 0 || (depth == 0 && rest_[end] != ',')) continue;
      std::string_view item = rest_.substr(0, end);
      rest_.remove_prefix(depth < 0 ? rest_.size() : end + 1);
      if (item.find_first_not_of(" \t\r\n") == item.npos) break;
      constexpr std::string_view padding = " \t\r\n\"";
      item.remove_suffix(item.size() - (item.find_last_not_of(padding) + 1));
      return item.substr(std::min(item.find_first_not_of(padding), item.size()));
    }
    return std::nullopt;
  }

 private:
  std::string_view rest_;
};

std::int64_t tensor_bytes(std::string_view dimensions, std::string_view type) {
  std::int64_t bytes = element_bytes(type);
  if (bytes == unknown_bytes || !dimensions.starts_with('[')) return unknown_bytes;
  for (ListItems sizes(dimensions); const auto text = sizes.next();) {
    const std::int64_t size = parse_integer(without_zero_fraction(*text)).value_or(-1);
    if (size < 0 || (size > 0 && bytes > max_tensor_bytes / size)) return unknown_bytes;
    bytes *= size;
  }
  return bytes;
}

std::optional<std::int64_t> integer_between(std::string_view text, std::int64_t least, std::int64_t most) {
  const auto number = parse_integer(text);
  return number && *number >= least && *number <= most ? number : std::nullopt;
}

}  // namespace

std::optional<std::int64_t> read_weight_bytes(const TraceEvent& event) {
  constexpr std::string_view prefix = "aten::";
  if (!event.name.starts_with(prefix)) return std::nullopt;
  const auto found =
      std::ranges::find(weighted_operators, event.name.substr(prefix.size()), &WeightedOperator::name);
  if (found == weighted_operators.end()) return std::nullopt;
  ListItems shapes(event.input_dims);
  ListItems types(event.input_types);
  std::int64_t total = 0;
  for (std::uint32_t operands = found->operands; operands != 0; operands >>= 1) {
    const auto shape = shapes.next();
    const auto type = types.next();
    if (!shape || !type) return unknown_bytes;
    const std::int64_t bytes = (operands & 1) != 0 ? tensor_bytes(*shape, *type) : 0;
    if (bytes == unknown_bytes) return unknown_bytes;
    total += bytes;
  }
  return total;
}

OptimizerOption option_shown_by(std::string_view name) {
  using namespace std::string_view_literals;
  // The fused kernel hides whether it has momentum, so it is taken to.
  if (name == "aten::mul_"sv || name == "aten::_foreach_mul_"sv || name == "aten::_fused_sgd_"sv)
    return OptimizerOption::momentum;
  if (name == "aten::maximum"sv || name == "aten::_foreach_maximum_"sv) return OptimizerOption::amsgrad;
  return OptimizerOption::none;
}

void MemoryRecords::add(const TraceEvent& event, ThreadId thread, std::uint16_t process) {
  const auto time = parse_microseconds(event.ts);
  const auto address = parse_integer(event.address);
  const auto bytes = integer_between(event.allocated, -max_tensor_bytes, max_tensor_bytes);
  const auto type = integer_between(event.device_type, 0, 255);
  const auto number = integer_between(event.device_id, -1, 254);
  if (!time || !address || !bytes || !type || !number) {
    ++unreadable;
    return;
  }
  if (*bytes == 0) return;
  const auto device = *type == 0 ? host_memory : static_cast<MemoryDevice>(*type * 256 + *number + 1);
  events.push_back({*time, *address, *bytes, static_cast<std::uint32_t>(events.size()), thread, device});
  if (device == host_memory) return;
  if (const auto total = integer_between(event.total_allocated, 0, max_tensor_bytes)) {
    const Baseline before{*time, *total - *bytes};
    Baseline& earliest = baselines.try_emplace({process, device}, before).first->second;
    if (*time < earliest.time) earliest = before;
  }
}

}  // namespace collectives::detail
