#include "command/prompt_progress.h"

#include <fmt/core.h>
#include <unistd.h>

#include "command/output.h"

namespace collectives::tools {

PromptProgress::PromptProgress() : is_open_(::isatty(STDERR_FILENO) != 0) {}

void PromptProgress::show(std::size_t done, std::size_t total) {
  // Fewer tokens are only a step or two on a CPU.
  constexpr std::size_t least_tokens = 200;
  if (!is_open_ || total < least_tokens || done == total) return close();
  const std::string line =
      fmt::format("prompt [{:-<16}] {} of {} tokens", std::string(done * 16 / total, '#'), done, total);
  write_to_stderr('\r' + line);
  drawn_columns_ = line.size();
}

void PromptProgress::close() {
  if (drawn_columns_ > 0) write_to_stderr('\r' + std::string(drawn_columns_, ' ') + '\r');
  drawn_columns_ = 0;
  is_open_ = false;
}

}  // namespace collectives::tools
