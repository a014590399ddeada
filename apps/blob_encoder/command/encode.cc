#include <collectives/init.h>
#include <unistd.h>

#include <nlohmann/json.hpp>
#include <set>

#include "base/config.h"
#include "base/errors.h"
#include "codec/batch_job.h"
#include "command/commands.h"

namespace blob {
namespace {

namespace fs = std::filesystem;

std::vector<fs::path> outputs_of(const Options& options) {
  if (options.inputs.size() == 1 && !fs::is_directory(options.output)) return {options.output};
  std::vector<fs::path> outputs;
  std::set<fs::path> names;
  for (const fs::path& payload : options.inputs) {
    outputs.push_back(options.output / payload.filename().concat(".frames"));
    if (!names.insert(payload.filename()).second)
      collectives::detail::throw_invalid("two payloads would both be written to {}", outputs.back().string());
  }
  return outputs;
}

fs::path cache_folder() {
  using collectives::detail::environment_variable;
  const fs::path home = environment_variable("HOME").value_or("");
  return fs::path(environment_variable("XDG_CACHE_HOME").value_or(home / ".cache")) /
         "collectives/blob_encoder";
}

std::string format_report(const BatchJob& job, const std::vector<Commitments>& all, bool as_json) {
  auto blobs = nlohmann::ordered_json::array();
  std::string text;
  for (std::size_t at = 0; at < all.size(); ++at) {
    auto& blob = blobs.emplace_back();
    const auto add = [&](const char* name, const std::string& value) {
      if (value.empty()) return;
      blob[name] = value;
      text += fmt::format("{} {}\n", name, value);
    };
    add("payload", job.payloads[at]);
    add("output", job.outputs[at]);
    add("commitment", to_hex(all[at].commitment));
    add("length_commitment", to_hex(all[at].length_commitment));
    add("length_proof", to_hex(all[at].length_proof));
  }
  if (!as_json) return text;
  nlohmann::ordered_json report{{"version", 1}};
  if (all.size() == 1) report.update(blobs[0]);
  report["blobs"] = blobs;
  return report.dump(2, ' ', false, nlohmann::ordered_json::error_handler_t::replace) + "\n";
}

}  // namespace

void run_encode(const Options& options) {
  collectives::GroupCoordinator group = collectives::init({.device = collectives::Device::cpu()});
  const int local_rank = group.local_rank();
  Progress progress;
  if (group.is_first_rank()) progress.show_on(STDERR_FILENO);
  Workers workers(options.threads);
  const Devices devices = open_devices(options, local_rank, workers, progress);
  SharedWork work(progress, std::move(group));

  BatchJob job{.payloads = options.inputs,
               .outputs = outputs_of(options),
               .g1 = *options.g1,
               .g2 = options.g2,
               .shape = {options.frames, options.frame_length},
               .form = options.form,
               .cache = cache_folder(),
               .say = say};
  job.on_loss = [&](const std::string& error) {
    progress.begin("");
    say("the other ranks go on after this: " + error);
    progress.show_on(STDERR_FILENO);
  };
  job.report = [&](const std::vector<Commitments>& all) {
    std::FILE* const stream = is_open_as(job.outputs[0], STDOUT_FILENO) ? stderr : stdout;
    fmt::print(stream, "{}", format_report(job, all, options.json));
    if (std::fflush(stream) != 0) collectives::detail::throw_errno("print the commitments");
  };
  refuse_overwriting(options, job.outputs);
  run_batch(job, devices, workers, work);
}

}  // namespace blob
