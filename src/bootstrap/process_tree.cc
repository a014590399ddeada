#include "bootstrap/process_tree.h"

#include <fmt/core.h>
#include <unistd.h>

#include <fstream>
#include <optional>
#include <sstream>

namespace collectives::detail {
namespace {

struct ProcessStatus {
  int parent = 0;
  int group = 0;
  int terminal = 0;
};

std::optional<ProcessStatus> status_of(int pid) {
  std::string line;
  std::getline(std::ifstream(fmt::format("/proc/{}/stat", pid)), line);
  // The program's name, in parentheses, may hold anything.
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  fields.imbue(std::locale::classic());
  ProcessStatus status;
  char state = 0;
  int session = 0;
  fields >> state >> status.parent >> status.group >> session >> status.terminal;
  return fields ? std::optional(status) : std::nullopt;
}

}  // namespace

std::vector<std::map<std::string, std::string>> ancestor_environments() {
  std::vector<std::map<std::string, std::string>> environments;
  for (int pid = ::getppid(); pid != 0; pid = status_of(pid).value_or(ProcessStatus()).parent) {
    auto& variables = environments.emplace_back();
    std::ifstream entries(fmt::format("/proc/{}/environ", pid));
    for (std::string entry; std::getline(entries, entry, '\0');) {
      const std::size_t equals = entry.find('=');
      if (equals != std::string::npos) variables.emplace(entry.substr(0, equals), entry.substr(equals + 1));
    }
  }
  return environments;
}

bool is_scripted_by(int pid) {
  // A process group of 0 has its leader outside this container, where `pid` means something else.
  if (::getpgrp() == 0) return pid != 0;
  const std::optional<ProcessStatus> status = status_of(pid);
  return status && (status->terminal == 0 || status->group == ::getpgrp());
}

}  // namespace collectives::detail
