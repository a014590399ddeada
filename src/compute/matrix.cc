#include <collectives/matrix.h>

#include "base/errors.h"
#include "compute/checks.h"

namespace collectives::compute {
namespace {

void check_range(std::string_view unit, std::size_t first, std::size_t count, std::size_t size) {
  if (first > size || count > size - first) {
    detail::throw_invalid("cannot take {1} {0} from index {2} of a matrix that has {3} {0}", unit, count,
                          first, size);
  }
}

}  // namespace

ConstMatrix::ConstMatrix(ConstBuffer data, std::size_t rows, std::size_t columns)
    : data_(static_cast<const float*>(data.data())),
      rows_(rows),
      columns_(columns),
      stride_(columns),
      device_(data.device()) {
  const detail::ArgumentChecks check("Matrix", device_);
  check.extent("rows", rows, 0);
  check.extent("columns", columns, 0);
  check.memory("data", data);
  check.type("data", data, DataType::float32);
  if (rows * columns > data.count()) {
    detail::throw_invalid("Matrix: {} rows of {} columns need {} elements, but `data` has {}", rows, columns,
                          rows * columns, data.count());
  }
}

ConstMatrix ConstMatrix::row_range(std::size_t first, std::size_t count) const {
  check_range("rows", first, count, rows_);
  ConstMatrix part = *this;
  part.rows_ = count;
  if (count > 0) part.data_ += first * stride_;
  return part;
}

ConstMatrix ConstMatrix::column_range(std::size_t first, std::size_t count) const {
  check_range("columns", first, count, columns_);
  ConstMatrix part = *this;
  part.columns_ = count;
  if (rows_ > 0) part.data_ += first;
  return part;
}

}  // namespace collectives::compute
