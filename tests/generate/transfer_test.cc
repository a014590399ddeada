// Ranks whose hosts lack the model.
#include <collectives/testing.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>

#include "generate/command.h"
#include "models/mock_hub.h"
#include "models/model_copy.h"
#include "models/model_transfer.h"
#include "models/refusal.h"
#include "models/tiny_gguf.h"

namespace collectives::detail {
namespace {

/// A layer spans several blocks of a PartialFile.
constexpr test::TinyModel wide_model{.layers = 4, .intermediate_size = 400};

std::string stored_bytes(const StoredTensor& tensor) {
  std::string bytes(tensor.size_bytes(), '\0');
  tensor.read_rows(0, tensor.rows, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

/// Each rank has a working folder and caches of its own. The first rank's is host0.
class SeparateHosts : public ::testing::Test {
 public:
  Words command(const std::string& model, int ranks, const std::string& script = ":") const {
    const std::string setup = R"(mkdir -p host$RANK; cd host$RANK; export XDG_CACHE_HOME="$PWD/cache"; )"
                              "unset HF_HOME HF_HUB_CACHE HUGGINGFACE_HUB_CACHE HF_HUB_OFFLINE; ";
    return under_launcher(ranks, setup + script) + Words{collectives_program(),
                                                         "generate",
                                                         "--model",
                                                         model,
                                                         "--threads",
                                                         "1",
                                                         "--device",
                                                         "cpu",
                                                         "--plan",
                                                         "even",
                                                         "--prompt",
                                                         "hello",
                                                         "--max-tokens",
                                                         "3",
                                                         "--ignore-eos",
                                                         "--logits",
                                                         hosts / "logits.npy"};
  }
  /// Returns the logits.
  std::string run(const Words& words) {
    Process job(words, hosts.path());
    EXPECT_EQ(job.wait(), 0) << job.err();
    said = job.err();
    return hosts.read("logits.npy");
  }
  /// What a rank said that it got in the last run, in megabytes.
  double received_by(int rank) const {
    for (const std::string& line : sorted_lines(said)) {
      if (!line.starts_with(fmt::format("[{}] layers from the first host", rank))) continue;
      return std::stod(line.substr(line.find(" of ") + 4)) / (line.ends_with("kB") ? 1000 : 1);
    }
    return 0;
  }

  Scratch hosts;
  std::filesystem::path first_host = hosts / "host0";
  std::string said;
};

TEST_F(SeparateHosts, GetTheirOwnLayersOnceInEitherFormat) {
  test::TinyModel sharded = wide_model;
  sharded.shards = 2;
  const std::filesystem::path gguf =
      test::convert_tiny_model(first_host / "folder", sharded).write(first_host / "m", 2);
  for (const std::string& model : Words{"folder", gguf.filename()}) {
    const std::string alone = run(command(model, 1));
    EXPECT_TRUE(run(command(model, 4)) == alone);
    // A layer has 0.27 MB of the 1.1, and comes in whole blocks from two files.
    EXPECT_GT(received_by(2), 0.1) << said;
    EXPECT_LT(received_by(2), 0.55) << said;
    EXPECT_TRUE(run(command(model, 4)) == alone);
    EXPECT_EQ(received_by(1) + received_by(2) + received_by(3), 0) << said;
    EXPECT_TRUE(run(command(model, 2)) == alone);
    EXPECT_GT(received_by(1), 0) << said;
  }
  using std::filesystem::perms;
  EXPECT_EQ(std::filesystem::status(hosts / "host1/cache/collectives/models-v1").permissions(),
            perms::owner_all);
}

TEST_F(SeparateHosts, KeepTheirLayersInAHuggingFaceCacheThatIsNamed) {
  test::write_tiny_model(first_host / "model", {.layers = 3});
  run(command(
      "model", 3,
      R"(unset XDG_CACHE_HOME; export HOME="$PWD" HF_HOME="$PWD/hf"; [ $RANK = 1 ] || export HF_HUB_CACHE="$PWD/hub")"));
  for (const std::string cache : {"host1/hf", "host2/hub"}) {
    EXPECT_TRUE(
        std::filesystem::exists(hosts / fmt::format("{}/.collectives-models-v1-{}", cache, ::geteuid())));
  }
  EXPECT_FALSE(std::filesystem::exists(hosts / "host1/.cache"));
}

TEST_F(SeparateHosts, GetOnlyTheirRowsWithTensorParallelism) {
  const test::TinyModel model{.layers = 1, .intermediate_size = 4000, .vocabulary_size = 3000};
  test::convert_tiny_model(first_host / "folder", model).write(first_host / "m");
  const Words job = Words{"--tensor-parallel", "2"};
  const std::string together = run(command(first_host / "m.gguf", 2) + job);
  EXPECT_TRUE(run(command("m.gguf", 2) + job) == together);
  // Of 2.9 MB it reads 1.9: half of the rows, but all of the two matrices that are split by columns.
  EXPECT_GT(received_by(1), 1.5) << said;
  EXPECT_LT(received_by(1), 2.4) << said;
}

TEST_F(SeparateHosts, ShareACacheAndDropItWhenOneWeightChanges) {
  test::write_tiny_model(first_host / "model", wide_model);
  const Words job = command("model", 3, R"(export XDG_CACHE_HOME="$PWD/../shared")");
  const std::string before = run(job);

  // The samples that the stages compare miss this weight, and the file keeps its size and time.
  const StoredTensor tensor = LlamaFiles(first_host / "model").decoders[3].down.weights[0];
  const auto time = std::filesystem::last_write_time(tensor.file->path());
  std::string bytes = test::read_file(tensor.file->path());
  test::write_file(tensor.file->path(), bytes.replace(tensor.offset + 1000, 4, encode(0x41000000)));
  std::filesystem::last_write_time(tensor.file->path(), time);

  const std::string after = run(job);
  EXPECT_TRUE(after != before);
  EXPECT_TRUE(after == run(command("model", 1)));
  EXPECT_EQ(
      std::ranges::count(std::filesystem::recursive_directory_iterator(hosts / "shared"), "model.safetensors",
                         [](const auto& entry) { return entry.path().filename(); }),
      1);
}

TEST_F(SeparateHosts, UseTheirOwnFilesUnlessSomeAreMissing) {
  for (const char* host : {"host0", "host1", "host2"})
    test::write_tiny_model(hosts / host / "model", wide_model);
  std::filesystem::remove(hosts / "host2/model/model.safetensors");
  EXPECT_TRUE(run(command("model", 1)) == run(command("model", 3)));
  EXPECT_FALSE(std::filesystem::exists(hosts / "host1/cache"));
  EXPECT_TRUE(std::filesystem::exists(hosts / "host2/cache"));

  std::filesystem::resize_file(hosts / "host1/model/model.safetensors", 10000);
  Process damaged(command("model", 2), hosts.path());
  EXPECT_NE(damaged.wait(), 0);
  EXPECT_TRUE(rank_said(damaged.err(), 0, {"rank 1: ", "truncated"})) << damaged.err();
}

TEST_F(SeparateHosts, LeaveTheDownloadToTheFirst) {
  const Scratch published;
  test::write_tiny_model(published.path(), wide_model);
  MockHub hub(published.path());
  const std::string endpoint = "export no_proxy=127.0.0.1 HF_ENDPOINT=" + hub.url();
  const std::string apart = run(command("owner/tiny", 2, endpoint));
  EXPECT_GT(received_by(1), 0) << said;
  EXPECT_EQ(std::ranges::count_if(hub.take_requests(),
                                  [](const MockRequest& request) {
                                    return request.method == "GET" && request.file == "model.safetensors";
                                  }),
            1);
  EXPECT_FALSE(std::filesystem::exists(hosts / "host1/cache/huggingface"));

  EXPECT_TRUE(run(command("owner/tiny", 3, endpoint + R"( HF_HOME="$PWD/../host0/cache/huggingface")")) ==
              apart);
  EXPECT_FALSE(std::filesystem::exists(hosts / "host2/cache"));
}

COLLECTIVES_TEST(Transfer, KeepsNothingOfWhatAFullDiskCutShort, 3) {
  GroupCoordinator world = init({.device = Device::cpu()});
  const Scratch folder;
  ::setenv("XDG_CACHE_HOME", folder.path().c_str(), 1);
  std::optional<LlamaFiles> own;
  if (world.is_first_rank()) {
    test::write_tiny_model(folder.path(), {.layers = 1, .intermediate_size = 4500});
    own.emplace(folder.path());
  }
  const std::optional<LlamaFiles> shared = share_model(world, own ? &*own : nullptr, folder / "absent");
  const LlamaFiles& model = own ? *own : *shared;
  // That is more than one piece. Rank 1 needs nothing, and only keeps step.
  const std::vector<StoredTensor> wanted =
      world.is_last_rank() ? model.tensors(1) : std::vector<StoredTensor>();
  const StoredDecoder& decoder = model.decoders[0];

  rlimit limit{};
  ::getrlimit(RLIMIT_FSIZE, &limit);
  const rlimit small{2'500'000, limit.rlim_max};
  std::signal(SIGXFSZ, SIG_IGN);
  if (world.is_last_rank()) ::setrlimit(RLIMIT_FSIZE, &small);
  expect_refusal([&] { fetch_tensors(world, model, wanted); }, {"rank 2: ", "File too large"},
                 ErrorCode::system);
  ::setrlimit(RLIMIT_FSIZE, &limit);
  if (!own) expect_refusal([&] { stored_bytes(decoder.gate_up.weights[0]); }, {"this copy lacks bytes"});

  fetch_tensors(world, model, wanted);
  for (const StoredTensor& tensor : {decoder.gate_up.weights[0], decoder.down.weights[0]}) {
    const std::string original = world.broadcast_bytes(own ? stored_bytes(tensor) : "", 0);
    if (world.is_last_rank()) {
      EXPECT_TRUE(stored_bytes(tensor) == original) << tensor.name;
    }
  }
}

TEST(Transfer, APartialFileGivesOnlyWhatWasCommitted) {
  constexpr std::uint64_t block = PartialFile::block_bytes;
  constexpr std::uint64_t size = 2 * block + 10;
  const Scratch folder;
  const std::filesystem::path path = folder / "m.gguf";
  const PartialFile file(path, size, 0);
  file.write(block, std::string(block + 10, 'x'));
  expect_refusal([&] { file.read_text(block, 1); }, {"this copy lacks"});
  file.commit({{block, size}});
  EXPECT_EQ(PartialFile(path, size, 0).read_text(size - 12, 12), std::string(12, 'x'));
  expect_refusal([&] { file.read_text(block - 1, 2); }, {"this copy lacks"});
  expect_refusal([&] { file.read_text(size - 1, 2); }, {"this copy lacks"});
  EXPECT_EQ(encode(file.missing({{7, size}, {1, 2}})), encode(std::vector<ByteRange>{{0, block}}));
  expect_refusal([&] { LlamaFiles{path}; }, {"not a GGUF file"});

  std::filesystem::resize_file(path, size);
  expect_refusal([&] { PartialFile(path, size, 0).read_text(block, 1); }, {"this copy lacks"});
}

TEST(Transfer, RefusesAFileNameThatIsNotPlain) {
  for (const std::string& name : Words{"../x", "/x", "..", std::string("x\0y", 3)}) {
    std::array<Manifest, 3> manifests;
    manifests[0].gguf_name = name;
    manifests[1].settings[name] = "{}";
    manifests[2].weights[name] = {};
    for (const Manifest& manifest : manifests) {
      expect_refusal([&] { Manifest::from_bytes(manifest.to_bytes()); }, {"not a plain name"});
    }
  }
}

}  // namespace
}  // namespace collectives::detail
