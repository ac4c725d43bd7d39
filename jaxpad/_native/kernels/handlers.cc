// The kernels as targets of XLA's foreign function interface.
#include <cstring>
#include <vector>

#include "kernels.h"
#include "xla/ffi/api/ffi.h"

namespace jaxpad {
namespace {

namespace ffi = xla::ffi;
using Buffer = ffi::AnyBuffer;
using Output = ffi::Result<Buffer>;
using Numbers = ffi::Span<const std::int64_t>;

Array to_array(const Buffer& buffer) {
  const auto shape = buffer.dimensions();
  require(shape.size() == kRank + 2 && buffer.element_count() > 0, "expected five axes, none empty");
  const ffi::DataType held = buffer.element_type();
  const Type type = held == ffi::F32    ? Type::kFloat32
                    : held == ffi::BF16 ? Type::kBFloat16
                    : held == ffi::U8   ? Type::kUInt8
                    : held == ffi::S32  ? Type::kInt32
                                        : Type::kOther;
  return {buffer.untyped_data(), type, shape[0], {shape[1], shape[2], shape[3]}, shape[4]};
}

Weights to_weights(const Buffer& buffer, Int groups, bool source_is_last) {
  const Array a = to_array(buffer);
  return {a.data, a.type, {a.outer, a.spatial[0], a.spatial[1]}, a.spatial[2], a.inner, groups, source_is_last};
}

// Reads an attribute as structs whose fields are all `Int`.
template <class Record>
std::vector<Record> to_records(Numbers numbers) {
  constexpr size_t kFields = sizeof(Record) / sizeof(Int);
  require(numbers.size() > 0 && numbers.size() % kFields == 0, "an attribute has the wrong length");
  std::vector<Record> records(numbers.size() / kFields);
  std::memcpy(records.data(), numbers.begin(), numbers.size() * sizeof(Int));
  return records;
}

template <ffi::DataType kType>
auto to_list(ffi::RemainingArgs arguments, size_t index) {
  auto buffer = arguments.get<ffi::Buffer<kType>>(index);
  require(buffer.has_value(), "a part of a table is missing or has the wrong type");
  return List<ffi::NativeType<kType>>{buffer->typed_data(), Int(buffer->element_count())};
}

Tables to_tables(ffi::RemainingArgs parts, Numbers repetition) {
  require(repetition.size() == 4 * kRank, "an attribute has the wrong length");
  Tables tables;
  for (int axis = 0, i = 0; axis < kRank; ++axis, i += 4) {
    tables[axis] = {to_list<ffi::S32>(parts, i),     to_list<ffi::S32>(parts, i + 1),
                    to_list<ffi::F32>(parts, i + 2), to_list<ffi::F32>(parts, i + 3),
                    repetition[i], repetition[i + 1], repetition[i + 2], repetition[i + 3]};
  }
  return tables;
}

// Gives `body` the threads, and turns what it throws into an error.
template <class Body>
ffi::Error guarded(ffi::ThreadPool& pool, Body body) {
  try {
    body(Threads{std::max<Int>(pool.num_threads(), 1),
                 [&](std::function<void()> task) { pool.Schedule(std::move(task)); }});
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("jaxpad: ") + error.what());
  } catch (const std::exception&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jaxpad: out of memory");
  }
}

ffi::Error Stencil(ffi::ThreadPool pool, Buffer x, ffi::RemainingArgs tables, Numbers repetition, Output y) {
  return guarded(pool, [&](const Threads& threads) {
    stencil(threads, to_array(x), to_tables(tables, repetition), to_array(*y));
  });
}

ffi::Error WindowMax(ffi::ThreadPool pool, Buffer x, ffi::RemainingArgs tables, Numbers repetition,
                     Output y, std::optional<Output> numbers) {
  return guarded(pool, [&](const Threads& threads) {
    const Array taps = numbers ? to_array(**numbers) : Array{};
    window_max(threads, to_array(x), to_tables(tables, repetition), to_array(*y), numbers ? &taps : nullptr);
  });
}

template <auto kKernel>
ffi::Error AtTaps(ffi::ThreadPool pool, Buffer from, Buffer numbers, Numbers regions, Output to) {
  return guarded(pool, [&](const Threads& threads) {
    kKernel(threads, to_array(from), to_array(numbers), to_records<AllRegions>(regions)[0], to_array(*to));
  });
}

ffi::Error LastWriters(ffi::ThreadPool pool, Buffer numbers, Int positions, Output result) {
  return guarded(pool, [&](const Threads& threads) {
    last_writers(threads, to_array(numbers), positions, to_array(*result));
  });
}

ffi::Error Correlate(ffi::ThreadPool pool, Buffer x, Buffer kernel, Numbers passes, Int groups,
                     bool source_is_last, bool has_gaps, Output y) {
  return guarded(pool, [&](const Threads& threads) {
    const std::vector<Pass> all = to_records<Pass>(passes);
    correlate(threads, to_array(x), to_weights(kernel, groups, source_is_last), {all.data(), Int(all.size())}, has_gaps, to_array(*y));
  });
}

ffi::Error KernelGradient(ffi::ThreadPool pool, Buffer fine, Buffer coarse, Numbers passes, Int groups,
                          bool source_is_last, Output kernel) {
  return guarded(pool, [&](const Threads& threads) {
    kernel_gradient(threads, to_array(fine), to_array(coarse), to_records<Pass>(passes)[0], to_weights(*kernel, groups, source_is_last));
  });
}

auto with_one_array() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Buffer>(); }
auto with_tables() { return with_one_array().RemainingArgs().Attr<Numbers>("repetition").Ret<Buffer>(); }
auto with_regions() { return with_one_array().Arg<Buffer>().Attr<Numbers>("regions").Ret<Buffer>(); }
auto with_passes() {
  return with_one_array().Arg<Buffer>().Attr<Numbers>("passes").Attr<Int>("groups").Attr<bool>("source_is_last");
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxpad_stencil, Stencil, with_tables());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxpad_window_max, WindowMax, with_tables().OptionalRet<Buffer>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxpad_pick, AtTaps<pick>, with_regions());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxpad_place, AtTaps<place>, with_regions());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxpad_last_writers, LastWriters, with_one_array().Attr<Int>("positions").Ret<Buffer>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxpad_correlate, Correlate, with_passes().Attr<bool>("has_gaps").Ret<Buffer>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxpad_kernel_gradient, KernelGradient, with_passes().Ret<Buffer>());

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
