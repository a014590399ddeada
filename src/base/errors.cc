#include "base/errors.h"

#include <algorithm>
#include <system_error>

namespace collectives {

Error::Error(ErrorCode code, const std::string& message, std::vector<int> culprits)
    : std::runtime_error(message), code_(code) {
  std::ranges::sort(culprits);
  culprits.erase(std::unique(culprits.begin(), culprits.end()), culprits.end());
  culprits_ = std::make_shared<const std::vector<int>>(std::move(culprits));
}

const std::vector<int>& Error::culprits() const noexcept {
  static const std::vector<int> none;
  return culprits_ ? *culprits_ : none;
}

void detail::throw_errno(std::string_view action, int error_number) {
  throw_error(ErrorCode::system, "cannot {}: {}{}", action, std::generic_category().message(error_number),
              error_number == EMFILE ? " (raise the limit with `ulimit -n`)" : "");
}

std::string detail::message_of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& thrown) {
    return thrown.what();
  } catch (...) {
    return "an exception that is no std::exception";
  }
}

}  // namespace collectives
