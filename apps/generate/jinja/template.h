// The part of Jinja that chat templates use. docs/generate.md lists it.
#pragma once

#include <string>

#include "jinja/parser.h"

namespace collectives::detail::jinja {

struct RenderLimits {
  /// See Budget.
  std::size_t work = 0;
  std::size_t output_bytes = 0;
};

/// Every error is invalid_argument, and names the origin and the line. A dict, filter, test, method or
/// function that is not supported is an error only when it is reached, so a template may use any for tools.
class Template {
 public:
  /// `origin` says where `source` comes from.
  Template(std::string_view source, std::string origin);

  std::string render(const Dict& variables, const RenderLimits& limits) const;

 private:
  [[noreturn]] void throw_failure(const Failure& failure) const;

  std::string origin_;
  Node root_;
};

}  // namespace collectives::detail::jinja
