#include "control/failure.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"
#include "base/wire.h"

namespace collectives::detail {

Error error_from(const Failure& failure, std::span<const Member> members) {
  return {failure.code, failure.cause, world_ranks_of(members, failure.culprits)};
}

Failure failure_from(const Error& error, std::span<const Member> members) {
  Failure failure{.code = error.code(), .cause = error.what()};
  for (int rank = 0; rank < std::ssize(members); ++rank) {
    if (std::ranges::binary_search(error.culprits(), members[rank].world_rank))
      failure.culprits.push_back(rank);
  }
  return failure;
}

std::string encode_failure(const Failure& failure) {
  return encode(failure.code, failure.culprits, failure.cause, failure.witness, failure.unheard,
                static_cast<char>(failure.blames_links));
}

Failure decode_failure(std::string_view bytes, int world_size) {
  WireReader reader(bytes);
  Failure failure{reader.get<ErrorCode>(), reader.get<std::vector<int>>(), reader.get<std::string>(),
                  reader.get<int>(),       reader.get<std::vector<int>>(), reader.get<char>() != 0};
  if (failure.code < ErrorCode::invalid_argument || failure.code > ErrorCode::system ||
      failure.witness >= world_size ||
      std::ranges::any_of(failure.culprits, [=](int rank) { return rank < 0 || rank >= world_size; })) {
    throw_error(ErrorCode::system, "a control message is malformed");
  }
  return failure;
}

Failure broken_links_failure(ErrorCode code, std::span<const std::pair<int, int>> links,
                             std::span<const Member> members) {
  constexpr std::size_t most_lines = 16;
  Failure failure{
      .code = code, .cause = "the network has failed between ranks that are running", .blames_links = true};
  for (std::size_t line = 0; const auto& [one, other] : links) {
    failure.culprits.insert(failure.culprits.end(), {one, other});
    if (++line > most_lines) continue;
    failure.cause += fmt::format("\n  the link between {} and {} does not carry their data",
                                 describe_process(members, one), describe_process(members, other));
  }
  if (links.size() > most_lines) failure.cause += fmt::format("\n  and {} more", links.size() - most_lines);
  failure.cause +=
      "\nCheck the routes, firewalls and MTUs between those hosts. shrink() leaves out one end of each link.";
  return failure;
}

std::string describe_process(std::span<const Member> members, int plane_rank) {
  const Member& member = members[plane_rank];
  return fmt::format("world rank {} (pid {} on {})", member.world_rank, member.pid, member.host_name);
}

std::string describe_ranks(std::span<const Member> members, std::span<const int> plane_ranks) {
  return "world " + format_ranks(world_ranks_of(members, plane_ranks));
}

void Opinions::add(int rank, const std::string& opinion) {
  const auto camp = std::ranges::find(camps_, opinion, &Camp::opinion);
  if (camp == camps_.end()) {
    camps_.push_back({opinion, {rank}});
  } else {
    camp->ranks.push_back(rank);
  }
}

Failure Opinions::violation(std::string_view headline, std::string_view advice) const {
  std::vector<Camp> camps = camps_;
  std::ranges::sort(camps, {},
                    [](const Camp& camp) { return std::pair(-std::ssize(camp.ranks), camp.ranks[0]); });
  const bool has_majority = camps.size() > 1 && camps[0].ranks.size() > camps[1].ranks.size();
  Failure failure{.code = ErrorCode::contract_violation, .cause = std::string(headline)};
  for (const Camp& camp : camps) {
    std::string who = format_ranks(camp.ranks);
    if (camp.ranks.size() == 1) {
      const Member& member = members_[plane_ranks_[camp.ranks[0]]];
      who += fmt::format(" (world rank {}, pid {} on {})", member.world_rank, member.pid, member.host_name);
    }
    failure.cause += fmt::format("\n  {}: {}", who, camp.opinion);
    if (!has_majority || &camp == camps.data()) continue;
    for (const int rank : camp.ranks) failure.culprits.push_back(plane_ranks_[rank]);
  }
  failure.cause += fmt::format("\n{}", advice);
  return failure;
}

}  // namespace collectives::detail
