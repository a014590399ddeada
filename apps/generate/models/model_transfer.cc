#include "models/model_transfer.h"

#include <algorithm>

#include "base/errors.h"
#include "base/hash.h"
#include "base/wire.h"
#include "models/files/hub.h"
#include "models/model_copy.h"

namespace collectives::detail {
namespace {

/// What each rank gets in one round. The first rank holds that much for each of them.
constexpr std::uint64_t piece_bytes = 32 * PartialFile::block_bytes;
/// An interrupted transfer loses at most this many pieces.
constexpr std::size_t pieces_between_commits = 32;

struct Piece {
  /// The file's name and stamp together, which are all that the first rank needs to find it.
  std::uint64_t file_key = 0;
  ByteRange range;

  std::size_t size() const noexcept { return range.end - range.begin; }
};

std::uint64_t file_key(const InputFile& file) {
  return hash_text(std::filesystem::path(file.path()).filename().string(), file.stamp());
}

std::string read_piece(const LlamaFiles& model, const Piece& piece) {
  const auto found = std::ranges::find(model.files, piece.file_key,
                                       [](const auto& named) { return file_key(*named.second); });
  if (found == model.files.end() || piece.size() > piece_bytes) {
    throw_invalid("another rank asks for a part of the model that {} does not have", model.path.string());
  }
  return found->second->read_text(piece.range.begin, piece.size());
}

/// Stores the pieces that one rank asks for, as they come.
class PieceStore {
 public:
  PieceStore(const WantedBytes& wanted, ProgressCallback report) : report_(std::move(report)) {
    for (const auto& [file, ranges] : wanted) {
      for (const ByteRange& run : file->missing(ranges)) {
        for (std::uint64_t begin = run.begin; begin < run.end; begin += piece_bytes) {
          pieces_.push_back({file_key(*file), {begin, std::min(begin + piece_bytes, run.end)}});
          files_.push_back(file);
        }
        progress_.total += run.end - run.begin;
      }
    }
  }

  const std::vector<Piece>& pieces() const noexcept { return pieces_; }

  void put(std::size_t index, std::string_view bytes) {
    const Piece& piece = pieces_[index];
    if (bytes.size() != piece.size()) {
      throw_error(ErrorCode::system, "the first rank sent {} bytes for {}", bytes.size(), piece.size());
    }
    files_[index]->write(piece.range.begin, bytes);
    written_[files_[index]].push_back(piece.range);
    if ((index + 1) % pieces_between_commits == 0 || index + 1 == pieces_.size()) {
      for (const auto& [file, ranges] : std::exchange(written_, {})) file->commit(ranges);
    }
    progress_.bytes += bytes.size();
    if (report_) report_(progress_);
  }

 private:
  std::vector<Piece> pieces_;
  std::vector<const PartialFile*> files_;  // by piece
  WantedBytes written_;
  ProgressCallback report_;
  DownloadProgress progress_{.file = "layers from the first host"};
};

/// Goes in rounds that every rank takes part in, so that none waits for longer than one piece for each takes,
/// and all learn of a disk's failure. `source` counts on the first rank.
void transfer(GroupCoordinator& group, const LlamaFiles* source, const WantedBytes& wanted,
              const ProgressCallback& report) {
  std::optional<PieceStore> store;
  fail_together(group, [&](Progress&) {
    store.emplace(wanted, report);
    if (group.is_first_rank() && !store->pieces().empty()) {
      throw_invalid("this host has only a part of the model, but the first one needs all of it");
    }
  });
  std::vector<std::vector<Piece>> asked;
  std::size_t rounds = 0;
  for (const std::string& message : group.all_gather_bytes(encode(store->pieces()))) {
    rounds = std::max(rounds, asked.emplace_back(WireReader(message).get<std::vector<Piece>>()).size());
  }
  for (std::size_t round = 0; round < rounds; ++round) {
    std::map<int, std::string> outgoing;
    fail_together(group, [&](Progress& progress) {
      for (int rank = 1; group.is_first_rank() && rank < group.size(); ++rank) {
        if (round < asked[rank].size()) outgoing[rank] = read_piece(*source, asked[rank][round]);
        progress.advance();
      }
    });
    for (const auto& [rank, bytes] : outgoing) group.send_bytes(bytes, rank);
    const bool receives = round < store->pieces().size();
    const std::string incoming = receives ? group.recv_bytes(0) : "";
    fail_together(group, [&](Progress&) {
      if (receives) store->put(round, incoming);
    });
  }
}

/// The cached commit may be older than the one that the first rank has just fetched.
std::optional<LlamaFiles> open_from_hub_cache(const std::string& name, const Manifest& manifest) {
  try {
    HubOptions options = HubOptions::from_environment();
    options.offline = true;
    options.logger.level = LogLevel::off;
    const std::filesystem::path path = locate_model(name, options);
    if (!manifest.path.ends_with("/" + path.lexically_relative(options.cache).string())) return std::nullopt;
    return LlamaFiles(path);
  } catch (const Error&) {
    return std::nullopt;  // the first rank has what this cache lacks
  }
}

/// Nothing if files are missing. One that is there and damaged is an error.
std::optional<LlamaFiles> open_on_this_host(const std::string& name, const Manifest& manifest) {
  std::error_code ignored;
  if (!std::filesystem::exists(name, ignored)) return open_from_hub_cache(name, manifest);
  try {
    return LlamaFiles(locate_model(name, {}));
  } catch (const Error&) {
    const std::filesystem::path path = name;
    const std::filesystem::path folder =
        std::filesystem::is_directory(path, ignored) ? path : path.parent_path();
    const auto is_here = [&](const auto& named) { return is_present(folder / named.first); };
    if (std::ranges::all_of(manifest.settings, is_here) && std::ranges::all_of(manifest.weights, is_here))
      throw;
  }
  return std::nullopt;
}

}  // namespace

std::optional<LlamaFiles> share_model(GroupCoordinator& group, const LlamaFiles* own,
                                      const std::string& name) {
  if (group.size() == 1) return std::nullopt;
  std::string message;
  fail_together(group, [&](Progress& progress) {
    if (group.is_first_rank()) message = Manifest::of(*own, progress).to_bytes();
  });
  message = group.broadcast_bytes(message, 0);

  std::optional<LlamaFiles> model;
  std::optional<ModelCopy> copy;
  fail_together(group, [&](Progress&) {
    if (own != nullptr) return;
    const Manifest manifest = Manifest::from_bytes(message);
    model = open_on_this_host(name, manifest);
    if (!model) copy.emplace(manifest);
  });
  transfer(group, own, copy ? copy->headers() : WantedBytes(), {});
  fail_together(group, [&](Progress&) {
    if (copy) model = copy->open();
  });
  return model;
}

void fetch_tensors(GroupCoordinator& group, const LlamaFiles& model, std::span<const StoredTensor> tensors) {
  WantedBytes wanted;
  for (const StoredTensor& tensor : tensors) {
    if (const auto* const file = dynamic_cast<const PartialFile*>(tensor.file.get())) {
      wanted[file].push_back({tensor.offset, tensor.offset + tensor.size_bytes()});
    }
  }
  transfer(group, &model, wanted, progress_bar());
}

}  // namespace collectives::detail
