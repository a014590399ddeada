#pragma once

#include <collectives/testing.h>
#include <gmock/gmock.h>

#include <numeric>
#include <ostream>

namespace collectives::test {

inline constexpr ErrorCode invalid = ErrorCode::invalid_argument;
inline constexpr ErrorCode violation = ErrorCode::contract_violation;

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Lists = std::vector<std::vector<int>>;
using Variables = std::map<std::string, std::string>;

/// The backend that a job asks for. With "auto", even and odd ranks are on two pretended hosts.
class OnBackend : public ::testing::TestWithParam<std::string> {
 protected:
  static void on_ranks(int ranks, const std::function<void(GroupCoordinator&)>& body,
                       std::source_location caller = std::source_location::current()) {
    const auto environment = [](int rank) {
      return Variables{{"COLLECTIVES_CPU_BACKEND", GetParam()},
                       {"COLLECTIVES_DEVICE_BACKEND", GetParam()},
                       {"COLLECTIVES_HOST_ID", GetParam() == "auto" && rank % 2 == 1 ? "odd" : "even"}};
    };
    const auto run = [&] {
      GroupCoordinator world = init({.device = Device::cpu()});
      body(world);
    };
    testing::run_ranks(ranks, run, {.timeout = std::chrono::minutes(2), .environment = environment}, caller);
  }
};

inline auto every_backend() { return ::testing::Values("shm", "tcp", "auto"); }
inline std::string backend_of(const ::testing::TestParamInfo<std::string>& info) { return info.param; }

/// Runs `call`, which must throw an Error with that code and text, and returns the Error.
inline Error expect_error(ErrorCode code, const std::string& text, const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    EXPECT_EQ(to_string(error.code()), to_string(code)) << error.what();
    EXPECT_THAT(error.what(), HasSubstr(text));
    return error;
  }
  ADD_FAILURE() << "there was no error with: " << text;
  return {code, ""};
}

/// The group carries data between exactly its members, in their order.
inline void expect_working(Communicator& group) {
  std::vector<int> members(group.ranks().size());
  group.all_gather(std::vector{testing::rank()}, members);
  EXPECT_EQ(members, group.ranks());
}

inline void expect_working(GroupCoordinator& group) {
  expect_working(group.cpu_group());
  expect_working(group.device_group());
}

/// This rank's child, which it must have.
inline GroupCoordinator child_of(GroupCoordinator& parent, const Lists& lists,
                                 const GroupOptions& options = {}) {
  const std::optional<GroupCoordinator> child = parent.split_group(lists, options);
  if (!child) throw std::logic_error("split_group() gave a listed rank no group");
  return *child;
}

}  // namespace collectives::test
