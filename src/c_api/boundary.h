// What crosses between C and C++: handles, arguments and errors.
#pragma once

#include <collectives/c_api.h>
#include <collectives/collectives.h>

#include "base/errors.h"

struct collectives_group {
  collectives::GroupCoordinator coordinator;
};

struct collectives_work {
  collectives::Work work;
};

namespace collectives::detail {

/// From a handler. Keeps the exception as this thread's last error, and returns its status.
int note_current_error() noexcept;

template <class Body>
int status_of(const Body& body) noexcept {
  try {
    body();
    return COLLECTIVES_OK;
  } catch (...) {
    return note_current_error();
  }
}

template <class T>
T& required(T* pointer, std::string_view name) {
  if (pointer == nullptr) throw_invalid("`{}` is NULL", name);
  return *pointer;
}

template <class T>
std::span<const T> required_span(const T* first, std::size_t count, std::string_view name) {
  return {count == 0 ? first : &required(first, name), count};
}

Buffer from_c(const collectives_buffer& buffer);
CallOptions from_c(const collectives_call_options* options);
GroupOptions from_c(const collectives_group_options* options);

}  // namespace collectives::detail
