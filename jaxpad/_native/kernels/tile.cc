#include "tile.h"

#include <utility>

namespace jaxpad {
namespace {

// Each row needs a pointer, and past ten they leave the general registers. With NEON, it also needs
// a register for its next terms.
constexpr Int most_rows(Int vectors) {
  return std::min<Int>((kRegisters - vectors - 1) / (vectors + kIsNeon), 10);
}

// Adds `term(r)` times the line onto each row r.
template <bool kPaired, int kRows, int kVectors, class Term>
JAXPAD_INLINE void add_line(Vec (&sums)[kRows][kVectors], const float* right, Term term) {
  Vec line[kVectors];
  JAXPAD_UNROLL
  for (int v = 0; v < kVectors; ++v) line[v] = in_register(load(right + v * kLanes));
  JAXPAD_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const Vec factor = splat(term(r));
    JAXPAD_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      sums[r][v] =
          kPaired ? add_pair_products(sums[r][v], factor, line[v]) : sums[r][v] + factor * line[v];
    }
  }
}

template <int kRows, int kVectors, bool kPaired>
void tile(const Product& p, Int row, Int column, Int ahead) {
  Vec sums[kRows][kVectors] = {};
  const Int left_step = p.left_step, right_step = p.right_step;
  const float* rows[kRows];
  JAXPAD_UNROLL
  for (int r = 0; r < kRows; ++r) rows[r] = p.left + p.rows[row + r];
  for (const Segment& segment : p.segments) {
    if (p.ahead) p.ahead->advance();
    const float* right = p.right + segment.right + column;
    const Int end = segment.left + segment.length * left_step;
    Int k = segment.left;
    if constexpr (kIsNeon && !kPaired) {  // One load gives a row its next four terms.
      for (; left_step == 1 && k + kLanes <= end; k += kLanes) {
        Vec terms[kRows];
        JAXPAD_UNROLL
        for (int r = 0; r < kRows; ++r) terms[r] = in_register(load(rows[r] + k));
        JAXPAD_UNROLL
        for (int lane = 0; lane < kLanes; ++lane, advance(right, right_step))
          add_line<false>(sums, right, [&](int r) JAXPAD_ALWAYS { return terms[r][lane]; });
      }
    }
    for (; k != end; k += left_step, right += right_step) {
      if constexpr (kVectors > 2) __builtin_prefetch(right + ahead, 0, 2);
      add_line<kPaired>(sums, right, [&](int r) JAXPAD_ALWAYS { return rows[r][k]; });
    }
  }
  float* const results = p.result + column;
  const Int* const offsets = p.result_rows.data + row;
  const float* const bias = p.bias ? p.bias + column : nullptr;
  const bool adds = p.adds;
  JAXPAD_UNROLL
  for (int r = 0; r < kRows; ++r) {
    if (const float* addend = adds ? results + offsets[r] : bias) {
      JAXPAD_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] += load(addend + v * kLanes);
    }
  }
  p.finish.shifted(column, column).apply(sums, [&](int r) { return offsets[r]; });
  JAXPAD_UNROLL
  for (int r = 0; r < kRows; ++r) {
    float* result = results + offsets[r];
    JAXPAD_UNROLL
    for (int v = 0; v < kVectors; ++v) store(result + v * kLanes, sums[r][v]);
  }
}

// One panel, in tiles of nearly equal height.
template <int kVectors, bool kPaired, int... kRows>
void panel(const Product& p, Int column, std::integer_sequence<int, kRows...>) {
  static constexpr std::array kTiles = {tile<kRows + 1, kVectors, kPaired>...};
  constexpr Int kMost = kTiles.size();
  // Each tile asks the cache for one vector of each line of the next panel.
  for (Int row = 0, rows, turn = 0; row < p.rows.size; row += rows, ++turn) {
    const Int left = p.rows.size - row;
    rows = left >= 2 * kMost ? kMost : left > kMost ? ceil_div(left, 2) : left;
    kTiles[rows - 1](p, row, column, p.next_panel + turn % kVectors * kLanes);
  }
}

}  // namespace

void multiply(const Product& p) {
  if (p.on_matrix_unit) return multiply_on_matrix_unit(p);
  const Int width = p.width <= kTileVectors * kLanes ? p.width : panel_width(p.width);
  for (Int column = 0; column < p.width; column += width) {
    with_constant<kTileVectors>(std::min(width, p.width - column) / kLanes, [&](auto vectors) {
      constexpr auto kRows = std::make_integer_sequence<int, most_rows(vectors)>();
      p.paired ? panel<vectors, true>(p, column, kRows) : panel<vectors, false>(p, column, kRows);
    });
  }
}

void append(std::vector<Segment>& segments, Segment next, Int left_step, Int right_step) {
  if (!segments.empty()) {
    Segment& last = segments.back();
    if (next.left == last.left + last.length * left_step &&
        next.right == last.right + last.length * right_step) {
      last.length += next.length;
      return;
    }
  }
  segments.push_back(next);
}

void pair_up(float* words, Int distance, Int count) {
  for_vectors(count, [&](Int i, Int lanes) {
    const BitVec low = BitVec(load(words + i, lanes)) >> 16;
    store(words + i, Vec(low | BitVec(load(words + i + distance, lanes))), lanes);
  });
}

}  // namespace jaxpad
