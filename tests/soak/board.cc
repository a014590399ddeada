#include "soak/board.h"

#include <sys/mman.h>

#include <csignal>

#include "base/errors.h"

namespace collectives::soak {

std::shared_ptr<Board> Board::map(int descriptor) {
  void* const memory = ::mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (memory == MAP_FAILED) detail::throw_errno("map the board");
  return {static_cast<Board*>(memory), [](Board* board) { ::munmap(board, sizeof *board); }};
}

void Board::strike(Seat& seat, int signal) {
  seat.suspect_in = fault.load();
  seat.signal = signal == SIGCONT ? 0 : signal;
  disturbed_at = Clock::now();
  if (seat.pid != 0 && !seat.has_ended) ::kill(seat.pid, signal);
}

std::uint64_t Board::successor_of(std::uint64_t group, std::uint64_t proposed) {
  for (Succession& entry : successions) {
    std::uint64_t from = 0;
    if (!entry.from.compare_exchange_strong(from, group) && from != group) continue;
    std::uint64_t to = 0;
    return entry.to.compare_exchange_strong(to, proposed) ? proposed : to;
  }
  detail::throw_error(ErrorCode::system, "the board has no room for another group");
}

}  // namespace collectives::soak
