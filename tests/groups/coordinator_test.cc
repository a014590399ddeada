// Byte strings, tensor dictionaries and the mesh.
#include <cstring>
#include <random>

#include "groups/support.h"

namespace collectives::test {
namespace {

using namespace std::chrono_literals;

/// Any byte values, zero too.
std::string noise(std::size_t length, int seed) {
  std::minstd_rand random(static_cast<unsigned>(seed) + 1);
  std::string bytes(length, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random());
  return bytes;
}

class ByteStrings : public OnBackend {};
INSTANTIATE_TEST_SUITE_P(On, ByteStrings, every_backend(), backend_of);

TEST_P(ByteStrings, OfAnyLengthArrive) {
  on_ranks(3, [](GroupCoordinator& world) {
    const std::vector<std::size_t> lengths = {0, 0, 0, 1, 24, 0, 70'001, 1'200'000, 5};
    for (std::size_t round = 0; round + 2 < lengths.size(); ++round) {
      const auto of = [&](int rank) { return noise(lengths[round + rank], rank); };
      const std::string mine = of(world.rank());
      const int root = static_cast<int>(round % 3);
      EXPECT_TRUE(world.broadcast_bytes(mine, root) == of(root)) << round;
      EXPECT_TRUE(world.all_gather_bytes(mine) == std::vector({of(0), of(1), of(2)})) << round;
      if (!world.is_first_rank()) {
        EXPECT_TRUE(world.recv_bytes(world.prev_rank(), root) == of(world.prev_rank())) << round;
      }
      if (!world.is_last_rank()) world.send_bytes(mine, world.next_rank(), root);
    }
  });
}

TEST_P(ByteStrings, BadArgumentsLeaveTheGroupUsable) {
  on_ranks(2, [](GroupCoordinator& world) {
    expect_error(invalid, "the root is 2", [&] { world.broadcast_bytes("a", 2); });
    expect_error(invalid, "the root is -1", [&] { world.broadcast_tensors({}, -1); });
    expect_error(invalid, "the peer is 2", [&] { world.send_bytes("a", 2); });
    expect_error(invalid, "the tag is -1", [&] { world.recv_bytes(world.next_rank(), -1); });
    expect_error(invalid, "another rank", [&] { world.send_bytes("a", world.rank()); });
    expect_error(invalid, "another rank", [&] { world.recv_tensors(world.rank()); });
    expect_error(invalid, "timeout", [&] { world.all_gather_bytes("a", {.timeout = 0ms}); });
    expect_working(world);
  });
}

TEST_P(ByteStrings, PairWithNoOtherCall) {
  on_ranks(2, [](GroupCoordinator& world) {
    using Call = std::function<void(GroupCoordinator&)>;
    const auto mismatch = [&](const char* text, const Call& first, const Call& second) {
      GroupCoordinator group = child_of(world, {{0, 1}});
      world.barrier();
      expect_error(violation, text, [&] {
        (world.rank() == 0 ? first : second)(group);
        group.barrier();  // a short send may return before it is looked at
      });
      world.barrier();
    };
    std::vector<std::uint64_t> huge{1ULL << 60U};
    // Exactly the type and count of what announces a byte string.
    std::vector<std::int8_t> lookalike(24, 0x7F);
    const Call send = [](auto& group) { group.send_bytes("12345678", 1); };
    const Call receive = [](auto& group) { group.recv_bytes(0); };
    const Call broadcast = [](auto& group) { group.broadcast_bytes("a", 0); };
    mismatch("uint64", send, [&](auto& group) { group.recv(huge, 0); });
    mismatch("uint64", [&](auto& group) { group.send(huge, 1); }, receive);
    mismatch("a plain call", [&](auto& group) { group.send(lookalike, 1); }, receive);
    mismatch("send_tensors", [](auto& group) { group.send_tensors({}, 1); }, receive);
    mismatch("uint64", [&](auto& group) { group.broadcast(huge, 0); }, broadcast);
    mismatch("broadcast_bytes(root 1)", broadcast, [](auto& group) { group.broadcast_bytes("a", 1); });
    mismatch("broadcast_bytes(root 9)", broadcast, [](auto& group) { group.broadcast_bytes("a", 9); });
    mismatch("all_gather_bytes", broadcast, [](auto& group) { group.all_gather_bytes("a"); });
    mismatch("broadcast_tensors", broadcast, [](auto& group) { group.broadcast_tensors({}, 0); });
  });
}

/// A dictionary with tensors of every awkward kind.
struct Batch {
  Batch() {
    std::iota(hidden.begin(), hidden.end(), 0.0F);
    tensors.set("hidden", {hidden, {2, 3, 20'000}});
    tensors.set("empty", {Buffer(nullptr, 0, DataType::bfloat16), {4, 0}});
    tensors.set("", {step, {}});
    tensors.set(std::string("a\0\"b", 4), {mask, {3}});
  }

  void expect_equal(const TensorDict& other) const {
    ASSERT_EQ(other.size(), tensors.size());
    auto entry = other.begin();
    for (const auto& [name, sent] : tensors) {
      const auto& [got_name, got] = *entry++;
      EXPECT_EQ(got_name, name);
      EXPECT_EQ(got.shape, sent.shape);
      ASSERT_EQ(got.data.type(), sent.data.type());
      ASSERT_EQ(got.data.count(), sent.data.count());
      EXPECT_TRUE(got.data.count() == 0 ||
                  std::memcmp(got.data.data(), sent.data.data(), sent.data.size_bytes()) == 0);
    }
  }

  std::vector<float> hidden = std::vector<float>(120'000);
  std::vector<std::int64_t> step{-7};
  std::vector<std::uint8_t> mask{1, 0, 1};
  TensorDict tensors;
};

TEST(TensorDict, KeepsItsOrderAndNamesWhatIsMissing) {
  TensorDict tensors;
  EXPECT_TRUE(tensors.empty());
  tensors.set("b", {.shape = {1}});
  tensors.set("a", {.shape = {2}});
  tensors.set("b", {.shape = {3}});
  EXPECT_EQ(tensors.size(), 2U);
  EXPECT_EQ(tensors.begin()->first, "b");
  EXPECT_THAT(tensors.at("b").shape, ElementsAre(3));
  EXPECT_TRUE(tensors.contains("a"));
  EXPECT_FALSE(tensors.contains("c"));
  expect_error(invalid, R"(no tensor named "c" among {"b", "a"})", [&] { tensors.at("c"); });
}

class Tensors : public OnBackend {};
INSTANTIATE_TEST_SUITE_P(On, Tensors, every_backend(), backend_of);

TEST_P(Tensors, ArriveWithNamesShapesAndOrder) {
  on_ranks(3, [](GroupCoordinator& world) {
    const Batch batch;
    TensorDict unread;
    unread.set("bad", {.shape = {5}});
    const TensorDict got = world.broadcast_tensors(world.rank() == 1 ? batch.tensors : unread, 1);
    batch.expect_equal(got);
    EXPECT_EQ(got.at("hidden").owner == nullptr, world.rank() == 1);
    EXPECT_TRUE(world.broadcast_tensors({}, 0).empty());

    const TensorDict passed = world.is_first_rank() ? batch.tensors : world.recv_tensors(world.prev_rank());
    if (!world.is_last_rank()) world.send_tensors(passed, world.next_rank());
    batch.expect_equal(passed);
  });
}

TEST_P(Tensors, LandInTheAllocatorsMemory) {
  on_ranks(2, [](GroupCoordinator& world) {
    const Batch batch;
    std::vector<TensorSpec> asked;
    std::weak_ptr<void> first;
    const auto allocate = [&](const TensorSpec& spec) -> std::shared_ptr<void> {
      asked.push_back(spec);
      if (spec.size_bytes == 0) return nullptr;
      const auto block = std::make_shared<std::vector<std::byte>>(spec.size_bytes);
      if (asked.size() == 1) first = block;
      return {block, block->data()};
    };
    TensorDict got = world.broadcast_tensors(batch.tensors, 0, allocate);
    batch.expect_equal(got);
    ASSERT_EQ(asked.size(), world.rank() == 0 ? 0U : 4U);
    if (world.rank() == 0) return;
    EXPECT_EQ(asked[0].name, "hidden");
    EXPECT_THAT(asked[0].shape, ElementsAre(2, 3, 20'000));
    EXPECT_EQ(asked[0].type, DataType::float32);
    EXPECT_TRUE(asked[0].device.is_cpu());
    EXPECT_EQ(asked[0].size_bytes, 480'000U);
    EXPECT_EQ(got.at("hidden").data.data(), got.at("hidden").owner.get());
    EXPECT_FALSE(first.expired());
    got = {};
    EXPECT_TRUE(first.expired());
  });
}

TEST_P(Tensors, ABadOneIsRefusedAtBothEnds) {
  on_ranks(3, [](GroupCoordinator& world) {
    std::vector<float> six(6);
    const std::vector<std::pair<Tensor, std::string>> cases = {
        {{six, {2, 4}}, "its shape is [2, 4]"},
        {{six, {-2, -3}}, "its shape is [-2, -3]"},
        {{six, {}}, "its 6 elements"},
        {{Buffer(), {1LL << 32U, 1LL << 32U}}, "its 0 elements"},
        {{Buffer(nullptr, 6, DataType::float32), {6}}, "is null"},
        {{Buffer(six.data(), 6, DataType::float32, Device::cuda()), {6}}, "the group has no GPU"}};
    for (const auto& [tensor, text] : cases) {
      Batch batch;
      batch.tensors.set("last", tensor);
      const Error error = expect_error(invalid, text, [&] { world.broadcast_tensors(batch.tensors, 2); });
      EXPECT_THAT(error.what(), HasSubstr("rank 2 cannot send the tensor \"last\""));
      EXPECT_THAT(error.culprits(), ElementsAre(2));
      if (world.rank() == 0) expect_error(invalid, text, [&] { world.send_tensors(batch.tensors, 1); });
      if (world.rank() == 1) expect_error(invalid, text, [&] { world.recv_tensors(0); });
    }
    const Batch batch;
    batch.expect_equal(world.broadcast_tensors(batch.tensors, 2));
  });
}

TEST_P(Tensors, AFailingAllocatorLeavesTheRanksInStep) {
  on_ranks(3, [](GroupCoordinator& world) {
    const Batch batch;
    const auto throwing = [](const TensorSpec&) -> std::shared_ptr<void> { throw std::bad_alloc(); };
    if (world.rank() == 1) {
      EXPECT_THROW(world.broadcast_tensors({}, 0, throwing), std::bad_alloc);
      expect_error(invalid, "the allocator's memory for the tensor \"hidden\"",
                   [&] { world.recv_tensors(0, [](const TensorSpec&) { return nullptr; }); });
      batch.expect_equal(world.recv_tensors(0));
    } else {
      batch.expect_equal(world.broadcast_tensors(batch.tensors, 0));
    }
    for (int left = world.rank() == 0 ? 2 : 0; left > 0; --left) world.send_tensors(batch.tensors, 1);
    expect_working(world);
  });
}

class Mesh : public OnBackend {};
INSTANTIATE_TEST_SUITE_P(On, Mesh, ::testing::Values("shm", "auto"), backend_of);

TEST_P(Mesh, TheLastAxisIsInnermost) {
  on_ranks(8, [](GroupCoordinator& world) {
    ProcessMesh mesh(world, {{"dp", 2}, {"pp", 2}, {"tp", 2}});
    const int rank = world.rank();
    for (const auto& [axis, bit] : std::map<std::string, int>{{"dp", 4}, {"pp", 2}, {"tp", 1}}) {
      GroupCoordinator group = mesh.group(axis);
      EXPECT_EQ(group.name(), axis);
      EXPECT_THAT(group.ranks(), ElementsAre(rank & ~bit, rank | bit));
      EXPECT_EQ(mesh.coordinate(axis), rank / bit % 2);
      expect_working(group);
    }
    GroupCoordinator stage = rank % 2 == 0 ? mesh.make_group({"dp", "tp"}) : mesh.make_group({"tp", "dp"});
    const int first = rank & 2;
    EXPECT_THAT(stage.ranks(), ElementsAre(first, first + 1, first + 4, first + 5));
    EXPECT_EQ(stage.name(), "dp+tp");
    expect_working(stage);
  });
}

TEST_P(Mesh, CoversAChildWithUnequalAxes) {
  on_ranks(6, [](GroupCoordinator& world) {
    const GroupCoordinator parent = child_of(world, {{5, 4, 3, 2, 1, 0}});
    const ProcessMesh mesh(parent, {{"dp", 2}, {"one", 1}, {"tp", 3}},
                           {.name = "draft", .cpu_backend = BackendKind::tcp});
    // Only some ranks ask, which takes no other.
    if (world.rank() != 4) return;
    EXPECT_THAT(mesh.group("tp").ranks(), ElementsAre(5, 4, 3));
    EXPECT_THAT(mesh.group("dp").ranks(), ElementsAre(4, 1));
    EXPECT_THAT(mesh.group("one").ranks(), ElementsAre(4));
    EXPECT_EQ(mesh.group("dp").name(), "draft/dp");
    EXPECT_EQ(mesh.group("dp").cpu_group().backend_name(), "tcp");
    EXPECT_EQ(mesh.axes().back().size, 3);
  });
}

TEST_P(Mesh, MistakesGiveAllTheSameErrorAndHarmNothing) {
  on_ranks(4, [](GroupCoordinator& world) {
    using Axes = std::vector<MeshAxis>;
    const auto refused = [&](ErrorCode code, const Axes& axes, const char* text) {
      return expect_error(code, text, [&] { const ProcessMesh mesh(world, axes); });
    };
    refused(invalid, {{"dp", 2}, {"tp", 3}}, "multiply to 6, but must multiply to the group's size, 4");
    refused(invalid, {{"a", 4}, {"b", 641}, {"c", 6'700'417}}, "multiply to 17179869188");
    refused(invalid, {{"dp", -2}, {"tp", -2}}, "has size -2");
    refused(invalid, {{"dp", 2}, {"dp", 2}}, "\"dp\" twice");
    refused(invalid, {{"", 4}}, "no name");
    refused(invalid, {}, "no axes");
    const Axes square = {{"dp", 2}, {"tp", 2}};
    for (const Axes& other : {Axes{{"tp", 2}, {"dp", 2}}, Axes{{"dp", 1}, {"tp", 4}}, Axes{{"dp", 3}}}) {
      const Error error = refused(violation, world.rank() == 3 ? other : square, R"({"dp"=2, "tp"=2})");
      EXPECT_THAT(error.culprits(), ElementsAre(3));
    }

    ProcessMesh mesh(world, square);
    expect_error(invalid, R"("pp" is not an axis of the mesh {"dp"=2, "tp"=2})", [&] { mesh.group("pp"); });
    expect_error(invalid, "not an axis", [&] { mesh.make_group({"dp", "pp"}); });
    expect_error(invalid, "twice", [&] { mesh.make_group({"dp", "dp"}); });
    expect_error(invalid, "no axes", [&] { mesh.make_group({}); });
    expect_error(violation, "\"pp\"", [&] { mesh.make_group({world.rank() == 0 ? "pp" : "dp"}); });
    GroupCoordinator all = mesh.make_group({"dp", "tp"});
    EXPECT_EQ(all.ranks(), world.ranks());
    expect_working(all);
  });
}

}  // namespace
}  // namespace collectives::test
