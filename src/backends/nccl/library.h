// NCCL's functions, loaded at run time.
#pragma once

#include <nccl.h>

#include "call/op.h"
#include "cuda/loader.h"

namespace collectives::detail {

struct NcclApi {
  SharedLibrary library;
  // NOLINTBEGIN(readability-identifier-naming)
  COLLECTIVES_IMPORT(ncclAllGather);
  COLLECTIVES_IMPORT(ncclAllReduce);
  COLLECTIVES_IMPORT(ncclBroadcast);
  COLLECTIVES_IMPORT(ncclCommAbort);
  COLLECTIVES_IMPORT(ncclCommDestroy);
  COLLECTIVES_IMPORT(ncclCommFinalize);
  COLLECTIVES_IMPORT(ncclCommGetAsyncError);
  COLLECTIVES_IMPORT(ncclCommInitRankConfig);
  COLLECTIVES_IMPORT(ncclCommSplit);
  COLLECTIVES_IMPORT(ncclGetErrorString);
  COLLECTIVES_IMPORT(ncclGetLastError);
  COLLECTIVES_IMPORT(ncclGetUniqueId);
  COLLECTIVES_IMPORT(ncclGetVersion);
  COLLECTIVES_IMPORT(ncclGroupEnd);
  COLLECTIVES_IMPORT(ncclGroupStart);
  COLLECTIVES_IMPORT(ncclRecv);
  COLLECTIVES_IMPORT(ncclReduce);
  COLLECTIVES_IMPORT(ncclReduceScatter);
  COLLECTIVES_IMPORT(ncclSend);
  // NOLINTEND(readability-identifier-naming)
};

/// The functions may be called only if the library has no problem.
const NcclApi& nccl_api();

/// The NCCL calls that a collective on device memory comes to, and nothing else. A barrier is an
/// all_reduce of its output.
ncclResult_t issue_collective(const NcclApi& api, ncclComm_t comm, int rank, int size, const Op& op,
                              Stream stream);
ncclResult_t issue_transfers(const NcclApi& api, ncclComm_t comm, std::span<const Transfer> transfers,
                             Stream stream);

}  // namespace collectives::detail
