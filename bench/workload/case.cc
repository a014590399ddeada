#include "workload/case.h"

#include <cstring>
#include <new>

#include "base/names.h"

namespace collectives::bench {

using enum Collective;

std::string_view to_string(Collective collective) { return detail::name_in(collective_names, collective); }

bool reduces(Collective collective) {
  return collective == all_reduce || collective == reduce || collective == reduce_scatter;
}

bool is_rooted(Collective collective) {
  return collective == reduce || collective == broadcast || collective == gather || collective == scatter;
}

bool has_in_place_form(Collective collective) {
  return reduces(collective) || is_rooted(collective) || collective == all_gather;
}

bool splits_input(Collective collective) {
  return collective == reduce_scatter || collective == scatter || collective == all_to_all;
}

bool splits_output(Collective collective) {
  return collective == all_gather || collective == gather || collective == all_to_all;
}

std::size_t block_count(Collective collective, int ranks) {
  return splits_input(collective) || splits_output(collective) ? ranks : 1;
}

double bus_factor(Collective collective, int ranks) {
  const double others = static_cast<double>(ranks - 1) / ranks;
  if (collective == all_reduce) return 2 * others;
  return splits_input(collective) || splits_output(collective) ? others : 1;
}

void Case::fit(std::size_t bytes) {
  count = collective == barrier ? 0 : bytes / size_of(type) / block_count(collective, ranks);
}

Arguments place(const Case& call, int rank, std::byte* first, std::byte* second, Device device) {
  const Collective collective = call.collective;
  const std::size_t whole = call.count * block_count(collective, call.ranks);
  std::size_t in_count = splits_input(collective) ? whole : call.count;
  std::size_t out_count = splits_output(collective) ? whole : call.count;

  std::byte* in = call.in_place ? second : first;
  std::byte* out = second;
  const std::size_t own_block = call.count * size_of(call.type) * rank;
  if (call.in_place && in_count < out_count) in += own_block;
  if (call.in_place && out_count < in_count) out += own_block;

  if (rank != call.root && (collective == scatter || collective == broadcast)) in_count = 0;
  if (rank != call.root && (collective == gather || collective == reduce)) out_count = 0;
  // A broadcast takes one buffer, so its root's input is also its output.
  if (rank == call.root && collective == broadcast) out = in;
  return {{in, in_count, call.type, device}, {out, out_count, call.type, device}};
}

std::shared_ptr<std::byte> allocate_host(std::size_t bytes) {
  static constexpr std::align_val_t page{4096};
  std::shared_ptr<std::byte> memory(static_cast<std::byte*>(operator new(bytes, page)),
                                    [](std::byte* data) { operator delete(data, page); });
  std::memset(memory.get(), 1, bytes);
  return memory;
}

}  // namespace collectives::bench
