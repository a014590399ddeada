#include "models/files/gguf.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <set>
#include <utility>

#include "base/errors.h"
#include "base/sizes.h"
#include "base/text.h"

namespace collectives::detail {
namespace {

// Real files have a header of up to 16 MB, with some dozens of keys and a few thousand tensors.
constexpr std::uint64_t largest_gguf_header = 100'000'000;
constexpr std::uint64_t most_gguf_keys = 65536;
constexpr std::uint64_t most_gguf_tensors = 65536;

enum ValueType : std::uint32_t { u8, i8, u16, i16, u32, i32, f32, truth, text, array, u64, i64, f64 };

/// By their numbers in a file. The empty ones are no longer in use.
constexpr auto tensor_type_names = std::to_array<std::string_view>(
    {"F32",   "F16",    "Q4_0",  "Q4_1", "",     "",        "Q5_0",   "Q5_1",    "Q8_0",  "Q8_1",   "Q2_K",
     "Q3_K",  "Q4_K",   "Q5_K",  "Q6_K", "Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S",
     "IQ2_S", "IQ4_XS", "I8",    "I16",  "I32",  "I64",     "F64",    "IQ1_M",   "BF16",  "",       "",
     "",      "TQ1_0",  "TQ2_0", "",     "",     "",        "MXFP4",  "NVFP4",   "Q1_0"});

std::string tensor_type_name(std::uint32_t number) {
  if (number >= tensor_type_names.size() || tensor_type_names[number].empty()) return std::to_string(number);
  return std::string(tensor_type_names[number]);
}

void check_magic(const InputFile& file) {
  if (starts_as_gguf(file)) return;
  const std::string start = file.read_text(0, std::min<std::uint64_t>(file.size(), 8));
  if (start == "version ") {
    throw_invalid("{}: it is a Git LFS pointer, not the weights; run `git lfs pull`", file.path());
  }
  throw_invalid("{}: it is not a GGUF file: it starts with {}", file.path(), quote_briefly(start));
}

/// The tensors follow each other, each at the next multiple of the alignment.
void check_gguf_layout(const TensorEntries& tensors, const InputFile& file, std::uint64_t data_start,
                       std::uint64_t alignment) {
  std::multimap<std::uint64_t, const TensorEntries::value_type*> in_order;
  for (const auto& tensor : tensors) in_order.emplace(tensor.second.begin, &tensor);
  std::uint64_t due = data_start;
  std::string previous = "the header";
  for (const auto& [begin, tensor] : in_order) {
    const auto& [name, entry] = *tensor;
    if (begin != due) {
      throw_invalid("{}: damaged: tensor {} starts at byte {}, but should follow {} at byte {}", file.path(),
                    quote_briefly(name), begin, previous, due);
    }
    if (entry.end > file.size()) {
      throw_invalid("{}: truncated: it has {} bytes, but tensor {} ends at byte {}", file.path(), file.size(),
                    quote_briefly(name), entry.end);
    }
    due = round_up(entry.end, alignment);
    previous = quote_briefly(name);
  }
}

}  // namespace

/// Reads a header from front to back, through a small buffer.
class GgufFile::Reader {
 public:
  Reader(const InputFile& file, std::uint64_t offset) : file_(file), offset_(offset) {}

  /// Says what is being read, for messages.
  void enter(std::string place) { place_ = std::move(place); }
  std::uint64_t offset() const noexcept { return offset_; }

  [[noreturn]] void refuse(std::string_view fault) const {
    throw_invalid("{}: {} {}", file_.path(), place_, fault);
  }

  template <class T>
  T get() {
    T value{};
    read(std::as_writable_bytes(std::span(&value, 1)));
    return value;
  }

  std::string get_text() {
    const auto bytes = get<std::uint64_t>();
    require(bytes);
    std::string kept(std::min(bytes, most_gguf_text_bytes), '\0');
    read(std::as_writable_bytes(std::span(kept)));
    offset_ += bytes - kept.size();
    return kept;
  }

  /// Of any type but an array.
  void get_value(std::uint32_t type, JsonNode& node) {
    switch (type) {
      case u8:
        return get_number<std::uint8_t>(node);
      case i8:
        return get_number<std::int8_t>(node);
      case u16:
        return get_number<std::uint16_t>(node);
      case i16:
        return get_number<std::int16_t>(node);
      case u32:
        return get_number<std::uint32_t>(node);
      case i32:
        return get_number<std::int32_t>(node);
      case u64:
        return get_number<std::uint64_t>(node);
      case i64:
        return get_number<std::int64_t>(node);
      case f32:
        return get_number<float>(node);
      case f64:
        return get_number<double>(node);
      case truth:
        get_number<std::uint8_t>(node);
        node.kind = JsonKind::boolean;
        return;
      case text:
        node.kind = JsonKind::text;
        node.text = get_text();
        return;
      default:
        refuse(type == array ? "is an array of arrays, which is not supported"
                             : fmt::format("is damaged: no value has the type {}", type));
    }
  }

  /// Reads what comes before the elements, and passes over them.
  Array get_array(const JsonNode& node) {
    const Array found{
        .node = &node, .type = get<std::uint32_t>(), .length = get<std::uint64_t>(), .offset = offset_};
    require(found.length);
    JsonNode element;
    for (std::uint64_t left = found.length; left > 0; --left) get_value(found.type, element);
    return found;
  }

 private:
  /// The buffer starts at a multiple of this, so a header's last read ends at one.
  static constexpr std::uint64_t buffer_bytes = 32768;

  template <class T>
  void get_number(JsonNode& node) {
    const T value = get<T>();
    node.real = static_cast<double>(value);
    node.kind = JsonKind::real;
    if (std::isnan(node.real)) {
      // As a number it would pass every check of a range.
      node.kind = JsonKind::text;
      node.text = "NaN";
    }
    if constexpr (std::is_integral_v<T>) {
      if (!std::in_range<std::int64_t>(value)) return;
      node.kind = JsonKind::integer;
      node.integer = static_cast<std::int64_t>(+value);
    }
  }

  void require(std::uint64_t bytes) const {
    if (bytes > file_.size() - offset_) {
      refuse(fmt::format("runs past the end at byte {}: the file is truncated or damaged", file_.size()));
    }
    if (offset_ + bytes > largest_gguf_header) {
      refuse(fmt::format("runs past byte {}, which is the limit on a header", largest_gguf_header));
    }
  }

  void read(MutableBytes out) {
    require(out.size());
    while (!out.empty()) {
      if (offset_ >= buffer_start_ + buffer_.size()) {
        buffer_start_ = offset_ / buffer_bytes * buffer_bytes;
        buffer_ = file_.read_text(buffer_start_, std::min(buffer_bytes, file_.size() - buffer_start_));
      }
      const std::size_t copied =
          buffer_.copy(reinterpret_cast<char*>(out.data()), out.size(), offset_ - buffer_start_);
      offset_ += copied;
      out = out.subspan(copied);
    }
  }

  const InputFile& file_;
  std::uint64_t offset_;
  std::string place_ = "the header";
  std::string buffer_;
  std::uint64_t buffer_start_ = 0;
};

GgufFile::GgufFile(std::shared_ptr<const InputFile> file)
    : file_(std::move(file)), metadata_(std::make_unique<JsonNode>()) {
  metadata_->kind = JsonKind::object;
  metadata_->key = path();
  check_magic(*file_);
  Reader reader(*file_, 4);
  if (const auto version = reader.get<std::uint32_t>(); version != 2 && version != 3) {
    reader.refuse(version != 0 && version % (1 << 24) == 0
                      ? "is big-endian, which is not supported"
                      : fmt::format("has GGUF version {}, but only 2 and 3 are supported", version));
  }
  const auto tensors = reader.get<std::uint64_t>();
  const auto keys = reader.get<std::uint64_t>();
  if (tensors > most_gguf_tensors || keys > most_gguf_keys) {
    reader.refuse(fmt::format("counts {} tensors and {} keys, but the limits are {} and {}", tensors, keys,
                              most_gguf_tensors, most_gguf_keys));
  }
  read_metadata(reader, keys);
  read_tensors(reader, tensors);
}

void GgufFile::read_metadata(Reader& reader, std::uint64_t count) {
  std::set<std::string_view> seen;
  for (std::uint64_t number = 1; number <= count; ++number) {
    JsonNode& node = metadata_->children.emplace_back();
    node.parent = metadata_.get();
    reader.enter(fmt::format("key {} of {}", number, count));
    node.key = reader.get_text();
    reader.enter("key " + quote_briefly(node.key));
    if (!seen.insert(node.key).second) reader.refuse("appears twice");
    if (const auto type = reader.get<std::uint32_t>(); type != array) {
      reader.get_value(type, node);
    } else {
      node.kind = JsonKind::list;
      arrays_[node.key] = reader.get_array(node);
    }
  }
}

void GgufFile::read_tensors(Reader& reader, std::uint64_t count) {
  const JsonField field = (*this)["general.alignment"];
  const std::uint64_t alignment = field ? field.integer(1, 1 << 30) : 32;
  if (!std::has_single_bit(alignment)) field.reject("it must be a power of two");

  constexpr std::uint64_t largest_size = std::uint64_t{1} << 56;  // so that no sum overflows
  for (std::uint64_t number = 1; number <= count; ++number) {
    reader.enter(fmt::format("the name of tensor {} of {}", number, count));
    const auto [place, is_new] = tensors_.try_emplace(reader.get_text());
    reader.enter("tensor " + quote_briefly(place->first));
    if (!is_new) reader.refuse("appears twice");
    TensorEntry& entry = place->second;
    entry.file = file_;

    const auto dimensions = reader.get<std::uint32_t>();
    if (dimensions < 1 || dimensions > 4)
      reader.refuse(fmt::format("is damaged: it has {} dimensions", dimensions));
    std::uint64_t elements = 1;
    while (entry.shape.size() < dimensions) {
      const auto extent = reader.get<std::uint64_t>();
      if (extent == 0 || extent > largest_size / elements) {
        reader.refuse(fmt::format("is damaged: it has a dimension of {}", extent));
      }
      elements *= extent;
      entry.shape.insert(entry.shape.begin(), extent);
    }
    entry.dtype = tensor_type_name(reader.get<std::uint32_t>());
    const TensorType* const type = TensorType::named(entry.dtype);
    if (type == nullptr) {
      reader.refuse(fmt::format(
          "has the type {}, but only F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4_K, Q5_K and Q6_K are "
          "supported",
          entry.dtype));
    }
    const compute::BlockSize block = type->block();
    if (entry.shape.back() % block.weights != 0) {
      reader.refuse(fmt::format("has rows of {}, but {} needs a multiple of {}", entry.shape.back(),
                                entry.dtype, block.weights));
    }
    entry.begin = reader.get<std::uint64_t>();
    if (entry.begin > largest_size) reader.refuse(fmt::format("is damaged: its offset is {}", entry.begin));
    entry.end = entry.begin + elements / block.weights * block.bytes;
  }

  const std::uint64_t data_start = round_up(reader.offset(), alignment);
  for (auto& [name, entry] : tensors_) {
    entry.begin += data_start;
    entry.end += data_start;
  }
  check_gguf_layout(tensors_, *file_, data_start, alignment);
}

const GgufFile::Array& GgufFile::array_of(std::string_view key) const {
  const auto found = arrays_.find(key);
  if (found == arrays_.end()) (*this)[key].reject("it must be an array");
  return found->second;
}

void GgufFile::visit(std::string_view key, const std::function<void(const JsonField&)>& visitor) const {
  const Array& list = array_of(key);
  Reader reader(*file_, list.offset);
  JsonNode element;
  element.parent = list.node;
  for (; element.index < list.length; ++element.index) {
    reader.get_value(list.type, element);
    visitor(JsonField(element));
  }
}

bool starts_as_gguf(const InputFile& file) { return file.size() >= 4 && file.read_text(0, 4) == "GGUF"; }

}  // namespace collectives::detail
