// Ranks that share blobs, and lose some of their number.
#include <collectives/init.h>
#include <collectives/testing.h>
#include <gmock/gmock.h>

#include <atomic>
#include <csignal>

#include "blob_encoder/known_setup.h"
#include "codec/batch_job.h"
#include "support/scratch.h"

namespace blob::test {
namespace {

using collectives::testing::run_ranks;

/// Counts the calls of another device, and kills the process at one of them.
class CountingDevice final : public ProofDevice {
 public:
  CountingDevice(std::shared_ptr<ProofDevice> inner, int fatal_call)
      : inner_(std::move(inner)), fatal_call_(fatal_call) {}

  void transform(std::span<G1> points, const Transform& transform) override {
    counted().transform(points, transform);
  }
  std::vector<G1> msm(std::span<const G1Affine> points, std::span<const Fr> scalars,
                      std::size_t terms) override {
    terms_summed += points.size();
    return counted().msm(points, scalars, terms);
  }
  std::vector<G2> msm(std::span<const G2Affine> points, std::span<const Fr> scalars,
                      std::size_t terms) override {
    return counted().msm(points, scalars, terms);
  }

  std::atomic<std::size_t> terms_summed = 0;

 private:
  ProofDevice& counted() {
    if (++calls_ == fatal_call_) (void)std::raise(SIGKILL);
    return *inner_;
  }

  std::shared_ptr<ProofDevice> inner_;
  int fatal_call_;
  std::atomic<int> calls_ = 0;
};

/// Each rank has a folder of its own, as on separate hosts.
struct RankJob {
  static constexpr FrameShape shape{16, 2};

  RankJob(const std::vector<std::size_t>& sizes, int fatal_call = 0)
      : device(std::make_shared<CountingDevice>(devices.proofs, fatal_call)) {
    devices.proofs = device;
    folder.write("g1", known_g1(16));
    folder.write("g2", known_g2(16));
    Random random(9);
    for (const std::size_t size : sizes) {
      const std::string name = std::to_string(payloads.size());
      folder.write(name, payloads.emplace_back(random_bytes(random, size)));
      job.payloads.push_back(folder / name);
      job.outputs.push_back(folder / (name + ".frames"));
    }
    job.say = job.on_loss = [](const std::string&) {};
    job.report = [this](const std::vector<Commitments>& all) { reported = all; };
  }

  void run() {
    SharedWork work(progress, collectives::init({.device = collectives::Device::cpu()}));
    run_batch(job, devices, workers, work);
  }

  void expect_results() const {
    ASSERT_EQ(reported.size(), payloads.size());
    for (std::size_t at = 0; at < payloads.size(); ++at) {
      const EncodedBlob expected = encode_slowly(payloads[at], shape, 16);
      EXPECT_EQ(reported[at], expected.commitments);
      EXPECT_EQ(to_hex(collectives::detail::read_file(job.outputs[at])), to_hex(expected.frames))
          << "blob " << at;
    }
  }

  collectives::detail::Scratch folder;
  Workers workers{1};
  Progress progress;
  Devices devices = open_cpu(workers, progress);
  std::shared_ptr<CountingDevice> device;
  BatchJob job{{}, {}, folder / "g1", folder / "g2", shape, Form::coefficients, folder / "cache"};
  std::vector<std::string> payloads;
  std::vector<Commitments> reported;
};

/// Puts the ranks' folders inside one of the calling process, since a rank that is killed removes nothing.
void run_with_losses(int ranks, const std::map<int, int>& fatal_calls,
                     const std::vector<std::size_t>& sizes) {
  const collectives::detail::Scratch parent;
  collectives::testing::RankOptions options{
      .environment = [&](int) { return std::map<std::string, std::string>{{"TMPDIR", parent.path()}}; }};
  int first_survivor = 0;
  for (const auto& [rank, call] : fatal_calls) {
    options.may_die.push_back(rank);
    if (rank == first_survivor) ++first_survivor;
  }
  run_ranks(
      ranks,
      [&] {
        const int rank = collectives::testing::rank();
        RankJob own(sizes, fatal_calls.contains(rank) ? fatal_calls.at(rank) : 0);
        own.run();
        EXPECT_FALSE(fatal_calls.contains(rank)) << "the rank was to be killed";
        if (rank == first_survivor) own.expect_results();
        if (rank != first_survivor) {
          EXPECT_TRUE(own.reported.empty() && !std::filesystem::exists(own.job.outputs[0]));
        }
      },
      options);
}

COLLECTIVES_TEST(BlobRanks, EachDoesItsShareOfOneBlob, 4) {
  RankJob own({400});
  own.run();
  // The commitment has 16 terms, and the product 32.
  EXPECT_EQ(own.device->terms_summed, 48U / 4);
  if (collectives::testing::rank() == 0) own.expect_results();
}

TEST(BlobRanks, ShareABatchOfAnySizes) {
  for (const int ranks : {2, 3}) run_with_losses(ranks, {}, {400, 0, 300, 100, 31, 450, 460});
}

TEST(BlobRanks, FinishThePartOfARankThatIsLostInAnyStep) {
  // With 2 ranks, the calls are: the table, five for the commitments and the product, the join, the proofs.
  for (const int call : {1, 3, 7, 8}) run_with_losses(2, {{call % 2, call}}, {400});
}

TEST(BlobRanks, OutliveTwoLosses) { run_with_losses(4, {{0, 2}, {2, 12}}, {400, 100}); }

TEST(BlobRanks, GoOnWithABatchWhoseWriterIsLost) {
  // The table takes one call, and a whole blob seven.
  run_with_losses(2, {{0, 10}}, {400, 410, 420, 430, 440});
}

COLLECTIVES_TEST(BlobRanks, NameTheRankThatHasAnotherPayload, 3) {
  RankJob own({400});
  if (collectives::testing::rank() == 2) own.folder.write("0", std::string(400, 'x'));
  EXPECT_THAT([&] { own.run(); },
              testing::ThrowsMessage<collectives::Error>(testing::HasSubstr("rank 2 has other payloads")));
}

}  // namespace
}  // namespace blob::test
