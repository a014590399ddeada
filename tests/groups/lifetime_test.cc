// Groups that only their members make, worlds, and how long each of them lives.
#include <malloc.h>
#include <netinet/in.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <thread>

#include "bootstrap/store/server.h"
#include "groups/group.h"
#include "groups/support.h"
#include "support/scratch.h"

namespace collectives::test {
namespace {

using namespace std::chrono_literals;

class NewGroup : public OnBackend {};
INSTANTIATE_TEST_SUITE_P(On, NewGroup, every_backend(), backend_of);

TEST_P(NewGroup, FormsWhileTheOthersWaitElsewhere) {
  on_ranks(4, [](GroupCoordinator& world) {
    GroupCoordinator parent = child_of(world, {{3, 2, 1, 0}});
    if (parent.rank() != 0) {
      GroupCoordinator group = parent.new_group({3, 1, 2}, "workers");
      EXPECT_THAT(group.ranks(), ElementsAre(0, 2, 1));
      expect_working(group);
      GroupCoordinator nested = child_of(group, {{0}, {2, 1}});
      expect_working(nested);
      GroupCoordinator alone = group.new_group({group.rank()}, "alone " + std::to_string(group.rank()));
      expect_working(alone);
    }
    expect_working(parent);
  });
}

TEST_P(NewGroup, GroupsThatOverlapFormInTurn) {
  on_ranks(3, [](GroupCoordinator& world) {
    std::vector<GroupCoordinator> links;
    for (const std::vector<int>& pair : Lists{{0, 1}, {1, 2}, {2, 0}}) {
      if (std::ranges::count(pair, world.rank()) == 0) continue;
      links.push_back(world.new_group(pair, std::to_string(pair[0]), {.cpu_backend = BackendKind::tcp}));
    }
    for (GroupCoordinator& link : links) {
      EXPECT_EQ(link.cpu_group().backend_name(), "tcp");
      expect_working(link);
    }
  });
}

TEST_P(NewGroup, MembersThatDisagreeAllLearnIt) {
  on_ranks(3, [](GroupCoordinator& world) {
    const auto disagree = [&](const std::vector<int>& ranks, const GroupOptions& options, const char* text) {
      const Error error = expect_error(ErrorCode::contract_violation, text, [&] {
        world.rank() == 2 ? world.new_group(ranks, "key", options) : world.new_group({0, 1, 2}, "key");
      });
      EXPECT_THAT(error.culprits(), ElementsAre(2));
      EXPECT_THAT(world.all_gather_bytes(error.what()), Each(error.what()));
    };
    disagree({2, 1, 0}, {}, "new_group({2, 1, 0}, \"key\")");
    disagree({1, 2}, {}, "new_group({1, 2}, \"key\")");
    disagree({0, 1, 2, 7}, {}, "7}");
    disagree({0, 1, 2}, {.name = "mine"}, "name \"mine\"");
    GroupCoordinator group = world.new_group({0, 1, 2}, "key");
    expect_working(group);
  });
}

TEST_P(NewGroup, ARankThatOnlyThinksItIsAMemberIsTold) {
  on_ranks(3, [](GroupCoordinator& world) {
    std::optional<GroupCoordinator> pair;
    if (world.rank() == 2) {
      expect_error(ErrorCode::contract_violation, "ranks 0, 1: new_group({0, 1}",
                   [&] { world.new_group({0, 1, 2}, "key"); });
    } else {
      expect_working(pair.emplace(world.new_group({0, 1}, "key")));
    }
    expect_working(world);
  });
}

TEST_P(NewGroup, ARankNamedByMistakeIsNotWaitedForAndMisleadsNoLaterCall) {
  on_ranks(3, [](GroupCoordinator& world) {
    if (world.rank() < 2) {
      expect_error(ErrorCode::contract_violation, "disagree", [&] {
        world.new_group(world.rank() == 0 ? std::vector{0, 1} : std::vector{0, 1, 2}, "key");
      });
    }
    world.barrier();
    // Rank 2 cannot tell this from being late for the first call.
    expect_error(world.rank() == 2 ? ErrorCode::contract_violation : ErrorCode::invalid_argument, "\"key\"",
                 [&] { world.new_group({0, 1, 2}, "key", {.timeout = 10s}); });
    GroupCoordinator group = world.new_group({0, 1, 2}, "another key");
    expect_working(group);
  });
}

TEST_P(NewGroup, RefusesInvalidArgumentsAndAKeyInUse) {
  on_ranks(2, [](GroupCoordinator& world) {
    expect_error(invalid, "twice", [&] { world.new_group({0, 1, 1}, "key"); });
    expect_error(invalid, "from 0 to 1", [&] { world.new_group({0, 1, 2}, "key"); });
    expect_error(invalid, "only members", [&] { world.new_group({}, "key"); });
    expect_error(invalid, "only members", [&] { world.new_group({1 - world.rank()}, "key"); });
    expect_error(ErrorCode::unavailable, "nccl",
                 [&] { world.new_group({0, 1}, "key", {.cpu_backend = BackendKind::nccl}); });
    for (int round = 0; round < 10; ++round) {
      GroupCoordinator group = world.new_group({0, 1}, "key");
      expect_error(invalid, "the key \"key\" is taken", [&] { world.new_group({0, 1}, "key"); });
      expect_working(group);
    }
    expect_working(world);
  });
}

TEST_P(NewGroup, AMemberThatNeverComesIsNamed) {
  on_ranks(2, [](GroupCoordinator& world) {
    if (world.rank() == 0) {
      const Error error = expect_error(ErrorCode::timeout, "new_group",
                                       [&] { world.new_group({0, 1}, "key", {.timeout = 200ms}); });
      EXPECT_THAT(error.culprits(), ElementsAre(1));
    }
    world.device_group().barrier();
  });
}

class Lifetime : public OnBackend {};
INSTANTIATE_TEST_SUITE_P(On, Lifetime, every_backend(), backend_of);

TEST_P(Lifetime, GroupsAndWorkAreDroppedInAnyOrder) {
  on_ranks(3, [](GroupCoordinator& outer) {
    for (int round = 0; round < 5; ++round) {
      std::optional world(init({.device = Device::cpu()}));
      std::optional child(child_of(*world, {{2, 0, 1}}));
      std::optional part(child_of(*child, {{2, 0, 1}}).device_group());
      const std::vector sent(100'000, child->rank());
      std::vector received(sent.size(), -1);
      const int sender = child->prev_rank();
      Work receiving = child->irecv(received, sender);
      Work sending = child->isend(sent, child->next_rank());
      std::vector sum{1};
      Work summing = part->async([group = *part, &sum]() mutable { group.all_reduce(sum); });

      std::vector<std::function<void()>> drops = {[&] { world.reset(); }, [&] { child.reset(); },
                                                  [&] { part.reset(); }, [&] { receiving = {}; },
                                                  [&] { summing = {}; }};
      std::ranges::rotate(drops, drops.begin() + (round + 2 * outer.rank()) % 5);
      for (const auto& drop : drops) drop();
      sending.wait();
      EXPECT_EQ(received, std::vector(sent.size(), sender));
      EXPECT_EQ(sum[0], 3);
    }
  });
}

/// A store that a framework might have: files in a folder that the ranks share.
class FolderStore : public Store {
 public:
  explicit FolderStore(GroupCoordinator& world) : folder_(world.broadcast_bytes(scratch_.path(), 0)) {}

  void set(const std::string& key, const std::string& value) override {
    std::ofstream(folder_ + "/new") << value;
    std::filesystem::rename(folder_ + "/new", path_of(key));
  }
  std::optional<std::string> get(const std::string& key, std::chrono::milliseconds timeout) override {
    const auto deadline = detail::deadline_after(timeout);
    while (!std::filesystem::exists(path_of(key))) {
      if (detail::Clock::now() >= deadline) return std::nullopt;
      std::this_thread::sleep_for(2ms);
    }
    return detail::read_file(path_of(key));
  }

 private:
  std::string path_of(const std::string& key) const {
    return folder_ + "/" + std::to_string(std::hash<std::string>()(key));
  }

  detail::Scratch scratch_;
  std::string folder_;
};

std::ptrdiff_t entries_in(const char* folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

/// The size of each of the library's shared mappings, added up.
std::size_t shared_bytes() {
  std::size_t bytes = 0;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.at(line.find(' ') + 4) != 's') continue;
    bytes += std::stoull(line.substr(line.find('-') + 1), nullptr, 16) - std::stoull(line, nullptr, 16);
  }
  return bytes;
}

/// A connection gets its buffers when it is first read and written. Barriers leave that to chance for some.
void use_every_connection(GroupCoordinator& group) {
  const std::array<int, 1> sent{};
  std::array<int, 1> received{};
  for (int step = 1; step < group.size(); ++step) {
    group.exchange({Transfer::send(sent, (group.rank() + step) % group.size()),
                    Transfer::recv(received, (group.rank() + group.size() - step) % group.size())});
  }
}

TEST_P(Lifetime, AThousandGroupsLeaveNothingBehind) {
  // mallinfo2() counts the freed blocks that a thread keeps as being in use. The ranks inherit this.
  ::setenv("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0", 1);
  on_ranks(3, [](GroupCoordinator& outer) {
    FolderStore store(outer);
    GroupCoordinator world = init(outer.rank(), 3, store, {.device = Device::cpu()});
    const auto churn = [&](int count) {
      for (int index = 0; index < count; ++index) {
        const std::string key = std::to_string(count) + "/" + std::to_string(index);
        (index % 2 == 0 ? child_of(world, {{0, 1, 2}}) : world.new_group({0, 1, 2}, key)).barrier();
      }
      world.barrier();
    };
    const auto& server = detail::Access::cpu_group_of(world).team().plane()->world().job->store.server;
    const auto requests = [&] { return server ? server->counters().requests : 0; };
    use_every_connection(outer);
    use_every_connection(world);
    churn(10);
    const auto descriptors = entries_in("/proc/self/fd");
    const auto threads = entries_in("/proc/self/task");
    const std::size_t shared = shared_bytes();
    const std::size_t heap = ::mallinfo2().uordblks;
    const auto store_requests = requests();
    outer.barrier();
    churn(1000);
    // A thread that has been joined can stay in /proc for a moment.
    const auto deadline = detail::deadline_after(20s);
    while (entries_in("/proc/self/task") > threads && detail::Clock::now() < deadline)
      std::this_thread::yield();
    EXPECT_LE(entries_in("/proc/self/task"), threads);
    EXPECT_LE(entries_in("/proc/self/fd"), descriptors);
    EXPECT_EQ(shared_bytes(), shared);
    EXPECT_LT(::mallinfo2().uordblks, heap + (64U << 10U));
    EXPECT_EQ(requests(), store_requests);
    EXPECT_EQ(server != nullptr, world.rank() == 0);
    outer.barrier();
  });
}

TEST_P(Lifetime, WorldsFollowEachOtherAndLiveAtOnce) {
  on_ranks(3, [](GroupCoordinator& first) {
    for (int round = 0; round < 3; ++round) {
      GroupCoordinator next = init({.device = Device::cpu()});
      expect_working(next);
      first.barrier();
      next.abort();
      expect_working(first);
    }
    const auto live = [](const char* name) {
      GroupCoordinator world = init({.name = name, .device = Device::cpu()});
      for (int round = 0; round < 20; ++round) EXPECT_THAT(world.all_gather_bytes(name), Each(name));
    };
    const std::jthread left(live, "left");
    const std::jthread right(live, "right");
  });
}

TEST_P(Lifetime, AWorldAtAnAddressOrThroughAStoreIgnoresTheLauncher) {
  on_ranks(3, [](GroupCoordinator& outer) {
    // Bound but not listening, it keeps the port from other programs and lets rank 0 listen on it.
    const detail::Fd holder(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const int on = 1;
    sockaddr_in bound{
        .sin_family = AF_INET, .sin_port = 0, .sin_addr = {htonl(INADDR_LOOPBACK)}, .sin_zero = {}};
    socklen_t length = sizeof bound;
    ASSERT_EQ(::setsockopt(holder.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on), 0);
    ASSERT_EQ(::bind(holder.get(), reinterpret_cast<sockaddr*>(&bound), length), 0);
    ASSERT_EQ(::getsockname(holder.get(), reinterpret_cast<sockaddr*>(&bound), &length), 0);
    const std::string address =
        outer.broadcast_bytes("127.0.0.1:" + std::to_string(ntohs(bound.sin_port)), 0);
    FolderStore store(outer);

    const GroupOptions options{.device = Device::cpu()};
    const int rank = 2 - outer.rank();
    for (const bool at_address : {true, true, false, false}) {
      if (rank < 2) {
        GroupCoordinator world = at_address ? init(rank, 2, address, options) : init(rank, 2, store, options);
        EXPECT_THAT(world.all_gather_bytes(std::to_string(outer.rank())), ElementsAre("2", "1"));
      }
      outer.barrier();
    }
  });
}

std::chrono::microseconds cpu_time() {
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  return std::chrono::seconds(usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) +
         std::chrono::microseconds(usage.ru_utime.tv_usec + usage.ru_stime.tv_usec);
}

COLLECTIVES_TEST(SharedMemory, AnIdleWaitTakesUnderFivePercentOfACore, 2) {
  GroupCoordinator world = init({.cpu_backend = BackendKind::shm, .device = Device::cpu()});
  std::vector data{1};
  const std::vector<std::function<void()>> waits = {
      [&] { world.all_reduce(data); },
      [&] { world.rank() == 0 ? world.recv(data, 1) : world.send(data, 0); }};
  for (const auto& wait : waits) {
    world.barrier();
    const auto before = cpu_time();
    if (world.rank() == 1) std::this_thread::sleep_for(600ms);
    wait();
    EXPECT_LT((cpu_time() - before).count(), std::chrono::microseconds(600ms).count() / 20);
  }
}

COLLECTIVES_TEST(SharedMemory, AGroupTakesUnderEightMebibytesARankWhateverTheMessage, 3) {
  GroupCoordinator world = init({.cpu_backend = BackendKind::shm, .device = Device::cpu()});
  const std::size_t before = shared_bytes();
  GroupCoordinator group = child_of(world, {{0, 1, 2}});
  const std::size_t fresh = shared_bytes();
  std::vector<char> in(24U << 20U);
  std::vector<char> out(in.size());
  group.all_reduce(in, out);
  group.all_to_all(in, out);
  group.exchange({Transfer::send(in, group.next_rank()), Transfer::recv(out, group.prev_rank())});
  EXPECT_EQ(shared_bytes(), fresh);
  // Every rank maps all of the group's memory.
  EXPECT_GT(fresh, before);
  EXPECT_LT((fresh - before) / 3, 8U << 20U);
}

}  // namespace
}  // namespace collectives::test
