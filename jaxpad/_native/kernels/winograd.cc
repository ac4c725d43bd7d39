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

// For each point, a view with a pixel for each tile.
struct Tiles {
  Int items;
  Ints counts;
  View view;
  Int point_pitch;
};

class Tiling {
 public:
  explicit Tiling(const Convolution& call)
      : transforms(transforms_for(call.height, call.width)),
        forms_{Form{1, 1}, call.height, call.width} {
    for (int a = 0; a < kRank; ++a) {
      const Window& w = call.windows[a];
      const Form form = forms_[a];
      for (Int n : {w.size, w.dilation}) require_small(n, 1);
      require(w.stride == 1, "Winograd's forms need a stride of 1");
      sizes_[a] = w.size;
      gaps_[a] = w.dilation;
      chunks[a] = ceil_div(w.size, form.taps);
      require(chunks[a] == 1 || form.taps == form.outputs, "a chunk must be as long as a tile");
      units[a] = form.outputs > 1 ? form.outputs * w.dilation : 1;
      points *= form.outputs + form.taps - 1;
      overhang[a] = (chunks[a] * form.taps - w.size) * w.dilation;
    }
    require(call.blocking.groups == 1, "a task has one group");
  }

  const Transforms transforms;
  Ints chunks, units, overhang;
  Int points = 1;

  // The tiles of a box's outputs, or of its inputs, which go on for the later chunks.
  Tiles reserve(Scratch& scratch, const Box& box, bool of_inputs, Int width) const {
    Ints n;
    for (int a = 0; a < kRank; ++a) {
      n[a] = box.counts[a] / forms_[a].outputs + of_inputs * (chunks[a] - 1) * gaps_[a];
    }
    const Int item_pitch = product(n) * width,
              point_pitch = odd_pitch(box.items.count * item_pitch);
    const View view{scratch.get(points * point_pitch),
                    item_pitch,
                    {n[1] * n[2] * width, n[2] * width, width},
                    true};
    return {box.items.count, n, view, point_pitch};
  }

  // How many tiles further on a chunk reads.
  Ints lag(Ints chunk) const {
    return {chunk[0] * gaps_[0], chunk[1] * gaps_[1], chunk[2] * gaps_[2]};
  }

  // The tiles of a view, in row-major order, and their points.
  Squares squares(const View& pixels, const Tiles& tiles) const {
    const auto corner = [&](int a, Int tile) {
      const Int gap = gaps_[a], size = forms_[a].outputs;
      return gap == 1 ? tile * size : tile / gap * gap * size + tile % gap;
    };
    std::vector<Int>& corners = workspace().corners;
    corners.clear();
    for (Int item = 0; item < tiles.items; ++item) {
      for_each_index(tiles.counts, [&](Ints at) {
        corners.push_back(item * pixels.item_pitch +
                          pixels.offset({at[0], corner(1, at[1]), corner(2, at[2])}));
      });
    }
    return {
        pixels.data,     list_of(corners),  gaps_[1] * pixels.pitch[1], gaps_[2] * pixels.pitch[2],
        tiles.view.data, tiles.point_pitch, tiles.view.pitch[2]};
  }

  // One square, of a chunk's taps, which lie `pitch` apart.
  Squares square(float* taps, Int pitch, float* points, Int point_pitch, Int width) const {
    static constexpr Int kCorner = 0;
    return {taps, {&kCorner, 1}, forms_[2].taps * pitch, pitch, points, point_pitch, width};
  }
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

Tiles read_tiles(const Job& job, const Tiling& tiling, const Share& share, const Box& box,
                 bool of_inputs) {
  Workspace& own = workspace();
  const Region region =
      of_inputs ? job.source_region(box, share, kLanes) : job.target_region(box, share, kLanes);
  const View pixels = (of_inputs ? job.source : job.target).read(region, own.source);
  const Tiles tiles =
      tiling.reserve(of_inputs ? own.left : own.right, box, of_inputs, region.width);
  (of_inputs ? tiling.transforms.from_inputs
             : tiling.transforms.from_outputs)(tiling.squares(pixels, tiles));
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
        tiling.transforms.from_weights(
            tiling.square(taps, pitch, to, point_pitch, some.channels.count * width));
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
  Product p{};
  p.rows = in.view.list(own.rows, box.items.count, sums.counts, {1, 1, 1});
  p.left_step = 1;
  p.result_rows = evenly_spaced(own.result_rows, p.rows.size, sums.view.pitch[2]);
  p.adds = share.channels.first > 0;
  for (Int point = 0; point < tiling.points; ++point) {
    for_panels(share.columns.count, [&](Int column, Int width) {
      if (std::exchange(p.right_step, width) != width) {
        own.segments.clear();
        Int line = 0;
        for_each_index(tiling.chunks, [&](Ints chunk) {
          append(own.segments,
                 {in.view.offset(tiling.lag(chunk)), line++ * channels * width, channels}, 1,
                 width);
        });
      }
      p.segments = list_of(own.segments);
      p.left = in.view.data + point * in.point_pitch;
      p.right = weights + point * point_pitch + column * terms;
      p.width = width;
      p.result = sums.view.data + point * sums.point_pitch + column;
      multiply(p);
    });
  }
}

// Returns whether the outputs are finite.
bool convolve(const Job& job, const Tiling& tiling, const Share& share, const Box& box,
              const View& out, std::optional<Share>& packed) {
  const Tiles sums =
      tiling.reserve(workspace().sums, box, false, round_up(share.columns.count, kLanes));
  job.for_channels(share,
                   [&](const Share& some) { add_channels(job, tiling, some, box, sums, packed); });
  Squares outputs = tiling.squares(out, sums);
  outputs.bias = job.bias(share);
  return tiling.transforms.to_outputs(outputs);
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
  const Ints count = out.counts;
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
      is_finite &= tiling.transforms.to_weights(
          tiling.square(taps, pitch, sums, point_pitch, some.channels.count * width));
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
