// The syntax tree of a Jinja template.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "jinja/value.h"

namespace collectives::detail::jinja {

/// Each is followed by its node's children. The name is that of the variable, operator, filter and so on.
enum class Syntax {
  block,          ///< Statements.
  output,         ///< The expression.
  if_statement,   ///< Conditions and their blocks in turn. That of `else` is true.
  for_statement,  ///< A list of variables, the items, the condition, the body and the `else` block.
  generation,     ///< The block, which transformers marks as the assistant's.
  set_variable,   ///< The expression.
  set_member,     ///< The namespace and the expression.

  literal,
  variable,
  list,         ///< The items.
  dict,         ///< None, since it is refused if it is reached.
  conditional,  ///< The condition, and the results for true and false.
  negation,     ///< The operand of `not`.
  logical,      ///< The operands of `and` or `or`.
  binary,       ///< The operands.
  subscript,    ///< The object, and the key or the attribute's name.
  slice,        ///< The object, start, stop and step.
  call,         ///< The arguments.
  method,       ///< The object and the arguments.
  filter,       ///< The operand and the arguments.
  test,         ///< The operand and the arguments.
  keyword,      ///< The value of a named argument.
};

struct Node {
  Syntax syntax = Syntax::block;
  int line = 0;
  std::string name{};
  std::vector<Node> children{};
  Value literal{};
  /// Bounded, so that a walk over the tree cannot overflow the stack.
  int height = 0;
};

/// `source` is UTF-8. Throws Failure.
Node parse(std::string_view source);

}  // namespace collectives::detail::jinja
