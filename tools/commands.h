// The subcommands of `collectives`, one file each. apps/generate has the rest of `generate`.
//
// A subcommand does its work in its callback and fails by throwing. main() prints the message, and exits
// with 2 for an Error with ErrorCode::invalid_argument and with 1 for anything else.
#pragma once

#include <string>
#include <vector>

#include "command/flags.h"
#include "command/program.h"

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}

namespace collectives::tools {

/// `program` is what followed "--" on the command line.
void add_run_command(CLI::App& app, std::vector<std::string> program);

void add_doctor_command(CLI::App& app);

void add_analyze_command(CLI::App& app);

void add_plan_command(CLI::App& app);

/// A subcommand that this build lacks. Whatever its arguments, it fails and says where to get it.
void add_absent_command(CLI::App& app, const std::string& name);

}  // namespace collectives::tools
