// The tests that every ComputeDevice must pass. To run them on a device, link collectives_compute_suite and
//   INSTANTIATE_TEST_SUITE_P(Name, ComputeSuite, testing::Values(DeviceCase{...}), device_case_name);
#pragma once

#include <collectives/compute.h>
#include <gtest/gtest.h>

#include <functional>
#include <optional>
#include <ostream>
#include <string>

namespace collectives::compute::test {

struct DeviceCase {
  std::string name;
  std::function<ComputeDevice()> open;
  /// Otherwise a device that is `unavailable` skips the tests.
  bool required = false;
  /// Adds the sizes of a real model.
  bool large = false;
  /// Off where something under the device, such as an emulator, calls operator new.
  bool counts_allocations = true;
  /// The relative error in each activation that the device may bring to a product with bfloat16 weights.
  double bfloat16_activation_error = 0;
  /// The same for each term of a product with quantised weights, where activations need no rounding.
  double quantized_weight_error = 0;
  /// The same for each query and each weight of attention to a float16 cache.
  double float16_attention_error = 0;
};

inline void PrintTo(const DeviceCase& given, std::ostream* out) { *out << given.name; }
inline std::string device_case_name(const ::testing::TestParamInfo<DeviceCase>& info) {
  return info.param.name;
}

class ComputeSuite : public ::testing::TestWithParam<DeviceCase> {
 protected:
  void SetUp() override;

  ComputeDevice& device() { return *device_; }

 private:
  std::optional<ComputeDevice> device_;
};

}  // namespace collectives::compute::test
