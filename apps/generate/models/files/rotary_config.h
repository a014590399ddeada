// The rotary positions of config.json, and the ways of scaling them to a longer context.
#pragma once

#include "models/files/json_file.h"
#include "models/files/model_config.h"

namespace collectives::detail {

/// Sets the frequencies and the scale of a `config` that has its sizes. YaRN may also lengthen its context.
void read_rotary(const JsonField& root, ModelConfig& config);

}  // namespace collectives::detail
