#include "bootstrap/store/state.h"

#include <algorithm>

#include "base/text.h"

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

StoreState::StoreState(std::string token, std::string ticket, const StoreLimits& limits, JobGuard guard)
    : token_(std::move(token)), ticket_(std::move(ticket)), limits_(limits), guard_(std::move(guard)) {
  check_token(token_);
}

ClientId StoreState::connect(TimePoint now) {
  if (strangers_.size() >= limits_.strangers) drop_stranger();
  const ClientId client = ++counters_.connections;
  strangers_.insert(client);
  set_due(client, sessions_[client], now + stall_limit);
  return client;
}

void StoreState::receive(ClientId client, std::string_view bytes, TimePoint now) {
  if (bytes.empty() || !sessions_.contains(client)) return;
  counters_.bytes_received += bytes.size();
  if (!absorb(client, bytes, now)) refuse(client);
}

/// False if the bytes break the protocol.
bool StoreState::absorb(ClientId client, std::string_view bytes, TimePoint now) {
  Session& session = sessions_.at(client);
  if (session.phase == Phase::getting || session.phase == Phase::meeting) return false;
  const bool stranger = session.phase == Phase::stranger;
  if (!stranger) set_due(client, session, now + stall_limit);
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
    const std::size_t small = max_overhead_bytes + (stranger ? 0 : limits_.key_bytes);
    if (size > small + (stranger ? 0 : limits_.value_bytes)) return false;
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
    if (strangers_.contains(client) != (request == Request::hello)) return refuse(client);
    if (request == Request::hello) return greet(client, reader);
    const auto key = reader.get<std::string>();
    check_sizes(limits_, key, {});
    switch (request) {
      case Request::set:
      case Request::set_if_absent:
        return put(client, key, reader.get<std::string>(), request == Request::set);
      case Request::get:
        return get(client, key, read_deadline(reader, now));
      case Request::erase:
        return reply(client, share(make_frame(values_.erase(key) > 0 ? Reply::ok : Reply::absent)));
      case Request::meet: {
        const TimePoint deadline = read_deadline(reader, now);
        return meet(client, key, read_claim(reader), deadline, now);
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
  if (!same_secret(reader.get<std::string>(), token_)) {
    return refuse(client, Error(ErrorCode::invalid_argument,
                                "the token is wrong; COLLECTIVES_TOKEN must be the same for the whole job"));
  }
  if (sessions_.size() - strangers_.size() >= limits_.connections) {
    return refuse(client, Error(ErrorCode::unavailable,
                                fmt::format("it is at its limit of {} connections", limits_.connections)));
  }
  strangers_.erase(client);
  reply(client, share(make_frame(Reply::ok, store_magic)));
}

void StoreState::put(ClientId client, const std::string& key, std::string_view value, bool overwrite) {
  check_sizes(limits_, key, value);
  if (overwrite || !values_.contains(key)) {
    if (!has_room(key.size() + value.size() + entry_bytes)) throw full_error();
    values_[key] = hold(make_frame(Reply::ok, value), key.size() + entry_bytes);
  }
  const Frame& stored = values_.at(key);
  reply(client, overwrite ? share(make_frame(Reply::ok)) : stored);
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
  set_due(client, session, deadline);
}

void StoreState::meet(ClientId client, const std::string& key, Claim claim, TimePoint deadline,
                      TimePoint now) {
  check_sizes(limits_, key, claim.payload);
  if (claim.rank < 0 || claim.rank >= claim.size || std::cmp_greater(claim.size, limits_.connections)) {
    throw_invalid("rank {} of {} cannot meet: the rank must be below the size, and the size at most {}",
                  claim.rank, claim.size, limits_.connections);
  }
  claim.host_name = claim.host_name.substr(0, longest_label);
  claim.library_version = claim.library_version.substr(0, longest_label);
  const std::size_t charge = key.size() + claim.payload.size() + entry_bytes;
  if (!has_room(charge)) throw full_error();
  Round& round = rounds_[key];
  const auto is_connected = [this](ClientId holder) { return sessions_.contains(holder); };
  if (const std::optional<Error> objection = guard_.objection(key, claim, round, is_connected)) {
    if (round.empty()) rounds_.erase(key);
    return reply(client, share(make_failure_frame(*objection)));
  }

  Session& session = sessions_.at(client);
  session.phase = Phase::meeting;
  session.key = key;
  session.charge = charge;
  held_ += charge;
  set_due(client, session, deadline);
  round.add(client, std::move(claim));
  if (round.full()) {
    round_ends_[key] = guard_.earliest_end(key, round);
    if (round_ends_[key] <= now) end_round(key);
  } else if (!round.agreed()) {
    round_ends_[key] = now + straggler_grace;
  }
}

/// Takes the key by value, because the caller's copy may belong to what this erases.
void StoreState::end_round(std::string key) {
  const Round& round = rounds_.at(key);
  const bool succeeded = round.full() && round.agreed();
  if (succeeded) guard_.record(key, round);
  const Frame frame = hold(succeeded ? make_frame(Reply::ok, random_hex(16), round.payloads())
                                     : make_failure_frame(round.failure()),
                           0);
  used_ = true;
  for (const ClientId client : round.clients()) reply(client, frame);
}

void StoreState::disconnect(ClientId client) {
  const auto found = sessions_.find(client);
  if (found == sessions_.end()) return;
  stop_waiting(client, found->second);
  take_input(found->second);
  strangers_.erase(client);
  sessions_.erase(found);
}

bool StoreState::drop_stranger() {
  if (strangers_.empty()) return false;
  refuse(*strangers_.begin());
  return true;
}

void StoreState::advance(TimePoint now) {
  while (!due_.empty() && due_.begin()->first <= now) {
    const ClientId client = due_.begin()->second;
    const Session& session = sessions_.at(client);
    if (session.phase == Phase::getting) {
      reply(client, share(make_frame(Reply::absent)));
    } else if (session.phase == Phase::meeting) {
      end_round(session.key);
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
    if (session.phase == Phase::meeting) return !session.key.starts_with(opening_prefix);
    return session.phase != Phase::stranger;
  });
}

void StoreState::reply(ClientId client, Frame frame) {
  stop_waiting(client, sessions_.at(client));
  actions_.push_back({.client = client, .send = std::move(frame), .close = false});
}

void StoreState::refuse(ClientId client, const std::optional<Error>& reason) {
  ++counters_.refusals;
  disconnect(client);
  actions_.push_back(
      {.client = client, .send = reason ? share(make_failure_frame(*reason)) : nullptr, .close = true});
}

void StoreState::stop_waiting(ClientId client, Session& session) {
  if (session.phase == Phase::getting) getters_.erase({session.key, client});
  if (session.phase == Phase::meeting) {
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
