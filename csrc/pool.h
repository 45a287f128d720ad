// Worker threads that spin briefly between jobs and then sleep.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace foretell {

// The caller works too, and never waits for a thread that has not begun. There is one caller at a
// time, and tasks do not throw.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool() { stop(); }

  int size() const { return int(shares_.size()); }

  // Calls task(index, thread) for each index below `count`. Each thread works through a contiguous
  // share, which keeps its reads in one stream, and then takes over half of what a slower has left.
  template <class Task>
  void run(int count, const Task& task) {
    dispatch({0, count, {}, erased(task)});
  }

  // The same, once prepare(row, thread) has run for every row. Both are one fork-join.
  template <class Prepare, class Task>
  void run_after(int rows, const Prepare& prepare, int count, const Task& task) {
    dispatch({rows, count, erased(prepare), erased(task)});
  }

  // Calls task(row) for each row of `width` floats. A few rows take less time than a fork-join.
  template <class Task>
  void run_rows(int rows, size_t width, const Task& task) {
    if (rows * width > kLeastShared) return run(rows, [&](int row, int) { task(row); });
    for (int row = 0; row < rows; ++row) task(row);
  }

 private:
  static constexpr size_t kLeastShared = 8192;  // floats: some microseconds of work

  struct Call {
    const void* callable;
    void (*call)(const void* callable, int, int);

    void operator()(int first, int second) const { call(callable, first, second); }
  };

  template <class Callable>
  static Call erased(const Callable& callable) {
    return {&callable, [](const void* own, int first, int second) {
              (*static_cast<const Callable*>(own))(first, second);
            }};
  }

  struct Job {
    int rows, count;
    Call prepare, task;
  };

  // The tasks that a thread has yet to begin.
  struct alignas(8) Range {
    int next, end;
  };

  struct alignas(128) Share {
    std::atomic<Range> range{{0, 0}};
    alignas(128) std::atomic<bool> working{false};  // its thread may be inside the job
  };

  int first_task(int thread) const { return int(int64_t(job_.count) * thread / size()); }

  void dispatch(const Job&);
  void work(int thread);
  void prepare(int thread);
  bool steal(int thread);
  void serve(int thread);
  void await_job(unsigned seen);
  void announce();
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  std::mutex mutex_;
  std::condition_variable wakeup_;
  alignas(128) std::atomic<int> sleeping_{0};
  alignas(128) std::atomic<int> rows_begun_{0}, rows_done_{0};

  // Only the caller writes to this cache line.
  alignas(128) std::atomic<unsigned> announced_{0};
  std::atomic<bool> open_{false}, stopping_{false};
  Job job_ = {};
};

}  // namespace foretell
