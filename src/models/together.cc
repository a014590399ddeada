#include "models/together.h"

#include <algorithm>

#include "core/errors.h"
#include "core/wire.h"

namespace collectives::detail {

void fail_together(GroupCoordinator& group, const std::function<void()>& work) {
  std::string failure;
  try {
    work();
  } catch (const Error& error) {
    failure = encode(error.code(), std::string_view(error.what()));
  } catch (const std::exception& error) {
    failure = encode(ErrorCode::system, std::string_view(error.what()));
  }
  const std::vector<std::string> failures = group.all_gather_bytes(failure, {.timeout = no_timeout});
  const auto first = std::ranges::find_if_not(failures, &std::string::empty);
  if (first == failures.end()) return;

  WireReader reader(*first);
  const auto code = reader.get<ErrorCode>();
  const auto text = reader.get<std::string>();
  if (std::ranges::count(failures, *first) == group.size()) throw Error(code, text);
  const auto stage = first - failures.begin();
  throw Error(code, fmt::format("stage {}: {}", stage, text), {group.ranks()[stage]});
}

}  // namespace collectives::detail
