// How the leader of a ballot arrives at a verdict.
#include "base/text.h"
#include "base/wire.h"
#include "bootstrap/store/protocol.h"
#include "groups/succession.h"
#include "net/address.h"

namespace collectives::detail {
namespace {

/// `answers` are to the order to seek.
void note_identities(const Consensus::Answers& answers, std::vector<Survivor>& survivors) {
  for (Survivor& survivor : survivors)
    survivor.identity = decode_identity(WireReader(answers.at(survivor.rank)).get<std::string>());
}

}  // namespace

std::string Verdict::pack() const { return encode(kind, id, encode_failure(failure)); }

Verdict Verdict::unpack(std::string_view bytes, int plane_size) {
  WireReader reader(bytes);
  return {reader.get<Kind>(), reader.get<std::uint64_t>(),
          decode_failure(reader.get<std::string>(), plane_size)};
}

std::string SuccessionParty::propose(const Consensus::Answers& roll) { return choose(roll).pack(); }

Verdict SuccessionParty::choose(const Consensus::Answers& roll) {
  std::vector<Survivor> survivors;
  std::map<int, OpKind> intents;
  std::set<Overlay::RankPair> broken_links = blamed_links(team_);
  std::set<Overlay::RankPair> given_up;
  for (const auto& [rank, answer] : roll) {
    WireReader reader(answer);
    intents[rank] = reader.get<OpKind>();
    // Those on the roll have answered the roster since, so they were running.
    for (std::set<Overlay::RankPair>* links : {&given_up, &broken_links}) {
      for (const int other : reader.get<std::vector<int>>()) {
        if (roll.contains(other))
          links->insert(std::minmax(team_.plane_ranks()[rank], team_.plane_ranks()[other]));
      }
    }
    survivors.push_back({rank, reader.get<std::uint64_t>(), reader.get<std::uint64_t>()});
    Failure problem = decode_failure(reader.get<std::string>(), team_.plane()->size());
    if (problem_.cause.empty() || (problem_.is_absence() && !problem.is_absence()))
      problem_ = std::move(problem);
  }
  if (const auto disagreement = find_disagreement(intents)) return *disagreement;
  if (!problem_.is_absence()) return {.kind = Verdict::Kind::error, .failure = problem_};
  // A control plane never takes back a rank that it has given up, but repair() can make a new one.
  const bool renews_plane = intent_ == OpKind::repair && !given_up.empty();
  if (!renews_plane) broken_links.merge(given_up);
  if (intent_ != OpKind::grow) leave_out_broken_links(team_, broken_links, survivors);

  const std::size_t vacancies = intent_ == OpKind::repair ? team_.plane_ranks().size() - survivors.size() : 0;
  std::vector<Newcomer> newcomers;
  if (intent_ == OpKind::grow) {
    // Whoever has failed to join applies again, and has another chance in the next call.
    if (attempts_++ == 0) newcomers = find_newcomers(survivors);
    if (newcomers.empty()) return {.kind = Verdict::Kind::nobody_joins};
  } else if (vacancies != 0) {
    newcomers = find_newcomers(survivors);
    if (newcomers.size() < vacancies) return too_few(survivors, newcomers.size());
  } else if (renews_plane) {
    note_identities(consensus_.ask(encode(Order::seek, ranks_of(survivors))), survivors);
  }

  WireWriter order;
  order.put(Order::prepare).put(ranks_of(survivors));
  if (newcomers.empty() && !renews_plane) {
    order.put(Welcome{.report = report_on(team_, survivors)}.pack()).put("");
  } else {
    const Invitation invitation = plan_world(*old_.cpu, survivors, newcomers);
    order.put(invitation.welcome).put(invitation.pack());
    for (const Newcomer& newcomer : newcomers) order.put(newcomer.finder).put(newcomer.packed);
  }
  consensus_.ask(order.take());
  consensus_.ask(encode(Order::connect));
  const std::vector links(broken_links.begin(), broken_links.end());
  return {.id = consensus_.ballot_id(),
          .failure = links.empty()
                         ? Failure()
                         : broken_links_failure(ErrorCode::aborted, links, team_.plane()->world().members)};
}

std::optional<Verdict> SuccessionParty::find_disagreement(const std::map<int, OpKind>& intents) {
  Opinions opinions = team_.opinions();
  bool any_grows = false;
  for (const auto& [rank, intent] : intents) {
    opinions.add(rank, describe({.kind = intent}));
    any_grows |= intent == OpKind::grow;
  }
  if (!any_grows) {
    if (opinions.unanimous()) return std::nullopt;
    return Verdict{.kind = Verdict::Kind::error,
                   .failure = opinions.violation("the survivors disagree on how to go on",
                                                 "All must call shrink(), or all repair().")};
  }
  if (opinions.unanimous() && std::ssize(intents) == team_.size()) return std::nullopt;

  // A member that is in another call has failed the group first.
  std::optional<Failure> failure = team_.failure();
  if (!failure) failure = team_.find_any_departure();
  if (!failure) {
    failure = {.code = ErrorCode::peer_lost};
    for (int rank = 0; rank < team_.size(); ++rank) {
      if (intents.contains(rank)) continue;
      failure->culprits.push_back(team_.plane_ranks()[rank]);
      if (!team_.has_departed(rank)) failure->code = ErrorCode::timeout;
    }
    // One that is running may still be waiting, in the collective before the ballot, for one that is not.
    const std::vector<Sighting> sightings = team_.plane()->survey();
    const auto is_running = [&](int rank) { return sightings[rank].state == Sighting::State::answered; };
    if (!std::ranges::all_of(failure->culprits, is_running)) std::erase_if(failure->culprits, is_running);
    failure->cause = describe_ranks(team_.plane()->world().members, failure->culprits) + " fell silent";
  }
  return Verdict{.kind = Verdict::Kind::group_failed, .failure = std::move(*failure)};
}

/// Also fills in the survivors' identities.
std::vector<Newcomer> SuccessionParty::find_newcomers(std::vector<Survivor>& survivors) {
  const std::size_t vacancies = team_.plane_ranks().size() - survivors.size();
  if (!team_.plane()->world().job->has_port()) return {};
  if (!newcomers_deadline_) newcomers_deadline_ = deadline_after(old_.cpu->settings().timeout);
  // A silent newcomer can use up the time while a good one waits, so a few attempts are made even then.
  constexpr int most_late_attempts = 3;
  if (Clock::now() >= *newcomers_deadline_ && late_attempts_++ >= most_late_attempts) return {};

  std::vector<Newcomer> waiting;
  const Consensus::Answers* answers = &consensus_.ask(encode(Order::seek, ranks_of(survivors)));
  for (;; answers = &consensus_.ask_again()) {
    waiting.clear();
    for (const auto& [rank, answer] : *answers) {
      WireReader reader(answer);
      reader.get<std::string>();
      for (const std::string& packed : reader.get<std::vector<std::string>>()) {
        try {
          waiting.push_back({rank, packed, Application::unpack(packed)});
        } catch (const Error&) {
          continue;  // it is no application, and must not keep out those that are
        }
      }
    }
    put_in_order(waiting);
    if (waiting.size() >= vacancies || Clock::now() >= *newcomers_deadline_) break;
  }
  note_identities(*answers, survivors);

  std::size_t wanted = vacancies;
  if (intent_ == OpKind::grow) {
    // One that has failed before goes alone, so that it cannot keep another out.
    const auto fresh =
        std::ranges::count(waiting, 0, [](const Newcomer& one) { return one.application.failures; });
    wanted =
        std::min<std::size_t>(std::max<std::size_t>(fresh, 1), StoreLimits().connections - survivors.size());
  }
  waiting.resize(std::min(waiting.size(), wanted));
  return waiting;
}

Verdict SuccessionParty::too_few(const std::vector<Survivor>& survivors, std::size_t found) const {
  const Admission& world = team_.plane()->world();
  Failure failure{ErrorCode::timeout, team_.plane_ranks(team_.others_than(ranks_of(survivors)))};
  failure.cause = fmt::format("{} of {} newcomers came within {}, to replace {}", found,
                              failure.culprits.size(), format_duration(old_.cpu->settings().timeout),
                              describe_ranks(world.members, failure.culprits));
  if (!problem_.cause.empty()) failure.cause += "\n  an attempt to admit some failed: " + problem_.cause;
  if (world.job->has_port()) {
    failure.cause += fmt::format(
        "\nStart them with `collectives run --join {}` or --max-replacements, and call repair() again.",
        format_endpoint(team_.member(survivors.front().rank).addresses.front(), world.job->home.port));
  } else {
    failure.cause =
        "no newcomer can find this job, since it was started without MASTER_ADDR and MASTER_PORT.";
  }
  failure.cause += " shrink() goes on without them.";
  return {.kind = Verdict::Kind::too_few, .failure = std::move(failure)};
}

}  // namespace collectives::detail
