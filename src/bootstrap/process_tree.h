// What the processes above this one show about how it was started. Variables alone cannot show it, because
// every process inherits them.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace collectives::detail {

/// The variables with which each ancestor was started, the parent's first. Those of other users are empty.
std::vector<std::map<std::string, std::string>> ancestor_environments();

/// Whether this process is `pid`, or what `pid` runs as a script would. It is not if `pid` is an interactive
/// shell, which has a terminal and gives each command a process group of its own.
bool is_scripted_by(int pid);

}  // namespace collectives::detail
