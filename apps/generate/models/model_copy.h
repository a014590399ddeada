// What a rank without the model keeps of it, in the user's cache:
//
//   collectives/models-v1/NAME-PLACE/IDENTITY/FILE
//
// PLACE is a hash of the model's path on the first host, and IDENTITY one of its Manifest. The settings are
// whole files, and the weights are PartialFiles.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "models/files/partial_file.h"
#include "models/llama_files.h"

namespace collectives::detail {

/// What the first rank says of its model. Any change to the files changes it.
struct Manifest {
  struct WeightFile {
    std::uint64_t size = 0;
    std::uint64_t stamp = 0;
    /// What is read before any layer is loaded.
    std::vector<ByteRange> headers;
  };

  static Manifest of(const LlamaFiles& model, Progress& progress);
  /// Refuses a file name that is not a plain one.
  static Manifest from_bytes(std::string_view bytes);
  std::string to_bytes() const;

  /// On the first host.
  std::string path;
  /// Empty if the model is a folder.
  std::string gguf_name;
  std::uint64_t fingerprint = 0;
  /// By name, with their content.
  std::map<std::string, std::string> settings;
  std::map<std::string, WeightFile> weights;
};

/// Bytes that a rank needs, by the file that is to hold them.
using WantedBytes = std::map<const PartialFile*, std::vector<ByteRange>>;

class ModelCopy {
 public:
  /// Creates what is not there yet, and removes the copies of what was at that path before.
  explicit ModelCopy(const Manifest& manifest);

  const WantedBytes& headers() const noexcept { return headers_; }
  /// Once the headers have come. The result may outlive this.
  LlamaFiles open() const;

 private:
  std::filesystem::path path_;
  std::uint64_t fingerprint_;
  std::map<std::string, std::shared_ptr<const PartialFile>> files_;
  WantedBytes headers_;
};

}  // namespace collectives::detail
