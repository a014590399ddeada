// Reaches a Gloo that is a shared library. It is loaded outside the global scope, where libtorch would find
// it.
#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>

#include <filesystem>
#include <fstream>

#include "base/errors.h"
#include "channels/gloo/gloo_library.h"

namespace collectives::detail {
namespace {

/// Binds every symbol now, before anything else can enter the global scope.
void* open_locally(const char* file) { return ::dlopen(file, RTLD_NOW | RTLD_LOCAL); }

[[noreturn]] void throw_cannot_load() {
  throw_error(ErrorCode::unavailable,
              "cannot load Gloo: {}; install " COLLECTIVES_GLOO_SONAME ", as Debian's package libgloo0 does",
              ::dlerror());
}

/// Has the dynamic linker search the library itself first, as if it had been linked with -Bsymbolic. The mark
/// takes the place of the soname, which a private copy must not answer to.
void mark_symbolic(std::fstream& library) {
  const auto read_at = [&library](std::size_t offset, auto& value) {
    library.seekg(static_cast<std::streamoff>(offset)).read(reinterpret_cast<char*>(&value), sizeof value);
  };
  ElfW(Ehdr) header{};
  read_at(0, header);
  ElfW(Phdr) segment{};
  for (std::size_t index = 0; segment.p_type != PT_DYNAMIC; ++index)
    read_at(header.e_phoff + index * header.e_phentsize, segment);
  for (std::size_t offset = 0; offset < segment.p_filesz; offset += sizeof(ElfW(Dyn))) {
    ElfW(Dyn) entry{};
    read_at(segment.p_offset + offset, entry);
    if (entry.d_tag != DT_SONAME) continue;
    entry.d_tag = DT_SYMBOLIC;
    library.seekp(static_cast<std::streamoff>(segment.p_offset + offset))
        .write(reinterpret_cast<const char*>(&entry), sizeof entry)
        .flush();
    return;
  }
  throw_error(ErrorCode::unavailable,
              "cannot keep Gloo apart from the program's other one: it has no soname");
}

/// Loads a copy of the library that binds to its own symbols. RTLD_DEEPBIND would need no copy, but it also
/// bypasses the program's operator new, and the sanitizers end a process that uses it.
void* open_symbolic_copy(void* original) {
  const link_map* loaded = nullptr;
  if (::dlinfo(original, RTLD_DI_LINKMAP, &loaded) != 0) throw_cannot_load();
  // The dynamic linker knows the copy by this descriptor's path, so it stays open.
  const int memory = ::memfd_create(COLLECTIVES_GLOO_SONAME, MFD_CLOEXEC);
  if (memory < 0) throw_errno("make a private copy of Gloo");
  // A debugger would take /proc/self for its own.
  const auto path = "/proc" / std::filesystem::read_symlink("/proc/self") / "fd" / std::to_string(memory);
  std::fstream copy(path, std::ios::in | std::ios::out | std::ios::binary);
  copy.exceptions(std::ios::failbit | std::ios::badbit);
  copy << std::ifstream(loaded->l_name, std::ios::binary).rdbuf();
  mark_symbolic(copy);
  return open_locally(path.c_str());
}

void* find_create_device() {
  // The file that belongs to the headers comes first, since Gloo's versions all have one soname.
  void* library = open_locally(COLLECTIVES_GLOO_FOLDER "/" COLLECTIVES_GLOO_SONAME);
  if (library == nullptr) library = open_locally(COLLECTIVES_GLOO_SONAME);
  if (library == nullptr) throw_cannot_load();
  // With another Gloo in the global scope, the calls inside ours have just been bound to that one.
  const void* global = ::dlsym(open_locally(nullptr), COLLECTIVES_GLOO_CREATE_DEVICE);
  if (global != nullptr && global != ::dlsym(library, COLLECTIVES_GLOO_CREATE_DEVICE))
    library = open_symbolic_copy(library);
  void* create_device = library != nullptr ? ::dlsym(library, COLLECTIVES_GLOO_CREATE_DEVICE) : nullptr;
  if (create_device == nullptr) throw_cannot_load();
  return create_device;
}

}  // namespace

CreateGlooDevice find_gloo() {
  static const auto create = reinterpret_cast<CreateGlooDevice>(find_create_device());
  return create;
}

}  // namespace collectives::detail
