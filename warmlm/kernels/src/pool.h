// The worker threads that all operations share.
#pragma once

#include <cstddef>

namespace warmlm {

inline int divide_up(size_t a, size_t b) { return (a + b - 1) / b; }

// The count includes the calling thread, so 1 ends every worker.
void set_threads(int count);
int thread_count();

void run_tasks(int count, void (*task)(const void* context, int index), const void* context);

// Announces the next job, of `count` tasks, each of which streams through memory from
// `start_of(index)`. While the workers wait, they prefetch the start of their first tasks.
void expect_tasks(int count, const void* (*start_of)(const void* context, int index),
                  const void* context);

// Calls `task(i)` for each i below `count`, and returns when all are done. `work` is a rough count
// of vector operations in all: a small job stays on this thread.
template <class Task>
void parallel_for(int count, size_t work, const Task& task) {
  constexpr size_t kWorthSharing = 4096;
  if (count < 2 || work < kWorthSharing) {
    for (int i = 0; i < count; ++i) task(i);
    return;
  }
  run_tasks(
      count, [](const void* context, int i) { (*(const Task*)context)(i); }, &task);
}

}  // namespace warmlm
