#include "planner/analyze/event.h"

#include "base/text.h"

namespace collectives::detail {
namespace {

std::string_view take_digits(std::string_view& text) {
  std::size_t count = 0;
  while (count < text.size() && text[count] >= '0' && text[count] <= '9') ++count;
  const std::string_view digits = text.substr(0, count);
  text.remove_prefix(count);
  return digits;
}

bool take_letter(std::string_view& text, char letter) {
  if (!text.starts_with(letter)) return false;
  text.remove_prefix(1);
  return true;
}

}  // namespace

std::optional<Nanos> parse_microseconds(std::string_view text) {
  constexpr std::int64_t largest_exponent = 400;
  const bool negative = take_letter(text, '-');
  const std::string_view whole = take_digits(text);
  const std::string_view fraction = take_letter(text, '.') ? take_digits(text) : std::string_view();
  if (whole.empty()) return std::nullopt;
  std::int64_t places = std::ssize(whole) + 3;
  if (take_letter(text, 'e') || take_letter(text, 'E')) {
    take_letter(text, '+');
    const auto exponent = parse_integer(text);
    if (!exponent || *exponent > largest_exponent || *exponent < -largest_exponent) return std::nullopt;
    places += *exponent;
  } else if (!text.empty()) {
    return std::nullopt;
  }

  const auto digit = [&](std::size_t place) {
    if (place < whole.size()) return whole[place] - '0';
    return place - whole.size() < fraction.size() ? fraction[place - whole.size()] - '0' : 0;
  };
  Nanos value = 0;
  for (std::int64_t place = 0; place < places; ++place) {
    if (value >= max_trace_time / 10) return std::nullopt;
    value = value * 10 + digit(place);
  }
  if (places >= 0 && digit(places) >= 5) ++value;
  return negative ? -value : value;
}

}  // namespace collectives::detail
