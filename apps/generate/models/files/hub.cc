#include "models/files/hub.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <set>
#include <thread>

#include "base/errors.h"
#include "base/text.h"
#include "models/files/chat_config.h"
#include "models/files/checksum.h"
#include "models/files/hub_cache.h"
#include "models/files/model_config.h"
#include "models/files/safetensors.h"
#include "models/files/tokenizer.h"
#include "models/files/tokenizer_config.h"
#include "models/files/unicode.h"

namespace collectives::detail {
namespace {

constexpr int most_attempts = 4;
/// For one request. The Hub counts requests over five minutes, so this outlasts two such periods.
constexpr std::chrono::seconds longest_asked_pauses = std::chrono::minutes(11);

/// The failures of a request since it last got further.
struct Failures {
  int count = 0;
  std::chrono::seconds asked_pauses{};
};

/// NAME or OWNER/NAME, by the Hub's rules, which also make it one safe folder name in the cache.
bool is_hub_name(std::string_view name) {
  const auto is_part = [](std::string_view part) {
    return !part.empty() && part.size() <= 96 && part[0] != '.' && part[0] != '-' && part.back() != '-' &&
           std::ranges::all_of(part, is_name_character) && part.find("--") == std::string_view::npos &&
           part.find("..") == std::string_view::npos;
  };
  const std::size_t slash = name.find('/');
  return is_part(name.substr(0, slash)) &&
         (slash == std::string_view::npos || is_part(name.substr(slash + 1)));
}

std::set<std::string> shard_names(const std::filesystem::path& snapshot) {
  std::set<std::string> names;
  for (const auto& [tensor, shard] : read_weights_index(snapshot / weights_index_name)) names.insert(shard);
  return names;
}

/// 0 if there is no such file.
std::uint64_t size_on_disk(const std::filesystem::path& path) {
  std::error_code error;
  const std::uint64_t size = std::filesystem::file_size(path, error);
  return error ? 0 : size;
}

class ModelDownload {
 public:
  ModelDownload(const std::string& model, const HubOptions& options, const HubCache& cache)
      : model_(model), options_(options), cache_(cache), client_(model, options) {}

  /// Learns the commit that all files then come from, even if the branch moves meanwhile.
  RemoteFile look_up_config(bool patiently) {
    const Lookup found = patiently ? look_up("config.json", "main") : client_.look_up("config.json", "main");
    if (!found.file) throw_lacks("config.json");
    return *found.file;
  }

  std::filesystem::path complete(const RemoteFile& config) {
    commit_ = config.commit;
    std::filesystem::path snapshot = cache_.snapshot(commit_);
    if (!cache_.holds(commit_, config.name)) store(config);
    fetch(generation_config_name);
    fetch(chat_template_name);
    // A model that cannot run is refused before its weights are downloaded.
    const bool is_new =
        !cache_.holds(commit_, single_weights_name) && !cache_.holds(commit_, weights_index_name);
    if (is_new) read_model_config(snapshot);
    require("tokenizer.json");
    for (const char* name : {tokenizer_config_name, special_tokens_map_name, added_tokens_name}) fetch(name);
    if (is_new) {
      const Tokenizer checked(snapshot);
    }
    if (!fetch(single_weights_name)) {
      if (!fetch(weights_index_name))
        throw_lacks(fmt::format("{} or {}", single_weights_name, weights_index_name));
      for (const std::string& shard : shard_names(snapshot)) require(shard);
    }
    // Last, so that an earlier commit stays usable offline until this one is whole.
    cache_.set_main_commit(commit_);
    return snapshot;
  }

 private:
  [[noreturn]] void throw_lacks(std::string_view name) const {
    throw_invalid("the model {} at {} has no {}", model_, options_.endpoint, name);
  }

  void require(const std::string& name) {
    if (!fetch(name)) throw_lacks(name);
  }

  /// Returns false if the model has no such file.
  bool fetch(const std::string& name) {
    if (cache_.holds(commit_, name)) return true;
    if (cache_.known_absent(commit_, name)) return false;
    const Lookup found = look_up(name, commit_);
    if (found.file) store(*found.file);
    if (found.absent_for_good) cache_.mark_absent(commit_, name);
    return found.file.has_value();
  }

  Lookup look_up(const std::string& name, const std::string& revision) {
    for (Failures failures;;) {
      try {
        return client_.look_up(name, revision);
      } catch (const Error& error) {
        pause_or_throw(error, failures);
      }
    }
  }

  void pause_or_throw(const Error& error, Failures& failures) const {
    if (error.code() != ErrorCode::unavailable) throw error;
    const auto* const asked = dynamic_cast<const RetryLater*>(&error);
    if (asked != nullptr ? asked->pause() > longest_asked_pauses - failures.asked_pauses
                         : ++failures.count == most_attempts) {
      throw_error(error.code(), "cannot download {}: {}", model_, error.what());
    }
    options_.logger.write(asked != nullptr ? LogLevel::warn : LogLevel::info,
                          fmt::format("trying again: {}", error.what()));
    if (asked == nullptr)
      return std::this_thread::sleep_for(options_.retry_pause * (1 << (failures.count - 1)));
    failures.asked_pauses += asked->pause();
    std::this_thread::sleep_for(asked->pause());
  }

  void store(const RemoteFile& file) {
    const Fd lock = cache_.lock(file);
    if (cache_.holds(file.commit, file.name)) return;
    const bool is_new = !has_blob(file);
    try {
      if (is_new) download_blob(file);
      cache_.link(file, is_new);
    } catch (const Error&) {
      // Where locks do nothing, another process may have moved the blob into the snapshot.
      if (!cache_.holds(file.commit, file.name)) throw;
    }
  }

  bool has_blob(const RemoteFile& file) const {
    return is_present(cache_.blob(file)) && size_on_disk(cache_.blob(file)) == file.size;
  }

  void download_blob(const RemoteFile& file) {
    const std::filesystem::path partial = cache_.blob(file) += ".incomplete";
    const ChecksumKind kind = file.checksum.size() == 64 ? ChecksumKind::sha256 : ChecksumKind::git_blob;
    // What an earlier run left may be damaged, so a mismatch earns one fresh start.
    for (bool last_chance = size_on_disk(partial) == 0;; last_chance = true) {
      const Fd output = open_for_update(partial);
      fill(file, output, partial);
      if (has_blob(file)) break;  // where locks do nothing, another process may have finished it
      const std::string checksum = checksum_of(InputFile(partial), kind);
      if (checksum == file.checksum) {
        if (::fsync(output.get()) != 0) throw_errno("write " + partial.string());
        if (::rename(partial.c_str(), cache_.blob(file).c_str()) != 0 && !has_blob(file)) {
          throw_errno("rename " + partial.string());
        }
        break;
      }
      ::unlink(partial.c_str());
      if (last_chance) {
        throw_error(ErrorCode::unavailable, "{} of {} arrived damaged: its checksum is {}, not {}", file.name,
                    model_, checksum, file.checksum);
      }
    }
    report(file, file.size);
  }

  /// Carries on after a broken connection, for as long as that gets further.
  void fill(const RemoteFile& file, const Fd& output, const std::filesystem::path& partial) {
    std::uint64_t reached = size_on_disk(partial);
    const auto receive = [&](std::uint64_t offset, std::string_view bytes) {
      write_at(output, partial, offset, bytes);
      reached = std::max(reached, offset + bytes.size());
      if (reached < file.size) report(file, reached);
    };
    for (Failures failures; reached < file.size;) {
      const std::uint64_t start = reached;
      try {
        client_.download(file, start, receive);
        if (reached < file.size) {
          throw_error(ErrorCode::unavailable, "{} stops after {} of its {} bytes", file.name, reached,
                      file.size);
        }
      } catch (const Error& error) {
        if (reached > start) failures = {};
        pause_or_throw(error, failures);
      }
    }
  }

  void report(const RemoteFile& file, std::uint64_t bytes) const {
    if (options_.progress) options_.progress({.file = file.name, .bytes = bytes, .total = file.size});
  }

  const std::string& model_;
  const HubOptions& options_;
  const HubCache& cache_;
  HubClient client_;
  std::string commit_;
};

/// The first file that the cached commit needs and lacks; empty if it is whole.
std::string first_missing_file(const HubCache& cache, const std::optional<std::string>& commit) {
  if (!commit) return "config.json";
  std::set<std::string> needed = {"config.json", "tokenizer.json"};
  if (cache.holds(*commit, weights_index_name) && !cache.holds(*commit, single_weights_name)) {
    needed.merge(shard_names(cache.snapshot(*commit)));
  } else {
    needed.insert(single_weights_name);
  }
  const auto missing =
      std::ranges::find_if_not(needed, [&](const auto& name) { return cache.holds(*commit, name); });
  return missing == needed.end() ? std::string() : *missing;
}

std::filesystem::path use_cached(const HubCache& cache, const std::string& commit, const Logger& logger) {
  for (const char* name : {generation_config_name, tokenizer_config_name}) {
    if (cache.holds(commit, name) || cache.known_absent(commit, name)) continue;
    logger.write(LogLevel::warn, fmt::format("{} is not cached, so the model is taken to have none", name));
  }
  return cache.snapshot(commit);
}

}  // namespace

std::filesystem::path locate_model(const std::string& model, const HubOptions& options) {
  std::error_code ignored;
  if (std::filesystem::is_directory(model, ignored)) return model;
  if (std::filesystem::exists(model, ignored)) {
    throw_invalid("the model {} is a file; give the folder that holds config.json", quote(model));
  }
  if (!is_hub_name(model)) {
    throw_invalid("the model {} is neither a folder nor a Hugging Face name such as OWNER/NAME",
                  quote(model));
  }
  if (options.cache.empty()) throw_invalid("there is no cache to hold {}: set HOME or HF_HOME", model);

  const HubCache cache(options.cache, model);
  const std::optional<std::string> cached = cache.main_commit();
  const std::string missing = first_missing_file(cache, cached);
  if (options.offline) {
    if (missing.empty()) return use_cached(cache, *cached, options.logger);
    throw_error(ErrorCode::unavailable,
                "{} is not a folder, the cache in {} lacks its {}, and HF_HUB_OFFLINE is set", quote(model),
                options.cache.string(), missing);
  }

  std::optional<ModelDownload> download;
  RemoteFile config;
  try {
    config = download.emplace(model, options, cache).look_up_config(/*patiently=*/!missing.empty());
    // At most some optional files are left to fetch, and the cache may be read-only.
    if (missing.empty() && config.commit == cached) return download->complete(config);
  } catch (const Error& error) {
    if (missing.empty()) {
      options.logger.write(LogLevel::warn, fmt::format("using the cached {}: {}", model, error.what()));
      return use_cached(cache, *cached, options.logger);
    }
    if (error.code() != ErrorCode::unavailable) throw;
    throw_error(error.code(), "{}. It is not a folder either, and the cache lacks its {}", error.what(),
                missing);
  }
  return download->complete(config);
}

}  // namespace collectives::detail
