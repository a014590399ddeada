// What NCCL's kernels do, over Unix sockets between the ranks.
#pragma once

#include <nccl.h>

#include <atomic>
#include <cstddef>
#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

namespace stand_in {

/// Which call a message belongs to. Real kernels move data even if its two ends differ.
struct Label {
  enum Kind { transfer, all_reduce, reduce, reduce_scatter, broadcast, all_gather, set_up };

  Kind kind;
  ncclDataType_t type = ncclUint8;
  ncclRedOp_t op = ncclSum;
  int root = 0;
  std::size_t count = 0;

  bool operator==(const Label&) const = default;
};

struct Call {
  Label label;
  const void* in;
  void* out;
  int peer = -1;  ///< Of a transfer, which has only one of the buffers.
};

/// One rank's links to the others. After an error every wait lasts until the abort.
class Fabric {
 public:
  Fabric(std::string unique_name, int own_rank, int ranks, int gpu);

  /// Each returns false if it was aborted.
  bool connect();
  bool gather(const std::string& mine, std::vector<std::string>& all);
  /// The calls' transfers progress together. With STAND_IN_BUFFERS_SENDS set, a lone send ends once its data
  /// is with a proxy thread, as over a network, and is lost if the process ends before it has been received.
  void run(std::span<const Call> calls);
  /// Waits for the proxy.
  void flush();
  /// Whether the ranks that these calls need have made such a call too, now or before.
  bool have_met(std::span<const Call> calls);
  void close();

  const std::string name;
  const int rank;
  const int size;
  const int device;
  std::atomic<bool> aborted{false};
  std::atomic<ncclResult_t> error{ncclSuccess};

 private:
  struct Message;

  bool carry(std::vector<Message> messages);
  bool advance(Message& message);
  bool run_collective(const Call& call);
  bool has_met(int peer, const std::string& purpose);

  std::vector<int> to_;
  std::vector<int> from_;
  std::map<std::string, int> beacons_;
  std::set<std::pair<int, std::string>> met_;
  std::atomic<bool> proxy_busy_{false};
};

std::size_t size_of(ncclDataType_t type);

}  // namespace stand_in
