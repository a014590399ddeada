#include "checkpoint/combination.h"

#include <collectives/erasure.h>
#include <isa-l/erasure_code.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "base/errors.h"

namespace collectives::detail {
namespace {

constexpr std::size_t table_bytes_per_factor = 32;
/// ISA-L counts bytes in an int.
constexpr std::size_t longest_pass = std::size_t{4} << 20;

/// The identity above a Cauchy matrix, of which every choice of rows can be inverted. That does not hold for
/// the Vandermonde matrix that ISA-L also offers.
std::uint8_t generator(int data_shards, int shard, int column) {
  if (shard < data_shards) return shard == column ? 1 : 0;
  return gf_inv(static_cast<std::uint8_t>(shard ^ column));
}

}  // namespace

Combination::Combination(int data_shards, std::span<const int> known, std::span<const int> wanted)
    : inputs_(known.size()),
      outputs_(wanted.size()),
      factors_(inputs_ * outputs_),
      tables_(factors_.size() * table_bytes_per_factor) {
  // Gauss-Jordan on columns. A row says how a shard is made of the data. Once the known shards' rows have
  // become the identity, the wanted ones say how they are made of those. Most rows are data, and cost
  // nothing.
  std::vector<std::vector<std::uint8_t>> columns(inputs_);
  for (int column = 0; column < data_shards; ++column) {
    for (const auto shards : {known, wanted}) {
      for (const int shard : shards) columns[column].push_back(generator(data_shards, shard, column));
    }
  }
  for (std::size_t row = 0; row < inputs_; ++row) {
    const auto found = std::find_if(columns.begin() + static_cast<std::ptrdiff_t>(row), columns.end(),
                                    [row](const auto& column) { return column[row] != 0; });
    if (found == columns.end()) throw_invalid("shard {} is given twice", known[row]);
    std::vector<std::uint8_t>& pivot = columns[row];
    pivot.swap(*found);
    const std::uint8_t scale = gf_inv(pivot[row]);
    for (std::uint8_t& value : pivot) value = gf_mul(value, scale);
    for (std::vector<std::uint8_t>& other : columns) {
      const std::uint8_t factor = other[row];
      if (factor == 0 || &other == &pivot) continue;
      for (std::size_t at = row; at < other.size(); ++at) other[at] ^= gf_mul(factor, pivot[at]);
    }
  }
  for (std::size_t at = 0; at < factors_.size(); ++at)
    factors_[at] = columns[at % inputs_][inputs_ + at / inputs_];
  ec_init_tables(data_shards, static_cast<int>(outputs_), factors_.data(), tables_.data());
}

Combination Combination::for_parity(int data_shards, int parity_shards) {
  std::vector<int> positions(static_cast<std::size_t>(data_shards + parity_shards));
  std::iota(positions.begin(), positions.end(), 0);
  return {data_shards, std::span(positions).first(data_shards), std::span(positions).last(parity_shards)};
}

std::uint8_t Combination::term(std::size_t output, std::size_t input, std::uint8_t value) const noexcept {
  return gf_mul(factors_[output * inputs_ + input], value);
}

void Combination::apply(std::span<const ConstBuffer> in, std::span<const Buffer> out) const {
  std::array<std::uint8_t*, checkpoint::ErasureCode::max_shards> addresses;
  for (; !out.empty(); in = in.subspan(inputs_), out = out.subspan(outputs_)) {
    const std::size_t size = out[0].size_bytes();
    for (std::size_t done = 0; done < size; done += longest_pass) {
      // ISA-L's signature has no const, but it writes only the outputs.
      for (std::size_t at = 0; at < inputs_ + outputs_; ++at) {
        const ConstBuffer& shard = at < inputs_ ? in[at] : out[at - inputs_];
        addresses[at] = static_cast<std::uint8_t*>(const_cast<void*>(shard.data())) + done;
      }
      ec_encode_data(static_cast<int>(std::min(size - done, longest_pass)), static_cast<int>(inputs_),
                     static_cast<int>(outputs_), const_cast<std::uint8_t*>(tables_.data()), addresses.data(),
                     addresses.data() + inputs_);
    }
  }
}

}  // namespace collectives::detail
