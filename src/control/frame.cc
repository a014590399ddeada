#include "control/frame.h"

#include "base/sizes.h"
#include "base/wire.h"

namespace collectives::detail {
namespace {

constexpr std::size_t longest_frame = 256 * mib;

std::size_t bitmap_bytes(int ranks) { return (static_cast<std::size_t>(ranks) + 7) / 8; }

}  // namespace

std::optional<ControlFrame> ControlFrame::parse(std::string_view stream, int world_size) {
  if (stream.size() < sizeof(FrameHeader)) return std::nullopt;
  const auto header = WireReader(stream).get<FrameHeader>();
  const auto is_rank = [world_size](auto value) {
    return static_cast<std::uint64_t>(value) < std::uint64_t(world_size);
  };
  const std::size_t bitmap =
      header.route == Route::flood && header.has_extra != 0 ? bitmap_bytes(world_size) : 0;
  const bool names_a_rank = header.kind == MessageKind::suspicion || header.kind == MessageKind::broken_link;
  if (header.kind > MessageKind::broken_link || header.route > Route::back || !is_rank(header.origin) ||
      header.length > longest_frame || header.length < bitmap ||
      (header.route == Route::back && !is_rank(header.number)) || (names_a_rank && !is_rank(header.topic)) ||
      (header.kind == MessageKind::broken_link && !is_rank(header.team))) {
    throw_error(ErrorCode::system, "a control message is malformed");
  }
  if (stream.size() < sizeof header + header.length) return std::nullopt;
  const std::string_view bytes = stream.substr(0, sizeof header + header.length);
  return ControlFrame{header, bytes, bytes.substr(sizeof header, bitmap),
                      bytes.substr(sizeof header + bitmap)};
}

bool ControlFrame::is_for(int rank) const noexcept {
  if (header.route == Route::back) return std::cmp_equal(header.number, rank);
  return recipients.empty() || (static_cast<unsigned char>(recipients[rank / 8]) >> rank % 8 & 1) != 0;
}

std::string make_control_frame(FrameHeader header, std::string_view body) {
  header.length = static_cast<std::uint32_t>(body.size());
  return encode(header).append(body);
}

std::string make_control_frame(FrameHeader header, std::string_view body, std::span<const int> recipients,
                               int world_size) {
  std::string bitmap(bitmap_bytes(world_size), '\0');
  for (const int rank : recipients) bitmap[rank / 8] = static_cast<char>(bitmap[rank / 8] | 1 << rank % 8);
  header.has_extra = 1;
  return make_control_frame(header, bitmap.append(body));
}

}  // namespace collectives::detail
