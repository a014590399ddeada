#pragma once

#include <collectives/recorder.h>

#include <condition_variable>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <thread>

#include "base/fd.h"
#include "base/log.h"
#include "call/op.h"

namespace collectives::detail {

/// Writes one rank's Chrome trace; docs/tracing.md has the format. The file is whole after every write,
/// so it opens however the process ends. Any thread may add to it. A thread of its own writes out what has
/// waited for a moment, so that a rank which hangs or is killed loses next to nothing.
class Tracer {
 public:
  static constexpr int format_version = 1;

  /// Creates the file and its folder.
  Tracer(const std::string& path, int rank, int world_size, Logger logger);
  ~Tracer();

  /// Call it before anything is added: the moment that is 0 in every rank's trace, on this rank's clock.
  void set_origin(TimePoint origin) noexcept { origin_ = origin; }
  TimePoint origin() const noexcept { return origin_; }

  bool in_forked_child() const noexcept { return mark_.in_child(); }

  struct Span {
    std::string_view name;
    std::string_view category;
    /// The members of a JSON object, as format_arguments() gives them.
    std::string_view arguments;
    TimePoint start;
    TimePoint end;
    /// The row in the viewer. 0 is the calling thread's.
    int track = 0;
  };

  static std::string format_arguments(std::span<const TraceArgument> arguments);

  /// It ends now. A call with an `error` is written out at once.
  void add_call(std::string_view group, const Signature& call, TimePoint start,
                std::string_view error = {}) noexcept;
  void add_span(const Span& span) noexcept { add(span, false); }

 private:
  void add(const Span& span, bool urgent);
  void flush() noexcept;
  void flush_in_background();

  ForkMark mark_;
  std::string path_;
  int rank_;
  Logger logger_;
  TimePoint origin_ = Clock::now();

  std::mutex mutex_;
  std::condition_variable changed_;
  Fd file_;
  std::size_t written_ = 0;
  std::string pending_;
  bool failed_ = false;
  bool stopping_ = false;
  std::thread flusher_;
};

}  // namespace collectives::detail
