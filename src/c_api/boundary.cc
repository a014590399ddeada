#include "c_api/boundary.h"

#include "base/names.h"
#include "base/text.h"

namespace collectives::detail {
namespace {

static_assert(COLLECTIVES_SYSTEM == error_code_names.size() &&
              COLLECTIVES_FLOAT8_E5M2 + 1 == data_type_names.size() &&
              COLLECTIVES_BIT_XOR + 1 == reduce_op_names.size() &&
              COLLECTIVES_LOG_DEBUG == static_cast<int>(LogLevel::debug));

/// Empty if there has been none, or no memory to keep it.
thread_local std::optional<Error> last_error;

/// Any other negative number becomes a CUDA device, which the call refuses in its turn.
Device device_from_c(int device) {
  return device == 0 || device == COLLECTIVES_CPU ? Device::cpu()
                                                  : Device::cuda(std::max(device, -1) - COLLECTIVES_CUDA);
}

std::optional<std::chrono::milliseconds> timeout_from_c(std::int64_t milliseconds) {
  if (milliseconds == 0) return std::nullopt;
  return milliseconds == COLLECTIVES_NO_TIMEOUT ? no_timeout : std::chrono::milliseconds(milliseconds);
}

std::optional<BackendKind> backend_from_c(const char* member, const char* name) {
  if (name == nullptr) return std::nullopt;
  return static_cast<BackendKind>(parse_choice(member, name, backend_names));
}

}  // namespace

int note_current_error() noexcept {
  last_error.reset();
  try {
    try {
      throw;
    } catch (const Error& error) {
      last_error = error;
    } catch (...) {
      last_error = Error(ErrorCode::system, message_of(std::current_exception()));
    }
  } catch (const std::bad_alloc&) {
    return COLLECTIVES_SYSTEM;
  }
  return static_cast<int>(last_error->code()) + 1;
}

Buffer from_c(const collectives_buffer& buffer) {
  return {buffer.data, buffer.count, static_cast<DataType>(buffer.type), device_from_c(buffer.device)};
}

CallOptions from_c(const collectives_call_options* options) {
  if (options == nullptr) return {};
  return {options->stream, timeout_from_c(options->timeout_ms), options->quantize != 0};
}

GroupOptions from_c(const collectives_group_options* options) {
  if (options == nullptr) return {};
  GroupOptions made{.name = options->name != nullptr ? options->name : "",
                    .cpu_backend = backend_from_c("cpu_backend", options->cpu_backend),
                    .device_backend = backend_from_c("device_backend", options->device_backend),
                    .timeout = timeout_from_c(options->timeout_ms)};
  if (options->device != 0) made.device = device_from_c(options->device);
  if (options->log != nullptr) {
    made.log = [log = options->log, context = options->log_context](LogLevel level,
                                                                    std::string_view message) {
      log(context, static_cast<int>(level), std::string(message).c_str());
    };
  }
  return made;
}

}  // namespace collectives::detail

const char* collectives_version() { return collectives::version().begin(); }  // it is a literal

const char* collectives_error_message() {
  using collectives::detail::last_error;
  return last_error ? last_error->what() : "";
}

const int* collectives_error_culprits(size_t* count) {
  using collectives::detail::last_error;
  if (count != nullptr) *count = last_error ? last_error->culprits().size() : 0;
  return last_error ? last_error->culprits().data() : nullptr;
}
