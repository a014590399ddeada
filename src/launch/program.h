// The main() of the small programs. CLI11 would take longer to compile and lint than all the rest of them.
#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/errors.h"
#include "base/text.h"

namespace collectives::detail {

/// Walks through `--flag` and `--flag value`. What it refuses is invalid_argument.
class Flags {
 public:
  explicit Flags(std::span<const std::string> words) : words_(words) {}

  /// Moves to the next flag, if there is one.
  bool next() {
    if (at_ == words_.size()) return false;
    flag_ = words_[at_++];
    return true;
  }
  bool is(std::string_view name) const { return flag_ == name; }
  [[noreturn]] void refuse() const { throw_invalid("there is no option {}", quote(flag_)); }

  const std::string& value() {
    if (at_ == words_.size()) throw_invalid("{} needs a value", flag_);
    return words_[at_++];
  }
  std::int64_t number(std::int64_t least, std::int64_t most) {
    return parse_in_range(flag_, value(), least, most);
  }
  std::size_t choice(std::span<const std::string_view> names) { return parse_choice(flag_, value(), names); }

  /// The whole command line, to pass on to ranks.
  std::span<const std::string> words() const { return words_; }

 private:
  std::span<const std::string> words_;
  std::size_t at_ = 0;
  std::string_view flag_;
};

/// Returns the exit status: 0 for help or if `body` returns true, 2 for invalid_argument, and otherwise 1.
inline int run_program(std::string_view name, std::string_view usage, int argc, char** argv,
                       bool (*body)(Flags&)) {
  try {
    const std::vector<std::string> words(argv + 1, argv + argc);
    if (std::ranges::count(words, "--help") + std::ranges::count(words, "-h") > 0) {
      fmt::print("{}", usage);
      return 0;
    }
    Flags flags(words);
    return body(flags) ? 0 : 1;
  } catch (const std::exception& error) {
    const auto* ours = dynamic_cast<const Error*>(&error);
    const bool is_misuse = ours != nullptr && ours->code() == ErrorCode::invalid_argument;
    fmt::print(stderr, "{}: {}\n{}", name, error.what(), is_misuse ? usage : "");
    return is_misuse ? 2 : 1;
  }
}

}  // namespace collectives::detail
