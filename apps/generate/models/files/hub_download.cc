#include "models/files/hub_download.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <thread>

#include "base/errors.h"
#include "models/files/chat_config.h"
#include "models/files/checksum.h"
#include "models/files/gguf_config.h"
#include "models/files/model_config.h"
#include "models/files/safetensors.h"
#include "models/files/tokenizer.h"
#include "models/files/tokenizer_config.h"

namespace collectives::detail {
namespace {

constexpr int most_attempts = 4;
/// For one request. The Hub counts requests over five minutes, so this outlasts two such periods.
constexpr std::chrono::seconds longest_asked_pauses = std::chrono::minutes(11);

/// 0 if there is no such file.
std::uint64_t size_on_disk(const std::filesystem::path& path) {
  std::error_code error;
  const std::uint64_t size = std::filesystem::file_size(path, error);
  return error ? 0 : size;
}

/// The start of a file that is being downloaded, with the name and size of the whole.
class ArrivingFile final : public InputFile {
 public:
  struct NotYetThere : std::exception {};

  ArrivingFile(std::string name, const Fd& partial, std::uint64_t size, std::uint64_t arrived)
      : InputFile(std::move(name), Fd(::fcntl(partial.get(), F_DUPFD_CLOEXEC, 0)), size, 0),
        arrived_(arrived) {}

  void read(std::uint64_t offset, MutableBytes out) const override {
    if (offset + out.size() > arrived_) throw NotYetThere();
    InputFile::read(offset, out);
  }

 private:
  std::uint64_t arrived_;
};

/// Throws for a model that cannot run. Returns false if the header has not all come.
bool check_gguf_header(const std::shared_ptr<ArrivingFile>& file) {
  try {
    const GgufFile header(file);
    if (!header["split.no"].is_off()) return true;
    check_gguf_architecture(header);
    const Tokenizer checked(header);
    return true;
  } catch (const ArrivingFile::NotYetThere&) {
    return false;
  }
}

}  // namespace

/// The failures of a request since it last got further.
struct ModelDownload::Failures {
  int count = 0;
  std::chrono::seconds asked_pauses{};
};

std::set<std::string> shard_names(const std::filesystem::path& snapshot) {
  std::set<std::string> names;
  for (const auto& [tensor, shard] : read_weights_index(snapshot / weights_index_name)) names.insert(shard);
  return names;
}

template <class Request>
auto ModelDownload::persist(const Request& request) {
  for (Failures failures;;) {
    try {
      return request();
    } catch (const Error& error) {
      pause_or_throw(error, failures);
    }
  }
}

RemoteFile ModelDownload::look_up_first(const std::string& name, bool patiently) {
  const auto ask = [&] { return client_.look_up(name, "main"); };
  const Lookup found = patiently ? persist(ask) : ask();
  if (!found.file) throw_lacks(name);
  return *found.file;
}

std::vector<std::string> ModelDownload::list_files() {
  return persist([&] { return client_.list_files(); });
}

std::filesystem::path ModelDownload::complete(const RemoteFile& first) {
  commit_ = first.commit;
  if (!cache_.holds(commit_, first.name)) store(first);
  if (first.name.ends_with(".gguf")) {
    for (const std::string& part : gguf_part_names(first.name)) require(part);
  } else {
    complete_folder();
  }
  // Last, so that an earlier commit stays usable offline until this one is whole.
  cache_.set_main_commit(commit_);
  return cache_.snapshot(commit_);
}

void ModelDownload::complete_folder() {
  const std::filesystem::path snapshot = cache_.snapshot(commit_);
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
}

void ModelDownload::throw_lacks(std::string_view name) const {
  throw_invalid("the model {} at {} has no {}", model_, options_.endpoint, name);
}

void ModelDownload::require(const std::string& name) {
  if (!fetch(name)) throw_lacks(name);
}

bool ModelDownload::fetch(const std::string& name) {
  if (cache_.holds(commit_, name)) return true;
  if (cache_.known_absent(commit_, name)) return false;
  const Lookup found = persist([&] { return client_.look_up(name, commit_); });
  if (found.file) store(*found.file);
  if (found.absent_for_good) cache_.mark_absent(commit_, name);
  return found.file.has_value();
}

void ModelDownload::pause_or_throw(const Error& error, Failures& failures) const {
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

void ModelDownload::store(const RemoteFile& file) {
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

bool ModelDownload::has_blob(const RemoteFile& file) const {
  return is_present(cache_.blob(file)) && size_on_disk(cache_.blob(file)) == file.size;
}

void ModelDownload::download_blob(const RemoteFile& file) {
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
void ModelDownload::fill(const RemoteFile& file, const Fd& output, const std::filesystem::path& partial) {
  std::uint64_t reached = size_on_disk(partial);
  // A GGUF file's header is tried each time that twice as much has come.
  std::uint64_t next_check = file.name.ends_with(".gguf") ? 1 << 20 : UINT64_MAX;
  const auto check_header = [&] {
    try {
      const auto start = std::make_shared<ArrivingFile>(model_ + "/" + file.name, output, file.size, reached);
      next_check = check_gguf_header(start) ? UINT64_MAX : 2 * reached;
    } catch (const Error&) {
      ::unlink(partial.c_str());  // an earlier run may have left it damaged
      throw;
    }
  };
  const auto receive = [&](std::uint64_t offset, std::string_view bytes) {
    write_at(output, partial, offset, bytes);
    reached = std::max(reached, offset + bytes.size());
    if (reached >= next_check) check_header();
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

void ModelDownload::report(const RemoteFile& file, std::uint64_t bytes) const {
  if (options_.progress) options_.progress({.file = file.name, .bytes = bytes, .total = file.size});
}

}  // namespace collectives::detail
