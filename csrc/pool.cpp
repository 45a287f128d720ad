#include "pool.h"

#include <chrono>

#include "checks.h"

namespace foretell {
namespace {

// Long enough to bridge the Python between two draft steps.
constexpr auto kSpin = std::chrono::microseconds(1000);

// One turn of a wait. Now and then it offers the core to a thread that has real work.
void relax(unsigned turn) {
  if (turn % 256 == 255) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

int checked(int threads) {
  require(threads > 0 && threads <= 1024, "threads must be between 1 and 1024");
  return threads;
}

}  // namespace

Pool::Pool(int threads) : shares_(checked(threads)) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back(&Pool::serve, this, thread);
    }
  } catch (...) {
    stop();
    throw;
  }
}

void Pool::stop() {
  stopping_ = true;
  announce();
  for (std::thread& worker : workers_) worker.join();
}

void Pool::announce() {
  ++job_;
  if (sleeping_) {
    std::lock_guard lock(mutex_);
    wakeup_.notify_all();
  }
}

void Pool::dispatch(int count, const void* task, Call call) {
  if (count <= 1 || size() == 1) {
    for (int index = 0; index < count; ++index) call(task, index, 0);
    return;
  }
  for (int thread = 0; thread < size(); ++thread) {
    shares_[thread].next.store(int(int64_t(count) * thread / size()), std::memory_order_relaxed);
    shares_[thread].end = int(int64_t(count) * (thread + 1) / size());
  }
  task_ = task;
  call_ = call;
  open_ = true;
  announce();
  work(0);
  open_ = false;
  for (const Share& share : shares_) {
    for (unsigned turn = 0; share.working; ++turn) relax(turn);
  }
}

void Pool::work(int thread) {
  for (int offset = 0; offset < size(); ++offset) {
    Share& share = shares_[(thread + offset) % size()];
    while (share.next.load(std::memory_order_relaxed) < share.end) {
      int index = share.next.fetch_add(1, std::memory_order_relaxed);
      if (index < share.end) call_(task_, index, thread);
    }
  }
}

void Pool::serve(int thread) {
  for (unsigned seen = 0;;) {
    await_job(seen);
    seen = job_;
    if (stopping_) return;
    shares_[thread].working = true;  // before looking: the caller closes the job and then waits
    if (open_) work(thread);
    shares_[thread].working = false;
  }
}

void Pool::await_job(unsigned seen) {
  auto deadline = std::chrono::steady_clock::now() + kSpin;
  for (unsigned turn = 1; job_ == seen; ++turn) {
    relax(turn);
    if (turn % 256 == 0 && std::chrono::steady_clock::now() > deadline) {
      std::unique_lock lock(mutex_);
      ++sleeping_;
      wakeup_.wait(lock, [&] { return job_ != seen; });
      --sleeping_;
    }
  }
}

}  // namespace foretell
