// A call that every rank gets wrong is refused with the value named, and the group goes on.
#include <chrono>
#include <string>

#include "testing/conformance/model.h"

namespace collectives::test {
namespace {

using Counts = std::vector<std::size_t>;
using Words = std::vector<std::string>;
using std::to_string;

class BadCalls {
 public:
  explicit BadCalls(Rank& self)
      : self_(self),
        group_(self.group),
        options_(self.options),
        size_(self.size),
        contents_(random_bytes(2 * half * sizeof(float), self.rank)),
        array_(self, DataType::float32, contents_) {}

  void roots_and_peers() {
    for (const int rank : {-1, self_.size, 12345}) {
      const auto naming = [&](const char* what) {
        return Words{what, to_string(rank), to_string(size_ - 1)};
      };
      refused(naming("root"), [&] { group_.broadcast(in(4), rank, options_); });
      refused(naming("root"), [&] { group_.reduce(in(4), out(4), rank, sum, options_); });
      refused(naming("root"), [&] { group_.gather(in(4), out(4 * size_), rank, options_); });
      refused(naming("root"), [&] { group_.scatter(in(4 * size_), out(4), rank, options_); });
      refused_transfers(naming("peer"), in(4), rank, 0, options_);
    }
    refused({to_string(self_.rank), "isend"}, [&] { group_.send(in(4), self_.rank, 0, options_); });
  }

  void tags() {
    refused_transfers({"tag", "-17"}, in(4), peer(), -17, options_);
    if (!self_.layout.traits.has_tags) refused_transfers({"tag", "17"}, in(4), peer(), 17, options_);
  }

  void counts() {
    const Counts tens(size_, 10);
    const std::string total = to_string(10 * size_);
    refused({"41", "43"}, [&] { group_.all_reduce(in(41), out(43), sum, options_); });
    refused({"101", total}, [&] { group_.reduce_scatter(in(101), out(10), sum, options_); });
    refused({"101", total}, [&] { group_.all_gather(in(10), out(101), options_); });
    refused({"101", total}, [&] { group_.all_to_all(in(10 * size_), out(101), options_); });
    if (size_ > 1)
      refused({"101", to_string(size_)}, [&] { group_.all_to_all(in(101), out(101), options_); });
    refused({"101", total}, [&] { group_.reduce_scatter_v(in(101), tens, out(10), sum, options_); });
    refused({"11", "10"}, [&] { group_.reduce_scatter_v(in(10 * size_), tens, out(11), sum, options_); });
    refused({"101", total}, [&] { group_.all_gather_v(in(10), out(101), tens, options_); });
    refused({"11", "10"}, [&] { group_.all_gather_v(in(11), out(10 * size_), tens, options_); });
    refused({"101", total}, [&] { group_.all_to_all_v(in(101), tens, out(10 * size_), tens, options_); });
    refused({"101", total}, [&] { group_.all_to_all_v(in(10 * size_), tens, out(101), tens, options_); });
    refused({"23", to_string(size_)}, [&] { group_.all_gather_v(in(1), out(23), Counts(23, 1), options_); });
    const std::size_t huge = SIZE_MAX / 2;
    refused({to_string(huge)}, [&] { group_.all_reduce(in(huge), sum, options_); });
    refused_transfers({to_string(huge)}, in(huge), peer(), 0, options_);

    // Each rank is its own root, so that all of them are refused.
    refused({"41", "43"}, [&] { group_.reduce(in(41), out(43), self_.rank, sum, options_); });
    refused({"101", total}, [&] { group_.gather(in(10), out(101), self_.rank, options_); });
    refused({"101", total}, [&] { group_.scatter(in(101), out(10), self_.rank, options_); });
  }

  void types_and_reductions() {
    const Buffer integers = at(out(4).data(), DataType::int32);
    refused({"float32", "int32"}, [&] { group_.all_reduce(in(4), integers, sum, options_); });
    refused({"float32", "int32"}, [&] { group_.reduce_scatter(in(4 * size_), integers, sum, options_); });
    refused({"99"}, [&] { group_.all_reduce(at(in(4).data(), static_cast<DataType>(99)), sum, options_); });
    refused({"99", "sum"}, [&] { group_.all_reduce(in(4), static_cast<ReduceOp>(99), options_); });
    for (const ReduceOp op : {ReduceOp::bit_and, ReduceOp::bit_or, ReduceOp::bit_xor}) {
      const std::string name(to_string(op));
      for (const DataType type : float_types) {
        const Buffer floats = at(array_.part(1, 0).data(), type);  // aligned for float64 too
        refused({name, std::string(to_string(type))}, [&] { group_.all_reduce(floats, op, options_); });
      }
      refused({name, "float32"}, [&] { group_.reduce(in(4), out(4), 0, op, options_); });
      refused({name, "float32"}, [&] { group_.reduce_scatter(in(4 * size_), out(4), op, options_); });
      if (!self_.layout.traits.has_bitwise)
        refused({name}, [&] { group_.all_reduce(integers, op, options_); });
    }
  }

  void addresses() {
    const Buffer null = at(nullptr, DataType::float32);
    const Buffer odd = at(static_cast<std::byte*>(out(0).data()) + 2, DataType::float32);
    for (const auto& problem : {std::pair("null", null), std::pair("align", odd)}) {
      const Buffer bad = problem.second;
      refused({problem.first, "input"}, [&] { group_.all_reduce(bad, in(4), sum, options_); });
      refused({problem.first, "output"}, [&] { group_.all_reduce(in(4), bad, sum, options_); });
      refused({problem.first}, [&] { group_.broadcast(bad, 0, options_); });
      refused_transfers({problem.first}, bad, peer(), 0, options_);
    }
  }

  void overlaps() {
    const Words words = {"overlap"};
    const Counts fours(size_, 4);
    const Buffer whole = in(4 * size_);
    const Buffer off_by_one = array_.part(4 * self_.rank + 1, 4);
    refused(words, [&] { group_.all_reduce(in(4), array_.part(3, 4), sum, options_); });
    refused(words, [&] { group_.all_reduce(array_.part(3, 4), in(4), sum, options_); });
    refused(words, [&] { group_.reduce_scatter(whole, off_by_one, sum, options_); });
    refused(words, [&] { group_.reduce_scatter_v(whole, fours, off_by_one, sum, options_); });
    refused(words, [&] { group_.all_gather(off_by_one, whole, options_); });
    refused(words, [&] { group_.all_gather_v(off_by_one, whole, fours, options_); });
    refused(words, [&] { group_.all_to_all(whole, whole, options_); });
    refused(words, [&] { group_.all_to_all_v(whole, fours, whole, fours, options_); });
    if (size_ > 1) {
      const Buffer neighbours_block = array_.part(4 * static_cast<std::size_t>(peer()), 4);
      refused(words, [&] { group_.all_gather(neighbours_block, whole, options_); });
    }
    refused(words, [&] {
      group_.exchange(
          {Transfer::send(in(4), peer()), Transfer::recv(array_.part(3, 4), self_.world.prev_rank())},
          options_);
    });
  }

  void timeouts() {
    for (const int milliseconds : {0, -250}) {
      const CallOptions options{.stream = options_.stream,
                                .timeout = std::chrono::milliseconds(milliseconds)};
      const Words words = {"timeout", to_string(milliseconds)};
      refused(words, [&] { group_.all_reduce(in(4), sum, options); });
      refused(words, [&] { group_.barrier(options); });
      refused(words, [&] { group_.synchronize(options); });
      refused_transfers(words, in(4), peer(), 0, options);
    }
  }

  void through_async() {
    refused({"root", "-1"}, [&] { group_.async([&] { group_.broadcast(in(4), -1, options_); }).wait(); });
  }

  /// A refused transfer that had been sent or posted after all would be matched with this one.
  void expect_no_trace() {
    EXPECT_EQ(difference(DataType::float32, array_.read(), contents_), "");
    group_.exchange({Transfer::send(in(5), peer()), Transfer::recv(out(5), self_.world.prev_rank())},
                    options_);
    const Bytes expected = random_bytes(5 * sizeof(float), self_.world.prev_rank());
    const Bytes actual = array_.read();
    EXPECT_EQ(difference(DataType::float32, std::span(actual).subspan(half * sizeof(float), expected.size()),
                         expected),
              "");
  }

 private:
  static constexpr std::size_t half = 256;
  static constexpr ReduceOp sum = ReduceOp::sum;

  Buffer in(std::size_t count) const { return array_.part(0, count); }
  Buffer out(std::size_t count) const { return array_.part(half, count); }
  Buffer at(void* data, DataType type) const { return {data, 4, type, self_.memory->device()}; }
  int peer() const { return self_.world.next_rank(); }

  void refused(const Words& words, const std::function<void()>& call,
               std::source_location caller = std::source_location::current()) {
    const ::testing::ScopedTrace trace(caller.file_name(), static_cast<int>(caller.line()), "the bad call");
    try {
      call();
      ADD_FAILURE() << "It was not refused.";
    } catch (const Error& error) {
      const std::string message = error.what();
      EXPECT_EQ(to_string(error.code()), "invalid_argument") << message;
      for (const std::string& word : words) {
        EXPECT_TRUE(message.find(word) != std::string::npos) << "No \"" << word << "\" in: " << message;
      }
    }
    check_call(self_, {.count = 3, .seed = caller.line()});
  }

  /// In the exchange a good transfer comes first, and must not be started.
  void refused_transfers(const Words& words, Buffer buffer, int rank, int tag, const CallOptions& options,
                         std::source_location caller = std::source_location::current()) {
    // A blocking send to oneself has a second fault, which may be the one that is named.
    if (rank != self_.rank) refused(words, [&] { group_.send(buffer, rank, tag, options); }, caller);
    refused(words, [&] { group_.recv(buffer, rank, tag, options); }, caller);
    refused(words, [&] { const Work work = group_.isend(buffer, rank, tag, options); }, caller);
    refused(words, [&] { const Work work = group_.irecv(buffer, rank, tag, options); }, caller);
    const std::array transfers = {Transfer::send(array_.part(100, 1), peer()),
                                  Transfer::send(buffer, rank, tag)};
    refused(words, [&] { group_.exchange(transfers, options); }, caller);
  }

  Rank& self_;
  Communicator& group_;
  CallOptions options_;
  std::size_t size_;
  Bytes contents_;
  Array array_;
};

TEST_P(Conformance, BadInputIsRefusedAndTheGroupGoesOn) {
  on_every_rank([](Rank& self) {
    BadCalls calls(self);
    calls.roots_and_peers();
    calls.tags();
    calls.counts();
    calls.types_and_reductions();
    calls.addresses();
    calls.overlaps();
    calls.timeouts();
    calls.through_async();
    calls.expect_no_trace();
  });
}

}  // namespace
}  // namespace collectives::test
