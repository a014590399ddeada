// Failures reach Python as torch.distributed.DistBackendError. PyTorch carries only an error's text through
// its futures and autograd, so the code and the culprits are the last line of that. _errors.py reads it.
#pragma once

#include <c10/util/Exception.h>
#include <c10/util/StringUtil.h>
#include <collectives/error.h>

#include <exception>
#include <memory>
#include <string>
#include <vector>

namespace collectives::pytorch {

/// `culprits` are global ranks.
[[noreturn, gnu::cold]] void throw_error(ErrorCode code, const std::string& text,
                                         const std::vector<int>& culprits = {});

template <class... Parts>
[[noreturn, gnu::cold]] void fail(const Parts&... parts) {
  throw_error(ErrorCode::invalid_argument, c10::str(parts...));
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(parts...);
}

/// Turns the library's world ranks, which are never reused, into PyTorch's global ranks, which are places in
/// the default group.
class GlobalRanks {
 public:
  /// For a world that has yet to start, or whose ranks are the global ones.
  GlobalRanks() = default;
  static GlobalRanks of_default_group(const std::vector<int>& world_ranks);
  /// For a world of its own, under a default group of another backend.
  static GlobalRanks of_subgroup(const std::vector<int>& global_ranks);

  /// -1 for a rank that is not in the default group.
  int of(int world_rank) const;

  /// Throws the library's error as PyTorch's.
  [[noreturn]] void raise(const Error& error) const;
  /// Likewise, but anything else stays as it is.
  std::exception_ptr translate(const std::exception_ptr& error) const;

 private:
  std::shared_ptr<const std::vector<int>> by_world_rank_;
  /// Goes after the text of every error.
  std::string note_;
};

bool has_code(const std::exception_ptr& error, ErrorCode code);
/// Without PyTorch's backtrace.
std::string text_of(const std::exception_ptr& error);

}  // namespace collectives::pytorch
