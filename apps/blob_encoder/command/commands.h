#pragma once

#include "command/options.h"
#include "devices/workers.h"

namespace blob {

void run_encode(const Options& options);
void run_decode(const Options& options);

/// Writes "blob_encoder: <text>" to stderr.
void say(const std::string& text);
/// `local_rank` chooses among the GPUs if the options do not.
Devices open_devices(const Options& options, int local_rank, Workers& workers, Progress& progress);
/// Throws invalid_argument if writing `output` would replace one of the inputs or setup files.
void refuse_overwriting(const Options& options, std::span<const std::filesystem::path> outputs);

}  // namespace blob
