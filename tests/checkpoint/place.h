// Where a test keeps its memory: on the CPU, on a GPU, or on the emulation of one.
#pragma once

#include <collectives/buffer.h>
#include <collectives/error.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <random>
#include <vector>

#include "cuda/runtime.h"

namespace collectives::checkpoint::test {

using Data = std::vector<std::uint8_t>;

inline Data random_data(std::uint64_t seed, std::size_t size) {
  Data data(size);
  std::uint64_t bits = seed * 0x9E3779B97F4A7C15 + 1;
  for (std::uint8_t& byte : data) byte = (bits = bits * 6364136223846793005 + 1442695040888963407) >> 56;
  return data;
}

/// The text of the error, which must have that code.
inline std::string error_of(ErrorCode code, const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    EXPECT_EQ(to_string(error.code()), to_string(code)) << error.what();
    return error.what();
  }
  ADD_FAILURE() << "there was no error";
  return {};
}

inline void expect_error(ErrorCode code, std::string_view part, const std::function<void()>& call) {
  const std::string text = error_of(code, call);
  EXPECT_NE(text.find(part), std::string::npos) << text << "\nlacks: " << part;
}

enum class Place { cpu, emulation, gpu };

class OnPlace : public ::testing::TestWithParam<Place> {
 protected:
  void SetUp() override {
    if (GetParam() == Place::cpu) return;
    const detail::CudaInstallation& installation = detail::load_cuda();
    cuda_ = installation.cuda;
    if (GetParam() == Place::emulation) {
      ASSERT_TRUE(cuda_ != nullptr && cuda_->properties(0).name.starts_with("Stand-in"))
          << "run these through ctest, which puts the emulation in LD_LIBRARY_PATH";
    }
    if (cuda_ == nullptr) GTEST_SKIP() << "This needs a GPU, but " << installation.problem;
    device_ = Device::cuda(installation.device_count - 1);
    const detail::DeviceScope scope(*cuda_, device_.index());
    stream_ = cuda_->make_stream();
  }

  Stream stream() const { return stream_.get(); }

  /// A copy that lasts as long as the test.
  Buffer upload(const Data& data) {
    if (cuda_ == nullptr) return on_cpu_.emplace_back(data);
    const detail::DeviceScope scope(*cuda_, device_.index());
    std::byte* const memory =
        on_gpu_.emplace_back(cuda_->allocate(data.size() + 1, stream(), stream())).get();
    cuda_->copy(memory, on_cpu_.emplace_back(data).data(), data.size(), stream());
    return {memory, data.size(), DataType::uint8, device_};
  }

  Data download(const ConstBuffer& buffer) const {
    const auto* const bytes = static_cast<const std::uint8_t*>(buffer.data());
    if (cuda_ == nullptr) return {bytes, bytes + buffer.size_bytes()};
    const detail::DeviceScope scope(*cuda_, device_.index());
    Data data(buffer.size_bytes());
    cuda_->copy(data.data(), bytes, data.size(), stream());
    cuda_->synchronize(stream());
    return data;
  }

 private:
  const detail::Cuda* cuda_ = nullptr;
  Device device_ = Device::cpu();
  detail::OwnedStream stream_;
  std::vector<Data> on_cpu_;
  std::vector<std::shared_ptr<std::byte>> on_gpu_;
};

}  // namespace collectives::checkpoint::test

#define COLLECTIVES_ON_EVERY_PLACE(suite)                                         \
  INSTANTIATE_TEST_SUITE_P(Cpu, suite, ::testing::Values(Place::cpu));            \
  INSTANTIATE_TEST_SUITE_P(Emulated, suite, ::testing::Values(Place::emulation)); \
  INSTANTIATE_TEST_SUITE_P(Gpu, suite, ::testing::Values(Place::gpu))
