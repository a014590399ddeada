// Each device, and the codec on it, against the definitions.
#include <gtest/gtest.h>

#include <algorithm>

#include "blob_encoder/known_setup.h"
#include "bn254/batch.h"
#include "bn254/bytes.h"
#include "codec/decoder.h"
#include "support/scratch.h"

namespace blob::test {
namespace {

class BlobDevices : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override try {
    devices_ = GetParam() == "cpu" ? open_cpu(workers_, progress_) : open_gpu(0, progress_);
  } catch (const collectives::Error& error) {
    if (GetParam() != "gpu" || error.code() != collectives::ErrorCode::unavailable) throw;
    GTEST_SKIP() << error.what();
  }

  Workers workers_{3};
  Progress progress_;
  Devices devices_;
};

INSTANTIATE_TEST_SUITE_P(Cpu, BlobDevices, testing::Values("cpu"));
INSTANTIATE_TEST_SUITE_P(Emulated, BlobDevices, testing::Values("emulated"));
INSTANTIATE_TEST_SUITE_P(Gpu, BlobDevices, testing::Values("gpu"));

TEST_P(BlobDevices, ATransformEvaluatesAtItsBlocksRootsAndComesBack) {
  Random random(5);
  for (const std::size_t size : {1, 2, 8, 128, GetParam() == "emulated" ? 256 : 32768}) {
    const std::size_t first_block = random() % 6;
    const std::vector<Fr> before = random_symbols(random, 2 * size);
    std::vector<Fr> symbols = before;
    devices_.transforms->transform(symbols, {size, 1, first_block});
    for (std::size_t at = 0; at < symbols.size(); at += size > 256 ? 16381 : 1) {
      const Fr root = frame_root(first_block * size + at, 1 << 20);
      ASSERT_EQ(symbols[at], evaluate(std::span(before).subspan(at / size * size, size), root)) << at;
    }
    devices_.transforms->transform(symbols, {size, 1, first_block, true});
    divide_all(symbols, size);
    EXPECT_EQ(symbols, before);
  }
}

template <class F>
void check_sums(ProofDevice& device, Affine<F> (*in_group)(const Fr&), std::size_t count, std::size_t terms) {
  Random random(terms);
  // Few points and digits, so that sums meet doubles, opposites and infinity.
  const std::vector<Fr> logarithms{{}, Fr::one(), -Fr::one(), Fr::from(2), random_element(random)};
  std::vector<Affine<F>> choices(logarithms.size());
  std::ranges::transform(logarithms, choices.begin(), in_group);
  std::vector<Affine<F>> points;
  std::vector<Fr> scalars;
  std::vector<Fr> expected(count);
  for (std::size_t at = 0; at < count * terms; ++at) {
    const std::size_t choice = random() % choices.size();
    points.push_back(choices[choice]);
    scalars.push_back(random() % 2 == 0 ? random_element(random) : logarithms[random() % choices.size()]);
    expected[at / terms] = expected[at / terms] + scalars.back() * logarithms[choice];
  }
  const std::vector<Affine<F>> sums = to_affine(device.msm(points, scalars, terms));
  ASSERT_EQ(sums.size(), count);
  for (std::size_t at = 0; at < count; ++at) EXPECT_EQ(sums[at], in_group(expected[at])) << terms << " terms";
}

TEST_P(BlobDevices, SumsProductsOfPoints) {
  for (const std::size_t terms : {1, 2, 7, 33}) check_sums(*devices_.proofs, in_g1, 3, terms);
  check_sums(*devices_.proofs, in_g2, 2, 9);
  if (GetParam() == "emulated") return;
  check_sums(*devices_.proofs, in_g1, 2, 9000);
  check_sums(*devices_.proofs, in_g2, 1, 500);
}

TEST_P(BlobDevices, EncodesAsTheDefinitionSays) {
  const collectives::detail::Scratch folder;
  folder.write("g1", known_g1(16));
  folder.write("g2", known_g2(19));
  Random random(6);
  const std::vector<std::pair<std::size_t, FrameShape>> cases{
      {1, {1, 1}}, {2, {4, 8}}, {2, {2, 1}}, {8, {8, 2}}, {16, {4, 4}}};
  for (const auto& [symbols, shape] : cases) {
    SCOPED_TRACE(testing::Message() << symbols << " symbols in " << shape.count << " x " << shape.length);
    SharedWork alone(progress_);
    blob::Setup setup = SetupFiles(folder / "g1", folder / "g2").read(symbols, alone, workers_);
    EXPECT_EQ(add_table(setup, shape.length, folder / "cache", alone, *devices_.proofs), "");
    const std::vector<Fr> polynomial = random_symbols(random, symbols);
    const EncodedBlob blob = encode_blob(polynomial, shape, setup, devices_, alone, "blob");
    const EncodedBlob expected = encode_slowly(polynomial, shape, 19);
    EXPECT_EQ(to_hex(blob.frames), to_hex(expected.frames));
    EXPECT_EQ(blob.commitments, expected.commitments);
  }
}

TEST_P(BlobDevices, AnySufficientFramesGiveThePayloadInEitherForm) {
  Random random(7);
  for (int trial = 0; trial < 30; ++trial) {
    const std::string payload = random_bytes(random, trial < 2 ? 0 : random() % (32 << trial % 5));
    const Form form = trial % 2 == 0 ? Form::coefficients : Form::evaluations;
    std::vector<Fr> symbols = to_polynomial(payload, form, *devices_.transforms);
    const std::size_t length = std::size_t{1} << random() % 3;
    const std::size_t needed = std::max<std::size_t>(symbols.size() / length, 1);
    std::vector<bool> is_present(needed << random() % 3);
    symbols.resize(is_present.size() * length);
    devices_.transforms->transform(symbols, {symbols.size(), length});
    std::fill_n(is_present.begin(), std::min(needed + random() % 2, is_present.size()), true);
    std::shuffle(is_present.begin(), is_present.end(), random);
    for (std::size_t at = 0; at < symbols.size(); ++at) {
      if (!is_present[at / length]) symbols[at] = random_element(random);
    }
    ASSERT_EQ(to_payload(interpolate(symbols, is_present, *devices_.transforms, progress_), form,
                         *devices_.transforms),
              payload);
  }
}

TEST(BlobPayload, ItsSymbolsAreTheEvaluationsInTheirNaturalOrder) {
  Workers workers(1);
  Progress progress;
  const Devices cpu = open_cpu(workers, progress);
  Random random(8);
  const std::string payload = random_bytes(random, 200);
  const std::vector<Fr> symbols = to_polynomial(payload, Form::coefficients, *cpu.transforms);
  const std::vector<Fr> polynomial = to_polynomial(payload, Form::evaluations, *cpu.transforms);
  ASSERT_EQ(symbols.size(), 8U);
  EXPECT_EQ(to_hex(to_bytes(symbols[0])), "0000000000c8" + std::string(52, '0'));
  EXPECT_EQ(to_bytes(symbols[7]), '\0' + payload.substr(186) + std::string(17, '\0'));
  for (std::uint64_t at = 0; at < 8; ++at)
    EXPECT_EQ(evaluate(polynomial, frame_root(4, 8).power({{at, 0, 0, 0}})), symbols[at]);
}

}  // namespace
}  // namespace blob::test
