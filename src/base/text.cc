#include "base/text.h"

#include <fmt/format.h>
#include <sys/random.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <vector>

#include "base/errors.h"

namespace collectives::detail {

std::string format_list(std::span<const int> numbers) {
  std::string text;
  for (std::size_t first = 0; first < numbers.size();) {
    std::size_t last = first;
    while (last + 1 < numbers.size() && numbers[last] >= 0 &&
           numbers[last + 1] == std::int64_t{numbers[last]} + 1) {
      ++last;
    }
    if (last - first < 2) last = first;
    text += fmt::format("{}{}", first == 0 ? "" : ", ", numbers[first]);
    if (last != first) text += fmt::format("-{}", numbers[last]);
    first = last + 1;
  }
  return text;
}

std::string format_ranks(std::span<const int> ranks) {
  return (ranks.size() == 1 ? "rank " : "ranks ") + format_list(ranks);
}

std::string format_duration(Milliseconds duration) {
  return fmt::format("{:g} s", std::chrono::duration<double>(duration).count());
}

std::string quote(std::string_view text) {
  std::string quoted = "\"";
  for (const char letter : text) {
    const auto code = static_cast<unsigned char>(letter);
    if (code < 0x20 || code == 0x7F) {
      quoted += fmt::format("\\x{:02x}", code);
      continue;
    }
    if (letter == '"' || letter == '\\') quoted += '\\';
    quoted += letter;
  }
  return quoted + '"';
}

std::optional<std::int64_t> parse_integer(std::string_view text) {
  std::int64_t value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end()) return std::nullopt;
  return value;
}

std::int64_t parse_in_range(std::string_view what, std::string_view text, std::int64_t least,
                            std::int64_t most) {
  const auto value = parse_integer(text);
  if (!value || *value < least || *value > most) {
    throw_invalid("{} is {}, but must be a whole number from {} to {}", what, quote(text), least, most);
  }
  return *value;
}

std::size_t parse_choice(std::string_view what, std::string_view text,
                         std::span<const std::string_view> choices) {
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  for (std::size_t index = 0; index < choices.size(); ++index) {
    if (std::ranges::equal(text, choices[index], {}, lower, lower)) return index;
  }
  throw_invalid("{} is {}, but must be one of: {}", what, quote(text), fmt::join(choices, ", "));
}

std::string random_hex(std::size_t bytes) {
  std::vector<unsigned char> random(bytes);
  if (::getentropy(random.data(), bytes) != 0) throw_errno("get random bytes");
  return fmt::format("{:02x}", fmt::join(random, ""));
}

bool same_secret(std::string_view a, std::string_view b) noexcept {
  if (a.size() != b.size()) return false;
  int difference = 0;
  for (std::size_t index = 0; index < a.size(); ++index) difference |= a[index] ^ b[index];
  return difference == 0;
}

}  // namespace collectives::detail
