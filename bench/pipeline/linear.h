// The layer that pipeline_bench trains.
#pragma once

#include <collectives/layer.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <random>
#include <vector>

namespace collectives::bench {

/// y = x W, which splits its backward pass. Each of the three passes is one matrix product of the same size.
/// As the last layer, its loss is half the squared norm of y.
class Linear final : public pipeline::Layer {
 public:
  static constexpr std::size_t rows = 32;
  static constexpr std::size_t width = 512;

  enum Pass { forward_pass, inputs_pass, weights_pass };

  explicit Linear(const pipeline::LayerSetup& setup) : slots_(setup.slots) {
    std::minstd_rand random(1 + setup.index);
    // This range keeps the size of the values from layer to layer, and so far from the slow subnormal
    // numbers.
    std::uniform_real_distribution<float> values(-0.0765F, 0.0765F);
    for (std::size_t at = 0; at < weights_.size(); ++at) {
      weights_[at] = transposed_[at % width * width + at / width] = values(random);
    }
  }

  void forward(const pipeline::Context& context, const pipeline::Tensors& inputs,
               pipeline::Tensors& outputs) override {
    timed(forward_pass, [&] {
      Slot& slot = slots_[context.slot.value_or(0)];
      std::ranges::copy(inputs.values<float>(0), slot.x.begin());
      multiply(slot.x, weights_, slot.dy);
      y_ = slot.dy;
      outputs.add(y_);
    });
  }

  void backward(const pipeline::Context& context, const pipeline::Tensors& output_gradients,
                pipeline::Tensors& input_gradients) override {
    timed(inputs_pass, [&] {
      Slot& slot = slots_[context.slot.value_or(0)];
      if (!output_gradients.empty()) std::ranges::copy(output_gradients.values<float>(0), slot.dy.begin());
      multiply(slot.dy, transposed_, dx_);
      input_gradients.add(dx_);
    });
  }

  bool splits_backward() const override { return true; }

  void backward_weights(const pipeline::Context& context) override {
    timed(weights_pass, [&] {
      const Slot& slot = slots_[context.slot.value_or(0)];
      for (std::size_t in = 0; in < width; ++in) {
        for (std::size_t row = 0; row < rows; ++row) {
          add_scaled(&gradients[in * width], slot.x[row * width + in], &slot.dy[row * width]);
        }
      }
    });
  }

  std::vector<float> gradients = std::vector<float>(width * width);
  /// The sums in ms, by Pass.
  std::array<double, 3> times{};

 private:
  using Matrix = std::vector<float>;

  struct Slot {
    Matrix x = Matrix(rows * width);
    /// Holds y until gradients come, which for the last layer they never do.
    Matrix dy = Matrix(rows * width);
  };

  /// Not inlined, so that all passes run the same instructions.
  [[gnu::noinline]] static void add_scaled(float* __restrict sums, float factor,
                                           const float* __restrict values) {
    for (std::size_t at = 0; at < width; ++at) sums[at] += factor * values[at];
  }

  static void multiply(const Matrix& left, const Matrix& right, Matrix& product) {
    std::ranges::fill(product, 0);
    for (std::size_t in = 0; in < width; ++in) {
      for (std::size_t row = 0; row < rows; ++row) {
        add_scaled(&product[row * width], left[row * width + in], &right[in * width]);
      }
    }
  }

  template <class Work>
  void timed(Pass pass, const Work& work) {
    const auto start = std::chrono::steady_clock::now();
    work();
    times[pass] +=
        std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
  }

  Matrix weights_ = Matrix(width * width);
  Matrix transposed_ = Matrix(width * width);
  Matrix y_ = Matrix(rows * width);
  Matrix dx_ = Matrix(rows * width);
  std::vector<Slot> slots_;
};

}  // namespace collectives::bench
