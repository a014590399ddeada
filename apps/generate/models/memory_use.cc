#include "models/memory_use.h"

#include <malloc.h>

#include <algorithm>

#include "base/limits.h"
#include "base/wire.h"
#include "cuda/runtime.h"

namespace collectives::detail {

std::size_t MemoryUse::of_decoder(std::size_t layer) const {
  const std::size_t row = 2 * share.kv_heads.count * model.config.head_size * size_of(limits.cache_type);
  return share.matrix_bytes(model.decoders[layer]) + limits.slots * limits.positions * row;
}

std::size_t MemoryUse::of_stage(const pipeline::Plan& plan, std::size_t stage) const {
  std::size_t bytes =
      stage + 1 == plan.layers.size() ? matrix_bytes(model.output_head, share.output_head) : 0;
  const IndexRange layers = decoders_of_stage(plan, stage);
  for (std::size_t layer = layers.first; layer < layers.end(); ++layer) bytes += of_decoder(layer);
  return bytes;
}

IndexRange decoders_of_stage(const pipeline::Plan& plan, std::size_t stage) {
  IndexRange layers;
  for (const std::vector<int>& chunks : std::span(plan.layers).first(stage + 1)) {
    layers = {layers.end(), static_cast<std::size_t>(chunks.front())};
  }
  return layers;
}

std::size_t room_on(GroupCoordinator& group, Device device) {
  const GpuProperties gpu = device.is_cuda() ? load_cuda().cuda->properties(device.index()) : GpuProperties();
  const std::string own = group.rank_info(group.rank()).host_name + gpu.uuid;
  const auto sharers = static_cast<std::size_t>(std::ranges::count(group.all_gather_bytes(own), own));
  return (device.is_cuda() ? gpu.memory_bytes : available_memory()) / sharers;
}

std::vector<RankRoom> gather_rooms(GroupCoordinator& group, Device device) {
  // Layers that have been dropped count as available only once the kernel has their pages.
  ::malloc_trim(0);
  // A twentieth is left for the workspace.
  const std::size_t own = room_on(group, device) / 20 * 19;
  std::vector<RankRoom> rooms;
  for (const std::string& message :
       group.all_gather_bytes(encode(own, static_cast<char>(device.is_cuda())))) {
    WireReader reader(message);
    rooms.push_back({reader.get<std::size_t>(), reader.get<char>() != 0});
  }
  return rooms;
}

// getrusage() would also count what the process held before it executed this program.
std::size_t peak_resident_bytes() {
  return static_cast<std::size_t>(read_labelled_number("/proc/self/status", "VmHWM:").value_or(0)) * 1024;
}

}  // namespace collectives::detail
