#include "testing/conformance/model.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <optional>
#include <set>

#include "base/names.h"

namespace collectives::test {
namespace {

using Counts = std::vector<std::size_t>;

/// A prime, so that data that lands a block or a chunk away from its place does not match.
constexpr std::size_t pattern_length = 509;

constexpr auto kind_names = std::to_array<std::string_view>(
    {"all_reduce", "reduce", "reduce_scatter", "reduce_scatter_v", "broadcast", "all_gather", "all_gather_v",
     "gather", "scatter", "all_to_all", "all_to_all_v"});

std::string describe(const Call& call) {
  return fmt::format("{}({} x {}, {}, root {}){}{}{}, seed {}", detail::name_in(kind_names, call.kind),
                     to_string(call.type), call.count, to_string(call.op), call.root,
                     call.in_place ? " in place" : "", call.async ? " with a Work" : "",
                     call.omit_unused ? " without unused buffers" : "", call.seed);
}

/// The sum of the first `blocks` counts.
std::size_t offset_of(const Counts& counts, int blocks) {
  return std::accumulate(counts.begin(), counts.begin() + blocks, std::size_t{0});
}

/// The size of each rank's block. Only in all_to_all_v does it depend on who sends.
Counts blocks_of(const Call& call, int size, int sender) {
  Counts blocks(size, call.count);
  if (call.kind == Kind::reduce_scatter_v || call.kind == Kind::all_gather_v ||
      call.kind == Kind::all_to_all_v) {
    Dice dice(call.seed + (call.kind == Kind::all_to_all_v ? sender : 0));
    for (std::size_t& block : blocks) block = dice.pick(Counts{0, call.count, dice.below(call.count + 1)});
    blocks[dice.below(blocks.size())] = call.count;
  }
  return blocks;
}

/// One rank's part in a call.
struct Plan {
  /// A stretch of a rank's input, or of the reduction of them all.
  struct Piece {
    std::optional<int> rank;
    std::size_t first;
    std::size_t count;
  };

  std::size_t in_count = 0;
  std::vector<Piece> output;
  Counts in_counts;
  Counts out_counts;
  /// For in-place use, how many elements after the input the output starts.
  std::optional<std::ptrdiff_t> in_place_shift;
  bool uses_in = true;
  bool uses_out = true;

  std::size_t out_count() const {
    std::size_t total = 0;
    for (const Piece& piece : output) total += piece.count;
    return total;
  }
};

Plan make_plan(const Call& call, int rank, int size) {
  Plan plan;
  const Counts blocks = plan.in_counts = plan.out_counts = blocks_of(call, size, rank);
  const std::size_t own_offset = offset_of(blocks, rank);
  const auto source = reduces(call.kind) ? std::nullopt : std::optional(call.root);
  switch (call.kind) {
    case Kind::all_reduce:
    case Kind::reduce:
    case Kind::broadcast:
      plan.in_count = call.count;
      plan.output = {{source, 0, call.count}};
      plan.in_place_shift = 0;
      break;
    case Kind::reduce_scatter:
    case Kind::reduce_scatter_v:
    case Kind::scatter:
      plan.in_count = offset_of(blocks, size);
      plan.output = {{source, own_offset, blocks[rank]}};
      plan.in_place_shift = own_offset;
      break;
    case Kind::all_gather:
    case Kind::all_gather_v:
    case Kind::gather:
      plan.in_count = blocks[rank];
      for (int peer = 0; peer < size; ++peer) plan.output.push_back({peer, 0, blocks[peer]});
      plan.in_place_shift = -static_cast<std::ptrdiff_t>(own_offset);
      break;
    case Kind::all_to_all:
    case Kind::all_to_all_v:
      plan.in_count = offset_of(blocks, size);
      for (int peer = 0; peer < size; ++peer) {
        const Counts sent = blocks_of(call, size, peer);
        plan.output.push_back({peer, offset_of(sent, rank), sent[rank]});
        plan.out_counts[peer] = sent[rank];
      }
  }
  if (!call.in_place && call.kind != Kind::broadcast) plan.in_place_shift.reset();
  plan.uses_in = rank == call.root || call.kind != Kind::scatter;
  plan.uses_out = rank == call.root || (call.kind != Kind::reduce && call.kind != Kind::gather);
  return plan;
}

/// `group` is a Communicator or a Nonblocking.
template <class Group>
auto invoke(Group group, const Rank& self, const Call& call, const Plan& plan, ConstBuffer in, Buffer out) {
  switch (call.kind) {
    case Kind::all_reduce:
      // The two ways to write an in-place call must match each other.
      if (call.in_place && (call.seed + self.rank) % 2 == 0)
        return group.all_reduce(out, call.op, self.options);
      return group.all_reduce(in, out, call.op, self.options);
    case Kind::reduce:
      return group.reduce(in, out, call.root, call.op, self.options);
    case Kind::reduce_scatter:
      return group.reduce_scatter(in, out, call.op, self.options);
    case Kind::reduce_scatter_v:
      return group.reduce_scatter_v(in, plan.in_counts, out, call.op, self.options);
    case Kind::broadcast:
      return group.broadcast(out, call.root, self.options);
    case Kind::all_gather:
      return group.all_gather(in, out, self.options);
    case Kind::all_gather_v:
      return group.all_gather_v(in, out, plan.out_counts, self.options);
    case Kind::gather:
      return group.gather(in, out, call.root, self.options);
    case Kind::scatter:
      return group.scatter(in, out, call.root, self.options);
    case Kind::all_to_all:
      return group.all_to_all(in, out, self.options);
    default:
      return group.all_to_all_v(in, plan.in_counts, out, plan.out_counts, self.options);
  }
}

/// Where the two buffers lie in one array, in elements.
struct Placement {
  std::size_t in;
  std::size_t out;
  std::size_t end;
};

Placement place(const Plan& plan, Dice dice) {
  const std::size_t start = dice.below(16);
  Placement at{start, start, 0};
  if (!plan.in_place_shift) {
    // Buffers that touch do not overlap.
    const std::size_t gap = dice.flip() ? 0 : 64 + dice.below(16);
    if (dice.flip()) {
      at.out += plan.in_count + gap;
    } else {
      at.in += plan.out_count() + gap;
    }
  } else {
    (*plan.in_place_shift < 0 ? at.in : at.out) += static_cast<std::size_t>(std::abs(*plan.in_place_shift));
  }
  at.end = std::max(at.in + plan.in_count, at.out + plan.out_count());
  return at;
}

void write_repeated(std::span<std::byte> to, ByteView pattern, std::size_t first_byte) {
  for (std::size_t from = first_byte % pattern.size(); !to.empty(); from = 0) {
    const std::size_t length = std::min(to.size(), pattern.size() - from);
    copy_bytes(pattern.subspan(from, length), to.data());
    to = to.subspan(length);
  }
}

std::string excess(DataType type, ByteView output, std::size_t first, const Patterns& patterns) {
  for (std::size_t index = 0; index < output.size() / size_of(type); ++index) {
    const std::size_t position = (first + index) % patterns.tolerance.size();
    const double tolerance = patterns.tolerance[position];
    if (std::isinf(tolerance)) continue;
    const double actual = element_at(type, output, index);
    const double expected = element_at(type, patterns.reduced, position);
    if (std::isnan(actual) || std::abs(actual - expected) > tolerance) {
      return fmt::format("element {} is {}, not within {} of {}", index, actual, tolerance, expected);
    }
  }
  return "";
}

/// Sums stay below 256, or 8 in float8, and products are powers of two, so every partial result is exact.
Bytes exact_floats(DataType type, ReduceOp op, std::uint64_t seed) {
  constexpr std::array factors = {0.5, 1.0, 2.0, -0.5, -1.0, -2.0};
  const int most = detail::is_float8(type) ? 1 : 16;
  std::vector<double> values;
  for (const std::byte random : random_bytes(pattern_length, seed)) {
    const auto choice = static_cast<int>(random);
    values.push_back(op == ReduceOp::product ? factors[choice % factors.size()]
                                             : choice % (2 * most + 1) - most);
  }
  return to_elements(type, values);
}

/// Covers one rounding for each rank, in any order.
std::vector<double> rounding_bounds(const Call& call, const Patterns& patterns) {
  const auto size = static_cast<double>(patterns.inputs.size());
  std::vector<double> bounds(pattern_length);
  for (std::size_t index = 0; index < pattern_length; ++index) {
    double magnitude = 0;
    for (const Bytes& input : patterns.inputs) magnitude += std::abs(element_at(call.type, input, index));
    if (call.op == ReduceOp::avg) magnitude /= size;
    if (call.op == ReduceOp::product) magnitude = std::abs(element_at(call.type, patterns.reduced, index));
    // A subnormal partial result has an absolute error, which each further factor can double.
    const double least = element_at(call.type, std::array<std::byte, 8>{std::byte{1}}, 0);
    const double underflow = least * (call.op == ReduceOp::product ? std::exp2(size) : 2 * size);
    bounds[index] = size * epsilon(call.type) * magnitude + underflow;
  }
  return bounds;
}

}  // namespace

Call random_call(const Rank& self, Dice& dice, Kind kind, DataType type, ReduceOp op, std::size_t count) {
  return {.kind = kind,
          .type = type,
          .op = op,
          .count = count,
          .root = static_cast<int>(dice.below(self.size)),
          .in_place = dice.flip(),
          .async = dice.flip(),
          .omit_unused = dice.flip(),
          .seed = dice.seed()};
}

std::vector<ReduceOp> ops_for(const Rank& self, DataType type) {
  std::vector<ReduceOp> ops = ops_for(type);
  if (!self.layout.traits.has_bitwise) std::erase_if(ops, detail::is_bitwise);
  return ops;
}

double epsilon(DataType type) { return std::ldexp(1, -fraction_bits(type)); }

Patterns make_patterns(const Rank& self, const Call& call, Values values) {
  const bool reduces_floats = reduces(call.kind) && detail::is_floating(call.type);
  Patterns patterns;
  for (int rank = 0; rank < self.size; ++rank) {
    const std::uint64_t seed = call.seed + rank;
    if (values == Values::special) {
      patterns.inputs.push_back(random_special_values(call.type, pattern_length, seed));
    } else if (!reduces_floats) {
      patterns.inputs.push_back(random_bytes(pattern_length * size_of(call.type), seed));
    } else {
      patterns.inputs.push_back(values == Values::exact ? exact_floats(call.type, call.op, seed)
                                                        : random_values(call.type, pattern_length, seed));
    }
  }
  if (reduces(call.kind)) {
    // The network combines up to five ranks in order, and more by halves.
    const std::size_t most_in_order = self.layout.backend == "shm" ? SIZE_MAX : 5;
    patterns.reduced = reference_reduce(call.type, call.op, patterns.inputs, self.size, most_in_order);
  }
  if (!reduces_floats) return patterns;

  const bool on_cpu = self.layout.traits.has_cpu_precision;
  const bool selects = call.op == ReduceOp::min || call.op == ReduceOp::max;
  const auto hosts = std::set(self.layout.hosts.begin(), self.layout.hosts.end()).size();
  const bool in_rank_order = on_cpu && (hosts == 1 || hosts == self.layout.hosts.size());
  if (values == Values::special) {
    // A lone rank has nothing to combine, so it may keep a NaN's payload.
    const bool is_defined = self.size > 1 && (in_rank_order || (on_cpu && selects));
    if (!is_defined) patterns.tolerance.assign(pattern_length, std::numeric_limits<double>::infinity());
  } else if (values == Values::rounded ? !in_rank_order && !selects : !on_cpu && call.op == ReduceOp::avg) {
    patterns.tolerance = rounding_bounds(call, patterns);
  }
  return patterns;
}

Bytes check_call(Rank& self, const Call& call, const Patterns& patterns) {
  if (::testing::Test::HasFailure()) return {};
  SCOPED_TRACE(describe(call));
  const std::size_t element = size_of(call.type);
  const Plan plan = make_plan(call, self.rank, self.size);
  const Placement at = place(plan, Dice(call.seed + self.rank));

  Bytes image(at.end * element);
  const auto stretch = [&](Bytes& bytes, std::size_t first, std::size_t count) {
    return std::span(bytes).subspan(first * element, count * element);
  };
  write_repeated(image, random_bytes(4093, ~call.seed - self.rank), 0);
  write_repeated(stretch(image, at.in, plan.in_count), patterns.inputs[self.rank], 0);
  const Array array(self, call.type, image);

  const Buffer in = plan.uses_in || !call.omit_unused ? array.part(at.in, plan.in_count) : Buffer();
  const Buffer out = plan.uses_out || !call.omit_unused ? array.part(at.out, plan.out_count()) : Buffer();
  const auto run = [&] { invoke(self.group, self, call, plan, in, out); };
  const auto start = [&] { return invoke(self.group.nonblocking(), self, call, plan, in, out); };
  try {
    // The ways to get a Work must match each other.
    call.async ? ((call.seed / 2 + self.rank) % 2 == 0 ? self.group.async(run) : start()).wait() : run();
  } catch (const Error& error) {
    throw Error(error.code(), fmt::format("{}\nwhile checking {}", error.what(), describe(call)),
                error.culprits());
  }

  Bytes actual = array.read();
  const std::span output = stretch(actual, at.out, plan.uses_out ? plan.out_count() : 0);
  if (plan.uses_out) {
    std::size_t next = at.out;
    for (const auto& [rank, first, count] : plan.output) {
      write_repeated(stretch(image, next, count), rank ? patterns.inputs[*rank] : patterns.reduced,
                     first * element);
      next += count;
    }
    const std::span expected = stretch(image, at.out, plan.out_count());
    EXPECT_EQ(patterns.tolerance.empty() ? difference(call.type, output, expected)
                                         : excess(call.type, output, plan.output[0].first, patterns),
              "")
        << "in the output";
    copy_bytes(output, expected.data());
  }
  EXPECT_EQ(difference(call.type, actual, image), "")
      << "where nothing may change; the input starts at element " << at.in << " and the output at " << at.out;
  return {output.begin(), output.end()};
}

Bytes check_call(Rank& self, const Call& call) {
  return check_call(self, call, make_patterns(self, call, Values::exact));
}

}  // namespace collectives::test
