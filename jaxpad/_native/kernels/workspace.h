// The working memory of a thread.
#pragma once

#include <vector>

#include "tile.h"

namespace jaxpad {

// It outlives the call, as fresh pages would cost more than the work.
struct Workspace {
  static constexpr Int kMostKeptBytes = 8 << 20;

  Scratch source, target, weights, point_weights, left, right, sums, spare, lines, residual;
  std::vector<Int> rows, result_rows, corners, doubts;
  std::vector<Segment> segments;
  Lookahead ahead;

  // Frees everything, if unusual tasks have made it larger than a thread may keep.
  void trim() {
    Int bytes = segments.capacity() * sizeof(Segment) + ahead.bytes();
    for (const Scratch* scratch : {&source, &target, &weights, &point_weights, &left, &right, &sums,
                                   &spare, &lines, &residual}) {
      bytes += scratch->bytes();
    }
    for (const std::vector<Int>* list : {&rows, &result_rows, &corners, &doubts}) {
      bytes += list->capacity() * sizeof(Int);
    }
    if (bytes > kMostKeptBytes) *this = Workspace();
  }
};

inline Workspace& workspace() {
  thread_local Workspace own;
  return own;
}

}  // namespace jaxpad
