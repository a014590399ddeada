#include "models/model_copy.h"

#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "base/errors.h"
#include "base/hash.h"
#include "base/wire.h"
#include "models/files/gguf.h"
#include "models/files/hub_cache.h"
#include "models/files/safetensors.h"
#include "models/files/unicode.h"

namespace collectives::detail {
namespace {

/// Far over any real file, and far from overflowing.
constexpr std::uint64_t largest_copied_file = std::uint64_t{1} << 50;

std::string checked_file_name(std::string name) {
  if (name.empty() || name == "." || name == ".." ||
      name.find_first_of(std::string_view("/\0", 2)) != std::string::npos) {
    throw_invalid("the first rank names a file {}, which is not a plain name", quote_briefly(name));
  }
  return name;
}

void make_private_folder(const std::filesystem::path& folder) {
  if (::mkdir(folder.c_str(), 0700) != 0 && errno != EEXIST) {
    throw_errno(fmt::format("create {} (XDG_CACHE_HOME chooses another cache)", folder.string()));
  }
  struct stat status{};
  if (::stat(folder.c_str(), &status) != 0) throw_errno("examine " + folder.string());
  if (status.st_uid != ::geteuid()) {
    throw_invalid("{} belongs to another user; XDG_CACHE_HOME chooses another cache", folder.string());
  }
  if ((status.st_mode & 077) != 0 && ::chmod(folder.c_str(), 0700) != 0)
    throw_errno("protect " + folder.string());
}

/// Hosts that write one file over a network do not see each other's bytes in order, so there each has its own
/// copy. On a local disk the name is left out, since a container gets a new one each time.
std::string sharing_host(const std::filesystem::path& folder) {
  constexpr std::uint32_t zfs_magic = 0x2FC12FC1;
  constexpr auto local =
      std::to_array<std::uint32_t>({EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC, F2FS_SUPER_MAGIC,
                                    TMPFS_MAGIC, OVERLAYFS_SUPER_MAGIC, zfs_magic});
  struct statfs disk{};
  if (::statfs(folder.c_str(), &disk) == 0 &&
      std::ranges::count(local, static_cast<std::uint32_t>(disk.f_type)) > 0)
    return {};
  utsname names{};
  ::uname(&names);
  return names.nodename;
}

std::filesystem::path make_copy_folder(const Manifest& manifest) {
  const std::filesystem::path root = model_copies_folder();
  if (root.empty()) throw_invalid("there is no cache to hold this rank's layers: set HOME or XDG_CACHE_HOME");
  std::error_code ignored;
  std::filesystem::create_directories(root.parent_path(), ignored);  // the next line reports a failure
  make_private_folder(root);

  std::string name = std::filesystem::path(manifest.path).filename().string().substr(0, 100);
  std::ranges::replace_if(name, std::not_fn(is_name_character), '_');
  const std::filesystem::path place =
      root / fmt::format("{}-{:016x}", name, hash_text(manifest.path, hash_text(sharing_host(root))));
  std::filesystem::path folder = place / fmt::format("{:016x}", hash_text(manifest.to_bytes()));
  make_private_folder(place);
  make_private_folder(folder);
  // A job that still uses an older copy has its files open.
  for (const auto& entry : std::filesystem::directory_iterator(place, ignored)) {
    if (entry.path() != folder) std::filesystem::remove_all(entry.path(), ignored);
  }
  return folder;
}

}  // namespace

Manifest Manifest::of(const LlamaFiles& model, Progress& progress) {
  const bool is_one_file = is_gguf(model.path);
  Manifest manifest;
  const std::filesystem::path whole = std::filesystem::absolute(model.path).lexically_normal();
  manifest.path = whole.has_filename() ? whole : whole.parent_path();
  manifest.gguf_name = is_one_file ? whole.filename() : "";
  manifest.fingerprint = model.fingerprint(progress);
  for (const std::string name : {"config.json", generation_config_name, weights_index_name}) {
    const bool is_unused =
        is_one_file || (name == weights_index_name && is_present(model.path / single_weights_name));
    if (is_unused || !is_present(model.path / name)) continue;
    const InputFile file(model.path / name);
    manifest.settings[name] = file.read_text(0, file.size());
  }

  std::map<const InputFile*, std::uint64_t> first_tensors;
  for (const StoredTensor& tensor : model.tensors()) {
    std::uint64_t& first = first_tensors.try_emplace(tensor.file.get(), tensor.offset).first->second;
    first = std::min(first, tensor.offset);
  }
  for (const auto& [name, file] : model.files) {
    WeightFile& listed = manifest.weights[name] = {file->size(), file->stamp(), {}};
    listed.headers.push_back({0, first_tensors.try_emplace(file.get(), file->size()).first->second});
    if (const StoredTensor& divisors = model.rotary_divisors; divisors.file == file) {
      listed.headers.push_back({divisors.offset, divisors.offset + divisors.size_bytes()});
    }
  }
  return manifest;
}

std::string Manifest::to_bytes() const {
  std::string bytes = encode(path, gguf_name, fingerprint, settings.size());
  for (const auto& [name, content] : settings) bytes += encode(name, content);
  for (const auto& [name, file] : weights) bytes += encode(name, file.size, file.stamp, file.headers);
  return bytes;
}

Manifest Manifest::from_bytes(std::string_view bytes) {
  WireReader reader(bytes);
  Manifest manifest;
  manifest.path = reader.get<std::string>();
  manifest.gguf_name = reader.get<std::string>();
  if (!manifest.gguf_name.empty()) checked_file_name(manifest.gguf_name);
  manifest.fingerprint = reader.get<std::uint64_t>();
  for (auto left = reader.get<std::size_t>(); left > 0; --left) {
    const std::string name = checked_file_name(reader.get<std::string>());
    manifest.settings[name] = reader.get<std::string>();
  }
  while (!reader.done()) {
    const std::string name = checked_file_name(reader.get<std::string>());
    const WeightFile& file = manifest.weights[name] = {
        reader.get<std::uint64_t>(), reader.get<std::uint64_t>(), reader.get<std::vector<ByteRange>>()};
    if (file.size > largest_copied_file) {
      throw_invalid("the first rank says that {} has {} bytes", quote_briefly(name), file.size);
    }
  }
  return manifest;
}

ModelCopy::ModelCopy(const Manifest& manifest) : fingerprint_(manifest.fingerprint) {
  const std::filesystem::path folder = make_copy_folder(manifest);
  path_ = manifest.gguf_name.empty() ? folder : folder / manifest.gguf_name;
  // These are written anew each time, so a crash cannot have left them damaged.
  for (const auto& setting : manifest.settings) {
    replace_atomically(folder / setting.first, folder, [&](const auto& draft) {
      write_at(open_for_update(draft), draft, 0, setting.second);
    });
  }
  for (const auto& [name, listed] : manifest.weights) {
    const auto& file = files_[name] = std::make_shared<PartialFile>(folder / name, listed.size, listed.stamp);
    headers_[file.get()] = listed.headers;
  }
}

LlamaFiles ModelCopy::open() const {
  LlamaFiles model(path_, [this](const std::filesystem::path& path) -> std::shared_ptr<const InputFile> {
    const auto found = files_.find(path.filename());
    if (found == files_.end()) throw_invalid("{}: the first rank has no such file", path.string());
    return found->second;
  });
  model.original_fingerprint = fingerprint_;
  return model;
}

}  // namespace collectives::detail
