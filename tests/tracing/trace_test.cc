// The files that COLLECTIVES_TRACE asks for.
#include <collectives/testing.h>
#include <gmock/gmock.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <nlohmann/json.hpp>
#include <thread>

#include "base/config.h"
#include "launch/launch.h"
#include "support/scratch.h"

namespace collectives::detail {
namespace {

using nlohmann::json;
using ::testing::HasSubstr;

const GroupOptions on_cpu{.device = Device::cpu()};

/// The events that have `name`, in the order written.
std::vector<json> named(const json& trace, const std::string& name) {
  std::vector<json> events;
  for (const json& event : trace.at("traceEvents")) {
    if (event.at("name") == name) events.push_back(event);
  }
  return events;
}

double start_of(const json& event) { return event.at("ts"); }
double end_of(const json& event) { return start_of(event) + event.at("dur").get<double>(); }

class Trace : public ::testing::Test {
 protected:
  void run(int ranks, const std::function<void()>& body, std::vector<int> may_die = {}) {
    const auto environment = [this](int) {
      return std::map<std::string, std::string>{{"COLLECTIVES_TRACE", folder_}};
    };
    testing::run_ranks(ranks, body, {.environment = environment, .may_die = std::move(may_die)});
  }

  std::string text_of(int rank) const {
    const std::string folder = testing::rank() < 0 ? folder_ : *environment_variable("COLLECTIVES_TRACE");
    for (const auto& file : std::filesystem::directory_iterator(folder)) {
      if (file.path().string().ends_with("-rank-" + std::to_string(rank) + ".json"))
        return read_file(file.path());
    }
    return {};
  }
  /// Throws unless the file is strict JSON in UTF-8.
  json trace_of(int rank) const { return json::parse(text_of(rank)); }

  Scratch scratch_;
  std::string folder_ = scratch_.path() + "/not/there/yet";
};

TEST_F(Trace, HasAVersionAndShowsCallsInsideSpans) {
  run(2, [this] {
    GroupCoordinator world = init(on_cpu);
    EXPECT_TRUE(json::accept(text_of(world.rank())));
    GroupCoordinator child = *world.split_group({{1, 0}}, {.name = "tp"});
    const TraceSpan span = world.trace_span("forward");
    std::array<float, 3> data{};
    child.async([&] { child.barrier(); }).wait();
    child.all_reduce(data);
  });
  for (const int rank : {0, 1}) {
    const json trace = trace_of(rank);
    EXPECT_EQ(trace.at("collectivesTraceVersion"), 1);
    EXPECT_EQ(trace.at("distributedInfo"), json({{"rank", rank}, {"world_size", 2}}));
    const json span = named(trace, "forward").at(0);
    const json call = named(trace, "all_reduce").at(0);
    EXPECT_EQ(span.at("cat"), "user_annotation");
    EXPECT_EQ(call.at("cat"), "collective");
    EXPECT_EQ(call.at("ph"), "X");
    EXPECT_EQ(call.at("pid"), rank);
    EXPECT_EQ(call.at("args"),
              json({{"group", "group \"tp\""}, {"call", "all_reduce(float32 x 3, sum)"}, {"sequence", 2}}));
    EXPECT_LE(start_of(span), start_of(call));
    EXPECT_GE(end_of(span), end_of(call));
    EXPECT_EQ(call.at("tid"), span.at("tid"));
    EXPECT_NE(named(trace, "barrier").at(0).at("tid"), span.at("tid"));
  }
}

TEST_F(Trace, KeepsAnyNameAsText) {
  std::string controls;
  for (char control = 0; control < ' '; ++control) controls += control;
  const std::vector<std::string> names = {
      R"("}]},{"name":"forged\)", controls + "\x7f", "{} {0} %s", "é層😀", "", std::string(100'000, '\\')};
  run(1, [&] {
    GroupCoordinator world = init(on_cpu);
    for (const std::string& name : names) (void)world.trace_span(name);
    (void)world.trace_span("bad \xff cut \xe5\xb1");
    world.split_group({{0}}, {.name = "\"}\n\xff"})->barrier();
  });
  const json trace = trace_of(0);
  for (const std::string& name : names) EXPECT_EQ(named(trace, name).size(), 1) << name.substr(0, 40);
  EXPECT_EQ(named(trace, "bad \uFFFD cut \uFFFD").size(), 1);
  EXPECT_EQ(named(trace, "barrier").at(0).at("args").at("group"), "group " + quote("\"}\n\uFFFD"));
}

TEST_F(Trace, HoldsTheErrorOfARankThatEndsAtOnce) {
  run(3,
      [] {
        GroupCoordinator world = init(on_cpu);
        try {
          const TraceSpan span = world.trace_span("step");
          std::vector<int> data(world.rank() == 1 ? 5 : 4);
          world.all_reduce(data);
        } catch (const Error&) {
          if (world.rank() == 0) (void)std::raise(SIGKILL);
        }
        // The others would have rank 0 killed as soon as they end.
        if (world.rank() != 0) world.shrink();
      },
      {0});
  for (const int rank : {0, 1, 2}) {
    const json trace = trace_of(rank);
    EXPECT_THAT(named(trace, "all_reduce").at(0).at("args").at("error").get<std::string>(),
                HasSubstr("disagree on the count"));
    EXPECT_EQ(named(trace, "step").size(), 1);
  }
}

TEST_F(Trace, IsWrittenWhileARankDoesNothingAndSurvivesItsKill) {
  run(2,
      [this] {
        GroupCoordinator world = init(on_cpu);
        for (int span = 0; span < 2000; ++span) (void)world.trace_span("busy");
        (void)world.trace_span("last");
        while (world.rank() == 1) ::pause();
        while (text_of(1).find("\"last\"") == std::string::npos || !json::accept(text_of(1))) {
          std::this_thread::sleep_for(Milliseconds(10));
        }
      },
      {1});
  EXPECT_EQ(named(trace_of(1), "busy").size(), 2000);
}

TEST_F(Trace, EndsWholeWhenTheFileCannotGrow) {
  run(1, [] {
    GroupCoordinator world = init(on_cpu);
    const rlimit limit{.rlim_cur = 100'000, .rlim_max = 100'000};
    ASSERT_EQ(::setrlimit(RLIMIT_FSIZE, &limit), 0);
    for (int call = 0; call < 2000; ++call) world.barrier();
  });
  EXPECT_THAT(named(trace_of(0), "barrier").size(), ::testing::AllOf(::testing::Gt(0), ::testing::Lt(2000)));
}

TEST_F(Trace, GetsNothingFromAForkedChild) {
  run(1, [] {
    std::optional<GroupCoordinator> world = init(on_cpu);
    pid_t child = 0;
    {
      const TraceSpan span = world->trace_span("outlives the world");
      world.reset();
      child = ::fork();
    }
    if (child == 0) std::_Exit(0);
    int status = -1;
    ::waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  });
  EXPECT_EQ(named(trace_of(0), "outlives the world").size(), 1);
}

TEST_F(Trace, AFolderThatCannotBeMadeFailsInit) {
  scratch_.write("file", "");
  folder_ = scratch_.path() + "/file/traces";
  run(2, [] {
    try {
      init(on_cpu);
      FAIL() << "init() succeeded";
    } catch (const Error& error) {
      EXPECT_EQ(error.code(), ErrorCode::system) << error.what();
      EXPECT_THAT(error.what(), HasSubstr("/file/traces/world-"));
      EXPECT_THAT(error.what(), HasSubstr("COLLECTIVES_TRACE"));
      EXPECT_THAT(error.what(), HasSubstr("Not a directory"));
    }
  });
}

class Clocks : public Trace {
 protected:
  static void meet_often() {
    GroupCoordinator world = init(on_cpu);
    for (int call = 0; call < 10; ++call) {
      if (call % 2 == world.rank()) std::this_thread::sleep_for(Milliseconds(2));
      world.barrier();
    }
  }

  /// No rank leaves a barrier before the other has entered it.
  void expect_barriers_to_overlap(double slack_in_microseconds) const {
    const std::array barriers = {named(trace_of(0), "barrier"), named(trace_of(1), "barrier")};
    for (std::size_t call = 0; call < 10; ++call) {
      for (const int rank : {0, 1}) {
        EXPECT_LE(start_of(barriers[rank].at(call)),
                  end_of(barriers[1 - rank].at(call)) + slack_in_microseconds);
      }
    }
  }
};

TEST_F(Clocks, AgreeExactlyOnOneMachine) {
  run(2, meet_often);
  expect_barriers_to_overlap(0);
}

TEST_F(Clocks, AgreeWhenOneIsADayAhead) {
  if (environment_variable("TRACE_TEST_IS_RANK")) return meet_often();
  const std::string shifted = "unshare --user --map-root-user --time --monotonic 86400 --fork";
  if (!run_job({.command = {"sh", "-c", shifted + " true"}, .output = OutputMode::capture}).succeeded()) {
    GTEST_SKIP() << "this machine does not allow `" << shifted << "`";
  }
  const auto environment = [&](int rank) {
    return EnvironmentChanges{{"TRACE_TEST_IS_RANK", "1"},
                              {"COLLECTIVES_TRACE", folder_},
                              {"COLLECTIVES_HOST_ID", std::to_string(rank)},
                              {"COLLECTIVES_SOCKET_IFNAME", "lo"},
                              {"WRAPPER", rank == 1 ? shifted : ""}};
  };
  const JobResult job = run_job({.command = {"sh", "-c", R"(exec $WRAPPER "$0" "$1")", this_program(),
                                             "--gtest_filter=Clocks.AgreeWhenOneIsADayAhead"},
                                 .ranks = 2,
                                 .environment = environment,
                                 .bind = false,
                                 .output = OutputMode::capture});
  ASSERT_TRUE(job.succeeded()) << job.failure << job.ranks[0].output << job.ranks[1].output;
  // The error is at most half of the quickest round trip, which a loaded machine makes slow.
  expect_barriers_to_overlap(100'000);
}

}  // namespace
}  // namespace collectives::detail
