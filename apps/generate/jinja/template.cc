#include "jinja/template.h"

#include "base/errors.h"
#include "jinja/builtins.h"
#include "jinja/operators.h"
#include "models/files/unicode.h"

namespace collectives::detail::jinja {
namespace {

Value describe_loop(const List& items, std::size_t index) {
  const auto integer = [](std::size_t number) { return Value::integer(static_cast<std::int64_t>(number)); };
  const bool is_last = index + 1 == items.size();
  return Value::dict({{"index", integer(index + 1)},
                      {"index0", integer(index)},
                      {"revindex", integer(items.size() - index)},
                      {"revindex0", integer(items.size() - index - 1)},
                      {"depth", integer(1)},
                      {"depth0", integer(0)},
                      {"length", integer(items.size())},
                      {"first", Value::boolean(index == 0)},
                      {"last", Value::boolean(is_last)},
                      {"previtem", index == 0 ? Value() : items[index - 1]},
                      {"nextitem", is_last ? Value() : items[index + 1]}});
}

class Renderer {
 public:
  Renderer(const Dict& variables, const RenderLimits& limits)
      : scopes_{variables}, budget_(limits.work), most_output_(limits.output_bytes) {}

  std::string render(const Node& root) {
    try {
      run(root);
    } catch (Failure& failure) {
      failure.line = line_;
      throw;
    }
    return std::move(output_);
  }

 private:
  void run(const Node& node) {
    budget_.spend(Budget::step);
    const std::vector<Node>& parts = node.children;
    if (node.syntax == Syntax::block) {
      for (const Node& statement : parts) run(statement);
    } else if (node.syntax == Syntax::output) {
      output_ += evaluate(parts[0]).to_string();
      if (output_.size() > most_output_) fail("the template writes too much text");
    } else if (node.syntax == Syntax::if_statement) {
      std::size_t branch = 0;
      while (!evaluate(parts[branch]).is_true()) branch += 2;
      run(parts[branch + 1]);
    } else if (node.syntax == Syntax::for_statement) {
      run_loop(node);
    } else if (node.syntax == Syntax::generation) {
      run_in_scope(parts[0], {});
    } else if (node.syntax == Syntax::set_member) {
      evaluate(parts[0]).assign(node.name, evaluate(parts[1]));
    } else {
      scopes_.back().insert_or_assign(node.name, evaluate(parts[0]));
    }
  }

  /// What a pass sets is gone by the next one.
  void run_loop(const Node& node) {
    const std::vector<Node>& parts = node.children;
    List items;
    for (Value& item : evaluate(parts[1]).iterate(budget_)) {
      scopes_.push_back(bind(parts[0].children, item));
      if (evaluate(parts[2]).is_true()) items.push_back(std::move(item));
      scopes_.pop_back();
    }
    for (std::size_t index = 0; index < items.size(); ++index) {
      const Value loop = describe_loop(items, index);
      budget_.spend(loop.members().size() * sizeof(Value));
      Dict scope = bind(parts[0].children, items[index]);
      scope["loop"] = loop;
      run_in_scope(parts[3], std::move(scope));
    }
    if (items.empty()) run_in_scope(parts[4], {});
  }

  void run_in_scope(const Node& body, Dict scope) {
    scopes_.push_back(std::move(scope));
    run(body);
    scopes_.pop_back();
  }

  Dict bind(const std::vector<Node>& variables, const Value& item) {
    budget_.spend(variables.size() * sizeof(Value));
    const List values = variables.size() == 1 ? List{item} : item.iterate(budget_);
    if (values.size() != variables.size())
      fail("a loop has another number of variables than its item has parts");
    Dict scope;
    for (std::size_t index = 0; index < values.size(); ++index) scope[variables[index].name] = values[index];
    return scope;
  }

  /// Paying for each string here pays for every operation that is linear in its operands.
  Value evaluate(const Node& node) {
    line_ = node.line;
    Value value = compute(node);
    budget_.spend(Budget::step + (value.is(Kind::string) ? value.text().size() : 0));
    return value;
  }

  Value compute(const Node& node) {
    const std::vector<Node>& parts = node.children;
    if (node.syntax == Syntax::literal) return node.literal;
    if (node.syntax == Syntax::variable) return look_up(node.name);
    if (node.syntax == Syntax::conditional) return evaluate(parts[evaluate(parts[0]).is_true() ? 1 : 2]);
    if (node.syntax == Syntax::logical) {
      Value left = evaluate(parts[0]);
      return left.is_true() == (node.name == "or") ? left : evaluate(parts[1]);
    }
    Call call{node.name};
    for (const Node& part : parts) {
      if (part.syntax == Syntax::keyword) {
        call.keywords[part.name] = evaluate(part.children[0]);
      } else {
        call.arguments.push_back(evaluate(part));
      }
    }
    line_ = node.line;
    return apply(node.syntax, call);
  }

  Value apply(Syntax syntax, const Call& call) {
    const List& operands = call.arguments;
    switch (syntax) {
      case Syntax::list:
        return Value::list(operands);
      case Syntax::dict:
        refuse("a dict literal");
      case Syntax::negation:
        return Value::boolean(!operands[0].is_true());
      case Syntax::binary:
        return apply_operator(call.name, operands[0], operands[1], budget_);
      case Syntax::subscript:
        return get_item(operands[0], operands[1], budget_);
      case Syntax::slice:
        return get_slice(operands[0], operands[1], operands[2], operands[3], budget_);
      case Syntax::method:
        return call_method(call, budget_);
      case Syntax::filter:
        return apply_filter(call, budget_);
      case Syntax::test:
        return Value::boolean(apply_test(call, budget_));
      default:
        return call_function(call, budget_);
    }
  }

  Value look_up(const std::string& name) const {
    for (std::size_t depth = scopes_.size(); depth-- > 0;) {
      if (const auto found = scopes_[depth].find(name); found != scopes_[depth].end()) return found->second;
    }
    return is_function(name) ? Value::function(name) : Value::undefined(name);
  }

  std::vector<Dict> scopes_;
  Budget budget_;
  std::size_t most_output_;
  std::string output_;
  int line_ = 1;
};

}  // namespace

Template::Template(std::string_view source, std::string origin) : origin_(std::move(origin)) {
  if (const std::size_t bad = std::min(find_invalid_utf8(source), source.find('\0'));
      bad != std::string_view::npos) {
    throw_invalid("{}: byte {} is not text; save it as UTF-8", origin_, bad);
  }
  try {
    root_ = parse(source);
  } catch (const Failure& failure) {
    throw_failure(failure);
  }
}

std::string Template::render(const Dict& variables, const RenderLimits& limits) const {
  try {
    return Renderer(variables, limits).render(root_);
  } catch (const Failure& failure) {
    throw_failure(failure);
  }
}

void Template::throw_failure(const Failure& failure) const {
  throw_invalid("{}, line {}: {}", origin_, failure.line, failure.message);
}

}  // namespace collectives::detail::jinja
