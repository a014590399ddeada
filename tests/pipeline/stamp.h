// A model whose output tells which layers a micro-batch went through. It only copies, so it runs on a CPU, on
// a GPU and on the stand-in for one.
#pragma once

#include <collectives/pipeline.h>
#include <gtest/gtest.h>

#include <cstring>
#include <map>
#include <numeric>

#include "cuda/runtime.h"

namespace collectives::pipeline::test {

using Numbers = std::vector<std::int32_t>;

inline Error expect_failure(ErrorCode code, const std::string& text, const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    EXPECT_TRUE(error.code() == code && std::strstr(error.what(), text.c_str()) != nullptr)
        << "wanted " << to_string(code) << " with: " << text << "\ngot " << to_string(error.code()) << ": "
        << error.what();
    return error;
  }
  ADD_FAILURE() << "there was no error with: " << text;
  return {code, ""};
}

struct StampModel;

/// Forward, it appends its index to tensor 0, spoils that input, and passes the other tensors on. Backward,
/// it appends the first number that it saw going forward, and its index. Half of the layers split their
/// backward pass, and check that the weights' part still finds that number.
class Stamp final : public Layer {
 public:
  static constexpr std::size_t room = 128;

  Stamp(const LayerSetup& setup, StampModel& model);

  void forward(const Context& context, const Tensors& inputs, Tensors& outputs) override;
  void backward(const Context& context, const Tensors& output_gradients, Tensors& input_gradients) override;
  bool splits_backward() const override { return setup_.index % 4 == 1 || setup_.index % 4 == 2; }
  void backward_weights(const Context& context) override;
  std::optional<Stream> stream() const override {
    return own_stream_ ? std::optional<Stream>(own_stream_.get()) : std::nullopt;
  }

 private:
  // Where things lie in its memory.
  static constexpr std::size_t index_at = 0;
  static constexpr std::size_t output_at = 1;
  static constexpr std::size_t gradient_at = output_at + room;
  static constexpr std::size_t found_at = gradient_at + room;
  static constexpr std::size_t slots_at = found_at + room;

  std::int32_t* at(std::size_t place) const { return reinterpret_cast<std::int32_t*>(memory_.get()) + place; }
  void copy(void* to, const void* from, std::size_t count, Stream stream) const {
    if (cuda_ != nullptr) return cuda_->copy(to, from, count * sizeof(std::int32_t), stream);
    std::memcpy(to, from, count * sizeof(std::int32_t));
  }

  LayerSetup setup_;
  StampModel& model_;
  const detail::Cuda* cuda_;
  detail::OwnedStream own_stream_;
  std::shared_ptr<std::byte> memory_;
};

struct StampModel {
  /// A head, `body` layers and a tail.
  explicit StampModel(int body) {
    for (int index = 0; index < body + 2; ++index) {
      const LayerKind kind = index == 0 ? LayerKind::head : index > body ? LayerKind::tail : LayerKind::body;
      const auto make = [this](const LayerSetup& setup) {
        built.push_back(setup);
        return std::make_unique<Stamp>(setup, *this);
      };
      layers.push_back({kind == LayerKind::body ? "block" : "end \"cap\"", make, kind});
    }
  }

  /// What micro-batch `number` is made of. The sizes straddle those at which transfers change their ways.
  struct Sample {
    explicit Sample(int number)
        : trail(1 + number % 3, 1000 + number),
          cargo(std::array{0, 5, 70'000, 17'000}[number % 4]),
          note(std::array{1, 400, 20'000}[number % 3], number) {
      std::iota(cargo.begin(), cargo.end(), number);
    }
    MicroBatch work() {
      MicroBatch made;
      made.inputs.add(trail);
      made.inputs.add(cargo, {1, std::ssize(cargo)});
      made.parameters.add(note);
      return made;
    }

    Numbers trail;
    Numbers cargo;
    Numbers note;
  };

  void expect_output(int number, const Tensors& outputs) const {
    Sample sample(number);
    for (int index = 0; index < std::ssize(layers); ++index) sample.trail.push_back(index);
    EXPECT_TRUE(std::ranges::equal(outputs.values<std::int32_t>(0), sample.trail)) << number;
    EXPECT_TRUE(std::ranges::equal(outputs.values<std::int32_t>(1), sample.cargo)) << number;
    EXPECT_TRUE(outputs[1].shape == std::vector<std::int64_t>({1, std::ssize(sample.cargo)})) << number;
  }

  /// Runs a batch, and checks the outputs and, if it trains, the gradients that reach the head.
  void run(Pipeline& pipeline, const Plan& plan, bool is_first, std::optional<std::int64_t> step = {}) {
    std::vector<Sample> samples;
    samples.reserve(plan.micro_batches);
    std::vector<MicroBatch> batch;
    batch.reserve(plan.micro_batches);
    for (int number = 0; number < plan.micro_batches; ++number)
      batch.push_back(samples.emplace_back(number).work());
    gradients.clear();
    const std::span<const Tensors> outputs = pipeline.run(batch, step);
    EXPECT_EQ(std::ssize(outputs), is_first ? plan.micro_batches : 0);
    for (int number = 0; number < std::ssize(outputs); ++number) {
      expect_output(number, outputs[number]);
      Numbers expected;
      for (auto index = std::ssize(layers) - 1; plan.schedule != Schedule::forward_only && index >= 0;
           --index) {
        expected.insert(expected.end(), {1000 + number, static_cast<int>(index)});
      }
      EXPECT_TRUE(gradients[number] == expected) << number;
    }
  }

  /// Streams `count` micro-batches with up to `window` in flight, or serves.
  void stream(Pipeline& pipeline, int count, int window, bool is_first) const {
    if (!is_first) return pipeline.serve();
    for (int sent = 0, got = 0; got < count; ++got) {
      for (; sent < count && pipeline.in_flight() < window; ++sent) {
        pipeline.submit(Sample(sent).work(), 100 + sent, sent);
      }
      const Result result = pipeline.next_result();
      EXPECT_TRUE(result.step == 100 + got && result.micro_batch == got);
      expect_output(got, result.outputs);
    }
    pipeline.stop();
  }

  std::vector<LayerSpec> layers;
  std::vector<LayerSetup> built;
  std::map<int, Numbers> gradients;
  /// Called with a layer's index before its work.
  std::function<void(int, const Context&)> on_forward;
  std::function<void(int, const Context&)> on_backward;
  /// Whether every other layer on a GPU has a stream of its own.
  bool own_streams = true;
};

inline Stamp::Stamp(const LayerSetup& setup, StampModel& model)
    : setup_(setup), model_(model), cuda_(setup.device.is_cuda() ? detail::load_cuda().cuda : nullptr) {
  const std::size_t bytes = (slots_at + setup.slots) * sizeof(std::int32_t);
  if (cuda_ == nullptr) {
    const auto block = std::make_shared<std::vector<std::byte>>(bytes);
    memory_ = {block, block->data()};
  } else {
    if (model.own_streams && setup.index % 2 == 1) own_stream_ = cuda_->make_stream();
    memory_ = cuda_->allocate(bytes, setup.stream, setup.stream);
  }
  copy(at(index_at), &setup.index, 1, setup.stream);
}

inline void Stamp::forward(const Context& context, const Tensors& inputs, Tensors& outputs) {
  if (model_.on_forward) model_.on_forward(setup_.index, context);
  EXPECT_EQ(context.parameters.values<std::int32_t>(0).back(), context.micro_batch);
  const Buffer trail = inputs[0].data;
  EXPECT_TRUE(setup_.index == 0 || trail.device() == setup_.device);
  EXPECT_LT(context.slot.value_or(-1), setup_.slots);
  if (context.slot) copy(at(slots_at + *context.slot), trail.data(), 1, context.stream);
  copy(at(output_at), trail.data(), trail.count(), context.stream);
  copy(at(output_at + trail.count()), at(index_at), 1, context.stream);
  if (setup_.index != 0) copy(trail.data(), at(index_at), 1, context.stream);
  outputs.add(Buffer(at(output_at), trail.count() + 1, DataType::int32, setup_.device));
  for (std::size_t other = 1; other < inputs.size(); ++other) outputs.add(inputs[other]);
}

inline void Stamp::backward(const Context& context, const Tensors& output_gradients,
                            Tensors& input_gradients) {
  if (model_.on_backward) model_.on_backward(setup_.index, context);
  EXPECT_EQ(context.parameters.values<std::int32_t>(0).back(), context.micro_batch);
  const std::size_t count = output_gradients.empty() ? 0 : output_gradients[0].data.count();
  if (count != 0) copy(at(gradient_at), output_gradients[0].data.data(), count, context.stream);
  copy(at(gradient_at + count), at(slots_at + context.slot.value()), 1, context.stream);
  copy(at(gradient_at + count + 1), at(index_at), 1, context.stream);
  input_gradients.add(Buffer(at(gradient_at), count + 2, DataType::int32, setup_.device));
  if (setup_.index != 0) return;
  Numbers& seen = model_.gradients[context.micro_batch];
  seen.resize(count + 2);
  copy(seen.data(), at(gradient_at), seen.size(), context.stream);
  if (cuda_ != nullptr) cuda_->synchronize(context.stream);
}

inline void Stamp::backward_weights(const Context& context) {
  EXPECT_EQ(context.parameters.values<std::int32_t>(0).back(), context.micro_batch);
  copy(at(found_at + context.micro_batch), at(slots_at + context.slot.value()), 1, context.stream);
  if (!context.is_last_backward) return;
  std::array<std::int32_t, room> found{};
  copy(found.data(), at(found_at), context.micro_batch + 1, context.stream);
  if (cuda_ != nullptr) cuda_->synchronize(context.stream);
  for (int number = 0; number <= context.micro_batch; ++number) EXPECT_EQ(found.at(number), 1000 + number);
}

/// A plan of each schedule for `body` layers, in which every recompute mode occurs.
inline std::vector<Plan> every_schedule(int body, int stages, int micro_batches) {
  std::vector<Recompute> modes(body);
  for (int layer = 0; layer < body; ++layer) modes[layer] = static_cast<Recompute>(std::min(layer % 7, 4));
  const auto split = split_evenly(body, stages);
  return {{split, Schedule::forward_only, micro_batches},
          {split, Schedule::gpipe, micro_batches, modes},
          {split, Schedule::one_f_one_b, micro_batches, modes},
          {split, Schedule::zero_bubble, micro_batches, modes},
          {split_evenly(body, stages, 2), Schedule::interleaved, micro_batches, modes}};
}

}  // namespace collectives::pipeline::test
