#include <collectives/init.h>
#include <unistd.h>

#include <algorithm>
#include <bit>

#include "base/errors.h"
#include "bn254/batch.h"
#include "bn254/bytes.h"
#include "codec/decoder.h"
#include "codec/encoder.h"
#include "command/commands.h"

namespace blob {
namespace {

using collectives::detail::throw_invalid;

FrameShape shape_of(const InputFile& file, std::size_t frames) {
  const FrameShape shape{frames, file.size() / frames / symbol_bytes - 1};
  if (!std::has_single_bit(shape.length) || file.size() != frames * shape.frame_bytes()) {
    throw_invalid("{}: its {} bytes are not {} frames, each of a proof and a power of two of symbols",
                  file.path(), file.size(), frames);
  }
  if (frames * shape.length > most_symbols)
    throw_invalid("{}: it has {} symbols, but may have at most {}", file.path(), frames * shape.length,
                  most_symbols);
  return shape;
}

std::vector<Fr> read_frames(const InputFile& file, FrameShape shape, const std::vector<bool>& uses) {
  std::vector<Fr> symbols(shape.count * shape.length);
  for (std::size_t frame = 0; frame < shape.count; ++frame) {
    if (!uses[frame]) continue;
    const std::string bytes = file.read(frame * shape.frame_bytes(), shape.frame_bytes());
    for (std::size_t at = 0; at < shape.length; ++at) {
      const auto symbol = read_symbol(std::string_view(bytes).substr((1 + at) * symbol_bytes));
      if (!symbol)
        throw_invalid("{}: symbol {} of frame {} is not below the field's order", file.path(), at, frame);
      symbols[frame * shape.length + at] = *symbol;
    }
  }
  return symbols;
}

/// Of a polynomial that is no payload.
std::string guess_cause(const std::vector<Fr>& polynomial, FrameShape shape) {
  // Frames that agree, with one to spare, leave the last coefficients zero.
  if (std::ranges::all_of(std::span(polynomial).last(shape.length), &Fr::is_zero))
    return "the frames hold no payload in this --form";
  const std::size_t used = polynomial.size() / shape.length;
  if (used == shape.count) return "a frame is damaged, or --frames or --form is wrong";
  return fmt::format("too few frames ({} of {}), or one is damaged, or --form is wrong", used, shape.count);
}

}  // namespace

void run_decode(const Options& options) {
  if (!collectives::init({.device = collectives::Device::cpu()}).is_first_rank()) return;
  const InputFile file(options.inputs[0]);
  const FrameShape shape = shape_of(file, options.frames);
  refuse_overwriting(options, {&options.output, 1});
  check_writable(options.output);
  const std::optional<SetupFiles> setup_files =
      options.g1 ? std::optional(SetupFiles(*options.g1, {})) : std::nullopt;
  Progress progress;
  progress.show_on(STDERR_FILENO);
  Workers workers(options.threads);
  const Devices devices = open_devices(options, 0, workers, progress);

  std::vector<Fr> polynomial =
      interpolate(read_frames(file, shape, options.uses), options.uses, *devices.transforms, progress);
  std::string payload;
  try {
    payload = to_payload(polynomial, options.form, *devices.transforms);
  } catch (const collectives::Error& error) {
    if (error.code() != collectives::ErrorCode::invalid_argument) throw;
    throw_invalid("{}: {}: {}", file.path(), guess_cause(polynomial, shape), error.what());
  }

  if (setup_files) {
    polynomial.resize(symbols_for(payload.size()));
    SharedWork alone(progress);
    const Setup setup = setup_files->read(polynomial.size(), alone, workers);
    progress.begin("Checking the commitment");
    const std::string commitment =
        to_hex(to_bytes(to_affine(devices.proofs->msm(setup.g1, polynomial, polynomial.size()))[0]));
    if (commitment != *options.commitment) {
      throw_invalid("{}: the payload in these frames does not match --commitment: its commitment is {}",
                    file.path(), commitment);
    }
  }
  write_whole(options.output, payload);
}

}  // namespace blob
