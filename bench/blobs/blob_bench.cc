// blob_bench: times the blob encoder's devices.
#include <chrono>

#include "bn254/batch.h"
#include "bn254/bytes.h"
#include "codec/encoder.h"
#include "codec/payload.h"
#include "launch/program.h"

namespace blob {
namespace {

constexpr std::string_view bench_usage =
    R"(Prints, as JSON, the seconds that one device takes for each operation.
Usage: blob_bench [--threads T] [--gpu N] [--encode]
  --encode   also encode 1 MiB in 8,192 frames of 32 symbols, with the table made beforehand
)";

template <class Operation>
double seconds_of(const Operation& operation) {
  const auto start = std::chrono::steady_clock::now();
  operation();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// They are as good as random.
std::vector<Fr> squares_plus_one(std::size_t count) {
  std::vector<Fr> symbols(count, Fr::from(3).inverse());
  for (std::size_t at = 1; at < count; ++at) symbols[at] = symbols[at - 1].squared() + Fr::one();
  return symbols;
}

/// Any distinct points take the same time.
std::vector<G1Affine> distinct_points(std::size_t count) {
  std::vector<G1> points(count, G1::from(generator<Fp>()));
  for (std::size_t at = 1; at < count; ++at) points[at] = points[at - 1].doubled();
  return to_affine(points);
}

bool run_blob_bench(collectives::detail::Flags& flags) {
  int threads = 1;
  std::optional<int> gpu;
  bool encodes = false;
  while (flags.next()) {
    if (flags.is("--threads")) {
      threads = static_cast<int>(flags.number(1, 1024));
    } else if (flags.is("--gpu")) {
      gpu = static_cast<int>(flags.number(0, 1023));
    } else if (flags.is("--encode")) {
      encodes = true;
    } else {
      flags.refuse();
    }
  }
  Workers workers(threads);
  Progress progress;
  const Devices devices = gpu ? open_gpu(*gpu, progress) : open_cpu(workers, progress);
  const std::vector<G1Affine> points = distinct_points(1 << 16);
  std::vector<Fr> symbols = squares_plus_one(1 << 19);

  // A GPU's first calls are slow. This one needs few of the roots that the timed transform makes.
  devices.transforms->transform(std::span(symbols).first(4), {.long_size = 4});

  const double msm = seconds_of(
      [&] { devices.proofs->msm(points, std::span(symbols).first(points.size()), points.size()); });
  // As the peer does, this makes its table of roots and leaves the natural order.
  const double transform = seconds_of([&] {
    devices.transforms->transform(symbols, {.long_size = symbols.size()});
    reverse_index_bits(symbols);
  });
  fmt::print(R"({{"msm": {}, "transform": {})", msm, transform);
  if (encodes) {
    symbols.resize(1 << 15);
    const Setup setup{{points.begin(), points.begin() + std::ssize(symbols)}, {}, {}, points};
    SharedWork alone(progress);
    fmt::print(R"(, "encode": {})",
               seconds_of([&] { encode_blob(symbols, {8192, 32}, setup, devices, alone, ""); }));
  }
  fmt::print("}}\n");
  return true;
}

}  // namespace
}  // namespace blob

int main(int argc, char** argv) {
  return collectives::detail::run_program("blob_bench", blob::bench_usage, argc, argv, blob::run_blob_bench);
}
