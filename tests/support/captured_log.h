#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <fstream>
#include <sstream>
#include <string>

#include "base/fd.h"

namespace collectives::test {

/// Keeps what the process writes to stderr while it lives.
class CapturedLog {
 public:
  CapturedLog() { ::dup2(file_.get(), STDERR_FILENO); }
  ~CapturedLog() { ::dup2(original_.get(), STDERR_FILENO); }

  std::string text() const {
    std::ostringstream all;
    all << std::ifstream("/proc/self/fd/" + std::to_string(file_.get())).rdbuf();
    return all.str();
  }

 private:
  detail::Fd original_{::dup(STDERR_FILENO)};
  detail::Fd file_{::memfd_create("log", 0)};
};

}  // namespace collectives::test
