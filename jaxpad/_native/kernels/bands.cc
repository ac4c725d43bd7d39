// Resampling a picture by weights that come with the call.
//
// Down the rows, an output is a weighted sum of whole lines. Along a line the taps are only a few
// channels wide, so a vector's worth of lines is turned, and that too is a sum of whole vectors:
//     a0 a1 a2 ...        (a0 b0) (a1 b1) (a2 b2) ...
//     b0 b1 b2 ...
#include <numeric>
#include <optional>

#include "kernels.h"
#include "matrix.h"
#include "parallel.h"

namespace jaxpad {
namespace {

constexpr Int kBlockFloats = 6144;   // Of a line, at one time.
constexpr Int kTurned = 4 * kLanes;  // Pixels that are turned together.

struct Term {
  std::int32_t position;
  float weight;
};

struct Stretch {
  Int begin, end;

  Int size() const { return end - begin; }
};

// One item's bands along one axis, without the weights of zero, and transposed if need be.
class Axis {
 public:
  Axis(const Bands& bands, Int item, Int length, bool transposed) {
    const Int count = bands.first.spatial[2], size = bands.weights.inner;
    const auto for_terms = [&](auto body) {
      const float* weight = bands.weights.as<float>() + item * count * size;
      for (Int output = 0; output < count; ++output) {
        const Int first = bands.first.as<std::int32_t>()[item * count + output];
        for (Int position = first; position < first + size; ++position, ++weight) {
          if (*weight == 0 || position < 0 || position >= length) continue;
          transposed ? body(position, output, *weight) : body(output, position, *weight);
        }
      }
    };
    // A counting sort by row. Filling moves each start on to the row's end.
    ends_.assign((transposed ? length : count) + 2, 0);
    for_terms([&](Int row, Int, float) { ++ends_[row + 2]; });
    std::partial_sum(ends_.begin(), ends_.end(), ends_.begin());
    terms_.resize(ends_.back());
    for_terms([&](Int row, Int position, float weight) {
      terms_[ends_[row + 1]++] = {std::int32_t(position), weight};
    });
    for (Int row = 0; row + 2 < Int(ends_.size()); ++row) {
      while (ring < reads({row, row + 1}).size() + kTurned) ring *= 2;
    }
  }

  Int ring = kTurned;  // A power of two that holds any output's inputs, and those turned with them.

  List<Term> operator[](Int output) const {
    return {terms_.data() + ends_[output], ends_[output + 1] - ends_[output]};
  }

  // The inputs that some outputs read.
  Stretch reads(Stretch outputs) const {
    Stretch inputs{std::numeric_limits<Int>::max(), 0};
    for (Int output = outputs.begin; output < outputs.end; ++output) {
      if (const List<Term> terms = (*this)[output]; terms.size) {
        inputs = {std::min<Int>(inputs.begin, terms[0].position),
                  std::max<Int>(inputs.end, terms[terms.size - 1].position + 1)};
      }
    }
    return inputs.end ? inputs : Stretch{0, 0};
  }

 private:
  std::vector<Int> ends_;
  std::vector<Term> terms_;
};

JAXPAD_INLINE Vec to_byte(Vec v) {
  v = v > 0 ? v : 0;
  v = v < 255 ? v : 255;
  return __builtin_convertvector(__builtin_convertvector(v + 0.5f, IntVec), Vec);
}

// Line `position` of the input starts at from[position * pitch + offset].
template <class T>
void sum_lines(float* to, const T* from, Int pitch, Int offset, List<Term> terms, Int n) {
  for_vector_groups(n, [&](auto count, Int i, Int lanes) JAXPAD_ALWAYS {
    Vec sums[count] = {};
    for (const Term& term : terms) {
      const T* line = from + (term.position * pitch + offset + i);
      look_ahead(line, 256);
      JAXPAD_UNROLL
      for (Int v = 0; v < count.value; ++v) sums[v] += term.weight * load(line + v * kLanes, lanes);
    }
    JAXPAD_UNROLL
    for (Int v = 0; v < count.value; ++v) store(to + i + v * kLanes, sums[v], lanes);
  });
}

struct Task {
  const Array &x, &y;
  const Axis &down, &along;
  Int picture;
  Stretch rows, columns;  // Of the output.
  Stretch reads;          // The input's columns.
  bool saturates;

  // Up to `kLanes` lines of `from`, which start at the first column that is read. They are turned
  // just before they are needed, into a ring that stays in the first cache.
  void along_lines(float* to, const Matrix& from, Int lines) const {
    Scratch &turned = workspace().left, &summed = workspace().right;
    const Int channels = x.inner, width = columns.size() * channels, mask = along.ring - 1;
    float* ring = turned.get(along.ring * channels * kLanes);
    float* out = summed.get(width * kLanes);
    Int ready = 0;
    for (Int column = columns.begin; column < columns.end; ++column) {
      const List<Term> terms = along[column];
      if (terms.size) {
        const Int first = terms[0].position - reads.begin,
                  last = terms[terms.size - 1].position - reads.begin;
        if (first > ready || first < ready - along.ring) ready = first / kTurned * kTurned;
        for (; ready <= last; ready += kTurned) {
          const Int pixels = std::min(kTurned, reads.size() - ready);
          copy_matrix({ring + (ready & mask) * channels * kLanes, 1, kLanes},
                      from.shifted(ready * channels), lines, pixels * channels);
        }
      }
      for (Int c = 0; c < channels; c += 4) {
        with_constant<4>(channels - c, [&](auto count) JAXPAD_ALWAYS {
          Vec even[count] = {}, odd[count] = {};  // Two sums hide the time of an addition.
          const auto add = [&](auto& sums, const Term& term) JAXPAD_ALWAYS {
            const float* pixel =
                ring + (((term.position - reads.begin) & mask) * channels + c) * kLanes;
            JAXPAD_UNROLL
            for (int v = 0; v < count.value; ++v) sums[v] += term.weight * load(pixel + v * kLanes);
          };
          for (Int i = 0; i < terms.size; i += 2) {
            add(even, terms[i]);
            if (i + 1 < terms.size) add(odd, terms[i + 1]);
          }
          float* pixel = out + ((column - columns.begin) * channels + c) * kLanes;
          JAXPAD_UNROLL
          for (int v = 0; v < count.value; ++v) {
            store(pixel + v * kLanes, saturates ? to_byte(even[v] + odd[v]) : even[v] + odd[v]);
          }
        });
      }
    }
    copy_matrix({to, width, 1}, {out, 1, kLanes}, lines, width);
  }

  void write(Int row, float* line) const {
    const Int n = columns.size() * y.inner;
    const Int offset = ((picture * y.spatial[1] + row) * y.spatial[2] + columns.begin) * y.inner;
    if (y.type != Type::kUInt8) return copy_matrix(matrix_in(y, offset, n, 1), {line, n, 1}, 1, n);
    for_vectors(n, [&](Int i, Int lanes) {
      store(y.as<std::uint8_t>() + offset + i, to_byte(load(line + i, lanes)), lanes);
    });
  }

  void run() const {
    Scratch &first = workspace().source, &second = workspace().target;
    const Int pitch = x.spatial[2] * x.inner,
              corner = picture * x.spatial[1] * pitch + reads.begin * x.inner;
    const Int read = reads.size() * x.inner, width = columns.size() * x.inner;
    const Stretch lines = down.reads(rows);
    if (saturates || lines.size() < rows.size()) {  // Turn whichever lines are fewer.
      float* between = first.get(lines.size() * width + 1);
      for (Int line = lines.begin; line < lines.end; line += kLanes) {
        along_lines(between + (line - lines.begin) * width,
                    matrix_in(x, corner + line * pitch, pitch, 1),
                    std::min(kLanes, lines.end - line));
      }
      for (Int row = rows.begin; row < rows.end; ++row) {
        sum_lines(second.get(width), between, width, -lines.begin * width, down[row], width);
        write(row, second.get(width));
      }
      return;
    }
    float *between = first.get(kLanes * read + 1), *results = second.get(kLanes * width);
    for (Int row = rows.begin; row < rows.end; row += kLanes) {
      const Int count = std::min(kLanes, rows.end - row);
      for (Int i = 0; i < count; ++i) {
        const auto sum = [&](auto type) {
          sum_lines(between + i * read, x.as<decltype(type)>(), pitch, corner, down[row + i], read);
        };
        x.type == Type::kUInt8 ? sum(std::uint8_t{}) : with_float_type(x.type, sum);
      }
      along_lines(results, {between, read, 1}, count);
      for (Int i = 0; i < count; ++i) write(row + i, results + i * width);
    }
  }
};

void check(const Bands& bands, const Array& x, Int count) {
  require(bands.first.type == Type::kInt32 && bands.weights.type == Type::kFloat32,
          "the bands have other types");
  require(x.outer % bands.first.outer == 0 && bands.first.spatial[2] == count &&
              bands.first.size() == bands.first.outer * count &&
              bands.weights.size() == bands.first.size() * bands.weights.inner,
          "the bands do not fit");
}

}  // namespace

void bands(const Threads& threads, const Array& x, const Bands& rows, const Bands& columns,
           bool transposed, bool saturates, const Array& y) {
  const Array &sampled = transposed ? y : x, &resized = transposed ? x : y;
  for (const Array* array : {&x, &y}) {
    require(array->type != Type::kInt32 && array->type != Type::kOther && array->spatial[0] == 1,
            "expected pictures of floats or bytes");
  }
  require(x.outer == y.outer && x.inner == y.inner, "the input and the output do not fit together");
  check(rows, x, resized.spatial[1]);
  check(columns, x, resized.spatial[2]);

  const Int down = rows.first.outer;
  std::vector<std::optional<Axis>> axes(down + columns.first.outer);
  parallel_ranges<NoState>(threads, axes.size(), 2 * (rows.weights.size() + columns.weights.size()),
                           [&](NoState, Int begin, Int end) {
                             for (Int i = begin; i < end; ++i) {
                               i < down ? axes[i].emplace(rows, i, sampled.spatial[1], transposed)
                                        : axes[i].emplace(columns, i - down, sampled.spatial[2],
                                                          transposed);
                             }
                           });

  const Int height = y.spatial[1], width = y.spatial[2];
  // Strips are whole vectors of rows, or, if their input is turned, few: neighbours share some.
  const Int least = saturates ? ceil_div(height, round_up(ceil_div(height, 64), 2)) : 2 * kLanes;
  const Int high = std::max(least, round_up(kBlockFloats / (width * x.inner), kLanes));
  const Int strips = ceil_div(height, high);
  parallel<NoState>(threads, x.outer * strips, [&](NoState, Int index) {
    const Int picture = index / strips, first = index % strips * high;
    const Axis& along = *axes[down + picture * columns.first.outer / x.outer];
    const Int longest = std::max(along.reads({0, width}).size(), width);
    const Int each = ceil_div(width, ceil_div(longest * x.inner, kBlockFloats));
    for (Int column = 0; column < width; column += each) {
      const Stretch own{column, std::min(width, column + each)};
      const Task task{x,
                      y,
                      *axes[picture * down / x.outer],
                      along,
                      picture,
                      {first, std::min(height, first + high)},
                      own,
                      along.reads(own),
                      saturates};
      task.run();
    }
  });
}

}  // namespace jaxpad
