#include "codec/shared_work.h"

#include <collectives/task_group.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "base/wire.h"

namespace blob {

using collectives::Error;
using collectives::ErrorCode;
using collectives::detail::encode;
using collectives::detail::WireReader;

SharedWork::SharedWork(Progress& progress, std::optional<collectives::GroupCoordinator> group)
    : group_(std::move(group)), progress_(progress), ranks_(group_ ? group_->size() : 1) {}

std::size_t SharedWork::pieces(std::size_t most) const noexcept {
  return std::min(std::has_single_bit(ranks_) ? ranks_ : 4 * std::bit_ceil(ranks_), most);
}

void SharedWork::persist(const std::function<void()>& job,
                         const std::function<void(const std::string&)>& on_loss) {
  while (true) {
    try {
      return job();
    } catch (const Error& error) {
      if (error.code() != ErrorCode::peer_lost && error.code() != ErrorCode::timeout) throw;
      group_ = group_.value().shrink();
      if (group_->is_first_rank()) on_loss(error.what());
    }
  }
}

std::vector<std::string> SharedWork::exchange(const std::string& own) {
  return group_ ? group_->all_gather_bytes(own) : std::vector{own};
}

std::map<int, std::string> SharedWork::on_each_rank(const std::function<std::string()>& work) {
  // A result ends in '+', and an error in '!'.
  std::string own;
  try {
    own = work() + '+';
  } catch (const Error& error) {
    own = encode(error.code(), std::string_view(error.what())) + '!';
  } catch (const std::exception& error) {
    own = encode(ErrorCode::system, std::string_view(error.what())) + '!';
  }
  std::vector<std::string> all = exchange(own);
  std::map<int, std::string> results;
  const bool all_agree = std::ranges::count(all, all[0]) == std::ssize(all);
  for (std::size_t at = 0; at < all.size(); ++at) {
    const int rank = group_ ? group_->ranks()[at] : 0;
    if (all[at].ends_with('!')) {
      WireReader reader(all[at]);
      const auto code = reader.get<ErrorCode>();
      throw Error(code, (all_agree ? "" : fmt::format("rank {}: ", rank)) + reader.get<std::string>());
    }
    all[at].pop_back();
    results[rank] = std::move(all[at]);
  }
  return results;
}

std::vector<std::string> SharedWork::step(const std::string& name, std::size_t count, const Piece& piece) {
  progress_.begin(name);
  std::vector<std::optional<std::string>>& results = results_[name];
  results.resize(count);
  // After a loss, a rank may hold none of the pieces, its own, or all.
  std::string holds;
  for (const auto& result : results) holds += result ? 'y' : 'n';
  const std::vector<std::string> holdings = exchange(holds);

  // A piece that some rank lacks is sent by the first that holds it. Those that none holds are dealt out.
  std::vector<std::size_t> own;
  for (std::size_t index = 0, dealt = 0; index < count; ++index) {
    const auto holds_it = [index](const std::string& holding) { return holding[index] == 'y'; };
    if (std::ranges::all_of(holdings, holds_it)) continue;
    const auto holder = std::ranges::find_if(holdings, holds_it);
    const std::size_t sender =
        holder != holdings.end() ? holder - holdings.begin() : dealt++ % holdings.size();
    if (!group_ || std::cmp_equal(sender, group_->rank())) own.push_back(index);
  }

  const auto messages = on_each_rank([&] {
    collectives::compute::TaskGroup tasks;
    for (const std::size_t index : own) {
      if (!results[index]) tasks.run([&, index] { results[index] = piece(index); });
    }
    tasks.wait();
    std::string message;
    for (const std::size_t index : own) message += encode(index, *results[index]);
    return message;
  });
  for (const auto& [rank, message] : messages) {
    for (WireReader reader(message); !reader.done();) {
      const auto index = reader.get<std::size_t>();
      results.at(index) = reader.get<std::string>();
    }
  }
  std::vector<std::string> all;
  all.reserve(count);
  for (const auto& result : results) all.push_back(result.value());
  return all;
}

}  // namespace blob
