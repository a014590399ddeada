// Reads the prompts of `collectives generate`, and hands them to the stages that it starts.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/fd.h"
#include "command/flags.h"

namespace collectives::tools {

struct Prompt {
  enum class Origin { flag, file, stream };

  std::string text;
  /// "--prompt" or the path.
  std::string source;
  /// A stream, such as a pipe, can be read only once.
  Origin origin = Origin::flag;
};

/// Waits for the end of a pipe without a deadline.
std::vector<Prompt> read_prompts(const GenerateFlags& flags);

/// Reads standard input a line at a time.
class InputLines {
 public:
  /// Without its line end. Gives nothing at the end of the input, or once `keep_waiting`, which is asked
  /// several times a second, says no.
  std::optional<std::string> next(const std::function<bool()>& keep_waiting);

 private:
  void read_more();

  std::string unread_;
  bool has_ended_ = false;
};

/// The flags that give a child process the same prompts, while this lasts.
class PromptFlags {
 public:
  explicit PromptFlags(const std::vector<Prompt>& prompts);

  const std::vector<std::string>& words() const noexcept { return words_; }

 private:
  std::vector<std::string> words_;
  std::vector<detail::Fd> copies_;
};

}  // namespace collectives::tools
