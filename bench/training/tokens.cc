#include <fmt/core.h>

#include <numeric>
#include <random>

#include "algorithms/reduce/reduce.h"
#include "modes.h"

namespace collectives::bench {
namespace {

constexpr ExpertLayout layout{.experts_per_rank = 4, .top_k = 2, .width = 2048};
using Rows = std::vector<BFloat16>;

/// The least that experts could do. Without it, rows would never reach the cache of the rank that they are
/// for.
void run_experts(const ConstBuffer& rows, void* results) {
  const std::array terms = {detail::Term{static_cast<const std::byte*>(rows.data()), -1}};
  detail::weighted_sum(DataType::bfloat16, terms, rows.count(), static_cast<std::byte*>(results));
}

/// What a framework would write, at its best: it allocates nothing, sums with the library's own kernel, and
/// leaves the rows that come ordered by sender, where an expert would need them together.
class ByHand {
 public:
  explicit ByHand(GroupCoordinator& world)
      : world_(world),
        sent_(world.size() * layout.experts_per_rank),
        coming_(sent_.size()),
        to_(world.size()),
        from_(world.size()) {}

  Buffer dispatch(const Rows& tokens, std::span<const int> experts) {
    std::ranges::fill(sent_, 0);
    for (const int expert : experts) ++sent_[expert];
    world_.all_to_all(sent_, coming_);
    for (int rank = 0; rank < world_.size(); ++rank) {
      const auto elements = [=](const std::vector<std::size_t>& counts) {
        return std::reduce(&counts[rank * layout.experts_per_rank],
                           &counts[(rank + 1) * layout.experts_per_rank - 1] + 1) *
               layout.width;
      };
      to_[rank] = elements(sent_);
      from_[rank] = elements(coming_);
    }
    std::exclusive_scan(sent_.begin(), sent_.end(), sent_.begin(), std::size_t{0});
    permuted_.resize(experts.size() * layout.width);
    places_.resize(experts.size());
    for (std::size_t choice = 0; choice < experts.size(); ++choice) {
      places_[choice] = sent_[experts[choice]]++ * layout.width;
      std::copy_n(&tokens[choice / layout.top_k * layout.width], layout.width, &permuted_[places_[choice]]);
    }
    rows_.resize(std::reduce(from_.begin(), from_.end()));
    world_.all_to_all_v(permuted_, to_, rows_, from_);
    return rows_;
  }

  void combine(const ConstBuffer& results, std::span<const float> weights, Rows& out) {
    world_.all_to_all_v(results, from_, permuted_, to_);
    std::array<detail::Term, layout.top_k> terms{};
    for (std::size_t at = 0, choice = 0; at < out.size(); at += layout.width) {
      for (detail::Term& term : terms) {
        term = {reinterpret_cast<const std::byte*>(&permuted_[places_[choice]]), weights[choice]};
        ++choice;
      }
      detail::weighted_sum(DataType::bfloat16, terms, layout.width, reinterpret_cast<std::byte*>(&out[at]));
    }
  }

 private:
  GroupCoordinator& world_;
  std::vector<std::size_t> sent_, coming_, to_, from_, places_;
  Rows permuted_, rows_;
};

void time_tokens(GroupCoordinator& world, std::size_t count, int rounds) {
  std::mt19937 random(world.rank());
  std::uniform_real_distribution<float> uniform;
  Rows tokens(count * layout.width);
  std::ranges::generate(tokens, [&] { return BFloat16(uniform(random)); });
  std::vector<float> weights(count * layout.top_k);
  std::ranges::generate(weights, [&] { return uniform(random); });
  std::vector<int> all(world.size() * layout.experts_per_rank);
  std::iota(all.begin(), all.end(), 0);
  std::vector<int> experts;
  while (experts.size() < weights.size())
    std::ranges::sample(all, std::back_inserter(experts), layout.top_k, random);

  ByHand by_hand(world);
  TokenExchange exchange(world, layout);
  Rows results(exchange.dispatch(tokens, experts).count());
  Rows spare = results;
  for (const bool is_in_place : {true, false}) {
    std::array<Rows, 2> outs{tokens, tokens};
    const auto there_and_back = [&](auto& way, Rows& out) {
      const Buffer rows = way.dispatch(tokens, experts);
      const Buffer made = is_in_place ? rows : Buffer(results);
      run_experts(rows, made.data());
      way.combine(made, weights, out);
    };
    const std::vector<double> seconds =
        time_in_turn(world, rounds,
                     {[&] { there_and_back(by_hand, outs[0]); }, [&] { there_and_back(exchange, outs[1]); }});
    const double alone =
        time_in_turn(world, rounds, {[&] { run_experts(spare, (is_in_place ? spare : results).data()); }})[0];
    if (!std::ranges::equal(outs[0], outs[1], {}, &BFloat16::bits, &BFloat16::bits))
      throw std::runtime_error("the results differ");
    if (!world.is_first_rank()) continue;
    fmt::print(
        "{:5} tokens, results {:9}: by hand {:7.1f} us, ours {:7.1f} us, {:.2f} times as fast, and {:.2f} "
        "without the experts' own {:.1f} us\n",
        count, is_in_place ? "in place" : "elsewhere", seconds[0] * 1e6, seconds[1] * 1e6,
        seconds[0] / seconds[1], (seconds[0] - alone) / (seconds[1] - alone), alone * 1e6);
  }
}

}  // namespace

void time_tokens(GroupCoordinator& world, int rounds) {
  time_tokens(world, 128, 20 * rounds);
  time_tokens(world, 4096, rounds);
}

}  // namespace collectives::bench
