#pragma once

#include <string>
#include <string_view>

namespace collectives::detail {

/// Analyzes `text` as a trace file, which it writes to `path`. Returns whether it gave costs. Throws
/// std::logic_error unless it gets valid costs or a refusal, or if batches give other events than one at a
/// time.
bool run_trace_script(std::string_view text, const std::string& path);

}  // namespace collectives::detail
