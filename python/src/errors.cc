#include "errors.h"

#include <algorithm>

namespace collectives::pytorch {

namespace {

std::string start_of_last_line(ErrorCode code) {
  return c10::str("\n(code=", to_string(code), ", culprits=");
}

}  // namespace

void throw_error(ErrorCode code, const std::string& text, const std::vector<int>& culprits) {
  C10_THROW_ERROR(DistBackendError,
                  c10::str(text, start_of_last_line(code), c10::ArrayRef<int>(culprits), ")"));
}

bool has_code(const std::exception_ptr& error, ErrorCode code) {
  return text_of(error).find(start_of_last_line(code)) != std::string::npos;
}

GlobalRanks GlobalRanks::of_default_group(const std::vector<int>& world_ranks) {
  std::vector<int> places(std::ranges::max(world_ranks) + 1, -1);
  for (std::size_t place = 0; place < world_ranks.size(); ++place)
    places[world_ranks[place]] = static_cast<int>(place);
  GlobalRanks ranks;
  ranks.by_world_rank_ = std::make_shared<const std::vector<int>>(std::move(places));
  return ranks;
}

GlobalRanks GlobalRanks::of_subgroup(const std::vector<int>& global_ranks) {
  GlobalRanks ranks;
  for (std::size_t rank = 0; rank < global_ranks.size() && ranks.note_.empty(); ++rank) {
    if (global_ranks[rank] == static_cast<int>(rank)) continue;
    ranks.by_world_rank_ = std::make_shared<const std::vector<int>>(global_ranks);
    ranks.note_ = c10::str("\nA world rank here is a position in this list of global ranks: ",
                           c10::ArrayRef<int>(global_ranks), ".");
  }
  return ranks;
}

int GlobalRanks::of(int world_rank) const {
  if (!by_world_rank_) return world_rank;
  return world_rank >= 0 && world_rank < std::ssize(*by_world_rank_) ? (*by_world_rank_)[world_rank] : -1;
}

void GlobalRanks::raise(const Error& error) const {
  std::string text = error.what() + note_;
  std::vector<int> culprits;
  for (const int world_rank : error.culprits()) {
    const int global = of(world_rank);
    if (global < 0) continue;
    culprits.push_back(global);
    if (global != world_rank && note_.empty())
      text += c10::str("\nWorld rank ", world_rank, " is rank ", global, " of the default group.");
  }
  std::ranges::sort(culprits);
  throw_error(error.code(), text, culprits);
}

std::exception_ptr GlobalRanks::translate(const std::exception_ptr& error) const {
  if (!error) return nullptr;
  try {
    try {
      std::rethrow_exception(error);
    } catch (const Error& ours) {
      raise(ours);
    }
  } catch (...) {
    return std::current_exception();
  }
}

std::string text_of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const c10::Error& theirs) {
    return theirs.what_without_backtrace();
  } catch (const std::exception& other) {
    return other.what();
  }
}

}  // namespace collectives::pytorch
