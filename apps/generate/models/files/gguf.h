// The GGUF container, versions 2 and 3: metadata, a table of tensors, and their bytes.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "models/files/json_file.h"
#include "models/files/stored_tensor.h"

namespace collectives::detail {

/// Longer texts in the metadata are cut to this length. It is over the limit on a chat template.
inline constexpr std::size_t most_gguf_text_bytes = (1 << 20) + 1;

/// Whether a model is one file, whatever its name, rather than a folder.
bool is_gguf(const std::filesystem::path& model);
bool starts_as_gguf(const InputFile& file);

/// All the names, in order, if `name` ends like -00002-of-00003.gguf, and otherwise just that one.
std::vector<std::string> gguf_part_names(const std::string& name);
/// Of some files, those that are a GGUF model or the first part of one.
std::vector<std::string> gguf_models_among(const std::vector<std::string>& names);

/// One file's header. Every error is invalid_argument, and names the file and the key or tensor.
class GgufFile {
 public:
  /// Checks that the tensors are of supported types, lie in the file, and do not overlap.
  explicit GgufFile(std::shared_ptr<const InputFile> file);

  const std::string& path() const noexcept { return file_->path(); }
  /// `key` must outlive the result. An array stays on disk, and is an empty list here.
  JsonField operator[](std::string_view key) const { return JsonField(*metadata_)[key]; }
  /// Reads an array's elements one at a time.
  void visit(std::string_view key, const std::function<void(const JsonField&)>& visitor) const;
  std::size_t length_of(std::string_view key) const { return array_of(key).length; }

  const TensorEntries& tensors() const noexcept { return tensors_; }

 private:
  class Reader;
  struct Array {
    const JsonNode* node = nullptr;
    std::uint32_t type = 0;
    std::uint64_t length = 0;
    std::uint64_t offset = 0;
  };

  void read_metadata(Reader& reader, std::uint64_t count);
  void read_tensors(Reader& reader, std::uint64_t count);
  const Array& array_of(std::string_view key) const;

  std::shared_ptr<const InputFile> file_;
  std::unique_ptr<JsonNode> metadata_;
  std::map<std::string_view, Array> arrays_;
  TensorEntries tensors_;
};

/// Those of the file and, if it is the first part of a split model, of the other parts.
TensorEntries read_gguf_tensors(const std::filesystem::path& path, const FileOpener& open);

}  // namespace collectives::detail
