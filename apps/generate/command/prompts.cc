#include "command/prompts.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <boost/algorithm/string/replace.hpp>
#include <system_error>

#include "base/errors.h"
#include "models/files/unicode.h"

namespace collectives::tools {
namespace {

/// Far more than any model's context holds. A stream might never end.
constexpr std::size_t most_prompt_mebibytes = 64;

void check_prompt_size(std::string_view text, std::string_view source) {
  if (text.size() > most_prompt_mebibytes << 20) {
    detail::throw_invalid("{}: a prompt may have at most {} MiB", source, most_prompt_mebibytes);
  }
}

/// Without this, UTF-16 that has no byte order mark could pass for UTF-8.
void refuse_zero_bytes(std::string_view text, std::string_view source) {
  if (const std::size_t zero = text.find('\0'); zero != std::string::npos) {
    detail::throw_invalid("{}: byte {} is zero, but a prompt must be text; save it as UTF-8", source, zero);
  }
}

Prompt read_prompt_file(const std::string& path) {
  const auto refuse = [&](const char* action) {
    detail::throw_invalid("{}: cannot {} it: {}", path, action, std::generic_category().message(errno));
  };
  // Standard input may be a socket, which cannot be opened by name.
  const bool is_stdin = path == "-" || path == "/dev/stdin";
  const detail::Fd file(is_stdin ? ::fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)
                                 : ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOCTTY));
  struct stat status{};
  if (!file || ::fstat(file.get(), &status) != 0) refuse("open");
  Prompt prompt{
      {}, path, S_ISREG(status.st_mode) && !is_stdin ? Prompt::Origin::file : Prompt::Origin::stream};
  std::array<char, 16384> piece{};
  while (const ssize_t got = ::read(file.get(), piece.data(), piece.size())) {
    if (got > 0) {
      prompt.text.append(piece.data(), static_cast<std::size_t>(got));
    } else if (errno == EAGAIN) {
      detail::wait_ready(file.get(), POLLIN, detail::deadline_after(std::chrono::seconds(1)));
    } else if (errno != EINTR) {
      refuse("read");
    }
    check_prompt_size(prompt.text, path);
  }
  refuse_zero_bytes(prompt.text, path);
  // Models have seen few carriage returns, and an editor's choice of line ends should change no token.
  boost::replace_all(prompt.text, "\r\n", "\n");
  std::ranges::replace(prompt.text, '\r', '\n');
  return prompt;
}

/// Child processes inherit it.
detail::Fd copy_to_memory_file(std::string_view text) {
  detail::Fd file(::memfd_create("prompt", 0));
  if (!file) detail::throw_errno("keep a prompt for the first stage");
  while (!text.empty()) {
    const ssize_t written = ::write(file.get(), std::to_address(text.begin()), text.size());
    if (written < 0) detail::throw_errno("keep a prompt for the first stage");
    text.remove_prefix(static_cast<std::size_t>(written));
  }
  return file;
}

}  // namespace

std::vector<Prompt> read_prompts(const GenerateFlags& flags) {
  std::vector<Prompt> prompts;
  prompts.reserve(flags.prompts.size() + flags.prompt_files.size());
  for (const std::string& text : flags.prompts) prompts.push_back({text, "--prompt"});
  for (const std::string& path : flags.prompt_files) prompts.push_back(read_prompt_file(path));
  for (Prompt& prompt : prompts) prompt.text = std::string(detail::skip_byte_order_marks(prompt.text));
  return prompts;
}

std::optional<std::string> InputLines::next(const std::function<bool()>& keep_waiting) {
  for (std::size_t searched = 0; keep_waiting();) {
    const std::size_t end = unread_.find_first_of("\r\n", searched);
    if (end == std::string::npos && !has_ended_) {
      searched = unread_.size();
      read_more();
      continue;
    }
    if (unread_.empty()) break;
    const std::string line = unread_.substr(0, end);
    // A line that is refused stays, so that a later call refuses it too.
    refuse_zero_bytes(line, "a line of standard input");
    unread_.erase(0, line.size() + (unread_.compare(line.size(), 2, "\r\n") == 0 ? 2 : 1));
    return std::string(detail::skip_byte_order_marks(line));
  }
  return std::nullopt;
}

void InputLines::read_more() {
  if (!detail::wait_ready(STDIN_FILENO, POLLIN, detail::deadline_after(std::chrono::milliseconds(100))))
    return;
  std::array<char, 16384> piece{};
  const ssize_t got = ::read(STDIN_FILENO, piece.data(), piece.size());
  if (got < 0 && errno != EAGAIN && errno != EINTR) detail::throw_errno("read standard input");
  has_ended_ = got == 0;
  if (got > 0) unread_.append(piece.data(), static_cast<std::size_t>(got));
  check_prompt_size(unread_, "standard input");
}

PromptFlags::PromptFlags(const std::vector<Prompt>& prompts) {
  for (const Prompt& prompt : prompts) {
    if (prompt.origin == Prompt::Origin::flag) {
      words_.insert(words_.end(), {"--prompt", prompt.text});
    } else if (prompt.origin == Prompt::Origin::file) {
      words_.insert(words_.end(), {"--prompt-file", prompt.source});
    } else {
      const int copy = copies_.emplace_back(copy_to_memory_file(prompt.text)).get();
      words_.insert(words_.end(), {"--prompt-file", fmt::format("/proc/self/fd/{}", copy)});
    }
  }
}

}  // namespace collectives::tools
