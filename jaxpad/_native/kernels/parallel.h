// Runs tasks on XLA's threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <exception>
#include <memory>
#include <thread>

#include "base.h"

namespace jaxpad {

// A task of fewer elements than this costs more to hand out than it saves.
constexpr Int kTaskElements = 32 * 1024;

// Calls `body(state, task)` for every task, with one `State` for each thread that takes part.
// The caller takes tasks too, and waits only for those begun, so a busy pool cannot block it.
template <class State, class Body>
void parallel(const Threads& threads, Int tasks, Body body) {
  struct Progress {
    std::atomic<Int> next{0}, done{0};
    std::atomic<bool> failed{false};
    std::exception_ptr error;
  };
  const auto progress = std::make_shared<Progress>();
  const auto work = [progress, tasks, &body] {
    State state;
    for (Int task; (task = progress->next++) < tasks; ++progress->done) {
      try {
        if (!progress->failed) body(state, task);
      } catch (...) {
        if (!progress->failed.exchange(true)) progress->error = std::current_exception();
      }
    }
  };
  try {
    for (Int i = 1; i < std::min(threads.count, tasks); ++i) threads.schedule(work);
  } catch (const std::bad_alloc&) {  // Helpers are optional, and those started still need `body`.
  }
  work();
  while (progress->done < tasks) std::this_thread::yield();
  if (progress->failed) std::rethrow_exception(progress->error);
}

// Calls `body(state, begin, end)` on ranges that cover `units`, which weigh `elements` in all.
template <class State, class Body>
void parallel_ranges(const Threads& threads, Int units, Int elements, Body body) {
  if (units == 0) return;
  const Int tasks =
      std::clamp<Int>(elements / kTaskElements, 1, std::max<Int>(16 * threads.count, 1));
  const Int each = ceil_div(units, tasks);
  parallel<State>(threads, ceil_div(units, each), [&](State& state, Int task) {
    body(state, task * each, std::min(units, (task + 1) * each));
  });
}

struct NoState {};

}  // namespace jaxpad
