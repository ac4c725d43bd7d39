#include "grid.h"

#include "parallel.h"

namespace jaxpad {
namespace {

constexpr Int kNowhere = -1;

bool is_inside(Int position, Int length) { return 0 <= position && position < length; }

// The position that a border copies.
Int source_of(Int position, Int length, Mode mode) {
  if (is_inside(position, length)) return position;
  if (mode == Mode::kConstant || length == 0) return kNowhere;
  if (mode == Mode::kEdge) return std::clamp<Int>(position, 0, length - 1);
  const Int period = mode == Mode::kWrap        ? length
                     : mode == Mode::kSymmetric ? 2 * length
                                                : std::max<Int>(2 * length - 2, 1);
  const Int phase = position - floor_div(position, period) * period;
  return phase < length ? phase : period - phase - (mode == Mode::kSymmetric);
}

// Calls `body(run, source)` for the runs of a span, which count from its start. A run copies the
// positions from `source` on, or is blank.
template <class Body>
void for_runs(Span span, Int length, Mode mode, Body body) {
  for (Int at = span.first, end; at < span.end(); at = end) {
    const Int source = source_of(at, length, mode);
    end = at + 1;
    if (source == kNowhere)
      end = at < 0 ? 0 : span.end();
    else if (source == at || mode == Mode::kWrap)
      end = at + length - source;
    end = std::min(end, span.end());
    body(Span{at - span.first, end - at}, source);
  }
}

}  // namespace

Grid::Grid(const Array& array, bool channels_first, const Modes& modes, const std::int32_t* sizes)
    : array_(array), channels_first_(channels_first), modes_(modes), sizes_(sizes) {}

Ints Grid::lengths(Int item) const {
  Ints lengths = array_.spatial;
  for (int axis = 0; sizes_ && axis < kRank; ++axis) {
    lengths[axis] = std::clamp<Int>(sizes_[item * 2 * kRank + axis], 0, lengths[axis]);
  }
  return lengths;
}

// A row for each pixel along a line, and a column for each channel.
Matrix Grid::pixels(Int item, Ints at, Int channel) const {
  const Int positions = array_.positions(), channels = array_.inner;
  const Int pixel = (at[0] * array_.spatial[1] + at[1]) * array_.spatial[2] + at[2];
  return channels_first_
             ? matrix_in(array_, (item * channels + channel) * positions + pixel, 1, positions)
             : matrix_in(array_, (item * positions + pixel) * channels + channel, channels, 1);
}

Sheet Grid::sheet(Int item, Ints corner, Int channel) const {
  const Matrix line = pixels(item, corner, channel);
  return {line, array_.spatial[2] * line.row_pitch};
}

bool Grid::is_within_items(const Box& box) const {
  for (Int item = box.items.first; item < box.items.end(); ++item) {
    const Ints own = lengths(item);
    for (int axis = 0; axis < kRank; ++axis) {
      if (box.first[axis] < 0 || box.along(axis).end() > own[axis]) return false;
    }
  }
  return true;
}

bool Grid::is_in_place(const Region& r) const {
  if (array_.type != Type::kFloat32 || r.width != r.channels.count) return false;
  return !(channels_first_ && r.width > 1) && is_within_items(r.box);
}

View Grid::reserve(const Region& r, Scratch& scratch) const {
  const auto pitches = [](Ints counts, Int pixel) {
    return Ints{counts[1] * counts[2] * pixel, counts[2] * pixel, pixel};
  };
  if (is_in_place(r)) {
    const Matrix corner = pixels(r.box.items.first, r.box.first, r.channels.first);
    return {static_cast<float*>(corner.data), array_.positions() * array_.inner,
            pitches(array_.spatial, corner.row_pitch), false};
  }
  const Int item_pitch = product(r.box.counts) * r.width;
  return {scratch.get(r.box.items.count * item_pitch), item_pitch, pitches(r.box.counts, r.width),
          true};
}

View Grid::read(const Region& r, Scratch& scratch) const {
  const View view = reserve(r, scratch);
  if (view.is_copy) read_into(r, view);
  return view;
}

void Grid::read_into(const Region& r, const View& view) const {
  for_each_index({1, r.box.items.count, r.box.counts[0]}, [&](Ints at) {
    const Int item = r.box.items.first + at[1];
    const Ints own = lengths(item);
    const Int d = source_of(r.box.first[0] + at[2], own[0], modes_[0]);
    for_runs(r.box.along(1), own[1], modes_[1], [&](Span lines, Int h) {
      for_runs(r.box.along(2), own[2], modes_[2], [&](Span run, Int w) {
        const Sheet to = view.sheet(at[1], {at[2], lines.first, run.first});
        const bool is_blank = d == kNowhere || h == kNowhere || w == kNowhere;
        if (is_blank || r.width > r.channels.count)
          clear_sheet(to, {lines.count, run.count, r.width});
        if (is_blank) return;
        copy_sheet(to, sheet(item, {d, h, w}, r.channels.first),
                   {lines.count, run.count, r.channels.count});
      });
    });
  });
}

void Grid::write(const Region& r, const View& view) const {
  if (!view.is_copy) return;
  if (!rim_.empty()) write_rim(r, view);
  const Span planes = overlap(r.box.along(0), {0, array_.spatial[0]});
  const Span lines = overlap(r.box.along(1), {0, array_.spatial[1]});
  const Span run = overlap(r.box.along(2), {0, array_.spatial[2]});
  if (!lines.count || !run.count) return;
  for_each_index({1, r.box.items.count, planes.count}, [&](Ints at) {
    const Int item = r.box.items.first + at[1];
    const Ints own = lengths(item), corner = {planes.first + at[2], lines.first, run.first};
    const SheetSize live = {corner[0] < own[0] ? overlap(lines, {0, own[1]}).count : 0,
                            overlap(run, {0, own[2]}).count, r.channels.count};
    const Sheet to = sheet(item, corner, r.channels.first);
    if (live.lines < lines.count || live.pixels < run.count) {
      clear_sheet(to, {lines.count, run.count, r.channels.count});
    }
    if (live.lines && live.pixels) copy_sheet(to, view.sheet(at[1], corner - r.box.first), live);
  });
}

void Grid::clear_filler(const Region& r, const View& view) const {
  const Int lines = r.box.counts[1], pixels = r.box.counts[2];
  for_each_index({1, r.box.items.count, r.box.counts[0]}, [&](Ints at) {
    const Ints left = lengths(r.box.items.first + at[1]) - r.box.first;
    const Int live = at[2] < left[0] ? std::clamp<Int>(left[1], 0, lines) : 0;
    const Int kept = std::clamp<Int>(left[2], 0, pixels);
    if (live && kept < pixels)
      clear_sheet(view.sheet(at[1], {at[2], 0, kept}), {live, pixels - kept, r.width});
    if (live < lines)
      clear_sheet(view.sheet(at[1], {at[2], live, 0}), {lines - live, pixels, r.width});
  });
}

void Grid::write_rim(const Region& r, const View& view) const {
  for_each_index({r.box.items.count, r.box.counts[0], r.box.counts[1]}, [&](Ints at) {
    const Int item = r.box.items.first + at[0];
    const Int d = r.box.first[0] + at[1], h = r.box.first[1] + at[2];
    for_rim(item, d, h, r.box.along(2), [&](Span part, float* rim) {
      const Sheet from = view.sheet(at[0], {at[1], at[2], part.first - r.box.first[2]});
      copy_matrix({rim + r.channels.first, array_.inner, 1}, from.line, part.count,
                  r.channels.count);
    });
  });
}

void Grid::keep_rim(const std::array<Span, kRank>& extent) {
  extent_ = extent;
  rim_lines_ = {0};
  for_each_index({extent[0].count, extent[1].count, 1}, [&](Ints at) {
    const bool crosses = is_inside(extent[0].first + at[0], array_.spatial[0]) &&
                         is_inside(extent[1].first + at[1], array_.spatial[1]);
    rim_lines_.push_back(rim_lines_.back() + extent[2].count - crosses * array_.spatial[2]);
  });
  rim_.resize(array_.outer * rim_lines_.back() * array_.inner);
}

// Calls `body(part, pixels)` for the parts of a line that the rim holds.
template <class Body>
void Grid::for_rim(Int item, Int d, Int h, Span line, Body body) const {
  const Int plane = d - extent_[0].first, row = h - extent_[1].first;
  if (!is_inside(plane, extent_[0].count) || !is_inside(row, extent_[1].count)) return;
  const bool crosses = is_inside(d, array_.spatial[0]) && is_inside(h, array_.spatial[1]);
  const Int resumes = crosses ? array_.spatial[2] : 0;
  Int pixel = item * rim_lines_.back() + rim_lines_[plane * extent_[1].count + row];
  for (const Span side :
       {Span{extent_[2].first, -extent_[2].first}, Span{resumes, extent_[2].end() - resumes}}) {
    if (const Span part = overlap(line, side); part.count) {
      body(part, rim_.data() + (pixel + part.first - side.first) * array_.inner);
    }
    pixel += side.count;
  }
}

void Grid::fold_rim(const Threads& threads) const {
  if (rim_.empty()) return;
  const Int channels = array_.inner;
  parallel_ranges<Scratch>(
      threads, array_.outer, rim_.size(), [&](Scratch& scratch, Int begin, Int end) {
        float* sums = scratch.get(channels);
        const Matrix sum{sums, channels, 1};
        const auto add = [&](const Matrix& pixel, const float* rim) {
          copy_matrix(sum, pixel, 1, channels);
          for_vectors(channels, [&](Int c, Int n) {
            store(sums + c, load(sums + c, n) + load(rim + c, n), n);
          });
          copy_matrix(pixel, sum, 1, channels);
        };
        for_each_index({end - begin, extent_[0].count, extent_[1].count}, [&](Ints at) {
          const Int item = begin + at[0];
          const Int d = extent_[0].first + at[1], h = extent_[1].first + at[2];
          for_rim(item, d, h, extent_[2], [&](Span part, const float* rim) {
            for (Int w = part.first; w < part.end(); ++w, rim += channels) {
              Ints source = {d, h, w};
              for (int a = 0; a < kRank; ++a)
                source[a] = source_of(source[a], array_.spatial[a], modes_[a]);
              add(pixels(item, source, 0), rim);
            }
          });
        });
      });
}

}  // namespace jaxpad
