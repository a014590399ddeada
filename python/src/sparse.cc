#include "sparse.h"

#include <ATen/ATen.h>

#include <array>
#include <numeric>

#include "errors.h"

namespace collectives::pytorch::operations {
namespace {

/// What each rank tells the others first.
struct SparseHeader {
  std::int64_t entries = 0;
  /// All that the ranks must agree on, in words.
  std::array<char, 248> call{};
};

/// How many entries each rank has. It fails the group unless the ranks agree on all else.
std::vector<std::int64_t> gather_sizes(Communicator& group, const at::Tensor& mine, ReduceOp op,
                                       const CallOptions& options) {
  SparseHeader header{.entries = mine._nnz()};
  c10::str("all_reduce(sparse ", mine.scalar_type(), " ", mine.sizes(), " with ", mine.sparse_dim(),
           " sparse dimensions, ", to_string(op), ")")
      .copy(header.call.data(), header.call.size() - 1);
  std::vector<SparseHeader> headers(group.size());
  group.all_gather(Buffer(&header, sizeof header, DataType::uint8),
                   Buffer(headers.data(), headers.size() * sizeof header, DataType::uint8), options);
  std::vector<std::int64_t> sizes;
  std::vector<std::string> calls;
  for (const SparseHeader& theirs : headers) {
    sizes.push_back(theirs.entries);
    calls.emplace_back(theirs.call.begin(), std::ranges::find(theirs.call, '\0'));
  }
  if (const auto violation = group.find_disagreement(calls, "the ranks disagree on a sparse all_reduce",
                                                     "Only the entries may differ between ranks.")) {
    group.fail(*violation);
    group.throw_if_failed();
  }
  return sizes;
}

/// The ranks' `rows`, one after another. Rank r has sizes[r] of them.
at::Tensor gather_rows(Communicator& group, const at::Tensor& rows, const std::vector<std::int64_t>& sizes,
                       const CallOptions& options) {
  std::vector<std::int64_t> shape = rows.sizes().vec();
  shape[0] = std::accumulate(sizes.begin(), sizes.end(), std::int64_t{0});
  at::Tensor all = at::empty(shape, rows.options());
  const Wire wire = wire_of(rows.scalar_type());
  const std::vector<std::size_t> counts = wire.counts_of(all.split_with_sizes(sizes));
  group.all_gather_v(Packed::input(rows, wire).buffer(), Packed::output(all, wire).buffer(), counts, options);
  return all;
}

}  // namespace

Call all_reduce_sparse(const Tensors& tensors, const c10d::ReduceOp& op) {
  const at::Tensor& first = tensors[0];
  const bool averages = op.op_ == c10d::ReduceOp::AVG;
  require(op.op_ == c10d::ReduceOp::SUM || (averages && !c10::isIntegralType(first.scalar_type(), true)),
          "sparse tensors take only SUM, and AVG if they are not integers");
  for (const at::Tensor& tensor : tensors) {
    require(tensor.is_sparse() && tensor.is_cpu() && tensor.sizes() == first.sizes() &&
                tensor.sparse_dim() == first.sparse_dim() && tensor.scalar_type() == first.scalar_type(),
            "the tensors must all be sparse CPU tensors of one type and shape");
  }
  return [tensors, averages](Communicator& group, const CallOptions& options) {
    const at::NoGradGuard no_gradients;
    at::Tensor mine = tensors[0];
    for (const at::Tensor& more : at::TensorList(tensors).slice(1)) mine = mine + more;
    mine = mine.coalesce();
    const auto sizes = gather_sizes(group, mine, averages ? ReduceOp::avg : ReduceOp::sum, options);
    const at::Tensor indices = gather_rows(group, mine._indices().t(), sizes, options).t().contiguous();
    const at::Tensor values = gather_rows(group, mine._values(), sizes, options);
    const at::Tensor total =
        at::_sparse_coo_tensor_unsafe(indices, values, mine.sizes(), mine.options()).coalesce();
    if (averages) total._values().div_(group.size());
    for (const at::Tensor& tensor : tensors) tensor.copy_(total);
  };
}

}  // namespace collectives::pytorch::operations
