// The kernel's gradient: the product of the coarse grid's channels with the fine grid's patches,
// summed over the pixels a chunk at a time.
#include <numeric>

#include "footprint.h"
#include "matrix.h"
#include "parallel.h"
#include "tile.h"

namespace jaxpad {
namespace {

constexpr Int kChunkWords = 128, kRowsPerTask = 43 * kTileRows, kColumnsPerTask = 256;
// With fewer tasks than this, the pixels are divided too, and the parts' sums added in order. The
// division follows from the shapes alone, so the result does not depend on the threads.
constexpr Int kEnoughTasks = 64, kPartsBudget = 512 * 1024;

template <class T>
class Gradient {
 public:
  Gradient(const Array& fine, const Array& coarse, const Pass& pass, const Weights& result)
      : fine_(fine),
        coarse_(coarse),
        pass_(pass),
        result_(static_cast<T*>(result.data)),
        layout_(result, fine, coarse),
        depthwise_(layout_.is_depthwise()) {
    check(pass, result, fine, coarse);
    groups_ = depthwise_ ? 1 : result.groups;  // All channels then go side by side, in one row.
    rows_ = layout_.targets, columns_ = channels_ = fine.inner / groups_;
    for (int axis = 0; axis < kRank; ++axis) {
      const Sweep& s = pass[axis];
      require(s.count == coarse.spatial[axis] && s.taps == result.window[axis],
              "the pass does not fit");
      combs_[axis] = {s.start, s.step, s.taps, s.tap_step}, columns_ *= s.taps;
    }
    paired_ = std::is_same_v<T, BFloat16> && has_pair_products();
    panel_ = depthwise_ ? columns_ : panel_width(columns_);
    task_rows_ = ceil_div(rows_, ceil_div(rows_, kRowsPerTask));
    task_panels_ = std::min(std::max<Int>(kColumnsPerTask * (rows_ < 32 ? 2 : 1) / panel_, 1),
                            ceil_div(columns_, panel_));
    tiles_ = groups_ * ceil_div(rows_, task_rows_) * ceil_div(columns_, task_panels_ * panel_);
    pixels_ = coarse.outer * coarse.positions();
    while (parts_ * tiles_ < kEnoughTasks && 2 * parts_ * tiles_ * tile_size() <= kPartsBudget &&
           4 * parts_ * kChunkWords <= pixels_) {
      parts_ *= 2;
    }
  }

  void run(const Threads& threads) const {
    Scratch shared;
    float* parts = parts_ > 1 ? shared.get(parts_ * tiles_ * tile_size()) : nullptr;
    // Neighbouring tasks read the same pixels.
    parallel<State>(threads, parts_ * tiles_, [&](State& state, Int task) {
      const Int part = task / tiles_;
      float* sums = parts ? parts + task * tile_size() : state.sums.get(tile_size());
      const Tile tile = tile_at(task % tiles_);
      clear(sums, tile_size());
      const Int begin = pixels_ / parts_ * part,
                end = part + 1 < parts_ ? begin + pixels_ / parts_ : pixels_;
      depthwise_ ? add_channels(tile, begin, end, sums)
                 : add_products(tile, begin, end, state, sums);
      if (!parts) write(tile, sums);
    });
    if (!parts) return;
    parallel_ranges<NoState>(threads, tiles_, parts_ * tiles_ * tile_size(),
                             [&](NoState, Int a, Int b) {
                               for (Int index = a; index < b; ++index) {
                                 float* sums = parts + index * tile_size();
                                 for (Int part = 1; part < parts_; ++part) {
                                   const float* more = sums + part * tiles_ * tile_size();
                                   for (Int i = 0; i < tile_size(); i += kLanes)
                                     store(sums + i, load(sums + i) + load(more + i));
                                 }
                                 write(tile_at(index), sums);
                               }
                             });
  }

 private:
  struct State {
    Scratch sums, left, right;
  };
  struct Panel {
    Int width;
    Footprint footprint;
  };
  // A part of the result. Its sums are stored panel by panel.
  struct Tile {
    Int group, row, rows;
    std::vector<Panel> panels;
  };

  Int panel_size() const { return task_rows_ * ceil_div(panel_, kLanes) * kLanes; }
  Int tile_size() const { return task_panels_ * panel_size(); }

  Tile tile_at(Int index) const {
    const Int ranges = ceil_div(columns_, task_panels_ * panel_),
              bands = ceil_div(rows_, task_rows_);
    const Int row = index / ranges % bands * task_rows_,
              first = index % ranges * task_panels_ * panel_;
    Tile tile{index / ranges / bands, row, std::min(task_rows_, rows_ - row), {}};
    for (Int begin = first; begin < std::min(first + task_panels_ * panel_, columns_);
         begin += panel_) {
      const Int end = std::min(begin + panel_, columns_);
      tile.panels.push_back({ceil_div(end - begin, kLanes) * kLanes,
                             {fine_, combs_, tile.group * channels_, channels_, begin, end}});
    }
    return tile;
  }

  // Calls `body(pixel, site)` for the coarse pixels from `begin` to `end`.
  template <class Body>
  JAXPAD_INLINE void for_pixels(Int begin, Int end, Body body) const {
    const Ints& n = coarse_.spatial;
    for (Int pixel = begin; pixel < end;) {
      const Int line = pixel / n[2], item = line / n[1] / n[0];
      Ints block{line / n[1] % n[0], line % n[1], pixel % n[2]};
      for (; block[2] < n[2] && pixel < end; ++block[2])
        body(pixel++, locate(fine_, combs_, item, block));
    }
  }

  void add_products(const Tile& tile, Int begin, Int end, State& state, float* sums) const {
    // An odd number of vectors keeps the lines of the left matrix from sharing cache sets.
    const Int chunk = kChunkWords << paired_, pitch = (ceil_div(tile.rows, kLanes) | 1) * kLanes;
    float* left = state.left.get(chunk * pitch);
    float* right = state.right.get(chunk * task_panels_ * panel_);
    clear(left, chunk * pitch), clear(right, chunk * task_panels_ * panel_);
    const T* coarse = coarse_.as<T>() + tile.group * rows_ + tile.row;
    Int rows[kTileRows], start = 0;
    std::iota(rows, rows + kTileRows, 0);

    Site sites[2 * kChunkWords];
    const auto locate_chunk = [&](Int first) {
      for_pixels(first, std::min(first + chunk, end),
                 [&](Int pixel, const Site& site) { sites[pixel - first] = site; });
    };
    locate_chunk(begin);

    for (Int first = begin; first < end; first += chunk) {
      const Int count = std::min(chunk, end - first);
      for (Int i = 0; i < count; ++i) {
        copy(left + i * pitch, coarse + (first + i) * coarse_.inner, tile.rows);
        float* lines = right;
        for (const Panel& panel : tile.panels) {
          panel.footprint.read(fine_.as<T>(), sites[i], lines + i * panel.width);
          lines += chunk * panel_;
        }
      }
      // The next chunk comes into the cache while this one is multiplied.
      const Int next = first + count, coming = std::min(chunk, end - next);
      const Int each = ceil_div(coming, ceil_div(tile.rows, kTileRows));
      locate_chunk(next);
      if (paired_) pair_lines(left, count, pitch);
      for (Int p = 0; p < Int(tile.panels.size()); ++p) {
        const Int width = tile.panels[p].width;
        float* lines = right + p * chunk * panel_;
        if (paired_) pair_lines(lines, count, width);
        for (Int row = 0, fetched = 0; row < tile.rows; row += kTileRows) {
          for (const Int stop = std::min(fetched + each, coming); fetched < stop; ++fetched) {
            tile.panels[p].footprint.prefetch(fine_.as<T>(), sites[fetched]);
            if (fetched % Int(tile.panels.size()) == p)
              prefetch(coarse + (next + fetched) * coarse_.inner, tile.rows);
          }
          const Rows terms{left + row,
                           {rows, std::min(kTileRows, tile.rows - row)},
                           {&start, 1},
                           ceil_div(count, 1 + paired_),
                           pitch};
          multiply(terms, lines, width / kLanes, paired_, true,
                   sums + p * panel_size() + row * width);
        }
      }
    }
  }

  void add_channels(const Tile& tile, Int begin, Int end, float* sums) const {
    const Footprint& footprint = tile.panels[0].footprint;
    const Int channels = channels_;
    Site sites[kChunkWords];
    for (Int first = begin; first < end; first += kChunkWords) {
      const Int count = std::min(kChunkWords, end - first);
      for_pixels(first, first + count,
                 [&](Int pixel, const Site& site) { sites[pixel - first] = site; });
      const T* coarse = coarse_.as<T>() + first * channels;
      for (const Footprint::Piece& piece : footprint.pieces()) {
        for_vector_groups(channels, [&](auto vectors, Int c, Int lanes) JAXPAD_ALWAYS {
          Vec totals[vectors] = {};
          for (Int i = 0; i < count; ++i) {
            const bool exists = sites[i].is_inside || footprint.exists(sites[i], piece);
            const T* tap = fine_.as<T>() + (exists ? sites[i].offset + piece.offset : 0);
            JAXPAD_UNROLL for (Int v = 0; v < vectors.value; ++v) {
              const Int at = c + v * kLanes;
              totals[v] += load(coarse + i * channels + at, lanes) *
                           (exists ? load(tap + at, lanes) : Vec{});
            }
          }
          JAXPAD_UNROLL for (Int v = 0; v < vectors.value; ++v) {
            float* sum = sums + piece.column + c + v * kLanes;
            store(sum, load(sum, lanes) + totals[v], lanes);
          }
        });
      }
    }
  }

  void write(const Tile& tile, const float* sums) const {
    const Int source_pitch = depthwise_ ? 1 : layout_.source_pitch;
    for (const Panel& panel : tile.panels) {
      for (const Footprint::Piece& piece : panel.footprint.pieces()) {
        T* to = result_ + layout_.offset(pass_, piece.point, {}) +
                tile.group * layout_.group_pitch + tile.row * layout_.target_pitch +
                piece.channel * source_pitch;
        copy_matrix(to, layout_.target_pitch, source_pitch, sums + piece.column, panel.width, 1,
                    tile.rows, piece.length);
      }
      sums += panel_size();
    }
  }

  Array fine_, coarse_;
  Pass pass_;
  T* result_;
  KernelLayout layout_;
  bool depthwise_, paired_;
  Combs combs_;
  Int groups_, channels_, rows_, columns_, pixels_;
  Int panel_, task_rows_, task_panels_, tiles_, parts_ = 1;
};

}  // namespace

void kernel_gradient(const Threads& threads, const Array& fine, const Array& coarse,
                     const Pass& pass, const Weights& result) {
  with_float_type(fine.type, [&](auto type) {
    Gradient<decltype(type)>(fine, coarse, pass, result).run(threads);
  });
}

}  // namespace jaxpad
