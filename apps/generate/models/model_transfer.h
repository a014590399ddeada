// Gives ranks that lack the model's files their own layers, from the first rank.
#pragma once

#include <collectives/group.h>

#include <optional>
#include <span>
#include <string>

#include "models/llama_files.h"

namespace collectives::detail {

/// A collective. The first rank, and any other that has opened the model, passes it as `own` and gets
/// nothing. The rest get the model that `name` stands for on their host, if it is there whole, and otherwise
/// a copy of the first rank's, whose tensors can be read once fetch_tensors() has brought them. Nothing is
/// downloaded.
std::optional<LlamaFiles> share_model(GroupCoordinator& group, const LlamaFiles* own,
                                      const std::string& name);

/// A collective, in which each rank names the tensors of its model that it is about to read. The first rank
/// sends what their copies lack. That may take any time, and it fails as fail_together() does.
void fetch_tensors(GroupCoordinator& group, const LlamaFiles& model, std::span<const StoredTensor> tensors);

}  // namespace collectives::detail
