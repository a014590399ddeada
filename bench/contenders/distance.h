#pragma once

#include <cstdint>
#include <string>

#include "base/memory.h"

namespace collectives::bench {

/// Times a cache line's trip between the cores of ranks 0 and 1, without the library under test. On a virtual
/// machine that can change severalfold from one moment to the next, and every contender's speed with it.
class DistanceMeter {
 public:
  /// The ranks share the file at `path`, which is new or empty.
  DistanceMeter(const std::string& path, int rank);

  /// Both ranks call it. Returns the seconds of one way.
  double measure();

 private:
  detail::Mapping page_;
  std::uint64_t rank_;
  std::uint64_t trips_ = 0;
};

}  // namespace collectives::bench
