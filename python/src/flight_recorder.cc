#include "flight_recorder.h"

#include <pthread.h>
#include <pybind11/stl.h>
#include <torch/csrc/profiler/combined_traceback.h>

#include <mutex>

#include "per_process.h"

namespace collectives::pytorch::flight_recorder {
namespace {

/// For each tensor its type, its number of dimensions and its sizes.
using Shapes = c10::SmallVector<std::int64_t, 8>;

struct Entry {
  std::uint64_t id = 0;
  std::shared_ptr<const Group> group;
  const char* title = nullptr;
  std::uint64_t sequence = 0;
  std::chrono::milliseconds timeout{};
  std::int64_t created_ns = 0;
  std::optional<std::int64_t> completed_ns;
  bool is_retired = false;
  pthread_t thread{};
  Shapes inputs;
  Shapes outputs;
  std::shared_ptr<torch::CapturedTraceback> stack;
};

struct Ring {
  std::mutex mutex;
  std::vector<Entry> entries;
  std::uint64_t recorded = 0;
};

std::size_t ring_capacity = 0;
bool keeps_stacks = false;
bool pytorch_records = false;

Ring& ring() { return per_process<Ring>(); }

std::int64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

void describe(c10::ArrayRef<Tensors> lists, Shapes& shapes) {
  shapes.clear();
  for (const Tensors& list : lists) {
    for (const at::Tensor& tensor : list) {
      shapes.append({static_cast<std::int64_t>(tensor.scalar_type()), tensor.dim()});
      shapes.append(tensor.sizes().begin(), tensor.sizes().end());
    }
  }
}

std::vector<std::pair<std::string, std::vector<std::int64_t>>> unpack(const Shapes& shapes) {
  std::vector<std::pair<std::string, std::vector<std::int64_t>>> tensors;
  for (const std::int64_t* next = shapes.begin(); next != shapes.end(); next += 2 + next[1]) {
    tensors.emplace_back(c10::toString(static_cast<at::ScalarType>(next[0])),
                         std::vector(next + 2, next + 2 + next[1]));
  }
  return tensors;
}

pybind11::list frames_of(torch::CapturedTraceback* stack) {
  using namespace pybind11::literals;
  pybind11::list frames;
  if (stack == nullptr) return frames;
  const torch::SymbolizedTracebacks symbols = torch::symbolize({stack});
  for (const std::uint64_t index : symbols.tracebacks.at(0)) {
    const auto& frame = symbols.all_frames.at(index);
    frames.append(
        pybind11::dict("name"_a = frame.funcname, "filename"_a = frame.filename, "line"_a = frame.lineno));
  }
  return frames;
}

}  // namespace

void start(std::size_t capacity, bool with_stacks) {
  ring_capacity = capacity;
  keeps_stacks = with_stacks;
}

bool is_on() { return ring_capacity != 0; }

void leave_to_pytorch() { pytorch_records = true; }

bool is_pytorchs() { return pytorch_records; }

Ticket record(const std::shared_ptr<const Group>& group, const char* title, std::uint64_t sequence,
              std::chrono::milliseconds timeout, c10::ArrayRef<Tensors> inputs,
              c10::ArrayRef<Tensors> outputs) {
  // This takes the GIL, so it comes before the lock.
  auto stack = keeps_stacks ? torch::CapturedTraceback::gather(true, false, false) : nullptr;
  Ring& calls = ring();
  const std::lock_guard lock(calls.mutex);
  const std::uint64_t id = calls.recorded++;
  Entry& entry = id < ring_capacity ? calls.entries.emplace_back() : calls.entries[id % ring_capacity];
  entry.id = id;
  if (entry.group != group) entry.group = group;
  entry.title = title;
  entry.sequence = sequence;
  entry.timeout = timeout;
  entry.created_ns = now_ns();
  entry.completed_ns.reset();
  entry.is_retired = false;
  entry.thread = ::pthread_self();
  describe(inputs, entry.inputs);
  describe(outputs, entry.outputs);
  entry.stack.swap(stack);
  return Ticket(id);
}

void Ticket::retire(bool has_succeeded) {
  if (!id_) return;
  const std::uint64_t id = *std::exchange(id_, std::nullopt);
  Ring& calls = ring();
  const std::lock_guard lock(calls.mutex);
  if (id >= calls.recorded || calls.recorded - id > ring_capacity) return;
  Entry& entry = calls.entries[id % ring_capacity];
  entry.is_retired = true;
  if (has_succeeded) entry.completed_ns = now_ns();
}

pybind11::list dump() {
  using namespace pybind11::literals;
  std::vector<Entry> entries;
  if (const std::lock_guard lock(ring().mutex); is_on()) entries = ring().entries;
  std::ranges::sort(entries, {}, &Entry::id);
  pybind11::list calls;
  for (const Entry& entry : entries) {
    calls.append(pybind11::dict(
        "group"_a = entry.group->name, "serial"_a = entry.group->serial,
        "description"_a = entry.group->description, "ranks"_a = entry.group->global_ranks,
        "title"_a = entry.title, "sequence"_a = entry.sequence, "timeout_ms"_a = entry.timeout.count(),
        "created_ns"_a = entry.created_ns, "completed_ns"_a = entry.completed_ns,
        "retired"_a = entry.is_retired, "thread"_a = entry.thread, "inputs"_a = unpack(entry.inputs),
        "outputs"_a = unpack(entry.outputs), "frames"_a = frames_of(entry.stack.get())));
  }
  return calls;
}

}  // namespace collectives::pytorch::flight_recorder
