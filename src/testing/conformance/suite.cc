#include "testing/conformance/suite.h"

#include <malloc.h>

namespace collectives::test {
namespace {

class CpuMemory : public Memory {
 public:
  Device device() const override { return Device::cpu(); }
  CallOptions options() const override { return {}; }
  std::shared_ptr<std::byte> allocate(std::size_t bytes) override {
    return {static_cast<std::byte*>(::operator new(bytes)), [](std::byte* data) { ::operator delete(data); }};
  }
  void upload(std::byte* to, ByteView from) override { copy_bytes(from, to); }
  Bytes download(const std::byte* from, std::size_t bytes) override { return {from, from + bytes}; }
};

Communicator group_under_test(GroupCoordinator& world, Layout::Group group) {
  if (group == Layout::Group::cpu_group) return world.cpu_group();
  if (group == Layout::Group::device_group) return world.device_group();
  return world;
}

GroupOptions options_for(const Layout& layout) {
  if (!layout.make_options) return layout.options;
  GroupOptions options = layout.make_options();
  if (!options.channels && options.cpu_backend.value_or(BackendKind::automatic) == BackendKind::automatic) {
    throw Error(ErrorCode::invalid_argument,
                "the options name no backend to test; set channels or cpu_backend");
  }
  if (!options.device) options.device = Device::cpu();
  return options;
}

std::string_view backend_wanted(const Rank& self) {
  const GroupOptions& options = self.world_options;
  if (!self.layout.backend.empty()) return self.layout.backend;
  return options.channels ? options.channels->name() : to_string(options.cpu_backend.value());
}

/// Wider than any vector, and an odd number of elements, which takes away any further alignment.
Bytes guard_for(DataType type) { return random_bytes(65 * size_of(type), 0); }

}  // namespace

std::unique_ptr<Memory> make_cpu_memory(GroupCoordinator& /*world*/) { return std::make_unique<CpuMemory>(); }

Rank::Rank(const Layout& job)
    : layout(job),
      world_options(options_for(job)),
      world(init(world_options)),
      group(group_under_test(world, job.group)),
      memory(job.memory(world)),
      options(memory->options()),
      rank(group.rank()),
      size(group.size()) {}

Array::Array(const Rank& self, DataType type, ByteView contents)
    : memory_(self.memory.get()), type_(type), count_(contents.size() / size_of(type)) {
  const Bytes guard = guard_for(type);
  allocation_ = memory_->allocate(contents.size() + 2 * guard.size());
  data_ = allocation_.get() + guard.size();
  memory_->upload(allocation_.get(), guard);
  memory_->upload(data_, contents);
  memory_->upload(data_ + contents.size(), guard);
}

Buffer Array::part(std::size_t first, std::size_t count) const {
  return {data_ + first * size_of(type_), count, type_, memory_->device()};
}

Bytes Array::read() const {
  const Bytes guard = guard_for(type_);
  const std::size_t bytes = count_ * size_of(type_);
  EXPECT_EQ(difference(type_, memory_->download(allocation_.get(), guard.size()), guard), "")
      << "in the guard before a buffer";
  EXPECT_EQ(difference(type_, memory_->download(data_ + bytes, guard.size()), guard), "")
      << "in the guard after a buffer";
  return memory_->download(data_, bytes);
}

void LayoutTest::SetUp() {
  const std::string obstacle = GetParam().obstacle ? GetParam().obstacle() : "";
  if (!obstacle.empty()) GTEST_SKIP() << obstacle;
}

void LayoutTest::on_every_rank(const std::function<void(Rank&)>& body, std::source_location caller) {
  const Layout& layout = GetParam();
  const auto run = [&] {
    // Otherwise each large buffer is a fresh mapping, and page faults take most of the suite's time.
    ::mallopt(M_MMAP_THRESHOLD, 32 << 20);
    ::mallopt(M_TRIM_THRESHOLD, 256 << 20);
    Rank self(layout);
    const bool on_device = layout.group == Layout::Group::device_group ||
                           (layout.group == Layout::Group::coordinator && self.memory->device().is_cuda());
    ASSERT_EQ((on_device ? self.world.device_group() : self.world.cpu_group()).backend_name(),
              backend_wanted(self));
    ASSERT_EQ(self.rank, testing::rank());
    ASSERT_EQ(self.size, layout.ranks());
    body(self);
  };
  testing::run_ranks(layout.ranks(), run,
                     {.timeout = std::chrono::minutes(4), .environment = layout.environment}, caller);
}

}  // namespace collectives::test
