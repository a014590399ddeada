// A save, beside a memcpy of the same bytes and beside writing them to disk.
#include <collectives/checkpoint.h>
#include <collectives/collectives.h>
#include <unistd.h>

#include <array>
#include <numeric>

#include "base/errors.h"
#include "base/memory.h"
#include "base/pages.h"
#include "base/text.h"
#include "modes.h"

namespace collectives::bench {
namespace {

void write_and_sync(const detail::Fd& file, detail::Bytes bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(file.get(), bytes.data(), bytes.size());
    if (written < 0) detail::throw_errno("write the state to a file");
    bytes = bytes.subspan(static_cast<std::size_t>(written));
  }
  if (::fsync(file.get()) != 0) detail::throw_errno("sync a file");
}

detail::Fd make_nameless_file(const std::string& folder) {
  std::string path = folder + "/checkpoint_bench.XXXXXX";
  const int descriptor = ::mkstemp(path.data());
  if (descriptor < 0) detail::throw_errno("make a file in " + detail::quote(folder));
  ::unlink(path.c_str());
  return detail::Fd(descriptor);
}

class SaveBench {
 public:
  explicit SaveBench(std::size_t mib) : state_((mib << 20) / sizeof(std::uint64_t)) {
    fill(state_, group_.rank());
  }

  bool run(int rounds, const std::string& folder) {
    // In huge pages, like a checkpoint's memory, so that those are no advantage.
    const std::shared_ptr<void> copy = detail::HugePageArena().allocate(bytes().size());
    const auto copy_state = [&] { std::memcpy(copy.get(), state_.data(), bytes().size()); };
    copy_state();
    save_in_background(checkpoints_, first_stalls_);
    save_in_background(checkpoints_, second_stalls_);
    {
      checkpoint::Checkpointer prepared(group_);
      prepared.reserve({{"state", state_}});
      prepared.wait();
      save_in_background(prepared, reserved_stalls_);
    }
    for (int round = 0; round < rounds; ++round) {
      copies_.push_back(together(copy_state));
      totals_.push_back(save_in_background(checkpoints_, stalls_));
      saves_.push_back(together([&] { checkpoints_.save(++version_, {{"state", state_}}); }));
    }
    for (int round = 0; round < std::min(rounds, 3); ++round) {
      const detail::Fd file = make_nameless_file(folder);
      disks_.push_back(together([&] { write_and_sync(file, bytes()); }));
    }
    const bool restored = restore_last_rank();
    if (group_.is_first_rank()) print(folder, restored);
    return restored;
  }

 private:
  static void fill(std::vector<std::uint64_t>& state, int rank) {
    std::iota(state.begin(), state.end(), static_cast<std::uint64_t>(rank) << 40);
  }
  detail::Bytes bytes() const { return std::as_bytes(std::span(state_)); }

  /// From the first rank's start to the last one's end, since ranks that share a core do not start together.
  static double span_of(GroupCoordinator& group, detail::TimePoint start, detail::TimePoint end) {
    std::array<std::int64_t, 2> ticks = {-start.time_since_epoch().count(), end.time_since_epoch().count()};
    group.all_reduce(ticks, ReduceOp::max);
    return std::chrono::duration<double>(detail::Clock::duration(ticks[0] + ticks[1])).count();
  }

  double together(const std::function<void()>& work) { return together(group_, work); }
  static double together(GroupCoordinator& group, const std::function<void()>& work) {
    group.barrier();
    const detail::TimePoint start = detail::Clock::now();
    work();
    return span_of(group, start, detail::Clock::now());
  }

  /// Returns how long the whole save took.
  double save_in_background(checkpoint::Checkpointer& checkpoints, std::vector<double>& stalls) {
    detail::TimePoint start;
    detail::TimePoint released;
    const double total = together([&] {
      start = detail::Clock::now();
      checkpoints.save_in_background(++version_, {{"state", state_}});
      released = detail::Clock::now();
      checkpoints.wait();
    });
    stalls.push_back(span_of(group_, start, released));
    return total;
  }

  bool restore_last_rank() {
    const int lost = group_.size() - 1;
    std::vector<int> others(static_cast<std::size_t>(lost));
    std::iota(others.begin(), others.end(), 0);
    std::optional<GroupCoordinator> survivors = group_.split_group({others});
    if (!survivors) return true;
    std::optional<checkpoint::Restored> restored;
    restores_.push_back(together(*survivors, [&] { restored = checkpoints_.restore(*survivors); }));
    if (!group_.is_first_rank()) return true;
    fill(state_, lost);
    return std::memcmp(restored->inherited.at(lost).at("state").data(), state_.data(), bytes().size()) == 0;
  }

  void print(const std::string& folder, bool restored) {
    fmt::print(
        "Saving {} MiB on each of {} ranks at once, to bear the loss of 1, by {}\n{:<46}{:>10}{:>10}\n",
        bytes().size() >> 20, group_.size(), group_.cpu_group().backend_name(), "", "median ms", "worst ms");
    const auto row = [](std::string_view name, const std::vector<double>& times) {
      fmt::print("{:<46}{:>10.1f}{:>10.1f}\n", name, median(times) * 1e3, std::ranges::max(times) * 1e3);
    };
    row("memcpy", copies_);
    row("save_in_background(), the first", first_stalls_);
    row("  the first after reserve()", reserved_stalls_);
    row("  the second", second_stalls_);
    row("  from the third on", stalls_);
    row("  until wait() returns", totals_);
    row("save()", saves_);
    row("write and fsync in " + folder, disks_);
    row(restored ? "restore() of one lost rank" : "restore(): WRONG BYTES", restores_);
    fmt::print("stall / memcpy: {:.2f}\ndisk / save(): {:.2f}\n", median(stalls_) / median(copies_),
               median(disks_) / median(saves_));
  }

  GroupCoordinator group_ = init({.device = Device::cpu()});
  checkpoint::Checkpointer checkpoints_{group_};
  std::vector<std::uint64_t> state_;
  std::uint64_t version_ = 0;
  std::vector<double> copies_, first_stalls_, reserved_stalls_, second_stalls_, stalls_, totals_, saves_,
      disks_, restores_;
};

}  // namespace

bool measure_saves(std::size_t mib, int rounds, const std::string& folder) {
  return SaveBench(mib).run(rounds, folder);
}

}  // namespace collectives::bench
