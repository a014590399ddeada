// The checks that come before any engine, so the CPU stands for every device.
#include <collectives/error.h>
#include <gtest/gtest.h>

#include <cmath>
#include <set>

#include "compute/checks.h"
#include "compute/operands.h"

namespace collectives::compute::test {
namespace {

class ComputeArguments : public ::testing::Test {
 protected:
  ComputeDevice cpu_{"cpu", {.threads = 1}};
  Floats first_ = Floats(64);
  Floats second_ = Floats(64);
  Floats four_ = Floats(4);
  Indices two_ = Indices(2);
  Matrix a_{first_, 2, 4};
  Matrix b_{second_, 2, 4};
  Matrix shifted_ = Matrix(first_, 3, 4).row_range(1, 2);
  Matrix on_gpu_{Buffer(second_.data(), 8, DataType::float32, Device::cuda(1)), 2, 4};
};

TEST_F(ComputeArguments, Devices) {
  for (const char* name : {"", "gpu", "CPU", "cuda:", "cuda:-1", "cuda:1x", "cuda:99999999999"}) {
    expect_refused("must be auto, cpu, cuda or cuda:N", [&] { ComputeDevice{name}; });
  }
  expect_refused("`threads` is -1", [] { ComputeDevice("auto", {.threads = -1}); });
  expect_refused("`threads` is 5000", [] { ComputeDevice("cpu", {.threads = 5000}); });
  expect_refused("index is -2", [] { ComputeDevice{Device::cuda(-2)}; });
  EXPECT_TRUE(cpu_.description().ends_with(", 1 thread)"));

  const auto opens = [](const char* name) {
    try {
      return ComputeDevice(name).device().is_cuda();
    } catch (const Error& error) {
      EXPECT_EQ(error.code(), ErrorCode::unavailable) << error.what();
      return false;
    }
  };
  EXPECT_FALSE(opens("cuda:9999"));
  EXPECT_EQ(ComputeDevice().device().is_cuda(), opens("cuda"));
}

TEST_F(ComputeArguments, Matrices) {
  expect_refused("need 65 elements, but `data` has 64", [&] { Matrix(first_, 5, 13); });
  expect_refused("`rows` is 4294967296", [&] { Matrix(first_, 1ULL << 32, 1ULL << 32); });
  expect_refused("is int32, but must be float32", [&] { Matrix(two_, 1, 1); });
  expect_refused("is null", [] { Matrix({nullptr, 1, DataType::float32}, 1, 1); });
  expect_refused("aligned to 4",
                 [&] { Matrix({reinterpret_cast<char*>(first_.data()) + 1, 1, DataType::float32}, 1, 1); });
  expect_refused("2 rows from index 1", [&] { a_.row_range(1, 2); });
  expect_refused("that has 4 columns", [&] { a_.column_range(2, SIZE_MAX); });
  const Matrix part = Matrix(first_, 8, 8).row_range(2, 3).column_range(1, 5);
  EXPECT_TRUE(part.data() == &first_[17] && part.rows() == 3 && part.columns() == 5 && part.stride() == 8);
}

TEST_F(ComputeArguments, Memory) {
  expect_refused("holds -1", [&] { cpu_.allocate({2, -1}); });
  expect_refused("multiply to more than", [&] { cpu_.allocate({1LL << 40, 1LL << 40}); });
  EXPECT_THROW(cpu_.allocate({1LL << 54}), Error);
  EXPECT_EQ(cpu_.allocate({}).data.count(), 1U);
  expect_refused("`from` has 64 elements and `to` has 4", [&] { cpu_.copy(first_, four_); });
  expect_refused("`to` is int32, but must be float32", [&] { cpu_.copy(Floats(2), two_); });
  expect_refused("`to` overlaps `from`",
                 [&] { cpu_.copy(std::span(first_).first(4), std::span(first_).subspan(3, 4)); });
  expect_refused("is on cuda:0",
                 [&] { cpu_.copy({first_.data(), 4, DataType::float32, Device::cuda()}, four_); });
  expect_refused("`outputs` is 0", [&] { cpu_.make_weights(0, 1, DataType::float32); });
  expect_refused("is int8, but must be float32, float16 or",
                 [&] { cpu_.make_weights(1, 1, DataType::int8); });
  expect_refused("multiply to more than", [&] { cpu_.make_weights(1 << 30, 1 << 30, DataType::float32); });
  expect_refused("`capacity` is 0", [&] { cpu_.make_kv_cache({1, 0, 1, 1}); });
  expect_refused("`head_size` is 513", [&] { cpu_.make_kv_cache({1, 1, 1, 513}); });
  expect_refused("multiply to more than", [&] { cpu_.make_kv_cache({1 << 30, 1 << 30, 1 << 30, 1}); });
}

TEST_F(ComputeArguments, Products) {
  const Weights weights = cpu_.make_weights(4, 4, DataType::float32);
  expect_refused("whole rows of 4", [&] { cpu_.write_rows(weights, 0, Floats(6)); });
  expect_refused("2 rows from row 3", [&] { cpu_.write_rows(weights, 3, Floats(8)); });
  expect_refused("cannot write 1 rows", [&] { cpu_.write_rows(weights, SIZE_MAX, four_); });
  expect_refused("is int32, but must be float32", [&] { cpu_.write_rows(weights, 0, Indices(4)); });
  expect_refused("`weights` is an empty handle", [&] { cpu_.write_rows({}, 0, four_); });
  expect_refused("`weights` is an empty handle", [&] { cpu_.multiply(a_, {}, b_); });
  expect_refused("`in` is 2 x 3, but must be 2 x 4",
                 [&] { cpu_.multiply(a_.column_range(0, 3), weights, b_); });
  expect_refused("`out` is 1 x 4, but must be 2 x 4",
                 [&] { cpu_.multiply(a_, weights, b_.row_range(0, 1)); });
  expect_refused("`out` is on cuda:1, but must be on cpu", [&] { cpu_.multiply(a_, weights, on_gpu_); });
  expect_refused("`out` overlaps `in`", [&] { cpu_.multiply(a_, weights, a_); });
  expect_refused("`bias` has 64 elements", [&] { cpu_.multiply(a_, weights, b_, {.bias = first_}); });
  expect_refused("overlaps `bias`",
                 [&] { cpu_.multiply(a_, weights, b_, {.bias = std::span(second_).first(4)}); });
}

TEST_F(ComputeArguments, Quantization) {
  const std::vector<std::uint8_t> block(18);
  expect_refused("`inputs` is 288, but must be a multiple of 256 for Q4_K",
                 [&] { cpu_.make_weights(1, 288, Quantization::q4_k); });
  expect_refused("`inputs` is 0", [&] { cpu_.make_weights(1, 0, Quantization::q4_0); });
  expect_refused("8 is no Quantization", [&] { cpu_.make_weights(1, 256, static_cast<Quantization>(8)); });
  const Weights weights = cpu_.make_weights(2, 64, Quantization::q4_0);
  expect_refused("has 18 elements, but must be whole rows of 36",
                 [&] { cpu_.write_rows(weights, 0, block); });
  expect_refused("is float32, but must be uint8", [&] { cpu_.write_rows(weights, 0, Floats(36)); });
  expect_refused("has 4 elements, but a block of Q4_0 has 32",
                 [&] { dequantize(Quantization::q4_0, block, four_); });
  expect_refused("has 18 elements, but must have 36", [&] { dequantize(Quantization::q4_0, block, first_); });
  expect_refused("must be float32 or float16", [&] { cpu_.make_kv_cache({1, 1, 1, 1, DataType::bfloat16}); });
}

TEST_F(ComputeArguments, RowOperations) {
  expect_refused("one or more rows of 4", [&] { cpu_.embed(Floats(6), two_, a_); });
  expect_refused("`table` is int32", [&] { cpu_.embed(Indices(4), two_, a_); });
  expect_refused("`ids` has 3 elements", [&] { cpu_.embed(four_, Indices(3), a_); });
  expect_refused("`ids` is int64", [&] { cpu_.embed(four_, std::vector<std::int64_t>(2), a_); });
  expect_refused("overlaps `table`", [&] { cpu_.embed(first_, two_, a_); });
  expect_refused("no columns", [&] { cpu_.embed(four_, two_, a_.column_range(0, 0)); });
  expect_refused("`scale` has 64 elements", [&] { cpu_.rms_norm(a_, second_, 0, a_); });
  expect_refused("`epsilon` is -1", [&] { cpu_.rms_norm(a_, four_, -1, a_); });
  expect_refused("`epsilon` is nan", [&] { cpu_.rms_norm(a_, four_, NAN, a_); });
  expect_refused("the same elements or apart", [&] { cpu_.rms_norm(a_, four_, 0, shifted_); });
  expect_refused("whole heads of 8", [&] { cpu_.rotate(a_, two_, four_); });
  expect_refused("whole heads of 0", [&] { cpu_.rotate(a_, two_, {}); });
  expect_refused("`positions` has 0", [&] { cpu_.rotate(a_, {}, Floats(2)); });
  expect_refused("`up` is 1 x 4", [&] { cpu_.gated_activation(a_, b_.row_range(1, 1), a_); });
  expect_refused("`out` overlaps `up`", [&] { cpu_.gated_activation(b_, a_, shifted_); });
  expect_refused("`out` has 4 elements", [&] { cpu_.arg_max(a_, four_); });
  expect_refused("`in` is on cuda:1", [&] { cpu_.arg_max(on_gpu_, two_); });
  expect_refused("empty function", [&] { cpu_.record({}); });
  expect_refused("Recording is empty", [] { Recording().replay(); });
}

TEST_F(ComputeArguments, Attention) {
  const KvCache cache = cpu_.make_kv_cache({1, 2, 2, 2});
  const Matrix narrow = a_.column_range(0, 2);
  expect_refused("`cache` is an empty handle", [&] { cpu_.attend(a_, a_, a_, two_, two_, {}, b_); });
  expect_refused("2 heads of 2", [&] { cpu_.attend(narrow, a_, a_, two_, two_, cache, b_); });
  expect_refused("`keys` is 2 x 2", [&] { cpu_.attend(a_, narrow, a_, two_, two_, cache, b_); });
  expect_refused("`values` is 2 x 2", [&] { cpu_.attend(a_, a_, narrow, two_, two_, cache, b_); });
  expect_refused("`sequences` has 0", [&] { cpu_.attend(a_, a_, a_, {}, two_, cache, b_); });
  expect_refused("`positions` is float32", [&] { cpu_.attend(a_, a_, a_, two_, Floats(2), cache, b_); });
  expect_refused("`out` overlaps `values`", [&] { cpu_.attend(a_, a_, b_, two_, two_, cache, b_); });
  expect_refused("positions[1] is 2, but must be from 0 to 1",
                 [&] { cpu_.attend(a_, a_, a_, two_, Indices{0, 2}, cache, b_); });
}

TEST_F(ComputeArguments, ViewsOverlapJustWhenTheyShareAnElement) {
  Random random(40);
  const auto random_view = [&] {
    const std::size_t stride = pick(random, 1, 8);
    const std::size_t row = pick(random, 0, 7);
    const std::size_t column = pick(random, 0, stride - 1);
    const Matrix rows = Matrix(first_, 8, stride).row_range(row, pick(random, 0, 8 - row));
    return rows.column_range(column, pick(random, 0, stride - column));
  };
  for (int trial = 0; trial < 5000; ++trial) {
    const Matrix views[] = {random_view(), random_view()};
    std::set<const float*> elements;
    bool shared = false;
    for (const Matrix& view : views) {
      for (std::size_t at = 0; at < view.rows() * view.columns(); ++at) {
        shared |=
            !elements.insert(view.data() + at / view.columns() * view.stride() + at % view.columns()).second;
      }
    }
    ASSERT_EQ(detail::Footprint(views[0]).overlaps(views[1]), shared) << "trial " << trial;
  }
}

}  // namespace
}  // namespace collectives::compute::test
