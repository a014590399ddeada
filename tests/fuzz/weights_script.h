// Turns arbitrary bytes into a folder of weights, and checks what the reader makes of it.
#pragma once

#include <filesystem>
#include <string_view>

namespace collectives::detail {

/// The first byte says whether the rest is a whole file, or edits to a good header or index, which get
/// further. Returns whether the reader took the folder. Throws if it took a bad one, or refused one with
/// anything but invalid_argument naming a file.
bool run_weights_script(std::string_view script, const std::filesystem::path& folder);

}  // namespace collectives::detail
