// The tests that the library's own backends pass, for a backend of yours. Link to collectives::testing.
#pragma once

#include <collectives/testing.h>

#include <functional>
#include <string>
#include <vector>

namespace collectives::testing {

/// Adds the conformance tests to this program, for each number of ranks in `sizes`. Call it before
/// InitGoogleTest(). The tests' names end in `name`, which is letters, digits and underscores, and the size.
///
/// Each rank is a process on this machine that counts as a host of its own. It calls `make_options` for every
/// world that it joins, and the result must set `channels` or `cpu_backend`.
///
/// Throws invalid_argument for a bad name or size, for one that was added before, and if it is called too
/// late.
void add_conformance_tests(const std::string& name, const std::function<GroupOptions()>& make_options,
                           const std::vector<int>& sizes = {2, 3, 5});

}  // namespace collectives::testing

/// Calls add_conformance_tests("name", ...) before main(). Use it at namespace scope:
///
///     COLLECTIVES_CONFORMANCE_SUITE(MyNetwork, [] {
///       return collectives::GroupOptions{.channels = std::make_shared<MyChannels>()};
///     });
#define COLLECTIVES_CONFORMANCE_SUITE(name, ...)                      \
  [[maybe_unused]] static const bool collectives_conformance_##name = \
      (::collectives::testing::add_conformance_tests(#name, __VA_ARGS__), true)
