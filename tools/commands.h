// The subcommands of `collectives`, one file each.
//
// A subcommand does its work in its callback and fails by throwing. main() prints the message, and exits
// with 2 for an Error with ErrorCode::invalid_argument and with 1 for anything else.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}

namespace collectives::tools {

/// `program` is what followed "--" on the command line.
void add_run_command(CLI::App& app, std::vector<std::string> program);

void add_doctor_command(CLI::App& app);

void add_analyze_command(CLI::App& app);

/// Takes its prompts out of `arguments`, the command line that is about to be parsed.
void add_generate_command(CLI::App& app, std::vector<std::string>& arguments);

void add_plan_command(CLI::App& app);

/// Writes "collectives: <text>" to stderr.
void say(std::string_view text) noexcept;

}  // namespace collectives::tools
