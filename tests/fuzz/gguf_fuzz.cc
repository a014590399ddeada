#include <cstddef>
#include <cstdint>

#include "fuzz/gguf_script.h"
#include "models/tiny_model.h"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer chooses the name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const collectives::detail::Scratch folder;
  collectives::detail::run_gguf_script({reinterpret_cast<const char*>(data), size}, folder.path());
  return 0;
}
