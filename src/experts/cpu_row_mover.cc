// Near ranks write rows straight into each other's memory, and read the results from there. A barrier after
// each keeps the owner from reusing that memory too soon, and fails if the owner has given up.
#include "algorithms/reduce/reduce.h"
#include "algorithms/temporary_buffer.h"
#include "channels/shm/shared_copy.h"
#include "experts/row_mover.h"
#include "groups/group.h"
#include "groups/shared_memory.h"

namespace collectives::detail {
namespace {

/// Room for a rank's rows, which its neighbours map too. Pages that nobody writes take no memory.
class SharedRows {
 public:
  /// All neighbours call it, and find the same size from the route.
  void reserve(Dispatch& plan, std::size_t row_bytes, const CallOptions& options) {
    std::size_t rows = plan.own_rows();
    for (const int neighbour : plan.neighbours) rows = std::max(rows, plan.route.rows[neighbour]);
    if (regions_.size() == plan.neighbours.size() + 1 && rows * row_bytes <= regions_.begin()->second.bytes)
      return;
    Group& group = Access::cpu_group_of(plan.group);
    const Signature call{.kind = OpKind::share_with};
    regions_.clear();
    group.perform(call, group.admit(call, {}, options), [&](Watch& watch) {
      regions_ = share_regions(plan.neighbours, with_headroom(rows * row_bytes), Mapping::Use::by_library,
                               Mapping::Use::by_library, watch);
    });
  }

  /// By rank, and null for a far one.
  std::vector<std::byte*> addresses(int ranks) const {
    std::vector<std::byte*> all(ranks);
    for (const auto& [rank, region] : regions_) all[rank] = region.mapping.data();
    return all;
  }

 private:
  Regions regions_;
};

class CpuRowMover final : public RowMover {
 public:
  std::byte* dispatch(Dispatch& plan, const ConstBuffer& tokens, const CallOptions& options) override {
    const Route& route = plan.route;
    const std::size_t row_bytes = plan.layout.width * size_of(tokens.type());
    const auto token = [&](std::size_t index) {
      return bytes_of(tokens).subspan(index * row_bytes, row_bytes);
    };
    // The former neighbours may have dropped theirs, and all must agree on when to share anew.
    if (plan.neighbours.empty()) copies_ = {};
    rows_.reserve(plan, row_bytes, options);
    const std::vector<std::byte*> rows = rows_.addresses(plan.group.size());
    std::byte* const own = rows[plan.group.rank()];

    const bool is_past_cache =
        tokens.size_bytes() * (plan.layout.top_k + 1) >= past_cache_bytes(plan.group.size());
    for (std::size_t choice = 0; choice < route.owners.size(); ++choice) {
      if (route.owners[choice] < 0 || rows[route.owners[choice]] == nullptr) continue;
      std::byte* const to = rows[route.owners[choice]] + route.places[choice] * row_bytes;
      const Bytes from = token(choice / plan.layout.top_k);
      is_past_cache ? copy_past_cache(to, from, {}) : copy_to_shared(to, from);
    }
    finish_copies_past_cache();
    if (!plan.has_far) {
      plan.group.barrier({.timeout = options.timeout});
      return own;
    }

    const TemporaryBuffer outbox(route.tokens_sent.size() * row_bytes);
    const TemporaryBuffer inbox(total_of(route.tokens_from) * row_bytes);
    for (std::size_t index = 0; index < route.tokens_sent.size(); ++index)
      copy_bytes(outbox.data() + index * row_bytes, token(route.tokens_sent[index]));
    exchange_rows(plan.group, outbox.data(), route.tokens_to, inbox.data(), route.tokens_from, row_bytes,
                  Device::cpu(), options);
    for (std::size_t index = 0; index < route.rows_served.size(); ++index)
      copy_bytes(own + route.rows_served[index] * row_bytes,
                 inbox.bytes().subspan(route.uses_received[index] * row_bytes, row_bytes));
    return own;
  }

  void combine(Dispatch& plan, const ConstBuffer& results, std::span<const char> is_in_place,
               const float* weights, const Buffer& out, const CallOptions& options) override {
    const Route& route = plan.route;
    const std::size_t row_bytes = plan.layout.width * size_of(results.type());
    std::vector<const std::byte*> sources = publish(plan, bytes_of(results), row_bytes, is_in_place, options);
    const TemporaryBuffer inbox(route.uses_sent.size() * row_bytes);
    if (plan.has_far) {
      const TemporaryBuffer outbox(route.rows_served.size() * row_bytes);
      for (std::size_t index = 0; index < route.rows_served.size(); ++index)
        copy_bytes(outbox.data() + index * row_bytes,
                   bytes_of(results).subspan(route.rows_served[index] * row_bytes, row_bytes));
      exchange_rows(plan.group, outbox.data(), route.choices_from, inbox.data(), route.choices_to, row_bytes,
                    Device::cpu(), options);
      std::ranges::replace(sources, nullptr, inbox.data());
    }

    std::vector<Term> terms;
    for (std::size_t offset = 0, choice = 0; offset < out.size_bytes(); offset += row_bytes) {
      terms.clear();
      for (const std::size_t end = choice + plan.layout.top_k; choice < end; ++choice) {
        if (route.owners[choice] < 0) continue;
        terms.push_back({sources[route.owners[choice]] + route.places[choice] * row_bytes,
                         weights != nullptr ? weights[choice] : 1});
      }
      weighted_sum(out.type(), terms, plan.layout.width, &bytes_of(out)[offset]);
    }
    if (plan.has_near) plan.group.barrier({.timeout = options.timeout});
  }

 private:
  /// Puts this rank's results where its neighbours can read them. Returns where each near rank's are.
  std::vector<const std::byte*> publish(Dispatch& plan, Bytes results, std::size_t row_bytes,
                                        std::span<const char> is_in_place, const CallOptions& options) {
    const int rank = plan.group.rank();
    const std::vector<std::byte*> rows = rows_.addresses(plan.group.size());
    std::vector<const std::byte*> sources(rows.begin(), rows.end());
    sources[rank] = results.data();
    if (!plan.has_near || std::ranges::count(is_in_place, 0) == 0) return sources;

    copies_.reserve(plan, row_bytes, options);
    const std::vector<std::byte*> copies = copies_.addresses(plan.group.size());
    for (const auto [first, count] : plan.route.near_runs) {
      if (is_in_place[rank] == 0)
        copy_to_shared(copies[rank] + first * row_bytes,
                       results.subspan(first * row_bytes, count * row_bytes));
    }
    for (const int neighbour : plan.neighbours) {
      if (is_in_place[neighbour] == 0) sources[neighbour] = copies[neighbour];
    }
    plan.group.barrier({.timeout = options.timeout});
    return sources;
  }

  SharedRows rows_;
  /// Of results that are not in place.
  SharedRows copies_;
};

}  // namespace

std::unique_ptr<RowMover> make_cpu_row_mover() { return std::make_unique<CpuRowMover>(); }

}  // namespace collectives::detail
