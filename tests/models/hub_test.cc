#include "models/files/hub.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "models/files/hub_cache.h"
#include "models/hub_fixture.h"

/// Replaces the C library's in this program, to fail as it does on FAT and on many network shares.
extern "C" int symlink(const char* from, const char* to) noexcept {
  if (!collectives::detail::disk_lacks_links) return ::symlinkat(from, AT_FDCWD, to);
  errno = EPERM;
  return -1;
}

namespace collectives::detail {
namespace {

TEST(Checksum, MatchesSha256sumAndGit) {
  const Scratch folder;
  test::write_file(folder / "file", std::string(1'000'000, 'a'));
  EXPECT_EQ(checksum_of(InputFile(folder / "file"), ChecksumKind::sha256),
            "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0");
  test::write_file(folder / "file", "hello\n");
  EXPECT_EQ(checksum_of(InputFile(folder / "file"), ChecksumKind::git_blob),
            "ce013625030ba8dba906f756967f9e9ca394464a");
}

TEST_F(Hub, DownloadsWhatIsNeededOnceIntoTheStandardLayout) {
  test::write_file(source / "pytorch_model.bin", "unused");
  std::vector<std::string> finished;
  const fs::path folder = locate("owner/tiny", [&](const DownloadProgress& progress) {
    if (progress.bytes == progress.total) finished.emplace_back(progress.file);
  });
  expect_whole(folder);
  EXPECT_EQ(downloads(), "config.json tokenizer.json model.safetensors");
  EXPECT_EQ(fmt::to_string(fmt::join(finished, " ")), "config.json tokenizer.json model.safetensors");
  EXPECT_EQ(folder, repository / "snapshots" / mock_commit);
  EXPECT_EQ(fs::read_symlink(folder / single_weights_name), "../../blobs" / weights_blob().filename());
  EXPECT_EQ(test::read_file(repository / "refs/main"), mock_commit);
  EXPECT_EQ(locate(), folder);
  EXPECT_EQ(server.take_requests().size(), 1U);
}

TEST_F(Hub, DownloadsOnlyWhatANewCommitChanged) {
  locate();
  server.take_requests();
  test::write_file(source / "generation_config.json", "{}");
  server.meddle([](const MockRequest&, MockReply& reply) { reply.commit.assign(40, 'd'); });
  expect_whole(locate());
  EXPECT_EQ(downloads(), "generation_config.json");
  EXPECT_EQ(test::read_file(repository / "refs/main"), std::string(40, 'd'));
}

TEST_F(Hub, RanksShareOneDownloadOfShards) {
  fs::remove(source / single_weights_name);
  const std::size_t tensors = test::write_tiny_model(source.path(), {.shards = 2, .layers = 1}).size();
  std::vector<std::jthread> ranks(4);
  for (std::jthread& rank : ranks)
    rank = std::jthread([&] { EXPECT_EQ(WeightFiles(locate()).entries().size(), tensors); });
  ranks.clear();
  EXPECT_EQ(downloads(),
            "config.json tokenizer.json model.safetensors.index.json model-00001-of-00002.safetensors "
            "model-00002-of-00002.safetensors");
}

TEST_F(Hub, NeverTakesAnInterruptedDownloadForAWholeOneAndResumesIt) {
  interrupt_download();
  EXPECT_FALSE(fs::exists(weights_blob()) ||
               is_present(repository / "snapshots" / mock_commit / single_weights_name));
  ::setenv("HF_HUB_OFFLINE", "1", 1);
  expect_refusal([] { locate(); }, {"HF_HUB_OFFLINE"}, ErrorCode::unavailable);
  ::unsetenv("HF_HUB_OFFLINE");
  expect_whole(locate());
  EXPECT_EQ(downloads(), "model.safetensors@1000");
}

TEST_F(Hub, KeepsGoingWhileEachAttemptGetsFurther) {
  server.meddle([](const MockRequest&, MockReply& reply) { reply.cut_after = 10'000; });
  expect_whole(locate());
}

TEST_F(Hub, CopesWithAServerThatIgnoresRanges) {
  interrupt_download();
  server.meddle([&](const MockRequest& request, MockReply& reply) {
    if (gets_weights(request)) reply = {.body = test::read_file(source / single_weights_name)};
  });
  expect_whole(locate());
  EXPECT_EQ(downloads(), "model.safetensors@1000");
}

TEST_F(Hub, StartsAfreshIfWhatItResumedWasDamaged) {
  interrupt_download();
  test::write_file(weights_blob() += ".incomplete", "damaged");
  expect_whole(locate());
  EXPECT_EQ(downloads(), "model.safetensors@7 model.safetensors");
}

TEST_F(Hub, RefusesBytesThatAreNotTheFile) {
  for (const std::string file : {"config.json", single_weights_name}) {
    server.meddle([file](const MockRequest& request, MockReply& reply) {
      if (request.file == file) reply.body[100] ^= 1;
    });
    expect_refusal([] { locate(); }, {file, "arrived damaged"}, ErrorCode::unavailable);
  }
  server.meddle([](const MockRequest& request, MockReply& reply) {
    reply.body += gets_weights(request) ? "more" : "";
  });
  expect_refusal([] { locate(); }, {"sends more than"}, ErrorCode::system);
  EXPECT_FALSE(fs::exists(weights_blob()));
}

TEST_F(Hub, UsesTheCacheWhenOfflineOrWhenTheServerFails) {
  const auto fail = [](const MockRequest&, MockReply& reply) { reply = {.status = 503}; };
  server.meddle(fail);
  expect_refusal([] { locate(); }, {"HTTP 503", "not a folder"}, ErrorCode::unavailable);
  server.meddle({});
  const fs::path folder = locate();
  server.meddle(fail);
  EXPECT_EQ(locate(), folder);
  server.meddle([](const MockRequest&, MockReply& reply) { reply.status = -1; });  // no HTTP at all
  EXPECT_EQ(locate(), folder);

  server.take_requests();
  ::setenv("HF_HUB_OFFLINE", "TRUE", 1);
  EXPECT_EQ(locate(), folder);
  fs::remove(weights_blob());
  expect_refusal([] { locate(); }, {"lacks its model.safetensors"}, ErrorCode::unavailable);
  EXPECT_TRUE(server.take_requests().empty());
}

TEST_F(Hub, WaitsForAsLongAsTheServerAsks) {
  const auto limit = [&](const std::string& header, bool (*applies)(const MockRequest&)) {
    server.meddle([=, until = TimePoint()](const MockRequest& request, MockReply& reply) mutable {
      if (!applies(request)) return;
      if (until == TimePoint()) until = Clock::now() + std::chrono::seconds(1);
      if (Clock::now() < until) reply = {.status = 429, .more_headers = header + "\r\n"};
    });
  };
  const auto any = [](const MockRequest&) { return true; };
  limit("Retry-After: 1", any);
  expect_whole(locate());
  limit(R"(RateLimit: "resolvers";r=0;t=1)", gets_weights);
  expect_whole(locate("owner/other"));
  limit("Retry-After: 7200", any);  // later libcurls cut a pause to 6 hours
  expect_refusal([] { locate("owner/third"); }, {"HTTP 429", "7200 s"}, ErrorCode::unavailable);
}

TEST_F(Hub, GetsAPublicModelDespiteAnExpiredToken) {
  test::write_file(home / "token", "secret");
  server.meddle([](const MockRequest& request, MockReply& reply) {
    if (request.has_token) reply = {.status = 401};
  });
  expect_whole(locate());
  server.meddle([](const MockRequest&, MockReply& reply) { reply = {.status = 401}; });
  expect_refusal([] { locate("owner/private"); }, {"HTTP 401", "check that the token"});
}

TEST_F(Hub, SharesOneCopyOnADiskWithoutLinks) {
  disk_lacks_links = true;
  std::vector<std::jthread> ranks(3);
  for (std::jthread& rank : ranks) rank = std::jthread([&] { EXPECT_NO_THROW(expect_whole(locate())); });
  ranks.clear();
  EXPECT_EQ(downloads(), "config.json tokenizer.json model.safetensors");
  EXPECT_FALSE(fs::exists(weights_blob()));
}

TEST_F(Hub, KeepsTheBlobsThatEarlierLinksNeed) {
  const fs::path earlier = locate();
  disk_lacks_links = true;
  server.meddle([](const MockRequest&, MockReply& reply) { reply.commit.assign(40, 'd'); });
  expect_whole(locate());
  expect_whole(earlier);
}

TEST_F(Hub, AddsTheTokenizersSettingsToACacheThatLacksThem) {
  const fs::path folder = locate();
  fs::remove_all(repository / ".no_exist");
  server.meddle([](const MockRequest& request, MockReply& reply) {
    if (request.file != "config.json") reply = {.status = 503};
  });
  EXPECT_EQ(locate(), folder);
  server.meddle({});
  server.take_requests();
  for (const char* name : {"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"}) {
    test::write_file(source / name, "{}");
  }
  locate();
  EXPECT_TRUE(is_present(folder / "tokenizer_config.json") &&
              is_present(folder / "special_tokens_map.json") && is_present(folder / "added_tokens.json"));
}

TEST_F(Hub, DownloadsTheChatTemplate) {
  test::write_file(source / "chat_template.jinja", "{{ messages[0].content }}");
  EXPECT_EQ(test::read_file(locate() / "chat_template.jinja"), "{{ messages[0].content }}");
}

TEST_F(Hub, ReadsATokenFileWithAByteOrderMark) {
  test::write_file(home / "token", "\uFEFFsecret\r\n");
  EXPECT_EQ(HubOptions::from_environment().token, "secret");
}

TEST_F(Hub, SendsTheTokenToTheEndpointAlone) {
  MockHub storage(source.path());
  test::write_file(home / "token", "secret\n");
  server.meddle([&](const MockRequest& request, MockReply& reply) {
    if (reply.status != 200) return;
    // As on the Hub, only a large file's redirect gives its size.
    reply.more_headers =
        fmt::format("Location: {}/{}\r\nX-Linked-Etag: \"{}\"\r\n", storage.url(), request.file, reply.etag);
    if (request.file == single_weights_name)
      reply.more_headers += fmt::format("X-Linked-Size: {}\r\n", reply.body.size());
    reply.status = 302;
    reply.etag = reply.body = "moved";
  });
  expect_whole(locate());
  EXPECT_TRUE(std::ranges::all_of(server.take_requests(), &MockRequest::has_token));
  const std::vector<MockRequest> redirected = storage.take_requests();
  EXPECT_EQ(redirected.size(), 5U);
  EXPECT_TRUE(std::ranges::none_of(redirected, &MockRequest::has_token));

  ::setenv("HF_TOKEN", "one\r\nHeader: two", 1);
  expect_refusal([] { locate("owner/other"); }, {"HF_TOKEN", "one word"});
}

TEST_F(Hub, RefusesRedirectsThatLeaveHttpOrNeverEnd) {
  const std::string local_file = "file://" + (source / "config.json").string();
  for (const BadInput& bad : {BadInput{local_file, "not HTTPS"}, BadInput{"/config.json", "without end"}}) {
    server.meddle([&](const MockRequest&, MockReply& reply) {
      reply = {.status = 307, .more_headers = fmt::format("Location: {}\r\n", bad.input)};
    });
    expect_refusal([] { locate(); }, {bad.complaint}, ErrorCode::system);
  }
}

TEST_F(Hub, KeepsTheServersNamesInsideTheCache) {
  server.meddle([](const MockRequest&, MockReply& reply) { reply.etag = "../../../escaped"; });
  expect_refusal([] { locate(); }, {"ETag", "not a checksum"}, ErrorCode::system);
  server.meddle([](const MockRequest&, MockReply& reply) { reply.commit = "../../../escaped"; });
  expect_refusal([] { locate(); }, {"X-Repo-Commit"}, ErrorCode::system);
  server.meddle({});
  fs::remove(source / single_weights_name);
  test::write_file(source / weights_index_name,
                   R"({"weight_map": {"w": "../../../../escaped.safetensors"}})");
  expect_refusal([] { locate(); }, {"weight_map.w", "in the same folder"});
  EXPECT_EQ(std::distance(fs::directory_iterator(home.path()), {}), 1);
}

TEST_F(Hub, SaysWhyThereIsNoModel) {
  EXPECT_EQ(locate(source.path()), source.path());
  expect_refusal([&] { locate(source / "config.json"); }, {"is a file"});
  for (const char* name : {"", "./typo", "/no/such", "a/b/c", "../x", "a/..", "a b", "a--b", "typo/"}) {
    expect_refusal([&] { locate(name); }, {"neither a folder nor"});
  }
  EXPECT_TRUE(server.take_requests().empty());

  server.meddle([](const MockRequest&, MockReply& reply) { reply = {.status = 401}; });
  expect_refusal([] { locate(); }, {"\"owner/tiny\" is not a folder", "no such model", "HF_TOKEN"});
  server.meddle([](const MockRequest&, MockReply& reply) {
    reply = {.status = 403, .more_headers = "X-Error-Code: GatedRepo\r\n"};
  });
  expect_refusal([] { locate(); }, {"owner/tiny is gated"});
  server.meddle({});
  fs::remove(source / single_weights_name);
  expect_refusal([] { locate(); }, {"has no model.safetensors or"});
}

TEST_F(Hub, RefusesAnUnsupportedModelBeforeItsWeights) {
  test::patch_json(source / "tokenizer.json", R"({"model": {"dropout": 0.1}})");
  expect_refusal([] { locate(); }, {"tokenizer.json: model.dropout"});
  EXPECT_EQ(downloads(), "config.json tokenizer.json");
  test::patch_json(source / "config.json", R"({"model_type": "bert"})");
  expect_refusal([] { locate("owner/other"); }, {"config.json: model_type"});
  EXPECT_EQ(downloads(), "config.json");
}

TEST_F(Hub, ReadsItsVariables) {
  ::setenv("HF_HUB_CACHE", (home / "elsewhere").c_str(), 1);
  ::setenv("HF_TOKEN", " secret ", 1);
  test::write_file(home / "token", "other");
  const HubOptions options = HubOptions::from_environment();
  EXPECT_TRUE(options.cache == home / "elsewhere" && options.token == "secret" &&
              options.endpoint == server.url());
  ::setenv("HF_HUB_OFFLINE", "perhaps", 1);
  expect_refusal([] { HubOptions::from_environment(); }, {"HF_HUB_OFFLINE", "perhaps"});
}

TEST(ProgressBar, WritesFewLinesToALog) {
  const Scratch folder;
  const Fd log = open_for_update(folder / "log");
  const ProgressCallback bar = progress_bar(log.get());
  for (std::uint64_t megabytes = 1; megabytes <= 200; ++megabytes)
    bar({"weights", megabytes * 1'000'000, 200'000'000});
  const std::string text = test::read_file(folder / "log");
  EXPECT_EQ(std::ranges::count(text, '\n'), 5);
  EXPECT_TRUE(text.ends_with("[################] 100% 200.0 of 200.0 MB\n")) << text;
}

}  // namespace
}  // namespace collectives::detail
