#include "jinja/parser.h"

#include <algorithm>

#include "base/text.h"
#include "jinja/lexer.h"
#include "models/files/json_file.h"

namespace collectives::detail::jinja {
namespace {

using Words = std::initializer_list<std::string_view>;

// Chat templates nest about 10 deep, and add up about 20 strings in one expression.
constexpr int deepest_nesting = 64;
constexpr int tallest_tree = 256;

class Parser {
 public:
  explicit Parser(std::string_view source) : tokens_(tokenize(source)) {}

  /// Reads statements up to one of `closers`, which comes next, or without any up to the template's end.
  Node block(Words closers = {}) {
    const Nesting nesting(*this);
    Node body = make(Syntax::block);
    while (peek().kind != TokenKind::end) {
      const Token& token = next();
      if (token.kind == TokenKind::data) {
        adopt(body, make(Syntax::output, "", literal(Value::string(token.text))));
      } else if (token.kind == TokenKind::begin_output) {
        adopt(body, make(Syntax::output, "", expression()));
        end_tag();
      } else if (is_at(closers)) {
        return body;
      } else {
        adopt(body, statement());
        end_tag();
      }
    }
    if (closers.size() > 0) fail("the template ends without " + quote(*closers.begin()), peek().line);
    return body;
  }

 private:
  class Nesting {
   public:
    explicit Nesting(Parser& parser) : depth_(parser.depth_) {
      if (++depth_ > deepest_nesting) fail("the template is nested too deeply", parser.peek().line);
    }
    Nesting(const Nesting&) = delete;
    Nesting& operator=(const Nesting&) = delete;
    ~Nesting() { --depth_; }

   private:
    int& depth_;
  };

  const Token& peek(std::size_t ahead = 0) const {
    return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
  }
  const Token& next() { return tokens_[std::min(position_++, tokens_.size() - 1)]; }

  bool is_at(Words words, std::size_t ahead = 0) const {
    const Token& token = peek(ahead);
    return (token.kind == TokenKind::name || token.kind == TokenKind::symbol) &&
           std::ranges::count(words, token.text) > 0;
  }
  bool skip(std::string_view word) { return is_at({word}) && !next().text.empty(); }

  [[noreturn]] void fail_for_want_of(const std::string& wanted) const {
    if (is_at({","})) refuse("a tuple", {}, peek().line);
    fail(wanted + " is expected, not " + quote_briefly(peek().text), peek().line);
  }
  void expect(std::string_view word) {
    if (!skip(word)) fail_for_want_of(quote(word));
  }
  const std::string& expect(TokenKind kind, const char* description) {
    if (peek().kind != kind) fail_for_want_of(description);
    return next().text;
  }
  const std::string& name() { return expect(TokenKind::name, "a name"); }
  void end_tag() { expect(TokenKind::end_tag, "the tag's end"); }

  static void adopt(Node& parent, Node child) {
    parent.height = std::max(parent.height, child.height + 1);
    if (parent.height > tallest_tree) fail("the template is nested too deeply", child.line);
    parent.children.push_back(std::move(child));
  }

  template <class... Children>
  Node make(Syntax syntax, std::string name = {}, Children... children) const {
    Node node{
        .syntax = syntax, .line = tokens_[position_ > 0 ? position_ - 1 : 0].line, .name = std::move(name)};
    (adopt(node, std::move(children)), ...);
    return node;
  }

  Node literal(Value value) const {
    Node node = make(Syntax::literal);
    node.literal = std::move(value);
    return node;
  }

  Node statement() {
    const int line = peek().line;
    const std::string& word = name();
    if (word.starts_with("end") || word == "else" || word == "elif")
      fail(quote(word) + " is out of place", line);
    if (word == "if") return if_statement();
    if (word == "for") return for_statement();
    if (word == "set") return set_statement();
    if (word == "generation") return generation_statement();
    refuse("the statement", word, line);
  }

  Node generation_statement() {
    end_tag();
    Node node = make(Syntax::generation, "", block({"endgeneration"}));
    next();
    return node;
  }

  Node if_statement() {
    Node node = make(Syntax::if_statement);
    do {
      adopt(node, disjunction());
      end_tag();
      adopt(node, block({"endif", "elif", "else"}));
    } while (skip("elif"));
    adopt(node, literal(Value::boolean(true)));
    adopt(node, else_block("endif"));
    return node;
  }

  Node else_block(std::string_view closer) {
    Node body = make(Syntax::block);
    if (skip("else")) {
      end_tag();
      body = block({closer});
    }
    expect(closer);
    return body;
  }

  Node for_statement() {
    Node variables = make(Syntax::list);
    do {
      adopt(variables, make(Syntax::variable, name()));
    } while (skip(","));
    expect("in");
    Node node = make(Syntax::for_statement, "", std::move(variables), disjunction());
    adopt(node, skip("if") ? expression() : literal(Value::boolean(true)));
    if (is_at({"recursive"})) refuse("a recursive loop", {}, peek().line);
    end_tag();
    adopt(node, block({"endfor", "else"}));
    adopt(node, else_block("endfor"));
    return node;
  }

  Node set_statement() {
    Node node = make(Syntax::set_variable, name());
    if (skip(".")) node = make(Syntax::set_member, name(), make(Syntax::variable, node.name));
    if (peek().kind == TokenKind::end_tag) refuse("a block that ends with", "endset", peek().line);
    expect("=");
    adopt(node, expression());
    return node;
  }

  // From the operators that bind least to those that bind most.

  Node expression() {
    const Nesting nesting(*this);
    Node node = disjunction();
    while (skip("if")) {
      node = make(Syntax::conditional, "", disjunction(), std::move(node));
      adopt(node, skip("else") ? expression() : literal({}));
    }
    return node;
  }

  Node chain(Syntax syntax, Words operators, Node (Parser::*operand)()) {
    Node node = (this->*operand)();
    while (is_at(operators)) {
      node = make(syntax, next().text, std::move(node));
      adopt(node, (this->*operand)());
    }
    return node;
  }

  Node disjunction() { return chain(Syntax::logical, {"or"}, &Parser::conjunction); }
  Node conjunction() { return chain(Syntax::logical, {"and"}, &Parser::negation); }

  Node negation() {
    if (!skip("not")) return comparison();
    const Nesting nesting(*this);
    return make(Syntax::negation, "", negation());
  }

  bool is_at_comparison() const {
    return is_at({"==", "!=", "<", "<=", ">", ">=", "in"}) || (is_at({"not"}) && is_at({"in"}, 1));
  }

  Node comparison() {
    Node node = sum();
    if (!is_at_comparison()) return node;
    const bool is_negated = skip("not");
    node = make(Syntax::binary, next().text, std::move(node));
    adopt(node, sum());
    if (is_at_comparison()) refuse("a chain of comparisons", {}, peek().line);
    return is_negated ? make(Syntax::negation, "", std::move(node)) : std::move(node);
  }

  Node sum() { return chain(Syntax::binary, {"+", "-"}, &Parser::concatenation); }
  Node concatenation() { return chain(Syntax::binary, {"~"}, &Parser::product); }
  Node product() { return chain(Syntax::binary, {"*", "/", "//", "%", "**"}, &Parser::filtered); }

  Node filtered() {
    Node node = signed_operand();
    while (is_at({"|", "is"})) {
      if (skip("is")) {
        node = test(std::move(node));
      } else {
        next();
        node = make(Syntax::filter, name(), std::move(node));
        if (skip("(")) add_arguments(node);
      }
    }
    return node;
  }

  Node test(Node operand) {
    const bool is_negated = skip("not");
    Node node = make(Syntax::test, name(), std::move(operand));
    const TokenKind kind = peek().kind;
    if (skip("(")) {
      add_arguments(node);
    } else if (kind == TokenKind::string || kind == TokenKind::integer || is_at({"["}) ||
               (kind == TokenKind::name && !is_at({"else", "or", "and"}))) {
      adopt(node, postfixed());
    }
    return is_negated ? make(Syntax::negation, "", std::move(node)) : std::move(node);
  }

  Node signed_operand() {
    if (!is_at({"-", "+"})) return postfixed();
    const Nesting nesting(*this);
    const std::string& sign = next().text;
    return make(Syntax::binary, sign, literal(Value::integer(0)), signed_operand());
  }

  Node postfixed() {
    Node node = primary();
    while (is_at({".", "["})) {
      if (next().text == "[") {
        node = subscript(std::move(node));
      } else if (is_at({"("}, 1)) {
        node = make(Syntax::method, name(), std::move(node));
        next();
        add_arguments(node);
      } else {
        Node key = peek().kind == TokenKind::integer ? primary() : literal(Value::string(name()));
        node = make(Syntax::subscript, "", std::move(node), std::move(key));
      }
    }
    return node;
  }

  Node subscript(Node object) {
    const auto bound = [this] { return is_at({":", "]"}) ? literal(Value::none()) : expression(); };
    Node node = make(Syntax::subscript, "", std::move(object), bound());
    if (skip(":")) {
      node.syntax = Syntax::slice;
      adopt(node, bound());
      adopt(node, skip(":") ? bound() : literal(Value::none()));
    }
    expect("]");
    return node;
  }

  void add_arguments(Node& node, std::string_view closer = ")") {
    while (!skip(closer)) {
      if (closer == ")" && is_at({"="}, 1)) {
        const std::string& keyword = name();
        next();
        adopt(node, make(Syntax::keyword, keyword, expression()));
      } else {
        adopt(node, expression());
      }
      if (!skip(",")) return expect(closer);
    }
  }

  Node primary() {
    const Token& token = peek();
    if (token.kind == TokenKind::name) return word();
    if (token.kind == TokenKind::integer) {
      const auto number = parse_integer(next().text);
      if (!number) refuse("the number", token.text, token.line);
      return literal(Value::integer(*number));
    }
    if (token.kind == TokenKind::string) {
      std::string text;
      while (peek().kind == TokenKind::string) text += next().text;
      return literal(Value::string(std::move(text)));
    }
    if (skip("[")) {
      Node list = make(Syntax::list);
      add_arguments(list, "]");
      return list;
    }
    if (skip("{")) return dict();
    if (!skip("(")) fail_for_want_of("an expression");
    Node inner = expression();
    expect(")");
    return inner;
  }

  Node dict() {
    Node node = make(Syntax::dict);
    while (!is_at({"}"})) {
      expression();
      expect(":");
      expression();
      if (!skip(",")) break;
    }
    expect("}");
    return node;
  }

  Node word() {
    const std::string& text = name();
    if (text == "true" || text == "True") return literal(Value::boolean(true));
    if (text == "false" || text == "False") return literal(Value::boolean(false));
    if (text == "none" || text == "None") return literal(Value::none());
    if (!skip("(")) return make(Syntax::variable, text);
    Node call = make(Syntax::call, text);
    add_arguments(call);
    return call;
  }

  std::vector<Token> tokens_;
  std::size_t position_ = 0;
  int depth_ = 0;
};

}  // namespace

Node parse(std::string_view source) { return Parser(source).block(); }

}  // namespace collectives::detail::jinja
