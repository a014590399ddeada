#include "codec/setup.h"

#include <algorithm>

#include "base/errors.h"
#include "bn254/batch.h"
#include "bn254/bytes.h"
#include "codec/subtree.h"

namespace blob {
namespace {

using collectives::Error;
using collectives::detail::throw_invalid;

template <class F>
std::size_t count_points(const InputFile& file, std::size_t needed) {
  constexpr int group = point_bytes<F> / symbol_bytes;
  const std::size_t count = file.size() / point_bytes<F>;
  if (file.size() % point_bytes<F> != 0) {
    throw_invalid("{}: its {} bytes are not whole G{} points of {}", file.path(), file.size(), group,
                  point_bytes<F>);
  }
  if (count < needed) {
    throw_invalid("{}: the setup is too short: it has {} G{} points, but a blob of {} symbols needs as many",
                  file.path(), count, group, needed);
  }
  if (file.read(0, point_bytes<F>) != to_bytes(generator<F>())) {
    throw_invalid("{}: point 0 is not the generator of G{}, so this is no list of all powers from the 0th",
                  file.path(), group);
  }
  return count;
}

template <class F>
std::string point_run(const InputFile& file, std::size_t first, std::size_t count) {
  return file.read(first * point_bytes<F>, count * point_bytes<F>);
}

template <class F>
std::vector<Affine<F>> read_points(const InputFile& file, std::size_t first, std::size_t count,
                                   SharedWork& work, Workers& workers) {
  const std::size_t each = count / work.pieces(count);
  const std::string name =
      fmt::format("Reading G{} points {} to {}", point_bytes<F> / symbol_bytes, first, first + count - 1);
  return unpack<Affine<F>>(work.step(name, count / each, [&](std::size_t piece) {
    const std::size_t start = first + piece * each;
    const std::string bytes = point_run<F>(file, start, each);
    std::vector<Affine<F>> points(each);
    work.progress().expect(each);
    workers.for_each(each, 256, [&](std::size_t from, std::size_t to) {
      for (std::size_t at = from; at < to; ++at) {
        try {
          points[at] = read_point<F>(std::string_view(bytes).substr(at * point_bytes<F>, point_bytes<F>));
        } catch (const Error& error) {
          throw_invalid("{}: point {} {}", file.path(), start + at, error.what());
        }
      }
      work.progress().advance(to - from);
    });
    return pack(points);
  }));
}

std::vector<G1Affine> make_table(const std::vector<G1Affine>& g1, std::size_t length, SharedWork& work,
                                 ProofDevice& device) {
  const std::size_t blocks = 2 * g1.size() / length;
  const std::size_t pieces = work.pieces(blocks);
  const std::string name = fmt::format("Making the table for {} symbols", g1.size());
  return unpack<G1Affine>(work.step(name, pieces, [&](std::size_t piece) {
    std::vector<G1> reversed(g1.size());
    // The xor turns around the bits that number a point's run.
    for (std::size_t at = 0; at < g1.size(); ++at) reversed[at] = G1::from(g1[at ^ (g1.size() - length)]);
    return pack(to_affine(remainders(device, std::move(reversed), blocks, length, piece, pieces)));
  }));
}

/// A table's file has the points as they lie in memory, and then the SHA-256 of its name and those. Nothing
/// if it is missing or damaged.
std::vector<G1Affine> load_table(const std::filesystem::path& path, std::size_t count) try {
  const InputFile file(path);
  const std::string points = file.read(0, count * sizeof(G1Affine));
  if (file.read(points.size(), 32) != sha256(path.filename().string() + points)) return {};
  return unpack<G1Affine>({&points, 1});
} catch (const Error&) {
  return {};
}

}  // namespace

SetupFiles::SetupFiles(const std::filesystem::path& g1, const std::optional<std::filesystem::path>& g2)
    : g1_(g1), g2_(g2) {}

std::string SetupFiles::digest(std::size_t symbols) const {
  count_points<Fp>(g1_, symbols);
  std::string sums = sha256(point_run<Fp>(g1_, 0, symbols));
  if (g2_) {
    const std::size_t count = count_points<Fp2>(*g2_, symbols);
    sums += sha256(point_run<Fp2>(*g2_, 0, symbols) + point_run<Fp2>(*g2_, count - symbols, symbols));
  }
  return sums;
}

Setup SetupFiles::read(std::size_t symbols, SharedWork& work, Workers& workers) const {
  count_points<Fp>(g1_, symbols);
  Setup setup;
  setup.g1 = read_points<Fp>(g1_, 0, symbols, work, workers);
  if (g2_) {
    const std::size_t count = count_points<Fp2>(*g2_, symbols);
    setup.g2 = read_points<Fp2>(*g2_, 0, symbols, work, workers);
    setup.trailing_g2 = read_points<Fp2>(*g2_, count - symbols, symbols, work, workers);
  }
  return setup;
}

std::string add_table(Setup& setup, std::size_t frame_length, const std::filesystem::path& cache,
                      SharedWork& work, ProofDevice& device) {
  const std::size_t symbols = setup.g1.size();
  if (symbols <= frame_length) return "";
  const std::string name = fmt::format("table-v1-{}-{}", to_hex(sha256(pack(setup.g1))), frame_length);
  setup.table = load_table(cache / name, 2 * symbols);
  const bool was_kept = !setup.table.empty();
  const auto answers = work.on_each_rank([&] { return was_kept ? "kept" : ""; });
  if (std::ranges::none_of(answers, [](const auto& answer) { return answer.second.empty(); })) return "";

  setup.table = make_table(setup.g1, frame_length, work, device);
  if (was_kept) return "";
  try {
    std::filesystem::create_directories(cache);
    const std::string points = pack(setup.table);
    write_whole(cache / name, points + sha256(name + points));
    return "";
  } catch (const std::exception& error) {
    return error.what();
  }
}

}  // namespace blob
