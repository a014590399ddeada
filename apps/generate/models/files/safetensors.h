// A model's weights: model.safetensors, or the shards that model.safetensors.index.json lists.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>

#include "models/files/stored_tensor.h"

namespace collectives::detail {

inline constexpr const char* single_weights_name = "model.safetensors";
inline constexpr const char* weights_index_name = "model.safetensors.index.json";

/// Checks that the tensors fill the rest of the file exactly.
TensorEntries read_safetensors_header(const std::shared_ptr<const InputFile>& file);
/// From tensor names to the plain file names of their shards.
std::map<std::string, std::string> read_weights_index(const std::filesystem::path& path);
/// Checks that each shard holds what the index says.
TensorEntries read_safetensors_shards(const std::filesystem::path& index_path, const FileOpener& open);

}  // namespace collectives::detail
