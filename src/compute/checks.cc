#include "compute/checks.h"

#include "base/errors.h"
#include "compute/engine.h"

namespace collectives::detail {
namespace {

/// Beyond any address space, and far enough from overflow for an engine to pad a size.
constexpr std::size_t max_bytes = std::size_t{1} << 56;

}  // namespace

std::string compute_device_name(Device device) {
  return device.is_cpu() ? "cpu" : fmt::format("cuda:{}", device.index());
}

Footprint::Footprint(const compute::ConstMatrix& matrix) noexcept
    : start(reinterpret_cast<std::uintptr_t>(matrix.data())),
      rows(matrix.rows()),
      width(matrix.columns() * sizeof(float)),
      stride(rows > 1 ? matrix.stride() * sizeof(float) : width) {}

Footprint::Footprint(const ConstBuffer& buffer) noexcept
    : start(reinterpret_cast<std::uintptr_t>(buffer.data())), width(buffer.size_bytes()), stride(width) {}

bool Footprint::overlaps(const Footprint& other) const noexcept {
  if (rows == 0 || width == 0 || other.rows == 0 || other.width == 0) return false;
  std::uintptr_t mine = start;
  std::uintptr_t theirs = other.start;
  const std::uintptr_t my_last = mine + (rows - 1) * stride;
  const std::uintptr_t their_last = theirs + (other.rows - 1) * other.stride;
  if (my_last + width <= theirs || their_last + other.width <= mine) return false;
  while (mine <= my_last && theirs <= their_last) {
    if (mine + width <= theirs) {
      mine += stride;
    } else if (theirs + other.width <= mine) {
      theirs += other.stride;
    } else {
      return true;
    }
  }
  return false;
}

void ArgumentChecks::extent(std::string_view name, std::size_t value, std::size_t least) const {
  if (value < least || value > max_extent) {
    throw_invalid("{}: `{}` is {}, but must be from {} to {}", operation_, name, value, least, max_extent);
  }
}

void ArgumentChecks::grow(std::size_t& bytes, std::size_t factor) const {
  if (__builtin_mul_overflow(bytes, factor, &bytes) || bytes > max_bytes) {
    throw_invalid("{}: the sizes multiply to more than {} bytes", operation_, max_bytes);
  }
}

void ArgumentChecks::refuse_empty_handle(std::string_view name) const {
  throw_invalid("{}: `{}` is an empty handle, but must be one that a ComputeDevice made", operation_, name);
}

void ArgumentChecks::on_device(std::string_view name, Device device) const {
  if (device != device_) {
    throw_invalid("{}: `{}` is on {}, but must be on {}", operation_, name, compute_device_name(device),
                  compute_device_name(device_));
  }
}

void ArgumentChecks::memory(std::string_view name, const ConstBuffer& buffer) const {
  const std::size_t size = size_of(buffer.type());
  if (size == 0) {
    throw_invalid("{}: `{}` has type {}, which is no DataType", operation_, name,
                  static_cast<int>(buffer.type()));
  }
  if (buffer.count() == 0) return;
  if (buffer.data() == nullptr) {
    throw_invalid("{}: `{}` is null, but has {} elements", operation_, name, buffer.count());
  }
  if ((reinterpret_cast<std::uintptr_t>(buffer.data()) & (size - 1)) != 0) {
    throw_invalid("{}: `{}` is at {}, but {} must be aligned to {} bytes", operation_, name, buffer.data(),
                  to_string(buffer.type()), size);
  }
  std::size_t bytes = size;
  grow(bytes, buffer.count());
}

void ArgumentChecks::type(std::string_view name, const ConstBuffer& buffer, DataType expected) const {
  if (buffer.count() > 0 && buffer.type() != expected) {
    throw_invalid("{}: `{}` is {}, but must be {}", operation_, name, to_string(buffer.type()),
                  to_string(expected));
  }
}

void ArgumentChecks::weight_type(std::string_view name, DataType type) const {
  if (type != DataType::float32 && type != DataType::float16 && type != DataType::bfloat16) {
    throw_invalid("{}: `{}` is {}, but must be float32, float16 or bfloat16", operation_, name,
                  to_string(type));
  }
}

void ArgumentChecks::vector(std::string_view name, const ConstBuffer& buffer, DataType expected,
                            std::size_t count, std::string_view each) const {
  if (buffer.count() != count) {
    throw_invalid("{}: `{}` has {} elements, but must have {}, one for each {}", operation_, name,
                  buffer.count(), count, each);
  }
  if (count == 0) return;
  memory(name, buffer);
  type(name, buffer, expected);
  on_device(name, buffer.device());
}

void ArgumentChecks::matrix(std::string_view name, const compute::ConstMatrix& given) const {
  if (given.rows() == 0) return;
  if (given.columns() == 0)
    throw_invalid("{}: `{}` has {} rows but no columns", operation_, name, given.rows());
  on_device(name, given.device());
}

void ArgumentChecks::matrix(std::string_view name, const compute::ConstMatrix& given, std::size_t rows,
                            std::size_t columns, std::string_view reason) const {
  if (given.rows() != rows || given.columns() != columns) {
    throw_invalid("{}: `{}` is {} x {}, but must be {} x {} to match {}", operation_, name, given.rows(),
                  given.columns(), rows, columns, reason);
  }
  matrix(name, given);
}

void ArgumentChecks::apart(std::string_view name, const Footprint& written, std::string_view other_name,
                           const Footprint& other) const {
  if (written.overlaps(other)) {
    throw_invalid("{}: `{}` overlaps `{}`, but needs memory of its own", operation_, name, other_name);
  }
}

void ArgumentChecks::apart_or_same(std::string_view name, const Footprint& written,
                                   std::string_view other_name, const Footprint& other) const {
  if (written != other && written.overlaps(other)) {
    throw_invalid("{}: `{}` overlaps `{}`, but must be either the same elements or apart from them",
                  operation_, name, other_name);
  }
}

}  // namespace collectives::detail
