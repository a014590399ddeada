#include "command/output.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <cstdio>
#include <nlohmann/json.hpp>

#include "base/errors.h"
#include "base/text.h"
#include "base/thread.h"
#include "command/relay.h"

namespace collectives::tools {
namespace {

using Json = nlohmann::ordered_json;

constexpr int json_version = 1;
constexpr std::size_t npy_header_bytes = 128;

double in_seconds(std::chrono::nanoseconds time) { return std::chrono::duration<double>(time).count(); }
double in_megabytes(std::size_t bytes) { return static_cast<double>(bytes) / 1e6; }

const char* name_of(detail::Ending ending) {
  switch (ending) {
    case detail::Ending::end_token:
      return "end_token";
    case detail::Ending::stop_string:
      return "stop_string";
    case detail::Ending::max_tokens:
      return "max_tokens";
    case detail::Ending::context_length:
      return "context_length";
    case detail::Ending::none:
      break;
  }
  return "interrupted";
}

std::vector<std::string> slow_stage_notes(const detail::GenerationReport& report) {
  // A short profile finds smaller differences between equal machines.
  constexpr double notable = 1.25;
  std::vector<std::string> notes;
  int layers = 0;
  for (const detail::StageReport& stage : report.stages) layers += stage.layers;
  for (std::size_t stage = 0; report.forecast && stage < report.stages.size(); ++stage) {
    const double slowness = 1 / report.forecast->speeds[stage];
    if (slowness < notable) continue;
    notes.push_back(fmt::format("Stage {} is {:.1f}x slower than the fastest, and has {} of the {} layers.",
                                stage, slowness, report.stages[stage].layers, layers));
  }
  return notes;
}

Json describe_sequences(const std::vector<detail::Sequence>& sequences,
                        const std::vector<detail::Tokens>& prompts, const detail::AnswerFormat& format) {
  Json list = Json::array();
  for (const detail::Sequence& sequence : sequences) {
    list.push_back({{"tokens", sequence.tokens},
                    {"text", detail::decode_answer(format, sequence.tokens)},
                    {"end", name_of(sequence.ending)}});
    if (list.size() <= prompts.size()) list.back()["prompt_tokens"] = prompts[list.size() - 1];
  }
  return list;
}

Json describe_rank(const detail::RankUsage& rank) {
  return {{"device", rank.device},
          {"weight_bytes", rank.weight_bytes},
          {"idle_memory_bytes", rank.idle_memory_bytes},
          {"peak_memory_bytes", rank.peak_memory_bytes}};
}

Json describe_stage(const detail::StageReport& stage) {
  Json ranks = Json::array();
  detail::RankUsage sum{stage.ranks.front().device};
  for (const detail::RankUsage& rank : stage.ranks) {
    ranks.push_back(describe_rank(rank));
    sum.weight_bytes += rank.weight_bytes;
    sum.idle_memory_bytes += rank.idle_memory_bytes;
    sum.peak_memory_bytes += rank.peak_memory_bytes;
  }
  Json all{{"layers", stage.layers},
           {"busy_seconds", in_seconds(stage.times.busy)},
           {"waiting_seconds", in_seconds(stage.times.waiting)},
           {"transfer_seconds", in_seconds(stage.times.transfer)}};
  all.update(describe_rank(sum));
  all["ranks"] = ranks;
  return all;
}

std::string as_line(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';
}

}  // namespace

void StandardOutput::write(std::string_view text) {
  const std::size_t skipped = std::min<std::uint64_t>(to_skip_, text.size());
  to_skip_ -= skipped;
  text.remove_prefix(skipped);
  if (text.empty() || error_ != 0) return;
  if (relay_) {
    error_ = send_to_relay(*relay_, printed_, text);
    printed_ += text.size();
    return;
  }
  const detail::SigpipeGuard guard;
  while (!text.empty() && error_ == 0) {
    const ssize_t written = ::write(STDOUT_FILENO, std::to_address(text.begin()), text.size());
    if (written >= 0) {
      text.remove_prefix(static_cast<std::size_t>(written));
      printed_ += static_cast<std::size_t>(written);
      transcript_.set_printed_bytes(printed_);
    } else if (errno == EAGAIN) {
      detail::wait_ready(STDOUT_FILENO, POLLOUT, detail::deadline_after(std::chrono::seconds(1)));
    } else if (errno != EINTR) {
      error_ = errno;
    }
  }
}

void StandardOutput::check() const {
  if (error_ != 0 && error_ != EPIPE) detail::throw_errno("write to standard output", error_);
}

void write_to_stderr(const std::string& text) noexcept {
  const detail::SigpipeGuard guard;
  (void)std::fputs(text.c_str(), stderr);
}

TextPrinter::TextPrinter(const detail::AnswerFormat& format, std::size_t sequences, StandardOutput& output)
    : format_(format),
      output_(output),
      has_headings_(sequences > 1),
      texts_(sequences, Text{detail::AnswerStream(format)}) {}

void TextPrinter::add(const detail::NewToken& token) {
  while (texts_.size() <= token.sequence) texts_.push_back({detail::AnswerStream(format_)});
  Text& text = texts_[token.sequence];
  if (!std::exchange(text.has_begun, true) && has_headings_) {
    text.unprinted =
        fmt::format("{}==> prompt {} <==\n", token.sequence == 0 ? "" : "\n", token.sequence + 1);
  }
  text.stream.push(token.token, text.unprinted);
  if (token.ending != detail::Ending::none) end(text);
  print();
}

void TextPrinter::finish() {
  for (Text& text : texts_) {
    if (text.has_begun && !text.has_ended) end(text);
  }
  print();
}

void TextPrinter::end(Text& text) {
  text.stream.finish(text.unprinted);
  text.unprinted += '\n';
  text.has_ended = true;
}

void TextPrinter::print() {
  for (; current_ < texts_.size(); ++current_) {
    output_.write(texts_[current_].unprinted);
    texts_[current_].unprinted.clear();
    if (!texts_[current_].has_ended) return;
  }
}

BackgroundPrinter::BackgroundPrinter(const detail::AnswerFormat& format, std::size_t sequences,
                                     std::size_t most_tokens, StandardOutput& output)
    : printer_(format, sequences, output) {
  queue_.reserve(sequences * most_tokens);
  thread_ = detail::start_thread("coll-print", [this] { print_all(); });
}

void BackgroundPrinter::add(const detail::NewToken& token) {
  {
    const std::lock_guard lock(mutex_);
    queue_.push_back({static_cast<std::uint32_t>(token.sequence), token.token, token.ending});
  }
  changed_.notify_one();
}

void BackgroundPrinter::finish() {
  {
    const std::lock_guard lock(mutex_);
    is_complete_ = true;
  }
  changed_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void BackgroundPrinter::print_all() {
  for (std::size_t next = 0;; ++next) {
    std::unique_lock lock(mutex_);
    if (next == queue_.size()) {
      queue_.clear();
      next = 0;
      changed_.wait(lock, [this] { return !queue_.empty() || is_complete_; });
      if (queue_.empty()) break;
    }
    const Entry entry = queue_[next];
    lock.unlock();
    printer_.add({.sequence = entry.sequence, .token = entry.token, .ending = entry.ending});
  }
  printer_.finish();
}

LogitsFile::LogitsFile(std::string path, std::size_t sequences, std::size_t tokens, std::size_t vocabulary,
                       bool keeps_rows)
    : path_(std::move(path)),
      file_(::open(path_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | (keeps_rows ? 0 : O_TRUNC), 0666)),
      tokens_(tokens) {
  const std::size_t size = npy_header_bytes + sequences * tokens * vocabulary * sizeof(float);
  if (!file_ || ::ftruncate(file_.get(), static_cast<off_t>(size)) != 0) {
    detail::throw_errno("create " + detail::quote(path_));
  }
  // The magic string, format version 1.0, and the 16-bit length of the rest.
  std::string header = {'\x93', 'N', 'U', 'M', 'P', 'Y', 1, 0, npy_header_bytes - 10, 0};
  header += fmt::format("{{'descr': '<f4', 'fortran_order': False, 'shape': ({}, {}, {})}}", sequences,
                        tokens, vocabulary);
  header.resize(npy_header_bytes, ' ');
  header.back() = '\n';
  write_at(0, header);
}

void LogitsFile::add(const detail::NewToken& token) {
  const std::size_t row_bytes = token.logits.size_bytes();
  write_at(npy_header_bytes + (token.sequence * tokens_ + token.index) * row_bytes,
           {reinterpret_cast<const char*>(token.logits.data()), row_bytes});
}

void LogitsFile::write_at(std::size_t offset, std::string_view bytes) {
  for (std::size_t done = 0; done < bytes.size();) {
    const ssize_t written =
        ::pwrite(file_.get(), &bytes[done], bytes.size() - done, static_cast<off_t>(offset + done));
    if (written < 0) detail::throw_errno("write to " + detail::quote(path_));
    done += static_cast<std::size_t>(written);
  }
}

std::string format_generation_table(const detail::GenerationReport& report) {
  const auto phase = [](const char* name, const detail::PhaseReport& figures) {
    return fmt::format("{}: {} tokens in {:.3f} s, {:.1f} tokens/s\n", name, figures.tokens, figures.seconds,
                       figures.tokens_per_second());
  };
  std::string table = phase("prompt", report.prompt) + phase("decode", report.decode);
  if (report.decode.tokens > 0) {
    table += fmt::format("step: {:.2f} ms", report.step_seconds * 1000);
    if (report.forecast) {
      table += fmt::format(" measured, {:.2f} ms predicted; planning took {:.3f} s",
                           report.forecast->step_seconds * 1000, report.profile_seconds);
    }
    table += '\n';
  }
  table += "stage  layers    busy s  waiting s  transfer s  peak MB  device\n";
  for (std::size_t index = 0; const detail::StageReport& stage : report.stages) {
    // Each further rank of the stage has a line with only its own figures.
    std::string start = fmt::format("{:5}  {:6}  {:8.3f}  {:9.3f}  {:10.3f}", index++, stage.layers,
                                    in_seconds(stage.times.busy), in_seconds(stage.times.waiting),
                                    in_seconds(stage.times.transfer));
    for (const detail::RankUsage& rank : stage.ranks) {
      table += fmt::format("{}  {:7.1f}  {}\n", start, in_megabytes(rank.peak_memory_bytes), rank.device);
      start.assign(start.size(), ' ');
    }
  }
  for (const std::string& note : slow_stage_notes(report)) table += note + '\n';
  return table;
}

std::string format_generation_json(const detail::GenerationReport& report,
                                   const std::vector<detail::Tokens>& prompts,
                                   const detail::AnswerFormat& format) {
  const auto phase = [](const detail::PhaseReport& figures) {
    return Json{{"tokens", figures.tokens},
                {"seconds", figures.seconds},
                {"tokens_per_second", figures.tokens_per_second()}};
  };
  Json stages = Json::array();
  for (const detail::StageReport& stage : report.stages) {
    stages.push_back(describe_stage(stage));
    if (report.forecast) stages.back()["speed"] = report.forecast->speeds[stages.size() - 1];
  }
  Json all{{"version", json_version},
           {"sequences", describe_sequences(report.sequences, prompts, format)},
           {"prompt", phase(report.prompt)},
           {"decode", phase(report.decode)},
           {"micro_batches", report.micro_batches},
           {"stages", stages},
           {"step_seconds", report.step_seconds},
           {"lost_ranks", report.lost_ranks},
           {"notes", slow_stage_notes(report)}};
  if (report.forecast) {
    all["predicted_step_seconds"] = report.forecast->step_seconds;
    all["planning_seconds"] = report.profile_seconds;
  }
  return as_line(all);
}

std::string format_failure_json(std::string_view error, const std::vector<detail::NewToken>& tokens,
                                const std::vector<detail::Tokens>& prompts,
                                const detail::AnswerFormat& format) {
  std::vector<detail::Sequence> sequences(prompts.size());
  for (const detail::NewToken& token : tokens) {
    if (sequences.size() <= token.sequence) sequences.resize(token.sequence + 1);
    sequences[token.sequence].tokens.push_back(token.token);
    sequences[token.sequence].ending = token.ending;
  }
  return as_line({{"version", json_version},
                  {"sequences", describe_sequences(sequences, prompts, format)},
                  {"error", error}});
}

}  // namespace collectives::tools
