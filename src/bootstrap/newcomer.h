// How a process waits to be let into a running job.
#pragma once

#include "bootstrap/admission.h"

namespace collectives::detail {

/// Waits in the first store that answers: at `addresses`, or on the hosts of the job's members. It moves on
/// when that store is lost, and has no deadline while the job runs.
///
/// Throws `unavailable` when the job has ended, `timeout` when there has been no sign of it for the timeout,
/// invalid_argument for a wrong secret, and contract_violation for another version or other settings.
Admission await_invitation(const std::shared_ptr<Job>& job, std::vector<StoreAddress> addresses);
/// The same, after an invitation that has come to nothing.
Admission await_another_invitation(const std::shared_ptr<Job>& job);

}  // namespace collectives::detail
