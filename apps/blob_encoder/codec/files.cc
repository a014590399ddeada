#include "codec/files.h"

#include <fcntl.h>
#include <openssl/sha.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/errors.h"
#include "base/text.h"

namespace blob {
namespace {

namespace fs = std::filesystem;
using collectives::detail::Fd;
using collectives::detail::throw_errno;
using collectives::detail::throw_invalid;

[[noreturn]] void refuse_file(const std::string& path, std::string_view action) {
  throw_invalid("{}: cannot {} it: {}", path, action, std::generic_category().message(errno));
}

void write_all(const Fd& fd, std::string_view bytes, const fs::path& path) {
  if (!fd) throw_errno("open " + path.string());
  while (!bytes.empty()) {
    const ssize_t written = ::write(fd.get(), bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) throw_errno("write " + path.string());
    if (written > 0) bytes.remove_prefix(static_cast<std::size_t>(written));
  }
}

}  // namespace

// Without O_NONBLOCK, opening a pipe would wait for a writer.
InputFile::InputFile(const fs::path& path)
    : path_(path), fd_(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  struct stat status{};
  if (!fd_ || ::fstat(fd_.get(), &status) != 0) refuse_file(path_, "open");
  if (!S_ISREG(status.st_mode)) throw_invalid("{}: it is no regular file", path_);
  size_ = static_cast<std::size_t>(status.st_size);
}

std::string InputFile::read(std::size_t offset, std::size_t bytes) const {
  std::string text(bytes, '\0');
  for (std::size_t done = 0; done < bytes;) {
    const ssize_t got = ::pread(fd_.get(), &text[done], bytes - done, static_cast<off_t>(offset + done));
    if (got < 0) refuse_file(path_, "read");
    if (got == 0) throw_invalid("{}: it was cut short while in use", path_);
    done += static_cast<std::size_t>(got);
  }
  return text;
}

std::string InputFile::read_all() const {
  std::string text = read(0, size_);
  if (char more = 0; ::pread(fd_.get(), &more, 1, static_cast<off_t>(size_)) > 0)
    throw_invalid("{}: it has more than the {} bytes that its size was", path_, size_);
  return text;
}

bool is_open_as(const fs::path& path, int descriptor) {
  struct stat named{};
  struct stat opened{};
  return ::stat(path.c_str(), &named) == 0 && ::fstat(descriptor, &opened) == 0 &&
         named.st_dev == opened.st_dev && named.st_ino == opened.st_ino;
}

bool is_stream(const fs::path& path) {
  return fs::is_other(path) || is_open_as(path, STDOUT_FILENO) || is_open_as(path, STDERR_FILENO);
}

void make_folder(const fs::path& path) {
  if (std::error_code error; fs::create_directories(path, error), error)
    throw_invalid("{}: cannot make it a folder: {}", path.string(), error.message());
}

void check_writable(const fs::path& path) {
  if (fs::is_directory(path)) throw_invalid("{}: it is a folder, not a file", path.string());
  if (is_stream(path)) return;
  const fs::path folder = fs::weakly_canonical(fs::absolute(path)).parent_path() / ".";
  if (::access(folder.c_str(), W_OK) != 0 || (fs::exists(path) && ::access(path.c_str(), W_OK) != 0))
    refuse_file(path, "write");
}

void write_whole(const fs::path& path, std::string_view bytes) {
  for (const int standard : {STDOUT_FILENO, STDERR_FILENO}) {
    if (is_open_as(path, standard)) return write_all(Fd(::dup(standard)), bytes, path);
  }
  if (is_stream(path)) return write_all(Fd(::open(path.c_str(), O_WRONLY | O_CLOEXEC)), bytes, path);
  const fs::path target = fs::weakly_canonical(fs::absolute(path));
  const fs::path draft = target.parent_path() / (".blob-" + collectives::detail::random_hex(8));
  try {
    struct stat old{};
    const mode_t mode = ::stat(target.c_str(), &old) == 0 ? old.st_mode & 0777 : 0666;
    const Fd fd(::open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode));
    write_all(fd, bytes, path);
    if (::fsync(fd.get()) != 0 || ::rename(draft.c_str(), target.c_str()) != 0)
      throw_errno("write " + path.string());
  } catch (...) {
    ::unlink(draft.c_str());
    throw;
  }
}

std::string sha256(std::string_view bytes) {
  std::string sum(SHA256_DIGEST_LENGTH, '\0');
  SHA256(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(),
         reinterpret_cast<unsigned char*>(sum.data()));
  return sum;
}

std::string to_hex(std::string_view bytes) {
  std::string text;
  for (const char byte : bytes) text += fmt::format("{:02x}", static_cast<unsigned char>(byte));
  return text;
}

}  // namespace blob
