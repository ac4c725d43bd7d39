// Convolution at stride 1 with fewer products, after Winograd, and Lavin and Gray (2016).
//
// A tile of 4 x 4 outputs of a 3 x 3 window reads 6 x 6 inputs. Inputs and weights both become 36
// points, each point is a matrix product over the channels, and the 36 sums become the 16 outputs:
// 36 products in place of 144. toom.h has the transforms.
//
// A window that is longer than its form is cut into chunks, each of which reads a later tile. An
// axis with the form (1, 1), as depth always is, is all chunks. With a dilation, tiles interleave.
// The transforms would spread a NaN over a tile, so a call that meets one is made again by `dense`.
#include <optional>

#include "job.h"
#include "toom.h"

namespace jaxpad {
namespace {

constexpr Int kStrip = 4 * kLanes;  // So many channels are transformed at once.

// Rows and columns of pixels or of points.
struct Square {
  float* data;
  Int row_pitch, column_pitch;
};

// A transform along the height, and then one along the width.
struct Separable {
  Transform height, width;

  bool operator()(Square to, Square from, Int floats, const float* bias = nullptr) const {
    if (height.inputs == 1) {
      return width.step(
          {to.data, to.column_pitch, 0, from.data, from.column_pitch, 0, 1, floats, bias});
    }
    bool is_finite = true;
    Vec between[kMostPoints * kMostPoints * kStrip / kLanes];
    float* middle = reinterpret_cast<float*>(between);
    for (Int i = 0; i < floats; i += kStrip) {
      const Int n = std::min(kStrip, floats - i), row = width.inputs * n;
      height.step({middle, row, n, from.data + i, from.row_pitch, from.column_pitch, width.inputs,
                   n, nullptr});
      is_finite &= width.step({to.data + i, to.column_pitch, to.row_pitch, middle, n, row,
                               height.outputs, n, bias ? bias + i : nullptr});
    }
    return is_finite;
  }
};

class Tiling {
 public:
  explicit Tiling(const Convolution& call) : forms_{Form{1, 1}, call.height, call.width} {
    for (int a = 0; a < kRank; ++a) {
      const Window& w = call.windows[a];
      const Form form = forms_[a];
      for (Int n : {form.outputs, form.taps, w.size, w.dilation}) require_small(n, 1);
      require(a == 0 || w.stride == 1, "Winograd's forms need a stride of 1");
      sizes_[a] = w.size;
      gaps_[a] = w.dilation;
      chunks[a] = ceil_div(w.size, form.taps);
      require(chunks[a] == 1 || form.taps == form.outputs, "a chunk must be as long as a tile");
      units[a] = form.outputs > 1 ? form.outputs * w.dilation : 1;
      overhang[a] = (chunks[a] * form.taps - w.size) * w.dilation;
    }
    require(call.windows[0].stride == 1 && call.blocking.groups == 1, "the task does not suit");
    const Form h = call.height, w = call.width;
    const Int rows = h.outputs + h.taps - 1, columns = w.outputs + w.taps - 1;
    from_inputs = {prepare(rows), prepare(columns)};
    from_weights = {evaluate(h.taps, rows), evaluate(w.taps, columns)};
    from_outputs = {evaluate(h.outputs, rows), evaluate(w.outputs, columns)};
    to_weights = {combine(rows, h.taps), combine(columns, w.taps)};
    to_outputs = {combine(rows, h.outputs), combine(columns, w.outputs)};
    points = rows * columns;
  }

  Ints chunks, units, overhang;
  Int points;
  Separable from_inputs, from_weights, from_outputs, to_weights, to_outputs;

  // The tiles of a box's outputs, or of its inputs, which go on for the later chunks.
  Ints count(const Box& box, bool of_inputs) const {
    Ints tiles;
    for (int a = 0; a < kRank; ++a) {
      tiles[a] = box.counts[a] / forms_[a].outputs + of_inputs * (chunks[a] - 1) * gaps_[a];
    }
    return tiles;
  }

  // How many tiles further on a chunk reads.
  Ints lag(Ints chunk) const {
    return {chunk[0] * gaps_[0], chunk[1] * gaps_[1], chunk[2] * gaps_[2]};
  }

  // Calls `body(pixels)` for each tile of a view, in row-major order.
  template <class Body>
  void for_tiles(const View& view, Int items, Ints tiles, Body body) const {
    const auto corner = [&](int a, Int tile) {
      return gaps_[a] == 1 ? tile * forms_[a].outputs
                           : tile / gaps_[a] * gaps_[a] * forms_[a].outputs + tile % gaps_[a];
    };
    for (Int item = 0; item < items; ++item) {
      for_each_index(tiles, [&](Ints at) {
        const Int offset =
            item * view.item_pitch + view.offset({at[0], corner(1, at[1]), corner(2, at[2])});
        body(Square{view.data + offset, gaps_[1] * view.pitch[1], gaps_[2] * view.pitch[2]});
      });
    }
  }

  // Points that lie `pitch` apart.
  Square square(float* first, Int pitch) const {
    return {first, from_inputs.width.outputs * pitch, pitch};
  }

  // A chunk's taps, which lie `pitch` apart.
  Square taps(float* first, Int pitch) const { return {first, forms_[2].taps * pitch, pitch}; }
  Int taps_in_chunk() const { return forms_[1].taps * forms_[2].taps; }

  // Calls `body(place, index)` for each tap of a chunk that the window has.
  template <class Body>
  void for_taps(const Job& job, Ints chunk, Body body) const {
    for_each_index({1, forms_[1].taps, forms_[2].taps}, [&](Ints at) {
      const Int h = chunk[1] * forms_[1].taps + at[1], w = chunk[2] * forms_[2].taps + at[2];
      if (h >= sizes_[1] || w >= sizes_[2]) return;
      body(at[1] * forms_[2].taps + at[2],
           job.phases[0].taps[(chunk[0] * sizes_[1] + h) * sizes_[2] + w].index);
    });
  }

 private:
  std::array<Form, kRank> forms_;
  Ints sizes_, gaps_;
};

// For each point, a view with a pixel for each tile.
struct Tiles {
  View view;
  Int point_pitch;
};

Tiles reserve(const Tiling& tiling, Scratch& scratch, Int items, Ints tiles, Int width) {
  const Int item = product(tiles) * width, pitch = odd_pitch(items * item);
  return {{scratch.get(tiling.points * pitch),
           item,
           {tiles[1] * tiles[2] * width, tiles[2] * width, width},
           true},
          pitch};
}

Tiles read_tiles(const Job& job, const Tiling& tiling, const Share& share, const Box& box,
                 bool of_inputs) {
  Workspace& own = workspace();
  const Region region =
      of_inputs ? job.source_region(box, share, kLanes) : job.target_region(box, share, kLanes);
  const View pixels = (of_inputs ? job.source : job.target).read(region, own.source);
  const Ints count = tiling.count(box, of_inputs);
  const Tiles tiles =
      reserve(tiling, of_inputs ? own.left : own.right, box.items.count, count, region.width);
  const Separable& transform = of_inputs ? tiling.from_inputs : tiling.from_outputs;
  float* next = tiles.view.data;
  tiling.for_tiles(pixels, box.items.count, count, [&](Square tile) {
    transform(tiling.square(next, tiles.point_pitch), tile, region.width);
    next += region.width;
  });
  return tiles;
}

// Lays each point's weights out by panel, then by chunk, and then by channel.
void pack(float* to, Int point_pitch, const Job& job, const Tiling& tiling, const Share& share) {
  for_panels(share.columns.count, [&](Int column, Int width) {
    const Int pitch = odd_pitch(kLanes * width);
    float* taps = workspace().spare.get(tiling.taps_in_chunk() * pitch);
    Share some = share;
    some.columns = {share.columns.first + column, std::min(width, share.columns.count - column)};
    for_each_index(tiling.chunks, [&](Ints chunk) {
      if (some.columns.count < width || tiling.overhang != Ints{})
        clear(taps, tiling.taps_in_chunk() * pitch);
      for (Int c = share.channels.first; c < share.channels.end(); c += kLanes) {
        some.channels = {c, std::min(kLanes, share.channels.end() - c)};
        tiling.for_taps(job, chunk, [&](Int place, Int index) {
          copy_matrix({taps + place * pitch, width, 1}, job.weights(some, index),
                      some.channels.count, some.columns.count);
        });
        tiling.from_weights(tiling.square(to, point_pitch), tiling.taps(taps, pitch),
                            some.channels.count * width);
        to += some.channels.count * width;
      }
    });
  });
}

// `packed` is the share whose weights this thread holds.
void add_channels(const Job& job, const Tiling& tiling, const Share& share, const Box& box,
                  const Tiles& sums, std::optional<Share>& packed) {
  Workspace& own = workspace();
  const Int channels = share.channels.count, terms = product(tiling.chunks) * channels;
  const Int point_pitch = odd_pitch(terms * sums.view.pitch[2]);
  float* weights = own.weights.get(tiling.points * point_pitch);
  if (!(packed == share)) pack(weights, point_pitch, job, tiling, share);
  packed = share;

  const Tiles in = read_tiles(job, tiling, share, box, true);
  const Ints count = tiling.count(box, false);
  Product p{};
  p.rows = in.view.list(own.rows, box.items.count, count, {1, 1, 1});
  p.left_step = 1;
  p.result_rows = evenly_spaced(own.result_rows, p.rows.size, sums.view.pitch[2]);
  p.adds = share.channels.first > 0;
  for (Int point = 0; point < tiling.points; ++point) {
    for_panels(share.columns.count, [&](Int column, Int width) {
      own.segments.clear();
      Int line = 0;
      for_each_index(tiling.chunks, [&](Ints chunk) {
        append(own.segments, {in.view.offset(tiling.lag(chunk)), line * width, channels}, 1, width);
        line += channels;
      });
      p.segments = list_of(own.segments);
      p.left = in.view.data + point * in.point_pitch;
      p.right = weights + point * point_pitch + column * terms;
      p.right_step = p.width = width;
      p.result = sums.view.data + point * sums.point_pitch + column;
      multiply(p);
    });
  }
}

// Returns whether the outputs are finite.
bool convolve(const Job& job, const Tiling& tiling, Share share, const Box& box, const View& out,
              std::optional<Share>& packed) {
  const Ints count = tiling.count(box, false);
  const Int width = round_up(share.columns.count, kLanes);
  const Tiles sums = reserve(tiling, workspace().sums, box.items.count, count, width);
  for (Int c = 0; c < job.channels; c += job.blocking.channels) {
    share.channels = {c, std::min(job.blocking.channels, job.channels - c)};
    add_channels(job, tiling, share, box, sums, packed);
  }
  bool is_finite = true;
  float* next = sums.view.data;
  tiling.for_tiles(out, box.items.count, count, [&](Square tile) {
    is_finite &=
        tiling.to_outputs(tile, tiling.square(next, sums.point_pitch), width, job.bias(share));
    next += width;
  });
  return is_finite;
}

// Each point of `sums` has a row for each chunk and channel.
void add_tiles(const Job& job, const Tiling& tiling, const Share& share, const Box& box, Product p,
               Int point_pitch) {
  Workspace& own = workspace();
  const Tiles in = read_tiles(job, tiling, share, box, true);
  const Tiles out = read_tiles(job, tiling, share, box, false);
  own.rows.clear();
  for_each_index(tiling.chunks, [&](Ints chunk) {
    for (Int c = 0; c < share.channels.count; ++c)
      own.rows.push_back(in.view.offset(tiling.lag(chunk)) + c);
  });
  p.rows = list_of(own.rows);
  p.left = in.view.data;
  p.left_step = in.view.pitch[2];
  p.right = out.view.data;
  p.right_step = out.view.pitch[2];
  const Ints count = tiling.count(box, false);
  own.segments.clear();
  Int line = 0;
  in.view.for_each(box.items.count, {count[0], count[1], 1}, {1, 1, 1}, [&](Int offset) {
    append(own.segments, {offset, line++ * count[2] * p.right_step, count[2]}, p.left_step,
           p.right_step);
  });
  p.segments = list_of(own.segments);
  for (Int point = 0; point < tiling.points; ++point) {
    multiply(p);
    p.left += in.point_pitch;
    p.right += out.point_pitch;
    p.result += point_pitch;
  }
}

// Returns whether the weights are finite.
bool unpack(const Array& kernel, const Job& job, const Tiling& tiling, const Share& share,
            float* sums, Int point_pitch) {
  const Int width = round_up(share.columns.count, kLanes), pitch = odd_pitch(kLanes * width);
  float* taps = workspace().spare.get(tiling.taps_in_chunk() * pitch);
  bool is_finite = true;
  for_each_index(tiling.chunks, [&](Ints chunk) {
    for (Int c = share.channels.first; c < share.channels.end(); c += kLanes) {
      Share some = share;
      some.channels = {c, std::min(kLanes, share.channels.end() - c)};
      is_finite &= tiling.to_weights(tiling.taps(taps, pitch), tiling.square(sums, point_pitch),
                                     some.channels.count * width);
      tiling.for_taps(job, chunk, [&](Int place, Int index) {
        copy_matrix(job.weights(kernel, some, index), {taps + place * pitch, width, 1},
                    some.channels.count, share.columns.count);
      });
      sums += some.channels.count * width;
    }
  });
  return is_finite;
}

}  // namespace

void winograd(const Threads& threads, const Convolution& call) {
  const Tiling tiling(call);
  const Job job(call, tiling.units, tiling.overhang);
  const bool keeps_weights = job.blocking.channels >= job.channels;
  std::atomic<bool> is_finite{true};
  job.make_target<std::optional<Share>>(
      threads, keeps_weights, [&](auto& packed, const Share& share, const Box& box) {
        if (!is_finite) return;
        const Region region = job.target_region(box, share, kLanes);
        const View out = job.target.reserve(region, workspace().target);
        const Box live = job.live_part(box);
        if (product(live.counts) && !convolve(job, tiling, share, live, out, packed))
          is_finite = false;
        job.target.write(region, out);
      });
  if (!is_finite) dense(threads, call);
}

void winograd_gradient(const Threads& threads, const Convolution& call) {
  const Tiling tiling(call);
  const Job job(call, tiling.units, tiling.overhang);
  require(!call.upsamples, "a gradient walks down");
  std::atomic<bool> is_finite{true};
  job.make_kernel(threads,
                  [&](const Share& share, const std::vector<Box>& boxes, const Array& kernel) {
                    Workspace& own = workspace();
                    const Int rows = product(tiling.chunks) * share.channels.count;
                    Product p{};
                    p.width = round_up(share.columns.count, kLanes);
                    const Int point_pitch = odd_pitch(rows * p.width);
                    p.result = own.sums.get(tiling.points * point_pitch);
                    p.result_rows = evenly_spaced(own.result_rows, rows, p.width);
                    if (boxes.empty()) clear(p.result, tiling.points * point_pitch);
                    for (const Box& box : boxes) {
                      add_tiles(job, tiling, share, box, p, point_pitch);
                      p.adds = true;
                    }
                    if (!unpack(kernel, job, tiling, share, p.result, point_pitch))
                      is_finite = false;
                  });
  if (!is_finite) dense_gradient(threads, call);
}

}  // namespace jaxpad
