// Drives the store's state machine from arbitrary bytes, for libFuzzer and for a seeded unit test.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "bootstrap/store/server.h"

namespace collectives::detail {

/// A script is a list of steps: a byte that picks a client and what it does, a length byte, and that many
/// bytes. Throws std::logic_error when the store breaks one of its invariants.
StoreCounters run_store_script(std::string_view script);

/// Well-formed scripts to mutate.
std::vector<std::string> seed_store_scripts();

}  // namespace collectives::detail
