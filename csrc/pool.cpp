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
  ++announced_;
  if (sleeping_) {
    std::lock_guard lock(mutex_);
    wakeup_.notify_all();
  }
}

void Pool::dispatch(const Job& job) {
  if ((job.rows <= 1 && job.count <= 1) || size() == 1) {
    for (int row = 0; row < job.rows; ++row) job.prepare(row, 0);
    for (int index = 0; index < job.count; ++index) job.task(index, 0);
    return;
  }
  job_ = job;
  rows_begun_.store(0, std::memory_order_relaxed);
  rows_done_.store(0, std::memory_order_relaxed);
  for (int thread = 0; thread < size(); ++thread) {
    shares_[thread].range.store({first_task(thread), first_task(thread + 1)},
                                std::memory_order_relaxed);
  }
  open_ = true;
  announce();
  work(0);
  open_ = false;
  for (const Share& share : shares_) {
    for (unsigned turn = 0; share.working; ++turn) relax(turn);
  }
}

void Pool::work(int thread) {
  if (job_.rows) prepare(thread);
  std::atomic<Range>& own = shares_[thread].range;
  do {
    for (Range range = own; range.next < range.end;) {
      if (!own.compare_exchange_weak(range, {range.next + 1, range.end})) continue;
      job_.task(range.next++, thread);
    }
  } while (steal(thread));
}

void Pool::prepare(int thread) {
  for (int row; (row = rows_begun_++) < job_.rows; ++rows_done_) job_.prepare(row, thread);
  for (unsigned turn = 0; rows_done_ < job_.rows; ++turn) relax(turn);
}

// Takes the far half, so that both threads go on reading in one stream.
bool Pool::steal(int thread) {
  for (int offset = 1; offset < size(); ++offset) {
    std::atomic<Range>& other = shares_[(thread + offset) % size()].range;
    for (Range range = other; range.next < range.end;) {
      int middle = range.next + (range.end - range.next) / 2;
      if (!other.compare_exchange_weak(range, {range.next, middle})) continue;
      shares_[thread].range = {middle, range.end};
      return true;
    }
  }
  return false;
}

void Pool::serve(int thread) {
  for (unsigned seen = 0;;) {
    await_job(seen);
    seen = announced_;
    if (stopping_) return;
    shares_[thread].working = true;  // before looking: the caller closes the job and then waits
    if (open_) work(thread);
    shares_[thread].working = false;
  }
}

void Pool::await_job(unsigned seen) {
  auto deadline = std::chrono::steady_clock::now() + kSpin;
  for (unsigned turn = 1; announced_ == seen; ++turn) {
    relax(turn);
    if (turn % 256 == 0 && std::chrono::steady_clock::now() > deadline) {
      std::unique_lock lock(mutex_);
      ++sleeping_;
      wakeup_.wait(lock, [&] { return announced_ != seen; });
      --sleeping_;
    }
  }
}

}  // namespace foretell
