// A model's settings in GGUF's metadata. docs/models.md lists the keys.
#pragma once

#include "models/files/gguf.h"
#include "models/files/model_config.h"
#include "models/files/weight_files.h"

namespace collectives::detail {

/// The divisors of the rotary frequencies, which is how a GGUF file states Llama 3's scaling.
inline constexpr const char* rotary_divisors_name = "rope_freqs.weight";

/// Refuses an architecture or an option that is not supported, without a look at the tensors.
void check_gguf_architecture(const GgufFile& file);

/// Some settings show only in which tensors there are. Throws invalid_argument naming the file and the key.
ModelConfig read_gguf_config(const GgufFile& file, const WeightFiles& weights);

}  // namespace collectives::detail
