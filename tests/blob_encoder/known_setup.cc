#include "blob_encoder/known_setup.h"

#include "bn254/batch.h"
#include "bn254/bytes.h"

namespace blob::test {
namespace {

Fr secret() {
  return Fr::from({{0x243F6A8885A308D3, 0x13198A2E03707344, 0xA4093822299F31D0, 0x082EFA98EC4E6C89}});
}
Fr secret_to_the(std::size_t exponent) { return secret().power({{exponent, 0, 0, 0}}); }

}  // namespace

std::vector<Fr> random_symbols(Random& random, std::size_t count) {
  std::vector<Fr> symbols(count);
  for (Fr& symbol : symbols) symbol = random_element(random);
  return symbols;
}

std::string random_bytes(Random& random, std::size_t count) {
  std::string bytes(count, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random());
  return bytes;
}

G1Affine in_g1(const Fr& factor) { return to_affine(std::vector{G1::from(generator<Fp>()) * factor})[0]; }
G2Affine in_g2(const Fr& factor) { return to_affine(std::vector{G2::from(generator<Fp2>()) * factor})[0]; }

std::string known_g1(std::size_t count) {
  std::string bytes;
  for (std::size_t at = 0; at < count; ++at) bytes += to_bytes(in_g1(secret_to_the(at)));
  return bytes;
}

std::string known_g2(std::size_t count) {
  std::string bytes;
  for (std::size_t at = 0; at < count; ++at) bytes += to_bytes(in_g2(secret_to_the(at)));
  return bytes;
}

Fr frame_root(std::size_t index, std::size_t count) {
  Uint256 exponent = (-Fr::one()).value();
  std::uint64_t reversed = 0;
  for (; count > 1; count /= 2, index /= 2) {
    exponent = high_product(exponent, {{0, 0, 0, std::uint64_t{1} << 63}});
    reversed = 2 * reversed + index % 2;
  }
  return Fr::from(5).power(exponent).power({{reversed, 0, 0, 0}});
}

Fr evaluate(std::span<const Fr> polynomial, const Fr& at) {
  Fr sum{};
  for (std::size_t index = polynomial.size(); index-- > 0;) sum = sum * at + polynomial[index];
  return sum;
}

EncodedBlob encode_slowly(const std::vector<Fr>& polynomial, FrameShape shape, std::size_t g2_count) {
  const Fr value = evaluate(polynomial, secret());
  EncodedBlob blob;
  blob.commitments.commitment = to_bytes(in_g1(value));
  if (g2_count > 0) {
    blob.commitments.length_commitment = to_bytes(in_g2(value));
    blob.commitments.length_proof = to_bytes(in_g2(value * secret_to_the(g2_count - polynomial.size())));
  }
  for (std::size_t frame = 0; frame < shape.count; ++frame) {
    const Fr root = frame_root(frame, shape.count);
    // The quotient is left above the remainder.
    std::vector<Fr> divided = polynomial;
    divided.resize(std::max(divided.size(), shape.length));
    for (std::size_t at = divided.size(); at-- > shape.length;)
      divided[at - shape.length] = divided[at - shape.length] + divided[at] * root;
    blob.frames += to_bytes(in_g1(evaluate(std::span(divided).subspan(shape.length), secret())));
    for (std::size_t at = 0; at < shape.length; ++at) blob.frames += to_bytes(divided[at]);
  }
  return blob;
}

EncodedBlob encode_slowly(std::string_view payload, FrameShape shape, std::size_t g2_count) {
  Workers workers(1);
  Progress progress;
  return encode_slowly(to_polynomial(payload, Form::coefficients, *open_cpu(workers, progress).transforms),
                       shape, g2_count);
}

}  // namespace blob::test
