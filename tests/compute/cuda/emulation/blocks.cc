#include "compute/cuda/emulation/blocks.h"

#include <array>
#include <boost/context/fiber.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>
#include <mutex>

#include "gpu/stand_in/device.h"

namespace emulation {
namespace {

using boost::context::fiber;

constexpr std::size_t stack_bytes = std::size_t{128} << 10;

enum class Stop { warp_barrier, block_barrier, finished };

struct Thread {
  fiber own;
  fiber scheduler;
  Stop stop = Stop::finished;
  unsigned exchanges = 0;
};

struct Multiprocessor {
  std::mutex mutex;
  std::array<Thread, most_threads> threads;
  const std::function<void()>* body = nullptr;
  unsigned blocks_run = 0;
};

/// It is never destroyed, since its fibers never end.
Multiprocessor& multiprocessor() {
  static auto* const instance = new Multiprocessor;
  return *instance;
}

void stop_at(Stop stop) {
  Thread& self = multiprocessor().threads[threadIdx.x];
  self.stop = stop;
  self.scheduler = std::move(self.scheduler).resume();
}

Stop advance_thread(unsigned number) {
  Thread& thread = multiprocessor().threads[number];
  if (!thread.own) {
    thread.own = fiber(std::allocator_arg, boost::context::protected_fixedsize_stack(stack_bytes),
                       [&thread](fiber&& scheduler) -> fiber {
                         thread.scheduler = std::move(scheduler);
                         for (;;) {
                           thread.exchanges = 0;
                           (*multiprocessor().body)();
                           stop_at(Stop::finished);
                         }
                       });
  }
  threadIdx = {number, 0, 0};
  thread.own = std::move(thread.own).resume();
  return thread.stop;
}

/// Advances members 0 to count - 1, which must all stop at the same kind of place.
template <class Advance>
Stop advance_all(unsigned count, bool backwards, const Advance& advance) {
  const Stop stop = advance(backwards ? count - 1 : 0);
  for (unsigned at = 1; at < count; ++at) {
    if (advance(backwards ? count - 1 - at : at) != stop)
      stand_in::broken_rule("only some threads reach a barrier");
  }
  return stop;
}

void run_block(unsigned threads) {
  const unsigned order = multiprocessor().blocks_run++;
  const auto advance_warp = [order](unsigned warp) {
    const auto advance_lane = [warp](unsigned lane) { return advance_thread(warp * lanes + lane); };
    Stop stop = Stop::warp_barrier;
    while (stop == Stop::warp_barrier) stop = advance_all(lanes, (order & 2) != 0, advance_lane);
    return stop;
  };
  Stop stop = Stop::block_barrier;
  while (stop == Stop::block_barrier) stop = advance_all(threads / lanes, (order & 1) != 0, advance_warp);
}

}  // namespace

void run_blocks(dim3 blocks, unsigned threads, const std::function<void()>& thread) {
  if (threads == 0 || threads % lanes != 0 || threads > most_threads) {
    stand_in::broken_rule("a block must have from 1 to 32 whole warps");
  }
  const std::lock_guard lock(multiprocessor().mutex);
  multiprocessor().body = &thread;
  gridDim = blocks;
  blockDim = dim3(threads);
  const std::size_t count = std::size_t{blocks.x} * blocks.y * blocks.z;
  const bool backwards = multiprocessor().blocks_run % 3 == 0;
  for (std::size_t at = 0; at < count; ++at) {
    const std::size_t block = backwards ? count - 1 - at : at;
    blockIdx = {static_cast<unsigned>(block % blocks.x), static_cast<unsigned>(block / blocks.x % blocks.y),
                static_cast<unsigned>(block / blocks.x / blocks.y)};
    run_block(threads);
  }
}

void meet_block() { stop_at(Stop::block_barrier); }
void meet_warp() { stop_at(Stop::warp_barrier); }

unsigned next_slot() { return multiprocessor().threads[threadIdx.x].exchanges++ % 2; }

std::uint64_t exchange(std::uint64_t value, int distance) {
  return gather(value)[threadIdx.x % lanes ^ distance];
}

}  // namespace emulation
