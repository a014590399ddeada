#include "models/files/normalizer.h"

#include "models/files/unicode.h"

namespace collectives::detail {

Replacement Replacement::read(const JsonField& step) {
  step.allow_only({"type", "pattern", "content"});
  step["pattern"].allow_only({"String"});
  const JsonField from = step["pattern"]["String"];
  if (from.text().empty()) from.reject("it may not be empty");
  return {.from = from.text(), .to = read_character(step["content"])};
}

std::string Replacement::apply(std::string_view text) const {
  std::string replaced;
  for (std::size_t at = 0; (at = text.find(from)) != std::string_view::npos;) {
    replaced.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  return replaced.append(text);
}

const std::string& read_character(const JsonField& field) {
  const std::string& text = field.text();
  if (text.empty() || first_character(text).bytes != text.size()) field.reject("it must be one character");
  return text;
}

void Normalizer::add_step(const JsonField& step) {
  constexpr std::size_t most_steps = 32;
  if (steps_.size() == most_steps) step.reject("a normalizer may have {} steps", most_steps);
  const std::string& type = step["type"].choice({"NFC", "Prepend", "Replace", "Sequence"});
  if (type == "NFC") {
    step.allow_only({"type"});
    add_nfc();
  } else if (type == "Prepend") {
    step.allow_only({"type", "prepend"});
    add_prepend(read_character(step["prepend"]));
  } else {
    add_replacement(Replacement::read(step));
  }
}

std::string Normalizer::apply(std::string_view text) const {
  std::string normalized(text);
  for (const Step& step : steps_) {
    if (step.kind == Step::Kind::prepend) {
      normalized.insert(0, step.texts.to);
    } else {
      normalized = step.kind == Step::Kind::nfc ? to_nfc(normalized) : step.texts.apply(normalized);
    }
  }
  return normalized;
}

}  // namespace collectives::detail
