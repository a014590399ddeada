// Every collective moves and reduces the right data, and changes nothing else.
#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <set>
#include <string_view>
#include <thread>

#include "testing/conformance/boundaries.h"
#include "testing/conformance/model.h"

namespace collectives::test {
namespace {

using namespace std::chrono_literals;
using detail::kib;
using detail::mib;

/// Counts that put a whole buffer, or one rank's block of it, just below, at and just above `boundary`.
/// Large calls take most of the time, so they keep only the last of these, which leaves the shortest chunk.
std::set<std::size_t> counts_around(std::size_t boundary, Kind kind, DataType type, std::size_t size) {
  const std::size_t blocks = has_blocks(kind) ? size : 1;
  const std::size_t elements = boundary / size_of(type);
  std::set<std::size_t> counts;
  for (const std::size_t count : {elements / blocks, elements * size / blocks}) {
    const std::size_t bytes = count * blocks * size_of(type);
    if (bytes <= 512 * kib) counts.insert({count - 1, count});
    if (bytes <= 4 * mib) counts.insert(count + 1);
  }
  return counts;
}

TEST_P(Conformance, EveryOperationTypeAndReduction) {
  on_every_rank([](Rank& self) {
    Dice dice(self.size);
    for (const Kind kind : all_kinds) {
      for (const DataType type : all_types) {
        for (const ReduceOp op : reduces(kind) ? ops_for(self, type) : std::vector{ReduceOp::sum}) {
          const bool async_in_place = dice.flip();
          for (const bool in_place : {false, true}) {
            const std::size_t most = dice.below(8) == 0 ? 128 * kib / size_of(type) : 2 << dice.below(10);
            Call call = random_call(self, dice, kind, type, op, 1 + dice.below(most));
            call.in_place = in_place;
            call.async = in_place == async_in_place;
            check_call(self, call);
          }
        }
      }
    }
  });
}

TEST_P(Conformance, SizesAroundEveryBoundary) {
  on_every_rank([](Rank& self) {
    Dice dice(self.size);
    for (const Kind kind : all_kinds) {
      for (const std::size_t boundary : detail::size_boundaries(self.size)) {
        const DataType type = dice.pick(all_types);
        for (const std::size_t count : counts_around(boundary, kind, type, self.size)) {
          check_call(self, random_call(self, dice, kind, type, dice.pick(ops_for(self, type)), count));
        }
      }
    }
  });
}

void check_empty_calls(Rank& self) {
  Dice dice(1);
  for (const Kind kind : all_kinds) {
    for (const std::size_t count : {0, 1, 0}) {
      check_call(self, random_call(self, dice, kind, dice.pick(all_types), ReduceOp::avg, count));
    }
  }
  const Buffer null(nullptr, 0, DataType::float32, self.memory->device());
  const std::vector<std::size_t> zeros(self.size);
  self.group.all_reduce(null, ReduceOp::sum, self.options);
  self.group.broadcast(null, 0, self.options);
  self.group.gather(null, null, 0, self.options);
  self.group.all_to_all_v(null, zeros, null, zeros, self.options);
}

void check_every_root(Rank& self) {
  std::uint64_t seed = 0;
  for (const Kind kind : {Kind::reduce, Kind::broadcast, Kind::gather, Kind::scatter}) {
    for (int root = 0; root < self.size; ++root) {
      for (const bool omit_unused : {false, true}) {
        check_call(self,
                   {.kind = kind, .count = 37, .root = root, .omit_unused = omit_unused, .seed = ++seed});
      }
    }
  }
}

/// The ranks share a machine, and so a clock.
void check_barrier(Rank& self) {
  const auto now = [] { return std::int64_t{std::chrono::steady_clock::now().time_since_epoch().count()}; };
  for (int late = 0; late < self.size; ++late) {
    if (self.rank == late) std::this_thread::sleep_for(5ms);
    const std::int64_t entered = now();
    const auto barrier = [&] { self.group.barrier(self.options); };
    late % 2 == 0 ? barrier() : self.group.async(barrier).wait();
    const std::int64_t left = now();
    std::array last_entry = {entered};
    self.world.all_reduce(last_entry, ReduceOp::max);
    EXPECT_GE(left, last_entry[0]) << "the barrier did not wait for rank " << late;
  }
}

/// With no pause between calls, a fast rank must not overwrite what a slow one is still reading.
void check_calls_back_to_back(Rank& self) {
  constexpr std::size_t calls = 64;
  constexpr std::size_t count = 5;
  const auto data = [&](int rank) { return random_bytes(calls * count * 4, rank); };
  std::vector<Bytes> inputs(self.size);
  for (int rank = 0; rank < self.size; ++rank) inputs[rank] = data(rank);
  Bytes expected = reference_reduce(DataType::int32, ReduceOp::sum, inputs, 1);
  const Array array(self, DataType::int32, inputs[self.rank]);
  for (std::size_t call = 0; call < calls; ++call) {
    if (call % 3 == 0) {
      self.group.all_reduce(array.part(call * count, count), ReduceOp::sum, self.options);
      continue;
    }
    const auto root = static_cast<int>(call / 3 % inputs.size());
    self.group.broadcast(array.part(call * count, count), root, self.options);
    std::copy_n(&inputs[root][call * count * 4], count * 4, &expected[call * count * 4]);
  }
  EXPECT_EQ(difference(DataType::int32, array.read(), expected), "");
}

TEST_P(Conformance, EmptyCallsRootsAndBarriers) {
  on_every_rank([](Rank& self) {
    check_empty_calls(self);
    check_every_root(self);
    check_barrier(self);
    check_calls_back_to_back(self);
  });
}

/// 2^31 + 2 one-byte elements, written and checked a slab at a time so that a rank holds them only once.
class HugeArray {
 public:
  explicit HugeArray(const Rank& self) : memory_(self.memory.get()), data_(memory_->allocate(count)) {}

  static Bytes slab(std::uint64_t seed) { return random_bytes(4 * mib + 15, seed); }

  Buffer buffer() const { return {data_.get(), count, DataType::uint8, memory_->device()}; }
  void fill(ByteView slab) {
    for (std::size_t at = 0; at < count; at += slab.size()) memory_->upload(data_.get() + at, cut(slab, at));
  }
  void expect(ByteView slab, std::string_view operation) const {
    for (std::size_t at = 0; at < count; at += slab.size()) {
      const ByteView expected = cut(slab, at);
      ASSERT_EQ(difference(DataType::uint8, memory_->download(data_.get() + at, expected.size()), expected),
                "")
          << "after " << operation << ", counting from element " << at;
    }
  }

 private:
  static constexpr std::size_t count = (std::size_t{1} << 31) + 2;
  static ByteView cut(ByteView slab, std::size_t at) { return slab.first(std::min(slab.size(), count - at)); }

  Memory* memory_;
  std::shared_ptr<std::byte> data_;
};

TEST_P(LargeCounts, AreRightToTheLastElement) {
  const char* const wanted = std::getenv("COLLECTIVES_LARGE_TESTS");
  if (wanted == nullptr || std::string_view(wanted) != "1") {
    GTEST_SKIP() << "It takes over 2 GiB for each rank. Set COLLECTIVES_LARGE_TESTS=1 to run it.";
  }
  on_every_rank([](Rank& self) {
    const int last = self.size - 1;
    std::vector<Bytes> slabs(self.size);
    for (int rank = 0; rank < self.size; ++rank) slabs[rank] = HugeArray::slab(rank);
    HugeArray array(self);

    array.fill(slabs[self.rank]);
    self.group.all_reduce(array.buffer(), ReduceOp::sum, self.options);
    array.expect(reference_reduce(DataType::uint8, ReduceOp::sum, slabs, 1), "all_reduce");

    array.fill(slabs[self.rank]);
    self.group.broadcast(array.buffer(), last, self.options);
    array.expect(slabs[last], "broadcast");

    if (last != 0 && self.rank == 0) {
      array.fill(slabs[0]);
      self.group.send(array.buffer(), last, 0, self.options);
    } else if (last != 0 && self.rank == last) {
      self.group.recv(array.buffer(), 0, 0, self.options);
      array.expect(slabs[0], "recv");
    }
    self.group.synchronize(self.options);
  });
}

}  // namespace
}  // namespace collectives::test
