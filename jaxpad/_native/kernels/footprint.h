// Where the columns of a matrix product lie in a grid, and in the kernel.
#pragma once

#include <vector>

#include "kernels.h"
#include "simd.h"

namespace jaxpad {

// Block b covers the positions first + b * stride + p * spacing, for each p below `points`.
struct Comb {
  Int first, stride, points, spacing;
};
using Combs = std::array<Comb, kRank>;

// Where a block starts in a grid. Some of its points may be outside.
struct Site {
  Int offset;
  Ints origin;
  bool is_inside;
};

JAXPAD_INLINE Site locate(const Array& grid, const Combs& combs, Int item, Ints block) {
  Site site{item, {}, true};
  JAXPAD_UNROLL for (int axis = 0; axis < kRank; ++axis) {
    const Comb& comb = combs[axis];
    const Int origin = site.origin[axis] = comb.first + block[axis] * comb.stride;
    site.is_inside &= origin >= 0 && origin + (comb.points - 1) * comb.spacing < grid.spatial[axis];
    site.offset = site.offset * grid.spatial[axis] + origin;
  }
  site.offset *= grid.inner;
  return site;
}

// Some of the columns, which run over a block's points and then over `channels` channels.
class Footprint {
 public:
  struct Piece {
    Int column, length, offset, channel;
    Ints point, shift;
  };

  Footprint(const Array& grid, const Combs& combs, Int first_channel, Int channels, Int begin,
            Int end)
      : spatial_(grid.spatial) {
    for (Int column = begin; column < end; column += pieces_.back().length) {
      const Int channel = column % channels;
      Piece piece{column - begin, std::min(channels - channel, end - column), 0, channel, {}, {}};
      for (Int axis = kRank - 1, rest = column / channels, pitch = grid.inner; axis >= 0; --axis) {
        piece.point[axis] = rest % combs[axis].points, rest /= combs[axis].points;
        piece.shift[axis] = piece.point[axis] * combs[axis].spacing;
        piece.offset += piece.shift[axis] * pitch, pitch *= grid.spatial[axis];
      }
      piece.offset += first_channel + channel;
      pieces_.push_back(piece);
      const bool continues =
          !joined_.empty() && joined_.back().offset + joined_.back().length == piece.offset;
      continues ? void(joined_.back().length += piece.length) : joined_.push_back(piece);
    }
  }

  // One piece for each point.
  const std::vector<Piece>& pieces() const { return pieces_; }

  JAXPAD_INLINE bool exists(const Site& site, const Piece& piece) const {
    bool inside = true;
    JAXPAD_UNROLL for (int axis = 0; axis < kRank; ++axis) {
      inside &=
          std::uint64_t(site.origin[axis] + piece.shift[axis]) < std::uint64_t(spatial_[axis]);
    }
    return inside;
  }

  // Points outside the grid read as zero.
  template <class T>
  JAXPAD_INLINE void read(const T* grid, const Site& site, float* columns) const {
    for (const Piece& piece : site.is_inside ? joined_ : pieces_) {
      if (site.is_inside || exists(site, piece)) {
        copy(columns + piece.column, grid + (site.offset + piece.offset), piece.length);
      } else {
        clear(columns + piece.column, piece.length);
      }
    }
  }

  template <class T>
  JAXPAD_INLINE void prefetch(const T* grid, const Site& site) const {
    if (!site.is_inside) return;
    for (const Piece& piece : joined_)
      jaxpad::prefetch(grid + site.offset + piece.offset, piece.length);
  }

  template <class T>
  JAXPAD_INLINE void write(const float* columns, const Site& site, T* grid) const {
    for (const Piece& piece : site.is_inside ? joined_ : pieces_) {
      if (site.is_inside || exists(site, piece)) {
        copy(grid + (site.offset + piece.offset), columns + piece.column, piece.length);
      }
    }
  }

 private:
  Ints spatial_;
  std::vector<Piece> pieces_, joined_;
};

// How the kernel lies in memory, for a pass from `source` to `target`.
struct KernelLayout {
  Int sources, targets;  // The channels of one group.
  Int source_pitch, target_pitch, group_pitch;
  Ints pitch;

  KernelLayout(const Weights& kernel, const Array& source, const Array& target) {
    require(kernel.groups > 0 && kernel.across % kernel.groups == 0, "the groups are uneven");
    group_pitch = kernel.across / kernel.groups;
    sources = kernel.source_is_last ? group_pitch : kernel.within;
    targets = kernel.source_is_last ? kernel.within : group_pitch;
    source_pitch = kernel.source_is_last ? 1 : kernel.across;
    target_pitch = kernel.source_is_last ? kernel.across : 1;
    pitch[2] = kernel.within * kernel.across;
    pitch[1] = pitch[2] * kernel.window[2], pitch[0] = pitch[1] * kernel.window[1];
    require(source.inner == sources * kernel.groups && target.inner == targets * kernel.groups &&
                source.outer == target.outer && source.type == kernel.type &&
                target.type == kernel.type,
            "the grids and the kernel do not fit together");
  }

  bool is_depthwise() const { return sources == 1 && targets == 1 && pitch[2] > 1; }

  Int offset(const Pass& pass, Ints tap, Ints phase) const {
    Int total = 0;
    for (int axis = 0; axis < kRank; ++axis) {
      const Sweep& s = pass[axis];
      total += pitch[axis] *
               (s.kernel_first + tap[axis] * s.kernel_tap_step + phase[axis] * s.kernel_phase_step);
    }
    return total;
  }
};

// Every tap must lie in the kernel, and no offset, even outside a grid, may overflow.
inline void check(const Pass& pass, const Weights& kernel, const Array& source,
                  const Array& target) {
  double reach = double(source.outer) * std::max(source.inner, target.inner);
  for (int axis = 0; axis < kRank; ++axis) {
    const Sweep& s = pass[axis];
    for (Int n : {s.count, s.step, s.taps, s.tap_step, s.stride, s.phases, s.phase_step})
      require_small(n, 1);
    for (Int n : {s.start, s.first, s.kernel_first, s.kernel_tap_step, s.kernel_phase_step})
      require_small(n);
    const Int by_taps = (s.taps - 1) * s.kernel_tap_step,
              by_phases = (s.phases - 1) * s.kernel_phase_step;
    for (Int corner : {Int{0}, by_taps, by_phases, by_taps + by_phases}) {
      require(-s.kernel_first <= corner && corner < kernel.window[axis] - s.kernel_first,
              "a tap is outside the kernel");
    }
    require(s.taps * s.phases <= kernel.window[axis], "a pass has more taps than the kernel");
    reach *= double(s.count) * std::max(s.step, s.stride) + double(s.taps) * s.tap_step +
             double(s.phases) * s.phase_step + std::abs(s.start) + std::abs(s.first) +
             source.spatial[axis] + target.spatial[axis];
  }
  require(reach < 0x1p62, "a pass is too large");
}

constexpr Int flatten(Ints index, Ints counts) {
  return (index[0] * counts[1] + index[1]) * counts[2] + index[2];
}

template <class Body>
JAXPAD_INLINE void for_each_index(Ints counts, Body body) {
  for (Int d = 0; d < counts[0]; ++d) {
    for (Int h = 0; h < counts[1]; ++h) {
      for (Int w = 0; w < counts[2]; ++w) body(Ints{d, h, w});
    }
  }
}

}  // namespace jaxpad
