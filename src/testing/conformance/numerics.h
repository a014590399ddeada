#pragma once

#include <span>
#include <vector>

#include "testing/conformance/model.h"

namespace collectives::test {

std::size_t digest_of(ByteView bytes);

/// Checks an all_reduce for each type and reduction, and returns digests of the results.
std::vector<std::size_t> reduce_everything(Rank& self, std::span<const DataType> types, Values values,
                                           bool with_large);

void expect_same_on_every_rank(Rank& self, const std::vector<std::size_t>& digests);

}  // namespace collectives::test
