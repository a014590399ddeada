#include "codec/payload.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "base/errors.h"
#include "bn254/bytes.h"

namespace blob {
namespace {

using collectives::detail::throw_invalid;

constexpr std::size_t data_bytes = symbol_bytes - 1;
/// The header has the payload's length from this bit on, in 32 bits.
constexpr unsigned length_bit = 208;

Fr header_for(std::size_t payload_bytes) { return Fr::from({{0, 0, 0, payload_bytes << length_bit % 64}}); }

}  // namespace

void reverse_index_bits(std::span<Fr> symbols) {
  for (std::size_t at = 1, reversed = 0; at < symbols.size(); ++at) {
    std::size_t bit = symbols.size() / 2;
    for (; (reversed & bit) != 0; bit /= 2) reversed ^= bit;
    reversed ^= bit;
    if (at < reversed) std::swap(symbols[at], symbols[reversed]);
  }
}

std::size_t symbols_for(std::size_t payload_bytes) {
  return std::bit_ceil(1 + (payload_bytes + data_bytes - 1) / data_bytes);
}

void divide_all(std::span<Fr> symbols, std::size_t divisor) {
  const Fr factor = Fr::from(divisor).inverse();
  for (Fr& symbol : symbols) symbol = symbol * factor;
}

std::vector<Fr> to_polynomial(std::string_view payload, Form form, TransformDevice& device) {
  std::vector<Fr> symbols(symbols_for(payload.size()));
  symbols[0] = header_for(payload.size());
  for (std::size_t at = 0; at < payload.size(); at += data_bytes) {
    std::array<char, symbol_bytes> bytes{};
    payload.copy(&bytes[1], data_bytes, at);
    symbols[1 + at / data_bytes] = *read_symbol({bytes.data(), bytes.size()});
  }
  if (form == Form::evaluations) {
    reverse_index_bits(symbols);
    device.transform(symbols, {.long_size = symbols.size(), .is_inverse = true});
    divide_all(symbols, symbols.size());
  }
  return symbols;
}

std::string to_payload(std::vector<Fr> coefficients, Form form, TransformDevice& device) {
  // The first evaluation is at 1.
  const Fr header = form == Form::evaluations
                        ? std::accumulate(coefficients.begin(), coefficients.end(), Fr{})
                        : coefficients[0];
  const std::size_t length = header.value().bits(length_bit, 32);
  if (header != header_for(length)) throw_invalid("the first symbol is no header of version 0");
  const std::size_t count = symbols_for(length);
  const std::size_t used = 1 + (length + data_bytes - 1) / data_bytes;
  if (const std::size_t needed = form == Form::evaluations ? count : used; coefficients.size() < needed) {
    throw_invalid("the header gives {} bytes, which take {} symbols, but the frames have {}", length, needed,
                  coefficients.size());
  }
  const auto refuse_beyond = [&](std::size_t end) {
    if (!std::all_of(coefficients.begin() + static_cast<std::ptrdiff_t>(end), coefficients.end(),
                     [](const Fr& symbol) { return symbol.is_zero(); })) {
      throw_invalid("there are symbols beyond the {} bytes that the header gives", length);
    }
    coefficients.resize(end);
  };
  if (form == Form::evaluations) {
    refuse_beyond(count);
    device.transform(coefficients, {.long_size = count});
    reverse_index_bits(coefficients);
  }
  refuse_beyond(used);

  std::string payload;
  for (std::size_t at = 1; at < used; ++at) {
    const std::string bytes = to_bytes(coefficients[at]);
    if (bytes[0] != 0) throw_invalid("symbol {} does not start with a zero byte", at);
    payload.append(bytes, 1);
  }
  if (payload.find_first_not_of('\0', length) != std::string::npos)
    throw_invalid("the last symbol has data beyond the {} bytes that the header gives", length);
  payload.resize(length);
  return payload;
}

}  // namespace blob
