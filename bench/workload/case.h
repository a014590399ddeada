// One call that a benchmark repeats, and the shape of its buffers.
#pragma once

#include <collectives/buffer.h>
#include <collectives/types.h>

#include <array>
#include <cstddef>
#include <memory>
#include <string_view>

namespace collectives::bench {

enum class Collective {
  all_reduce,
  reduce,
  reduce_scatter,
  broadcast,
  all_gather,
  gather,
  scatter,
  all_to_all,
  sendrecv,  ///< To the next rank and from the previous one, at once.
  barrier,
  round_trip,  ///< An even rank sends to the next one, which then answers.
  copy,        ///< A local memcpy, as a yardstick.
};

inline constexpr auto collective_names = std::to_array<std::string_view>(
    {"all_reduce", "reduce", "reduce_scatter", "broadcast", "all_gather", "gather", "scatter", "all_to_all",
     "sendrecv", "barrier", "round_trip", "copy"});

std::string_view to_string(Collective collective);
bool reduces(Collective collective);
bool is_rooted(Collective collective);
bool has_in_place_form(Collective collective);
/// Whether that buffer holds one block for each rank.
bool splits_input(Collective collective);
bool splits_output(Collective collective);
/// The number of blocks in the larger buffer.
std::size_t block_count(Collective collective, int ranks);
/// Bus bandwidth over algorithm bandwidth, as nccl-tests defines it.
double bus_factor(Collective collective, int ranks);

struct Case {
  Collective collective = Collective::all_reduce;
  DataType type = DataType::float32;
  ReduceOp op = ReduceOp::sum;
  int root = 0;
  int ranks = 1;
  /// Elements in one block.
  std::size_t count = 0;
  bool in_place = false;
  /// An average is rounded once for each rank, as NCCL's is, and not once in all.
  bool rounds_every_step = false;

  /// Of the larger buffer.
  std::size_t size_bytes() const { return count * size_of(type) * block_count(collective, ranks); }
  /// Takes the largest count for which size_bytes() is at most `bytes`.
  void fit(std::size_t bytes);
};

/// One rank's arguments. A buffer that only the root needs is empty elsewhere.
struct Arguments {
  Buffer in;
  Buffer out;
};

/// Lays the arguments out in two areas of size_bytes() each. An in-place call uses only the second.
Arguments place(const Case& call, int rank, std::byte* first, std::byte* second,
                Device device = Device::cpu());

/// Page-aligned, and touched so that no timed call takes its page faults.
std::shared_ptr<std::byte> allocate_host(std::size_t bytes);

}  // namespace collectives::bench
