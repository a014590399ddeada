#include <collectives/compute.h>

#include <cmath>

#include "base/errors.h"
#include "base/text.h"
#include "compute/checks.h"
#include "compute/engine.h"

namespace collectives::compute {
namespace {

using detail::ArgumentChecks;
using detail::throw_invalid;

constexpr int max_threads = 1024;

void check_options(const DeviceOptions& options) {
  if (options.threads < 0 || options.threads > max_threads) {
    throw_invalid("ComputeDevice: `threads` is {}, but must be from 1 to {}, or 0 for one on each core",
                  options.threads, max_threads);
  }
}

std::shared_ptr<detail::Engine> make_engine(Device device, const DeviceOptions& options) {
  check_options(options);
  if (device.is_cpu()) return detail::make_cpu_engine(options.threads);
  if (device.index() < 0)
    throw_invalid("ComputeDevice: the GPU's index is {}, which is negative", device.index());
  return detail::make_cuda_engine(device.index());
}

Device parse_device(std::string_view name) {
  if (name == "cpu") return Device::cpu();
  if (name == "cuda") return Device::cuda();
  if (constexpr std::string_view prefix = "cuda:"; name.starts_with(prefix)) {
    const auto index = detail::parse_integer(name.substr(prefix.size()));
    if (index && *index >= 0 && *index <= std::numeric_limits<int>::max()) {
      return Device::cuda(static_cast<int>(*index));
    }
  }
  throw_invalid("the device is {}, but must be auto, cpu, cuda or cuda:N", detail::quote(name));
}

std::shared_ptr<detail::Engine> make_engine(std::string_view name, const DeviceOptions& options) {
  if (name != "auto") return make_engine(parse_device(name), options);
  try {
    return make_engine(Device::cuda(), options);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::unavailable) throw;
    return make_engine(Device::cpu(), options);
  }
}

template <class Store>
Store& checked_store(const ArgumentChecks& check, std::string_view name,
                     const std::shared_ptr<Store>& store) {
  if (!store) check.refuse_empty_handle(name);
  check.on_device(name, store->device);
  return *store;
}

const std::int32_t* indices_in(const ConstBuffer& buffer) {
  return static_cast<const std::int32_t*>(buffer.data());
}

}  // namespace

std::size_t Weights::outputs() const noexcept { return store_ ? store_->outputs : 0; }
std::size_t Weights::inputs() const noexcept { return store_ ? store_->inputs : 0; }
DataType Weights::type() const noexcept { return store_ ? store_->type : DataType::float32; }
std::optional<Quantization> Weights::quantization() const noexcept {
  return store_ ? store_->quantization : std::nullopt;
}

KvCacheShape KvCache::shape() const noexcept { return store_ ? store_->shape : KvCacheShape{}; }

void Recording::replay() const {
  if (!replay_) throw_invalid("replay: the Recording is empty; ComputeDevice::record() makes one");
  replay_();
}

ComputeDevice::ComputeDevice(std::string_view name, const DeviceOptions& options)
    : engine_(make_engine(name, options)) {}
ComputeDevice::ComputeDevice(Device device, const DeviceOptions& options)
    : engine_(make_engine(device, options)) {}

Device ComputeDevice::device() const noexcept { return engine_->device(); }
std::string ComputeDevice::description() const { return engine_->description(); }
Stream ComputeDevice::stream() const noexcept { return engine_->stream(); }
void ComputeDevice::synchronize() { engine_->synchronize(); }

Tensor ComputeDevice::allocate(std::vector<std::int64_t> shape, DataType type) {
  const ArgumentChecks check("allocate", device());
  check.memory("type", ConstBuffer(nullptr, 0, type));
  std::size_t bytes = size_of(type);
  for (const std::int64_t size : shape) {
    if (size < 0) throw_invalid("allocate: `shape` holds {}, but a size cannot be negative", size);
    check.grow(bytes, static_cast<std::size_t>(size));
  }
  std::shared_ptr<void> owner = bytes > 0 ? engine_->allocate(bytes) : nullptr;
  const Buffer data(owner.get(), bytes / size_of(type), type, device());
  return {.data = data, .shape = std::move(shape), .owner = std::move(owner)};
}

void ComputeDevice::copy(ConstBuffer from, Buffer to) {
  const ArgumentChecks check("copy", device());
  check.memory("from", from);
  check.memory("to", to);
  if (to.count() != from.count()) {
    throw_invalid("copy: `from` has {} elements and `to` has {}, but they must match", from.count(),
                  to.count());
  }
  if (from.count() == 0) return;
  check.type("to", to, from.type());
  if (!from.device().is_cpu()) check.on_device("from", from.device());
  if (!to.device().is_cpu()) check.on_device("to", to.device());
  if (from.device() == to.device()) {
    check.apart_or_same("to", to, "from", from);
    if (from.data() == to.data()) return;
  }
  engine_->copy(from, to);
}

Weights ComputeDevice::make_weights(std::size_t outputs, std::size_t inputs, DataType type) {
  ArgumentChecks("make_weights", device()).weight_type("type", type);
  return make_weights({outputs, inputs, type});
}

Weights ComputeDevice::make_weights(std::size_t outputs, std::size_t inputs, Quantization format) {
  if (const std::size_t block = block_size(format).weights; inputs % block != 0) {
    throw_invalid("make_weights: `inputs` is {}, but must be a multiple of {} for {}", inputs, block,
                  to_string(format));
  }
  return make_weights({outputs, inputs, DataType::uint8, format});
}

Weights ComputeDevice::make_weights(const detail::WeightShape& shape) {
  const ArgumentChecks check("make_weights", device());
  check.extent("outputs", shape.outputs);
  check.extent("inputs", shape.inputs);
  std::size_t bytes = shape.row_bytes();
  check.grow(bytes, shape.outputs);
  Weights weights;
  weights.store_ = engine_->make_weights(shape);
  static_cast<detail::WeightShape&>(*weights.store_) = shape;
  weights.store_->device = device();
  return weights;
}

void ComputeDevice::write_rows(const Weights& weights, std::size_t first_row, ConstBuffer rows) {
  detail::WeightStore& store = checked_store({"write_rows", device()}, "weights", weights.store_);
  const std::size_t row_elements = store.row_bytes() / size_of(store.type);
  const std::size_t count = rows.count() / row_elements;
  if (count * row_elements != rows.count()) {
    throw_invalid("write_rows: `rows` has {} elements, but must be whole rows of {}", rows.count(),
                  row_elements);
  }
  if (first_row > store.outputs || count > store.outputs - first_row) {
    throw_invalid("write_rows: cannot write {} rows from row {} of weights that have {}", count, first_row,
                  store.outputs);
  }
  ArgumentChecks("write_rows", Device::cpu()).vector("rows", rows, store.type, rows.count(), "weight");
  if (count > 0) engine_->write_rows(store, first_row, rows);
}

KvCache ComputeDevice::make_kv_cache(const KvCacheShape& shape) {
  const ArgumentChecks check("make_kv_cache", device());
  check.extent("sequences", shape.sequences);
  check.extent("capacity", shape.capacity);
  check.extent("kv_heads", shape.kv_heads);
  if (shape.head_size == 0 || shape.head_size > detail::max_head_size) {
    throw_invalid("make_kv_cache: `head_size` is {}, but must be from 1 to {}", shape.head_size,
                  detail::max_head_size);
  }
  if (shape.type != DataType::float32 && shape.type != DataType::float16)
    throw_invalid("make_kv_cache: `type` is {}, but must be float32 or float16", to_string(shape.type));
  std::size_t bytes = 2 * size_of(shape.type) * shape.head_size;
  for (const std::size_t factor : {shape.sequences, shape.capacity, shape.kv_heads})
    check.grow(bytes, factor);
  KvCache cache;
  cache.store_ = engine_->make_kv_cache(shape);
  cache.store_->device = device();
  cache.store_->shape = shape;
  return cache;
}

void ComputeDevice::multiply(ConstMatrix in, const Weights& weights, Matrix out,
                             const MultiplyOptions& options) {
  const ArgumentChecks check("multiply", device());
  const detail::WeightStore& store = checked_store(check, "weights", weights.store_);
  check.matrix("in", in, in.rows(), store.inputs, "the weights' inputs");
  check.matrix("out", out, in.rows(), store.outputs, "the rows of `in` and the weights' outputs");
  if (options.bias.count() > 0)
    check.vector("bias", options.bias, DataType::float32, store.outputs, "output");
  check.apart("out", out, "in", in);
  check.apart("out", out, "bias", options.bias);
  if (in.rows() > 0) engine_->multiply(in, store, out, options);
}

void ComputeDevice::embed(ConstBuffer table, ConstBuffer ids, Matrix out) {
  const ArgumentChecks check("embed", device());
  check.matrix("out", out);
  check.vector("ids", ids, DataType::int32, out.rows(), "row of `out`");
  if (out.rows() == 0) return;
  if (table.count() == 0 || table.count() % out.columns() != 0) {
    throw_invalid("embed: `table` has {} elements, but must be one or more rows of {}, the columns of `out`",
                  table.count(), out.columns());
  }
  check.memory("table", table);
  check.weight_type("table", table.type());
  check.on_device("table", table.device());
  check.apart("out", out, "table", table);
  check.apart("out", out, "ids", ids);
  engine_->embed(table, indices_in(ids), out);
}

void ComputeDevice::rms_norm(ConstMatrix in, ConstBuffer scale, float epsilon, Matrix out) {
  const ArgumentChecks check("rms_norm", device());
  check.matrix("in", in);
  check.matrix("out", out, in.rows(), in.columns(), "`in`");
  check.vector("scale", scale, DataType::float32, in.columns(), "column");
  if (!std::isfinite(epsilon) || epsilon < 0) {
    throw_invalid("rms_norm: `epsilon` is {}, but must be finite and not negative", epsilon);
  }
  check.apart_or_same("out", out, "in", in);
  check.apart("out", out, "scale", scale);
  if (in.rows() > 0) engine_->rms_norm(in, static_cast<const float*>(scale.data()), epsilon, out);
}

void ComputeDevice::rotate(Matrix heads, ConstBuffer positions, ConstBuffer frequencies, float scale) {
  const ArgumentChecks check("rotate", device());
  check.matrix("heads", heads);
  check.vector("positions", positions, DataType::int32, heads.rows(), "row");
  check.vector("frequencies", frequencies, DataType::float32, frequencies.count(), "pair of a head");
  const std::size_t head_size = 2 * frequencies.count();
  if (head_size == 0 || heads.columns() % head_size != 0) {
    throw_invalid(
        "rotate: `heads` has {} columns, but must be whole heads of {}, twice the count of `frequencies`",
        heads.columns(), head_size);
  }
  check.apart("heads", heads, "positions", positions);
  check.apart("heads", heads, "frequencies", frequencies);
  if (heads.rows() == 0) return;
  engine_->rotate(heads, indices_in(positions), static_cast<const float*>(frequencies.data()), head_size,
                  scale);
}

void ComputeDevice::attend(ConstMatrix queries, ConstMatrix keys, ConstMatrix values, ConstBuffer sequences,
                           ConstBuffer positions, const KvCache& cache, Matrix out) {
  const ArgumentChecks check("attend", device());
  detail::CacheStore& store = checked_store(check, "cache", cache.store_);
  const std::size_t rows = queries.rows();
  const std::size_t width = store.shape.kv_heads * store.shape.head_size;
  check.matrix("queries", queries);
  if (queries.columns() % width != 0) {
    throw_invalid("attend: `queries` has {} columns, but must have a multiple of the cache's {} heads of {}",
                  queries.columns(), store.shape.kv_heads, store.shape.head_size);
  }
  check.matrix("keys", keys, rows, width, "the rows of `queries` and the cache's heads");
  check.matrix("values", values, rows, width, "`keys`");
  check.matrix("out", out, rows, queries.columns(), "`queries`");
  check.vector("sequences", sequences, DataType::int32, rows, "row");
  check.vector("positions", positions, DataType::int32, rows, "row");
  check.apart("out", out, "queries", queries);
  check.apart("out", out, "keys", keys);
  check.apart("out", out, "values", values);
  check.apart("out", out, "sequences", sequences);
  check.apart("out", out, "positions", positions);
  if (rows > 0)
    engine_->attend(queries, keys, values, indices_in(sequences), indices_in(positions), store, out);
}

void ComputeDevice::gated_activation(ConstMatrix gate, ConstMatrix up, Matrix out) {
  const ArgumentChecks check("gated_activation", device());
  check.matrix("gate", gate);
  check.matrix("up", up, gate.rows(), gate.columns(), "`gate`");
  check.matrix("out", out, gate.rows(), gate.columns(), "`gate`");
  check.apart_or_same("out", out, "gate", gate);
  check.apart_or_same("out", out, "up", up);
  if (gate.rows() > 0) engine_->gated_activation(gate, up, out);
}

void ComputeDevice::arg_max(ConstMatrix in, Buffer out) {
  const ArgumentChecks check("arg_max", device());
  check.matrix("in", in);
  check.vector("out", out, DataType::int32, in.rows(), "row");
  check.apart("out", out, "in", in);
  if (in.rows() > 0) engine_->arg_max(in, static_cast<std::int32_t*>(out.data()));
}

Recording ComputeDevice::record(std::function<void()> operations) {
  if (!operations) throw_invalid("record: `operations` is an empty function");
  Recording recording;
  recording.replay_ = engine_->record(std::move(operations));
  return recording;
}

}  // namespace collectives::compute
