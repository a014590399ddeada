#include "backends/nccl/library.h"

#include <fmt/core.h>

#include <array>
#include <cstdlib>

#include "backends/nccl/nccl_backend.h"
#include "backends/staging/blocks.h"
#include "base/names.h"

namespace collectives::detail {
namespace {

/// The first release for CUDA 13.
constexpr int oldest_version = 22700;

/// It is never destroyed, since the library's threads may outlive main().
const NcclApi* load() {
  // Without this, kernels of two communicators can start in another order on each GPU, and deadlock. NCCL has
  // no other way to ask for it, and reads it at its first use.
  ::setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", /*overwrite*/ 0);
  auto* api = new NcclApi{open_toolkit_library("libnccl.so.2")};
  int version = 0;
  if (api->ncclGetVersion == nullptr || api->ncclGetVersion(&version) != ncclSuccess) return api;
  SharedLibrary& library = api->library;
  library.version = fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
  if (version < oldest_version) {
    library.problem =
        fmt::format("{} is NCCL {}, but 2.27 or later is needed", library.path, library.version);
  }
  return api;
}

ncclDataType_t type_of(const ConstBuffer& buffer) {
  constexpr std::array types = {ncclInt8,    ncclUint8,   ncclInt32,      ncclUint32,
                                ncclInt64,   ncclUint64,  ncclFloat16,    ncclBfloat16,
                                ncclFloat32, ncclFloat64, ncclFloat8e4m3, ncclFloat8e5m2};
  return types[static_cast<std::size_t>(buffer.type())];
}

/// Every GPU can move bytes, but only recent ones know float8.
ncclDataType_t moved_type_of(const ConstBuffer& buffer) {
  return is_float8(buffer.type()) ? ncclUint8 : type_of(buffer);
}

ncclRedOp_t reduction_of(const Op& op) {
  constexpr std::array reductions = {ncclSum, ncclProd, ncclMin, ncclMax, ncclAvg};
  return reductions.at(static_cast<std::size_t>(op.reduction));
}

/// Calls that progress together. A group must be closed even after an error, so the first is kept for then.
class GroupCall {
 public:
  explicit GroupCall(const NcclApi& api) : api_(api) { add(api.ncclGroupStart()); }

  void add(ncclResult_t result) {
    if (error_ == ncclSuccess && result != ncclInProgress) error_ = result;
  }
  ncclResult_t end() {
    const ncclResult_t result = api_.ncclGroupEnd();
    return error_ == ncclSuccess ? result : error_;
  }

 private:
  const NcclApi& api_;
  ncclResult_t error_ = ncclSuccess;
};

/// gather, scatter and the all-to-alls, as sends and receives.
ncclResult_t all_to_all(const NcclApi& api, ncclComm_t comm, int size, const Op& op, cudaStream_t stream) {
  const int in_blocks = input_has_blocks(op.kind) ? size : 1;
  const int out_blocks = output_has_blocks(op.kind) ? size : 1;
  // In place, the root's own block is already where it belongs.
  const auto peer_of = [&](int blocks, int index) { return blocks == 1 ? op.root : index; };
  const auto stays = [&](int peer) {
    if (!has_root(op.kind) || peer != op.root || op.in.count() == 0 || op.out.count() == 0) return false;
    const Bytes in = bytes_of(op.in);
    const Bytes out = bytes_of(op.out);
    return op.kind == OpKind::gather ? in.data() == out.data() + in.size() * peer
                                     : out.data() == in.data() + out.size() * peer;
  };
  GroupCall group(api);
  for_each_block(op.in, op.in_counts, in_blocks, [&](int index, Bytes block) {
    const int peer = peer_of(in_blocks, index);
    if (block.empty() || stays(peer)) return;
    group.add(api.ncclSend(block.data(), block.size(), ncclUint8, peer, comm, stream));
  });
  for_each_block(op.out, op.out_counts, out_blocks, [&](int index, MutableBytes block) {
    const int peer = peer_of(out_blocks, index);
    if (block.empty() || stays(peer)) return;
    group.add(api.ncclRecv(block.data(), block.size(), ncclUint8, peer, comm, stream));
  });
  return group.end();
}

}  // namespace

const NcclApi& nccl_api() {
  static const NcclApi* const api = load();
  return *api;
}

const SharedLibrary& load_nccl() { return nccl_api().library; }

ncclResult_t issue_collective(const NcclApi& api, ncclComm_t comm, int rank, int size, const Op& op,
                              Stream stream) {
  auto* const on = static_cast<cudaStream_t>(stream.handle());
  const void* const in = op.in.data();
  void* const out = op.out.data();
  const ncclDataType_t type = is_reduction(op.kind) ? type_of(op.in) : moved_type_of(op.in);
  switch (starts_with_all_gather(op.kind) ? OpKind::all_gather : op.kind) {
    case OpKind::barrier:
      return api.ncclAllReduce(out, out, op.out.count(), type_of(op.out), ncclMax, comm, on);
    case OpKind::all_reduce:
      return api.ncclAllReduce(in, out, op.in.count(), type, reduction_of(op), comm, on);
    case OpKind::reduce:
      return api.ncclReduce(in, out, op.in.count(), type, reduction_of(op), op.root, comm, on);
    case OpKind::reduce_scatter:
      return api.ncclReduceScatter(in, out, op.out.count(), type, reduction_of(op), comm, on);
    case OpKind::all_gather:
      return api.ncclAllGather(in, out, op.in.count(), type, comm, on);
    case OpKind::broadcast: {
      void* const data = rank == op.root ? const_cast<void*>(in) : out;
      return api.ncclBroadcast(data, data, rank == op.root ? op.in.count() : op.out.count(), type, op.root,
                               comm, on);
    }
    case OpKind::reduce_scatter_v: {
      const ncclRedOp_t reduction = reduction_of(op);
      GroupCall group(api);
      for_each_block(op.in, op.in_counts, size, [&](int root, Bytes block) {
        if (block.empty()) return;
        group.add(api.ncclReduce(block.data(), root == rank ? out : nullptr, op.in_counts[root], type,
                                 reduction, root, comm, on));
      });
      return group.end();
    }
    case OpKind::all_gather_v: {
      GroupCall group(api);
      for_each_block(op.out, op.out_counts, size, [&](int root, MutableBytes block) {
        if (block.empty()) return;
        group.add(api.ncclBroadcast(root == rank ? in : block.data(), block.data(), op.out_counts[root], type,
                                    root, comm, on));
      });
      return group.end();
    }
    default:
      return all_to_all(api, comm, size, op, on);
  }
}

ncclResult_t issue_transfers(const NcclApi& api, ncclComm_t comm, std::span<const Transfer> transfers,
                             Stream stream) {
  auto* const on = static_cast<cudaStream_t>(stream.handle());
  GroupCall group(api);
  for (const Transfer& transfer : transfers) {
    const ConstBuffer buffer = transfer.buffer();
    if (buffer.count() == 0) continue;
    group.add(transfer.is_send() ? api.ncclSend(buffer.data(), buffer.count(), moved_type_of(buffer),
                                                transfer.peer(), comm, on)
                                 : api.ncclRecv(target_of(transfer), buffer.count(), moved_type_of(buffer),
                                                transfer.peer(), comm, on));
  }
  return group.end();
}

}  // namespace collectives::detail
