// How a control message travels.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "control/message.h"

namespace collectives::detail {

enum class Route : std::uint8_t {
  direct,  ///< To the other end of the link.
  flood,   ///< To every rank.
  back,    ///< To one rank, against the way by which its last flood came.
};

struct FrameHeader {
  std::uint64_t team = 0;
  std::uint64_t topic = 0;
  std::int32_t origin = 0;
  /// Of a flood, its number among the origin's. On the way back, the rank that it is for.
  std::uint32_t number = 0;
  /// Of all that follows the header.
  std::uint32_t length = 0;
  MessageKind kind = MessageKind::mail;
  Route route = Route::direct;
  /// Whether a descriptor goes with a direct message, or a flood's body starts with a bit for each rank that
  /// it is meant for.
  std::uint8_t has_extra = 0;
};

/// A view of a whole frame.
struct ControlFrame {
  /// Nothing if `stream` does not start with a whole frame yet. Throws `system` if it cannot be one of a
  /// world of that size.
  static std::optional<ControlFrame> parse(std::string_view stream, int world_size);

  bool is_for(int rank) const noexcept;

  FrameHeader header;
  std::string_view bytes;
  std::string_view recipients;
  std::string_view body;
};

std::string make_control_frame(FrameHeader header, std::string_view body);
/// A flood for some ranks only.
std::string make_control_frame(FrameHeader header, std::string_view body, std::span<const int> recipients,
                               int world_size);

}  // namespace collectives::detail
