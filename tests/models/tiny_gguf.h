// Writes GGUF files, good and bad.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/wire.h"
#include "models/tiny_model.h"

namespace collectives::test {

/// A value's type, and then its bytes.
std::string gguf_value(std::uint32_t value);
std::string gguf_value(float value);
std::string gguf_value(bool value);
std::string gguf_value(const std::string& value);
inline std::string gguf_value(const char* value) { return gguf_value(std::string(value)); }

template <class T>
std::string gguf_value(const std::vector<T>& values) {
  std::string bytes =
      detail::encode(std::uint32_t{9}) + gguf_value(T{}).substr(0, 4) + detail::encode(values.size());
  for (const T& value : values) bytes += gguf_value(value).substr(4);
  return bytes;
}

struct GgufTensor {
  std::vector<std::size_t> shape;  ///< The rows come first.
  std::uint32_t type = 0;
  std::string bytes;
};

struct GgufContent {
  std::map<std::string, std::string> metadata;
  std::map<std::string, GgufTensor> tensors;

  std::string bytes(std::size_t alignment = 32) const;
  /// Writes STEM.gguf, or parts such as STEM-00001-of-00002.gguf. Returns the first file.
  std::filesystem::path write(const std::filesystem::path& stem, std::uint32_t parts = 1) const;
};

/// Writes the model into `folder`, and returns what llama.cpp's converter would make of that.
GgufContent convert_tiny_model(const std::filesystem::path& folder, const TinyModel& model = {});
/// Replaces the tokenizer by one with <unk>, <s>, </s>, the 256 bytes, and then these pieces with their
/// scores.
void use_sentencepiece(GgufContent& content, const std::vector<std::pair<std::string, float>>& pieces);

}  // namespace collectives::test
