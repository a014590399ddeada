// A call as a value, and one rank's part in it, with data whose right result is cheap to tell.
#pragma once

#include <collectives/collectives.h>

#include <cstdint>
#include <string>
#include <vector>

namespace collectives::soak {

enum class Kind {
  all_reduce,
  reduce,
  reduce_scatter,
  reduce_scatter_v,
  broadcast,
  all_gather,
  all_gather_v,
  gather,
  scatter,
  all_to_all,
  all_to_all_v,
  barrier,
  // Every rank sends to the one `root` places after it.
  exchange,
  send_recv,
  isend_irecv,
};

constexpr bool is_transfer(Kind kind) { return kind >= Kind::exchange; }

struct Call {
  Kind kind = Kind::barrier;
  /// Elements in a block. Those of a _v operation vary from none to this many.
  std::size_t count = 0;
  /// Added to every block; in a transfer, only to the one that is sent.
  std::size_t extra = 0;
  int root = 0;
  DataType type = DataType::uint32;
  ReduceOp op = ReduceOp::sum;
  bool in_place = false;
  /// Chooses the data, and is the transfers' tag.
  int key = 0;
};

class CheckedCall {
 public:
  CheckedCall(const Call& call, int rank, int size);

  /// An isend_irecv is only started, and finish() waits for it.
  void start(Communicator& group, const CallOptions& options);
  void finish();
  /// What is wrong with the buffers of a call that succeeded; empty if nothing is.
  std::string check() const;

  /// Overwrites the buffers of a call that failed. A late write to them shows in is_untouched(), and a late
  /// read as a wrong result on another rank.
  void poison();
  bool is_untouched() const;
  /// Changes a bit, for the checks above to find.
  void corrupt() { out_.front() ^= 1; }

 private:
  /// Element i is base + i * slope, so a sum of ramps is a ramp.
  struct Ramp {
    std::size_t count;
    std::uint32_t base;
    std::uint32_t slope;
  };
  using Words = std::vector<std::uint32_t>;

  static Words fill(const std::vector<Ramp>& ramps);
  static std::string compare(const Words& words, const std::vector<Ramp>& ramps, const char* name);
  std::size_t count_of(int from, int to) const;
  Ramp block(int from, int to) const;
  Ramp sum_for(int to) const;
  void lay_out();

  Call call_;
  int rank_;
  int size_;
  std::vector<Ramp> inputs_;
  std::vector<Ramp> results_;
  // Each ends in a guard word.
  Words in_;
  Words out_;
  Work sending_;
  Work receiving_;
};

}  // namespace collectives::soak
