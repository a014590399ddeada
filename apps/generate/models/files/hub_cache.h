// One model's part of the Hugging Face cache, laid out and locked as huggingface_hub does it:
//
//   models--OWNER--NAME/blobs/CHECKSUM           a whole, verified file
//   models--OWNER--NAME/snapshots/COMMIT/FILE    a link to its blob, or the file on a disk without links
//   models--OWNER--NAME/.no_exist/COMMIT/FILE    says that the commit has no such file
//   models--OWNER--NAME/refs/main                the last commit seen
//   .locks/models--OWNER--NAME/CHECKSUM.lock
//
// models--OWNER--NAME/.collectives-default-v1 is our own, and holds the path of a file.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "base/fd.h"
#include "models/files/hub_client.h"

namespace collectives::detail {

class HubCache {
 public:
  HubCache(const std::filesystem::path& cache, const std::string& model);

  std::optional<std::string> main_commit() const;
  void set_main_commit(const std::string& commit) const;

  /// The file that the model's bare name stood for when the Hub last listed them, or empty.
  std::string default_file() const;
  /// Does nothing in a read-only cache.
  void set_default_file(const std::string& name) const;

  std::filesystem::path snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }
  bool holds(const std::string& commit, const std::string& name) const;
  bool known_absent(const std::string& commit, const std::string& name) const;
  void mark_absent(const std::string& commit, const std::string& name) const;

  /// Waits until no other process or thread works on the file's blob. A process that dies lets go.
  [[nodiscard]] Fd lock(const RemoteFile& file) const;
  std::filesystem::path blob(const RemoteFile& file) const { return folder_ / "blobs" / file.checksum; }
  /// Puts the blob in its snapshot. On a disk without links, a new blob is moved there, and an older one, to
  /// which other snapshots may link, is copied.
  void link(const RemoteFile& file, bool blob_is_new) const;

 private:
  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

/// Readers take no lock, so what they read is made under another name first, in `draft_folder`.
void replace_atomically(const std::filesystem::path& path, const std::filesystem::path& draft_folder,
                        const std::function<void(const std::filesystem::path&)>& make);
/// Opens a file for writing and keeps what it holds. Creates it and its folder if need be.
Fd open_for_update(const std::filesystem::path& path);
void write_at(const Fd& file, const std::filesystem::path& path, std::uint64_t offset,
              std::string_view bytes);

}  // namespace collectives::detail
