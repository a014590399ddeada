// Feist and Khovratovich's method. Cut f into m runs of a frame's length L. The proof of the frame at w is
// h(w), for a polynomial h of m points: the upper half of the product of f's runs with the setup's reversed
// runs, where two runs multiply to the sum of their symbols times their points. That product is taken at 2m
// roots of unity, with one multi-scalar multiplication at each, and then transformed back.
#include "codec/encoder.h"

#include <collectives/task_group.h>

#include <numeric>

#include "base/wire.h"
#include "bn254/batch.h"
#include "bn254/bytes.h"
#include "codec/payload.h"
#include "codec/subtree.h"

namespace blob {
namespace {

using collectives::detail::throw_invalid;

/// The independent parts of the first step.
enum Part : std::uint8_t { symbols_part, product_part, g1_part, g2_part, trailing_g2_part, part_count };

template <class T>
std::span<const T> piece_of(const std::vector<T>& all, std::size_t piece, std::size_t pieces) {
  const std::size_t first = all.size() * piece / pieces;
  return std::span(all).subspan(first, all.size() * (piece + 1) / pieces - first);
}

template <class F>
Jacobian<F> total_of(const std::vector<std::string>& pieces) {
  const auto points = unpack<Jacobian<F>>(pieces);
  return std::accumulate(points.begin(), points.end(), Jacobian<F>{});
}

std::string g2_total(const std::vector<std::string>& pieces) {
  const G2 total = total_of<Fp2>(pieces);
  // Checking each point would take longer than all the rest.
  if (!(total * Fr::modulus()).is_infinity())
    throw_invalid("the G2 setup has a point that is on the curve, but outside the group G2");
  return to_bytes(to_affine(std::vector{total})[0]);
}

class BlobEncoder {
 public:
  BlobEncoder(const std::vector<Fr>& polynomial, FrameShape shape, const Setup& setup, const Devices& devices,
              SharedWork& work)
      : f_(polynomial),
        shape_(shape),
        setup_(setup),
        devices_(devices),
        work_(work),
        runs_(setup.table.size() / shape.length / 2),
        pieces_(work.pieces(std::max<std::size_t>(runs_, 1))) {}

  EncodedBlob encode(const std::string& name) {
    std::array<std::vector<std::string>, part_count> parts;
    for (const std::string& result : work_.step(name + ": commitments and frames", pieces_,
                                                [&](std::size_t piece) { return begin(piece); })) {
      auto of_piece = collectives::detail::WireReader(result).get<std::vector<std::string>>();
      for (std::size_t part = 0; part < part_count; ++part) parts[part].push_back(std::move(of_piece[part]));
    }
    EncodedBlob blob;
    blob.commitments.commitment = to_bytes(to_affine(std::vector{total_of<Fp>(parts[g1_part])})[0]);
    if (!setup_.g2.empty()) {
      blob.commitments.length_commitment = g2_total(parts[g2_part]);
      blob.commitments.length_proof = g2_total(parts[trailing_g2_part]);
    }

    const std::vector<G1Affine> proofs = runs_ == 0
                                             ? std::vector<G1Affine>(shape_.count)
                                             : prove(join(unpack<G1>(parts[product_part]), name), name);
    const std::size_t symbols_bytes = shape_.length * symbol_bytes;
    blob.frames.reserve(shape_.count * shape_.frame_bytes());
    auto proof = proofs.begin();
    for (const std::string& symbols : parts[symbols_part]) {
      for (std::size_t at = 0; at < symbols.size(); at += symbols_bytes)
        blob.frames.append(to_bytes(*proof++)).append(symbols, at, symbols_bytes);
    }
    return blob;
  }

 private:
  std::string begin(std::size_t piece) const {
    std::vector<std::string> parts(part_count);
    collectives::compute::TaskGroup tasks;
    const auto commit = [&](Part part, const auto& points) {
      if (points.empty()) return;
      tasks.run([&, part] {
        const std::span symbols = piece_of(f_, piece, pieces_);
        parts[part] = pack(devices_.proofs->msm(piece_of(points, piece, pieces_), symbols, symbols.size()));
      });
    };
    commit(g1_part, setup_.g1);
    commit(g2_part, setup_.g2);
    commit(trailing_g2_part, setup_.trailing_g2);
    if (runs_ > 0) tasks.run([&] { parts[product_part] = pack(product(piece)); });
    tasks.run([&] {
      for (const Fr& symbol :
           remainders(*devices_.transforms, f_, shape_.count, shape_.length, piece, pieces_))
        parts[symbols_part] += to_bytes(symbol);
    });
    tasks.wait();
    return collectives::detail::encode(parts);
  }

  /// One block of the product, which is as far back as a piece can transform on its own.
  std::vector<G1> product(std::size_t piece) const {
    std::vector<Fr> scalars = remainders(*devices_.transforms, f_, 2 * runs_, shape_.length, piece, pieces_);
    divide_all(scalars, 2 * runs_);
    std::vector<G1> points =
        devices_.proofs->msm(piece_of(setup_.table, piece, pieces_), scalars, shape_.length);
    devices_.proofs->transform(points,
                               {.long_size = points.size(), .first_block = piece, .is_inverse = true});
    return points;
  }

  /// Gives h. The remaining levels combine only the blocks' elements of one index, so a piece takes some
  /// indices.
  std::vector<G1> join(std::vector<G1> blocks, const std::string& name) {
    const std::size_t size = blocks.size() / pieces_;
    const std::size_t shares = std::min(pieces_, size);
    const std::size_t width = size / shares;
    const auto place = [&](std::size_t share, std::size_t at) {
      return at / width * size + share * width + at % width;
    };
    const std::vector<G1> joined =
        unpack<G1>(work_.step(name + ": quotients", shares, [&](std::size_t share) {
          std::vector<G1> points(pieces_ * width);
          for (std::size_t at = 0; at < points.size(); ++at) points[at] = blocks[place(share, at)];
          devices_.proofs->transform(points,
                                     {.long_size = points.size(), .short_size = width, .is_inverse = true});
          return pack(points);
        }));
    for (std::size_t at = 0; at < joined.size(); ++at)
      blocks[place(at / (pieces_ * width), at % (pieces_ * width))] = joined[at];
    return {blocks.begin() + static_cast<std::ptrdiff_t>(runs_), blocks.end()};
  }

  std::vector<G1Affine> prove(const std::vector<G1>& h, const std::string& name) {
    const std::size_t pieces = work_.pieces(shape_.count);
    return unpack<G1Affine>(work_.step(name + ": proofs", pieces, [&](std::size_t piece) {
      return pack(to_affine(remainders(*devices_.proofs, h, shape_.count, 1, piece, pieces)));
    }));
  }

  const std::vector<Fr>& f_;
  FrameShape shape_;
  const Setup& setup_;
  const Devices& devices_;
  SharedWork& work_;
  /// m, or 0 if f fits in one frame, so that every quotient is zero.
  std::size_t runs_;
  std::size_t pieces_;
};

}  // namespace

EncodedBlob encode_blob(const std::vector<Fr>& polynomial, FrameShape shape, const Setup& setup,
                        const Devices& devices, SharedWork& work, const std::string& name) {
  return BlobEncoder(polynomial, shape, setup, devices, work).encode(name);
}

}  // namespace blob
