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
    run(backend, [=, this, keep_alive = tensors](const MakeGroup& make_group) {
      if (!checkpoints_) checkpoints_.emplace(make_group(), to_bear_);
      in_background ? checkpoints_->save_in_background(version, state) : checkpoints_->save(version, state);
    });
  }

  void wait(const TorchBackend& backend) {
    run(backend, [this](const MakeGroup&) {
      if (checkpoints_) checkpoints_->wait();
    });
  }

  /// This rank's own state comes first, and then those that it inherits. Empty if there is no checkpoint.
  std::vector<SavedState> restore(const TorchBackend& backend) {
    const auto states = std::make_shared<std::vector<SavedState>>();
    run(backend, [this, states](const MakeGroup& make_group) {
      const GroupCoordinator group = make_group();
      if (!checkpoints_) checkpoints_.emplace(group, to_bear_);
      const std::optional<checkpoint::Restored> restored = checkpoints_->restore(group);
      if (!restored) return;
      states->push_back(restored->own);
      for (const auto& [lost, state] : restored->inherited) states->push_back(state);
    });
    return *states;
  }

 private:
  /// Forms a group of the default group's members, so that saving neither waits for its calls nor fails it.
  using MakeGroup = std::function<GroupCoordinator()>;

  void run(const TorchBackend& backend, std::function<void(const MakeGroup&)> task) {
    Engine& engine = backend.engine();
    const MakeGroup make_group = [world = engine.world(), ranks = engine.ranks(),
                                  timeout = backend.timeout()] {
      return world->new_group(ranks, "checkpoints", library_timeout(timeout));
    };
    interruptibly(engine.global_ranks(), [self = shared_from_this(), task = std::move(task), make_group] {
      const std::lock_guard lock(self->mutex_);  // an interrupted task may still be running
      task(make_group);
      return true;
    });
  }

  checkpoint::Losses to_bear_;
  std::mutex mutex_;
  std::optional<checkpoint::Checkpointer> checkpoints_;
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
