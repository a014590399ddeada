// Encodes payload files into frame files, alone or with other ranks.
#pragma once

#include <filesystem>
#include <functional>

#include "codec/encoder.h"
#include "codec/payload.h"

namespace blob {

struct BatchJob {
  std::vector<std::filesystem::path> payloads;
  /// One for each payload. Several lie in one folder, which need not exist.
  std::vector<std::filesystem::path> outputs;
  std::filesystem::path g1;
  std::optional<std::filesystem::path> g2{};
  FrameShape shape{};
  Form form = Form::coefficients;
  /// The folder for tables.
  std::filesystem::path cache{};

  /// Gets what the user should know, but that stops nothing.
  std::function<void(const std::string&)> say{};
  /// Called on the first rank that is left after a loss, with its error.
  std::function<void(const std::string&)> on_loss{};
  /// Called on the first rank once all outputs are written, and on its successor if that rank is then lost.
  std::function<void(const std::vector<Commitments>&)> report{};
};

/// Every rank needs the same payloads and setup, and the first that is alive writes the outputs. An error is
/// thrown on every rank.
void run_batch(const BatchJob& job, const Devices& devices, Workers& workers, SharedWork& work);

}  // namespace blob
