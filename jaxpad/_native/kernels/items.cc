// Ragged batches: each item gets tables of its own, and goes through the dense kernel.
#include <numeric>
#include <vector>

#include "kernels.h"
#include "parallel.h"

namespace jaxpad {
namespace {

enum class Use { kSum, kTransposedSum, kMaximum };

class OwnTable {
 public:
  Table make(List<Range> ranges, TapSteps steps, Int length, Use use) {
    for (Int n : {steps.position, steps.number, length}) require_small(n, 0);
    const bool turns = use == Use::kTransposedSum;
    const Int rows = turns ? length : ranges.size;
    const auto for_taps = [&](auto body) {
      for (Int output = 0; output < ranges.size; ++output) {
        const Range& r = ranges[output];
        require(r.taps <= 0 || (r.taps <= length && r.first >= 0 &&
                                r.first + (r.taps - 1) * steps.position < length),
                "a tap is outside the input");
        for (Int t = 0; t < r.taps; ++t) {
          const Int position = r.first + t * steps.position;
          turns
              ? body(position, output, 1.f / r.value)
              : body(output, position, use == Use::kSum ? 1.f : float(r.value + t * steps.number));
        }
      }
    };
    // A counting sort by row. Filling moves each start on to the row's end.
    Int taps = 0;
    ends_.assign(rows + 2, 0);
    for_taps([&](Int row, Int, float) {
      ++ends_[row + 2], require(++taps < 1 << 30, "a table is too large");
    });
    std::partial_sum(ends_.begin(), ends_.end(), ends_.begin());
    positions_.resize(taps), weights_.resize(taps), divisors_.assign(rows, 1);
    for_taps([&](Int row, Int position, float weight) {
      const Int i = ends_[row + 1]++;
      positions_[i] = position, weights_[i] = weight;
    });
    for (Int row = 0; use == Use::kSum && row < rows; ++row) divisors_[row] = ranges[row].value;
    return {{ends_.data(), rows + 1},
            {positions_.data(), taps},
            {weights_.data(), taps},
            {divisors_.data(), rows},
            0,
            0,
            1,
            0};
  }

 private:
  std::vector<std::int32_t> ends_, positions_;
  std::vector<float> weights_, divisors_;
};

Array item_of(Array a, Int item, Int items) {
  require(a.outer % items == 0 && a.type != Type::kOther, "an array does not fit the ranges");
  const Int bytes = a.type == Type::kUInt8 ? 1 : a.type == Type::kBFloat16 ? 2 : 4;
  a.outer /= items;
  a.data = a.as<char>() + item * a.size() * bytes;
  return a;
}

// Calls `body(threads, item, tables)`. An item's ranges list one axis after the other.
template <class Body>
void for_items(const Threads& threads, const Array& ranges, const AllSteps& steps,
               const Array& input, const Array& output, Use use, Body body) {
  const Ints n = output.spatial;
  require(
      ranges.type == Type::kInt32 && ranges.inner == 3 && ranges.positions() == n[0] + n[1] + n[2],
      "the ranges do not fit the output");
  using State = std::array<OwnTable, kRank>;
  const Threads alone{1, {}};
  parallel_ranges<State>(
      threads, ranges.outer, input.size() + output.size(), [&](State& state, Int a, Int b) {
        for (Int item = a; item < b; ++item) {
          const Range* own = ranges.as<Range>() + item * ranges.positions();
          Tables tables;
          for (int axis = 0; axis < kRank; own += n[axis++]) {
            tables[axis] = state[axis].make({own, n[axis]}, steps[axis], input.spatial[axis], use);
          }
          body(ranges.outer < 4 * threads.count ? threads : alone, item, tables);
        }
      });
}

}  // namespace

void item_stencil(const Threads& threads, const Array& ranges, const Array& x,
                  const AllSteps& steps, bool transposed, const Array& y) {
  const auto body = [&](const Threads& some, Int item, const Tables& tables) {
    stencil(some, item_of(x, item, ranges.outer), tables, item_of(y, item, ranges.outer));
  };
  transposed ? for_items(threads, ranges, steps, y, x, Use::kTransposedSum, body)
             : for_items(threads, ranges, steps, x, y, Use::kSum, body);
}

void item_max(const Threads& threads, const Array& ranges, const Array& x, const AllSteps& steps,
              Int no_tap, const Array& y, const Array* numbers) {
  for_items(threads, ranges, steps, x, y, Use::kMaximum,
            [&](const Threads& some, Int item, const Tables& tables) {
              const Array own = numbers ? item_of(*numbers, item, ranges.outer) : Array{};
              window_max(some, item_of(x, item, ranges.outer), tables,
                         item_of(y, item, ranges.outer), numbers ? &own : nullptr, no_tap);
            });
}

}  // namespace jaxpad
