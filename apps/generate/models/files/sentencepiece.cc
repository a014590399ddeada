#include "models/files/sentencepiece.h"

#include <array>
#include <charconv>

namespace collectives::detail {

Metaspace Metaspace::read(const JsonField& step) {
  step.allow_only({"type", "replacement", "prepend_scheme", "split", "add_prefix_space", "str_rep"});
  Metaspace result;
  result.space.to = read_character(step["replacement"]);
  if (const JsonField field = step["prepend_scheme"]) {
    const std::string& scheme = field.choice({"always", "first", "never"});
    result.prepend = scheme == "always"  ? Prepend::always
                     : scheme == "first" ? Prepend::first
                                         : Prepend::never;
  }
  if (!step["add_prefix_space"].boolean_or(true) && result.prepend != Prepend::never) {
    step["add_prefix_space"].reject(R"(prepend_scheme is not "never")");
  }
  result.splits = step["split"].boolean_or(true);
  return result;
}

void Metaspace::split(std::string_view text, bool is_first, const TextVisitor& visit) const {
  std::string marked = space.apply(text);
  const bool prepends = prepend == Prepend::always || (prepend == Prepend::first && is_first);
  if (prepends && !marked.starts_with(space.to)) marked.insert(0, space.to);
  for (std::string_view rest = marked; !rest.empty();) {
    const std::string_view word = splits ? rest.substr(0, rest.find(space.to, 1)) : rest;
    visit(word);
    rest.remove_prefix(word.size());
  }
}

ByteFallbackDecoder ByteFallbackDecoder::read(const JsonField& field, const std::vector<JsonField>& steps) {
  constexpr auto types = std::to_array<std::string_view>({"Replace", "ByteFallback", "Fuse", "Strip"});
  if (steps.size() < 3 || steps.size() > 4) {
    field.reject(
        "with model.byte_fallback it must be a Sequence of Replace, ByteFallback, Fuse and perhaps Strip");
  }
  for (std::size_t at = 0; at < steps.size(); ++at) steps[at]["type"].choice({types.at(at)});
  steps[1].allow_only({"type"});
  steps[2].allow_only({"type"});
  ByteFallbackDecoder result{.space = Replacement::read(steps[0])};
  if (steps.size() == 4) {
    const JsonField& strip = steps[3];
    strip.allow_only({"type", "content", "start", "stop"});
    strip["content"].choice({" "});
    strip["stop"].require_off();
    result.strips_first_space = strip["start"].integer(0, 1) == 1;
  }
  return result;
}

DecodedToken ByteFallbackDecoder::decode(std::string_view spelling) const {
  std::string text = space.apply(spelling);
  unsigned char byte = 0;
  if (text.size() == 6 && text.starts_with("<0x") && text.ends_with('>') &&
      std::from_chars(&text[3], &text[5], byte, 16).ptr == &text[5]) {
    return {.bytes = std::string(1, static_cast<char>(byte)), .is_fallback = true};
  }
  return {.bytes = std::move(text)};
}

}  // namespace collectives::detail
