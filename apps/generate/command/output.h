// What the first rank of `collectives generate` writes.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "base/fd.h"
#include "command/transcript.h"
#include "models/answer_stream.h"
#include "models/generator.h"

namespace collectives::tools {

/// Unbuffered. After a failure it drops what it is given, so that the job can end in good order.
class StandardOutput {
 public:
  /// The transcript counts the printed bytes. As many as it has counted already are skipped. With the
  /// descriptor of an OutputRelay, that does both.
  explicit StandardOutput(Transcript& transcript, std::optional<int> relay = {})
      : transcript_(transcript),
        relay_(relay),
        printed_(relay ? 0 : transcript.printed_bytes()),
        to_skip_(printed_) {}

  void write(std::string_view text);

  int error() const noexcept { return error_; }
  bool has_failed() const noexcept { return error_ != 0; }
  /// Throws unless all was written, or the reader left, as `head` does.
  void check() const;

 private:
  Transcript& transcript_;
  std::optional<int> relay_;
  std::uint64_t printed_;
  std::uint64_t to_skip_;
  std::atomic<int> error_ = 0;
};

/// For prompts and progress, which are no reason to fail.
void write_to_stderr(const std::string& text) noexcept;

/// Prints the sequences in order: the first unfinished one as it comes, and each later one once its turn
/// comes. Several get headings. The turns of a conversation count as one sequence, and get none.
class TextPrinter {
 public:
  TextPrinter(const detail::AnswerFormat& format, std::size_t sequences, StandardOutput& output);

  void add(const detail::NewToken& token);
  /// Prints what there is of the sequences that were cut short.
  void finish();

 private:
  struct Text {
    detail::AnswerStream stream;
    std::string unprinted{};
    bool has_begun = false;
    bool has_ended = false;
  };

  static void end(Text& text);
  void print();

  detail::AnswerFormat format_;
  StandardOutput& output_;
  bool has_headings_;
  std::vector<Text> texts_;
  std::size_t current_ = 0;
};

/// A TextPrinter on a thread of its own, so that a slow reader, such as a pager, holds up no stage.
class BackgroundPrinter {
 public:
  /// Each sequence gets at most `most_tokens`.
  BackgroundPrinter(const detail::AnswerFormat& format, std::size_t sequences, std::size_t most_tokens,
                    StandardOutput& output);
  BackgroundPrinter(const BackgroundPrinter&) = delete;
  BackgroundPrinter& operator=(const BackgroundPrinter&) = delete;
  ~BackgroundPrinter() { finish(); }

  /// Neither waits for the reader nor allocates.
  void add(const detail::NewToken& token);
  /// Waits until all is printed.
  void finish();

 private:
  struct Entry {
    std::uint32_t sequence;
    std::int32_t token;
    detail::Ending ending;
  };

  void print_all();

  TextPrinter printer_;
  std::mutex mutex_;
  std::condition_variable changed_;
  /// With room for the whole run. It starts over whenever the printer catches up, so little of that is
  /// touched.
  std::vector<Entry> queue_;
  bool is_complete_ = false;
  std::thread thread_;
};

/// A NumPy array of float32, [sequences, tokens, vocabulary], which is zero past a sequence's end.
class LogitsFile {
 public:
  /// With `keeps_rows`, it goes on with the file that another has begun.
  LogitsFile(std::string path, std::size_t sequences, std::size_t tokens, std::size_t vocabulary,
             bool keeps_rows);

  void add(const detail::NewToken& token);

 private:
  void write_at(std::size_t offset, std::string_view bytes);

  std::string path_;
  detail::Fd file_;
  std::size_t tokens_;
};

std::string format_generation_table(const detail::GenerationReport& report);
std::string format_generation_json(const detail::GenerationReport& report,
                                   const std::vector<detail::Tokens>& prompts,
                                   const detail::AnswerFormat& format);
/// For a job that failed after `tokens`, and so has no figures. The prompts of a conversation may be missing.
std::string format_failure_json(std::string_view error, const std::vector<detail::NewToken>& tokens,
                                const std::vector<detail::Tokens>& prompts,
                                const detail::AnswerFormat& format);

}  // namespace collectives::tools
