// The three convolutions for few channels in a group, with vectors along the rows.
#include "parallel.h"
#include "planes.h"
#include "tile.h"

namespace jaxpad {
namespace {

constexpr Int kBoxWords = 32 * 1024;
// The kernel's gradient is summed in parts that follow from the shapes, and not from the threads.
constexpr Int kEnoughTasks = 64, kPartsBudget = 512 * 1024;
constexpr Int kDotRows = 4, kDotTerms = kRegisters == 32 ? 6 : 2;

struct Term {
  Int source, weights;  // The offsets of a plane's first entry, and of its weight for each target.
};

// Divides both grids into boxes, and lists the terms of each phase of the target.
class Boxes {
 public:
  Boxes(const Array& source, const Weights& kernel, const Geometry& geometry, const Array& target)
      : layout(kernel, source, target),
        links_(link(kernel, geometry, target)),
        box_(choose_box()),
        sources(source, geometry.channels_first, layout.sources, per_axis(&Links::source_stride),
                with_margins(box_)),
        targets(target, geometry.channels_first, layout.targets, per_axis(&Links::target_stride),
                with_margins(box_)),
        count(source.outer),
        terms(targets.size() / targets.pitch() / layout.targets) {
    for (int axis = 0; axis < kRank; ++axis) count *= ceil_div(links_[axis].blocks, box_[axis]);
    const Int taps = kernel.window[0] * kernel.window[1] * kernel.window[2];
    for_each_index(kernel.window, [&](Ints tap) {
      const Int place = flatten(tap, kernel.window);
      add_terms(tap, geometry.is_mirrored ? taps - 1 - place : place);
    });
  }

  struct Box {
    Int item;
    Ints counts, source_origin, source_counts, target_origin;
  };

  Box at(Int index) const {
    Box box;
    for (int axis = kRank - 1; axis >= 0; --axis) {
      const Links& links = links_[axis];
      const Int boxes = ceil_div(links.blocks, box_[axis]), first = index % boxes * box_[axis];
      box.counts[axis] = std::min(box_[axis], links.blocks - first), index /= boxes;
      box.source_origin[axis] = links.start + first * links.source_stride;
      box.target_origin[axis] = first * links.target_stride;
    }
    box.item = index, box.source_counts = with_margins(box.counts);
    return box;
  }

  // Calls `body(packed, stored)` for every weight. Packed, they are (group, tap, source, target).
  template <class Body>
  void for_weights(const Weights& kernel, Body body) const {
    const Int taps = kernel.window[0] * kernel.window[1] * kernel.window[2];
    Int packed = 0;
    for_each_index({kernel.groups, taps, layout.sources}, [&](Ints i) {
      const Int first =
          i[0] * layout.group_pitch + i[1] * layout.pitch[2] + i[2] * layout.source_pitch;
      for (Int t = 0; t < layout.targets; ++t) body(packed++, first + t * layout.target_pitch);
    });
  }

  const KernelLayout layout;

 private:
  static std::array<Links, kRank> link(const Weights& kernel, const Geometry& g,
                                       const Array& target) {
    std::array<Links, kRank> links;
    for (int a = 0; a < kRank; ++a)
      links[a] = {g.windows[a], kernel.window[a], g.upsamples, target.spatial[a]};
    return links;
  }

  // `place` is that of the tap in the kernel.
  void add_terms(Ints tap, Int place) {
    Ints target_phase, source_phase, shift;
    for (int axis = 0; axis < kRank; ++axis) {
      const Links::Link& link = links_[axis].all[tap[axis]];
      target_phase[axis] = link.target_phase;
      source_phase[axis] = link.source_phase;
      shift[axis] = link.shift;
    }
    const Int first = sources.plane(source_phase) + sources.offset(shift);
    std::vector<Term>& own = terms[flatten(target_phase, per_axis(&Links::target_stride))];
    for (Int i = 0; i < layout.sources; ++i) {
      own.push_back({first + i * sources.pitch(), (place * layout.sources + i) * layout.targets});
    }
  }

  Ints per_axis(Int Links::* field) const {
    return {links_[0].*field, links_[1].*field, links_[2].*field};
  }

  Ints with_margins(Ints n) const {
    return {n[0] + links_[0].margin, n[1] + links_[1].margin, n[2] + links_[2].margin};
  }

  // Rows are as long as can be, once every axis has enough blocks to be worth its margin.
  Ints choose_box() const {
    double source_planes = layout.sources, target_planes = layout.targets;
    Ints box;
    for (int axis = 0; axis < kRank; ++axis) {
      source_planes *= links_[axis].source_stride, target_planes *= links_[axis].target_stride;
      box[axis] = std::min(links_[axis].blocks, std::min<Int>(6 * links_[axis].margin + 1, 16));
    }
    const double blocks = std::clamp(kBoxWords / (source_planes + target_planes), 256.0, 4096.0);
    for (int axis = kRank - 1; axis >= 0; --axis) {
      const Int most = std::max<Int>(blocks / box[(axis + 1) % 3] / box[(axis + 2) % 3], box[axis]);
      box[axis] = ceil_div(links_[axis].blocks, ceil_div(links_[axis].blocks, most));
    }
    return box;
  }

  const std::array<Links, kRank> links_;
  const Ints box_;

 public:
  const Planes sources, targets;
  Int count;
  std::vector<std::vector<Term>> terms;
};

struct State {
  Scratch mixed;
  float *sources = nullptr, *targets = nullptr;

  void prepare(const Boxes& boxes, Int spare = 0) {
    if (sources) return;
    const Int size = boxes.sources.size() + boxes.targets.size() + spare;
    sources = memory_.get(size), targets = sources + boxes.sources.size();
    clear(sources, size);
  }

 private:
  Scratch memory_;
};

template <int kRows>
void weigh(const float* sources, const std::vector<Term>& terms, const float* weights,
           float* targets, Int pitch) {
  Vec sums[kRows][kTileVectors] = {};
  for (const Term& term : terms) {
    Vec line[kTileVectors];
    JAXPAD_UNROLL for (int v = 0; v < kTileVectors; ++v) line[v] =
        load(sources + term.source + v * kLanes);
    JAXPAD_UNROLL for (int r = 0; r < kRows; ++r) {
      JAXPAD_UNROLL for (int v = 0; v < kTileVectors; ++v) sums[r][v] +=
          weights[term.weights + r] * line[v];
    }
  }
  JAXPAD_UNROLL for (int r = 0; r < kRows; ++r) {
    JAXPAD_UNROLL for (int v = 0; v < kTileVectors; ++v)
        store(targets + r * pitch + v * kLanes, sums[r][v]);
  }
}

// Between the rows of a box lie entries of no block. `exists` is 1 at the others.
template <int kRows>
void add_dots(const float* sources, List<Term> terms, const float* targets, Int pitch,
              const float* exists, Int span, float* result) {
  Vec sums[kDotTerms][kRows] = {};
  const float* planes[kDotTerms];
  JAXPAD_UNROLL for (int t = 0; t < kDotTerms; ++t) planes[t] =
      sources + terms[std::min<Int>(t, terms.size - 1)].source;
  for (Int i = 0; i < span; i += kLanes) {
    const Mask lanes = equal(load(exists + i), splat(1));
    Vec column[kRows];
    JAXPAD_UNROLL for (int r = 0; r < kRows; ++r) column[r] =
        select(lanes, load(targets + r * pitch + i), Vec{});
    JAXPAD_UNROLL for (int t = 0; t < kDotTerms; ++t) {
      const Vec value = select(lanes, load(planes[t] + i), Vec{});
      JAXPAD_UNROLL for (int r = 0; r < kRows; ++r) sums[t][r] += value * column[r];
    }
  }
  JAXPAD_UNROLL for (int t = 0; t < kDotTerms; ++t) {
    if (t == terms.size) break;
    JAXPAD_UNROLL for (int r = 0; r < kRows; ++r) result[terms[t].weights + r] +=
        sum_lanes(sums[t][r]);
  }
}

template <class T>
void correlate_as(const Threads& threads, const Boxes& boxes, const Weights& kernel, Int work) {
  std::vector<float> weights(kernel.size());
  boxes.for_weights(kernel, [&](Int packed, Int stored) {
    weights[packed] = to_float(static_cast<T*>(kernel.data)[stored]);
  });
  const Int rows = boxes.layout.targets, pitch = boxes.targets.pitch();
  const Int tile_rows = ceil_div(rows, ceil_div(rows, kTileRows));
  parallel_ranges<State>(
      threads, kernel.groups * boxes.count, work, [&](State& state, Int begin, Int end) {
        state.prepare(boxes);
        for (Int task = begin; task < end; ++task) {
          const Int group = task / boxes.count;
          const Boxes::Box box = boxes.at(task % boxes.count);
          const float* own = &weights[group * (kernel.size() / kernel.groups)];
          boxes.sources.read<T>(state.sources, state.mixed, box.item, group * boxes.layout.sources,
                                box.source_origin, box.source_counts);
          for (Int i = 0, span = boxes.targets.span(box.counts); i < span;
               i += kTileVectors * kLanes) {
            float* targets = state.targets + i;
            for (const std::vector<Term>& terms : boxes.terms) {
              for (Int row = 0; row < rows; row += tile_rows) {
                with_constant<kTileRows>(std::min(tile_rows, rows - row),
                                         [&](auto count) JAXPAD_ALWAYS {
                                           weigh<count>(state.sources + i, terms, own + row,
                                                        targets + row * pitch, pitch);
                                         });
              }
              targets += rows * pitch;
            }
          }
          boxes.targets.write<T>(state.targets, state.mixed, box.item, group * rows,
                                 box.target_origin, box.counts);
        }
      });
}

template <class T>
void add_gradient(const Boxes& boxes, Int group, const Boxes::Box& box, State& state, float* sums) {
  const Int rows = boxes.layout.targets, pitch = boxes.targets.pitch(),
            span = boxes.targets.span(box.counts);
  state.prepare(boxes, pitch);
  boxes.sources.read<T>(state.sources, state.mixed, box.item, group * boxes.layout.sources,
                        box.source_origin, box.source_counts);
  boxes.targets.read<T>(state.targets, state.mixed, box.item, group * rows, box.target_origin,
                        box.counts);
  float* exists = state.targets + boxes.targets.size();
  clear(exists, span);
  for_each_index({box.counts[0], box.counts[1], 1}, [&](Ints i) {
    float* row = exists + boxes.targets.offset(i);
    for_vectors(box.counts[2],
                [&](Int at, Int lanes) JAXPAD_ALWAYS { store(row + at, splat(1), lanes); });
  });
  const std::vector<Term>& terms = boxes.terms[0];
  for (Int row = 0; row < rows; row += kDotRows) {
    for (Int t = 0, all = terms.size(); t < all; t += kDotTerms) {
      with_constant<kDotRows>(rows - row, [&](auto count) JAXPAD_ALWAYS {
        add_dots<count>(state.sources, {&terms[t], std::min(kDotTerms, all - t)},
                        state.targets + row * pitch, pitch, exists, span, sums + row);
      });
    }
  }
}

template <class T>
void gradient_as(const Threads& threads, const Boxes& boxes, const Weights& result) {
  const Int size = result.size(),
            wanted = std::min(ceil_div(kEnoughTasks, result.groups), kPartsBudget / size);
  const Int parts = std::clamp<Int>(wanted, 1, boxes.count);
  std::vector<float> sums(parts * size);
  parallel<State>(threads, parts * result.groups, [&](State& state, Int task) {
    const Int part = task / result.groups, group = task % result.groups,
              each = size / result.groups;
    std::vector<float> own(each);  // Neighbouring tasks would share cache lines.
    for (Int i = boxes.count * part / parts; i < boxes.count * (part + 1) / parts; ++i) {
      add_gradient<T>(boxes, group, boxes.at(i), state, own.data());
    }
    copy(&sums[task * each], own.data(), each);
  });
  for (Int part = 1; part < parts; ++part) {
    for (Int i = 0; i < size; ++i) sums[i] += sums[part * size + i];
  }
  boxes.for_weights(result, [&](Int packed, Int stored) {
    copy(static_cast<T*>(result.data) + stored, &sums[packed], 1);
  });
}

}  // namespace

void narrow_correlate(const Threads& threads, const Array& x, const Weights& kernel,
                      const Geometry& geometry, const Array& y) {
  const Boxes boxes(x, kernel, geometry, y);
  const Int work =
      (x.size() + y.size()) * (1 + std::min<Int>(boxes.terms[0].size() / kLanes, 1024));
  with_float_type(x.type,
                  [&](auto type) { correlate_as<decltype(type)>(threads, boxes, kernel, work); });
}

void narrow_kernel_gradient(const Threads& threads, const Array& fine, const Array& coarse,
                            const Geometry& geometry, const Weights& result) {
  require(!geometry.upsamples, "the gradient goes from the fine grid to the coarse one");
  const Boxes boxes(fine, result, geometry, coarse);
  with_float_type(fine.type,
                  [&](auto type) { gradient_as<decltype(type)>(threads, boxes, result); });
}

}  // namespace jaxpad
