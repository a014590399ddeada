#include "call/validate.h"

#include <collectives/error.h>
#include <gtest/gtest.h>

#include <array>
#include <random>
#include <vector>

namespace collectives::detail {
namespace {

bool is_accepted(std::span<const Transfer> transfers) {
  try {
    validate_together(transfers, 1);
    return true;
  } catch (const Error&) {
    return false;
  }
}

TEST(ValidateTransfers, RefusesExactlyTheListsInWhichAReceiveSharesAByte) {
  std::mt19937 random(1);
  std::array<char, 40> memory{};
  for (int trial = 0; trial < 5000; ++trial) {
    std::array<int, 40> uses{};
    std::array<bool, 40> received{};
    std::vector<Transfer> transfers;
    for (auto left = random() % 6; left > 0; --left) {
      const std::size_t first = random() % 32;
      const std::span part = std::span(memory).subspan(first, random() % 8);
      const bool sends = random() % 2 == 0;
      transfers.push_back(sends ? Transfer::send(part, 0) : Transfer::recv(part, 0));
      for (std::size_t at = first; at < first + part.size(); ++at) {
        ++uses[at];
        received[at] |= !sends;
      }
    }
    bool shared = false;
    for (std::size_t at = 0; at < memory.size(); ++at) shared |= received[at] && uses[at] > 1;
    ASSERT_EQ(is_accepted(transfers), !shared) << "trial " << trial;
  }
}

TEST(ValidateTransfers, TakesMoreReceivesThanCouldBeComparedInPairs) {
  std::vector<char> memory(500'000);
  std::vector<Transfer> transfers;
  transfers.reserve(memory.size());
  for (char& byte : memory) transfers.push_back(Transfer::recv(std::span(&byte, 1), 0));
  EXPECT_TRUE(is_accepted(transfers));
}

}  // namespace
}  // namespace collectives::detail
