#include "matrix.h"

namespace jaxpad {
namespace {

// `kCount` vectors as one sequence. Each round interleaves its halves, or undoes that; all the
// rounds together turn a matrix of `kLanes` rows into one of `kLanes` columns, or back.
template <int kCount, bool kUndo>
JAXPAD_INLINE void shuffle_rounds(Vec (&vectors)[kCount]) {
  constexpr int kHalf = kLanes / 2;
  JAXPAD_UNROLL
  for (int round = 1; round < kLanes; round *= 2) {
    Vec mixed[kCount];
    JAXPAD_UNROLL
    for (int v = 0; v < kCount; ++v) {
      // Two half vectors make each result.
      const int a = kUndo ? 2 * v : v, b = kUndo ? 2 * v + 1 : v + kCount;
      if constexpr (kUndo) {
        const IntVec is_high = kLaneNumbers / kHalf;
        const IntVec halves = (1 - is_high) * (a / kCount) + is_high * (b / kCount);
        mixed[v] = permute(vectors[a % kCount], vectors[b % kCount], 2 * kLaneNumbers + halves);
      } else {
        const IntVec odd = kLaneNumbers & 1,
                     starts = (1 - odd) * (a % 2 * kHalf) + odd * int(kLanes + b % 2 * kHalf);
        mixed[v] = permute(vectors[a / 2], vectors[b / 2], starts + (kLaneNumbers >> 1));
      }
    }
    JAXPAD_UNROLL
    for (int v = 0; v < kCount; ++v) vectors[v] = mixed[v];
  }
}

JAXPAD_INLINE void turn_square(Vec (&square)[kLanes]) {
  if (!turn_by_halves(square)) shuffle_rounds<kLanes, false>(square);
}

// Between `kCount` planes, `pitch` apart, and the one array that interleaves them.
template <int kCount, bool kMerges, class To, class From>
void turn_narrow(To* to, const From* from, Int pitch, Int length) {
  for_vectors(length, [&](Int i, Int lanes) JAXPAD_ALWAYS {
    const auto lanes_of = [&](int v) { return std::max<Int>(lanes * kCount - v * kLanes, 0); };
    Vec vectors[kCount];
    JAXPAD_UNROLL
    for (int v = 0; v < kCount; ++v) {
      vectors[v] = kMerges ? load(from + v * pitch + i, lanes)
                           : load(from + i * kCount + v * kLanes, lanes_of(v));
    }
    shuffle_rounds<kCount, kMerges>(vectors);
    JAXPAD_UNROLL
    for (int v = 0; v < kCount; ++v) {
      kMerges ? store(to + i * kCount + v * kLanes, vectors[v], lanes_of(v))
              : store(to + v * pitch + i, vectors[v], lanes);
    }
  });
}

// to[j * to_pitch + i] = from[i * from_pitch + j], for i below `rows` and j below `columns`.
template <class To, class From>
void copy_turned(To* to, Int to_pitch, const From* from, Int from_pitch, Int rows, Int columns) {
  if constexpr (sizeof(From) == 1) {  // Four bytes are turned as one word, and then taken apart.
    for (; rows == kLanes && columns >= 4 * kLanes; columns -= 4 * kLanes, from += 4 * kLanes) {
      Vec square[kLanes];
      JAXPAD_UNROLL
      for (int i = 0; i < kLanes; ++i) std::memcpy(&square[i], from + i * from_pitch, sizeof(Vec));
      turn_square(square);
      JAXPAD_UNROLL
      for (const Vec& words : square) {
        JAXPAD_UNROLL
        for (int shift = 0; shift < 32; shift += 8, to += to_pitch) {
          store(to, __builtin_convertvector(IntVec(BitVec(words) >> shift & 255), Vec));
        }
      }
    }
  }
  for_vectors(rows, [=](Int row, Int height) JAXPAD_ALWAYS {
    for_vectors(columns, [=](Int column, Int width) JAXPAD_ALWAYS {
      Vec square[kLanes];
      JAXPAD_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        square[i] = Vec{};
        if (i >= height) continue;
        const From* line = from + (row + i) * from_pitch + column;
        look_ahead(line, 128);
        square[i] = load(line, width);
      }
      turn_square(square);
      JAXPAD_UNROLL
      for (int j = 0; j < kLanes; ++j) {
        if (j < width) store(to + (column + j) * to_pitch + row, square[j], height);
      }
    });
  });
}

template <class T>
struct Typed {
  T* data;
  Int row_pitch, column_pitch;
};

template <class To, class From>
void copy_typed(Typed<To> to, Typed<const From> from, Int rows, Int columns) {
  constexpr int kNarrow = kLanes / 2;
  if (to.row_pitch == 1 && (to.column_pitch != 1 || columns == 1)) {  // Make `to` lie by rows.
    std::swap(to.row_pitch, to.column_pitch);
    std::swap(from.row_pitch, from.column_pitch);
    std::swap(rows, columns);
  }
  if (to.column_pitch == 1 && from.column_pitch == 1) {
    if (to.row_pitch == columns && from.row_pitch == columns) {
      return copy(to.data, from.data, rows * columns);
    }
    for (Int row = 0; row < rows; ++row) {
      copy(to.data + row * to.row_pitch, from.data + row * from.row_pitch, columns);
    }
  } else if (to.column_pitch != 1 || from.row_pitch != 1) {
    for (Int row = 0; row < rows; ++row) {
      for (Int column = 0; column < columns; ++column) {
        const From* element = from.data + row * from.row_pitch + column * from.column_pitch;
        copy(to.data + row * to.row_pitch + column * to.column_pitch, element, 1);
      }
    }
  } else if (columns <= kNarrow && to.row_pitch == columns) {
    with_constant<kNarrow>(columns, [&](auto n) {
      turn_narrow<n, true>(to.data, from.data, from.column_pitch, rows);
    });
  } else if (rows <= kNarrow && from.column_pitch == rows) {
    with_constant<kNarrow>(
        rows, [&](auto n) { turn_narrow<n, false>(to.data, from.data, to.row_pitch, columns); });
  } else {
    copy_turned(to.data, to.row_pitch, from.data, from.column_pitch, columns, rows);
  }
}

template <class T>
Typed<T> typed(const Matrix& m) {
  return {static_cast<T*>(m.data), m.row_pitch, m.column_pitch};
}

// One channel of a sheet, with a row for each line.
Matrix plane(const Sheet& sheet, Int channel) {
  const Matrix first = sheet.line.shifted(channel * sheet.line.column_pitch);
  return {first.data, sheet.line_pitch, first.row_pitch, first.type};
}

// Its columns must be neighbours.
void clear_matrix(const Matrix& to, Int rows, Int columns) {
  if (to.row_pitch == columns) columns *= std::exchange(rows, 1);
  with_float_type(to.type, [&](auto type) {
    auto* data = static_cast<decltype(type)*>(to.data);
    for (Int row = 0; row < rows; ++row) clear(data + row * to.row_pitch, columns);
  });
}

}  // namespace

void copy_matrix(const Matrix& to, const Matrix& from, Int rows, Int columns) {
  if (to.type == Type::kBFloat16) {
    copy_typed(typed<BFloat16>(to), typed<const float>(from), rows, columns);
  } else if (from.type == Type::kUInt8) {
    copy_typed(typed<float>(to), typed<const std::uint8_t>(from), rows, columns);
  } else if (from.type == Type::kBFloat16) {
    copy_typed(typed<float>(to), typed<const BFloat16>(from), rows, columns);
  } else {
    copy_typed(typed<float>(to), typed<const float>(from), rows, columns);
  }
}

void fetch_rows(float* to, Int to_pitch, const Matrix& from, Int rows, Int columns) {
  if (from.column_pitch != 1) return copy_matrix({to, to_pitch, 1}, from, rows, columns);
  with_float_type(from.type, [&](auto type) {
    const Int pitch = from.row_pitch, bytes_ahead = rows * pitch * sizeof(type);
    for (Int row = 0; row < rows; ++row) {
      const auto* source = static_cast<const decltype(type)*>(from.data) + row * pitch;
      float* const target = to + row * to_pitch;
      for_vectors(columns, [&](Int i, Int lanes) JAXPAD_ALWAYS {
        look_ahead(source + i, bytes_ahead);
        store(target + i, load(source + i, lanes), lanes);
      });
    }
  });
}

void copy_sheet(const Sheet& to, const Sheet& from, SheetSize size) {
  if (to.line.row_pitch == 1 && from.line.row_pitch == 1) {
    for (Int channel = 0; channel < size.channels; ++channel) {
      copy_matrix(plane(to, channel), plane(from, channel), size.lines, size.pixels);
    }
    return;
  }
  for (Int line = 0; line < size.lines; ++line) {
    copy_matrix(to.line.shifted(line * to.line_pitch), from.line.shifted(line * from.line_pitch),
                size.pixels, size.channels);
  }
}

void clear_sheet(const Sheet& sheet, SheetSize size) {
  if (sheet.line.row_pitch == 1) {
    for (Int channel = 0; channel < size.channels; ++channel) {
      clear_matrix(plane(sheet, channel), size.lines, size.pixels);
    }
    return;
  }
  for (Int line = 0; line < size.lines; ++line) {
    clear_matrix(sheet.line.shifted(line * sheet.line_pitch), size.pixels, size.channels);
  }
}

}  // namespace jaxpad
