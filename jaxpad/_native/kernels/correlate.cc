// Transposed convolution and its input gradient. In each pass, a block of outputs is the product
// of the taps that it reads with a matrix. No patches go through memory.
#include "matrix.h"
#include "parallel.h"
#include "slab.h"
#include "tile.h"

namespace jaxpad {
namespace {

// In words. A task's weights and its slab share the second-level cache.
constexpr Int kWeightsBudget = 128 * 1024, kSlabBudget = 48 * 1024;
constexpr Int kTaskProducts = 16 << 20;

// One pass, divided into tasks: by group, then by a range of columns, then by a box of blocks.
struct Job {
  Pass pass;
  Combs combs;
  Ints taps, box, boxes;
  Int terms, columns, panel, columns_per_task, items_per_box;
  Int column_ranges, all_boxes, first_task;
};

template <class T>
class Correlation {
 public:
  Correlation(const Array& x, const Weights& kernel, List<Pass> passes, const Array& y)
      : x_(x), y_(y), kernel_(static_cast<const T*>(kernel.data)), layout_(kernel, x, y) {
    const bool depthwise = layout_.is_depthwise();  // All channels then go side by side.
    groups_ = depthwise ? 1 : kernel.groups;
    sources_ = x.inner / groups_, targets_ = y.inner / groups_;
    paired_ = std::is_same_v<T, BFloat16> && !depthwise && sources_ > 1 && has_pair_products();
    width_ = sources_ + (paired_ ? sources_ % 2 : 0);
    for (const Pass& pass : passes) {
      check(pass, kernel, x, y);
      jobs_.push_back(plan(pass));
      tasks_ += groups_ * jobs_.back().column_ranges * jobs_.back().all_boxes;
    }
  }

  void run(const Threads& threads) const {
    parallel<State>(threads, tasks_, [&](State& state, Int task) {
      const Job& job = *std::find_if(jobs_.rbegin(), jobs_.rend(),
                                     [&](const Job& j) { return j.first_task <= task; });
      const Int index = (task - job.first_task) / job.all_boxes, group = index / job.column_ranges;
      if (state.packed != job.first_task + index * job.all_boxes) {
        state.packed = job.first_task + index * job.all_boxes;
        const Int begin = index % job.column_ranges * job.columns_per_task;
        const Int end = std::min(begin + job.columns_per_task, job.columns);
        layout_.is_depthwise() ? pack_depthwise(job, state) : pack(job, group, begin, end, state);
      }
      stage(job, group, box_at(job, task - state.packed), state);
      layout_.is_depthwise() ? scale_channels(state) : multiply_panels(job, state);
    });
  }

 private:
  struct Panel {
    const float* weights;
    Int vectors;
    Footprint footprint;
  };
  // A thread keeps its packed weights for as long as its tasks need the same ones.
  struct State {
    Int packed = -1;
    Scratch weights;
    std::vector<Panel> panels;
    Slab slab;
    std::vector<Int> rows, taps;
    std::vector<Site> sites;
  };

  Job plan(const Pass& pass) const {
    Job job{};
    job.pass = pass, job.first_task = tasks_, job.terms = width_, job.columns = targets_;
    Int pixels_read = 1;
    for (int axis = 0; axis < kRank; ++axis) {
      const Sweep& s = pass[axis];
      job.combs[axis] = {s.first, s.stride, s.phases, s.phase_step};
      job.taps[axis] = s.taps, job.terms *= s.taps, job.columns *= s.phases;
      pixels_read *= std::min(s.step, s.taps);
    }
    job.panel = layout_.is_depthwise() ? job.columns : panel_width(job.columns);
    const Int panels = ceil_div(job.columns, job.panel);
    job.column_ranges =
        ceil_div(panels, std::max<Int>(kWeightsBudget / (words(job.terms) * job.panel), 1));
    job.columns_per_task = ceil_div(panels, job.column_ranges) * job.panel;
    job.column_ranges = ceil_div(job.columns, job.columns_per_task);

    const Int products = job.terms * job.columns_per_task / (layout_.is_depthwise() ? sources_ : 1);
    Int blocks = std::min(kTaskProducts / products, kSlabBudget / (words(width_) * pixels_read));
    blocks = std::clamp<Int>(blocks, 8 * kTileRows, 1024);
    const auto share = [&](Int count, Int most) {  // The most even box of at most `most`.
      const Int size = ceil_div(count, ceil_div(count, std::max<Int>(most, 1)));
      return blocks /= size, size;
    };
    job.all_boxes = 1;
    for (int axis = kRank - 1; axis >= 0; --axis) {
      const bool has_rows = axis == 2 && pass[1].count >= 4 && pass[1].taps > pass[1].step;
      job.box[axis] = share(pass[axis].count, has_rows ? std::max<Int>(blocks / 4, 32) : blocks);
      job.all_boxes *= job.boxes[axis] = ceil_div(pass[axis].count, job.box[axis]);
    }
    job.items_per_box = share(x_.outer, blocks);
    job.all_boxes *= ceil_div(x_.outer, job.items_per_box);
    return job;
  }

  Int words(Int elements) const { return paired_ ? elements / 2 : elements; }

  Box box_at(const Job& job, Int index) const {
    Box box;
    for (int axis = kRank - 1; axis >= 0; --axis) {
      box.first[axis] = index % job.boxes[axis] * job.box[axis], index /= job.boxes[axis];
      box.counts[axis] = std::min(job.box[axis], job.pass[axis].count - box.first[axis]);
    }
    box.item = index * job.items_per_box;
    box.items = std::min(job.items_per_box, x_.outer - box.item);
    return box;
  }

  void pack(const Job& job, Int group, Int begin, Int end, State& state) const {
    // Pairing halves a panel in place, so only the last one needs the room of floats.
    float* to = state.weights.get(words(job.terms) * job.columns_per_task +
                                  job.terms * job.panel * paired_);
    state.panels.clear();
    for (Int column = begin; column < end; column += job.panel) {
      const Int stop = std::min(column + job.panel, end), vectors = ceil_div(stop - column, kLanes);
      const Int pitch = vectors * kLanes;
      state.panels.push_back(
          {to, vectors, {y_, job.combs, group * targets_, targets_, column, stop}});
      if (stop - column < pitch || width_ > sources_) clear(to, job.terms * pitch);
      float* lines = to;
      for_each_index(job.taps, [&](Ints tap) {
        for (const Footprint::Piece& piece : state.panels.back().footprint.pieces()) {
          const T* from = kernel_ + layout_.offset(job.pass, tap, piece.point) +
                          group * layout_.group_pitch + piece.channel * layout_.target_pitch;
          copy_matrix(lines + piece.column, pitch, 1, from, layout_.source_pitch,
                      layout_.target_pitch, sources_, piece.length);
        }
        lines += width_ * pitch;
      });
      if (paired_) pair_lines(to, job.terms, pitch);
      to += words(job.terms) * pitch;
    }
  }

  void pack_depthwise(const Job& job, State& state) const {
    float* to = state.weights.get(job.terms / width_ * job.columns);
    state.panels.assign(1, {to, 0, {y_, job.combs, 0, targets_, 0, job.columns}});
    for (const Footprint::Piece& piece : state.panels[0].footprint.pieces()) {
      for_each_index(job.taps, [&](Ints tap) {
        copy(to, kernel_ + layout_.offset(job.pass, tap, piece.point), width_);
        to += width_;
      });
    }
  }

  void stage(const Job& job, Int group, const Box& box, State& state) const {
    Slab& slab = state.slab;
    paired_ ? slab.fill<T, T>(x_, job.pass, box, group * sources_, sources_, width_)
            : slab.fill<float, T>(x_, job.pass, box, group * sources_, sources_, width_);
    const Int blocks = box.items * box.counts[0] * box.counts[1] * box.counts[2];
    state.rows.resize(blocks), state.sites.resize(blocks);
    for (Int item = 0, i = 0; item < box.items; ++item) {
      for_each_index(box.counts, [&](Ints index) {
        const Ints block{box.first[0] + index[0], box.first[1] + index[1], box.first[2] + index[2]};
        state.rows[i] = slab.block(item, index) >> paired_;
        state.sites[i++] = locate(y_, job.combs, box.item + item, block);
      });
    }
    // Taps that lie side by side make one segment of a row.
    const bool joins = slab.has_adjacent_taps() && !layout_.is_depthwise();
    state.taps.clear();
    for_each_index({job.taps[0], job.taps[1], joins ? 1 : job.taps[2]},
                   [&](Ints tap) { state.taps.push_back(words(slab.tap(tap))); });
  }

  void multiply_panels(const Job& job, const State& state) const {
    const Int blocks = state.rows.size(), segments = state.taps.size();
    Rows left{
        state.slab.words(), {}, {state.taps.data(), segments}, words(job.terms) / segments, 1};
    alignas(Vec) float tile[kTileRows * kTileVectors * kLanes];
    for (const Panel& panel : state.panels) {
      for (Int row = 0; row < blocks; row += kTileRows) {
        left.rows = {&state.rows[row], std::min(kTileRows, blocks - row)};
        multiply(left, panel.weights, panel.vectors, paired_, false, tile);
        for (Int r = 0; r < left.rows.size; ++r) {
          panel.footprint.write(tile + r * panel.vectors * kLanes, state.sites[row + r],
                                y_.as<T>());
        }
      }
    }
  }

  void scale_channels(const State& state) const {
    const Panel& panel = state.panels[0];
    const List<Int> taps{state.taps.data(), Int(state.taps.size())};
    const Int channels = width_;
    for (Int block = 0; block < Int(state.rows.size()); ++block) {
      const Site& site = state.sites[block];
      const float *from = state.slab.words() + state.rows[block], *weights = panel.weights;
      for (const Footprint::Piece& piece : panel.footprint.pieces()) {
        if (site.is_inside || panel.footprint.exists(site, piece)) {
          T* to = y_.as<T>() + (site.offset + piece.offset);
          for_vector_groups(channels, [&](auto count, Int c, Int lanes) JAXPAD_ALWAYS {
            Vec sums[count] = {};
            for (Int t = 0; t < taps.size; ++t) {
              JAXPAD_UNROLL for (Int v = 0; v < count.value; ++v) {
                const Int at = c + v * kLanes;
                sums[v] +=
                    load(from + taps[t] + at, lanes) * load(weights + t * channels + at, lanes);
              }
            }
            JAXPAD_UNROLL for (Int v = 0; v < count.value; ++v)
                store(to + c + v * kLanes, sums[v], lanes);
          });
        }
        weights += taps.size * channels;
      }
    }
  }

  Array x_, y_;
  const T* kernel_;
  KernelLayout layout_;
  Int groups_, sources_, targets_;
  bool paired_;
  Int width_;  // The elements of a staged pixel.
  std::vector<Job> jobs_;
  Int tasks_ = 0;
};

}  // namespace

void correlate(const Threads& threads, const Array& x, const Weights& kernel, List<Pass> passes,
               bool has_gaps, const Array& y) {
  with_float_type(x.type, [&](auto type) {
    using T = decltype(type);
    const Correlation<T> correlation(x, kernel, passes, y);
    parallel_ranges<NoState>(threads, has_gaps * y.size(), y.size(),
                             [&](NoState, Int a, Int b) { clear(y.as<T>() + a, b - a); });
    correlation.run(threads);
  });
}

}  // namespace jaxpad
