// How the ranks agree on each dispatch and combine.
#include <collectives/experts.h>

#include <set>

#include "call/validate.h"
#include "cuda/runtime.h"
#include "experts/arguments.h"
#include "groups/byte_strings.h"
#include "groups/group.h"

namespace collectives {
namespace detail {
namespace {

/// What a rank says at the start of a call. In a dispatch, its Tally follows.
struct Announcement {
  static constexpr std::size_t words = 4;

  /// The number of the call that made the TokenExchange.
  std::uint32_t exchange = 0;
  DataType type{};
  std::uint32_t is_on_gpu = 0;
  std::uint32_t is_in_place = 0;
};
static_assert(sizeof(Announcement) == Announcement::words * sizeof(std::uint32_t));

}  // namespace
}  // namespace detail

using detail::Access;
using detail::Announcement;
using detail::OpKind;

class TokenExchange::State {
 public:
  State(const Communicator& group, const ExpertLayout& layout)
      : plan_{group, layout}, cpu_(Access::cpu_group_of(group)) {
    const auto turn = Access::take_turn(group, OpKind::token_exchange);
    refuse_unless(OpKind::token_exchange, [&] { detail::check_layout(layout, group.size()); });
    const std::string mine = fmt::format("{} experts per rank, top_k {}, width {}", layout.experts_per_rank,
                                         layout.top_k, layout.width);
    if (const auto error = group.find_disagreement(
            detail::all_gather_byte_strings(plan_.group, mine, {}),
            fmt::format("the ranks of {} disagree on the layout of their experts", cpu_.team().label()),
            "Every rank must pass the same ExpertLayout.")) {
      throw Error(*error);
    }
    id_ = static_cast<std::uint32_t>(cpu_.sequence());
  }

  std::span<const std::size_t> counts() const noexcept { return plan_.route.counts; }

  Buffer dispatch(const ConstBuffer& tokens, const ConstBuffer& experts, const CallOptions& options) {
    const auto turn = Access::take_turn(plan_.group, OpKind::dispatch, options);
    std::unique_ptr<detail::RowMover> new_mover;
    refuse_unless(OpKind::dispatch, [&] {
      detail::check_dispatch(plan_, tokens, experts, rows_);
      if (const Device device = tokens.device(); !mover_ || device != rows_.device())
        new_mover =
            device.is_cpu() ? detail::make_cpu_row_mover() : detail::make_gpu_row_mover(device.index());
      std::vector<std::int64_t> copy;
      if (tokens.device().is_cuda() || experts.device().is_cuda())
        plan_.group.synchronize(options.stream, options);
      detail::read_experts(
          plan_, experts.device().is_cuda() ? download(experts, copy, options.stream) : experts, experts_);
    });
    const int ranks = plan_.group.size();
    own_words_.resize(Announcement::words + detail::tally_size(plan_.layout, ranks));
    detail::count_choices(plan_.layout, ranks, experts_, std::span(own_words_).subspan(Announcement::words));
    const std::vector<Announcement> all = announce(OpKind::dispatch, tokens, false, options);

    detail::finish_or_fail(plan_.group, OpKind::dispatch, [&] {
      plan_route(all, options);
      if (new_mover) mover_ = std::move(new_mover);
      rows_ = {mover_->dispatch(plan_, tokens, options), plan_.own_rows() * plan_.layout.width, tokens.type(),
               tokens.device()};
    });
    return rows_;
  }

  void combine(const ConstBuffer& results, const ConstBuffer& weights, const Buffer& out,
               const CallOptions& options) {
    const auto turn = Access::take_turn(plan_.group, OpKind::combine, options);
    refuse_unless(OpKind::combine, [&] { detail::check_combine(plan_, results, weights, out, rows_); });
    own_words_.resize(Announcement::words);
    std::vector<char> is_in_place;
    const bool is_own_in_place = results.count() == 0 || (results.data() == rows_.data() &&
                                                          results.size_bytes() <= rows_.size_bytes());
    for (const Announcement& theirs : announce(OpKind::combine, results, is_own_in_place, options))
      is_in_place.push_back(static_cast<char>(theirs.is_in_place));
    detail::finish_or_fail(plan_.group, OpKind::combine, [&] {
      mover_->combine(plan_, results, is_in_place,
                      weights.count() != 0 ? static_cast<const float*>(weights.data()) : nullptr, out,
                      options);
    });
  }

 private:
  template <class Check>
  void refuse_unless(OpKind kind, const Check& check) {
    try {
      check();
    } catch (const Error& error) {
      if (error.code() == ErrorCode::invalid_argument) cpu_.refuse_collective(kind, error);
      detail::fail_midway(plan_.group, kind, error);
    }
  }

  static ConstBuffer download(const ConstBuffer& experts, std::vector<std::int64_t>& room, Stream stream) {
    room.resize(experts.count());
    if (room.empty()) return {};
    const detail::Cuda& cuda = *detail::load_cuda().cuda;
    const detail::DeviceScope scope(cuda, experts.device().index());
    cuda.copy(room.data(), experts.data(), experts.size_bytes(), stream);
    cuda.synchronize(stream);
    return {room.data(), room.size(), experts.type()};
  }

  /// Gathers all ranks' words, and fails the group unless their announcements fit together.
  std::vector<Announcement> announce(OpKind kind, const ConstBuffer& rows, bool is_in_place,
                                     const CallOptions& options) {
    const Announcement mine{id_, rows.type(), rows.device().is_cuda() ? 1U : 0U, is_in_place ? 1U : 0U};
    std::memcpy(own_words_.data(), &mine, sizeof mine);
    std::vector<Announcement> all(plan_.group.size());
    all_words_.resize(own_words_.size() * all.size());
    cpu_.run({kind, own_words_, all_words_}, options, Access::other_group(plan_.group, cpu_));
    for (std::size_t rank = 0; rank < all.size(); ++rank)
      std::memcpy(static_cast<void*>(&all[rank]), &all_words_[rank * own_words_.size()], sizeof mine);

    const detail::GroupPair groups = Access::groups_of(plan_.group);
    const bool must_match_place = groups.cpu != groups.device;
    const auto fits = [&](const Announcement& theirs) {
      return theirs.exchange == id_ && theirs.type == mine.type &&
             (!must_match_place || theirs.is_on_gpu == mine.is_on_gpu);
    };
    if (std::ranges::all_of(all, fits)) return all;
    detail::Opinions opinions = cpu_.team().opinions();
    for (int rank = 0; const Announcement& theirs : all) {
      opinions.add(
          rank++, fmt::format("rows of {}{}, through the TokenExchange of call #{}", to_string(theirs.type),
                              must_match_place && theirs.is_on_gpu != 0 ? " on a GPU" : "", theirs.exchange));
    }
    cpu_.team().fail(
        opinions.violation("the ranks disagree on their rows",
                           "Every rank must use the same TokenExchange, type and kind of memory."));
    throw cpu_.team().error({.sequence = cpu_.sequence(), .kind = kind});
  }

  void plan_route(std::span<const Announcement> all, const CallOptions& options) {
    const bool any_is_on_gpu = std::ranges::any_of(all, &Announcement::is_on_gpu);
    const detail::Team& team = cpu_.team();
    const bool shares_memory = !any_is_on_gpu && cpu_.backend->name().starts_with("shm");
    std::vector<char> is_near(team.size());
    std::vector<detail::Tally> tallies;
    std::set<int> hosts;
    plan_.neighbours.clear();
    for (int rank = 0; rank < team.size(); ++rank) {
      tallies.push_back(std::span(all_words_)
                            .subspan(rank * own_words_.size(), own_words_.size())
                            .subspan(Announcement::words));
      hosts.insert(shares_memory ? team.member(rank).host : rank);
      if (rank == team.rank() || !shares_memory || team.member(rank).host != team.member(team.rank()).host)
        continue;
      is_near[rank] = 1;
      plan_.neighbours.push_back(rank);
    }
    is_near[team.rank()] = all[team.rank()].is_on_gpu == 0 ? 1 : 0;
    plan_.has_near = std::ssize(hosts) < team.size();
    plan_.has_far = any_is_on_gpu || hosts.size() > 1;
    detail::Route& route = plan_.route;
    route.plan(plan_.layout, team.rank(), experts_, tallies, is_near);
    if (!plan_.has_far) return;
    plan_.group.all_to_all_v(route.uses_sent, route.choices_to, route.uses_received, route.choices_from,
                             options);
    route.locate_uses();
  }

  detail::Dispatch plan_;
  detail::Group& cpu_;
  std::uint32_t id_ = 0;
  std::unique_ptr<detail::RowMover> mover_;
  Buffer rows_;
  // These are kept only for their memory.
  std::vector<int> experts_;
  std::vector<std::uint32_t> own_words_;
  std::vector<std::uint32_t> all_words_;
};

TokenExchange::TokenExchange(const Communicator& group, const ExpertLayout& layout)
    : state_(std::make_unique<State>(group, layout)) {}
TokenExchange::TokenExchange(TokenExchange&& other) noexcept = default;
TokenExchange& TokenExchange::operator=(TokenExchange&& other) noexcept = default;
TokenExchange::~TokenExchange() = default;

Buffer TokenExchange::dispatch(ConstBuffer tokens, ConstBuffer experts, const CallOptions& options) {
  return state_->dispatch(tokens, experts, options);
}

std::span<const std::size_t> TokenExchange::counts() const noexcept { return state_->counts(); }

void TokenExchange::combine(ConstBuffer results, ConstBuffer weights, Buffer out,
                            const CallOptions& options) {
  state_->combine(results, weights, out, options);
}

}  // namespace collectives
