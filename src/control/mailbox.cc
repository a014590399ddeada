#include "control/mailbox.h"

#include <algorithm>

namespace collectives::detail {

void Mailbox::deliver(int from, Message message) {
  const std::lock_guard lock(mutex_);
  Letter letter(from, std::move(message));
  if (try_to_answer(letter)) return;
  mail_.push_back(std::move(letter));
  changed_.notify_all();
}

std::optional<std::pair<int, Message>> Mailbox::try_receive(std::span<const int> senders, std::uint64_t topic,
                                                            TimePoint until) {
  std::unique_lock lock(mutex_);
  auto found = mail_.end();
  const auto has_come = [&] {
    found = std::ranges::find_if(mail_, [&](const Letter& letter) {
      return letter.second.envelope.topic == topic &&
             std::ranges::find(senders, letter.first) != senders.end();
    });
    return found != mail_.end();
  };
  if (!changed_.wait_until(lock, until, has_come)) return std::nullopt;
  Letter letter = std::move(*found);
  mail_.erase(found);
  return letter;
}

std::shared_ptr<void> Mailbox::answer_outsiders(std::uint64_t topic, std::vector<int> insiders,
                                                std::string body) {
  auto answer = std::make_shared<Answer>(Answer{std::move(insiders), std::move(body)});
  const std::lock_guard lock(mutex_);
  std::erase_if(answers_, [](const auto& entry) { return entry.second.expired(); });
  answers_[topic] = answer;
  std::erase_if(mail_, [this](const Letter& letter) { return try_to_answer(letter); });
  return answer;
}

bool Mailbox::is_answering(std::uint64_t topic) {
  const std::lock_guard lock(mutex_);
  return answers_.contains(topic) && !answers_[topic].expired();
}

bool Mailbox::try_to_answer(const Letter& letter) {
  const auto& [from, message] = letter;
  const auto found = answers_.find(message.envelope.topic);
  const auto answer = found == answers_.end() ? nullptr : found->second.lock();
  if (!answer || std::ranges::count(answer->insiders, from) != 0) return false;
  // Two mailboxes would otherwise answer each other for ever.
  const bool knows = message.envelope.kind == MessageKind::standing_answer || message.body == answer->body;
  if (!knows) send_(from, message.envelope.topic, answer->body);
  return true;
}

}  // namespace collectives::detail
