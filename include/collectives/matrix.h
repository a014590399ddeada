// Borrowed views of the float32 matrices that the compute core reads and writes.
#pragma once

#include <collectives/buffer.h>

#include <cstddef>

namespace collectives::compute {

/// Row-major float32 elements that an operation only reads. What does not fit is invalid_argument.
class ConstMatrix {
 public:
  ConstMatrix() noexcept = default;
  /// The first rows x columns elements of `data`.
  ConstMatrix(ConstBuffer data, std::size_t rows, std::size_t columns);

  const float* data() const noexcept { return data_; }
  std::size_t rows() const noexcept { return rows_; }
  std::size_t columns() const noexcept { return columns_; }
  /// Elements from one row to the next.
  std::size_t stride() const noexcept { return stride_; }
  Device device() const noexcept { return device_; }

  ConstMatrix row_range(std::size_t first, std::size_t count) const;
  ConstMatrix column_range(std::size_t first, std::size_t count) const;

 private:
  const float* data_ = nullptr;
  std::size_t rows_ = 0;
  std::size_t columns_ = 0;
  std::size_t stride_ = 0;
  Device device_ = Device::cpu();
};

/// Elements that an operation may write. It converts to a ConstMatrix.
class Matrix : public ConstMatrix {
 public:
  Matrix() noexcept = default;
  Matrix(Buffer data, std::size_t rows, std::size_t columns) : ConstMatrix(data, rows, columns) {}

  float* data() const noexcept { return const_cast<float*>(ConstMatrix::data()); }

  Matrix row_range(std::size_t first, std::size_t count) const {
    return Matrix(ConstMatrix::row_range(first, count));
  }
  Matrix column_range(std::size_t first, std::size_t count) const {
    return Matrix(ConstMatrix::column_range(first, count));
  }

 private:
  explicit Matrix(const ConstMatrix& part) noexcept : ConstMatrix(part) {}
};

}  // namespace collectives::compute
