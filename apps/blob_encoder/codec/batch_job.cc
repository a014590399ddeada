#include "codec/batch_job.h"

#include <algorithm>

#include "base/wire.h"

namespace blob {
namespace {

using collectives::detail::encode;
using collectives::detail::throw_invalid;
using collectives::detail::WireReader;

struct PayloadFile {
  std::size_t index;
  std::size_t symbols;
  std::string digest;
  std::string output_digest{};
};

class BatchRun {
 public:
  BatchRun(const BatchJob& job, const Devices& devices, Workers& workers, SharedWork& work)
      : job_(job), devices_(devices), workers_(workers), work_(work), commitments_(job.payloads.size()) {}

  /// After a loss it is called again, and goes on after the outputs that are right where the first rank now
  /// is.
  void run() {
    check_inputs();
    const auto counts =
        work_.on_each_rank([&] { return encode(work_.is_first_rank() ? count_intact() : 0); });
    written_ = WireReader(counts.begin()->second).get<std::size_t>();
    if (written_ == 0)
      on_first_rank("Checking the outputs", [&] {
        if (job_.outputs.size() > 1) make_folder(job_.outputs[0].parent_path());
        std::ranges::for_each(job_.outputs, check_writable);
      });

    while (written_ < payloads_.size()) {
      const std::span rest = std::span(payloads_).subspan(written_);
      prepare_setup(rest[0].symbols);
      // Ranks that each have a whole blob need not wait for each other between steps.
      const bool has_one_each = work_.ranks() > 1 && rest.size() >= work_.ranks() &&
                                rest[work_.ranks() - 1].symbols == rest[0].symbols;
      const std::span round = rest.first(has_one_each ? work_.ranks() : 1);
      const std::vector<EncodedBlob> blobs =
          has_one_each ? encode_apart(round) : std::vector{encode_file(round[0], work_)};
      for (std::size_t at = 0; at < round.size(); ++at) {
        commitments_[round[at].index] = blobs[at].commitments;
        round[at].output_digest = sha256(blobs[at].frames);
      }
      on_first_rank("Writing " + name_of(round[0]), [&] {
        for (std::size_t at = 0; at < round.size(); ++at)
          write_whole(job_.outputs[round[at].index], blobs[at].frames);
      });
      written_ += round.size();
      work_.forget();
    }
    on_first_rank("Reporting", [&] { job_.report(commitments_); });
  }

 private:
  std::size_t count_intact() const {
    const auto is_intact = [&](const PayloadFile& payload) {
      const std::filesystem::path& path = job_.outputs[payload.index];
      return is_stream(path) || (exists(path) && sha256(InputFile(path).read_all()) == payload.output_digest);
    };
    return std::ranges::find_if_not(std::span(payloads_).first(written_), is_intact) -
           std::span(payloads_).begin();
  }

  void on_first_rank(const std::string& name, const std::function<void()>& action) {
    work_.step(name, 1, [&](std::size_t /*piece*/) {
      action();
      return "";
    });
  }

  std::string name_of(const PayloadFile& payload) const {
    return fmt::format("blob {} of {}", &payload - payloads_.data() + 1, payloads_.size());
  }

  /// Returns a digest of all that decides the outputs.
  std::string open_inputs() {
    const FrameShape shape = job_.shape;
    setup_files_.emplace(job_.g1, job_.g2);
    std::string digests = encode(shape.count, shape.length, job_.form);
    for (const std::filesystem::path& path : job_.payloads) {
      const InputFile file(path);
      const std::size_t symbols = symbols_for(file.size());
      if (symbols > shape.count * shape.length) {
        throw_invalid("{}: its {} bytes take {} symbols, but {} frames of {} are too few for those",
                      file.path(), file.size(), symbols, shape.count, shape.length);
      }
      payloads_.push_back({payloads_.size(), symbols, sha256(file.read_all())});
      digests += payloads_.back().digest;
    }
    // Blobs of one size share a Setup.
    std::ranges::stable_sort(payloads_, std::greater(), &PayloadFile::symbols);
    return sha256(digests + setup_files_->digest(payloads_[0].symbols));
  }

  void check_inputs() {
    const auto digests = work_.on_each_rank([&] {
      if (inputs_digest_.empty()) {
        payloads_.clear();
        inputs_digest_ = open_inputs();
      }
      return inputs_digest_;
    });
    for (const auto& [rank, digest] : digests) {
      if (digest == digests.begin()->second) continue;
      throw_invalid("rank {} has other payloads, setup points or options than rank {}", rank,
                    digests.begin()->first);
    }
  }

  void prepare_setup(std::size_t symbols) {
    const auto sizes = work_.on_each_rank([&] { return encode(setup_.g1.size()); });
    if (std::ranges::all_of(sizes, [&](const auto& size) { return size.second == encode(symbols); })) return;
    Setup setup = setup_files_->read(symbols, work_, workers_);
    const std::string problem = add_table(setup, job_.shape.length, job_.cache, work_, *devices_.proofs);
    if (!problem.empty()) job_.say("the table is not kept for next time: " + problem);
    setup_ = std::move(setup);
  }

  EncodedBlob encode_file(const PayloadFile& payload, SharedWork& work) const {
    std::vector<Fr> polynomial;
    work.on_each_rank([&] {
      const InputFile file(job_.payloads[payload.index]);
      const std::string bytes = file.read_all();
      if (sha256(bytes) != payload.digest) throw_invalid("{}: it changed while in use", file.path());
      polynomial = to_polynomial(bytes, job_.form, *devices_.transforms);
      return "";
    });
    return encode_blob(polynomial, job_.shape, setup_, devices_, work, "Encoding " + name_of(payload));
  }

  std::vector<EncodedBlob> encode_apart(std::span<const PayloadFile> round) {
    std::vector<EncodedBlob> blobs;
    for (const std::string& result :
         work_.step("Encoding from " + name_of(round[0]), round.size(), [&](std::size_t at) {
           Progress unnamed;  // the devices go on counting towards this step
           SharedWork alone(unnamed);
           const auto [sums, frames] = encode_file(round[at], alone);
           return encode(sums.commitment, sums.length_commitment, sums.length_proof, frames);
         })) {
      WireReader reader(result);
      const auto next = [&] { return reader.get<std::string>(); };
      blobs.push_back({{next(), next(), next()}, next()});
    }
    return blobs;
  }

  const BatchJob& job_;
  const Devices& devices_;
  Workers& workers_;
  SharedWork& work_;
  std::optional<SetupFiles> setup_files_;
  std::vector<PayloadFile> payloads_;
  std::string inputs_digest_;
  Setup setup_;
  /// How many of payloads_.
  std::size_t written_ = 0;
  std::vector<Commitments> commitments_;
};

}  // namespace

void run_batch(const BatchJob& job, const Devices& devices, Workers& workers, SharedWork& work) {
  BatchRun run(job, devices, workers, work);
  work.persist([&] { run.run(); }, job.on_loss);
}

}  // namespace blob
