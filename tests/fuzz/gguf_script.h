// Turns arbitrary bytes into a GGUF file, and checks what its readers make of it.
#pragma once

#include <filesystem>
#include <string_view>

namespace collectives::detail {

/// The first byte says whether the rest is a whole file, or edits to the header of a good one with either
/// kind of tokenizer, which get further. Returns whether the readers took the file. Throws if they took a bad
/// one, or refused one with anything but invalid_argument naming the file.
bool run_gguf_script(std::string_view script, const std::filesystem::path& folder);

}  // namespace collectives::detail
