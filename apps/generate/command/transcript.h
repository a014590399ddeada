// What the first rank of `collectives generate` has produced, kept so that a failure loses none of it.
#pragma once

#include <vector>

#include "base/fd.h"
#include "models/generator.h"

namespace collectives::tools {

/// The transcript lies in a memory file, so the command that started the ranks, or another of them, can read
/// it if the first rank dies.
class Transcript {
 public:
  /// An empty one, which child processes inherit.
  Transcript();
  /// Becomes the only writer of the one whose descriptor() this process has inherited. An earlier writer that
  /// the job has left behind is killed. Throws if that one has closed it.
  explicit Transcript(int descriptor);

  int descriptor() const noexcept { return file_.get(); }

  /// Does not allocate, and keeps no logits.
  void add(const detail::NewToken& token);
  std::vector<detail::NewToken> tokens() const;
  /// Says that the output is being ended, so that no other rank may go on with it.
  void close() noexcept;

  /// How much has been written to standard output. One thread may set it while another adds tokens.
  void set_printed_bytes(std::uint64_t bytes) noexcept;
  std::uint64_t printed_bytes() const;

 private:
  void refuse_if_closed() const;

  detail::Fd file_;
  std::size_t added_ = 0;
};

}  // namespace collectives::tools
