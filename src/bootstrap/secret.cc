#include "bootstrap/secret.h"

#include <fcntl.h>
#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cstdio>

#include "base/errors.h"
#include "base/fd.h"
#include "base/text.h"

namespace collectives::detail {
namespace {

constexpr const char* secret_file = "token";
constexpr std::size_t shortest_stored_secret = 16;

std::string home_folder() {
  if (auto home = environment_variable("HOME")) return std::move(*home);
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 4096> strings{};
  ::getpwuid_r(::geteuid(), &entry, strings.data(), strings.size(), &found);
  return found != nullptr && found->pw_dir != nullptr ? found->pw_dir : "";
}

bool is_private_file(const struct stat& status) {
  return S_ISREG(status.st_mode) && status.st_uid == ::geteuid() && (status.st_mode & 077U) == 0;
}

/// The file appears whole or not at all, and never replaces another. link() does that on NFS too.
void create_secret(const Fd& folder) {
  const std::string draft = fmt::format("{}.{}", secret_file, random_hex(8));
  const std::string line = random_hex(32) + '\n';
  const Fd file(::openat(folder.get(), draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!file) return;
  // Some file systems, such as CIFS, keep no modes.
  struct stat status{};
  if (::fstat(file.get(), &status) == 0 && is_private_file(status) &&
      ::write(file.get(), line.data(), line.size()) == std::ssize(line) && ::fsync(file.get()) == 0 &&
      ::linkat(folder.get(), draft.c_str(), folder.get(), secret_file, 0) != 0 && errno != EEXIST) {
    ::renameat2(folder.get(), draft.c_str(), folder.get(), secret_file, RENAME_NOREPLACE);
  }
  ::unlinkat(folder.get(), draft.c_str(), 0);
}

std::string read_secret(const Fd& file, const std::string& path) {
  struct stat status{};
  if (::fstat(file.get(), &status) != 0) throw_errno("examine " + path);
  if (!is_private_file(status)) {
    throw_invalid(
        "{} holds the secret of your jobs, so it must be a file of your own that nobody else can read or "
        "write. Delete it to get a new one, run `chmod 600` on it, or set COLLECTIVES_TOKEN.",
        path);
  }
  std::string secret(4096, '\0');
  const ssize_t size = ::read(file.get(), secret.data(), secret.size());
  if (size < 0) throw_errno("read " + path);
  secret.resize(static_cast<std::size_t>(size));
  secret.erase(secret.find_last_not_of(" \t\r\n") + 1);
  if (secret.size() < shortest_stored_secret) {
    throw_invalid("the secret in {} has fewer than {} characters. Delete the file to get a new one.", path,
                  shortest_stored_secret);
  }
  return secret;
}

/// Empty if the folder is not this user's, or has no secret and cannot take one.
std::string secret_in(const std::string& path) {
  ::mkdir(path.c_str(), 0700);
  const Fd folder(::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // Going on to the next folder would give this rank another secret than the rest.
  if (!folder && (errno == EMFILE || errno == ENFILE)) throw_errno("open " + path);
  struct stat status{};
  if (!folder || ::fstat(folder.get(), &status) != 0 || status.st_uid != ::geteuid()) return {};
  const auto open_secret = [&] {
    return Fd(::openat(folder.get(), secret_file, O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  };
  Fd file = open_secret();
  if (!file && errno == ENOENT) {
    create_secret(folder);
    file = open_secret();
    if (!file && errno == ENOENT) return {};
  }
  const int number = errno;
  const std::string name = fmt::format("{}/{}", path, secret_file);
  if (!file) throw_errno("open " + name, number);
  return read_secret(file, name);
}

}  // namespace

std::string find_secret(const Config& config, const LaunchInfo& launch, bool may_be_part) {
  // A Unix socket admits only its own user.
  if (!config.token.empty() || !launch.store.local_socket.empty()) return config.token;
  std::string offered =
      launch.store_host == StoreHost::launcher ? "" : launcher_secret(launch.size, may_be_part);
  return offered.empty() ? user_secret() : std::move(offered);
}

std::string launcher_secret(int world_size, bool may_be_part, const Environment& environment) {
  const std::int64_t started = parse_integer(environment("OMPI_COMM_WORLD_SIZE").value_or("")).value_or(0);
  if (started < world_size || (started > world_size && !may_be_part)) return {};
  // mpirun makes it of two random 64-bit numbers. MPI_Init() makes up for a missing one from the job's id,
  // which leaves zeros at the start of each number.
  std::string key = environment("OMPI_MCA_orte_precondition_transports").value_or("");
  const bool is_random = key.size() == 33 && !key.starts_with("00000000") && key.substr(16, 9) != "-00000000";
  return is_random ? std::move(key) : std::string();
}

std::vector<std::string> secret_folders() {
  std::vector<std::string> folders;
  if (const std::string home = home_folder(); home.starts_with('/'))
    folders.push_back(home + "/.collectives");
  // TMPDIR is no choice, because a launcher may give each rank its own.
  for (const char* shared : {"/tmp", "/dev/shm"}) {
    folders.push_back(fmt::format("{}/collectives-{}", shared, ::geteuid()));
  }
  return folders;
}

std::string user_secret(const std::vector<std::string>& folders) {
  for (const std::string& folder : folders) {
    if (std::string secret = secret_in(folder); !secret.empty()) return secret;
  }
  throw_invalid(
      "the job has no secret, and none can be kept in {}. Set COLLECTIVES_TOKEN to one random value for the "
      "whole job.",
      fmt::join(folders, " or "));
}

}  // namespace collectives::detail
