// Parsing and wording that messages and settings share.
#pragma once

#include <fmt/ranges.h>  // fmt::join, for every file that words a message

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/clock.h"

namespace collectives::detail {

/// "0, 1, 3" or "0, 4-7", in the order given.
std::string format_list(std::span<const int> numbers);
/// "rank 2" or "ranks 0, 4-7".
std::string format_ranks(std::span<const int> ranks);
/// "1.5 s".
std::string format_duration(Milliseconds duration);
/// In double quotes, with quotes, backslashes and control characters escaped.
std::string quote(std::string_view text);

/// The whole of `text` as a decimal integer.
std::optional<std::int64_t> parse_integer(std::string_view text);
/// Like parse_integer(), but throws invalid_argument naming `what`, the text and the range.
std::int64_t parse_in_range(std::string_view what, std::string_view text, std::int64_t least,
                            std::int64_t most);
/// The index of `text`, in any letter case, in `choices`. Throws invalid_argument listing them.
std::size_t parse_choice(std::string_view what, std::string_view text,
                         std::span<const std::string_view> choices);

/// `bytes` random bytes from the kernel, in hexadecimal.
std::string random_hex(std::size_t bytes);
/// Compares in a time that does not depend on where the secrets differ.
bool same_secret(std::string_view a, std::string_view b) noexcept;

}  // namespace collectives::detail
