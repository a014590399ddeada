// The public calls that fail a group, and that ask why it has failed.
#include <collectives/communicator.h>

#include <algorithm>

#include "base/errors.h"
#include "groups/group.h"

namespace collectives {
namespace {

/// The cause travels to every rank in one message of the control plane.
constexpr std::size_t longest_cause = 16384;

Error error_from(const detail::Failure& failure) { return {failure.code, failure.cause, failure.culprits}; }

}  // namespace

void Communicator::abort(std::string_view reason) noexcept {
  const std::string what = fmt::format("called abort(){}{}", reason.empty() ? "" : ": ", reason);
  fail(error_from(cpu_->team().own_failure(ErrorCode::aborted, what)));
}

void Communicator::fail(const Error& cause) noexcept {
  if (cpu_->in_forked_child()) return;
  const bool is_failure = cause.code() > ErrorCode::invalid_argument && cause.code() <= ErrorCode::system;
  detail::Failure failure{is_failure ? cause.code() : ErrorCode::aborted, cause.culprits(),
                          std::string(std::string_view(cause.what()).substr(0, longest_cause))};
  // The control plane indexes the world's members by culprit.
  const auto world_size = std::ssize(cpu_->team().plane()->world().members);
  std::vector<int>& culprits = failure.culprits;
  std::erase_if(culprits, [&](int culprit) { return culprit < 0 || culprit >= world_size; });
  std::ranges::sort(culprits);
  culprits.erase(std::unique(culprits.begin(), culprits.end()), culprits.end());
  cpu_->team().fail(failure);
  cuda_->team().fail(failure);
}

std::optional<Error> Communicator::failure() const {
  for (detail::Group* group : {cpu_.get(), cuda_.get()}) {
    if (!group->team().failed()) continue;
    group->refuse_if_forked();
    return error_from(*group->team().failure());
  }
  return std::nullopt;
}

void Communicator::throw_if_failed() const {
  cpu_->refuse_if_forked();
  cpu_->throw_if_failed();
  cuda_->throw_if_failed();
}

std::optional<Error> Communicator::find_disagreement(std::span<const std::string> values,
                                                     std::string_view headline,
                                                     std::string_view advice) const {
  if (std::ssize(values) != size()) {
    detail::throw_invalid("invalid argument in {}, find_disagreement: there are {} values for {} ranks",
                          cpu_->team().label(), values.size(), size());
  }
  detail::Opinions opinions = cpu_->team().opinions();
  for (int rank = 0; rank < size(); ++rank) opinions.add(rank, values[rank]);
  if (opinions.unanimous()) return std::nullopt;
  return error_from(opinions.violation(headline, advice));
}

}  // namespace collectives
