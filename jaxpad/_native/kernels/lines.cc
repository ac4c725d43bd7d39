#include "lines.h"

namespace jaxpad {
namespace {

constexpr Int kBlockElements = 4096, kShortLine = 6 * kLanes;

// Returns the most taps in a row.
Int check(const Table& table, Int length, Int count) {
  const Int rows = table.divisors.size;
  for (Int number : {table.head, table.block, table.advance}) require_small(number, 0);
  require_small(table.repeats, 1);
  require(table.ends.size == rows + 1 && table.weights.size == table.positions.size &&
              table.head + table.block <= rows && (table.block > 0 || table.repeats == 1),
          "a table's parts do not fit together");
  require(rows + (table.repeats - 1) * table.block == count, "a table does not fit the output");
  Int most = 0;
  for (Int row = 0; row < rows; ++row) {
    const Int begin = table.ends[row], end = table.ends[row + 1];
    require(0 <= begin && begin <= end && end <= table.positions.size, "a row leaves its table");
    const bool repeats = table.head <= row && row < table.head + table.block;
    const Int limit = length - (repeats ? (table.repeats - 1) * table.advance : 0);
    for (Int i = begin; i < end; ++i) {
      require(0 <= table.positions[i] && table.positions[i] < limit, "a tap is outside the input");
    }
    most = std::max(most, end - begin);
  }
  return most;
}

bool continues(const Table& table, Int row) {
  const Int before = table.ends[row - 1], own = table.ends[row], taps = own - before;
  if (table.ends[row + 1] - own != taps || table.divisors[row] != table.divisors[row - 1]) {
    return false;
  }
  for (Int t = 0; t < taps; ++t) {
    if (table.positions[own + t] - 1 != table.positions[before + t]) return false;
    if (table.weights[own + t] != table.weights[before + t]) return false;
  }
  return true;
}

void plan_runs(const Table& table, Int begin, Int end, Int inner, Block& block) {
  block.taps.reserve(table.ends[end] - table.ends[begin]);  // The runs point into it.
  for (Int row = begin; row < end; ++row) {
    if (row > begin && continues(table, row)) {
      block.runs.back().length += inner;
      continue;
    }
    const List<Tap> taps{block.taps.data() + block.taps.size(),
                         table.ends[row + 1] - table.ends[row]};
    for (Int i = table.ends[row]; i < table.ends[row + 1]; ++i) {
      block.taps.push_back({table.positions[i] * inner - block.low, table.weights[i]});
    }
    block.runs.push_back({(row - begin) * inner, inner, taps, table.divisors[row]});
  }
}

// Each read serves the lanes whose next tap lies within two vectors of the lowest one.
void plan_shuffles(const Table& table, Int begin, Int inner, Block& block) {
  for (Int start = 0; start < block.length; start += kLanes) {
    Int next[kLanes] = {}, end[kLanes] = {}, channel[kLanes] = {};
    Shuffle shuffle{splat(1), splat(-1), {}};
    for (Int lane = 0; lane < std::min(kLanes, block.length - start); ++lane) {
      const Int row = begin + (start + lane) / inner;
      next[lane] = table.ends[row], end[lane] = table.ends[row + 1];
      channel[lane] = (start + lane) % inner - block.low;
      shuffle.divisor[lane] = table.divisors[row];
      if (next[lane] < end[lane]) shuffle.first_weight[lane] = table.weights[next[lane]];
    }
    const Int none = block.high + 2 * kLanes;
    for (;; ++shuffle.reads.size) {
      Int offsets[kLanes];
      for (Int lane = 0; lane < kLanes; ++lane) {
        const bool is_left = next[lane] < end[lane];
        offsets[lane] = is_left ? table.positions[next[lane]] * inner + channel[lane] : none;
      }
      Read read{};
      if ((read.offset = *std::min_element(offsets, offsets + kLanes)) == none) break;
      Vec served{};
      for (Int lane = 0; lane < kLanes; ++lane) {
        if (offsets[lane] - read.offset >= 2 * kLanes) continue;
        read.index[lane] = offsets[lane] - read.offset, served[lane] = 1;
        read.weight[lane] = table.weights[next[lane]++];
        read.needs_second |= read.index[lane] >= kLanes;
      }
      read.lanes = equal(served, splat(1));
      block.reads.push_back(read);
    }
    block.shuffles.push_back(shuffle);
  }
  const Read* reads = block.reads.data();
  for (Shuffle& shuffle : block.shuffles) shuffle.reads.data = reads, reads += shuffle.reads.size;
}

// `uses` is how often the block will run: shuffles take a while to plan.
Block plan_block(const Table& table, Int begin, Int end, Int inner, Int uses) {
  Block block{};
  block.length = (end - begin) * inner, block.only_copies = true;
  if (table.ends[begin] < table.ends[end]) {
    const auto [low, high] = std::minmax_element(&table.positions[table.ends[begin]],
                                                 table.positions.data + table.ends[end]);
    block.low = *low * inner, block.high = (*high + Int{1}) * inner;
  }
  for (Int row = begin; row < end; ++row) {
    const Int taps = table.ends[row + 1] - table.ends[row];
    const bool is_copy = taps == 1 && table.weights[table.ends[row]] == 1;
    block.only_copies &= (taps == 0 || is_copy) && table.divisors[row] == 1;
  }
  plan_runs(table, begin, end, inner, block);
  const bool has_short_runs = Int(block.runs.size()) * 2 * kLanes > block.length;
  if (inner <= kLanes / 2 && has_short_runs && uses >= 8) {
    block.runs.clear();
    plan_shuffles(table, begin, inner, block);
  }
  return block;
}

}  // namespace

Lines::Lines(const Array& x, const Tables& tables, const Array& y, Weighing weighing)
    : x_(x), y_(y), tables_(tables), weighing_(weighing) {
  require(x.outer == y.outer && x.inner == y.inner && x.type == y.type,
          "the input and the output do not fit together");
  Ints most;
  for (int axis = 0; axis < kRank; ++axis) {
    most[axis] = check(tables[axis], x.spatial[axis], y.spatial[axis]);
  }
  most_rows_ = most[0] * most[1], most_taps_ = most[2];
  work_ = x.size() + y.size() * (1 + std::min<Int>(most_rows_ + most_taps_, 1024) / 4);

  const Table& width = tables[2];
  const Int tail = width.head + width.block;
  add_blocks(0, width.head, 0, 1);
  add_blocks(width.head, tail, width.head, width.repeats);
  add_blocks(tail, width.divisors.size, width.head + width.block * width.repeats, 1);
  std::sort(places_.begin(), places_.end(), [](Place a, Place b) { return a.start < b.start; });

  const bool shuffles =
      std::any_of(blocks_.begin(), blocks_.end(), [](const Block& b) { return b.runs.empty(); });
  const bool is_short = std::max(x.spatial[2], y.spatial[2]) * x.inner <= kShortLine;
  bundles_ = shuffles || is_short ? x.outer / kBundle : 0;
}

void Lines::add_blocks(Int begin, Int end, Int first_output, Int repeats) {
  const Table& width = tables_[2];
  const Int inner = x_.inner, lines = y_.outer * y_.spatial[0] * y_.spatial[1];
  // Neighbouring blocks both read the taps between them, so a block is several windows wide.
  const Int inputs = std::max(kBlockElements / inner, 4 * most_taps_);
  const Int rows = std::max<Int>(inputs / ceil_div(x_.spatial[2], y_.spatial[2]), 1);
  for (Int row = begin; row < end; row += rows) {
    for (Int repeat = 0; repeat < repeats; ++repeat) {
      const Int output = first_output + row - begin + repeat * width.block;
      places_.push_back({Int(blocks_.size()), output * inner, repeat * width.advance * inner});
    }
    blocks_.push_back(plan_block(width, row, std::min(row + rows, end), inner, lines * repeats));
  }
}

}  // namespace jaxpad
