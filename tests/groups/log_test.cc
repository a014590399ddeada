// GroupOptions::log.
#include "groups/support.h"
#include "support/captured_log.h"

namespace collectives::test {
namespace {

using Lines = std::vector<std::string>;

GroupCoordinator world_logging_to(Lines& lines, const std::string& name) {
  const auto log = [&lines](LogLevel level, std::string_view message) {
    lines.push_back((level == LogLevel::error ? "error: " : "other: ") + std::string(message));
    throw std::runtime_error("this is dropped");
  };
  return init({.name = name, .device = Device::cpu(), .log = log});
}

TEST(LogCallback, TakesTheLinesOfItsOwnWorldInPlaceOfStderr) {
  testing::run_ranks(2, [] {
    const CapturedLog captured;
    Lines first_lines;
    Lines second_lines;
    {
      GroupCoordinator first = world_logging_to(first_lines, "first");
      const GroupCoordinator second = world_logging_to(second_lines, "second");
      second.log(LogLevel::warn, "100% {}");
      second.log(LogLevel::debug, "below the default level");
      GroupCoordinator child = child_of(first, {{0, 1}});
      Work work = child.nonblocking().barrier();
      work.on_completion([](const std::exception_ptr&) { throw std::runtime_error("mine"); });
      work.wait();
      first.shrink().log(LogLevel::error, "from the successor");
    }
    EXPECT_THAT(first_lines,
                ElementsAre("error: a completion callback threw: mine", "error: from the successor"));
    EXPECT_THAT(second_lines, ElementsAre("other: 100% {}"));
    EXPECT_EQ(captured.text(), "");
  });
}

TEST(LogCallback, IsRefusedForASubgroup) {
  testing::run_ranks(2, [] {
    GroupCoordinator world = init({.device = Device::cpu()});
    expect_error(invalid, "only init() takes one",
                 [&] { world.split_group({{0, 1}}, {.log = [](LogLevel, std::string_view) {}}); });
    expect_working(world);
  });
}

}  // namespace
}  // namespace collectives::test
