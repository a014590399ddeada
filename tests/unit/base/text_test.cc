// Text and bytes that come from outside: messages, settings and the wire.
#include "base/text.h"

#include <gmock/gmock.h>

#include <cstdlib>
#include <functional>
#include <limits>
#include <map>

#include "base/config.h"
#include "base/wire.h"

namespace collectives::detail {
namespace {

using namespace std::chrono_literals;
using ::testing::AllOf;
using ::testing::HasSubstr;

/// The message of the Error that `call` throws, which must have `code`.
std::string error_of(const std::function<void()>& call, ErrorCode code = ErrorCode::invalid_argument) {
  try {
    call();
  } catch (const Error& error) {
    EXPECT_EQ(error.code(), code);
    return error.what();
  }
  return "no error";
}

TEST(Text, ListsJoinRunsOfThreeOrMore) {
  constexpr int most = std::numeric_limits<int>::max();
  EXPECT_EQ(format_list({}), "");
  EXPECT_EQ(format_list(std::array{0, 1, 3}), "0, 1, 3");
  EXPECT_EQ(format_list(std::array{0, 4, 5, 6, 7, 9, 10, 11}), "0, 4-7, 9-11");
  EXPECT_EQ(format_list(std::array{3, 2, 1}), "3, 2, 1");
  EXPECT_EQ(format_list(std::array{-2, -1, 0, 1, 2}), "-2, -1, 0-2");
  EXPECT_EQ(format_list(std::array{most, -most - 1}), "2147483647, -2147483648");
  EXPECT_EQ(format_ranks(std::array{2}), "rank 2");
  EXPECT_EQ(format_ranks(std::array{2, 3}), "ranks 2, 3");
}

TEST(Text, DurationsAreInSeconds) {
  EXPECT_EQ(format_duration(1ms), "0.001 s");
  EXPECT_EQ(format_duration(1500ms), "1.5 s");
  EXPECT_EQ(format_duration(5min), "300 s");
}

TEST(Text, QuotingEscapesWhatCouldEndOrHideTheText) {
  EXPECT_EQ(quote(""), R"("")");
  EXPECT_EQ(quote("a\"b\\c\n\x1b\x7f"), R"("a\"b\\c\x0a\x1b\x7f")");
  EXPECT_EQ(quote("größe {}"), R"("größe {}")");
}

TEST(Text, AnIntegerIsTheWholeText) {
  EXPECT_EQ(parse_integer("-42"), -42);
  EXPECT_EQ(parse_integer("9223372036854775807"), std::numeric_limits<std::int64_t>::max());
  for (const char* bad : {"", " 1", "1 ", "1x", "1.0", "0x10", "-", "9223372036854775808"}) {
    EXPECT_EQ(parse_integer(bad), std::nullopt) << bad;
  }
}

TEST(Text, ARangeIncludesItsEnds) {
  EXPECT_EQ(parse_in_range("PORT", "1", 1, 9), 1);
  EXPECT_EQ(parse_in_range("PORT", "9", 1, 9), 9);
  for (const char* bad : {"0", "10", "nine"}) {
    EXPECT_THAT(error_of([&] { parse_in_range("PORT", bad, 1, 9); }),
                AllOf(HasSubstr("PORT"), HasSubstr(quote(bad)), HasSubstr("1 to 9")));
  }
}

TEST(Text, AChoiceIgnoresLetterCase) {
  constexpr auto choices = std::to_array<std::string_view>({"red", "green"});
  EXPECT_EQ(parse_choice("colour", "GrEEn", choices), 1);
  for (const char* bad : {"", "gree", "greens"}) {
    EXPECT_THAT(error_of([&] { parse_choice("colour", bad, choices); }),
                AllOf(HasSubstr("colour"), HasSubstr(quote(bad)), HasSubstr("red, green")));
  }
}

TEST(Text, SecretsAreRandomAndComparedWhole) {
  const std::string secret = random_hex(16);
  EXPECT_THAT(secret, ::testing::MatchesRegex("[0-9a-f]{32}"));
  EXPECT_TRUE(same_secret(secret, std::string(secret)));
  EXPECT_FALSE(same_secret(secret, random_hex(16)));
  EXPECT_FALSE(same_secret(secret, secret.substr(0, 31)));
  EXPECT_FALSE(same_secret(secret, secret.substr(0, 31) + "x"));
}

/// Starts without the library's variables, and puts them back afterwards.
class Environment : public ::testing::Test {
 protected:
  static void set(const std::string& name, const char* value) {
    ::setenv(("COLLECTIVES_" + name).c_str(), value, 1);
  }

 private:
  void SetUp() override {
    for (const std::string name :
         {"CPU_BACKEND", "DEVICE_BACKEND", "TIMEOUT", "SOCKET_IFNAME", "HOST_ID", "TOKEN", "LOG", "TRACE"}) {
      saved_[name] = environment_variable(("COLLECTIVES_" + name).c_str()).value_or("");
      set(name, "");
    }
  }
  void TearDown() override {
    for (const auto& [name, value] : saved_) set(name, value.c_str());
  }

  std::map<std::string, std::string> saved_;
};

TEST_F(Environment, EmptyVariablesGiveTheDefaults) {
  const Config config = Config::from_environment();
  EXPECT_EQ(config.cpu_backend, BackendKind::automatic);
  EXPECT_EQ(config.device_backend, BackendKind::automatic);
  EXPECT_EQ(config.timeout, 300s);
  EXPECT_EQ(config.log_level, LogLevel::warn);
  EXPECT_EQ(config.interface_name + config.host_id + config.token + config.trace_folder, "");
}

TEST_F(Environment, EachVariableReachesItsField) {
  set("CPU_BACKEND", "GLOO");
  set("DEVICE_BACKEND", "Nccl");
  set("SOCKET_IFNAME", "lo");
  set("HOST_ID", "node-b");
  set("TOKEN", "secret");
  set("LOG", "debug");
  set("TRACE", "traces");
  const Config config = Config::from_environment();
  EXPECT_EQ(config.cpu_backend, BackendKind::gloo);
  EXPECT_EQ(config.device_backend, BackendKind::nccl);
  EXPECT_EQ(config.interface_name, "lo");
  EXPECT_EQ(config.host_id, "node-b");
  EXPECT_EQ(config.token, "secret");
  EXPECT_EQ(config.log_level, LogLevel::debug);
  EXPECT_EQ(config.trace_folder, "traces");
}

TEST_F(Environment, TimeoutsAreSecondsAndNeverRoundToZero) {
  const std::map<std::string, Milliseconds> cases = {
      {"2", 2s}, {"0.25", 250ms}, {"1e-9", 1ms}, {"1e30", no_timeout}, {"inf", no_timeout}};
  for (const auto& [text, timeout] : cases) {
    set("TIMEOUT", text.c_str());
    EXPECT_EQ(Config::from_environment().timeout, timeout) << text;
  }
}

TEST_F(Environment, ABadValueIsNamedWithWhatIsAllowed) {
  const std::vector<std::array<const char*, 3>> cases = {{"CPU_BACKEND", "mpi", "auto, shm, gloo"},
                                                         {"DEVICE_BACKEND", "shm ", "gloo, nccl"},
                                                         {"LOG", "loud", "warn, info, debug"},
                                                         {"TIMEOUT", "0", "positive"},
                                                         {"TIMEOUT", "-1", "positive"},
                                                         {"TIMEOUT", "nan", "positive"},
                                                         {"TIMEOUT", "5s", "seconds"}};
  for (const auto& [name, value, allowed] : cases) {
    set(name, value);
    EXPECT_THAT(error_of(Config::from_environment), AllOf(HasSubstr(std::string("COLLECTIVES_") + name),
                                                          HasSubstr(quote(value)), HasSubstr(allowed)));
    set(name, "");
  }
}

struct Padded {
  std::uint8_t small;
  std::uint32_t large;
};
static_assert(Plain<ErrorCode> && !Plain<Padded> && !Plain<bool> && !Plain<const char*>);

using Lists = std::vector<std::vector<std::string>>;

TEST(Wire, ValuesAreLittleEndianAndLengthsHaveSixtyFourBits) {
  EXPECT_EQ(encode(std::uint16_t{0x0102}, "ab"), std::string("\2\1\2\0\0\0\0\0\0\0ab", 12));
}

TEST(Wire, ReadsBackWhatWasWritten) {
  const Lists lists = {{}, {"", std::string("a\0b", 3)}};
  const std::string message = encode(-7, ErrorCode::timeout, lists);
  WireReader reader(message);
  EXPECT_EQ(reader.get<int>(), -7);
  EXPECT_EQ(reader.get<ErrorCode>(), ErrorCode::timeout);
  EXPECT_FALSE(reader.done());
  EXPECT_EQ(reader.get<Lists>(), lists);
  EXPECT_TRUE(reader.done());
}

TEST(Wire, EveryTruncationIsAnError) {
  const std::string message = encode(Lists{{"one", "two"}, {"three"}});
  for (std::size_t length = 0; length < message.size(); ++length) {
    WireReader reader(std::string_view(message).substr(0, length));
    EXPECT_THAT(error_of([&] { reader.get<Lists>(); }, ErrorCode::system), HasSubstr("cut short")) << length;
  }
}

TEST(Wire, AHugeLengthIsAnErrorAndNoAllocation) {
  const std::string message = encode(std::numeric_limits<std::uint64_t>::max(), 1);
  EXPECT_THAT(error_of([&] { WireReader(message).get<std::string>(); }, ErrorCode::system),
              HasSubstr("cut short"));
  EXPECT_THAT(error_of([&] { WireReader(message).get<std::vector<int>>(); }, ErrorCode::system),
              HasSubstr("cut short"));
}

}  // namespace
}  // namespace collectives::detail
