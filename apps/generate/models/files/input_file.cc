#include "models/files/input_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <system_error>

#include "base/errors.h"
#include "base/hash.h"

namespace collectives::detail {

// Without O_NONBLOCK, opening a FIFO would wait for a writer.
InputFile::InputFile(const std::filesystem::path& path)
    : path_(path), fd_(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY)) {
  if (!fd_) {
    const int error = errno;
    if (error == EMFILE || error == ENFILE) throw_errno("open " + path_, error);
    throw_invalid("{}: cannot open it: {}", path_, std::generic_category().message(error));
  }
  struct stat status{};
  if (::fstat(fd_.get(), &status) != 0) throw_errno("examine " + path_);
  if (!S_ISREG(status.st_mode)) {
    throw_invalid("{}: it is {}", path_,
                  S_ISDIR(status.st_mode) ? "a folder, not a file" : "no regular file");
  }
  stamp_ = size_ = status.st_size;
  // A program can set the first time back, but not the second.
  for (const timespec& time : {status.st_mtim, status.st_ctim})
    stamp_ = mix(mix(stamp_, time.tv_sec), time.tv_nsec);
}

void InputFile::read(std::uint64_t offset, MutableBytes out) const {
  while (!out.empty()) {
    const ssize_t got = ::pread(fd_.get(), out.data(), out.size(), static_cast<off_t>(offset));
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) throw_errno("read " + path_);
    if (got == 0) {
      throw_invalid("{}: truncated while in use: it had {} bytes, and now has no byte {}", path_, size_,
                    offset);
    }
    offset += got;
    out = out.subspan(got);
  }
}

std::string InputFile::read_text(std::uint64_t offset, std::size_t bytes) const {
  std::string text(bytes, '\0');
  read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

bool is_present(const std::filesystem::path& path) {
  struct stat status{};
  return ::lstat(path.c_str(), &status) == 0 || (errno != ENOENT && errno != ENOTDIR);
}

}  // namespace collectives::detail
