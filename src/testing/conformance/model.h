// A collective call as a value, and what it must do to memory.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <random>
#include <vector>

#include "testing/conformance/suite.h"

namespace collectives::test {

enum class Kind {
  all_reduce,
  reduce,
  reduce_scatter,
  reduce_scatter_v,
  broadcast,
  all_gather,
  all_gather_v,
  gather,
  scatter,
  all_to_all,
  all_to_all_v
};

inline constexpr std::array reducing_kinds = {Kind::all_reduce, Kind::reduce, Kind::reduce_scatter,
                                              Kind::reduce_scatter_v};
inline constexpr std::array all_kinds = {Kind::all_reduce,       Kind::reduce,      Kind::reduce_scatter,
                                         Kind::reduce_scatter_v, Kind::broadcast,   Kind::all_gather,
                                         Kind::all_gather_v,     Kind::gather,      Kind::scatter,
                                         Kind::all_to_all,       Kind::all_to_all_v};

constexpr bool reduces(Kind kind) { return kind <= Kind::reduce_scatter_v; }
/// Whether a buffer holds one block for each rank.
constexpr bool has_blocks(Kind kind) {
  return kind != Kind::all_reduce && kind != Kind::reduce && kind != Kind::broadcast;
}

/// Ranks that start from one seed draw the same numbers, and so make matching calls.
class Dice {
 public:
  explicit Dice(std::uint64_t seed) : engine_(seed) {}

  std::uint64_t seed() { return engine_(); }
  std::size_t below(std::size_t limit) { return engine_() % limit; }
  bool flip() { return below(2) == 1; }
  template <class List>
  auto pick(const List& list) {
    return list[below(list.size())];
  }

 private:
  std::mt19937_64 engine_;
};

struct Call {
  Kind kind = Kind::all_reduce;
  DataType type = DataType::float32;
  ReduceOp op = ReduceOp::sum;
  /// The elements in one block. The blocks of a _v operation vary from none to this many.
  std::size_t count = 0;
  int root = 0;
  bool in_place = false;  ///< Where the operation allows it.
  bool async = false;
  bool omit_unused = false;  ///< Ranks other than the root pass an empty buffer for the one it alone needs.
  std::uint64_t seed = 0;    ///< Chooses the data, the alignment and the blocks of a _v operation.
};

/// Leaves the rest of the call to chance.
Call random_call(const Rank& self, Dice& dice, Kind kind, DataType type, ReduceOp op, std::size_t count);

/// The reductions that the group under test offers for `type`.
std::vector<ReduceOp> ops_for(const Rank& self, DataType type);

/// Every input repeats a short pattern, so that the right result of a large call costs only a copy.
struct Patterns {
  std::vector<Bytes> inputs;  ///< One for each rank, all of one length.
  Bytes reduced;
  /// How far each element may be from `reduced`; infinity allows anything. Empty asks for the same bits.
  std::vector<double> tolerance{};
};

enum class Values {
  exact,    ///< Floats reduce to the same result in any order and any precision.
  rounded,  ///< Floats need rounding at every step.
  special   ///< Extremes, infinities and NaNs.
};

Patterns make_patterns(const Rank& self, const Call& call, Values values);

/// The distance from 1 to the next number of a floating-point type.
double epsilon(DataType type);

/// Makes the call, and fails the test unless the output is right and nothing else has changed. Returns the
/// output. Once the test has failed it does nothing, which keeps the report short.
Bytes check_call(Rank& self, const Call& call, const Patterns& patterns);
Bytes check_call(Rank& self, const Call& call);

}  // namespace collectives::test
