// Starts the ranks of `collectives generate`, and is each of them.
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <numeric>

#include "base/errors.h"
#include "base/text.h"
#include "command/devices.h"
#include "command/placement.h"
#include "command/program.h"
#include "command/recovery.h"
#include "command/relay.h"
#include "command/session.h"
#include "models/memory_use.h"
#include "models/model_transfer.h"
#include "models/together.h"

namespace collectives::tools {
namespace {

/// A GPU needs more rows than a CPU to be kept busy. This is not tuned.
constexpr std::size_t gpu_chunk_rows = 512;

/// One process of the job. After a loss, every rank starts attempt() again on the group that is left.
class GenerateRank {
 public:
  /// Without `texts`, the first rank reads them.
  GenerateRank(const GenerateFlags& flags, const LaunchedRank& launch,
               std::optional<std::vector<Prompt>> texts)
      : flags_(flags),
        texts_(std::move(texts)),
        // A list of the wrong length is refused later, on every rank.
        wanted_(flags.devices[static_cast<std::size_t>(launch.rank) % flags.devices.size()]),
        world_(join_with(wanted_)),
        recovery_(world_, flags, launch) {}

  void run() {
    try {
      recovery_.retry([this] { attempt(); });
    } catch (const std::exception& error) {
      if (session_) session_->fail(error.what());
      throw;
    }
  }

 private:
  void attempt() {
    const bool is_answered = !world_.broadcast_bytes(report_ ? "answered" : "", 0).empty();
    if (!is_answered) answer(open());
    const auto finish = [&] {
      if (session_) session_->finish(*report_);
    };
    if (!recovery_.keeps_going()) return finish();
    // The launcher then goes by the rank that ends last, so all must end alike.
    detail::fail_together(world_, [&](detail::Progress& progress) {
      progress.excuse();
      finish();
    });
  }

  /// Opens the model and this rank's device. Every rank of the world does so in each attempt.
  compute::ComputeDevice open() {
    const int cores = share_of_cores(world_);
    std::optional<compute::ComputeDevice> device;
    detail::fail_together(world_, [&](detail::Progress& progress) {
      device = open_stage_device(wanted_, world_.device(), flags_.threads.value_or(cores));
      if (session_ || !world_.is_first_rank()) return;
      if (!texts_) {
        progress.excuse();
        texts_ = read_prompts(flags_);
        progress.advance();
      }
      inputs_.emplace(flags_, fetch_model(flags_, progress), recovery_.full_size(), texts_, progress);
      session_.emplace(flags_, *inputs_);
    });
    std::optional<detail::LlamaFiles> shared =
        detail::share_model(world_, session_ ? &inputs_->model : nullptr, flags_.model);
    detail::fail_together(world_, [&](detail::Progress& progress) {
      if (shared) inputs_.emplace(flags_, std::move(*shared), recovery_.full_size(), texts_, progress);
      if (!was_interrupted()) catch_interrupt();
    });
    return *device;
  }

  void answer(const compute::ComputeDevice& device) {
    const Placement placement = world_.size() == recovery_.full_size()
                                    ? Placement{inputs_->plan, flags_.tensor_parallel}
                                    : place_on_survivors(flags_, inputs_->model, world_.size());
    if (session_ && !recovery_.lost_ranks().empty())
      say(describe_recovery(flags_, placement, recovery_.lost_ranks()));
    if (placement.ranks() == world_.size()) return generate_on(world_, device, placement.plan);

    // The others wait as spares, and join in after another loss.
    std::vector<int> working(placement.ranks());
    std::iota(working.begin(), working.end(), 0);
    std::optional<GroupCoordinator> group = world_.split_group({working}, {.name = "working"});
    try {
      if (group) generate_on(*group, device, placement.plan);
    } catch (const Error& error) {
      world_.fail(error);
      throw;
    }
    world_.barrier({.timeout = group ? world_.timeout() : no_timeout});
  }

  void generate_on(GroupCoordinator& group, const compute::ComputeDevice& device,
                   const pipeline::Plan& plan) {
    detail::GenerationRequest request{.max_tokens = flags_.max_tokens,
                                      .ignores_end_tokens = flags_.ignore_eos,
                                      .repetition_penalty = flags_.decoding.repetition_penalty,
                                      .cache_type = flags_.cache_type,
                                      .planning = flags_.plan.empty()     ? detail::Planning::when_it_pays
                                                  : flags_.plan == "auto" ? detail::Planning::always
                                                                          : detail::Planning::never,
                                      .fits_plan = world_.size() < recovery_.full_size(),
                                      .idle_memory_bytes = idle_memory_bytes_};
    if (device.device().is_cuda()) request.chunk_rows = gpu_chunk_rows;
    if (session_) session_->attach(request);
    detail::GenerationReport report = detail::generate(group, inputs_->model, device, plan, request,
                                                       session_ ? &session_->answers() : nullptr);
    report.lost_ranks = recovery_.lost_ranks();
    if (session_) report_ = std::move(report);
  }

  const GenerateFlags& flags_;
  std::optional<std::vector<Prompt>> texts_;
  const StageDevice& wanted_;
  GroupCoordinator world_;
  Recovery recovery_;
  std::size_t idle_memory_bytes_ = detail::peak_resident_bytes();
  std::optional<GenerateInputs> inputs_;
  // These two are the first rank's.
  std::optional<GenerateSession> session_;
  std::optional<detail::GenerationReport> report_;
};

void start_stages(const GenerateFlags& flags, bool keeps_going, const GenerateInputs& inputs,
                  std::vector<Prompt> texts) {
  Transcript transcript;
  std::optional<OutputRelay> relay;
  std::vector<std::string> arguments = flags.arguments;
  arguments.insert(arguments.end(), {"--transcript", std::to_string(transcript.descriptor())});
  if (keeps_going && !flags.is_conversation() && !flags.json) {
    arguments.insert(arguments.end(), {"--relay", std::to_string(relay.emplace(transcript).descriptor())});
  }
  for (Prompt& prompt : texts) {
    // A file might have changed by the time that another rank takes the first one's place.
    if (keeps_going && prompt.origin == Prompt::Origin::file) prompt.origin = Prompt::Origin::stream;
  }
  const PromptFlags prompt_flags(texts);
  std::ranges::copy(prompt_flags.words(), std::back_inserter(arguments));

  const std::optional<StagesFailure> failure = run_stages(
      arguments, Placement{inputs.plan, flags.tensor_parallel}.ranks(), flags.threads, keeps_going);
  if (relay) relay->finish();
  if (!failure) {
    if (relay) relay->check();
    return;
  }
  if (failure->first_stage_was_killed)
    print_rest(flags, inputs, inputs.prompts, transcript, failure->message);
  if (failure->is_bad_input) detail::throw_invalid("{}", failure->message);
  throw std::runtime_error(failure->message);
}

}  // namespace

void run_generate(const GenerateFlags& flags) {
  // The next file or socket to be opened would get the text.
  if (::fcntl(STDOUT_FILENO, F_GETFD) < 0) detail::throw_errno("write to standard output");
  const LaunchedRank launch = launched_rank();
  if (flags.keep_going && launch.stops_survivors && launch.size > 1) {
    detail::throw_invalid(
        "--keep-going cannot work, since the launcher stops all ranks when one is lost; use `collectives run "
        "--keep-going`");
  }
  if (flags.is_conversation() && launch.rank == 0 && ::fcntl(STDIN_FILENO, F_GETFD) < 0) {
    detail::throw_errno("read standard input");
  }
  std::optional<std::vector<Prompt>> texts;
  if (launch.size == 1 && !launch.is_newcomer) {
    texts = read_prompts(flags);
    const bool is_alone =
        flags.stages ? flags.stages == 1 : flags.devices.size() == 1 && !flags.has_plan_file();
    if (!is_alone || flags.tensor_parallel > 1) {
      // Checking here gives one progress bar, and one message for a bad input.
      detail::Progress unwatched;
      const GenerateInputs inputs(flags, fetch_model(flags, unwatched), std::nullopt, texts, unwatched);
      if (inputs.plan.layers.size() > 1 || flags.tensor_parallel > 1)
        return start_stages(flags, flags.keep_going || launch.replacements, inputs, *texts);
    }
  }
  try {
    GenerateRank(flags, launch, std::move(texts)).run();
  } catch (const Error& error) {
    const std::vector<int>& culprits = error.culprits();
    if (error.code() != ErrorCode::peer_lost || culprits.empty()) throw;
    detail::throw_error(error.code(), "{0} {1} has lost {0} {2}: {3}",
                        flags.tensor_parallel > 1 ? "rank" : "stage", launch.rank,
                        detail::format_list(culprits), error.what());
  }
}

}  // namespace collectives::tools
