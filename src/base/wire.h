// The encoding of messages between processes: plain values as they lie in memory, and strings and
// lists behind a 64-bit length.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "base/errors.h"

namespace collectives::detail {

static_assert(std::endian::native == std::endian::little, "messages are little-endian");

template <class T>
concept Plain = std::has_unique_object_representations_v<T> && !std::is_pointer_v<T> && !std::is_array_v<T> &&
                !std::is_same_v<T, std::string_view> && !std::is_same_v<T, bool>;

class WireWriter {
 public:
  template <Plain T>
  WireWriter& put(const T& value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
    return *this;
  }
  WireWriter& put(std::string_view text) {
    put(std::uint64_t{text.size()});
    bytes_ += text;
    return *this;
  }
  template <class T>
  WireWriter& put(const std::vector<T>& list) {
    put(std::uint64_t{list.size()});
    for (const T& item : list) put(item);
    return *this;
  }

  std::string take() { return std::move(bytes_); }

 private:
  std::string bytes_;
};

/// Encodes the values one after another.
template <class... Values>
std::string encode(const Values&... values) {
  WireWriter writer;
  (writer.put(values), ...);
  return writer.take();
}

/// Reads what a WireWriter wrote. A message that ends early throws ErrorCode::system, and memory is
/// taken only for bytes that are there.
class WireReader {
 public:
  explicit WireReader(std::string_view bytes) noexcept : rest_(bytes) {}

  template <class T>
  T get() {
    T value{};
    read(value);
    return value;
  }

  bool done() const noexcept { return rest_.empty(); }

 private:
  std::string_view take(std::uint64_t bytes) {
    if (bytes > rest_.size()) throw_error(ErrorCode::system, "a message from another process is cut short");
    const std::string_view taken = rest_.substr(0, bytes);
    rest_.remove_prefix(bytes);
    return taken;
  }
  template <Plain T>
  void read(T& value) {
    std::memcpy(static_cast<void*>(&value), take(sizeof value).begin(), sizeof value);
  }
  void read(std::string& text) { text = take(get<std::uint64_t>()); }
  template <class T>
  void read(std::vector<T>& list) {
    for (auto left = get<std::uint64_t>(); left > 0; --left) list.push_back(get<T>());
  }

  std::string_view rest_;
};

}  // namespace collectives::detail
