// What the first stage of `collectives generate` has produced, kept so that a failure loses none of it.
#pragma once

#include <vector>

#include "base/fd.h"
#include "models/generator.h"

namespace collectives::tools {

/// The transcript lies in a memory file, so the command that started the stages can read it if the first
/// stage dies.
class Transcript {
 public:
  /// An empty one, which child processes inherit.
  Transcript();
  /// The one whose descriptor() this process has inherited.
  explicit Transcript(int descriptor) : file_(descriptor) {}

  int descriptor() const noexcept { return file_.get(); }

  /// Does not allocate, and keeps no logits.
  void add(const detail::NewToken& token);
  std::vector<detail::NewToken> tokens() const;

  /// How much has been written to standard output. One thread may set it while another adds tokens.
  void set_printed_bytes(std::uint64_t bytes) noexcept;
  std::uint64_t printed_bytes() const;

 private:
  detail::Fd file_;
  std::size_t added_ = 0;
};

}  // namespace collectives::tools
