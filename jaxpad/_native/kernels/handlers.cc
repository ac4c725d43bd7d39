// The kernels as targets of XLA's foreign function interface.
#include <cstring>
#include <utility>
#include <vector>

#include "kernels.h"
#include "xla/ffi/api/ffi.h"

namespace jaxpad {
namespace {

namespace ffi = xla::ffi;
using Buffer = ffi::AnyBuffer;
using Numbers = ffi::Span<const std::int64_t>;

Type to_type(ffi::DataType held) {
  return held == ffi::F32    ? Type::kFloat32
         : held == ffi::BF16 ? Type::kBFloat16
         : held == ffi::U8   ? Type::kUInt8
         : held == ffi::S32  ? Type::kInt32
                             : Type::kOther;
}

// A call's arguments and then its results, and its plan, each read in order. Buffers come in any
// shape, with five axes to read them by: XLA would copy bfloat16 to reshape it.
class Call {
 public:
  Call(ffi::RemainingArgs arguments, ffi::RemainingRets results, Numbers shapes, Numbers plan)
      : arguments_(arguments), results_(results), shapes_(shapes), plan_(plan) {}

  bool has_array() const { return arrays_ < arguments_.size() + results_.size(); }

  Array array() {
    require(has_array() && shapes_.size() >= 5 * (arrays_ + 1), "an array is missing");
    const std::int64_t* n = shapes_.begin() + 5 * arrays_;
    const Buffer buffer = arrays_ < arguments_.size()
                              ? *arguments_.get<Buffer>(arrays_)
                              : **results_.get<Buffer>(arrays_ - arguments_.size());
    ++arrays_;
    Int rest = buffer.element_count();
    for (int axis = 0; axis < 5; rest /= n[axis++]) {
      require(rest > 0 && n[axis] > 0 && rest % n[axis] == 0, "a shape does not fit its buffer");
    }
    require(rest == 1, "a shape does not fit its buffer");
    return {buffer.untyped_data(), to_type(buffer.element_type()), n[0], {n[1], n[2], n[3]}, n[4]};
  }

  Array result() {
    require(arrays_ >= arguments_.size(), "there are too many arguments");
    return array();
  }

  bool has_plan() const { return numbers_ < plan_.size(); }

  // A number, or a struct whose fields are all `Int`.
  template <class Record = Int>
  Record next() {
    Record record;
    const size_t first = std::exchange(numbers_, numbers_ + sizeof record / sizeof(Int));
    require(numbers_ <= plan_.size(), "the plan is too short");
    return std::memcpy(&record, plan_.begin() + first, sizeof record), record;
  }

  Weights weights(const Array& a) {
    return {a.data, a.type,     {a.outer, a.spatial[0], a.spatial[1]}, a.spatial[2], a.inner,
            next(), next() != 0};
  }

  Geometry geometry() {
    return {next<std::array<Window, kRank>>(), next() != 0, next() != 0, next() != 0};
  }

  // All the lists come in one array of 32-bit words.
  Tables tables() {
    const Array words = array();
    require(words.type == Type::kInt32, "the tables must be int32");
    Int used = 0;
    const auto list = [&](auto element, Int size) {
      require(0 <= size && size <= words.size() - used, "a table leaves its buffer");
      using T = decltype(element);
      return List<T>{words.as<T>() + std::exchange(used, used + size), size};
    };
    Tables tables;
    for (Table& table : tables) {
      const Int rows = next(), taps = next();
      require_small(rows, 0);
      table = {list(std::int32_t{}, rows + 1),
               list(std::int32_t{}, taps),
               list(float{}, taps),
               list(float{}, rows),
               next(),
               next(),
               next(),
               next()};
    }
    return tables;
  }

 private:
  ffi::RemainingArgs arguments_;
  ffi::RemainingRets results_;
  Numbers shapes_, plan_;
  size_t arrays_ = 0, numbers_ = 0;
};

void Stencil(const Threads& threads, Call& call) {
  const Tables tables = call.tables();
  const Array x = call.array(), y = call.result();
  stencil(threads, x, tables, y);
}

void WindowMax(const Threads& threads, Call& call) {
  const Tables tables = call.tables();
  const Array x = call.array(), y = call.result();
  const Array numbers = call.has_array() ? call.result() : Array{};
  window_max(threads, x, tables, y, numbers.data ? &numbers : nullptr);
}

void LongMax(const Threads& threads, Call& call) {
  const Array x = call.array(), y = call.result(), numbers = call.result();
  long_max(threads, x, call.next<Regions>(), y, numbers);
}

template <auto kKernel>
void AtTaps(const Threads& threads, Call& call) {
  const Array from = call.array(), numbers = call.array(), to = call.result();
  kKernel(threads, from, numbers, call.next<AllRegions>(), to);
}

void LastWriters(const Threads& threads, Call& call) {
  const Array numbers = call.array(), result = call.result();
  last_writers(threads, numbers, call.next(), result);
}

void Correlate(const Threads& threads, Call& call) {
  const Array x = call.array();
  const Weights kernel = call.weights(call.array());
  const bool has_gaps = call.next() != 0;
  std::vector<Pass> passes;
  while (call.has_plan()) passes.push_back(call.next<Pass>());
  correlate(threads, x, kernel, {passes.data(), Int(passes.size())}, has_gaps, call.result());
}

void KernelGradient(const Threads& threads, Call& call) {
  const Array fine = call.array(), coarse = call.array();
  const Weights result = call.weights(call.result());
  kernel_gradient(threads, fine, coarse, call.next<Pass>(), result);
}

void NarrowCorrelate(const Threads& threads, Call& call) {
  const Array x = call.array();
  const Weights kernel = call.weights(call.array());
  narrow_correlate(threads, x, kernel, call.geometry(), call.result());
}

void NarrowKernelGradient(const Threads& threads, Call& call) {
  const Array fine = call.array(), coarse = call.array();
  const Weights result = call.weights(call.result());
  narrow_kernel_gradient(threads, fine, coarse, call.geometry(), result);
}

void Turn(const Threads& threads, Call& call) {
  const Array x = call.array();
  turn(threads, x, call.result());
}

template <auto kKernel, class Plan>
void RaggedStencil(const Threads& threads, Call& call) {
  const Array ranges = call.array(), x = call.array(), y = call.result();
  const Plan plan = call.next<Plan>();
  kKernel(threads, ranges, x, plan, call.next() != 0, y);
}

template <auto kKernel, class Plan>
void RaggedMax(const Threads& threads, Call& call) {
  const Array ranges = call.array(), x = call.array(), y = call.result();
  const Array numbers = call.has_array() ? call.result() : Array{};
  const Plan plan = call.next<Plan>();
  kKernel(threads, ranges, x, plan, call.next(), y, numbers.data ? &numbers : nullptr);
}

// In the order of `KERNELS` in library.py.
constexpr std::array kKernels = {
    Stencil,
    WindowMax,
    LongMax,
    AtTaps<pick>,
    AtTaps<place>,
    LastWriters,
    Correlate,
    KernelGradient,
    NarrowCorrelate,
    NarrowKernelGradient,
    Turn,
    RaggedStencil<item_stencil, AllSteps>,
    RaggedMax<item_max, AllSteps>,
    RaggedStencil<sequence_stencil, Spacing>,
    RaggedMax<sequence_max, Spacing>,
};

ffi::Error Run(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results,
               Numbers shapes, Numbers plan) {
  try {
    const Threads threads{std::max<Int>(pool.num_threads(), 1),
                          [&](std::function<void()> task) { pool.Schedule(std::move(task)); }};
    Call call(arguments, results, shapes, plan);
    const size_t kernel = call.next();
    require(kernel < kKernels.size(), "there is no such kernel");
    kKernels[kernel](threads, call);
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("jaxpad: ") + error.what());
  } catch (const std::exception&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jaxpad: out of memory");
  }
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxpad_run, Run,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<Numbers>("shapes")
                                  .Attr<Numbers>("plan"));

// The version of the interface that this was built against.
extern "C" int jaxpad_api_major() { return XLA_FFI_API_MAJOR; }
extern "C" int jaxpad_api_minor() { return XLA_FFI_API_MINOR; }

// What this CPU can run: 0 for the baseline, 1 for AVX2, and 2 for AVX-512.
extern "C" int jaxpad_cpu_level() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  return 1 + (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
              __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"));
#else
  return 0;
#endif
}

#pragma GCC visibility pop

}  // namespace jaxpad
