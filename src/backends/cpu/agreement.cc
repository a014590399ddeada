#include "backends/cpu/agreement.h"

#include <fmt/format.h>

#include <map>

#include "base/text.h"

namespace collectives::detail {
namespace {

constexpr std::string_view same_calls = "Every rank of a group must make the same calls in the same order.";

/// Every rank's `mine`, one after another.
template <class T>
std::vector<T> gather_all(Transport& transport, std::span<const T> mine, Watch& watch) {
  std::vector<T> all(mine.size() * static_cast<std::size_t>(transport.size()));
  std::vector<MutableBytes> into;
  for (std::size_t start = 0; start < all.size(); start += mine.size()) {
    into.push_back(std::as_writable_bytes(std::span(all).subspan(start, mine.size())));
  }
  transport.all_gather(std::as_bytes(mine), into, watch);
  return all;
}

/// The first thing that the calls differ in; empty if that can only be their lists of counts.
std::string_view point_of_dispute(std::span<const Signature> calls) {
  const auto differ_in = [&](auto field) {
    return std::ranges::any_of(calls, [&](const Signature& call) { return call.*field != calls[0].*field; });
  };
  if (differ_in(&Signature::sequence)) return "the sequence number";
  if (differ_in(&Signature::kind)) return "the operation";
  if (differ_in(&Signature::type)) return "the type";
  if (differ_in(&Signature::reduction)) return "the reduction";
  const OpKind kind = calls[0].kind;
  if (kind == OpKind::all_gather_v || kind == OpKind::reduce_scatter_v || kind == OpKind::all_to_all_v)
    return {};
  return differ_in(&Signature::count) ? "the count" : "the root";
}

Failure differing_calls(const Team& team, std::span<const Signature> calls, std::string_view point) {
  const bool out_of_step = point == "the sequence number";
  Opinions opinions = team.opinions();
  for (int rank = 0; rank < team.size(); ++rank) {
    opinions.add(rank, out_of_step ? describe_numbered(calls[rank]) : describe(calls[rank]));
  }
  return opinions.violation(
      fmt::format("the ranks disagree on {}", point),
      fmt::format("{}{}", same_calls, out_of_step ? " A call that is refused as invalid still counts." : ""));
}

Failure differing_counts(const Team& team, const Signature& call, std::span<const std::size_t> counts) {
  const auto size = static_cast<std::size_t>(team.size());
  Opinions opinions = team.opinions();
  for (std::size_t rank = 0; rank < size; ++rank) {
    opinions.add(static_cast<int>(rank), fmt::format("{} with counts {}", to_string(call.kind),
                                                     fmt::join(counts.subspan(rank * size, size), ", ")));
  }
  return opinions.violation("the ranks disagree on the counts", "Every rank must pass the same counts.");
}

/// Row r of each table is rank r's list. A rank is blamed if it alone is party to every dispute.
Failure unmatched_counts(const Team& team, std::span<const std::size_t> sent,
                         std::span<const std::size_t> expected) {
  constexpr int most_lines = 32;
  Failure failure{.code = ErrorCode::contract_violation, .cause = "the ranks disagree on the counts"};
  std::map<int, int> disputes_of;
  int disputes = 0;
  const auto size = static_cast<std::size_t>(team.size());
  for (std::size_t from = 0; from < size; ++from) {
    for (std::size_t to = 0; to < size; ++to) {
      if (sent[from * size + to] == expected[to * size + from]) continue;
      ++disputes_of[team.plane_ranks()[from]];
      if (from != to) ++disputes_of[team.plane_ranks()[to]];
      if (++disputes > most_lines) continue;
      failure.cause += fmt::format("\n  rank {} sends {} elements to rank {}, which expects {}", from,
                                   sent[from * size + to], to, expected[to * size + from]);
    }
  }
  if (disputes > most_lines) failure.cause += fmt::format("\n  and {} more", disputes - most_lines);
  failure.cause += "\nWhat a rank sends to another must be what that rank expects from it.";
  for (const auto& [plane_rank, count] : disputes_of) {
    if (count == disputes) failure.culprits.push_back(plane_rank);
  }
  if (failure.culprits.size() > 1) failure.culprits.clear();
  return failure;
}

}  // namespace

void fail_on_disagreement(Transport& transport, const Op& op, Watch& watch) {
  const Team& team = watch.team();
  const std::vector<Signature> calls = gather_all<Signature>(transport, {&watch.call(), 1}, watch);
  const std::string_view point = point_of_dispute(calls);
  if (!point.empty()) watch.fail(differing_calls(team, calls, point));
  const auto counts =
      gather_all(transport, op.kind == OpKind::all_gather_v ? op.out_counts : op.in_counts, watch);
  if (op.kind != OpKind::all_to_all_v) watch.fail(differing_counts(team, calls[0], counts));
  watch.fail(unmatched_counts(team, counts, gather_all(transport, op.out_counts, watch)));
}

Failure transfer_mismatch(const Team& team, int sender, const Signature& send, const Signature& receive) {
  const auto line = [&](int rank, const Signature& call) {
    return fmt::format("\n  rank {}, {}: {}", rank,
                       describe_process(team.plane()->world().members, team.plane_ranks()[rank]),
                       describe(call));
  };
  return {.code = ErrorCode::contract_violation,
          .cause = fmt::format(
              "a send and its receive disagree on the {}{}{}\nBoth must have one type and count.",
              send.type != receive.type ? "type" : "count", line(sender, send), line(send.detail, receive))};
}

}  // namespace collectives::detail
