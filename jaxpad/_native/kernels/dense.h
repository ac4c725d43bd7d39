// The direct sum, for the parts of a task that Winograd's forms cannot be trusted with.
#pragma once

#include <optional>

#include "job.h"

namespace jaxpad {

// A block of a box, counted from its corner.
struct BlockInBox {
  Int item;
  Ints at;
};

// A row of a share's weights: a place in the list of taps, and one of the share's channels.
struct WeightRow {
  Int tap, channel;
};

// Makes the `chosen` blocks of `out`, or all if that is null. `packed` is the share whose weights
// this thread holds.
void sum_blocks(const Job&, const Share&, const Box&, const std::vector<BlockInBox>* chosen,
                const View& out, std::optional<Share>& packed);

// Stores the gradient of the `chosen` rows in `kernel`, or of all if that is null.
void sum_rows(const Job&, const Share&, const std::vector<Box>&,
              const std::vector<WeightRow>* chosen, const Array& kernel);

}  // namespace jaxpad
