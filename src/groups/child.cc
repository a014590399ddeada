#include "groups/child.h"

#include <array>
#include <numeric>

#include "base/errors.h"
#include "base/hash.h"
#include "base/text.h"
#include "call/validate.h"

namespace collectives::detail {
namespace {

void validate_lists(const SplitRanks& lists, int size) {
  std::vector<const std::vector<int>*> list_of(static_cast<std::size_t>(size));
  if (lists.empty()) throw_invalid("there are no lists of ranks, but there must be at least one");
  for (const std::vector<int>& list : lists) {
    if (list.empty()) throw_invalid("a list of ranks is empty, but each needs at least one");
    for (const int rank : list) {
      if (rank < 0 || rank >= size) validate_rank("a rank in " + describe_list(list), rank, size);
      const std::vector<int>* earlier = std::exchange(list_of[rank], &list);
      if (earlier == &list) {
        throw_invalid("rank {} is in {} twice, but may be there only once", rank, describe_list(list));
      }
      if (earlier != nullptr) {
        throw_invalid("rank {} is in both {} and {}, but the lists must not overlap", rank,
                      describe_list(*earlier), describe_list(list));
      }
    }
  }
}

}  // namespace

std::string describe_list(std::span<const int> ranks) { return '{' + format_list(ranks) + '}'; }

std::optional<Failure> compare_arguments(Group& parent, const std::string& mine, std::string_view advice) {
  const auto size = static_cast<std::size_t>(parent.team().size());
  const std::array<std::uint64_t, 3> digest = {mine.size(), hash_text(mine, 1), hash_text(mine, 2)};
  std::vector<std::uint64_t> digests(digest.size() * size);
  parent.run({OpKind::split_group, digest, digests}, {});
  if (std::equal(digests.begin() + digest.size(), digests.end(), digests.begin())) return std::nullopt;

  std::vector<std::size_t> lengths(size);
  for (std::size_t rank = 0; rank < size; ++rank) lengths[rank] = digests[rank * digest.size()];
  std::string all(std::reduce(lengths.begin(), lengths.end()), '\0');
  parent.run({.kind = OpKind::all_gather_v, .in = mine, .out = all, .out_counts = lengths}, {});
  Opinions opinions = parent.team().opinions();
  for (std::size_t rank = 0, offset = 0; rank < size; offset += lengths[rank++]) {
    opinions.add(static_cast<int>(rank), all.substr(offset, lengths[rank]));
  }
  return opinions.violation("the ranks disagree on the arguments", advice);
}

std::optional<Failure> find_objection(Group& parent, const SplitRanks& lists, const GroupOptions& options) {
  const Team& team = parent.team();
  try {
    validate_lists(lists, team.size());
    validate(options);
    if (options.log)
      throw_invalid("the options have a log callback, but only init() takes one, for the whole world");
  } catch (const Error& error) {
    return Failure{.code = error.code(), .cause = error.what()};
  }
  const Settings settings = parent.settings().with(options, {});
  for (const std::vector<int>& list : lists) {
    for (const bool for_device_group : {false, true}) {
      std::string reason = why_unavailable(settings.request(for_device_group), team.plane()->world().members,
                                           team.plane_ranks(list));
      if (!reason.empty()) return Failure{.code = ErrorCode::unavailable, .cause = std::move(reason)};
    }
  }
  return std::nullopt;
}

ChildGuard::~ChildGuard() {
  if (!child_.cpu || std::uncaught_exceptions() == exceptions_) return;
  for (Team* team : {&child_.device->team(), &child_.cpu->team(), &parent_}) {
    if (const std::optional<Failure> failure = team->failure()) {
      child_.device->team().fail(*failure);
      child_.cpu->team().fail(*failure);
      return;
    }
  }
}

}  // namespace collectives::detail
