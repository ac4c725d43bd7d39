// Steps on grids that no convolution is making, such as a norm's map and its activation.
//
// A row is as many pixels as fill whole vectors. With 3 channels and 4 lanes, it is 4 pixels:
//     (a0 a1 a2 b0) (b1 b2 c0 c1) (c2 d0 d1 d2),   and a line is laid along it 4 times.
#include <numeric>

#include "kernels.h"
#include "parallel.h"
#include "steps.h"

namespace jaxpad {

void pointwise(const Threads& threads, const Program& program, const Array& y) {
  const std::vector<Array>&grids = program.grids, &lines = program.lines;
  const Int count = grids.size(), operand_count = count + lines.size();
  const Steps steps(read_steps(program.table, operand_count), count, lines.size());
  require(y.type == Type::kFloat32, "the result must be float32");
  for (const Array& grid : grids)
    require(grid.type == y.type && grid.size() == y.size(), "a grid does not fit");
  for (const Array& line : lines) {
    require(line.type == y.type && line.positions() == 1 &&
                (line.outer == 1 || line.outer == y.outer) &&
                (line.inner == 1 || line.inner == y.inner),
            "a line does not fit");
  }
  const Int width = std::lcm(y.inner, kLanes), length = y.size() / y.outer;
  const Int each = round_up(kTaskElements / 2, 8 * width), parts = ceil_div(length, each);

  parallel_ranges<NoState>(threads, y.outer * parts, 2 * y.size(), [&](NoState, Int task, Int end) {
    float* rows = workspace().spare.get(operand_count * width);
    Pixels operands[kMostValues];
    for (Int filled = -1; task < end; ++task) {
      const Int run = task / parts, first = run * length + task % parts * each;
      for (Int i = count; filled != run && i < operand_count; ++i) {
        const Array& line = lines[i - count];
        operands[i] = {rows + i * width, 0};
        fill_line(operands[i].data, width, line.as<float>() + run % line.outer * line.inner,
                  line.inner);
      }
      filled = run;
      const Int size = std::min(each, (run + 1) * length - first), rest = size % width;
      for (Int i = 0; i < count; ++i) operands[i] = {grids[i].as<float>() + first, width};
      steps.run(operands, {y.as<float>() + first, width}, size / width, width);
      if (!rest) continue;
      for (Int i = 0; i < count; ++i) {
        fill_line(rows + i * width, width, operands[i].data + size - rest, rest);
        operands[i].data = rows + i * width;
      }
      steps.run(operands, {rows, width}, 1, width);
      copy(y.as<float>() + first + size - rest, rows, rest);
    }
  });
}

}  // namespace jaxpad
