#include <collectives/pipeline.h>

#include "base/errors.h"
#include "pipeline/runner.h"

namespace collectives::pipeline {
namespace {

detail::StageRunner& live(const std::unique_ptr<detail::StageRunner>& runner) {
  if (!runner) detail::throw_invalid("the pipeline has been moved from");
  return *runner;
}

}  // namespace

Pipeline::Pipeline(const GroupCoordinator& group, const std::vector<LayerSpec>& layers, const Plan& plan,
                   const PipelineOptions& options)
    : runner_(std::make_unique<detail::StageRunner>(group, options)) {
  runner_->build(layers, plan);
}

Pipeline::Pipeline(Pipeline&& other) noexcept = default;
Pipeline& Pipeline::operator=(Pipeline&& other) noexcept = default;
Pipeline::~Pipeline() = default;

std::span<const Tensors> Pipeline::run(std::span<const MicroBatch> batch, std::optional<std::int64_t> step) {
  return live(runner_).run(batch, step);
}

void Pipeline::submit(const MicroBatch& work, std::int64_t step, int micro_batch) {
  live(runner_).submit(work, step, micro_batch);
}

Result Pipeline::next_result() { return live(runner_).next_result(); }

int Pipeline::in_flight() const noexcept { return runner_ ? runner_->in_flight() : 0; }

void Pipeline::stop() { live(runner_).stop(); }

void Pipeline::serve(std::optional<std::chrono::milliseconds> idle_timeout) {
  live(runner_).serve(idle_timeout);
}

std::vector<StageStatistics> Pipeline::gather_statistics() { return live(runner_).gather_statistics(); }

Stream Pipeline::stream() const noexcept { return runner_ ? runner_->stream() : Stream(); }

}  // namespace collectives::pipeline
