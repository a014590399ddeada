// Each algorithm against a slow and obvious reference, on seeded random calls.
#include <collectives/error.h>
#include <gmock/gmock.h>

#include <numeric>
#include <random>

#include "algorithms/algorithms.h"
#include "testing/conformance/reference.h"
#include "unit/algorithms/memory_network.h"

namespace collectives::test {
namespace {

namespace algorithms = detail::algorithms;
using detail::kib;
using detail::MutableBytes;
using detail::OpKind;
using detail::Peers;
using detail::Signature;

/// A prime, so that data in the wrong place does not match. The reference reduces only one period.
constexpr std::size_t period = 101;
/// The docs promise this many.
constexpr std::size_t most_ranks_in_order = 5;

Bytes repeated(ByteView pattern, std::size_t bytes) {
  Bytes all(bytes);
  for (std::size_t at = 0; at < bytes; at += pattern.size()) {
    copy_bytes(detail::slice(pattern, 0, bytes - at), &all[at]);
  }
  return all;
}

std::string bytes_difference(ByteView actual, ByteView expected) {
  return difference(DataType::uint8, actual, expected);
}

struct ReductionCase {
  detail::Reduction reduction;
  std::vector<Bytes> inputs;
  Bytes expected;
};

/// Draws the calls for one number of ranks.
class RandomCalls {
 public:
  explicit RandomCalls(int ranks) : ranks_(ranks), random_(static_cast<unsigned>(ranks)) {}

  std::size_t below(std::size_t limit) { return random_() % limit; }
  int rank() { return static_cast<int>(below(ranks_)); }
  /// From 1 to 2^bits, and often far less.
  std::size_t size(std::size_t bits) { return 1 + below(std::size_t{1} << below(bits + 1)); }
  Bytes data(std::size_t bytes) { return repeated(random_bytes(4093, random_()), bytes); }

  ReductionCase reduction(DataType type, std::size_t count) {
    const std::vector ops = ops_for(type);
    ReductionCase made{{type, ops[below(ops.size())], static_cast<double>(ranks_)}, {}, {}};
    const auto make = below(3) == 0 ? random_special_values : random_values;
    for (int rank = 0; rank < ranks_; ++rank) made.inputs.push_back(make(type, period, random_()));
    made.expected =
        repeated(reference_reduce(type, made.reduction.op, made.inputs, ranks_, most_ranks_in_order),
                 count * size_of(type));
    for (Bytes& input : made.inputs) input = repeated(input, made.expected.size());
    return made;
  }

  /// Gives each rank one to three blocks, or none of the starts.
  std::vector<int> starts() {
    std::vector<int> starts;
    if (below(2) == 0) return starts;
    starts.push_back(0);
    for (int rank = 0; rank < ranks_; ++rank)
      starts.push_back(starts.back() + 1 + static_cast<int>(below(3)));
    return starts;
  }

 private:
  int ranks_;
  std::mt19937 random_;
};

template <class Byte>
std::vector<std::span<Byte>> cut_into(std::span<Byte> bytes, const std::vector<std::size_t>& sizes) {
  std::vector<std::span<Byte>> blocks;
  for (const std::size_t size : sizes) {
    blocks.push_back(bytes.first(size));
    bytes = bytes.subspan(size);
  }
  return blocks;
}

std::size_t total_of(const std::vector<std::size_t>& sizes) {
  return std::reduce(sizes.begin(), sizes.end());
}

/// Runs `check` for each number of ranks up to 33, and says whether to try sizes of several chunks too.
void for_each_group(const std::function<void(int ranks, RandomCalls& calls, bool with_large)>& check) {
  for (int ranks = 1; ranks <= 33 && !::testing::Test::HasFailure(); ++ranks) {
    SCOPED_TRACE(std::to_string(ranks) + " ranks");
    RandomCalls calls(ranks);
    check(ranks, calls, ranks == 3 || ranks == 11);
  }
}

TEST(Algorithms, SmallReductionsTravelWithTheSignatures) {
  for_each_group([](int ranks, RandomCalls& calls, bool with_large) {
    for (const DataType type : all_types) {
      const std::size_t element = size_of(type);
      const std::size_t count = with_large ? detail::network_inline_bytes(ranks) / element : calls.size(10);
      const ReductionCase call = calls.reduction(type, count);
      const Signature signature{.sequence = 7, .count = count};
      run_in_memory(ranks, [&](const Peers& peers) {
        const std::size_t offset = calls.below(count) * element * calls.below(2);
        Bytes data = call.inputs[peers.rank()];
        const MutableBytes out = std::span(data).subspan(offset);
        EXPECT_TRUE(algorithms::merge_and_reduce(peers, signature, call.reduction, data, offset, out) ==
                    signature);
        EXPECT_EQ(difference(type, out, std::span(call.expected).subspan(offset)), "");
      });
    }
  });
}

TEST(Algorithms, SmallInputsAreGatheredInRankOrder) {
  for_each_group([](int ranks, RandomCalls& calls, bool /*with_large*/) {
    std::vector<std::size_t> sizes(ranks);
    for (std::size_t& size : sizes) size = calls.size(12) - 1;
    const Bytes all = calls.data(total_of(sizes));
    const std::vector blocks = cut_into(ByteView(all), sizes);
    run_in_memory(ranks, [&](const Peers& peers) {
      const Signature signature{.count = blocks[peers.rank()].size(), .kind = OpKind::all_to_all_v};
      const auto gathered = algorithms::merge_and_gather(peers, signature, blocks[peers.rank()]);
      EXPECT_EQ(gathered.merged.disputed, 0);
      EXPECT_EQ(gathered.merged.count, all.size()) << "each rank's checksum counts once";
      EXPECT_EQ(bytes_difference(gathered.inputs, all), "");
    });
  });
}

TEST(Algorithms, EveryRankLearnsOfADisputeAndStaysInStep) {
  for_each_group([](int ranks, RandomCalls& calls, bool /*with_large*/) {
    for (int odd = 0; odd < ranks && ranks > 1; ++odd) {
      const std::array inputs = {calls.data(8 * (calls.size(8) - 1)), calls.data(8 * (calls.size(8) - 1))};
      const std::array reduces = {calls.below(2) == 0, calls.below(2) == 0};
      run_in_memory(ranks, [&](const Peers& peers) {
        const std::size_t side = peers.rank() == odd ? 1 : 0;
        const Signature signature{.count = side};
        const Bytes untouched(inputs[side].size());
        Bytes out = untouched;
        const Signature merged =
            reduces[side]
                ? algorithms::merge_and_reduce(peers, signature, {DataType::bfloat16}, inputs[side], 0, out)
                : algorithms::merge_and_gather(peers, signature, inputs[side]).merged;
        EXPECT_EQ(merged.disputed, 1);
        EXPECT_EQ(bytes_difference(out, untouched), "");
        EXPECT_EQ(algorithms::merge_and_gather(peers, {}, {}).merged.disputed, 0);
      });
    }
  });
}

/// A peer that agrees with any call, and gives its payload the length `claimed`.
struct WrongLength final : detail::Exchange {
  void send(int /*peer*/, ByteView /*bytes*/) override {}
  void receive(int /*peer*/, MutableBytes bytes) override {
    if (std::exchange(has_answered, true)) return;
    const Signature signature;
    std::memcpy(bytes.data(), &signature, sizeof signature);
    std::memcpy(&bytes[sizeof signature], &claimed, sizeof claimed);
  }
  void await_receives() override {}
  void await_all() override {}

  std::uint64_t claimed = 0;
  bool has_answered = false;
};

TEST(Algorithms, APayloadOfTheWrongLengthIsRefused) {
  for (const std::uint64_t claimed : {0UL, 7UL, 9UL, 800UL, detail::most_inline_bytes + 1, UINT64_MAX}) {
    WrongLength exchange;
    exchange.claimed = claimed;
    const std::array addresses = {4, 9};
    Bytes data(8);
    EXPECT_THAT(
        [&] { algorithms::merge_and_reduce(Peers(exchange, addresses, 0), {}, {}, data, 0, data); },
        ::testing::ThrowsMessage<Error>(::testing::HasSubstr("rank 9 sent " + std::to_string(claimed))));
  }
}

void check_reduce(int ranks, RandomCalls& calls, DataType type, std::size_t count, int root) {
  const ReductionCase call = calls.reduction(type, count);
  run_in_memory(ranks, [&](const Peers& peers) {
    const bool wants = root == algorithms::every_rank || root == peers.rank();
    const bool in_place = wants && calls.below(2) == 0;
    Bytes in = call.inputs[peers.rank()];
    Bytes separate(wants && !in_place ? in.size() : 0);
    Bytes& out = in_place ? in : separate;
    algorithms::reduce(peers, call.reduction, in, out, root);
    EXPECT_EQ(difference(type, out, wants ? call.expected : ByteView()), "");
    EXPECT_TRUE(in_place || bytes_difference(in, call.inputs[peers.rank()]).empty());
  });
}

TEST(Algorithms, Reduce) {
  for_each_group([](int ranks, RandomCalls& calls, bool with_large) {
    for (const DataType type : all_types) {
      check_reduce(ranks, calls, type, calls.size(13), algorithms::every_rank);
      check_reduce(ranks, calls, type, calls.size(13), calls.rank());
    }
    if (!with_large) return;
    check_reduce(ranks, calls, DataType::float32, detail::reduce_chunk_bytes / 4 + 999,
                 algorithms::every_rank);
    // In a clique, enough steps to use the memory for results twice.
    check_reduce(ranks, calls, DataType::float64, detail::reduce_chunk_bytes / 8 + 999, calls.rank());
  });
}

void check_reduce_scatter(int ranks, RandomCalls& calls, DataType type,
                          const std::vector<std::size_t>& sizes) {
  const ReductionCase call = calls.reduction(type, total_of(sizes) / size_of(type));
  run_in_memory(ranks, [&](const Peers& peers) {
    Bytes in = call.inputs[peers.rank()];
    Bytes separate(sizes[peers.rank()]);
    const MutableBytes out = calls.below(2) == 0 ? separate : cut_into(MutableBytes(in), sizes)[peers.rank()];
    algorithms::reduce_scatter(peers, call.reduction, cut_into(ByteView(in), sizes), out);
    EXPECT_EQ(difference(type, out, cut_into(ByteView(call.expected), sizes)[peers.rank()]), "");
  });
}

TEST(Algorithms, ReduceScatter) {
  for_each_group([](int ranks, RandomCalls& calls, bool with_large) {
    std::vector<std::size_t> sizes(ranks);
    for (const DataType type : all_types) {
      for (std::size_t& size : sizes) size = (calls.size(10) - 1) * size_of(type);
      check_reduce_scatter(ranks, calls, type, sizes);
    }
    if (!with_large) return;
    for (std::size_t& size : sizes) size = calls.size(16) * 4;
    sizes[calls.rank()] = 2 * detail::piece_bytes(detail::reduce_chunk_bytes, ranks) + 12;
    check_reduce_scatter(ranks, calls, DataType::float32, sizes);
  });
}

TEST(Algorithms, AnAverageOfTheLargestSixteenBitFloatsDoesNotOverflow) {
  for (const auto& [type, largest] :
       {std::pair(DataType::float16, 65504.0), {DataType::bfloat16, 0x1.FEp127}}) {
    const Bytes in = to_elements(type, std::array{largest, -largest});
    const detail::Reduction average{type, ReduceOp::avg, 23};
    run_in_memory(23, [&](const Peers& peers) {
      Bytes small(in.size());
      Bytes large(in.size());
      algorithms::merge_and_reduce(peers, {}, average, in, 0, small);
      algorithms::reduce(peers, average, in, large, algorithms::every_rank);
      EXPECT_EQ(difference(average.type, small, in), "");
      EXPECT_EQ(difference(average.type, large, in), "");
    });
  }
}

TEST(Algorithms, Broadcast) {
  for_each_group([](int ranks, RandomCalls& calls, bool with_large) {
    const auto check = [&](std::size_t bytes, int root) {
      const Bytes data = calls.data(bytes);
      run_in_memory(ranks, [&](const Peers& peers) {
        if (peers.rank() == root) return algorithms::broadcast(peers, data, {}, root);
        Bytes out(bytes);
        algorithms::broadcast(peers, {}, out, root);
        EXPECT_EQ(bytes_difference(out, data), "");
      });
    };
    for (int root = 0; root < ranks; ++root) check(calls.size(15), root);
    if (with_large) check(detail::ring_broadcast_bytes(ranks) + 5, calls.rank());
  });
}

TEST(Algorithms, AllGather) {
  for_each_group([](int ranks, RandomCalls& calls, bool with_large) {
    const auto check = [&](const std::vector<int>& starts, std::size_t least) {
      const algorithms::BlockOwners owners{starts};
      std::vector<std::size_t> sizes(owners.start(ranks));
      for (std::size_t& size : sizes) size = least + calls.size(10) - 1;
      const Bytes all = calls.data(total_of(sizes));
      // Blocks that lie in reverse order are not joined.
      const bool reversed = calls.below(2) == 0;
      std::vector expected = cut_into(ByteView(all), sizes);
      if (reversed) std::ranges::reverse(expected);
      run_in_memory(ranks, [&](const Peers& peers) {
        Bytes out(all.size());
        std::vector blocks = cut_into(MutableBytes(out), sizes);
        if (reversed) std::ranges::reverse(blocks);
        for (std::size_t own = owners.start(peers.rank()); own < owners.start(peers.rank() + 1); ++own) {
          copy_bytes(expected[own], blocks[own].data());
        }
        algorithms::all_gather(peers, blocks, owners);
        EXPECT_EQ(bytes_difference(out, all), "");
      });
    };
    for (int repeat = 0; repeat < 4; ++repeat) check(calls.starts(), 0);
    if (with_large) check({}, detail::segment_bytes);
  });
}

TEST(Algorithms, GatherAndScatter) {
  for_each_group([](int ranks, RandomCalls& calls, bool with_large) {
    const auto check = [&](std::size_t block, int root) {
      const std::vector starts = calls.starts();
      const algorithms::BlockOwners owners{starts};
      const Bytes all = calls.data(block * owners.start(ranks));
      run_in_memory(ranks, [&](const Peers& peers) {
        const ByteView own = ByteView(all)
                                 .first(block * owners.start(peers.rank() + 1))
                                 .subspan(block * owners.start(peers.rank()));
        const ByteView at_root = peers.rank() == root ? all : ByteView();
        Bytes gathered(at_root.size());
        algorithms::gather(peers, own, gathered, root, owners);
        EXPECT_EQ(bytes_difference(gathered, at_root), "");
        Bytes scattered(own.size());
        algorithms::scatter(peers, at_root, scattered, root, owners);
        EXPECT_EQ(bytes_difference(scattered, own), "");
      });
    };
    for (int root = 0; root < ranks; ++root) check(calls.size(10), root);
    if (with_large) check(300 * kib + 1, calls.rank());
  });
}

TEST(Algorithms, AllToAll) {
  for_each_group([](int ranks, RandomCalls& calls, bool /*with_large*/) {
    std::vector<std::vector<Bytes>> sent(ranks, std::vector<Bytes>(ranks));
    for (std::vector<Bytes>& row : sent) {
      for (Bytes& block : row) block = random_bytes(calls.size(6) - 1, calls.below(SIZE_MAX));
    }
    run_in_memory(ranks, [&](const Peers& peers) {
      std::vector<Bytes> received;
      received.reserve(sent.size());
      for (const std::vector<Bytes>& row : sent) received.emplace_back(row[peers.rank()].size());
      algorithms::all_to_all(peers,
                             std::vector<ByteView>(sent[peers.rank()].begin(), sent[peers.rank()].end()),
                             std::vector<MutableBytes>(received.begin(), received.end()));
      for (int from = 0; from < ranks; ++from)
        EXPECT_EQ(bytes_difference(received[from], sent[from][peers.rank()]), "");
    });
  });
}

}  // namespace
}  // namespace collectives::test
