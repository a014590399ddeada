#pragma once

#include "base/clock.h"
#include "base/errors.h"

namespace collectives::detail {

inline void validate_timeout(Milliseconds timeout) {
  if (timeout.count() <= 0) {
    throw_invalid("the timeout is {} ms, but must be positive, or no_timeout", timeout.count());
  }
}

}  // namespace collectives::detail
