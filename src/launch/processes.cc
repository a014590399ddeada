#include "launch/processes.h"

#include <utility>

namespace collectives::detail {

Processes::Batch::Batch(const JobSpec& spec, std::vector<ProcessSpec> processes, int first_rank,
                        std::size_t first_index)
    : first(first_index), size(processes.size()), output(spec.output, first_rank, processes) {
  reaper.emplace(spec.command, spec.directory, std::move(processes));
  output.start();
}

void Processes::start(std::vector<ProcessSpec> processes, int first_rank) {
  const std::size_t first_index = std::exchange(started_, started_ + processes.size());
  batches_.emplace_back(spec_, std::move(processes), first_rank, first_index);
}

void Processes::add_waits(std::vector<pollfd>& waits) const {
  for (const Batch& batch : batches_) waits.push_back({batch.reaper->fd(), POLLIN, 0});
}

std::optional<ProcessEvent> Processes::next_event() {
  for (auto batch = batches_.begin(); batch != batches_.end(); ++batch) {
    std::optional<ProcessEvent> event = batch->reaper->next_event();
    if (!event) continue;
    event->index += batch->first;
    if (event->kind == ProcessEvent::Kind::ended && batch->size == 1 && batch->first != 0) retire(batch);
    return event;
  }
  return std::nullopt;
}

void Processes::signal(std::size_t index, int signal) {
  for (Batch& batch : batches_) {
    if (index - batch.first < batch.size) batch.reaper->signal(index - batch.first, signal);
  }
}

void Processes::signal_all(int signal) {
  for (Batch& batch : batches_) batch.reaper->signal(Reaper::all, signal);
}

void Processes::kill_all() {
  for (Batch& batch : batches_) batch.reaper.reset();
}

void Processes::retire(std::list<Batch>::iterator batch) {
  batch->reaper.reset();
  for (std::size_t index = batch->first; std::string & output : batch->output.finish())
    captured_[index++] = std::move(output);
  batches_.erase(batch);
}

std::map<std::size_t, std::string> Processes::finish() {
  while (!batches_.empty()) retire(batches_.begin());
  return std::move(captured_);
}

}  // namespace collectives::detail
