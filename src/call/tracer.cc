#include "call/tracer.h"

#include <collectives/recorder.h>
#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <filesystem>
#include <nlohmann/json.hpp>

#include "base/errors.h"
#include "base/text.h"
#include "base/thread.h"

namespace collectives {
namespace detail {
namespace {

constexpr std::string_view closing = "\n]}\n";
constexpr std::size_t most_pending_bytes = 65536;
constexpr Milliseconds longest_pending(50);

/// Bytes that are not UTF-8 become U+FFFD.
std::string json_string(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

double in_microseconds(Clock::duration duration) {
  return std::chrono::duration<double, std::micro>(duration).count();
}

/// Writing past `ulimit -f` would raise SIGXFSZ.
bool may_grow_to(std::size_t bytes) {
  rlimit limit{};
  errno = EFBIG;
  return ::getrlimit(RLIMIT_FSIZE, &limit) != 0 || bytes <= limit.rlim_cur;
}

bool write_at(int file, std::string_view bytes, std::size_t offset) {
  if (!may_grow_to(offset + bytes.size())) return false;
  errno = ENOSPC;  // what a short write means
  return ::pwrite(file, bytes.data(), bytes.size(), static_cast<off_t>(offset)) == std::ssize(bytes);
}

}  // namespace

Tracer::Tracer(const std::string& path, int rank, int world_size, Logger logger)
    : path_(path), rank_(rank), logger_(std::move(logger)) {
  std::error_code reported_by_open;
  std::filesystem::create_directories(std::filesystem::path(path).parent_path(), reported_by_open);
  file_ = Fd::make_private(::open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  if (!file_) throw_errno(fmt::format("write the trace {} (see COLLECTIVES_TRACE)", quote(path)));
  pending_ = fmt::format(
      R"({{"collectivesTraceVersion":{0},"distributedInfo":{{"rank":{1},"world_size":{2}}},"traceEvents":[)"
      "\n"
      R"({{"name":"process_name","ph":"M","pid":{1},"tid":0,"args":{{"name":"rank {1}"}}}})",
      format_version, rank, world_size);
  flush();
  flusher_ = start_thread("coll-trace", [this] { flush_in_background(); });
}

Tracer::~Tracer() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  flusher_.join();
}

void Tracer::add_call(std::string_view group, const Signature& call, TimePoint start,
                      std::string_view error) noexcept {
  std::string args = fmt::format(R"("group":{},"call":{})", json_string(group), json_string(describe(call)));
  if (is_collective(call.kind)) args += fmt::format(R"(,"sequence":{})", call.sequence);
  if (!error.empty()) args += fmt::format(R"(,"error":{})", json_string(error));
  add({to_string(call.kind), "collective", args, start, Clock::now()}, !error.empty());
}

std::string Tracer::format_arguments(std::span<const TraceArgument> arguments) {
  std::string members;
  for (const auto& [name, value, text] : arguments) {
    members += fmt::format("{}{}:{}", members.empty() ? "" : ",", json_string(name),
                           text.empty() ? std::to_string(value) : json_string(text));
  }
  return members;
}

void Tracer::add(const Span& span, bool urgent) {
  const std::string event = fmt::format(
      R"({{"name":{},"cat":{},"ph":"X","pid":{},"tid":{},"ts":{:.3f},"dur":{:.3f},"args":{{{}}}}})",
      json_string(span.name), json_string(span.category), rank_, span.track != 0 ? span.track : ::gettid(),
      in_microseconds(span.start - origin_), in_microseconds(span.end - span.start), span.arguments);
  const std::lock_guard lock(mutex_);
  if (pending_.empty()) changed_.notify_one();
  pending_ += ",\n" + event;
  // After a failure the process may end at any moment, so whatever follows is written at once too.
  failed_ |= urgent;
  if (failed_ || pending_.size() > most_pending_bytes) flush();
}

void Tracer::flush_in_background() {
  std::unique_lock lock(mutex_);
  do {
    changed_.wait(lock, [this] { return stopping_ || !pending_.empty(); });
    changed_.wait_for(lock, longest_pending, [this] { return stopping_; });
    flush();
  } while (!stopping_);
}

void Tracer::flush() noexcept {
  const std::size_t length = pending_.size();
  pending_ += closing;
  if (file_ && write_at(file_.get(), pending_, written_)) {
    written_ += length;
  } else if (file_) {
    logger_.write(LogLevel::warn, fmt::format("the trace {} ends here: {}", quote(path_),
                                              std::generic_category().message(errno)));
    if (::ftruncate(file_.get(), static_cast<off_t>(written_)) == 0) write_at(file_.get(), closing, written_);
    file_ = {};
  }
  pending_.clear();
}

}  // namespace detail

TraceSpan::TraceSpan(std::shared_ptr<detail::Tracer> tracer, std::string name, std::string category,
                     std::string arguments)
    : tracer_(std::move(tracer)),
      name_(std::move(name)),
      category_(std::move(category)),
      arguments_(std::move(arguments)),
      start_(tracer_ ? detail::Clock::now() : detail::TimePoint()) {}

TraceSpan::~TraceSpan() {
  if (!tracer_) return;
  if (tracer_->in_forked_child()) {
    detail::abandon(std::move(tracer_));
  } else {
    tracer_->add_span({name_, category_, arguments_, start_, detail::Clock::now()});
  }
}

}  // namespace collectives
