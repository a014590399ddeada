// Seeded fuzzing of running jobs. A rank may get any error, but must not crash or hang. The sanitizers check
// the rest.
#include <gtest/gtest.h>

#include <random>
#include <thread>

#include "base/wire.h"
#include "control/overlay.h"
#include "faults/stage.h"
#include "fuzz/mutate.h"
#include "groups/group.h"
#include "own_backend/unix_channels.h"

namespace collectives::test {
namespace {

/// Changes one byte of what it reads.
class NoisyChannel final : public Channel {
 public:
  NoisyChannel(bool listens, std::size_t place, std::byte flipped)
      : inner_(listens), left_(place), flipped_(flipped) {}

  std::string address() override { return inner_.address(); }
  void connect(std::string_view peer_address) override { inner_.connect(peer_address); }
  std::size_t write(std::span<const std::span<const std::byte>> parts) override {
    return inner_.write(parts);
  }
  Readiness prepare_to_sleep(bool writing) override { return inner_.prepare_to_sleep(writing); }
  std::size_t read(std::span<std::byte> into) override {
    const std::size_t bytes = inner_.read(into);
    if (left_ < bytes) into[left_] ^= flipped_;
    left_ -= bytes;
    return bytes;
  }

 private:
  own_backend::UnixChannel inner_;
  std::size_t left_;
  std::byte flipped_;
};

class NoisyChannels final : public ChannelProvider {
 public:
  NoisyChannels(std::size_t place, std::byte flipped)
      : name_("noisy" + std::to_string(place)), place_(place), flipped_(flipped) {}

  std::string_view name() const noexcept override { return name_; }
  std::unique_ptr<Channel> open(const Ends& ends) override {
    return std::make_unique<NoisyChannel>(ends.rank < ends.peer, place_,
                                          ends.rank == 0 ? flipped_ : std::byte{0});
  }

 private:
  std::string name_;
  std::size_t place_;
  std::byte flipped_;
};

// Each byte that rank 0 gets in these calls is changed in turn: the headers of lanes, signatures, messages,
// offers and accepts.
TEST(JobFuzz, AChangedByteOnAChannel) {
  const auto body = [] {
    constexpr std::size_t stream_bytes = 224;
    GroupCoordinator world = init({.device = Device::cpu()});
    std::mt19937 random(1);
    std::vector<std::optional<GroupCoordinator>> groups;
    std::vector<Work> rounds;
    std::atomic<std::size_t> errors = 0;
    while (groups.size() < stream_bytes) {
      const auto flipped = static_cast<std::byte>(1U << random() % 8);
      groups.push_back(
          world.split_group({{0, 1}}, {.channels = std::make_shared<NoisyChannels>(groups.size(), flipped)}));
    }
    rounds.reserve(groups.size());
    // Side by side, since many end in a timeout.
    for (std::optional<GroupCoordinator>& child : groups) {
      rounds.push_back(child->async([&group = *child, &errors] {
        const CallOptions soon{.timeout = 3s};
        std::vector<float> small(few);
        std::vector<float> in(20'000);
        std::vector<float> out(in.size());
        const int peer = 1 - group.rank();
        try {
          group.all_reduce(small, ReduceOp::sum, soon);
          group.rank() == 1 ? group.send(small, peer, 0, soon) : group.recv(small, peer, 0, soon);
          group.exchange({Transfer::send(in, peer), Transfer::recv(out, peer)}, soon);
        } catch (const Error&) {
          ++errors;
        }
      }));
    }
    for (Work& round : rounds) round.wait();
    if (world.rank() == 0) {
      EXPECT_GT(errors, stream_bytes / 3);
    }
    expect_working(world);
  };
  stage::run_staged(2, body);
}

TEST(JobFuzz, ChangedControlMessages) {
  const auto body = [] {
    using detail::encode;
    using Kind = detail::MessageKind;
    GroupCoordinator world = init({.device = Device::cpu()});
    GroupCoordinator asked = *world.split_group({{0, 1}});
    detail::ControlPlane& plane = *detail::Access::cpu_group_of(world).team().plane();
    detail::RankStatus status = plane.read_page(plane.rank());
    status[0].stalled = 5000;
    status[0].awaited.rank = 0;
    const std::vector<std::pair<Kind, std::string>> samples = {
        {Kind::left_several, encode(std::vector<std::array<std::uint64_t, 2>>{{1, 2}, {3, 4}})},
        {Kind::last_error, detail::encode_failure({ErrorCode::timeout, {0}, "why"})},
        {Kind::query, encode(std::vector{0, 1}, std::vector{0, 1})},
        {Kind::answer, encode(std::vector{0}, encode(0, std::vector{1}), 1, status)},
        {Kind::heartbeat, encode(status)}};
    std::mt19937 random(1);
    // Rank 0's timeout has it use what it was told.
    if (world.rank() == 0) {
      const Error error = error_of([&] { asked.barrier({.timeout = 500ms}); });
      EXPECT_EQ(error.code(), ErrorCode::timeout) << error.what();
    }
    // Without an end, a rank 0 that reads more slowly than this sends would never catch up.
    for (int batches = 2000; world.rank() == 1 && !asked.failure(); --batches) {
      for (const auto& [kind, sample] : std::span(samples).first(batches > 0 ? samples.size() : 0))
        plane.overlay().send(0, {.kind = kind}, detail::mutate(sample, random));
      std::this_thread::sleep_for(200us);
    }
    expect_working(world);
  };
  stage::run_staged(2, body, {.environment = [](int rank) {
                      return Variables{{"COLLECTIVES_HOST_ID", std::to_string(rank)}};
                    }});
}

}  // namespace
}  // namespace collectives::test
