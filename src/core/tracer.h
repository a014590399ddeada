#pragma once

#include <mutex>
#include <string>
#include <string_view>

#include "core/fd.h"
#include "core/log.h"
#include "core/op.h"

namespace collectives::detail {

/// Writes one rank's Chrome trace; docs/tracing.md has the format. The file is whole after every write,
/// so it opens however the process ends. Any thread may add to it.
class Tracer {
 public:
  static constexpr int format_version = 1;

  /// Creates the file and its folder.
  Tracer(const std::string& path, int rank, int world_size, Logger logger);
  ~Tracer();

  /// Call it before anything is added: the moment that is 0 in every rank's trace, on this rank's clock.
  void set_origin(TimePoint origin) noexcept { origin_ = origin; }

  /// These end now. A call with an `error` is written out at once.
  void add_call(std::string_view group, const Signature& call, TimePoint start,
                std::string_view error = {}) noexcept;
  void add_span(std::string_view name, TimePoint start) noexcept;

 private:
  void add(std::string_view name, std::string_view category, TimePoint start, std::string_view args,
           bool urgent);
  void flush() noexcept;

  ForkMark mark_;
  std::string path_;
  int rank_;
  Logger logger_;
  TimePoint origin_ = Clock::now();

  std::mutex mutex_;
  Fd file_;
  std::size_t written_ = 0;
  std::string pending_;
  TimePoint flushed_;
  bool failed_ = false;
};

}  // namespace collectives::detail
