// From a launcher's variables, an address or a caller's store to the list of a world's members.
#pragma once

#include <collectives/store.h>

#include <string_view>

#include "bootstrap/admission.h"

namespace collectives::detail {

/// These fail on every rank that came, naming the ranks at fault, when a rank never comes, two claim one
/// rank, or world sizes or library versions differ. A newcomer waits until a running job invites it.
Admission join_from_environment(const JoinOptions& options);
Admission join_at(int rank, int size, std::string_view address, const JoinOptions& options);
Admission join_through(int rank, int size, Store& store, const JoinOptions& options);
Admission join_launch(const LaunchInfo& launch, const JoinOptions& options);

}  // namespace collectives::detail
