#include "checkpointer.h"

#include <collectives/checkpoint.h>
#include <pybind11/stl.h>

#include "backend.h"
#include "interpreter.h"

namespace collectives::pytorch {
namespace {

using checkpoint::SavedState;

Buffer bytes_of(const at::Tensor& tensor) {
  check_tensors(tensor, at::kByte);
  require(tensor.is_contiguous(), "a checkpoint's buffers must be contiguous");
  return {tensor.data_ptr(), tensor.nbytes(), DataType::uint8};
}

/// Its calls take the default group's backend, which is another after each recovery.
class TorchCheckpointer : public std::enable_shared_from_this<TorchCheckpointer> {
 public:
  TorchCheckpointer(std::optional<int> ranks, std::optional<int> hosts)
      : to_bear_{ranks.value_or(checkpoint::Losses::automatic),
                 hosts.value_or(checkpoint::Losses::automatic)} {}

  void save(const TorchBackend& backend, std::uint64_t version, const pybind11::list& objects,
            bool in_background) {
    Tensors tensors;
    std::vector<checkpoint::NamedBuffer> state;
    for (const pybind11::handle object : objects) {
      tensors.push_back(tensor_of(object));
      state.push_back({std::to_string(state.size()), bytes_of(tensors.back())});
    }
    run(backend, [this](const DefaultGroup& current) {
      if (checkpoints_ && saves_for_.lock() == current.engine) return checkpoints_->wait();
      try {
        move_to(current);
      } catch (const Error& error) {
        // The old checkpoint is not needed to make a new one.
        if (error.code() != ErrorCode::unavailable) throw;
        saves_for_ = current.engine;
      }
    });
    // The copy is not interrupted, since the caller could then change the tensors under it.
    try {
      const WithoutGil released;
      const std::lock_guard lock(mutex_);
      checkpoints_->save_in_background(version, state);
    } catch (const Error& error) {
      backend.engine().global_ranks().raise(error);
    }
    if (!in_background) wait(backend);
  }

  void wait(const TorchBackend& backend) {
    run(backend, [this](const DefaultGroup&) {
      if (checkpoints_) checkpoints_->wait();
    });
  }

  /// This rank's own state comes first, and then those that it inherits. Empty if there is no checkpoint.
  std::vector<SavedState> restore(const TorchBackend& backend) {
    const auto states = std::make_shared<std::vector<SavedState>>();
    run(backend, [this, states](const DefaultGroup& current) {
      const std::optional<checkpoint::Restored> restored = move_to(current);
      if (!restored) return;
      states->push_back(restored->own);
      for (const auto& [lost, state] : restored->inherited) states->push_back(state);
    });
    return *states;
  }

 private:
  struct DefaultGroup {
    std::shared_ptr<Engine> engine;
    std::shared_ptr<World> world;
    std::chrono::milliseconds timeout;
  };

  /// Restores over a new group of the same members, in which saving neither waits for their calls nor fails
  /// them.
  std::optional<checkpoint::Restored> move_to(const DefaultGroup& current) {
    const GroupCoordinator group =
        current.world->new_group(current.engine->ranks(), "checkpoints", current.timeout);
    if (!checkpoints_) checkpoints_ = std::make_unique<checkpoint::Checkpointer>(group, to_bear_);
    auto restored = checkpoints_->restore(group);
    saves_for_ = current.engine;
    return restored;
  }

  void run(const TorchBackend& backend, std::function<void(const DefaultGroup&)> task) {
    Engine& engine = backend.engine();
    const DefaultGroup current{engine.shared_from_this(), engine.world(), library_timeout(backend.timeout())};
    interruptibly(engine.global_ranks(), [self = shared_from_this(), task = std::move(task), current] {
      const std::lock_guard lock(self->mutex_);  // an interrupted task may still be running
      task(current);
      return true;
    });
  }

  checkpoint::Losses to_bear_;
  std::mutex mutex_;
  std::unique_ptr<checkpoint::Checkpointer> checkpoints_;
  /// The default group whose members the saves go to.
  std::weak_ptr<Engine> saves_for_;
};

std::vector<std::size_t> sizes_of(const SavedState& state) {
  std::vector<std::size_t> sizes;
  for (const checkpoint::NamedBuffer& buffer : state.buffers()) sizes.push_back(buffer.data.size_bytes());
  return sizes;
}

void copy_saved(const SavedState& state, std::size_t index, pybind11::handle tensor) {
  state.copy_to(std::to_string(index), bytes_of(tensor_of(tensor)));
}

}  // namespace

void define_checkpointer(pybind11::module_& module) {
  pybind11::class_<SavedState>(module, "SavedState")
      .def_property_readonly("version", &SavedState::version)
      .def_property_readonly("sizes", sizes_of)
      .def("copy_to", copy_saved);
  pybind11::class_<TorchCheckpointer, std::shared_ptr<TorchCheckpointer>>(module, "Checkpointer")
      .def(pybind11::init<std::optional<int>, std::optional<int>>())
      .def("save", &TorchCheckpointer::save)
      .def("wait", &TorchCheckpointer::wait)
      .def("restore", &TorchCheckpointer::restore);
}

}  // namespace collectives::pytorch
