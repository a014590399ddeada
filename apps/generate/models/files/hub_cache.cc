#include "models/files/hub_cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstdio>

#include "base/errors.h"
#include "base/text.h"
#include "models/files/input_file.h"
#include "models/files/unicode.h"

namespace collectives::detail {
namespace {

constexpr const char* default_file_record = ".collectives-default-v1";

std::string cache_folder_name(std::string model) {
  if (const std::size_t slash = model.find('/'); slash != std::string::npos) model.replace(slash, 1, "--");
  return "models--" + model;
}

void make_parent_folder(const std::filesystem::path& path) {
  std::error_code error;
  std::filesystem::create_directories(path.parent_path(), error);
  if (error) {
    throw_errno(fmt::format("create {} (HF_HOME chooses another cache)", path.parent_path().string()),
                error.value());
  }
}

}  // namespace

void replace_atomically(const std::filesystem::path& path, const std::filesystem::path& draft_folder,
                        const std::function<void(const std::filesystem::path&)>& make) {
  make_parent_folder(path);
  const std::filesystem::path draft = draft_folder / (random_hex(8) + ".draft");
  try {
    make(draft);
    if (::rename(draft.c_str(), path.c_str()) != 0) throw_errno("replace " + path.string());
  } catch (const Error&) {
    ::unlink(draft.c_str());
    throw;
  }
}

Fd open_for_update(const std::filesystem::path& path) {
  make_parent_folder(path);
  Fd file = Fd::make_private(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666));
  if (!file) throw_errno("write " + path.string());
  return file;
}

void write_at(const Fd& file, const std::filesystem::path& path, std::uint64_t offset,
              std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::pwrite(file.get(), bytes.begin(), bytes.size(), static_cast<off_t>(offset));
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) throw_errno("write " + path.string());
    offset += written;
    bytes.remove_prefix(written);
  }
}

HubCache::HubCache(const std::filesystem::path& cache, const std::string& model)
    : folder_(cache / cache_folder_name(model)), locks_(cache / ".locks" / cache_folder_name(model)) {}

std::optional<std::string> HubCache::main_commit() const {
  if (!is_present(folder_ / "refs/main")) return std::nullopt;
  const InputFile file(folder_ / "refs/main");
  std::string commit(trim_spaces(file.read_text(0, std::min<std::uint64_t>(file.size(), 64))));
  if (!is_commit_name(commit)) return std::nullopt;
  return commit;
}

void HubCache::set_main_commit(const std::string& commit) const {
  if (main_commit() == commit) return;  // so that a read-only cache works
  replace_atomically(folder_ / "refs/main", folder_,
                     [&](const auto& draft) { write_at(open_for_update(draft), draft, 0, commit); });
}

std::string HubCache::default_file() const {
  if (!is_present(folder_ / default_file_record)) return {};
  const InputFile file(folder_ / default_file_record);
  return file.read_text(0, std::min<std::uint64_t>(file.size(), 4096));
}

void HubCache::set_default_file(const std::string& name) const {
  try {
    if (default_file() == name) return;
    replace_atomically(folder_ / default_file_record, folder_,
                       [&](const auto& draft) { write_at(open_for_update(draft), draft, 0, name); });
  } catch (const Error&) {
    // The model's files may all be there already.
  }
}

bool HubCache::holds(const std::string& commit, const std::string& name) const {
  std::error_code ignored;
  return std::filesystem::is_regular_file(snapshot(commit) / name, ignored);
}

bool HubCache::known_absent(const std::string& commit, const std::string& name) const {
  std::error_code ignored;
  return std::filesystem::exists(folder_ / ".no_exist" / commit / name, ignored);
}

void HubCache::mark_absent(const std::string& commit, const std::string& name) const {
  try {
    open_for_update(folder_ / ".no_exist" / commit / name);
  } catch (const Error&) {
    // Best effort: it only saves a request.
  }
}

Fd HubCache::lock(const RemoteFile& file) const {
  const std::filesystem::path path = locks_ / (file.checksum + ".lock");
  Fd lock = open_for_update(path);
  while (::flock(lock.get(), LOCK_EX) != 0) {
    // Some cluster file systems have no locks. Downloads then repeat work, but write the same bytes.
    if (errno == ENOSYS || errno == ENOLCK || errno == EOPNOTSUPP) break;
    if (errno != EINTR) throw_errno("lock " + path.string());
  }
  return lock;
}

void HubCache::link(const RemoteFile& file, bool blob_is_new) const {
  const std::filesystem::path target =
      blob(file).lexically_relative((snapshot(file.commit) / file.name).parent_path());
  replace_atomically(snapshot(file.commit) / file.name, folder_, [&](const auto& draft) {
    if (::symlink(target.c_str(), draft.c_str()) == 0) return;
    std::error_code error;
    if (blob_is_new) {
      std::filesystem::rename(blob(file), draft, error);
    } else {
      std::filesystem::copy_file(blob(file), draft, error);
    }
    if (error) throw_errno(fmt::format("put {} in {}", file.name, folder_.string()), error.value());
  });
}

}  // namespace collectives::detail
