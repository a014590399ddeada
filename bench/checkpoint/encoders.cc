// Bare ISA-L, and ErasureCode on the CPU and on a GPU.
#include <collectives/erasure.h>
#include <collectives/error.h>
#include <fmt/core.h>
#include <isa-l/erasure_code.h>

#include <array>
#include <cstring>

#include "base/hash.h"
#include "cuda/runtime.h"
#include "modes.h"

namespace collectives::bench {
namespace {

using Block = std::vector<std::uint64_t>;

struct Shape {
  int k;
  int m;
  std::size_t shard_bytes;
  std::size_t stripes;

  std::size_t data_bytes() const { return stripes * k * shard_bytes; }
  std::size_t parity_bytes() const { return stripes * m * shard_bytes; }

  template <class Shard>
  std::vector<Shard> cut(void* block, int per_stripe, Device device) const {
    std::vector<Shard> shards;
    shards.reserve(stripes * per_stripe);
    for (std::size_t at = 0; at < stripes * per_stripe; ++at) {
      shards.emplace_back(static_cast<std::byte*>(block) + at * shard_bytes, shard_bytes, DataType::uint8,
                          device);
    }
    return shards;
  }
};

std::function<void()> bare_encoder(const Shape& shape, Block& data, Block& parity) {
  std::vector<std::uint8_t> matrix(static_cast<std::size_t>(shape.k + shape.m) * shape.k);
  std::vector<std::uint8_t> tables(std::size_t{32} * shape.k * shape.m);
  gf_gen_cauchy1_matrix(matrix.data(), shape.k + shape.m, shape.k);
  ec_init_tables(shape.k, shape.m, &matrix[static_cast<std::size_t>(shape.k) * shape.k], tables.data());
  const auto addresses = [&](Block& block, int per_stripe) {
    std::vector<std::uint8_t*> list;
    for (const Buffer& shard : shape.cut<Buffer>(block.data(), per_stripe, Device::cpu())) {
      list.push_back(static_cast<std::uint8_t*>(shard.data()));
    }
    return list;
  };
  return [shape, tables, in = addresses(data, shape.k), out = addresses(parity, shape.m)]() mutable {
    for (std::size_t stripe = 0; stripe < shape.stripes; ++stripe) {
      ec_encode_data(static_cast<int>(shape.shard_bytes), shape.k, shape.m, tables.data(),
                     &in[stripe * shape.k], &out[stripe * shape.m]);
    }
  };
}

/// Seconds for one call, on data that is already on the GPU.
double encode_on_gpu(const detail::Cuda& cuda, const Shape& shape, int rounds, const Block& data,
                     Block& parity) {
  constexpr int calls = 10;
  const detail::OwnedStream owner = cuda.make_stream();
  const Stream stream = owner.get();
  const auto gpu_data = cuda.allocate(shape.data_bytes(), stream, stream);
  const auto gpu_parity = cuda.allocate(shape.parity_bytes(), stream, stream);
  cuda.copy(gpu_data.get(), data.data(), shape.data_bytes(), stream);
  const auto in = shape.cut<ConstBuffer>(gpu_data.get(), shape.k, Device::cuda());
  const auto out = shape.cut<Buffer>(gpu_parity.get(), shape.m, Device::cuda());
  const checkpoint::ErasureCode code(shape.k, shape.m);
  const auto run = [&] {
    for (int call = 0; call < calls; ++call) code.encode(in, out, stream);
    cuda.synchronize(stream);
  };
  run();
  std::vector<double> times(static_cast<std::size_t>(rounds));
  for (double& time : times) time = seconds_of(run) / calls;
  cuda.copy(parity.data(), gpu_parity.get(), shape.parity_bytes(), stream);
  cuda.synchronize(stream);
  return median(times);
}

bool measure_shape(const Shape& shape, int rounds, Block& data, const detail::Cuda* cuda) {
  Block parity(shape.parity_bytes() / sizeof(Block::value_type));
  const std::function<void()> bare = bare_encoder(shape, data, parity);
  const checkpoint::ErasureCode code(shape.k, shape.m);
  const auto in = shape.cut<ConstBuffer>(data.data(), shape.k, Device::cpu());
  const auto out = shape.cut<Buffer>(parity.data(), shape.m, Device::cpu());
  bare();
  const Block expected = parity;
  std::ranges::fill(parity, 0);
  code.encode(in, out);
  bool same = parity == expected;

  // They take turns on the same memory, so that both see the same machine.
  std::vector<double> bare_times;
  std::vector<double> our_times;
  for (int round = 0; round < rounds; ++round) {
    bare_times.push_back(seconds_of(bare));
    our_times.push_back(seconds_of([&] { code.encode(in, out); }));
  }
  const auto rate = [&](double seconds) { return static_cast<double>(shape.data_bytes()) / seconds / 1e9; };
  std::string gpu = "-";
  if (cuda != nullptr) {
    std::ranges::fill(parity, 0);
    gpu = fmt::format("{:.1f}", rate(encode_on_gpu(*cuda, shape, rounds, data, parity)));
    same = same && parity == expected;
  }
  fmt::print("{:>4}{:>4}{:>11}{:>10.1f}{:>10.1f}{:>13.2f}{:>10}{}\n", shape.k, shape.m,
             shape.shard_bytes >> 10, rate(median(bare_times)), rate(median(our_times)),
             median(bare_times) / median(our_times), gpu, same ? "" : "  WRONG BYTES");
  return same;
}

}  // namespace

bool measure_encoders(std::size_t mib, int rounds) {
  const detail::CudaInstallation& installation = detail::load_cuda();
  const detail::Cuda* const cuda = installation.cuda;
  fmt::print("Encoding {} MiB, in GB/s of data; the median of {} rounds, on one thread\nGPU: {}\n", mib,
             rounds, cuda != nullptr ? cuda->properties(0).name : "none, since " + installation.problem);
  fmt::print("{:>4}{:>4}{:>11}{:>10}{:>10}{:>13}{:>10}\n", "k", "m", "shard KiB", "ISA-L", "CPU",
             "CPU / ISA-L", "GPU");
  Block data((mib << 20) / sizeof(Block::value_type));
  for (std::size_t at = 0; at < data.size(); ++at) data[at] = detail::mix(0, at);
  bool same = true;
  for (const auto& [k, m] : {std::array{3, 1}, {6, 2}, {10, 4}, {28, 4}}) {
    for (const std::size_t shard_bytes : {std::size_t{16} << 10, std::size_t{1} << 20}) {
      const Shape shape{k, m, shard_bytes, (mib << 20) / k / shard_bytes};
      if (shape.stripes != 0) same = measure_shape(shape, rounds, data, cuda) && same;
    }
  }
  return same;
}

}  // namespace collectives::bench
