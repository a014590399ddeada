#include "bootstrap/store/state.h"

#include <algorithm>

#include "base/hash.h"
#include "base/text.h"
#include "bootstrap/secret.h"

namespace collectives::detail {
namespace {

/// Charged for the bookkeeping of each entry, so that empty ones are not free.
constexpr std::size_t entry_bytes = 256;
constexpr std::size_t longest_label = 256;

StoreState::Frame share(std::string frame) { return std::make_shared<const std::string>(std::move(frame)); }

TimePoint read_deadline(WireReader& reader, TimePoint now) {
  return deadline_after(Milliseconds(std::max<std::int64_t>(reader.get<std::int64_t>(), 0)), now);
}

}  // namespace

StoreState::StoreState(std::string_view secret, std::string ticket, const StoreLimits& limits, JobGuard guard)
    : secret_digest_(hash_text(secret)),
      instance_(hash_text(random_hex(8))),
      ticket_(std::move(ticket)),
      limits_(limits),
      guard_(std::move(guard)) {}

void StoreState::receive(ClientId client, std::string_view bytes, TimePoint now) {
  if (bytes.empty() || !is_connected(client)) return;
  counters_.bytes_received += bytes.size();
  if (!absorb(client, bytes, now)) refuse(client);
}

/// False if the bytes break the protocol.
bool StoreState::absorb(ClientId client, std::string_view bytes, TimePoint now) {
  Session& session = sessions_.at(client);
  if (session.phase == Phase::getting || session.phase == Phase::rendezvous) return false;
  const bool trusted = session.phase != Phase::unauthenticated;
  if (trusted) set_due(client, session, now + stall_limit);
  idle_.erase({session.watched, client});
  const auto keep = [&](std::size_t count) {
    session.input += bytes.substr(0, count);
    held_ += count;
    bytes.remove_prefix(count);
  };

  if (session.skipped == 0) {
    if (session.input.size() < sizeof(FrameSize)) {
      keep(std::min(bytes.size(), sizeof(FrameSize) - session.input.size()));
      if (session.input.size() < sizeof(FrameSize)) return true;
    }
    const std::size_t size = WireReader(session.input).get<FrameSize>();
    const std::size_t small = max_overhead_bytes + (trusted ? limits_.key_bytes : 0);
    if (size > small + (trusted ? limits_.value_bytes : 0)) return false;
    const std::size_t missing = sizeof(FrameSize) + size - session.input.size();
    if (bytes.size() > missing) return false;
    // Small requests are always read, so that a full store can still be read and emptied.
    if (size <= small || has_room(missing)) {
      const bool complete = bytes.size() == missing;
      keep(bytes.size());
      if (complete) handle(client, std::string_view(take_input(session)).substr(sizeof(FrameSize)), now);
      return true;
    }
    take_input(session);
    session.skipped = missing;
  }

  if (bytes.size() > session.skipped) return false;
  session.skipped -= bytes.size();
  if (session.skipped == 0) reply(client, share(make_failure_frame(full_error())));
  return true;
}

void StoreState::handle(ClientId client, std::string_view body, TimePoint now) {
  ++counters_.requests;
  WireReader reader(body);
  try {
    const auto request = reader.get<Request>();
    Session& session = sessions_.at(client);
    if ((session.phase == Phase::unauthenticated) != (request == Request::hello)) return refuse(client);
    if (request == Request::hello) return greet(client, reader);
    session.has_asked = true;
    const auto key = reader.get<std::string>();
    check_sizes(limits_, key, {});
    switch (request) {
      case Request::set:
        put(key, reader.get<std::string>());
        return reply(client, share(make_frame(Reply::ok)));
      case Request::compare_and_set: {
        const auto value = reader.get<std::string>();
        return compare_and_set(client, key, value, reader.get<std::vector<std::string>>());
      }
      case Request::get:
        return get(client, key, read_deadline(reader, now));
      case Request::erase:
        return reply(client, share(make_frame(values_.erase(key) > 0 ? Reply::ok : Reply::absent)));
      case Request::rendezvous: {
        const TimePoint deadline = read_deadline(reader, now);
        return rendezvous(client, key, read_claim(reader), deadline, now);
      }
      case Request::is_watched: {
        const bool is_watched = last_look_.first == key && now < last_look_.second + renewal_grace;
        return reply(client, share(make_frame(is_watched ? Reply::ok : Reply::absent)));
      }
      case Request::applications:
        last_look_ = {key, now};
        return reply(client, share(make_frame(Reply::ok, applications(key, now))));
      case Request::redirect: {
        const int size = reader.get<int>();
        redirect(key, size, reader.get<std::vector<int>>());
        return reply(client, share(make_frame(Reply::ok)));
      }
      default:
        return refuse(client);
    }
  } catch (const Error& error) {
    // Anything else is a frame that ends early.
    if (error.code() != ErrorCode::invalid_argument) return refuse(client);
    reply(client, share(make_failure_frame(error)));
  }
}

void StoreState::greet(ClientId client, WireReader& reader) {
  if (reader.get<std::uint32_t>() != store_magic) return refuse(client);
  if (const auto version = reader.get<std::uint32_t>(); version != store_protocol_version) {
    return refuse(client, Error(ErrorCode::contract_violation,
                                fmt::format("it speaks protocol version {} and this process version {}; use "
                                            "one version of the library for the whole job",
                                            store_protocol_version, version)));
  }
  if (const auto ticket = reader.get<std::string>(); !ticket.empty() && (used_ || ticket != ticket_)) {
    return refuse(client, Error(ErrorCode::unavailable, "it belongs to another world"));
  }
  if (reader.get<std::uint64_t>() != secret_digest_) {
    return refuse(client, Error(ErrorCode::invalid_argument, std::string(different_secrets)));
  }
  if (sessions_.size() - unauthenticated_.size() - parked_.size() >= limits_.connections) {
    return refuse(client, Error(ErrorCode::unavailable,
                                fmt::format("it is at its limit of {} connections", limits_.connections)));
  }
  reply(client, share(make_frame(Reply::ok, store_magic, instance_)));
}

void StoreState::compare_and_set(ClientId client, const std::string& key, std::string_view value,
                                 const std::vector<std::string>& expected) {
  const auto found = values_.find(key);
  const Frame absent = share(make_frame(Reply::absent));
  const Frame before = found != values_.end() ? found->second : absent;
  if (*before == (expected.empty() ? *absent : make_frame(Reply::ok, expected.front()))) put(key, value);
  reply(client, before);
}

void StoreState::put(const std::string& key, std::string_view value) {
  check_sizes(limits_, key, value);
  if (!has_room(key.size() + value.size() + entry_bytes)) throw full_error();
  const Frame& stored = values_[key] = hold(make_frame(Reply::ok, value), key.size() + entry_bytes);
  std::erase_if(applications_, [&](const auto& entry) { return entry.second.first == key; });
  for (auto getter = getters_.lower_bound({key, 0}); getter != getters_.end() && getter->first == key;) {
    reply((getter++)->second, stored);  // which erases that entry
  }
}

void StoreState::get(ClientId client, const std::string& key, TimePoint deadline) {
  if (const auto found = values_.find(key); found != values_.end()) return reply(client, found->second);
  Session& session = sessions_.at(client);
  session.phase = Phase::getting;
  session.key = key;
  getters_.emplace(key, client);
  waiting_.insert(client);
  set_due(client, session, deadline);
  if (key.starts_with(application_prefix)) applications_[client] = {key, deadline + renewal_grace};
}

std::vector<std::string> StoreState::applications(std::string_view prefix, TimePoint now) const {
  std::vector<std::string> found;
  for (const auto& [client, application] : applications_) {
    const auto& [key, lapses] = application;
    if (key.starts_with(prefix) && now < lapses) found.push_back(key.substr(prefix.size()));
  }
  return found;
}

void StoreState::redirect(const std::string& key, int size, const std::vector<int>& ranks) {
  const auto round = rounds_.find(key);
  if (round == rounds_.end()) return;
  // A claim to any other rank shows that a whole job is starting.
  for (const auto& [client, claim] : round->second.claims()) {
    if (claim.size != size || std::ranges::count(ranks, claim.rank) == 0) return;
  }
  const Frame frame =
      share(make_failure_frame({ErrorCode::contract_violation, std::string(place_is_vacant)}));
  for (const ClientId client : round->second.clients()) reply(client, frame);
}

void StoreState::rendezvous(ClientId client, const std::string& key, Claim claim, TimePoint deadline,
                            TimePoint now) {
  check_sizes(limits_, key, claim.payload);
  if (claim.rank < 0 || claim.rank >= claim.size || std::cmp_greater(claim.size, limits_.connections)) {
    throw_invalid("rank {} of {} cannot meet: the rank must be below the size, and the size at most {}",
                  claim.rank, claim.size, limits_.connections);
  }
  // A claim that comes back is no new arrival, and must not put off the end of a dispute.
  TimePoint dispute_end = now + straggler_grace;
  if (const auto parked = parked_.find(claim.id); parked != parked_.end()) {
    if (const auto end = round_ends_.find(key); end != round_ends_.end()) dispute_end = end->second;
    Frame answer = std::move(sessions_.at(parked->second).answer);
    forget(parked->second);
    if (answer) return reply(client, std::move(answer));
  }
  claim.host_name = claim.host_name.substr(0, longest_label);
  claim.library_version = claim.library_version.substr(0, longest_label);
  const std::size_t charge = key.size() + claim.payload.size() + entry_bytes;
  if (!has_room(charge)) throw full_error();
  Round& round = rounds_[key];
  const auto is_running = [this](ClientId holder) { return is_connected(holder); };
  if (const std::optional<Error> objection = guard_.objection(key, claim, round, is_running)) {
    if (round.empty()) rounds_.erase(key);
    return reply(client, share(make_failure_frame(*objection)));
  }

  Session& session = sessions_.at(client);
  session.phase = Phase::rendezvous;
  session.key = key;
  session.charge = charge;
  session.deadline = deadline;
  session.claim_id = claim.id;
  held_ += charge;
  waiting_.insert(client);
  set_due(client, session, deadline);
  round.add(client, std::move(claim));
  if (round.full()) {
    round_ends_[key] = guard_.earliest_end(key, round);
    if (round_ends_[key] <= now) end_round(key);
  } else if (!round.agreed()) {
    round_ends_[key] = dispute_end;
  }
}

/// Takes the key by value, because the caller's copy may belong to what this erases.
void StoreState::end_round(std::string key) {
  const Round& round = rounds_.at(key);
  const bool succeeded = round.full() && round.agreed();
  const bool watched = succeeded && guard_.record(key, round);
  const Frame frame = hold(succeeded ? make_frame(Reply::ok, random_hex(16), round.payloads())
                                     : make_failure_frame(explain_failure(round)),
                           0);
  std::map<ClientId, Frame> replies;
  for (const auto& [client, claim] : round.claims()) {
    const auto objection = succeeded ? std::nullopt : guard_.late_objection(key, claim, round);
    replies[client] = objection ? share(make_failure_frame(*objection)) : frame;
    sessions_.at(client).watched |= watched;
  }
  used_ = true;
  saw_wrong_secret_ = false;
  for (auto& [client, own] : replies) reply(client, std::move(own));
}

Error StoreState::explain_failure(const Round& round) const {
  Error error = round.failure();
  if (!saw_wrong_secret_ || error.code() != ErrorCode::timeout) return error;
  return {error.code(), fmt::format("{}. A process was refused because {}", error.what(), different_secrets),
          error.culprits()};
}

void StoreState::advance(TimePoint now) {
  while (!due_.empty() && due_.begin()->first <= now) {
    const ClientId client = due_.begin()->second;
    const Session& session = sessions_.at(client);
    if (session.phase == Phase::getting) {
      reply(client, share(make_frame(Reply::absent)));
    } else if (session.phase == Phase::rendezvous && session.deadline <= now) {
      end_round(session.key);
    } else if (session.parked) {
      forget(client);
    } else if (idle_.contains({session.watched, client})) {
      close(client, nullptr);
    } else {
      refuse(client);
    }
  }
  for (auto end = round_ends_.begin(); end != round_ends_.end();) {
    const auto current = end++;
    if (current->second <= now) end_round(current->first);
  }
}

std::optional<TimePoint> StoreState::next_due() const {
  if (due_.empty()) return std::nullopt;  // a round has members, which are due
  TimePoint next = due_.begin()->first;
  for (const auto& [key, end] : round_ends_) next = std::min(next, end);
  return next;
}

bool StoreState::busy() const {
  return std::ranges::any_of(due_, [this](const auto& entry) {
    const Session& session = sessions_.at(entry.second);
    if (session.phase == Phase::rendezvous) return !session.key.starts_with(join_prefix);
    if (session.phase == Phase::getting) return !session.key.starts_with(application_prefix);
    if (session.phase == Phase::ready) return !session.input.empty() || session.skipped != 0;
    return session.phase != Phase::unauthenticated;
  });
}

void StoreState::reply(ClientId client, Frame frame) {
  Session& session = sessions_.at(client);
  stop_waiting(client, session);
  if (!session.parked)
    return actions_.push_back({.client = client, .send = std::move(frame), .close = false});
  session.phase = Phase::answered;
  session.answer = std::move(frame);
  set_due(client, session, session.back_by);
}

void StoreState::refuse(ClientId client, const std::optional<Error>& reason) {
  ++counters_.refusals;
  close(client, reason ? share(make_failure_frame(*reason)) : nullptr);
}

void StoreState::stop_waiting(ClientId client, Session& session) {
  waiting_.erase(client);
  if (session.phase == Phase::unauthenticated) unauthenticated_.erase({session.deadline, client});
  if (session.phase == Phase::getting) getters_.erase({session.key, client});
  if (session.phase == Phase::rendezvous) {
    Round& round = rounds_.at(session.key);
    round.remove(client);
    if (round.agreed() && !round.full()) round_ends_.erase(session.key);
    if (round.empty()) rounds_.erase(session.key);
  }
  held_ -= std::exchange(session.charge, 0);
  session.phase = Phase::ready;
  set_due(client, session, std::nullopt);
}

void StoreState::set_due(ClientId client, Session& session, std::optional<TimePoint> due) {
  if (session.due) due_.erase({*session.due, client});
  session.due = due;
  if (due) due_.emplace(*due, client);
}

std::string StoreState::take_input(Session& session) {
  held_ -= session.input.size();
  return std::exchange(session.input, {});
}

Error StoreState::full_error() const {
  return {ErrorCode::invalid_argument,
          fmt::format("the request would take the store past its limit of {} bytes", limits_.total_bytes)};
}

StoreState::Frame StoreState::hold(std::string frame, std::size_t extra_bytes) {
  const std::size_t bytes = frame.size() + extra_bytes;
  held_ += bytes;
  return {new std::string(std::move(frame)), [this, bytes](const std::string* held) {
            held_ -= bytes;
            delete held;
          }};
}

}  // namespace collectives::detail
