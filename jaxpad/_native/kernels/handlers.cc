// The kernels as targets of XLA's foreign function interface. Each reads its call, and then runs.
#include <cstring>
#include <utility>

#include "call.h"
#include "kernels.h"

namespace jaxpad {
namespace {

using Work = std::function<void(const Threads&)>;

template <class Kernel, class... Arguments>
Work later(Kernel kernel, Arguments... arguments) {
  return [=](const Threads& threads) { kernel(threads, arguments...); };
}

// All the lists come in one array of 32-bit words.
Tables read_tables(Call& call) {
  const Array words = call.argument("words");
  require(words.type == Type::kInt32, "the tables must be int32");
  Int used = 0;
  const auto list = [&](auto element, Int size) {
    require(0 <= size && size <= words.size() - used, "a table leaves its buffer");
    using T = decltype(element);
    return List<T>{words.as<T>() + std::exchange(used, used + size), size};
  };
  return call.axes("tables", [&](Fields& f) {
    const Int rows = f["rows"], taps = f["taps"];
    require_small(rows, 0);
    return Table{list(std::int32_t{}, rows + 1),
                 list(std::int32_t{}, taps),
                 list(float{}, taps),
                 list(float{}, rows),
                 f["head"],
                 f["block"],
                 f["repeats"],
                 f["advance"]};
  });
}

Regions read_regions(Fields& f) {
  return {f["size"], f["dilation"], f["numerator"], f["denominator"], f["before"]};
}

TapSteps read_tap_steps(Fields& f) { return {f["position"], f["number"]}; }

Mode read_mode(std::string_view name) {
  if (name == "reflect") return Mode::kReflect;
  if (name == "symmetric") return Mode::kSymmetric;
  if (name == "edge") return Mode::kEdge;
  if (name == "wrap") return Mode::kWrap;
  require(name == "constant", "there is no such mode");
  return Mode::kConstant;
}

Window read_window(Fields& f) {
  return {f["size"], f["stride"], f["dilation"], f["before"], read_mode(f.text("mode"))};
}

Blocking read_blocking(Fields& f) {
  return {f["items"],      {f["depth"], f["height"], f["width"]},
          f["groups"],     f["channels"],
          f["columns"],    f["parts"],
          f.flag("pairs"), f.flag("matrix_unit")};
}

Form read_form(Fields& f) { return {f["outputs"], f["taps"]}; }

Work Stencil(Call& call) {
  return later(stencil, call.argument("x"), read_tables(call), call.result("y"));
}

Work WindowMax(Call& call) {
  return later(window_max, call.argument("x"), read_tables(call), call.result("y"),
               call.optional("numbers", true), 0);
}

Work LongMax(Call& call) {
  return later(long_max, call.argument("x"), call.record("regions", read_regions), call.result("y"),
               call.result("numbers"));
}

template <auto kKernel>
Work AtTaps(Call& call) {
  return later(kKernel, call.argument("x"), call.argument("numbers"),
               call.axes("regions", read_regions), call.result("y"));
}

Work LastWriters(Call& call) {
  return later(last_writers, call.argument("numbers"), call["positions"], call.result("y"));
}

Work ApplyBands(Call& call) {
  const Bands rows{call.argument("first_rows"), call.argument("weights_of_rows")};
  const Bands columns{call.argument("first_columns"), call.argument("weights_of_columns")};
  return later(bands, call.argument("x"), rows, columns, call.flag("transposed"),
               call.flag("saturates"), call.result("y"));
}

Work WindowNorm(Call& call) {
  return later(window_norm, call.argument("x"), call.axes("windows", read_window),
               call.result("norms"));
}

Work NormGradient(Call& call) {
  return later(norm_gradient, call.argument("cotangent"), call.argument("x"),
               call.argument("norms"), call.axes("windows", read_window), call.result("y"));
}

Work ChannelSums(Call& call) {
  return later(channel_sums, call.argument("x"), call.result("sums"));
}

Work SpliceFrames(Call& call) {
  const Splice plan{call["start"], call["position"], call["each"], call["column"]};
  return later(splice, call.argument("past"), call.argument("fresh"), call.argument("seen"),
               call.argument("ends"), plan, call.result("y"));
}

Work Moments(Call& call) {
  return later(moments, call.argument("weights"), call.argument("x"), call.argument("centres"),
               call.result("sums"), call.result("products"));
}

Program read_program(Call& call) {
  return {call.argument("steps"), call.numbered("grid"), call.numbered("line")};
}

Work Pointwise(Call& call) {
  call.numbered("earlier");  // XLA makes them first, which is all that they are for.
  return later(pointwise, read_program(call), call.result("y"));
}

// What the three kinds of call have in common.
Convolution read_geometry(Call& call) {
  Convolution c{};
  c.windows = call.axes("windows", read_window);
  c.groups = call["groups"];
  c.stacks = call["stacks"];
  c.transpose_kernel = call.flag("transpose_kernel");
  c.channels_first = call.flag("channels_first");
  c.blocking = call.record("blocking", read_blocking);
  c.height = call.record("height_form", read_form);
  c.width = call.record("width_form", read_form);
  return c;
}

template <auto kKernel, bool kReadsOnlyPacked = false>
Work Convolve(Call& call) {
  Convolution c = read_geometry(call);
  c.upsamples = call.flag("upsamples");
  c.coarse = call.array("coarse", !c.upsamples);
  c.fine = call.array("fine", c.upsamples);
  c.packed = call.optional("packed", false);
  c.kernel = c.packed && kReadsOnlyPacked ? call.outline("kernel") : call.argument("kernel");
  c.sizes = call.optional("sizes", false);
  c.bias = call.optional("bias", false);
  if (call.has("steps")) c.epilogue = read_program(call);
  return later(kKernel, std::move(c));
}

template <auto kKernel>
Work KernelGradient(Call& call) {
  Convolution c = read_geometry(call);
  c.coarse = call.argument("coarse");
  c.fine = call.argument("fine");
  c.kernel = call.result("kernel");
  c.sizes = call.optional("sizes", false);
  return later(kKernel, std::move(c));
}

template <auto kKernel>
Work Pack(Call& call) {
  Convolution c = read_geometry(call);
  c.upsamples = call.flag("upsamples");
  c.coarse = call.outline("coarse");
  c.fine = call.outline("fine");
  c.kernel = call.argument("kernel");
  c.packed = call.optional("packed", true);
  require(c.packed, "the packed weights are missing");
  return later(kKernel, std::move(c));
}

SampledAxis read_sampled_axis(Fields& f) {
  return {read_mode(f.text("mode")), f["is_picked"] != 0};
}

Sampling read_sampling(Call& call, std::string_view made) {
  const Int method = call["method"], frame = call["frame"];
  require(method >= 0 && method <= Int(Method::kCubic), "there is no such method");
  require(frame >= 0 && frame <= Int(Frame::kEdges), "there is no such frame");
  const std::int32_t cubic_bits = call["cubic_bits"];
  float cubic_coefficient;
  std::memcpy(&cubic_coefficient, &cubic_bits, sizeof cubic_bits);
  return {call.array("grid", made == "grid"),
          call.argument("positions"),
          call.array("samples", made == "samples"),
          Method(method),
          call.axes("axes", read_sampled_axis),
          Frame(frame),
          cubic_coefficient,
          call.flag("channels_first")};
}

Work Sample(Call& call) { return later(sample, read_sampling(call, "samples")); }
Work SampleSpread(Call& call) { return later(sample_spread, read_sampling(call, "grid")); }
Work SampleSlopes(Call& call) {
  return later(sample_slopes, read_sampling(call, "slopes"), call.result("slopes"));
}

Spacing read_spacing(Call& call) { return {call.record("steps", read_tap_steps), call["stride"]}; }
AllSteps read_all_steps(Call& call) { return call.axes("steps", read_tap_steps); }

template <auto kKernel, auto kReadPlan>
Work RaggedStencil(Call& call) {
  return later(kKernel, call.argument("ranges"), call.argument("x"), kReadPlan(call),
               call.flag("transposed"), call.result("y"));
}

template <auto kKernel, auto kReadPlan>
Work RaggedMax(Call& call) {
  return later(kKernel, call.argument("ranges"), call.argument("x"), kReadPlan(call),
               call["no_tap"], call.result("y"), call.optional("numbers", true));
}

ffi::Error run(Work (*read)(Call&), ffi::ThreadPool pool, ffi::RemainingArgs arguments,
               ffi::RemainingRets results, std::string_view fields) {
  try {
    Call call(arguments, results, fields);
    const Work work = read(call);
    call.finish();
    work({std::max<Int>(pool.num_threads(), 1),
          [&](std::function<void()> task) { pool.Schedule(std::move(task)); }});
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("jaxpad: ") + error.what());
  } catch (const std::exception&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jaxpad: out of memory");
  }
}

const ffi::Ffi* bind(Work (*read)(Call&)) {
  const auto handle = [read](ffi::ThreadPool pool, ffi::RemainingArgs arguments,
                             ffi::RemainingRets results, std::string_view fields) {
    return run(read, pool, arguments, results, fields);
  };
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .RemainingArgs()
      .RemainingRets()
      .Attr<std::string_view>("fields")
      .To(handle)
      .release();
}

}  // namespace

#pragma GCC visibility push(default)

#define JAXPAD_TARGET(name, ...)                                      \
  extern "C" XLA_FFI_Error* jaxpad_##name(XLA_FFI_CallFrame* frame) { \
    static const ffi::Ffi* handler = bind(__VA_ARGS__);               \
    return handler->Call(frame);                                      \
  }

JAXPAD_TARGET(stencil, Stencil)
JAXPAD_TARGET(window_max, WindowMax)
JAXPAD_TARGET(long_max, LongMax)
JAXPAD_TARGET(pick, AtTaps<pick>)
JAXPAD_TARGET(place, AtTaps<place>)
JAXPAD_TARGET(last_writers, LastWriters)
JAXPAD_TARGET(bands, ApplyBands)
JAXPAD_TARGET(window_norm, WindowNorm)
JAXPAD_TARGET(norm_gradient, NormGradient)
JAXPAD_TARGET(channel_sums, ChannelSums)
JAXPAD_TARGET(moments, Moments)
JAXPAD_TARGET(splice, SpliceFrames)
JAXPAD_TARGET(dense, Convolve<dense, true>)
JAXPAD_TARGET(dense_gradient, KernelGradient<dense_gradient>)
JAXPAD_TARGET(winograd, Convolve<winograd>)
JAXPAD_TARGET(winograd_gradient, KernelGradient<winograd_gradient>)
JAXPAD_TARGET(depthwise, Convolve<depthwise>)
JAXPAD_TARGET(depthwise_gradient, KernelGradient<depthwise_gradient>)
JAXPAD_TARGET(planes, Convolve<planes>)
JAXPAD_TARGET(planes_gradient, KernelGradient<planes_gradient>)
JAXPAD_TARGET(dense_pack, Pack<dense_pack>)
JAXPAD_TARGET(winograd_pack, Pack<winograd_pack>)
JAXPAD_TARGET(pointwise, Pointwise)
JAXPAD_TARGET(sample, Sample)
JAXPAD_TARGET(sample_spread, SampleSpread)
JAXPAD_TARGET(sample_slopes, SampleSlopes)
JAXPAD_TARGET(item_stencil, RaggedStencil<item_stencil, read_all_steps>)
JAXPAD_TARGET(item_max, RaggedMax<item_max, read_all_steps>)
JAXPAD_TARGET(sequence_stencil, RaggedStencil<sequence_stencil, read_spacing>)
JAXPAD_TARGET(sequence_max, RaggedMax<sequence_max, read_spacing>)

// Whether this CPU multiplies pairs of bfloat16.
extern "C" int jaxpad_cpu_has_pairs() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bf16") != 0;
#else
  return 0;
#endif
}

extern "C" int jaxpad_cpu_has_matrix_unit() { return has_matrix_unit(); }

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
