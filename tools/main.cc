#include <collectives/error.h>
#include <collectives/types.h>
#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>
#include <stdexcept>

#include "base/thread.h"
#include "commands.h"

namespace collectives::tools {
namespace {

constexpr int exit_failure = 1;
constexpr int exit_usage = 2;

/// CLI11 rewrites arguments such as "[a,b]", so the command for `run` goes around it.
std::vector<std::string> take_program(std::vector<std::string>& arguments) {
  const auto mark = std::ranges::find(arguments, "--");
  if (mark == arguments.end() || arguments.front() != "run") return {};
  std::vector<std::string> program(mark + 1, arguments.end());
  arguments.erase(mark, arguments.end());
  return program;
}

int dispatch(std::vector<std::string> arguments) {
  CLI::App app("Process groups and collective communication for ML frameworks.", "collectives");
  app.set_version_flag("--version", fmt::format("collectives {}", version()));
  app.require_subcommand(0, 1);
  add_run_command(app, take_program(arguments));
  add_doctor_command(app);
  add_generate_command(app, arguments);
  add_analyze_command(app);
  add_plan_command(app);

  try {
    std::ranges::reverse(arguments);  // the order that CLI11 takes
    app.parse(arguments);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    say(fmt::format("{}\nRun with --help to see what is allowed.", error.what()));
    return exit_usage;
  }
  if (!app.get_subcommands().empty()) return 0;
  say("a subcommand is required\n" + app.help());
  return exit_usage;
}

}  // namespace

void add_absent_command(CLI::App& app, const std::string& name) {
  CLI::App& command = *app.add_subcommand(name, "Not in the Python package");
  command.set_help_flag();
  command.prefix_command()->callback([name] {
    throw std::runtime_error(
        fmt::format("the Python package's program has no `{}`. Build the full program from the source, with "
                    "CMake or as a Debian package: see docs/install.md there",
                    name));
  });
}

void say(std::string_view text) noexcept {
  // A closed stderr must not end a launcher whose ranks are still working.
  const detail::SigpipeGuard guard;
  (void)std::fprintf(stderr, "collectives: %.*s\n", static_cast<int>(text.size()),
                     std::to_address(text.begin()));
}

}  // namespace collectives::tools

int main(int argc, char** argv) {
  namespace tools = collectives::tools;
  try {
    return tools::dispatch({argv + std::min(argc, 1), argv + argc});
  } catch (const collectives::Error& error) {
    tools::say(error.what());
    return error.code() == collectives::ErrorCode::invalid_argument ? tools::exit_usage : tools::exit_failure;
  } catch (const std::exception& error) {
    tools::say(error.what());
    return tools::exit_failure;
  }
}
