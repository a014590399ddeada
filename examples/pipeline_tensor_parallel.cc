// Two pipeline stages, each of which splits its layers over two ranks. Several streams of steps run at once,
// and each result is the input of its stream's next step, as in decoding.
//
//   collectives run -n 4 -- example_pipeline_tensor_parallel
#include <collectives/collectives.h>
#include <collectives/pipeline.h>

#include <cmath>
#include <iostream>

namespace {

using namespace collectives::pipeline;
using collectives::GroupCoordinator;

constexpr int width = 8;
constexpr int hidden = 16;
constexpr int depth = 4;
constexpr int streams = 3;
constexpr int steps = 5;

float weight(int layer, int unit, int column, bool going_up) {
  return std::sin(static_cast<float>(layer * 1009 + unit * 53 + column * 7 + (going_up ? 0 : 3))) / hidden;
}

/// Adds to `sum` what some hidden units of an MLP make of the rows of `x`.
void add_units(int layer, int first, int last, std::span<const float> x, std::span<float> sum) {
  for (std::size_t row = 0; row < x.size(); row += width) {
    for (int unit = first; unit < last; ++unit) {
      float activation = 0;
      for (int i = 0; i < width; ++i) activation += weight(layer, unit, i, true) * x[row + i];
      for (int i = 0; i < width; ++i) sum[row + i] += weight(layer, unit, i, false) * std::tanh(activation);
    }
  }
}

/// Takes the residual stream and the last layer's addition to it, and passes on both, as models that fuse the
/// addition into the next layer do. Each rank of `tp` computes its share of the hidden units.
class ParallelMlp final : public Layer {
 public:
  ParallelMlp(int index, const GroupCoordinator& tp) : index_(index), tp_(tp) {}

  void forward(const Context& /*context*/, const Tensors& inputs, Tensors& outputs) override {
    const std::span residual = inputs.values<float>(0);
    const std::span addition = inputs.values<float>(1);
    for (std::size_t at = 0; at < residual.size(); ++at) residual[at] += addition[at];
    sum_.assign(residual.size(), 0);
    add_units(index_, hidden * tp_.rank() / tp_.size(), hidden * (tp_.rank() + 1) / tp_.size(), residual,
              sum_);
    tp_.all_reduce(sum_);
    outputs.add(inputs[0]);
    outputs.add(sum_, inputs[0].shape);
  }

 private:
  int index_;
  GroupCoordinator tp_;
  std::vector<float> sum_;
};

/// Stream s has s + 1 rows.
std::vector<float> start_of(int stream) {
  std::vector<float> x((stream + 1) * width);
  for (std::size_t at = 0; at < x.size(); ++at) x[at] = std::cos(static_cast<float>(at + stream));
  return x;
}

bool matches_one_process(int stream, const Tensors& outputs) {
  std::vector<float> x = start_of(stream);
  for (int pass = 0; pass < steps * depth; ++pass) add_units(pass % depth, 0, hidden, std::vector(x), x);
  bool close = outputs[0].data.count() == x.size();
  for (std::size_t at = 0; close && at < x.size(); ++at) {
    close = std::abs(outputs.values<float>(0)[at] + outputs.values<float>(1)[at] - x[at]) < 1e-4F;
  }
  return close;
}

/// Both ranks of the first stage do this alike, which keeps the calls on each tp group in step.
int drive(Pipeline& pipeline) {
  for (int stream = 0; stream < streams; ++stream) {
    std::vector<float> x = start_of(stream);
    std::vector<float> zeros(x.size());
    MicroBatch work;
    work.inputs.add(x, {stream + 1, width});
    work.inputs.add(zeros, {stream + 1, width});
    pipeline.submit(work, 0, stream);
  }
  int right = 0;
  while (pipeline.in_flight() > 0) {
    const Result result = pipeline.next_result();
    if (result.step + 1 < steps) {
      pipeline.submit({.inputs = result.outputs}, result.step + 1, result.micro_batch);
    } else if (matches_one_process(result.micro_batch, result.outputs)) {
      ++right;
    }
  }
  pipeline.stop();
  return right;
}

}  // namespace

int main() try {
  GroupCoordinator world = collectives::init({.device = collectives::Device::cpu()});
  const collectives::ProcessMesh mesh(world, {{"pp", 2}, {"tp", 2}});
  const GroupCoordinator tp = mesh.group("tp");

  const auto make = [&](const LayerSetup& setup) { return std::make_unique<ParallelMlp>(setup.index, tp); };
  Pipeline pipeline(mesh.group("pp"), std::vector<LayerSpec>(depth, {"mlp", make}),
                    {.layers = split_evenly(depth, 2)}, {.layer_groups = {tp}});

  std::array<int, 1> right{streams};
  if (mesh.coordinate("pp") == 0) {
    right[0] = drive(pipeline);
  } else {
    pipeline.serve();
  }
  world.all_reduce(right, collectives::ReduceOp::min);
  if (world.is_first_rank()) std::cout << right[0] << " of " << streams << " streams match one process\n";
  return right[0] == streams ? 0 : 1;
} catch (const collectives::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
