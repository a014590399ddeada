// Very many transfers in flight at once. Each test takes under a second. If every message were to search
// the others, it would take minutes, and its ranks would be killed.
#include <collectives/testing.h>

#include <numeric>
#include <ranges>

#include "backends/cpu/matcher.h"
#include "groups/group.h"

namespace collectives::detail {
namespace {

#ifdef __OPTIMIZE__
constexpr int backlog = 500'000;
#else
constexpr int backlog = 10'000;
#endif
constexpr auto all_tags = std::views::iota(0, backlog);

/// The message with tag i holds the `length` numbers from i on.
class Messages {
 public:
  explicit Messages(std::size_t length)
      : length_(length), sent_(backlog + length), received_(backlog * length) {
    std::iota(sent_.begin(), sent_.end(), 0);
  }

  std::span<const int> source(int tag) const { return std::span(sent_).subspan(tag, length_); }
  std::span<int> target(int tag) { return std::span(received_).subspan(tag * length_, length_); }
  bool all_arrived() {
    return std::ranges::all_of(all_tags,
                               [this](int tag) { return std::ranges::equal(source(tag), target(tag)); });
  }

 private:
  std::size_t length_;
  std::vector<int> sent_;
  std::vector<int> received_;
};

class MemoryPipe final : public Pipe, private DataStream {
 public:
  struct Direction {
    std::deque<std::pair<Frame, Bytes>> frames;
    std::deque<Bytes> data;
  };

  MemoryPipe(Direction& out, Direction& in) : out_(out), in_(in) {}

  std::size_t max_payload() const noexcept override { return sizeof(int); }
  bool try_write(const Frame& frame, Bytes payload) override {
    if (out_.frames.size() == 16) return false;
    out_.frames.emplace_back(frame, payload);
    return true;
  }
  std::optional<Arrival> peek() override {
    if (in_.frames.empty()) return std::nullopt;
    return Arrival{in_.frames.front().first, in_.frames.front().second};
  }
  void pop() override { in_.frames.pop_front(); }
  DataStream* data_stream() noexcept override { return this; }

 private:
  std::size_t write(Bytes bytes) override { return out_.data.emplace_back(bytes).size(); }
  bool has_delivered() override { return true; }
  std::size_t read(MutableBytes into) override {
    if (in_.data.empty()) return 0;
    copy_bytes(into.data(), in_.data.front());
    in_.data.pop_front();
    return into.size();
  }

  Direction& out_;
  Direction& in_;
};

/// The matchers of a sender and a receiver. One thread drives both, because two processes on a busy machine
/// would wait a time slice for each answer.
class BothEnds {
 public:
  explicit BothEnds(std::size_t length) : messages_(length) {}

  void send_all() {
    for (const int tag : all_tags) add(sender_, Transfer::send(messages_.source(tag), 0, tag));
    settle();
  }
  void receive(int tag) {
    add(receiver_, Transfer::recv(messages_.target(tag), 0, tag));
    settle();
  }
  bool all_arrived() { return finished_.size() == requests_.size() && messages_.all_arrived(); }

 private:
  void add(Matcher& matcher, const Transfer& transfer) {
    requests_.emplace_back().reset(transfer, progress_);
    matcher.add(requests_.back());
  }
  void settle() {
    while (sender_.step() || receiver_.step()) {
    }
  }
  Matcher make_end(MemoryPipe::Direction& out, MemoryPipe::Direction& in) {
    return {Access::cpu_group_of(world_).team(),
            0,
            std::make_unique<MemoryPipe>(out, in),
            from_any_,
            finished_,
            pool_};
  }

  GroupCoordinator world_ = init({.device = Device::cpu()});
  Messages messages_;
  TransferProgress progress_;
  std::deque<Request> requests_;
  std::vector<Request*> from_any_;
  std::vector<Request*> finished_;
  std::pmr::unsynchronized_pool_resource pool_;
  MemoryPipe::Direction forth_;
  MemoryPipe::Direction back_;
  Matcher sender_ = make_end(forth_, back_);
  Matcher receiver_ = make_end(back_, forth_);
};

// They are more than a receiver holds, so the later ones come as offers.
COLLECTIVES_TEST(Backlog, OfSmallSendsIsReceivedInReverse, 1) {
  BothEnds ends(1);
  ends.send_all();
  for (const int tag : std::views::reverse(all_tags)) ends.receive(tag);
  EXPECT_TRUE(ends.all_arrived());
}

COLLECTIVES_TEST(Backlog, OfLargeReceivesIsMetInReverse, 1) {
  BothEnds ends(2);
  for (const int tag : std::views::reverse(all_tags)) ends.receive(tag);
  ends.send_all();
  EXPECT_TRUE(ends.all_arrived());
}

COLLECTIVES_TEST(Backlog, OfSendsToOneselfIsReceivedInReverse, 1) {
  GroupCoordinator world = init({.device = Device::cpu()});
  Messages messages(1);
  std::vector<Work> sends;
  for (const int tag : all_tags) sends.push_back(world.isend(messages.source(tag), 0, tag));
  for (const int tag : std::views::reverse(all_tags)) world.recv(messages.target(tag), 0, tag);
  for (Work& send : sends) send.wait();
  EXPECT_TRUE(messages.all_arrived());
}

COLLECTIVES_TEST(Backlog, InOneExchangeIsReceivedOneByOne, 2) {
  GroupCoordinator world = init({.cpu_backend = BackendKind::shm, .device = Device::cpu()});
  Messages messages(1);
  if (world.rank() == 1) {
    for (const int tag : all_tags) world.recv(messages.target(tag), 0, tag);
    EXPECT_TRUE(messages.all_arrived());
    return;
  }
  std::vector<Transfer> sends;
  for (const int tag : all_tags) sends.push_back(Transfer::send(messages.source(tag), 1, tag));
  world.exchange(sends);
}

}  // namespace
}  // namespace collectives::detail
