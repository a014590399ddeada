// Jinja's operators. Each throws Failure.
#pragma once

#include "jinja/value.h"

namespace collectives::detail::jinja {

/// Any but `and` and `or`.
Value apply_operator(std::string_view symbol, const Value& left, const Value& right, Budget& budget);
/// `object[key]` and `object.key`.
Value get_item(const Value& object, const Value& key, Budget& budget);
/// A bound that is left out is none.
Value get_slice(const Value& object, const Value& start, const Value& stop, const Value& step,
                Budget& budget);

}  // namespace collectives::detail::jinja
