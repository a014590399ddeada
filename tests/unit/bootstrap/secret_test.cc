#include "bootstrap/secret.h"

#include <map>

#include "support/scratch.h"
#include "unit/bootstrap/support.h"

namespace collectives::detail {
namespace {

using std::filesystem::perms;

TEST(Secret, RacingProcessesMakeOneFileThatOnlyTheUserCanRead) {
  const Scratch home;
  const auto secrets = on_threads(8, [&](int) { return user_secret({home / "new"}); });
  EXPECT_THAT(secrets, testing::Each(secrets[0]));
  EXPECT_EQ(home.read("new/token"), secrets[0] + '\n');
  EXPECT_EQ(std::filesystem::status(home / "new/token").permissions(),
            perms::owner_read | perms::owner_write);
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(home / "new"), {}), 1);
  EXPECT_NE(user_secret({home / "other"}), secrets[0]);
}

TEST(Secret, AFolderThatCannotBeMadeIsPassedOver) {
  const Scratch home;
  const std::string secret = user_secret({home / "missing/first", home / "second"});
  EXPECT_EQ(home.read("second/token"), secret + '\n');
  expect_error(error_from([&] { user_secret({home / "missing/first"}); }), ErrorCode::invalid_argument,
               "Set COLLECTIVES_TOKEN");
}

TEST(Secret, AFileThatOthersCanReadOrThatIsShortIsRefused) {
  const Scratch home;
  user_secret({home.path()});
  home.write("token", "short\n");
  expect_error(error_from([&] { user_secret({home.path()}); }), ErrorCode::invalid_argument, "fewer than 16");
  std::filesystem::permissions(home / "token", perms::owner_read | perms::group_read);
  expect_error(error_from([&] { user_secret({home.path()}); }), ErrorCode::invalid_argument, "chmod 600");
}

TEST(Secret, OpenMpisKeyCountsOnlyIfItIsRandomAndTheWholeWorlds) {
  const auto offered = [](int size, const std::string& key, bool may_be_part = false) {
    std::map<std::string, std::string> variables{{"OMPI_COMM_WORLD_SIZE", "4"},
                                                 {"OMPI_MCA_orte_precondition_transports", key}};
    return launcher_secret(size, may_be_part, [&](const char* name) { return variables[name]; });
  };
  const std::string random = "c625d55a18a60318-2e140cc3771dd71b";
  EXPECT_EQ(offered(4, random), random);
  EXPECT_EQ(offered(8, random), "");
  EXPECT_EQ(offered(2, random), "");
  EXPECT_EQ(offered(2, random, true), random);
  EXPECT_EQ(offered(8, random, true), "");
  EXPECT_EQ(offered(4, "0000000000004d2a-0000000000000001"), "");
  EXPECT_EQ(offered(4, ""), "");
}

}  // namespace
}  // namespace collectives::detail
