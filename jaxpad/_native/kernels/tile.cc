#include "tile.h"

#include <utility>

namespace jaxpad {
namespace {

template <int kRows, int kVectors, bool kPaired>
void tile(const Rows& left, const float* panel, bool add, float* result) {
  Vec sums[kRows][kVectors] = {};
  const float* rows[kRows];
  JAXPAD_UNROLL for (int r = 0; r < kRows; ++r) rows[r] = left.words + left.rows[r];
  const Int step = left.step, span = left.length * step;
  for (const Int start : left.segments) {
    for (Int k = start; k != start + span; k += step, panel += kVectors * kLanes) {
      Vec line[kVectors];
      JAXPAD_UNROLL for (int v = 0; v < kVectors; ++v) line[v] = load(panel + v * kLanes);
      JAXPAD_UNROLL for (int r = 0; r < kRows; ++r) {
        const Vec term = splat(rows[r][k]);
        JAXPAD_UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[r][v] =
              kPaired ? add_pair_products(sums[r][v], term, line[v]) : sums[r][v] + term * line[v];
        }
      }
    }
  }
  JAXPAD_UNROLL for (int r = 0; r < kRows; ++r) {
    JAXPAD_UNROLL for (int v = 0; v < kVectors; ++v, result += kLanes) {
      store(result, add ? load(result) + sums[r][v] : sums[r][v]);
    }
  }
}

template <int... kShapes>
constexpr auto all_tiles(std::integer_sequence<int, kShapes...>) {
  return std::array{
      tile<kShapes / 2 / kTileVectors + 1, kShapes / 2 % kTileVectors + 1, kShapes % 2>...};
}

}  // namespace

void multiply(const Rows& left, const float* panel, Int vectors, bool paired, bool add,
              float* result) {
  static constexpr auto kTiles =
      all_tiles(std::make_integer_sequence<int, 2 * kTileRows * kTileVectors>());
  kTiles[((left.rows.size - 1) * kTileVectors + vectors - 1) * 2 + paired](left, panel, add,
                                                                           result);
}

void pair_lines(float* lines, Int count, Int width) {
  for (Int line = 0; line < count; line += 2) {
    for (Int i = 0; i < width; i += kLanes) {
      const Vec even = load(lines + line * width + i);
      const Vec odd = line + 1 < count ? load(lines + (line + 1) * width + i) : Vec{};
      store(lines + line / 2 * width + i, Vec(BitVec(even) >> 16 | BitVec(odd)));
    }
  }
}

}  // namespace jaxpad
