// Runs tasks on XLA's threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <exception>
#include <memory>
#include <thread>

#include "workspace.h"

namespace jaxpad {

// A task of fewer elements than this costs more to hand out than it saves.
constexpr Int kTaskElements = 32 * 1024;

// Calls `body(state, task)` for every task, with one `State` for each thread that takes part.
// The caller takes tasks too, and waits only for those begun, so a busy pool cannot block it.
// Each thread starts on a run of neighbouring tasks, which share data, and then helps the others.
template <class State, class Body>
void parallel(const Threads& threads, Int tasks, Body body) {
  struct alignas(64) Run {
    std::atomic<Int> taken{0};
  };
  struct Progress {
    explicit Progress(Int workers) : runs(workers) {}
    std::vector<Run> runs;
    std::atomic<Int> done{0};
    std::atomic<bool> failed{false};
    std::exception_ptr error;
  };
  const Int workers = std::clamp<Int>(tasks, 1, threads.count);
  const auto progress = std::make_shared<Progress>(workers);
  const auto work = [progress, tasks, workers, &body](Int worker) {
    State state;
    for (Int i = 0; i < workers; ++i) {
      const Int run = (worker + i) % workers;
      const Int first = run * tasks / workers, end = (run + 1) * tasks / workers;
      for (Int task; (task = first + progress->runs[run].taken++) < end; ++progress->done) {
        try {
          if (!progress->failed) body(state, task);
        } catch (...) {
          if (!progress->failed.exchange(true)) progress->error = std::current_exception();
        }
      }
    }
    workspace().trim();
  };
  try {
    for (Int worker = 1; worker < workers; ++worker) threads.schedule([=] { work(worker); });
  } catch (const std::bad_alloc&) {  // Helpers are optional, and those started still need `body`.
  }
  work(0);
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
