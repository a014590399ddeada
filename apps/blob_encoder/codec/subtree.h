#pragma once

#include <algorithm>
#include <vector>

#include "devices/devices.h"

namespace blob {

/// One of `pieces` equal runs of a polynomial's remainders at blocks 0 to count - 1, which have `size` each.
/// The polynomial's length is a power of two up to count x size, and `pieces` one up to `count`.
template <class T, class Device>
std::vector<T> remainders(Device& device, std::vector<T> polynomial, std::size_t count, std::size_t size,
                          std::size_t piece, std::size_t pieces) {
  if (polynomial.size() < size) polynomial.resize(size);
  const std::size_t wanted = count / pieces * size;
  const std::size_t start = piece * wanted;
  for (std::size_t length = polynomial.size(); length > wanted; length /= 2) {
    device.transform(polynomial, {length, length / 2, start / length});
    if (start % length >= length / 2) std::copy_n(&polynomial[length / 2], length / 2, polynomial.begin());
    polynomial.resize(length / 2);
  }
  // A block that is at least as long as the polynomial leaves it as it is.
  std::vector<T> values;
  values.reserve(wanted);
  while (values.size() < wanted) values.insert(values.end(), polynomial.begin(), polynomial.end());
  device.transform(values, {polynomial.size(), size, start / polynomial.size()});
  return values;
}

}  // namespace blob
