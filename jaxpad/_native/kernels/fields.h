// The named fields of a call, read from a text such as "groups(1)window(size(3)mode(wrap))".
//
// XLA's own dictionaries lie scattered in memory, and can take longer to read than a layer to run.
#pragma once

#include <algorithm>
#include <charconv>
#include <string>
#include <string_view>

#include "base.h"

namespace jaxpad {

// Every field must be read, and only once.
class Fields {
 public:
  explicit Fields(std::string_view text) {
    fields_.reserve(kUsualCount);
    while (!text.empty()) {
      const size_t opening = text.find('('), closing = closing_bracket(text, opening);
      fields_.push_back({text.substr(0, opening), text.substr(opening + 1, closing - opening - 1)});
      text.remove_prefix(closing + 1);
    }
  }

  bool has(std::string_view name) const { return find(name) != fields_.end(); }
  bool flag(std::string_view name) { return (*this)[name] != 0; }

  Int operator[](std::string_view name) {
    const std::string_view digits = text(name);
    const char* const end = digits.data() + digits.size();
    Int number = 0;
    const auto [stop, error] = std::from_chars(digits.data(), end, number);
    if (error != std::errc() || stop != end) refuse(name, "is not a number");
    return number;
  }

  std::string_view text(std::string_view name) {
    const auto field = find(name);
    if (field == fields_.end()) refuse(name, "is missing");
    ++read_;
    return field->value;
  }

  // What `decode(fields)` makes of a field that holds others.
  template <class Decode>
  auto record(std::string_view name, Decode decode) {
    Fields inner(text(name));
    auto value = decode(inner);
    inner.finish();
    return value;
  }

  // Likewise, for a field that holds a record for each axis.
  template <class Decode>
  auto axes(std::string_view name, Decode decode) {
    return record(name, [&](Fields& f) {
      return std::array{f.record("depth", decode), f.record("height", decode),
                        f.record("width", decode)};
    });
  }

  void finish() const { require(read_ == fields_.size(), "a field is surplus"); }

 private:
  static constexpr size_t kUsualCount = 16;

  struct Field {
    std::string_view name, value;
  };

  static size_t closing_bracket(std::string_view text, size_t opening) {
    for (size_t i = opening, depth = 0; i < text.size(); ++i) {
      if (text[i] == '(') ++depth;
      if (text[i] == ')' && --depth == 0) return i;
    }
    throw std::invalid_argument("a bracket is missing");
  }

  [[noreturn]] static void refuse(std::string_view name, const char* problem) {
    throw std::invalid_argument("the field " + std::string(name) + " " + problem);
  }

  std::vector<Field>::const_iterator find(std::string_view name) const {
    return std::find_if(fields_.begin(), fields_.end(),
                        [&](const Field& field) { return field.name == name; });
  }

  std::vector<Field> fields_;
  size_t read_ = 0;
};

}  // namespace jaxpad
