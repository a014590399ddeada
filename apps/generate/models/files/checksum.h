#pragma once

#include <string>

#include "models/files/input_file.h"

namespace collectives::detail {

/// The Hub names a large file by its SHA-256, and a small one by the SHA-1 that Git gives it.
enum class ChecksumKind { sha256, git_blob };

/// In lower-case hexadecimal.
std::string checksum_of(const InputFile& file, ChecksumKind kind);

}  // namespace collectives::detail
