// Python's string operations, on valid UTF-8. Each takes linear time.
#pragma once

#include <optional>
#include <string_view>

namespace collectives::detail::jinja {

/// Removes the first character of `text`, which is not empty, and returns it.
std::string_view take_character(std::string_view& text);
std::size_t count_characters(std::string_view text);

/// Without `characters`, these strip what Python takes for white space.
std::string_view strip_left(std::string_view text, std::optional<std::string_view> characters = {});
std::string_view strip_right(std::string_view text, std::optional<std::string_view> characters = {});

/// The offset of `part`, or npos.
std::size_t find_part(std::string_view text, std::string_view part);

}  // namespace collectives::detail::jinja
