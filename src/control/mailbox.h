#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "base/clock.h"
#include "control/message.h"

namespace collectives::detail {

/// The mail that has come for one team, by topic. Ranks here are the team's.
class Mailbox {
 public:
  using Send = std::function<void(int to, std::uint64_t topic, std::string_view body)>;

  /// `send` carries the automatic answers.
  explicit Mailbox(Send send) : send_(std::move(send)) {}

  void deliver(int from, Message message);
  /// Waits until `until` for mail from one of `senders`, whatever has happened to the team.
  std::optional<std::pair<int, Message>> try_receive(std::span<const int> senders, std::uint64_t topic,
                                                     TimePoint until);

  /// Answers all mail on `topic` with `body`, for as long as the result lives, unless it comes from one of
  /// `insiders`.
  std::shared_ptr<void> answer_outsiders(std::uint64_t topic, std::vector<int> insiders, std::string body);
  bool is_answering(std::uint64_t topic);

 private:
  using Letter = std::pair<int, Message>;
  struct Answer {
    std::vector<int> insiders;
    std::string body;
  };

  /// Needs the lock.
  bool try_to_answer(const Letter& letter);

  Send send_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<Letter> mail_;
  std::unordered_map<std::uint64_t, std::weak_ptr<Answer>> answers_;
};

}  // namespace collectives::detail
