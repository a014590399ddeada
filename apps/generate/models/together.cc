#include "models/together.h"

#include <algorithm>
#include <future>

#include "base/clock.h"
#include "base/errors.h"
#include "base/thread.h"
#include "base/wire.h"

namespace collectives::detail {
namespace {

/// The ranks gather round after round until none says this. The others say nothing, or their error.
constexpr std::string_view still_working = ".";

}  // namespace

/// Takes part in the rounds for a rank that is at work, as long as that makes progress.
class Heartbeat {
 public:
  Heartbeat(GroupCoordinator& group, Progress& progress)
      : thread_(start_thread("coll-heartbeat", [this, &group, &progress] { beat(group, progress); })) {}
  Heartbeat(const Heartbeat&) = delete;
  Heartbeat& operator=(const Heartbeat&) = delete;
  ~Heartbeat() {
    finished_.set_value();
    thread_.join();
  }

 private:
  void beat(GroupCoordinator& group, Progress& progress) const {
    const Milliseconds pause = std::clamp(group.timeout() / 8, Milliseconds(1), Milliseconds(500));
    try {
      while (end_.wait_for(pause) == std::future_status::timeout) {
        Progress::State state = Progress::State::advanced;
        progress.state_.compare_exchange_strong(state, Progress::State::idle);
        if (state != Progress::State::idle) group.all_gather_bytes(still_working);
      }
    } catch (const std::exception&) {
      // The group's next call throws the same.
      progress.is_in_vain_ = true;
    }
  }

  std::promise<void> finished_;
  std::future<void> end_ = finished_.get_future();
  std::thread thread_;
};

void Progress::advance() {
  if (is_in_vain_) throw Error(ErrorCode::aborted, "the other ranks are no longer waiting");
  state_ = State::advanced;
}

void fail_together(GroupCoordinator& group, const std::function<void(Progress&)>& work) {
  std::string failure;
  try {
    Progress progress;
    std::optional<Heartbeat> heartbeat;
    if (group.size() > 1) heartbeat.emplace(group, progress);
    work(progress);
  } catch (const Error& error) {
    failure = encode(error.code(), std::string_view(error.what()));
  } catch (const std::exception& error) {
    failure = encode(ErrorCode::system, std::string_view(error.what()));
  }
  std::vector<std::string> failures;
  do {
    failures = group.all_gather_bytes(failure);
  } while (std::ranges::count(failures, still_working) > 0);
  const auto first = std::ranges::find_if_not(failures, &std::string::empty);
  if (first == failures.end()) return;

  WireReader reader(*first);
  const auto code = reader.get<ErrorCode>();
  const auto text = reader.get<std::string>();
  if (std::ranges::count(failures, *first) == group.size()) throw Error(code, text);
  const int rank = group.ranks()[first - failures.begin()];
  throw Error(code, fmt::format("rank {}: {}", rank, text), {rank});
}

}  // namespace collectives::detail
