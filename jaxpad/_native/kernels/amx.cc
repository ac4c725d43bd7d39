// The product of pairs on the matrix unit, which makes 32 rows by 32 columns at a time.
//
// It needs both sides evenly spaced, so their terms are first gathered, and padded with zeros.
#include "amx.h"

#include "kernels.h"
#include "matrix.h"
#include "workspace.h"

namespace jaxpad {
namespace {

constexpr Int kBlock = 2 * kSide;

// Lays the right side out by block of columns, and then by term.
void gather_lines(float* to, const Product& p, Int terms) {
  for (Int column = 0; column < p.width; column += kBlock, to += terms * kBlock) {
    const Int width = std::min(kBlock, p.width - column);
    float* line = to;
    for (const Segment& segment : p.segments) {
      const float* from = p.right + segment.right + column;
      for (Int k = 0; k < segment.length; ++k, line += kBlock) {
        copy(line, from + k * p.right_step, width);
        clear(line + width, kBlock - width);
      }
    }
    clear(line, to + terms * kBlock - line);
  }
}

void gather_rows(float* to, Int pitch, const Product& p, List<Int> rows) {
  for (Int row = 0, count; row < rows.size; row += count) {
    // In a gradient, neighbouring rows are neighbours in memory, and are turned together.
    count = 1;
    while (row + count < rows.size && rows[row + count] == rows[row] + count) ++count;
    float* next = to + row * pitch;
    for (const Segment& segment : p.segments) {
      const float* from = p.left + rows[row] + segment.left;
      if (count == 1 && p.left_step == 1) {
        copy(next, from, segment.length);
      } else {
        copy_matrix({next, pitch, 1}, {const_cast<float*>(from), 1, p.left_step}, count,
                    segment.length);
      }
      next += segment.length;
    }
  }
}

void multiply_block(MatrixUnit& unit, const float* rows, Int pitch, const float* lines, Int terms,
                    float* sums) {
  unit.zero<0>();
  unit.zero<1>();
  unit.zero<2>();
  unit.zero<3>();
  for (Int k = 0; k < terms; k += kSide) {
    unit.load<4>(rows + k, pitch);
    unit.load<6>(lines + k * kBlock, kBlock);
    unit.add_product<0, 4, 6>();
    unit.load<7>(lines + k * kBlock + kSide, kBlock);
    unit.add_product<1, 4, 7>();
    unit.load<5>(rows + kSide * pitch + k, pitch);
    unit.add_product<2, 5, 6>();
    unit.add_product<3, 5, 7>();
  }
  unit.store<0>(sums, kBlock);
  unit.store<1>(sums + kSide, kBlock);
  unit.store<2>(sums + kSide * kBlock, kBlock);
  unit.store<3>(sums + kSide * kBlock + kSide, kBlock);
}

}  // namespace

bool has_matrix_unit() { return MatrixUnit::kIsReal && MatrixUnit::is_usable(); }

void multiply_on_matrix_unit(const Product& p) {
  require(MatrixUnit::is_usable(), "there is no matrix unit");
  Int terms = 0;
  for (const Segment& segment : p.segments) terms += segment.length;
  terms = round_up(terms, kSide);
  const Int pitch = terms | kSide;  // An odd number of cache lines.
  float* lines = workspace().right.get(terms * round_up(p.width, kBlock));
  float* rows = workspace().left.get(kBlock * pitch);
  gather_lines(lines, p, terms);
  clear(rows, kBlock * pitch);

  MatrixUnit unit;
  alignas(64) float sums[kBlock * kBlock];
  for (Int first = 0; first < p.rows.size; first += kBlock) {
    const Int count = std::min(kBlock, p.rows.size - first);
    gather_rows(rows, pitch, p, {&p.rows[first], count});
    for (Int column = 0; column < p.width; column += kBlock) {
      multiply_block(unit, rows, pitch, lines + column * terms, terms, sums);
      for (Int row = 0; row < count; ++row) {
        float* result = p.result + p.result_rows[first + row];
        const float* addend = p.adds ? result : p.bias;
        for (Int i = column; i < std::min(column + kBlock, p.width); i += kLanes) {
          const Vec sum = load(sums + row * kBlock + i - column);
          store(result + i, addend ? sum + load(addend + i) : sum);
        }
      }
    }
  }
}

}  // namespace jaxpad
