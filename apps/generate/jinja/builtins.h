// The filters, tests, methods and functions that chat templates use. Each throws Failure.
#pragma once

#include "jinja/value.h"

namespace collectives::detail::jinja {

struct Call {
  std::string_view name;
  /// The first is the operand of a filter or a test, or the object of a method.
  List arguments{};
  Dict keywords{};
};

Value apply_filter(const Call& call, Budget& budget);
bool apply_test(const Call& call, Budget& budget);
Value call_method(const Call& call, Budget& budget);
Value call_function(const Call& call, Budget& budget);

/// Whether transformers gives templates a function of this name.
bool is_function(std::string_view name);

}  // namespace collectives::detail::jinja
