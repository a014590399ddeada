#include "models/linear.h"

#include <algorithm>
#include <cstring>

namespace collectives::detail {
namespace {

/// All that loading adds to a rank's memory.
constexpr std::size_t load_chunk_bytes = 512UL * 1024;

/// Where a slice lies in one matrix.
struct MatrixPart {
  IndexRange rows;
  IndexRange columns;
  /// Those columns' place in a row.
  IndexRange bytes;
};

MatrixPart find_part(const StoredLinear& stored, const LinearSlice& slice, std::size_t index) {
  const StoredTensor& matrix = stored.weights[index];
  const compute::BlockSize block = matrix.quantization ? compute::block_size(*matrix.quantization)
                                                       : compute::BlockSize{1, size_of(matrix.type)};
  IndexRange blocks{0, matrix.row_bytes / block.bytes};
  if (slice.columns) {
    blocks.first = slice.columns->first / block.weights;
    blocks.count = (slice.columns->end() + block.weights - 1) / block.weights - blocks.first;
  }
  return {slice.rows.empty() ? IndexRange{0, matrix.rows} : slice.rows[index], blocks.times(block.weights),
          blocks.times(block.bytes)};
}

void write_part(compute::ComputeDevice& device, const StoredTensor& matrix, const MatrixPart& part,
                const compute::Weights& weights, std::size_t first_output, Progress& progress) {
  const std::size_t chunk_rows = std::max<std::size_t>(load_chunk_bytes / matrix.row_bytes, 1);
  std::vector<std::byte> chunk(chunk_rows * matrix.row_bytes);
  for (std::size_t done = 0; done < part.rows.count; done += chunk_rows) {
    const std::size_t count = std::min(chunk_rows, part.rows.count - done);
    matrix.read_rows(part.rows.first + done, count, std::span(chunk).first(count * matrix.row_bytes));
    for (std::size_t row = 0; part.bytes.count < matrix.row_bytes && row < count; ++row) {
      std::memmove(&chunk[row * part.bytes.count], &chunk[row * matrix.row_bytes + part.bytes.first],
                   part.bytes.count);
    }
    device.write_rows(
        weights, first_output + done,
        ConstBuffer(chunk.data(), count * part.bytes.count / size_of(matrix.type), matrix.type));
    progress.advance();
  }
}

template <class Stored>
void append_converted(const StoredTensor& tensor, IndexRange range, std::vector<float>& values) {
  std::vector<Stored> elements(range.count);
  tensor.read_rows(range.first, range.count, std::as_writable_bytes(std::span(elements)));
  for (const Stored element : elements) values.push_back(static_cast<float>(element));
}

void append_as_floats(const StoredTensor& tensor, IndexRange range, std::vector<float>& values) {
  if (tensor.type == DataType::float16) {
    append_converted<Float16>(tensor, range, values);
  } else if (tensor.type == DataType::bfloat16) {
    append_converted<BFloat16>(tensor, range, values);
  } else {
    append_converted<float>(tensor, range, values);
  }
}

Tensor copy_to(compute::ComputeDevice& device, const std::vector<float>& values) {
  Tensor loaded = device.allocate({std::ssize(values)});
  device.copy(values, loaded.data);
  return loaded;
}

}  // namespace

std::size_t matrix_bytes(const StoredLinear& stored, const LinearSlice& slice) {
  std::size_t bytes = 0;
  for (std::size_t index = 0; index < stored.weights.size(); ++index) {
    const MatrixPart part = find_part(stored, slice, index);
    bytes += part.rows.count * part.bytes.count;
  }
  return bytes;
}

Linear::Linear(compute::ComputeDevice& device, const StoredLinear& stored, const LinearSlice& slice,
               Progress& progress) {
  for (std::size_t next = 0; next < stored.weights.size();) {
    const StoredTensor& first = stored.weights[next];
    std::vector<MatrixPart> parts;
    std::size_t outputs = 0;
    for (const StoredTensor& matrix : std::span(stored.weights).subspan(next)) {
      if (matrix.type != first.type || matrix.quantization != first.quantization) break;
      outputs += parts.emplace_back(find_part(stored, slice, next + parts.size())).rows.count;
    }
    const IndexRange inputs = parts.front().columns;
    Stack stack{first.quantization ? device.make_weights(outputs, inputs.count, *first.quantization)
                                   : device.make_weights(outputs, inputs.count, first.type),
                inputs.first};
    std::vector<float> bias;
    for (std::size_t written = 0; const MatrixPart& part : parts) {
      write_part(device, stored.weights[next], part, stack.weights, written, progress);
      if (slice.has_bias && !stored.biases.empty()) append_as_floats(stored.biases[next], part.rows, bias);
      written += part.rows.count;
      ++next;
    }
    if (!bias.empty()) stack.bias = copy_to(device, bias);
    stacks_.push_back(std::move(stack));
  }
}

void Linear::multiply(compute::ComputeDevice& device, compute::ConstMatrix in, compute::Matrix out,
                      bool accumulate) const {
  for (std::size_t done = 0; const Stack& stack : stacks_) {
    device.multiply(in.column_range(stack.first_input, stack.weights.inputs()), stack.weights,
                    out.column_range(done, stack.weights.outputs()),
                    {.bias = stack.bias.data, .accumulate = accumulate});
    done += stack.weights.outputs();
  }
}

Tensor load_vector(compute::ComputeDevice& device, const StoredTensor& stored) {
  std::vector<float> values;
  append_as_floats(stored, {0, stored.rows}, values);
  return copy_to(device, values);
}

}  // namespace collectives::detail
