// Byte-level or byte-fallback BPE from tokenizer.json or a GGUF file. docs/models.md lists the options.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace collectives::detail {

class GgufFile;

enum class SpecialTokens { keep, skip };
/// Where some tokens lie in their text. Llama 2's and Mistral's tokenizers put a space before a text, and
/// take it off again only at the start.
enum class TextPlace { start, continuation };

/// Threads can share one.
class Tokenizer {
 public:
  /// Reads a GGUF file, or a folder's tokenizer.json and the settings beside it. Throws invalid_argument
  /// naming the file and the field.
  explicit Tokenizer(const std::filesystem::path& model);
  explicit Tokenizer(const GgufFile& file);
  Tokenizer(Tokenizer&&) noexcept;
  Tokenizer& operator=(Tokenizer&&) noexcept;
  ~Tokenizer();

  /// One more than the largest id in tokenizer.json. A model's vocabulary is often padded beyond it, and the
  /// other files may add tokens that the model lacks, such as one for padding.
  std::size_t size() const noexcept;

  /// `around` says whether to add what the post-processor puts around a text, such as Llama 3's
  /// <|begin_of_text|>. Throws invalid_argument if the text is not UTF-8.
  std::vector<std::int32_t> encode(std::string_view text, SpecialTokens around = SpecialTokens::keep) const;
  /// Always valid UTF-8: bytes that are not become U+FFFD.
  std::string decode(std::span<const std::int32_t> tokens, SpecialTokens special,
                     TextPlace place = TextPlace::continuation) const;

  /// Empty for a skipped token, and for an id that has no token.
  std::string_view bytes_of(std::int32_t token, SpecialTokens special) const noexcept;

 private:
  friend class TextStream;
  struct Parts;
  std::unique_ptr<const Parts> parts_;
};

/// Decodes a token at a time. The pieces, with that of finish(), add up to what decode() gives.
class TextStream {
 public:
  /// The tokenizer must outlive it.
  TextStream(const Tokenizer& tokenizer, SpecialTokens special,
             TextPlace place = TextPlace::continuation) noexcept;

  /// Appends whole characters to `text`, and holds back the start of one. A run of fallback bytes is held
  /// back to its end, because one bad byte turns all of it into U+FFFD. It allocates only if `text` must
  /// grow, or for a long run.
  void push(std::int32_t token, std::string& text);
  /// Appends what is held back.
  void finish(std::string& text);

 private:
  void append(std::string_view whole, std::string& text);

  const Tokenizer* tokenizer_;
  SpecialTokens special_;
  bool strips_space_ = false;
  std::string held_;
};

}  // namespace collectives::detail
