#pragma once

#include <random>
#include <string>

namespace collectives::detail {

/// `bytes` with a few changed or cut out. Small values are likelier, since kinds and lengths are small.
inline std::string mutate(std::string bytes, std::mt19937& random) {
  for (auto edits = 1 + random() % 4; edits > 0 && !bytes.empty(); --edits) {
    const std::size_t place = random() % bytes.size();
    if (random() % 8 == 0) {
      bytes.erase(place, 1 + random() % 4);
    } else {
      bytes[place] = static_cast<char>(random() % 2 == 0 ? random() : random() % 6);
    }
  }
  return bytes;
}

}  // namespace collectives::detail
