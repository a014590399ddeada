// Which files make a GGUF model.
#include <algorithm>

#include "base/errors.h"
#include "base/text.h"
#include "models/files/gguf.h"

namespace collectives::detail {
namespace {

/// The format counts parts in 16 bits.
constexpr std::int64_t most_gguf_parts = 65535;

std::string gguf_part_ending(std::int64_t number, std::int64_t count) {
  return fmt::format("-{:05}-of-{:05}.gguf", number, count);
}

struct PartName {
  std::string stem;
  std::int64_t number = 0;
  std::int64_t count = 0;
};

std::optional<PartName> parse_part_name(const std::string& name) {
  const std::size_t ending_bytes = gguf_part_ending(1, 1).size();
  if (name.size() < ending_bytes) return std::nullopt;
  const std::string ending = name.substr(name.size() - ending_bytes);
  PartName part{.stem = name.substr(0, name.size() - ending_bytes),
                .number = parse_integer(ending.substr(1, 5)).value_or(0),
                .count = parse_integer(ending.substr(10, 5)).value_or(0)};
  if (part.number < 1 || part.number > part.count || part.count > most_gguf_parts) return std::nullopt;
  if (ending != gguf_part_ending(part.number, part.count)) return std::nullopt;
  return part;
}

}  // namespace

bool is_gguf(const std::filesystem::path& model) {
  std::error_code ignored;
  if (std::filesystem::is_directory(model, ignored)) return false;
  return model.extension() == ".gguf" || std::filesystem::exists(model, ignored);
}

std::vector<std::string> gguf_part_names(const std::string& name) {
  const std::optional<PartName> part = parse_part_name(name);
  if (!part) return {name};
  std::vector<std::string> names;
  for (std::int64_t number = 1; number <= part->count; ++number) {
    names.push_back(part->stem + gguf_part_ending(number, part->count));
  }
  return names;
}

std::vector<std::string> gguf_models_among(const std::vector<std::string>& names) {
  std::vector<std::string> models;
  for (const std::string& name : names) {
    // Beside a model there may be its encoder of images, and the statistics that it was quantised with.
    const std::string own = std::filesystem::path(name).filename();
    if (!own.ends_with(".gguf") || own.starts_with("mmproj") || own.starts_with("imatrix") ||
        own.ends_with("imatrix.gguf")) {
      continue;
    }
    if (const std::optional<PartName> part = parse_part_name(name); !part || part->number == 1) {
      models.push_back(name);
    }
  }
  std::ranges::sort(models);
  return models;
}

TensorEntries read_gguf_tensors(const std::filesystem::path& path, const FileOpener& open) {
  const GgufFile first(open(path));
  TensorEntries tensors = first.tensors();
  // Merging the parts leaves a count of 0.
  const JsonField count_field = first["split.count"];
  const std::int64_t count = count_field ? count_field.integer(0, most_gguf_parts) : 1;
  if (count <= 1) return tensors;

  const std::vector<std::string> names = gguf_part_names(path.filename());
  if (std::ssize(names) != count || names.front() != path.filename()) {
    count_field.reject("the file's name does not end in {}", gguf_part_ending(1, count));
  }
  const auto check_place = [&](const GgufFile& part, std::int64_t index) {
    if (part["split.no"].integer(0, most_gguf_parts) != index)
      part["split.no"].reject("it must be {}", index);
    if (part["split.count"].integer(0, most_gguf_parts) != count) {
      part["split.count"].reject("it must be {}", count);
    }
  };
  check_place(first, 0);
  for (std::int64_t index = 1; index < count; ++index) {
    const GgufFile part(open(path.parent_path() / names[index]));
    check_place(part, index);
    for (const auto& tensor : part.tensors()) {
      if (const auto [held, is_new] = tensors.insert(tensor); !is_new) {
        throw_invalid("{}: tensor {} is also in {}", part.path(), quote_briefly(tensor.first),
                      held->second.file->path());
      }
    }
  }
  const JsonField total = first["split.tensors.count"];
  if (total && total.integer(0, INT32_MAX) != std::ssize(tensors)) {
    total.reject("the parts hold {}", tensors.size());
  }
  return tensors;
}

}  // namespace collectives::detail
