#pragma once

#include <collectives/error.h>

#include <span>
#include <string>
#include <vector>

#include "bootstrap/admission.h"

namespace collectives::detail {

/// Why a group failed. It is the same on every member; each adds its own call when it throws.
struct Failure {
  ErrorCode code = ErrorCode::system;
  /// Plane ranks.
  std::vector<int> culprits{};
  std::string cause{};
  /// Set if the rank that found it heard from no majority: that rank, and those that it did not hear.
  int witness = -1;
  std::vector<int> unheard{};
  /// Whether the culprits are the ends of broken links.
  bool blames_links = false;

  /// Whether it is that ranks died or did not come, rather than that they did something.
  bool is_absence() const noexcept { return code == ErrorCode::peer_lost || code == ErrorCode::timeout; }
  friend bool operator==(const Failure&, const Failure&) = default;
};

/// With the cause alone as its message.
Error error_from(const Failure& failure, std::span<const Member> members);
/// It drops culprits that are no members.
Failure failure_from(const Error& error, std::span<const Member> members);

std::string encode_failure(const Failure& failure);
/// Throws `system` unless the bytes are a failure in a world of that size.
Failure decode_failure(std::string_view bytes, int world_size);

/// Blames both ends of each link, which are plane ranks.
Failure broken_links_failure(ErrorCode code, std::span<const std::pair<int, int>> links,
                             std::span<const Member> members);

/// "world rank 6 (pid 9113 on node-b)".
std::string describe_process(std::span<const Member> members, int plane_rank);
/// "world rank 2" or "world ranks 0, 4-7".
std::string describe_ranks(std::span<const Member> members, std::span<const int> plane_ranks);

/// Ranks of a group that should all have said the same, sorted by what they said.
class Opinions {
 public:
  Opinions(std::span<const Member> members, std::span<const int> plane_ranks) noexcept
      : members_(members), plane_ranks_(plane_ranks) {}

  /// `rank` is a rank of the group.
  void add(int rank, const std::string& opinion);
  bool unanimous() const noexcept { return camps_.size() <= 1; }
  /// A contract violation with a line for each opinion. It blames all outside the largest camp, and
  /// nobody if there is a tie.
  Failure violation(std::string_view headline, std::string_view advice) const;

 private:
  struct Camp {
    std::string opinion;
    std::vector<int> ranks;
  };

  std::span<const Member> members_;
  std::span<const int> plane_ranks_;
  std::vector<Camp> camps_;
};

}  // namespace collectives::detail
