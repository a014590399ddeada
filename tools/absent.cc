// Stands in for the subcommands that the Python package's program lacks, and so for the libraries they need.
#include "commands.h"

namespace collectives::tools {

void add_generate_command(CLI::App& app, std::vector<std::string>& /*arguments*/) {
  add_absent_command(app, "generate");
}

void add_analyze_command(CLI::App& app) { add_absent_command(app, "analyze"); }

void add_plan_command(CLI::App& app) { add_absent_command(app, "plan"); }

}  // namespace collectives::tools
