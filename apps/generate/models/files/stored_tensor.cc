#include "models/files/stored_tensor.h"

#include <algorithm>
#include <array>

#include "base/errors.h"
#include "models/files/json_file.h"

namespace collectives::detail {

void StoredTensor::read_rows(std::size_t first, std::size_t count, MutableBytes out) const {
  if (first > rows || count > rows - first || out.size() != count * row_bytes) {
    throw_invalid("{}: cannot read {} rows from row {} of {} into {} bytes: it has {} rows of {} bytes",
                  file->path(), count, first, quote_briefly(name), out.size(), rows, row_bytes);
  }
  if (interleaved_head_size == 0) return file->read(offset + first * row_bytes, out);
  const std::size_t half = interleaved_head_size / 2;
  for (std::size_t row = first; row < first + count; ++row) {
    const std::size_t in_head = row % interleaved_head_size;
    const std::size_t stored = row - in_head + 2 * (in_head % half) + in_head / half;
    file->read(offset + stored * row_bytes, out.subspan((row - first) * row_bytes, row_bytes));
  }
}

const TensorType* TensorType::named(std::string_view name) {
  using enum compute::Quantization;
  static constexpr auto types = std::to_array<TensorType>({{"F32", DataType::float32},
                                                           {"F16", DataType::float16},
                                                           {"BF16", DataType::bfloat16},
                                                           {"Q4_0", DataType::uint8, q4_0},
                                                           {"Q4_1", DataType::uint8, q4_1},
                                                           {"Q5_0", DataType::uint8, q5_0},
                                                           {"Q5_1", DataType::uint8, q5_1},
                                                           {"Q8_0", DataType::uint8, q8_0},
                                                           {"Q4_K", DataType::uint8, q4_k},
                                                           {"Q5_K", DataType::uint8, q5_k},
                                                           {"Q6_K", DataType::uint8, q6_k}});
  const auto* const found = std::ranges::find(types, name, &TensorType::name);
  return found == types.end() ? nullptr : found;
}

compute::BlockSize TensorType::block() const {
  return quantization ? compute::block_size(*quantization) : compute::BlockSize{1, size_of(type)};
}

}  // namespace collectives::detail
