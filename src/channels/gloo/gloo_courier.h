#pragma once

#include <functional>
#include <memory>

#include "channels/gloo/gloo_context.h"
#include "channels/pipe.h"

namespace collectives::detail {

/// Carries large point-to-point messages to and from `peer` over Gloo. Gloo reports an end only to a thread
/// that waits for it, so the courier starts one when first used, which calls `on_news` after each job.
std::unique_ptr<Courier> make_gloo_courier(GlooContext& context, Team& team, int peer,
                                           std::function<void()> on_news);

}  // namespace collectives::detail
