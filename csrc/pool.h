// Worker threads that spin briefly between jobs and then sleep.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace foretell {

class Pool {
 public:
  explicit Pool(int threads);
  ~Pool() { stop(); }

  int size() const { return int(shares_.size()); }

  // Calls task(index, thread) for each index below `count`. Each thread works through a contiguous
  // share, which keeps its reads in one stream, and then helps with the others'. The caller works
  // too, and never waits for a thread that has not begun. One caller at a time; tasks do not throw.
  template <class Task>
  void run(int count, const Task& task) {
    dispatch(count, &task, [](const void* erased, int index, int thread) {
      (*static_cast<const Task*>(erased))(index, thread);
    });
  }

  // Calls task(row) for each row of `width` floats. A few rows take less time than a fork-join.
  template <class Task>
  void run_rows(int rows, size_t width, const Task& task) {
    if (rows * width > kLeastShared) return run(rows, [&](int row, int) { task(row); });
    for (int row = 0; row < rows; ++row) task(row);
  }

 private:
  static constexpr size_t kLeastShared = 8192;  // floats: some microseconds of work

  using Call = void (*)(const void* task, int index, int thread);

  struct alignas(128) Share {
    std::atomic<int> next{0};
    int end = 0;
    alignas(128) std::atomic<bool> working{false};  // its thread may be inside the job
  };

  void dispatch(int count, const void* task, Call call);
  void work(int thread);
  void serve(int thread);
  void await_job(unsigned seen);
  void announce();
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  std::mutex mutex_;
  std::condition_variable wakeup_;
  alignas(128) std::atomic<int> sleeping_{0};

  // Only the caller writes to this cache line.
  alignas(128) std::atomic<unsigned> job_{0};
  std::atomic<bool> open_{false}, stopping_{false};
  const void* task_ = nullptr;
  Call call_ = nullptr;
};

}  // namespace foretell
