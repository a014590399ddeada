// Shows how far `collectives generate` has come through long prompts.
#pragma once

#include <cstddef>

namespace collectives::tools {

/// A line on stderr, if that is a terminal. It is erased once the prompts are done.
class PromptProgress {
 public:
  PromptProgress();

  /// Both count tokens.
  void show(std::size_t done, std::size_t total);
  /// Erases the line for good, since text is about to be printed where it is.
  void close();

 private:
  bool is_open_;
  std::size_t drawn_columns_ = 0;
};

}  // namespace collectives::tools
