#include "pipeline/output_sample.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/hash.h"
#include "cuda/runtime.h"

namespace collectives::detail {
namespace {

/// Two dropout masks of rate 0.1 agree on this many elements once in 10^11 times.
constexpr std::size_t most_sampled = 128;

std::size_t sample_size(const Buffer& data) { return std::min(data.count(), most_sampled); }

template <class T>
T element_at(const Buffer& data, std::size_t index, Stream stream) {
  T value;
  const std::byte* const from = static_cast<const std::byte*>(data.data()) + index * sizeof value;
  if (data.device().is_cpu()) {
    std::memcpy(&value, from, sizeof value);
  } else {
    load_cuda().cuda->copy(&value, from, sizeof value, stream);
    load_cuda().cuda->synchronize(stream);
  }
  return value;
}

/// The places are scattered, because a fixed stride could stay in one column.
double sampled_value(const Buffer& data, std::size_t number, Stream stream) {
  const std::size_t index = data.count() <= most_sampled ? number : mix(0, number) % data.count();
  switch (data.type()) {
    case DataType::float16:
      return static_cast<float>(element_at<Float16>(data, index, stream));
    case DataType::bfloat16:
      return static_cast<float>(element_at<BFloat16>(data, index, stream));
    case DataType::float32:
      return element_at<float>(data, index, stream);
    case DataType::float64:
      return element_at<double>(data, index, stream);
    case DataType::int8:
    case DataType::uint8:
      return element_at<std::uint8_t>(data, index, stream);
    case DataType::int32:
    case DataType::uint32:
      return element_at<std::uint32_t>(data, index, stream);
    default:
      return static_cast<double>(element_at<std::uint64_t>(data, index, stream));
  }
}

/// Relative to the sample's norm. A 16-bit float may be off by two units in bfloat16's last place.
double tolerance_for(DataType type) {
  if (type == DataType::float16 || type == DataType::bfloat16) return 1.0 / 64;
  return type == DataType::float32 || type == DataType::float64 ? 1e-3 : 0;
}

}  // namespace

void OutputSample::take(const pipeline::Tensors& outputs, Stream stream) {
  counts_.clear();
  values_.clear();
  for (const Tensor& tensor : outputs) {
    counts_.push_back(tensor.data.count());
    for (std::size_t number = 0; number < sample_size(tensor.data); ++number) {
      values_.push_back(sampled_value(tensor.data, number, stream));
    }
  }
}

bool OutputSample::matches(const pipeline::Tensors& outputs, Stream stream) const {
  if (!std::ranges::equal(counts_, outputs, {}, {},
                          [](const Tensor& tensor) { return tensor.data.count(); })) {
    return false;
  }
  auto taken = values_.begin();
  for (const Tensor& tensor : outputs) {
    double squared_norm = 0;
    double squared_error = 0;
    for (std::size_t number = 0; number < sample_size(tensor.data) && taken != values_.end(); ++number) {
      const double before = *taken++;
      const double error = sampled_value(tensor.data, number, stream) - before;
      // Infinities and NaNs are usual in masks and under loss scaling.
      if (!std::isfinite(error)) continue;
      squared_norm += before * before;
      squared_error += error * error;
    }
    if (std::sqrt(squared_error) > tolerance_for(tensor.data.type()) * std::sqrt(squared_norm)) return false;
  }
  return true;
}

}  // namespace collectives::detail
