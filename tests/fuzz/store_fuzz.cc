#include <cstddef>
#include <cstdint>

#include "fuzz/store_script.h"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer chooses the name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace collectives::detail;
  static const std::vector<std::string> seeds = seed_store_scripts();
  if (size == 0) return 0;
  // The first byte picks a well-formed opening, or none, so that the search needs no corpus to get deep.
  const std::size_t choice = data[0] % (seeds.size() + 1);
  std::string script = choice < seeds.size() ? seeds[choice] : std::string();
  run_store_script(script.append(reinterpret_cast<const char*>(data) + 1, size - 1));
  return 0;
}
