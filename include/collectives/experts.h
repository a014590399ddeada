// Token exchange for mixture-of-experts layers.
#pragma once

#include <collectives/group.h>

#include <cstddef>
#include <memory>
#include <span>

namespace collectives {

struct ExpertLayout {
  /// Rank r owns this many experts, from r * experts_per_rank on. A group has at most 65,536.
  int experts_per_rank = 1;
  /// How many experts each token chooses.
  int top_k = 1;
  /// The elements in a token's row.
  std::size_t width = 0;
};

/// Sends tokens to the ranks that own their experts, and brings the results back. It remembers one dispatch
/// at a time, so each layer and micro-batch that is in flight needs its own.
///
/// The constructor, dispatch() and combine() are collectives. On CUDA buffers the last two are ordered on the
/// call's stream, which must outlive this object.
class TokenExchange {
 public:
  /// If the ranks' layouts differ, all get contract_violation and `group` stays usable.
  TokenExchange(const Communicator& group, const ExpertLayout& layout);
  TokenExchange(TokenExchange&& other) noexcept;
  TokenExchange& operator=(TokenExchange&& other) noexcept;
  ~TokenExchange();

  /// `tokens` holds any number of rows, of any type. `experts` holds top_k numbers for each, as int32 or
  /// int64, of which -1 chooses none. If either is on a GPU, the call first waits for its stream.
  ///
  /// Returns the rows for this rank's experts, ordered by expert, then by the sender's rank, and then as the
  /// sender had them. They lie where `tokens` did, and last until the next dispatch().
  Buffer dispatch(ConstBuffer tokens, ConstBuffer experts, const CallOptions& options = {});
  /// How many of those rows each of this rank's experts has.
  std::span<const std::size_t> counts() const noexcept;

  /// The inverse of the last dispatch(), as often as needed. `results` has a row for each that it returned,
  /// of float32, float16 or bfloat16. Results that are written over those rows save a copy.
  ///
  /// Each row of `out` becomes the sum of its token's results, times the float32 `weights`, which are laid
  /// out like `experts` and lie where `results` do. If they are empty, all are 1. The sum is taken in
  /// float32, in the order of the choices, so its bits do not depend on where the experts are.
  void combine(ConstBuffer results, ConstBuffer weights, Buffer out, const CallOptions& options = {});

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace collectives
