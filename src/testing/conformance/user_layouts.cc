// Instantiates the suite for the backends that a user's program has added.
#include <collectives/conformance.h>

#include <algorithm>
#include <numeric>

#include "base/errors.h"
#include "base/text.h"
#include "testing/conformance/suite.h"

namespace collectives::test {
namespace {

struct UserLayouts {
  std::vector<Layout> all;
  bool are_instantiated = false;
};

UserLayouts& user_layouts() {
  static UserLayouts layouts;
  return layouts;
}

/// InitGoogleTest() calls it.
const std::vector<Layout>& take_user_layouts() {
  user_layouts().are_instantiated = true;
  return user_layouts().all;
}

std::map<std::string, std::string> host_of_its_own(int rank) {
  return {{"COLLECTIVES_HOST_ID", "host-" + std::to_string(rank)},
          {"COLLECTIVES_SOCKET_IFNAME", "lo"},
          {"COLLECTIVES_TIMEOUT", "60"}};
}

void add_user_layout(const std::string& name, const std::function<GroupOptions()>& make_options, int size) {
  const auto is_letter = [](unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; };
  const auto is_same = [&](const Layout& other) { return other.name == name && other.ranks() == size; };
  const char* const problem = user_layouts().are_instantiated ? "InitGoogleTest() has run already"
                              : name.empty() || !std::ranges::all_of(name, is_letter)
                                  ? "the name must be letters, digits and underscores"
                              : !make_options ? "make_options is an empty function"
                              : size < 1      ? "the size must be positive"
                              : std::ranges::any_of(user_layouts().all, is_same) ? "they were added before"
                                                                                 : nullptr;
  if (problem != nullptr) {
    detail::throw_invalid("cannot add the conformance tests {} for {} ranks: {}", detail::quote(name), size,
                          problem);
  }
  std::vector<int> hosts(static_cast<std::size_t>(size));
  std::iota(hosts.begin(), hosts.end(), 0);
  user_layouts().all.push_back({.name = name,
                                .hosts = hosts,
                                .backend = "",
                                .environment = host_of_its_own,
                                .make_options = make_options});
}

// Most programs that link to the library add no backend.
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Conformance);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Numerics);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(LargeCounts);
INSTANTIATE_TEST_SUITE_P(Backend, Conformance, ::testing::ValuesIn(take_user_layouts()),
                         ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Backend, Numerics, ::testing::ValuesIn(take_user_layouts()),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace collectives::test

namespace collectives::testing {

void add_conformance_tests(const std::string& name, const std::function<GroupOptions()>& make_options,
                           const std::vector<int>& sizes) {
  if (sizes.empty()) detail::throw_invalid("the conformance tests {} have no sizes", detail::quote(name));
  for (const int size : sizes) test::add_user_layout(name, make_options, size);
}

}  // namespace collectives::testing
