#include "models/files/weight_files.h"

#include <algorithm>

#include "base/errors.h"
#include "base/text.h"
#include "models/files/gguf.h"
#include "models/files/safetensors.h"

namespace collectives::detail {

WeightFiles::WeightFiles(const std::filesystem::path& model, const FileOpener& open) {
  if (is_gguf(model)) {
    path_ = model;
    settings_ = "the metadata";
    entries_ = read_gguf_tensors(model, open);
  } else if (is_present(model / single_weights_name)) {
    // Where both exist, transformers takes the single file too.
    path_ = model / single_weights_name;
    entries_ = read_safetensors_header(open(path_));
  } else if (is_present(model / weights_index_name)) {
    path_ = model / weights_index_name;
    entries_ = read_safetensors_shards(path_, open);
  } else {
    throw_invalid("{}: it has neither {} nor {}; weights must be in the safetensors format, or a GGUF file",
                  model.string(), single_weights_name, weights_index_name);
  }
}

StoredTensor WeightFiles::get(const std::string& name, std::initializer_list<std::size_t> shape) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) {
    throw_invalid("{}: it lacks {}, which {} calls for", path_, quote_briefly(name), settings_);
  }
  const TensorEntry& entry = found->second;
  const TensorType* const type = TensorType::named(entry.dtype);
  if (type == nullptr || (type->quantization && shape.size() != 2)) {
    throw_invalid("{}: the dtype of {} is {}, but only F32, F16 and BF16 are supported{}", entry.file->path(),
                  quote_briefly(name), entry.dtype, type != nullptr ? " for a vector" : "");
  }
  if (!std::ranges::equal(entry.shape, shape)) {
    throw_invalid("{}: the shape of {} is [{}], but {} calls for [{}]", entry.file->path(),
                  quote_briefly(name), fmt::join(slice(std::span(entry.shape), 0, 16), ", "), settings_,
                  fmt::join(std::span(shape), ", "));
  }
  const std::size_t rows = entry.shape.empty() ? 1 : entry.shape[0];
  return {.file = entry.file,
          .name = name,
          .type = type->type,
          .offset = entry.begin,
          .rows = rows,
          .row_bytes = rows == 0 ? 0 : (entry.end - entry.begin) / rows,
          .quantization = type->quantization};
}

}  // namespace collectives::detail
