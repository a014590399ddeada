#include "models/files/safetensors.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "base/errors.h"
#include "models/files/json_file.h"

namespace collectives::detail {
namespace {

constexpr std::int64_t largest_offset = std::numeric_limits<std::int64_t>::max();

/// Types that no model here computes with still have to add up, so that the error can be about the type.
std::uint64_t bytes_per_element(const JsonField& dtype) {
  const std::string& name = dtype.choice({"F32", "F16", "BF16", "F64", "F8_E4M3", "F8_E5M2", "F8_E8M0",
                                          "BOOL", "I8", "U8", "I16", "U16", "I32", "U32", "I64", "U64"});
  return name.ends_with("64") ? 8 : name.ends_with("32") ? 4 : name.ends_with("16") ? 2 : 1;
}

std::uint64_t read_header_size(const InputFile& file) {
  std::uint64_t bytes = 0;
  if (file.size() < sizeof bytes) {
    throw_invalid("{}: truncated: its {} bytes do not hold the header's length", file.path(), file.size());
  }
  file.read(0, std::as_writable_bytes(std::span(&bytes, 1)));
  if (bytes <= file.size() - sizeof bytes) return bytes;
  if (file.read_text(0, sizeof bytes) == "version ") {
    throw_invalid("{}: it is a Git LFS pointer, not the weights; run `git lfs pull`", file.path());
  }
  throw_invalid("{}: truncated, or not safetensors: the header's length is {}, but the file has {} bytes",
                file.path(), bytes, file.size());
}

TensorEntry read_entry(const JsonField& field, const std::shared_ptr<const InputFile>& file,
                       std::uint64_t data_start) {
  field.allow_only({"dtype", "shape", "data_offsets"});
  TensorEntry entry;
  entry.file = file;
  std::uint64_t bytes = bytes_per_element(field["dtype"]);
  entry.dtype = field["dtype"].text();
  for (const JsonField& extent : field["shape"].items()) {
    entry.shape.push_back(extent.integer(0, largest_offset));
    if (__builtin_mul_overflow(bytes, entry.shape.back(), &bytes))
      extent.reject("the tensor's size overflows");
  }
  const std::vector<JsonField> offsets = field["data_offsets"].items();
  if (offsets.size() != 2) field["data_offsets"].reject("it must be a start and an end");
  const std::int64_t begin = offsets[0].integer(0, largest_offset);
  entry.begin = data_start + begin;
  entry.end = data_start + offsets[1].integer(begin, largest_offset);
  if (entry.end - entry.begin != bytes) {
    offsets[1].reject("the tensor starts at {} and its shape and dtype take {} bytes", begin, bytes);
  }
  return entry;
}

void check_layout(const TensorEntries& entries, const InputFile& file, std::uint64_t data_start) {
  std::multimap<std::pair<std::uint64_t, std::uint64_t>, std::string_view> ranges;
  for (const auto& [name, entry] : entries) ranges.emplace(std::pair(entry.begin, entry.end), name);
  std::uint64_t reached = data_start;
  std::string_view previous;
  for (const auto& [range, name] : ranges) {
    const auto [begin, end] = range;
    if (begin < reached) {
      throw_invalid("{}: the data_offsets of {} and {} overlap", file.path(), quote_briefly(previous),
                    quote_briefly(name));
    }
    if (begin > reached) {
      throw_invalid("{}: the data_offsets leave a gap of {} bytes before {}", file.path(), begin - reached,
                    quote_briefly(name));
    }
    if (end > file.size()) {
      throw_invalid("{}: truncated: it has {} bytes, but {} ends at byte {}", file.path(), file.size(),
                    quote_briefly(name), end);
    }
    reached = end;
    previous = name;
  }
  if (reached != file.size()) {
    throw_invalid("{}: its last {} bytes are in no tensor's data_offsets", file.path(),
                  file.size() - reached);
  }
}

bool is_shard_name(std::string_view name) {
  const auto is_odd = [](unsigned char letter) { return letter < ' ' || letter == '/' || letter == '\\'; };
  return name.ends_with(".safetensors") && name.size() <= 200 && std::ranges::none_of(name, is_odd);
}

}  // namespace

TensorEntries read_safetensors_header(const std::shared_ptr<const InputFile>& file) {
  const std::uint64_t header_bytes = read_header_size(*file);
  const std::uint64_t data_start = sizeof header_bytes + header_bytes;
  const JsonFile header(*file, sizeof header_bytes, header_bytes);
  TensorEntries entries;
  for (const JsonField& field : header.root().members()) {
    if (field.key() != "__metadata__") entries.emplace(field.key(), read_entry(field, file, data_start));
  }
  check_layout(entries, *file, data_start);
  return entries;
}

std::map<std::string, std::string> read_weights_index(const std::filesystem::path& path) {
  const JsonFile file(path);
  std::map<std::string, std::string> index;
  for (const JsonField& shard : file.root()["weight_map"].members()) {
    if (!is_shard_name(shard.text())) shard.reject("it must name a .safetensors file in the same folder");
    index.emplace(shard.key(), shard.text());
  }
  return index;
}

TensorEntries read_safetensors_shards(const std::filesystem::path& index_path, const FileOpener& open) {
  const std::map<std::string, std::string> index = read_weights_index(index_path);
  std::map<std::string_view, TensorEntries> shards;
  TensorEntries entries;
  for (const auto& [name, shard_name] : index) {
    const auto [shard, is_new] = shards.try_emplace(shard_name);
    if (is_new) shard->second = read_safetensors_header(open(index_path.parent_path() / shard_name));
    if (!entries.insert(shard->second.extract(name)).inserted) {
      throw_invalid("{}: weight_map puts {} in {}, which does not hold it", index_path.string(),
                    quote_briefly(name), shard_name);
    }
  }
  for (const auto& [shard_name, rest] : shards) {
    if (rest.empty()) continue;
    throw_invalid("{}: {} holds {}, but weight_map does not put it there", index_path.string(), shard_name,
                  quote_briefly(rest.begin()->first));
  }
  return entries;
}

}  // namespace collectives::detail
