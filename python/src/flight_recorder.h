// The last calls of this process, for PyTorch's flight recorder. PyTorch 2.13 does not export its own
// recorder to other libraries, so _flight_recorder.py adds these to its dumps. Later versions record any
// backend.
#pragma once

#include <pybind11/pytypes.h>

#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tensors.h"

namespace collectives::pytorch::flight_recorder {

struct Group {
  std::string name;
  std::string description;
  std::vector<int> global_ranks;
  /// Names come again after a recovery, and this does not.
  int serial = 0;
};

/// Stands for a recorded call until it has ended. One that is dropped before that has failed.
class Ticket {
 public:
  Ticket() = default;
  explicit Ticket(std::uint64_t id) : id_(id) {}
  Ticket(Ticket&& other) noexcept : id_(std::exchange(other.id_, std::nullopt)) {}
  Ticket& operator=(Ticket&& other) noexcept {
    std::swap(id_, other.id_);
    return *this;
  }
  ~Ticket() { retire(false); }

  void retire(bool has_succeeded);

 private:
  std::optional<std::uint64_t> id_;
};

/// Keeps the last `capacity` calls from now on. Their Python stacks cost each call some microseconds.
void start(std::size_t capacity, bool with_stacks);
bool is_on();
/// Says that PyTorch records the calls. It takes one that returns no work for one that hangs.
void leave_to_pytorch();
bool is_pytorchs();
Ticket record(const std::shared_ptr<const Group>& group, const char* title, std::uint64_t sequence,
              std::chrono::milliseconds timeout, c10::ArrayRef<Tensors> inputs,
              c10::ArrayRef<Tensors> outputs);
/// Oldest first, each a RecordedCall as _c10d.pyi describes it.
pybind11::list dump();

}  // namespace collectives::pytorch::flight_recorder
