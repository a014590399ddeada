// The points that a blob is committed to and proved with, and the table that FK20 derives from them.
#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "codec/files.h"
#include "codec/shared_work.h"
#include "devices/devices.h"
#include "devices/workers.h"

namespace blob {

/// What blobs of n symbols need.
struct Setup {
  /// The first n.
  std::vector<G1Affine> g1;
  /// The first n and the last n, or none.
  std::vector<G2Affine> g2;
  std::vector<G2Affine> trailing_g2;
  /// Take `g1` as a polynomial, with its runs of a frame's length in reverse order. These are its 2n / length
  /// remainders. There are none if the blob fits in one frame.
  std::vector<G1Affine> table;
};

/// Errors are invalid_argument, and name the file and the point.
class SetupFiles {
 public:
  SetupFiles(const std::filesystem::path& g1, const std::optional<std::filesystem::path>& g2);

  /// Of the points that blobs of this size use. Throws if there are too few.
  std::string digest(std::size_t symbols) const;
  /// Without the table.
  Setup read(std::size_t symbols, SharedWork& work, Workers& workers) const;

 private:
  InputFile g1_;
  std::optional<InputFile> g2_;
};

/// Takes the table from the folder `cache` if every rank has it there, and otherwise makes and keeps it.
/// Returns why it could not be kept, or nothing.
std::string add_table(Setup& setup, std::size_t frame_length, const std::filesystem::path& cache,
                      SharedWork& work, ProofDevice& device);

}  // namespace blob
