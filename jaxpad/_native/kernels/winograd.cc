// Convolution at stride 1 with fewer products, after Winograd, and Lavin and Gray (2016).
//
// A tile of 4 x 4 outputs of a 3 x 3 window reads 6 x 6 inputs. Inputs and weights both become 36
// points, each point is a matrix product over the channels, and the 36 sums become the 16 outputs:
// 36 products in place of 144. toom.h has the transforms.
//
// A window that is longer than its form is cut into chunks, each of which reads a later tile. An
// axis with the form (1, 1), as depth always is, is all chunks. With a dilation, tiles interleave.
//
// The transforms mix the pixels of a tile, and the taps of a window. So that no output shows what
// lies outside its window, the direct sum takes over for weights that were designed (designed.h),
// and for each result that is too small to be trusted beside the rest of its tile (toom.h).
// A form with two outputs needs less care: each is made from the inputs of its own window alone.
#include <cmath>

#include "dense.h"
#include "designed.h"
#include "toom.h"

namespace jaxpad {
namespace {

// On even data, a tile's largest point is about four times a pixel's largest result.
constexpr float kLeastPixel = 1.f / 64;

// A bound on the rounding of a sum over `tiles`, as a share of the largest point. A smaller result
// may be zero in truth, or have the other sign.
float rounding_over(Int tiles) { return 0x1p-18f * (1 + std::sqrt(float(tiles)) / 64); }

// For each point, a view with a pixel for each tile.
struct Tiles {
  Int items;
  Ints counts;
  View view;
  Int point_pitch;
};

class Tiling {
 public:
  Tiling(const Convolution& call, bool with_energy)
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
      outputs *= form.outputs;
      points *= form.outputs + form.taps - 1;
      overhang[a] = (chunks[a] * form.taps - w.size) * w.dilation;
    }
    points += with_energy;
    require(call.blocking.groups == 1, "a task has one group");
  }

  const Transforms transforms;
  Ints chunks, units, overhang;
  Int points = 1, outputs = 1;  // In a tile.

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

  // The output that `Scrutiny` gave this number.
  BlockInBox block(const Tiles& tiles, Int number) const {
    const auto next_digit = [&](Int base) { return std::exchange(number, number / base) % base; };
    BlockInBox block{};
    for (int a = kRank - 1; a >= 0; --a) block.at[a] = next_digit(forms_[a].outputs) * gaps_[a];
    for (int a = kRank - 1; a >= 0; --a) block.at[a] += corner(a, next_digit(tiles.counts[a]));
    block.item = number;
    return block;
  }

  // Squares of a chunk's taps, which lie `pitch` apart. Each has the next `width` floats.
  Squares squares(float* taps, Int pitch, float* points, Int point_pitch, Int width,
                  Int count) const {
    const List<Int> corners = evenly_spaced(workspace().corners, count, width);
    return {taps, corners, forms_[2].taps * pitch, pitch, points, point_pitch, width};
  }
  bool keeps_to_windows() const { return forms_[2].outputs == 2; }
  Int taps_in_chunk() const { return forms_[1].taps * forms_[2].taps; }

  // Calls `body(place, tap)` for each tap of a chunk that the window has: its place in the chunk,
  // and that in the job's list.
  template <class Body>
  void for_taps(Ints chunk, Body body) const {
    for_each_index({1, forms_[1].taps, forms_[2].taps}, [&](Ints at) {
      const Int h = chunk[1] * forms_[1].taps + at[1], w = chunk[2] * forms_[2].taps + at[2];
      if (h >= sizes_[1] || w >= sizes_[2]) return;
      body(at[1] * forms_[2].taps + at[2], (chunk[0] * sizes_[1] + h) * sizes_[2] + w);
    });
  }

 private:
  Int corner(int axis, Int tile) const {
    const Int gap = gaps_[axis], size = forms_[axis].outputs;
    return gap == 1 ? tile * size : tile / gap * gap * size + tile % gap;
  }

  std::array<Form, kRank> forms_;
  Ints sizes_, gaps_;
};

// What a thread holds from one task to the next.
struct Held {
  std::optional<Share> points, taps;  // The shares whose weights are packed, in the two ways.
  WeightTraits traits;
  std::vector<BlockInBox> doubts;
};

// The points of the inputs that a box reads.
Tiles read_tiles(const Job& job, const Tiling& tiling, const Share& share, const Box& box) {
  Workspace& own = workspace();
  const Region region = job.source_region(box, share, kLanes);
  const View pixels = job.source.read(region, own.source);
  const Tiles tiles = tiling.reserve(own.left, box, true, region.width);
  tiling.transforms.from_inputs(tiling.squares(pixels, tiles));
  return tiles;
}

// For the gradient: the points of a box's inputs or outputs. A fraction clears `are_whole`.
Tiles read_factor(const Job& job, const Tiling& tiling, const Share& share, const Box& box,
                  bool of_inputs, bool& are_whole) {
  Workspace& own = workspace();
  const Region region =
      of_inputs ? job.source_region(box, share, kLanes) : job.target_region(box, share, kLanes);
  const View pixels = (of_inputs ? job.source : job.target).read(region, own.source);
  are_whole = are_whole && is_whole(region, pixels);
  const Tiles tiles =
      tiling.reserve(of_inputs ? own.left : own.right, box, of_inputs, region.width);
  (of_inputs ? tiling.transforms.from_inputs_with_energy
             : tiling.transforms.from_outputs_with_energy)(tiling.squares(pixels, tiles));
  return tiles;
}

// Lays each point's weights out by panel, then by chunk, and then by channel.
void pack(float* to, Int point_pitch, const Job& job, const Tiling& tiling, const Share& share,
          WeightTraits& traits) {
  if (share.channels.first == 0) traits.restart(share.columns.count);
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
        tiling.for_taps(chunk, [&](Int place, Int tap) {
          float* lines = taps + place * pitch;
          const Matrix weights = job.weights(some, job.phases[0].taps[tap].index);
          fetch_rows(lines, width, weights, some.channels.count, some.columns.count);
          traits.look_at(lines, some.channels.count, column, width);
        });
        tiling.transforms.from_weights(
            tiling.squares(taps, pitch, to, point_pitch, some.channels.count * width, 1));
        to += some.channels.count * width;
      }
    });
  });
}

Int point_pitch_of(const Tiling& tiling, const Share& share) {
  return odd_pitch(product(tiling.chunks) * share.channels.count *
                   round_up(share.columns.count, kLanes));
}

// Null unless they were packed before. A float follows them. For the last channels, it says whether
// all the share's weights look learned.
float* packed_points(const Job& job, const Tiling& tiling, const Share& share) {
  return job.packed(share, tiling.points * point_pitch_of(tiling, share) + 1);
}

// Returns false, and leaves the sums unfinished, if the weights have turned out to be designed.
bool add_channels(const Job& job, const Tiling& tiling, const Share& share, const Box& box,
                  const Tiles& sums, Held& held) {
  Workspace& own = workspace();
  const Int channels = share.channels.count, terms = product(tiling.chunks) * channels;
  const Int point_pitch = point_pitch_of(tiling, share);
  float* const far = packed_points(job, tiling, share);
  float* const weights = far ? far : own.point_weights.get(tiling.points * point_pitch);
  if (!far && !(held.points == share)) {
    pack(weights, point_pitch, job, tiling, share, held.traits);
    job.look_past(share, own.ahead);
  }
  held.points = share;
  if (share.channels.end() == job.channels &&
      !(far ? far[tiling.points * point_pitch] != 0 : held.traits.are_learned())) {
    return false;
  }

  const Tiles in = read_tiles(job, tiling, share, box);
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
      p.ahead = far || own.ahead.is_done() ? nullptr : &own.ahead;
      p.next_panel = far ? terms * width : 0;
      p.result = sums.view.data + point * sums.point_pitch + column;
      multiply(p);
    });
  }
  return true;
}

void convolve(const Job& job, const Tiling& tiling, const Share& share, const Box& box,
              const View& out, Held& held) {
  Workspace& own = workspace();
  const Tiles sums = tiling.reserve(own.sums, box, false, round_up(share.columns.count, kLanes));
  bool are_learned = true;
  job.for_channels(share, [&](const Share& some) {
    are_learned = add_channels(job, tiling, some, box, sums, held);
  });
  if (!are_learned) return sum_blocks(job, share, box, nullptr, out, held.taps);

  Squares outputs = tiling.squares(out, sums);
  outputs.bias = job.bias(share);
  own.doubts.clear();
  // Where outputs keep to their windows, so must the doubt: a causal layer relies on that.
  tiling.transforms.to_outputs(outputs,
                               {tiling.keeps_to_windows() ? 0 : kLeastPixel, 0, own.doubts});
  held.doubts.clear();
  for (const Int number : own.doubts) {
    const auto [item, at] = tiling.block(sums, number);
    const Ints room = job.wanted_blocks(box.items.first + item) - box.first;
    if (at[0] < room[0] && at[1] < room[1] && at[2] < room[2]) held.doubts.push_back({item, at});
  }
  if (!held.doubts.empty()) sum_blocks(job, share, box, &held.doubts, out, held.taps);
}

// Each point of `sums` has a row for each chunk and channel.
void add_tiles(const Job& job, const Tiling& tiling, const Share& share, const Box& box, Product p,
               Int point_pitch, bool& are_whole) {
  Workspace& own = workspace();
  const Tiles in = read_factor(job, tiling, share, box, true, are_whole);
  const Tiles out = read_factor(job, tiling, share, box, false, are_whole);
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

// Returns the rows that are in doubt.
std::vector<WeightRow> unpack(const Array& kernel, const Job& job, const Tiling& tiling,
                              const Share& share, float* sums, Int point_pitch, float rounding) {
  Workspace& own = workspace();
  const Int width = round_up(share.columns.count, kLanes), pitch = odd_pitch(kLanes * width);
  const Int places = tiling.taps_in_chunk();
  float* taps = own.spare.get(places * pitch);
  std::vector<WeightRow> doubts;
  for_each_index(tiling.chunks, [&](Ints chunk) {
    for (Int c = 0; c < share.channels.count; c += kLanes) {
      Share some = share;
      some.channels = {share.channels.first + c, std::min(kLanes, share.channels.count - c)};
      own.doubts.clear();
      tiling.transforms.to_weights(
          tiling.squares(taps, pitch, sums, point_pitch, width, some.channels.count),
          {kLeastPixel, rounding, own.doubts});
      tiling.for_taps(chunk, [&](Int place, Int tap) {
        copy_matrix(job.weights(kernel, some, job.phases[0].taps[tap].index),
                    {taps + place * pitch, width, 1}, some.channels.count, share.columns.count);
        for (const Int number : own.doubts) {
          if (number % places == place) doubts.push_back({tap, c + number / places});
        }
      });
      sums += some.channels.count * width;
    }
  });
  return doubts;
}

void make_share(const Job& job, const Tiling& tiling, const Share& share,
                const std::vector<Box>& boxes, const Array& kernel) {
  Workspace& own = workspace();
  const Int rows = product(tiling.chunks) * share.channels.count;
  Product p{};
  p.width = round_up(share.columns.count, kLanes);
  const Int point_pitch = odd_pitch(rows * p.width);
  p.result = own.sums.get(tiling.points * point_pitch);
  p.result_rows = evenly_spaced(own.result_rows, rows, p.width);
  bool are_whole = true;
  Int pixels = 0;
  for (const Box& box : boxes) {
    add_tiles(job, tiling, share, box, p, point_pitch, are_whole);
    p.adds = true;
    pixels += box.items.count * product(box.counts);
  }
  if (are_whole) return sum_rows(job, share, boxes, nullptr, kernel);
  const float rounding = rounding_over(pixels / tiling.outputs);
  const std::vector<WeightRow> doubts =
      unpack(kernel, job, tiling, share, p.result, point_pitch, rounding);
  if (!doubts.empty()) sum_rows(job, share, boxes, &doubts, kernel);
}

}  // namespace

void winograd(const Threads& threads, const Convolution& call) {
  const Tiling tiling(call, false);
  const Job job(call, false, tiling.units, tiling.overhang);
  const bool keeps_weights = call.packed || job.blocking.channels >= job.channels;
  job.make_target<Held>(
      threads, keeps_weights, [&](Held& held, const Share& share, const Box& box) {
        job.fill(box, share, [&](const Box& live, const View& out, const Finish&) {
          convolve(job, tiling, share, live, out, held);
        });
      });
}

void winograd_pack(const Threads& threads, const Convolution& call) {
  const Tiling tiling(call, false);
  const Job job(call, false, tiling.units, tiling.overhang);
  job.make_packed(threads, [&](const Share& share) {
    WeightTraits traits;
    job.for_channels(share, [&](const Share& some) {
      float* points = packed_points(job, tiling, some);
      const Int point_pitch = point_pitch_of(tiling, some);
      pack(points, point_pitch, job, tiling, some, traits);
      points[tiling.points * point_pitch] = traits.are_learned();
    });
  });
}

void winograd_gradient(const Threads& threads, const Convolution& call) {
  const Tiling tiling(call, true);
  const Job job(call, false, tiling.units, tiling.overhang);
  require(!call.upsamples, "a gradient walks down");
  job.make_kernel(threads,
                  [&](const Share& share, const std::vector<Box>& boxes, const Array& kernel) {
                    make_share(job, tiling, share, boxes, kernel);
                  });
}

}  // namespace jaxpad
