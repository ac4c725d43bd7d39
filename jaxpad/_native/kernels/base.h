// What every kernel is given: arrays, threads and a way to refuse.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <vector>

namespace jaxpad {

using Int = std::int64_t;
constexpr int kRank = 3;  // Lower ranks are given leading axes of length 1.
using Ints = std::array<Int, kRank>;

struct BFloat16 {
  std::uint16_t bits;
};

enum class Type { kFloat32, kBFloat16, kUInt8, kInt32, kOther };

// A buffer of five axes: usually (outer, three spatial axes, inner).
struct Array {
  void* data;
  Type type;
  Int outer;
  Ints spatial;
  Int inner;

  Int positions() const { return spatial[0] * spatial[1] * spatial[2]; }
  Int size() const { return outer * positions() * inner; }
  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

template <class T>
struct List {
  const T* data = nullptr;
  Int size = 0;

  const T& operator[](Int i) const { return data[i]; }
  const T* begin() const { return data; }
  const T* end() const { return data + size; }
};

template <class T>
List<T> list_of(const std::vector<T>& elements) {
  return {elements.data(), Int(elements.size())};
}

struct Threads {
  Int count;
  std::function<void(std::function<void()>)> schedule;
};

// The handler turns this into an error of XLA's.
inline void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

// Within this range, no product of two numbers of a geometry can overflow.
inline void require_small(Int value, Int least = -(Int{1} << 31)) {
  require(least <= value && value <= Int{1} << 31, "a number is out of range");
}

constexpr Int ceil_div(Int a, Int b) { return (a + b - 1) / b; }
constexpr Int floor_div(Int a, Int b) { return a >= 0 ? a / b : -ceil_div(-a, b); }
constexpr Int round_up(Int a, Int b) { return ceil_div(a, b) * b; }
constexpr Ints operator-(Ints a, Ints b) { return {a[0] - b[0], a[1] - b[1], a[2] - b[2]}; }
constexpr Int product(Ints n) { return n[0] * n[1] * n[2]; }

// Calls `body(index)` for every index below `counts`, in row-major order.
template <class Body>
void for_each_index(Ints counts, Body body) {
  for (Int d = 0; d < counts[0]; ++d) {
    for (Int h = 0; h < counts[1]; ++h) {
      for (Int w = 0; w < counts[2]; ++w) body(Ints{d, h, w});
    }
  }
}

// Calls `body` with a value of the C++ type that stands for `type`.
template <class Body>
void with_float_type(Type type, Body body) {
  require(type == Type::kFloat32 || type == Type::kBFloat16, "expected float32 or bfloat16");
  type == Type::kFloat32 ? body(float{}) : body(BFloat16{});
}

template <class Body>
void with_number_type(Type type, Body body) {
  require(type == Type::kUInt8 || type == Type::kInt32, "expected uint8 or int32");
  type == Type::kUInt8 ? body(std::uint8_t{}) : body(std::int32_t{});
}

}  // namespace jaxpad
