// Brings the files of one commit of a Hub repository into the cache.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "models/files/hub_cache.h"
#include "models/files/hub_client.h"

namespace collectives::detail {

class ModelDownload {
 public:
  /// The arguments must outlive it.
  ModelDownload(const std::string& model, const HubOptions& options, const HubCache& cache)
      : model_(model), options_(options), cache_(cache), client_(model, options) {}

  /// Learns the commit that all files then come from, even if the branch moves meanwhile. `name` is
  /// config.json, or a GGUF file or its first part.
  RemoteFile look_up_first(const std::string& name, bool patiently);
  /// Downloads that file and the others of its model, and returns the commit's folder.
  std::filesystem::path complete(const RemoteFile& first);
  /// The paths of all files on the main branch.
  std::vector<std::string> list_files();

 private:
  struct Failures;

  void complete_folder();
  [[noreturn]] void throw_lacks(std::string_view name) const;
  void require(const std::string& name);
  /// Returns false if the model has no such file.
  bool fetch(const std::string& name);
  /// Repeats a request for as long as its failures may pass.
  template <class Request>
  auto persist(const Request& request);
  void pause_or_throw(const Error& error, Failures& failures) const;
  void store(const RemoteFile& file);
  bool has_blob(const RemoteFile& file) const;
  void download_blob(const RemoteFile& file);
  void fill(const RemoteFile& file, const Fd& output, const std::filesystem::path& partial);
  void report(const RemoteFile& file, std::uint64_t bytes) const;

  const std::string& model_;
  const HubOptions& options_;
  const HubCache& cache_;
  HubClient client_;
  std::string commit_;
};

std::set<std::string> shard_names(const std::filesystem::path& snapshot);

}  // namespace collectives::detail
