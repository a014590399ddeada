#include "base/memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/errors.h"

namespace collectives::detail {
namespace {

/// In this mode the kernel refuses a page when it is first touched, with SIGBUS.
bool overcommit_is_strict() {
  const Fd setting(::open("/proc/sys/vm/overcommit_memory", O_RDONLY | O_CLOEXEC));
  char mode = 0;
  return setting && ::read(setting.get(), &mode, 1) == 1 && mode == '2';
}

}  // namespace

void copy_without_string_move(std::byte* to, Bytes from) noexcept {
  constexpr std::size_t step = 64;
  std::size_t at = 0;
  for (; from.size() - at >= step; at += step) std::memcpy(to + at, &from[at], step);
  std::memcpy(to + at, from.data() + at, from.size() - at);
}

Fd make_memory_file(std::size_t bytes) {
  // Growing a file past this limit raises SIGXFSZ, which would end the process.
  rlimit limit{};
  if (::getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur) {
    throw_error(ErrorCode::system, "cannot make {} bytes of shared memory: `ulimit -f` allows {}", bytes,
                limit.rlim_cur);
  }
  Fd file = Fd::make_private(::memfd_create("collectives", MFD_CLOEXEC));
  if (!file) throw_errno("make shared memory");
  const auto length = static_cast<off_t>(bytes);
  if ((overcommit_is_strict() ? ::fallocate(file.get(), 0, 0, length) : ::ftruncate(file.get(), length)) !=
      0) {
    throw_errno(fmt::format("make {} bytes of shared memory", bytes));
  }
  return file;
}

Mapping::Mapping(const Fd& file, std::size_t bytes, Use use) {
  const int access = use == Use::read_only ? PROT_READ : PROT_READ | PROT_WRITE;
  void* address = ::mmap(nullptr, bytes, access, MAP_SHARED, file.get(), 0);
  if (address == MAP_FAILED) throw_errno(fmt::format("map {} bytes of shared memory", bytes));
  bytes_ = {static_cast<std::byte*>(address), bytes};
  if (use != Use::by_caller) ::madvise(address, bytes, MADV_DONTFORK);
}

Mapping::~Mapping() {
  // In a child the addresses may be in use for something else.
  if (!bytes_.empty() && !mark_.in_child()) ::munmap(bytes_.data(), bytes_.size());
}

}  // namespace collectives::detail
