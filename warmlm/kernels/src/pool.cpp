#include "pool.h"

#include <atomic>
#include <chrono>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace warmlm {
namespace {

// Long enough to bridge two operations of a pass; short enough to free the core between passes.
constexpr auto kSpinTime = std::chrono::microseconds(60);

inline void relax() {
#ifdef __aarch64__
  asm volatile("isb");
#else
  __builtin_ia32_pause();
#endif
}

// Spins until `done()` or until the time is up. True if done.
template <class Done>
bool spin_until(Done done) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 16; ++i, relax()) {
      if (done()) return true;
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

// Reads ahead of a worker's next task, a little at a time, while memory would otherwise be idle.
class IdlePrefetcher {
 public:
  void step(const void* start) {
    if (start != start_) {
      start_ = (const char*)start;
      done_ = 0;
    }
    if (!start_ || done_ == kMostBytes) return;
    for (const int end = done_ + kStepBytes; done_ < end; done_ += kCacheLine) {
      __builtin_prefetch(start_ + done_, 0, 2);
    }
  }

 private:
  static constexpr int kCacheLine = 64;
  static constexpr int kStepBytes = 1 << 10;
  static constexpr int kMostBytes = 128 << 10;  // which any L2 cache holds

  const char* start_ = nullptr;
  int done_ = 0;
};

// Each thread starts on its own run of tasks, which keeps its reads sequential, and then helps
// with the others' runs. So a job never waits for a worker that is asleep or has lost its core.
class Pool {
 public:
  int size() const { return size_; }

  void resize(int count) {
    std::lock_guard lock(caller_);
    stopping_ = true;
    wake();
    for (auto& worker : workers_) worker.join();
    workers_.clear();
    stopping_ = false;
    size_ = count;
    runs_ = std::make_unique<Run[]>(count);
    for (int id = 1; id < count; ++id) {
      workers_.emplace_back([this, id, seen = epoch_.load()] { serve(id, seen); });
    }
  }

  void run(int count, void (*task)(const void*, int), const void* context) {
    std::lock_guard lock(caller_);
    task_ = task, context_ = context;
    for (int id = 0; id < size_; ++id) {
      runs_[id].next.store(first_task(id, count), std::memory_order_relaxed);
      runs_[id].end = first_task(id + 1, count);
    }
    open_ = true;
    wake();
    work(0);
    open_ = false;
    while (!spin_until([&] { return helpers_ == 0; })) std::this_thread::yield();
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

  void expect(int count, const void* (*start_of)(const void*, int), const void* context) {
    std::lock_guard lock(caller_);
    for (int id = 1; id < size_; ++id) {
      runs_[id].expected.store(start_of(context, first_task(id, count)), std::memory_order_relaxed);
    }
  }

 private:
  struct alignas(64) Run {
    std::atomic<int> next;
    int end;
    alignas(64) std::atomic<const void*> expected;  // is only prefetched, so it may dangle
  };

  int first_task(int id, int64_t count) const { return count * id / size_; }

  void wake() {
    ++epoch_;
    if (sleepers_) epoch_.notify_all();
  }

  void serve(int id, uint32_t seen) {
    IdlePrefetcher prefetcher;
    const auto has_job = [&] {
      if (epoch_ != seen) return true;
      prefetcher.step(runs_[id].expected.load(std::memory_order_relaxed));
      return false;
    };
    while (true) {
      if (!spin_until(has_job)) {
        ++sleepers_;
        epoch_.wait(seen);
        --sleepers_;
      }
      seen = epoch_;
      if (stopping_) return;
      ++helpers_;  // before looking at the job, so that `run` can't return and replace it
      if (open_) work(id);
      --helpers_;
    }
  }

  void work(int id) {
    try {
      for (int step = 0, size = size_; step < size; ++step) {
        Run& run = runs_[(id + step) % size];
        for (int i; (i = run.next.fetch_add(1, std::memory_order_relaxed)) < run.end;) {
          task_(context_, i);
        }
      }
    } catch (...) {
      std::lock_guard lock(failing_);
      failure_ = std::current_exception();
    }
  }

  std::mutex caller_, failing_;
  std::exception_ptr failure_;
  std::vector<std::thread> workers_;
  std::atomic<int> size_ = 1;
  std::unique_ptr<Run[]> runs_ = std::make_unique<Run[]>(1);
  alignas(64) std::atomic<uint32_t> epoch_ = 0;
  std::atomic<bool> open_ = false, stopping_ = false;
  std::atomic<int> helpers_ = 0, sleepers_ = 0;
  void (*task_)(const void*, int) = nullptr;
  const void* context_ = nullptr;
};

// Never destroyed: MLX's own thread may still be in a kernel while the process exits.
Pool& pool() {
  static Pool& instance = *new Pool;
  return instance;
}

}  // namespace

void set_threads(int count) { pool().resize(count < 1 ? 1 : count); }

int thread_count() { return pool().size(); }

void expect_tasks(int count, const void* (*start_of)(const void*, int), const void* context) {
  pool().expect(count, start_of, context);
}

void run_tasks(int count, void (*task)(const void*, int), const void* context) {
  pool().run(count, task, context);
}

}  // namespace warmlm
