// What a newcomer and the members of a job say to each other through a store. The newcomer waits for a key
// that holds its application, and a member invites it by setting that key.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "bootstrap/admission.h"

namespace collectives::detail {

struct Application {
  std::string pack() const;
  static Application unpack(std::string_view bytes);

  /// How many of its invitations have come to nothing.
  int failures = 0;
  /// When it began to wait, by the wall clock.
  Clock::rep since = 0;
  /// That of the rank whose place it would like to have, or negative.
  int original_rank = -1;
  Identity identity{};
};

/// What the keys of those who may join this job start with. Others are never seen.
std::string applications_for(const Job& job);

struct Invitation {
  std::string pack() const;
  static Invitation unpack(std::string_view bytes);

  JobFacts facts;
  Membership membership;
  /// What else the members want their newcomers to know.
  std::string welcome;
};

}  // namespace collectives::detail
