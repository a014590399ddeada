#include "cases.h"

#include <algorithm>
#include <memory>
#include <random>

namespace collectives::bench {
namespace {

using compute::ComputeDevice;
using compute::Matrix;
using Call = std::function<void()>;

constexpr std::size_t prompt_rows = 512;
constexpr std::size_t long_prompt_rows = 2048;
constexpr std::size_t decode_context = 512;

std::size_t row_bytes(WeightFormat format, std::size_t inputs) {
  if (!format.quantization) return inputs * size_of(format.type);
  const compute::BlockSize block = block_size(*format.quantization);
  return inputs / block.weights * block.bytes;
}

struct OwnedMatrix {
  Tensor tensor;
  Matrix view;
};

/// Makes operands. They are random because a processor draws less power on zeros, and runs faster.
class Operands {
 public:
  Operands(ComputeDevice& device, WeightFormat format) : device_(device), format_(format) {
    std::minstd_rand random;
    std::uniform_real_distribution<float> uniform(-1, 1);
    for (float& value : floats_) value = uniform(random);
    for (std::size_t at = 0; at < halves_.size(); ++at) {
      halves_[at] = format.type == DataType::float16 ? Float16(floats_[at]).bits : BFloat16(floats_[at]).bits;
    }
    // Every pair of bytes is a finite float16, so it does not matter where a format keeps its scales.
    for (std::uint16_t& pair : blocks_) pair = random() & 0xBFFF;
  }

  Tensor tensor(std::size_t count, DataType type = DataType::float32) const {
    Tensor made = device_.allocate({static_cast<std::int64_t>(count)}, type);
    for (std::size_t at = 0; at < count; at += pool_size) {
      const ConstBuffer piece = values(std::min(pool_size, count - at), type);
      auto* const to = static_cast<std::byte*>(made.data.data()) + at * size_of(type);
      device_.copy(piece, {to, piece.count(), type, device_.device()});
    }
    return made;
  }

  OwnedMatrix matrix(std::size_t rows, std::size_t columns) const {
    const Tensor made = tensor(rows * columns);
    return {made, Matrix(made.data, rows, columns)};
  }

  /// first, first + step, first + 2 step...
  Tensor indices(std::size_t count, std::size_t first, std::size_t step) const {
    std::vector<std::int32_t> numbers(count);
    for (std::size_t at = 0; at < count; ++at) numbers[at] = static_cast<std::int32_t>(first + at * step);
    Tensor made = device_.allocate({static_cast<std::int64_t>(count)}, DataType::int32);
    device_.copy(numbers, made.data);
    return made;
  }

  compute::Weights weights(std::size_t outputs, std::size_t inputs) const {
    compute::Weights made = format_.quantization
                                ? device_.make_weights(outputs, inputs, *format_.quantization)
                                : device_.make_weights(outputs, inputs, format_.type);
    const std::size_t step = pool_size / inputs;
    for (std::size_t row = 0; row < outputs; row += step) {
      const std::size_t rows = std::min(step, outputs - row);
      device_.write_rows(made, row,
                         format_.quantization
                             ? ConstBuffer(blocks_.data(), rows * row_bytes(format_, inputs), DataType::uint8)
                             : values(rows * inputs, format_.type));
    }
    return made;
  }

 private:
  static constexpr std::size_t pool_size = std::size_t{1} << 21;

  ConstBuffer values(std::size_t count, DataType type) const {
    return {type == DataType::float32 ? static_cast<const void*>(floats_.data()) : halves_.data(), count,
            type};
  }

  ComputeDevice& device_;
  WeightFormat format_;
  std::vector<float> floats_ = std::vector<float>(pool_size);
  std::vector<std::uint16_t> halves_ = std::vector<std::uint16_t>(pool_size);
  std::vector<std::uint16_t> blocks_ = std::vector<std::uint16_t>(pool_size);
};

struct CaseList {
  void add_product(const std::string& name, std::size_t rows, std::size_t outputs, std::size_t inputs) {
    if (format.quantization && inputs % block_size(*format.quantization).weights != 0) return;
    cases.push_back(
        {"multiply " + name, rows, outputs * row_bytes(format, inputs) + 4 * rows * (inputs + outputs),
         2 * rows * outputs * inputs, [=, &on = device, make = operands]() -> Call {
           return [&on, in = make->matrix(rows, inputs), weights = make->weights(outputs, inputs),
                   out = make->matrix(rows, outputs)] { on.multiply(in.view, weights, out.view); };
         }});
  }

  /// A prompt is one sequence from its start. Otherwise each row is the last position of a sequence of its
  /// own.
  void add_attention(std::size_t rows, DataType cache_type) {
    const bool prompt = rows >= prompt_rows;
    const compute::KvCacheShape shape{prompt ? 1 : rows, prompt ? rows : decode_context, model.kv_heads,
                                      model.head_size, cache_type};
    const std::size_t width = model.heads * model.head_size;
    const std::size_t kv_width = model.kv_heads * model.head_size;
    const std::size_t pairs = prompt ? rows * (rows + 1) / 2 : rows * decode_context;
    const auto prepare = [=, &on = device, make = operands]() -> Call {
      const compute::KvCache cache = on.make_kv_cache(shape);
      const auto call = [&](std::size_t count, std::size_t query_width, const Tensor& sequences,
                            const Tensor& positions) -> Call {
        return [=, &on, queries = make->matrix(count, query_width), keys = make->matrix(count, kv_width),
                values = make->matrix(count, kv_width), out = make->matrix(count, query_width)] {
          on.attend(queries.view, keys.view, values.view, sequences.data, positions.data, cache, out.view);
        };
      };
      if (prompt) return call(rows, width, make->indices(rows, 0, 0), make->indices(rows, 0, 1));
      for (std::size_t sequence = 0; sequence < rows; ++sequence) {
        const Call fill = call(decode_context, kv_width, make->indices(decode_context, sequence, 0),
                               make->indices(decode_context, 0, 1));
        fill();
        on.synchronize();
      }
      return call(rows, width, make->indices(rows, 0, 1), make->indices(rows, decode_context - 1, 0));
    };
    cases.push_back({"attend " + std::string(to_string(cache_type)), rows,
                     2 * size_of(cache_type) * shape.sequences * shape.capacity * kv_width + 8 * rows * width,
                     4 * pairs * width, prepare});
  }

  void add_row_operations(std::size_t rows) {
    const auto add = [&](const char* name, std::size_t row_bytes, auto prepare) {
      cases.push_back({name, rows, rows * row_bytes, 0,
                       [prepare, &on = device, make = operands]() -> Call { return prepare(on, *make); }});
    };
    const ModelShape shape = model;
    add("embed", shape.hidden * (4 + size_of(format.type)),
        [=, stored = format.type](ComputeDevice& on, const Operands& make) {
          return [&on, table = make.tensor(rows * shape.hidden, stored), ids = make.indices(rows, 0, 1),
                  out = make.matrix(rows, shape.hidden)] { on.embed(table.data, ids.data, out.view); };
        });
    add("rms_norm", 8 * shape.hidden, [=](ComputeDevice& on, const Operands& make) {
      return [&on, in = make.matrix(rows, shape.hidden), scale = make.tensor(shape.hidden),
              out = make.matrix(rows, shape.hidden)] { on.rms_norm(in.view, scale.data, 1e-5F, out.view); };
    });
    const std::size_t turned = (shape.heads + shape.kv_heads) * shape.head_size;
    add("rotate", 8 * turned, [=](ComputeDevice& on, const Operands& make) {
      return [&on, heads = make.matrix(rows, turned), positions = make.indices(rows, 1, 1),
              frequencies = make.tensor(shape.head_size / 2)] {
        on.rotate(heads.view, positions.data, frequencies.data);
      };
    });
    add("gated_activation", 12 * shape.mlp, [=](ComputeDevice& on, const Operands& make) {
      return [&on, gate = make.matrix(rows, shape.mlp), up = make.matrix(rows, shape.mlp),
              out = make.matrix(rows, shape.mlp)] { on.gated_activation(gate.view, up.view, out.view); };
    });
    if (rows == prompt_rows) return;
    add("arg_max", 4 * shape.vocabulary, [=](ComputeDevice& on, const Operands& make) {
      return [&on, in = make.matrix(rows, shape.vocabulary), out = make.indices(rows, 0, 0)] {
        on.arg_max(in.view, out.data);
      };
    });
  }

  ComputeDevice& device;
  ModelShape model;
  WeightFormat format;
  std::shared_ptr<const Operands> operands = std::make_shared<Operands>(device, format);
  std::vector<ComputeCase> cases{};
};

}  // namespace

ComputeCase copy_case(ComputeDevice& device) {
  constexpr std::size_t count = std::size_t{64} << 20;
  return {"copy", 1, 8 * count, 0, [&device]() -> Call {
            const Operands make(device, {DataType::float32});
            return [&device, from = make.tensor(count), to = make.tensor(count)] {
              device.copy(from.data, to.data);
            };
          }};
}

std::vector<ComputeCase> model_cases(ComputeDevice& device, const ModelShape& model, WeightFormat format) {
  CaseList list{device, model, format};
  for (const std::size_t rows : {std::size_t{1}, std::size_t{8}, prompt_rows}) {
    list.add_product("qkv", rows, (model.heads + 2 * model.kv_heads) * model.head_size, model.hidden);
    list.add_product("output", rows, model.hidden, model.heads * model.head_size);
    list.add_product("gate_up", rows, 2 * model.mlp, model.hidden);
    list.add_product("down", rows, model.hidden, model.mlp);
    if (rows != prompt_rows) list.add_product("logits", rows, model.vocabulary, model.hidden);
    list.add_row_operations(rows);
  }
  for (const std::size_t rows : {std::size_t{1}, std::size_t{8}, prompt_rows, long_prompt_rows}) {
    for (const DataType cache_type : {DataType::float32, DataType::float16})
      list.add_attention(rows, cache_type);
  }
  return std::move(list.cases);
}

}  // namespace collectives::bench
