#include "job.h"

namespace jaxpad {
namespace {

constexpr Int kMostPhases = 1 << 16, kMostFloats = Int{1} << 26, kFewWeights = 1 << 15;

struct AxisTap {
  Int index, shift;
};

// For each phase of an axis, its taps in the order of their shifts.
std::vector<std::vector<AxisTap>> axis_taps(const Convolution& c, const Window& w, Int origin) {
  std::vector<std::vector<AxisTap>> phases(c.upsamples ? w.stride : 1);
  for (Int i = 0; i < w.size; ++i) {
    const Int tap = c.upsamples ? w.size - 1 - i : i;
    const Int index = c.transpose_kernel ? tap : w.size - 1 - tap;
    const Int offset = tap * w.dilation - w.before - origin;
    const Int block = floor_div(offset, w.stride);
    c.upsamples ? phases[offset - block * w.stride].push_back({index, -block})
                : phases[0].push_back({index, offset});
  }
  return phases;
}

Grid make_grid(const Convolution& c, bool is_fine) {
  Modes modes{};
  for (int axis = 0; is_fine && axis < kRank; ++axis) modes[axis] = c.windows[axis].mode;
  const std::int32_t* sizes = c.sizes ? c.sizes->as<std::int32_t>() + is_fine * kRank : nullptr;
  return {is_fine ? c.fine : c.coarse, c.channels_first, modes, sizes};
}

const Convolution& checked(const Convolution& c) {
  const Blocking& b = c.blocking;
  for (Int n : {c.groups, c.stacks, b.items, b.groups, b.channels, b.columns, b.parts})
    require_small(n, 1);
  with_float_type(c.kernel.type, [](auto) {});
  require(c.coarse.type == c.kernel.type && c.fine.type == c.kernel.type, "the types differ");
  require(c.coarse.outer == c.fine.outer && c.fine.outer % c.stacks == 0, "the batches differ");
  double phases = 1;
  for (int axis = 0; axis < kRank; ++axis) {
    const Window& w = c.windows[axis];
    for (Int n : {w.size, w.stride, w.dilation, b.box[axis]}) require_small(n, 1);
    require_small(w.before);
    require_small(w.size * w.dilation + c.coarse.spatial[axis] * w.stride);
    require(w.mode == Mode::kConstant || (!c.sizes && w.before >= 0), "a border is out of place");
    phases *= w.stride;
  }
  require(!c.upsamples || phases <= kMostPhases, "there are too many phases");
  const Int across = (c.transpose_kernel ? c.coarse : c.fine).inner;
  const Int within = (c.transpose_kernel ? c.fine : c.coarse).inner;
  const Ints window = {c.windows[1].size, c.windows[2].size, within / c.groups};
  require(within % c.groups == 0 && across % c.groups == 0 && c.kernel.inner == across &&
              c.kernel.spatial == window && c.kernel.outer == c.stacks * c.windows[0].size,
          "the kernel does not fit the grids");
  const Int columns = (c.upsamples ? c.fine : c.coarse).inner;
  require(!c.bias || (c.bias->type == c.kernel.type && c.bias->size() == c.stacks * columns),
          "the bias does not fit");
  require(
      !c.sizes || (c.sizes->type == Type::kInt32 && c.sizes->size() == c.fine.outer * 2 * kRank),
      "the sizes do not fit");
  require(!b.pairs || (c.kernel.type == Type::kBFloat16 && has_pair_products()),
          "there are no pairs to multiply");
  return c;
}

// Piece `index` of `total`, in pieces of `most`.
Span piece(Int index, Int most, Int total) {
  return {index * most, std::min(most, total - index * most)};
}

}  // namespace

// The planner bounds its size.
Scratch& Job::partial_sums() {
  thread_local Scratch own;
  return own;
}

Job::Job(const Convolution& c, bool finishes_early, Ints units, Ints overhang)
    : source(make_grid(checked(c), !c.upsamples)),
      target(make_grid(c, c.upsamples)),
      blocking(c.blocking),
      groups(c.groups),
      channels(source.array().inner / groups),
      columns(target.array().inner / groups),
      channels_first(c.channels_first),
      call_(c),
      storage_(target.array(), c.channels_first, Modes{}, nullptr),
      epilogue_(c, target.array(), finishes_early),
      units_(units) {
  require(blocking.groups == 1 || (blocking.channels >= channels && blocking.columns >= columns),
          "a task with several groups must take them whole");
  if (c.sizes) late_epilogue_.emplace(c, target.array(), false);
  std::array<std::vector<std::vector<AxisTap>>, kRank> taps_of;
  std::array<Span, kRank> extent;
  Ints sizes;
  double read = double(blocking.items) * blocking.groups * std::min(blocking.channels, channels);
  double written = double(blocking.items) * blocking.groups * std::min(blocking.columns, columns);
  for (int axis = 0; axis < kRank; ++axis) {
    const Window& w = c.windows[axis];
    const Int span = (w.size - 1) * w.dilation;
    sizes[axis] = w.size;
    steps[axis] = c.upsamples ? 1 : w.stride;
    strides[axis] = c.upsamples ? w.stride : 1;
    extent[axis] = {0, target.array().spatial[axis]};
    if (c.upsamples && w.mode != Mode::kConstant) {
      const Int reached = (c.coarse.spatial[axis] - 1) * w.stride + span + 1;
      extent[axis] = {-w.before, std::max(reached, w.before + extent[axis].count)};
    }
    origins_[axis] = extent[axis].first;
    wanted_[axis] = ceil_div(extent[axis].count, strides[axis]);
    blocks_[axis] = round_up(wanted_[axis], units[axis]);
    taps_of[axis] = axis_taps(c, w, origins_[axis]);
    const Int first = -w.before - origins_[axis];
    lowest_shifts_[axis] = c.upsamples ? -floor_div(first + span, w.stride) : first;
    const Int highest = c.upsamples ? -floor_div(first, w.stride) : first + span;
    reach[axis] = highest - lowest_shifts_[axis] + 1 + overhang[axis];
    require(blocking.box[axis] % units[axis] == 0, "a box is not whole tiles");
    read *= double(blocking.box[axis] - 1) * steps[axis] + reach[axis];
    written *= double(blocking.box[axis]) * strides[axis];
  }
  require(read + written <= kMostFloats, "a task is too large");
  taps = product(sizes);

  for_each_index(strides, [&](Ints offset) {
    const auto &depth = taps_of[0][offset[0]], &height = taps_of[1][offset[1]],
               &width = taps_of[2][offset[2]];
    phases.push_back({offset, {}});
    for_each_index({Int(depth.size()), Int(height.size()), Int(width.size())}, [&](Ints at) {
      const AxisTap d = depth[at[0]], h = height[at[1]], w = width[at[2]];
      const Ints shift = {d.shift - lowest_shifts_[0], h.shift - lowest_shifts_[1],
                          w.shift - lowest_shifts_[2]};
      phases.back().taps.push_back({(d.index * sizes[1] + h.index) * sizes[2] + w.index, shift});
    });
  });

  const Ints whole = {extent[0].count, extent[1].count, extent[2].count};
  if (whole != target.array().spatial) {
    require(!c.bias && epilogue_.is_empty(), "a border would come after the bias or the epilogue");
    require(double(whole[0]) * whole[1] * whole[2] <= 64. * target.array().positions() + 4096,
            "a border is too wide");
    target.keep_rim(extent);
  }
  if (c.bias) {
    bias_.resize(c.bias->size() + kLanes);
    copy_matrix({bias_.data(), 1, 1}, matrix_in(*c.bias, 0, 1, 1), 1, c.bias->size());
  }
}

Region Job::source_region(const Box& box, const Share& share, Int lanes) const {
  const Span own{share.groups.first * channels + share.channels.first,
                 share.groups.count * share.channels.count};
  Region region{box, own, round_up(own.count, lanes)};
  for (int axis = 0; axis < kRank; ++axis) {
    region.box.first[axis] = box.first[axis] * steps[axis] + lowest_shifts_[axis];
    region.box.counts[axis] = (box.counts[axis] - 1) * steps[axis] + reach[axis];
  }
  return region;
}

Region Job::target_region(const Box& box, const Share& share, Int lanes) const {
  const Span own{share.groups.first * columns + share.columns.first,
                 share.groups.count * share.columns.count};
  Region region{box, own, round_up(own.count, lanes)};
  for (int axis = 0; axis < kRank; ++axis) {
    region.box.first[axis] = box.first[axis] * strides[axis] + origins_[axis];
    region.box.counts[axis] = box.counts[axis] * strides[axis];
  }
  return region;
}

Ints Job::wanted_blocks(Int item) const {
  if (!call_.sizes) return wanted_;
  Ints blocks = target.lengths(item);
  for (int axis = 0; axis < kRank; ++axis) blocks[axis] = ceil_div(blocks[axis], strides[axis]);
  return blocks;
}

Box Job::live_part(Box box) const {
  for (int axis = 0; call_.sizes && axis < kRank; ++axis) {
    Int longest = 0;
    for (Int item = box.items.first; item < box.items.end(); ++item) {
      longest = std::max(longest, wanted_blocks(item)[axis]);
    }
    const Int blocks = round_up(longest, units_[axis]);
    box.counts[axis] = std::clamp<Int>(blocks - box.first[axis], 0, box.counts[axis]);
  }
  return box;
}

// A small layer is done before another thread has woken. So many products cost as one element does.
Threads Job::worth_waking(const Threads& threads) const {
  constexpr Int kProducts = 32;
  const Int elements = source.array().size() + target.array().size() + call_.kernel.size();
  const Int products = target.array().size() * channels * taps / Int(phases.size());
  return elements + products / kProducts < kTaskElements / 2 ? Threads{1, {}} : threads;
}

// The blocks that read nothing outside the source.
Box Job::inner_part(Box box) const {
  for (int a = 0; a < kRank; ++a) {
    const Int first = -floor_div(lowest_shifts_[a], steps[a]);
    const Int last = floor_div(source.array().spatial[a] - lowest_shifts_[a] - reach[a], steps[a]);
    box = box.with(a, overlap(box.along(a), {first, last + 1 - first}));
  }
  return box;
}

Matrix Job::weights(const Array& kernel, const Share& share, Int tap) const {
  const Int across = kernel.inner, matrix = kernel.spatial[2] * across;
  const bool columns_are_across = call_.transpose_kernel != call_.upsamples;
  const Int row_pitch = columns_are_across ? across : 1;
  const Int column_pitch = columns_are_across ? 1 : across;
  const Int group = (share.stack * taps + tap) * matrix + share.groups.first * (across / groups);
  const Int corner = share.channels.first * row_pitch + share.columns.first * column_pitch;
  return matrix_in(kernel, group + corner, row_pitch, column_pitch);
}

float* Job::packed(const Share& share, Int floats) const {
  if (!call_.packed) return nullptr;
  const Array& rows = *call_.packed;
  const Int across = ceil_div(columns, blocking.columns),
            down = ceil_div(channels, blocking.channels);
  require(rows.type == Type::kFloat32 && floats <= rows.inner &&
              rows.size() / rows.inner == call_.stacks * groups * across * down,
          "the packed weights do not fit");
  const Int group = share.stack * groups + share.groups.first;
  const Int row = (group * across + share.columns.first / blocking.columns) * down +
                  share.channels.first / blocking.channels;
  return rows.as<float>() + row * rows.inner;
}

void Job::look_past(Share share, Lookahead& ahead) const {
  ahead.restart();
  const bool has_more_channels = share.channels.end() < channels;
  const Int next_channel = has_more_channels ? share.channels.end() : 0;
  const Int next_column = has_more_channels ? share.columns.first : share.columns.end();
  if (next_column == columns || call_.kernel.size() < kFewWeights) return;
  share.channels = {next_channel, std::min(blocking.channels, channels - next_channel)};
  share.columns = {next_column, std::min(blocking.columns, columns - next_column)};
  const Int bytes = call_.kernel.type == Type::kFloat32 ? 4 : 2;
  for (Int tap = 0; tap < taps; ++tap) {
    const Matrix m = weights(share, tap);
    const bool by_rows = m.column_pitch == 1;
    const Span runs = by_rows ? share.channels : share.columns;
    const Span run = by_rows ? share.columns : share.channels;
    for (Int i = 0; i < runs.count; ++i)
      ahead.add(m.shifted(i * (by_rows ? m.row_pitch : m.column_pitch)).data, run.count * bytes);
  }
}

Matrix Job::scales(const Array& kernel, const Share& share, Int tap) const {
  return matrix_in(kernel, (share.stack * taps + tap) * groups + share.groups.first, groups, 1);
}

const float* Job::bias(const Share& share) const {
  const Int column = (share.stack * groups + share.groups.first) * columns + share.columns.first;
  return bias_.empty() ? nullptr : bias_.data() + column;
}

Int Job::count_shares(Int most_channels) const {
  return ceil_div(groups, blocking.groups) * ceil_div(channels, most_channels) *
         ceil_div(columns, blocking.columns);
}

Share Job::share(Int stack, Int index, Int most_channels) const {
  const Int across = ceil_div(columns, blocking.columns), down = ceil_div(channels, most_channels);
  return {stack, piece(index / across / down, blocking.groups, groups),
          piece(index / across % down, most_channels, channels),
          piece(index % across, blocking.columns, columns)};
}

Int Job::count_boxes() const {
  Int boxes = ceil_div(target.array().outer / call_.stacks, blocking.items);
  for (int axis = 0; axis < kRank; ++axis) boxes *= ceil_div(blocks_[axis], blocking.box[axis]);
  return boxes;
}

Box Job::box(Int stack, Int index) const {
  Box box{};
  for (int axis = kRank - 1; axis >= 0; --axis) {
    const Int boxes = ceil_div(blocks_[axis], blocking.box[axis]);
    box = box.with(axis, piece(index % boxes, blocking.box[axis], blocks_[axis]));
    index /= boxes;
  }
  const Int items = target.array().outer / call_.stacks;
  box.items = piece(index, blocking.items, items);
  box.items.first += stack * items;
  return box;
}

void Job::add_parts(const Threads& threads, const float* partial, Int parts) const {
  const Int size = call_.kernel.size();
  with_float_type(call_.kernel.type, [&](auto type) {
    auto* kernel = call_.kernel.as<decltype(type)>();
    parallel_ranges<NoState>(threads, ceil_div(size, kLanes), size * parts / 4,
                             [&](NoState, Int begin, Int end) {
                               for (Int i = begin * kLanes; i < end * kLanes; i += kLanes) {
                                 Vec sum{};
                                 for (Int part = 0; part < parts; ++part)
                                   sum += load(partial + part * size + i, size - i);
                                 store(kernel + i, sum, size - i);
                               }
                             });
  });
}

}  // namespace jaxpad
