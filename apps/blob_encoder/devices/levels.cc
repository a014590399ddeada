#include "devices/levels.h"

#include <algorithm>
#include <bit>
#include <mutex>

#include "bn254/batch.h"

namespace blob {
namespace {

/// 5^((r - 1) / order), for a power of two up to 2^28. The exponent is -1 / order in the field.
Fr root_of_unity(std::size_t order) { return Fr::from(5).power((-Fr::from(order).inverse()).value()); }

}  // namespace

std::vector<Level> levels_of(const Transform& transform) {
  std::vector<Level> levels;
  for (std::size_t size = transform.long_size; size > transform.short_size; size /= 2)
    levels.push_back({size / 2, transform.first_block * (transform.long_size / size), transform.is_inverse});
  if (transform.is_inverse) std::ranges::reverse(levels);
  return levels;
}

std::shared_ptr<const std::vector<Fr>> twiddles_for(const Transform& transform, std::size_t count) {
  static std::mutex mutex;
  static auto kept = std::make_shared<const std::vector<Fr>>(1, Fr::one());
  const std::size_t needed =
      std::bit_ceil((transform.first_block * transform.long_size + count) / transform.short_size / 2);
  const std::lock_guard lock(mutex);
  if (kept->size() >= needed) return kept;
  std::vector<Fr> table(needed);
  std::ranges::copy(*kept, table.begin());
  for (std::size_t known = kept->size(); known < needed; known *= 2) {
    const std::span added = std::span(table).subspan(known, known);
    std::ranges::fill(added, root_of_unity(4 * known));
    multiply_all(added, table.data());
  }
  return kept = std::make_shared<const std::vector<Fr>>(std::move(table));
}

}  // namespace blob
