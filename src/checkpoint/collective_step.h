#pragma once

#include <collectives/group.h>

#include "base/blame.h"

namespace collectives::detail {

/// Fails the group, unless it has failed already, and throws its error.
[[noreturn]] inline void fail_and_throw(GroupCoordinator& group, const Error& cause) {
  group.fail(group.failure().value_or(cause));
  group.throw_if_failed();
  throw Error(cause);
}

/// Runs a step that may throw on one rank alone. That rank could not make the others' next calls, so the
/// exception fails the group, and nobody waits for it. A verdict that all ranks reach is thrown outside any
/// step, and leaves the group working.
template <class Step>
auto collective_step(GroupCoordinator& group, std::string_view task, const Step& step) {
  try {
    return step();
  } catch (const std::exception& error) {
    fail_and_throw(
        group, own_fault(group, ErrorCode::system, fmt::format("failed while {}: {}", task, error.what())));
  }
}

}  // namespace collectives::detail
