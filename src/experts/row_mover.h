// Moves the rows of a dispatch and its combines, once the ranks have agreed on the route.
#pragma once

#include <numeric>

#include "experts/route.h"

namespace collectives::detail {

/// What all ranks know of a dispatch.
struct Dispatch {
  Communicator group;
  ExpertLayout layout;
  Route route{};
  /// The other ranks that are near to this one.
  std::vector<int> neighbours{};
  /// Whether any two ranks of the group are near to each other, and whether any rank has a far one.
  bool has_near = false;
  bool has_far = false;

  std::size_t own_rows() const { return route.rows[group.rank()]; }
};

/// One for each kind of memory. They make the same collective calls, so ranks may differ in that.
class RowMover {
 public:
  virtual ~RowMover() = default;

  /// Returns where this rank's rows lie.
  virtual std::byte* dispatch(Dispatch& plan, const ConstBuffer& tokens, const CallOptions& options) = 0;
  /// `is_in_place` says, for each rank, whether its results lie where its rows do.
  virtual void combine(Dispatch& plan, const ConstBuffer& results, std::span<const char> is_in_place,
                       const float* weights, const Buffer& out, const CallOptions& options) = 0;
};

std::unique_ptr<RowMover> make_cpu_row_mover();
/// Throws invalid_argument in a build without kernels.
std::unique_ptr<RowMover> make_gpu_row_mover(int index);

inline std::size_t total_of(std::span<const std::size_t> counts) {
  return std::reduce(counts.begin(), counts.end());
}

/// An all_to_all_v whose counts are of rows.
inline void exchange_rows(Communicator& group, const void* in, std::vector<std::size_t> in_counts, void* out,
                          std::vector<std::size_t> out_counts, std::size_t row_bytes, Device device,
                          const CallOptions& options) {
  for (std::vector<std::size_t>* counts : {&in_counts, &out_counts}) {
    for (std::size_t& count : *counts) count *= row_bytes;
  }
  group.all_to_all_v({in, total_of(in_counts), DataType::uint8, device}, in_counts,
                     {out, total_of(out_counts), DataType::uint8, device}, out_counts, options);
}

/// What to allocate for `bytes`, so that counts which vary a little from step to step need no more.
inline std::size_t with_headroom(std::size_t bytes) { return bytes + bytes / 4 + 1; }

}  // namespace collectives::detail
