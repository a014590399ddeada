// Ranks that are slow, stuck or stopped before generation begins.
#include <collectives/testing.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <csignal>
#include <thread>

#include "generate/command.h"
#include "models/llama_files.h"

namespace collectives::detail {
namespace {

GroupCoordinator impatient_pair(GroupCoordinator world) {
  world.barrier();
  return *world.split_group({{0, 1}}, {.timeout = std::chrono::seconds(1)});
}

COLLECTIVES_TEST(Startup, WaitsPastTheTimeoutForWorkThatAdvances, 2) {
  GroupCoordinator group = impatient_pair(init({.device = Device::cpu()}));
  EXPECT_NO_THROW(fail_together(group, [&](Progress& progress) {
    for (int piece = 0; group.is_last_rank() && piece < 40; ++piece) {
      std::this_thread::sleep_for(Milliseconds(50));
      progress.advance();
    }
  }));
}

COLLECTIVES_TEST(Startup, NamesARankWhoseWorkIsStuck, 2) {
  GroupCoordinator world = init({.device = Device::cpu()});
  GroupCoordinator group = impatient_pair(world);
  try {
    // The other rank reaches that barrier only once it has given up.
    fail_together(group, [&](Progress&) {
      if (group.is_last_rank()) world.barrier();
    });
    ADD_FAILURE() << "no error";
  } catch (const Error& error) {
    EXPECT_TRUE(error.code() == ErrorCode::timeout && std::ranges::count(error.culprits(), 1) == 1)
        << error.what();
  }
  if (group.is_first_rank()) world.barrier();
}

TEST(Startup, NamesAStoppedStage) {
  const test::SlowModel model;
  const Scratch folder;
  const std::string pipe = std::filesystem::path(folder.path()) / "prompt";
  ASSERT_EQ(::mkfifo(pipe.c_str(), 0600), 0);
  Process job(under_launcher(2, "echo $$ > pid$RANK; export COLLECTIVES_TIMEOUT=3") +
                  generate_command(model) + Words{"--device", "cpu", "--prompt-file", pipe},
              folder.path());
  // It opens once the first stage has joined and waits for its prompt.
  Fd writer;
  ASSERT_TRUE(eventually([&] { return bool(writer = Fd(::open(pipe.c_str(), O_WRONLY | O_NONBLOCK))); }))
      << job.err();
  const int first_stage = std::stoi(folder.read("pid0"));
  ::kill(first_stage, SIGSTOP);
  EXPECT_TRUE(eventually([&] {
    return rank_said(job.err(), 1, {"timeout", "world rank 0", "does not answer"});
  })) << job.err();
  ::kill(first_stage, SIGKILL);
  EXPECT_EQ(job.wait(), 1);
}

TEST(Startup, TellsModelsApartByAnyOneTensor) {
  const test::SlowModel slow({.style = test::TinyModel::Style::qwen2, .tied_embeddings = false, .layers = 2});
  Progress progress;
  const std::uint64_t original = LlamaFiles(slow.folder()).fingerprint(progress);
  const test::SlowModel sharded(
      {.style = test::TinyModel::Style::qwen2, .tied_embeddings = false, .shards = 3, .layers = 2});
  EXPECT_EQ(LlamaFiles(sharded.folder()).fingerprint(progress), original);
  for (const test::TinyTensor& tensor : slow.tensors()) {
    slow.spoil(tensor.name);
    EXPECT_NE(LlamaFiles(slow.folder()).fingerprint(progress), original) << tensor.name;
  }
}

}  // namespace
}  // namespace collectives::detail
