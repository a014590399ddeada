// Finding GGUF files, on disk and on the Hub. Only a large one is parsed here.
#include "models/hub_fixture.h"
#include "models/tiny_gguf.h"

namespace collectives::detail {
namespace {

class GgufHub : public Hub {
 public:
  GgufHub() {
    for (const char* name : {single_weights_name, "tokenizer.json"}) fs::remove(source / name);
  }

  void publish(std::initializer_list<const char*> names) const {
    for (const char* name : names) {
      fs::create_directories((source / name).parent_path());
      test::write_file(source / name, std::string("GGUF of ") + name);
    }
  }
};

TEST_F(GgufHub, DownloadsAllPartsOfTheNamedFileAndThenNeedsNoServer) {
  publish({"other.gguf", "Q8/m-00001-of-00002.gguf", "Q8/m-00002-of-00002.gguf"});
  const std::string name = "owner/tiny/Q8/m-00002-of-00002.gguf";
  const fs::path first = locate(name);
  EXPECT_EQ(first, repository / "snapshots" / mock_commit / "Q8/m-00001-of-00002.gguf");
  EXPECT_EQ(downloads(), "Q8/m-00001-of-00002.gguf Q8/m-00002-of-00002.gguf");
  EXPECT_EQ(test::read_file(first), "GGUF of Q8/m-00001-of-00002.gguf");
  EXPECT_EQ(locate(name), first);
  EXPECT_EQ(downloads(), "");
  expect_refusal([] { locate("owner/tiny/absent.gguf"); }, {"has no absent.gguf"});

  ::setenv("HF_HUB_OFFLINE", "1", 1);
  EXPECT_EQ(locate(name), first);
  fs::remove(first.parent_path() / "m-00002-of-00002.gguf");
  expect_refusal([&] { locate(name); }, {"lacks its Q8/m-00002-of-00002.gguf"}, ErrorCode::unavailable);
}

TEST_F(GgufHub, TakesTheOnlyModelOfARepositoryOrFolderAndListsSeveral) {
  publish({"m-00001-of-00002.gguf", "m-00002-of-00002.gguf", "mmproj-f16.gguf"});
  const fs::path first = repository / "snapshots" / mock_commit / "m-00001-of-00002.gguf";
  EXPECT_EQ(locate(), first);
  fs::remove(source / "config.json");
  EXPECT_EQ(locate(), first);
  EXPECT_EQ(locate(source.path()), source / "m-00001-of-00002.gguf");
  EXPECT_EQ(locate(source / "m-00002-of-00002.gguf"), source / "m-00001-of-00002.gguf");

  publish({"n.gguf"});
  expect_refusal([] { locate(); },
                 {"has 2 GGUF models", "\n  owner/tiny/m-00001-of-00002.gguf\n  owner/tiny/n.gguf"});
  expect_refusal([&] { locate(source.path()); }, {"has 2 GGUF models", (source / "n.gguf").string()});
  ::setenv("HF_HUB_OFFLINE", "1", 1);
  expect_refusal([] { locate(); }, {"HF_HUB_OFFLINE is set"}, ErrorCode::unavailable);
}

TEST_F(GgufHub, TakesOfflineOnlyWhatTheNameStoodForOnline) {
  publish({"m.gguf"});
  locate("owner/tiny/m.gguf");
  ::setenv("HF_HUB_OFFLINE", "1", 1);
  expect_refusal([] { locate(); }, {"lacks its config.json"}, ErrorCode::unavailable);

  ::unsetenv("HF_HUB_OFFLINE");
  fs::remove(source / "m.gguf");
  publish({"Q4/n.gguf"});
  server.meddle([](const MockRequest& request, MockReply& reply) {
    if (request.file == mock_listing) reply.body = R"({"siblings": [{"rfilename": "Q4/n.gguf"}]})";
  });
  const fs::path chosen = repository / "snapshots" / mock_commit / "Q4/n.gguf";
  EXPECT_EQ(locate(), chosen);
  server.meddle([](const MockRequest&, MockReply& reply) { reply.status = 503; });
  EXPECT_EQ(locate(), chosen);
  ::setenv("HF_HUB_OFFLINE", "1", 1);
  EXPECT_EQ(locate(), chosen);
}

TEST_F(GgufHub, RefusesAnUnsupportedModelOnceItsHeaderHasCome) {
  const Scratch original;
  test::GgufContent good = test::convert_tiny_model(original.path(), {.layers = 1});
  good.metadata["general.description"] = test::gguf_value(std::string(1'500'000, 'x'));
  good.tensors["large"] = {{1'000'000}, 0, std::string(4'000'000, '\0')};
  std::map<std::string, test::GgufContent> bad = {{"IQ4_XS", good}, {"gemma3", good}, {"chameleon", good}};
  bad["IQ4_XS"].tensors["large"].type = 23;
  bad["gemma3"].metadata["general.architecture"] = test::gguf_value("gemma3");
  bad["chameleon"].metadata["tokenizer.ggml.pre"] = test::gguf_value("chameleon");
  for (const auto& [cause, content] : bad) {
    content.write(source / "m");
    std::uint64_t reached = 0;
    expect_refusal(
        [&] { locate("owner/tiny/m.gguf", [&](const DownloadProgress& now) { reached = now.bytes; }); },
        {"owner/tiny/m.gguf: ", cause});
    EXPECT_LT(reached, 3'000'000U);
    EXPECT_TRUE(fs::is_empty(repository / "blobs"));
  }
  good.write(source / "m", 2);
  EXPECT_TRUE(fs::exists(locate("owner/tiny/m-00001-of-00002.gguf")));
}

TEST_F(GgufHub, PrefersSafetensorsEvenIfTheyCannotRun) {
  publish({"m.gguf", single_weights_name});
  expect_refusal([] { locate(); }, {"has no tokenizer.json"});
  EXPECT_EQ(locate(source.path()), source.path());
}

TEST_F(GgufHub, TakesNoPathThatLeadsOutOfTheCache) {
  for (const char* name :
       {"m.gguf", "models/m.gguf", "/a/b/m.gguf", "a/b/../../m.gguf", "a/b//m.gguf", "../b/m.gguf"}) {
    expect_refusal([&] { locate(name); }, {"is neither a file nor"});
  }
  EXPECT_TRUE(server.take_requests().empty());
  server.meddle([](const MockRequest& request, MockReply& reply) {
    if (request.file != mock_listing) return;
    reply.body = R"({"siblings": [{"rfilename": "../../m.gguf"}, {"rfilename": "/tmp/m.gguf"}]})";
  });
  expect_refusal([] { locate(); }, {"has no tokenizer.json"});
}

}  // namespace
}  // namespace collectives::detail
