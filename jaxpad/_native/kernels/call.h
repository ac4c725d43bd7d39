// A call from XLA. Each buffer is found through one of its fields.
#pragma once

#include <list>

#include "fields.h"
#include "pages.h"
#include "xla/ffi/api/ffi.h"

namespace jaxpad {

namespace ffi = xla::ffi;

// Buffers come in any shape, with five axes to read them by: XLA would copy bfloat16 to reshape it.
class Call : public Fields {
 public:
  Call(ffi::RemainingArgs arguments, ffi::RemainingRets results, std::string_view fields)
      : Fields(fields), arguments_(arguments), results_(results) {}

  Array argument(const char* name) { return array(name, false); }
  Array result(const char* name) { return array(name, true); }

  // Null if it is absent. It lasts as long as the call.
  const Array* optional(const char* name, bool is_result) {
    return has(name) ? &optionals_.emplace_back(array(name, is_result)) : nullptr;
  }

  // The arguments "name0", "name1" and so on.
  std::vector<Array> numbered(const std::string& name) {
    std::vector<Array> arrays;
    for (std::string next; has(next = name + std::to_string(arrays.size()));)
      arrays.push_back(argument(next.c_str()));
    return arrays;
  }

  // An array of float32 without data, for a kernel that needs only its axes.
  Array outline(const char* name) {
    return record(name, [](Fields& f) {
      const Array a = with_axes(nullptr, Type::kFloat32, f);
      double size = 1;
      for (const Int n : {a.outer, a.spatial[0], a.spatial[1], a.spatial[2], a.inner})
        size *= n > 0 ? n : 0x1p50;
      require(size < 0x1p50, "an outline is empty or too large");
      return a;
    });
  }

  Array array(const char* name, bool is_result) {
    ++buffers_;
    return record(name, [&](Fields& f) {
      const size_t index = f[is_result ? "result" : "argument"];
      require(index < (is_result ? results_.size() : arguments_.size()), "a buffer is missing");
      const ffi::AnyBuffer buffer = is_result ? **results_.get<ffi::AnyBuffer>(index)
                                              : *arguments_.get<ffi::AnyBuffer>(index);
      const Array a = with_axes(buffer.untyped_data(), type_of(buffer), f);
      Int rest = buffer.element_count();
      for (const Int n : {a.outer, a.spatial[0], a.spatial[1], a.spatial[2], a.inner}) {
        require(rest > 0 && n > 0 && rest % n == 0, "a shape does not fit its buffer");
        rest /= n;
      }
      require(rest == 1, "a shape does not fit its buffer");
      if (is_result) prefer_huge_pages(a.data, buffer.size_bytes());
      return a;
    });
  }

  void finish() const {
    Fields::finish();
    require(buffers_ == arguments_.size() + results_.size(), "a buffer is surplus");
  }

 private:
  static Array with_axes(void* data, Type type, Fields& f) {
    return {data, type, f["outer"], {f["depth"], f["height"], f["width"]}, f["inner"]};
  }

  static Type type_of(const ffi::AnyBuffer& buffer) {
    switch (buffer.element_type()) {
      case ffi::F32:
        return Type::kFloat32;
      case ffi::BF16:
        return Type::kBFloat16;
      case ffi::U8:
        return Type::kUInt8;
      case ffi::S32:
        return Type::kInt32;
      default:
        return Type::kOther;
    }
  }

  ffi::RemainingArgs arguments_;
  ffi::RemainingRets results_;
  std::list<Array> optionals_;
  size_t buffers_ = 0;
};

}  // namespace jaxpad
