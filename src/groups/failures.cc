// The public calls that fail a group, and that ask why it has failed.
#include <collectives/communicator.h>

#include <algorithm>

#include "base/errors.h"
#include "groups/group.h"

namespace collectives {
namespace {

/// The cause travels to every rank in one message of the control plane.
constexpr std::size_t longest_cause = 16384;

Error error_in(detail::Group& group, const detail::Failure& failure) {
  return error_from(failure, group.team().plane()->world().members);
}

}  // namespace

void Communicator::abort(std::string_view reason) noexcept {
  const std::string what = fmt::format("called abort(){}{}", reason.empty() ? "" : ": ", reason);
  fail(error_in(*cpu_, cpu_->team().own_failure(ErrorCode::aborted, what)));
}

void Communicator::fail(const Error& cause) noexcept {
  if (cpu_->in_forked_child()) return;
  detail::Failure failure = failure_from(cause, cpu_->team().plane()->world().members);
  if (cause.code() <= ErrorCode::invalid_argument || cause.code() > ErrorCode::system)
    failure.code = ErrorCode::aborted;
  failure.cause.resize(std::min(failure.cause.size(), longest_cause));
  cpu_->team().fail(failure);
  cuda_->team().fail(failure);
}

std::optional<Error> Communicator::failure() const {
  for (detail::Group* group : {cpu_.get(), cuda_.get()}) {
    if (!group->team().failed()) continue;
    group->refuse_if_forked();
    return error_in(*group, *group->team().failure());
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
  return error_in(*cpu_, opinions.violation(headline, advice));
}

}  // namespace collectives
