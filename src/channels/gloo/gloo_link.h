#pragma once

#include "channels/gloo/gloo_library.h"
#include "channels/message/message_channel.h"

namespace collectives::detail {

/// Messages over one of Gloo's pairs. Exactly one of the two ends `leads`.
///
/// Gloo gives a pair to whoever connects first to its port or, on a shared listener, first sends its number.
/// That may be a stranger, such as a client that still dials the port's last owner. So the ends connect a few
/// pairs at once, and keep the first that carries a greeting both ways. The channel breaks if all fail.
std::shared_ptr<MessageLink> make_gloo_link(gloo::transport::Device& device, MessageChannel& channel,
                                            bool leads);

}  // namespace collectives::detail
