// The contract's test suite. The project's own programs instantiate the three fixtures below with their
// layouts, and user_layouts.cc does so for <collectives/conformance.h>.
#pragma once

#include <collectives/testing.h>

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <ostream>
#include <source_location>
#include <string>
#include <vector>

#include "testing/conformance/reference.h"

namespace collectives::test {

/// The only way in which the suite reaches the buffers that it passes to a group.
class Memory {
 public:
  virtual ~Memory() = default;

  virtual Device device() const = 0;
  /// What every call on this memory passes.
  virtual CallOptions options() const = 0;
  /// Aligned for any element.
  virtual std::shared_ptr<std::byte> allocate(std::size_t bytes) = 0;
  /// Calls made afterwards see the data.
  virtual void upload(std::byte* to, ByteView from) = 0;
  /// Sees what the calls made before it wrote.
  virtual Bytes download(const std::byte* from, std::size_t bytes) = 0;
};

std::unique_ptr<Memory> make_cpu_memory(GroupCoordinator& world);

/// Where the contract lets groups differ. The defaults describe a CPU group.
struct Traits {
  /// Any tag is allowed, and isend and irecv progress on their own, in any order.
  bool has_tags = true;
  bool has_bitwise = true;
  /// The CPU backends' rules hold: accumulation in float32, true division, NaN in min and max, and the
  /// same bits in every run.
  bool has_cpu_precision = true;
  /// The library's own kernels can run on the group's memory.
  bool has_kernels = true;
};

/// One way to set up a job.
struct Layout {
  enum class Group { coordinator, cpu_group, device_group };

  std::string name;
  /// For each rank, the host that the backend sees it on.
  std::vector<int> hosts;
  /// What backend_name() must be. If it is empty, that is what the options ask for.
  std::string backend;
  std::function<std::map<std::string, std::string>(int rank)> environment{};
  GroupOptions options{};
  Group group = Group::coordinator;
  std::function<std::unique_ptr<Memory>(GroupCoordinator& world)> memory = make_cpu_memory;
  Traits traits{};
  /// Says why this machine cannot run the layout, or returns "".
  std::function<std::string()> obstacle{};
  /// Takes the place of `options`, and is called for each world that a rank joins.
  std::function<GroupOptions()> make_options{};

  int ranks() const { return static_cast<int>(hosts.size()); }
};

inline std::ostream& operator<<(std::ostream& stream, const Layout& layout) {
  return stream << layout.name << "_" << layout.ranks();
}

/// What a test body gets in each process.
struct Rank {
  explicit Rank(const Layout& job);

  const Layout& layout;
  GroupOptions world_options;
  GroupCoordinator world;  ///< For the test's own bookkeeping, on CPU buffers.
  Communicator group;      ///< The group under test.
  std::unique_ptr<Memory> memory;
  CallOptions options;
  int rank;
  int size;
};

/// Elements in a rank's Memory, between guard bytes, at an address with no more than their own alignment.
class Array {
 public:
  Array(const Rank& self, DataType type, ByteView contents);

  Buffer buffer() const { return part(0, count_); }
  Buffer part(std::size_t first, std::size_t count) const;
  /// Also fails the test if a guard byte has changed.
  Bytes read() const;

 private:
  Memory* memory_;
  DataType type_;
  std::size_t count_;
  std::shared_ptr<std::byte> allocation_;
  std::byte* data_;
};

class LayoutTest : public ::testing::TestWithParam<Layout> {
 protected:
  void SetUp() override;
  static void on_every_rank(const std::function<void(Rank&)>& body,
                            std::source_location caller = std::source_location::current());
};

/// Operations, transfers, Work and bad input.
class Conformance : public LayoutTest {};
/// Rounding, NaN and the sameness of bits.
class Numerics : public LayoutTest {};
/// Counts beyond 32 bits. Each rank takes over 2 GiB, so it runs only with COLLECTIVES_LARGE_TESTS=1.
class LargeCounts : public LayoutTest {};

}  // namespace collectives::test
