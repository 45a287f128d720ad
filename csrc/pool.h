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

 private:
  using Call = void (*)(const void* task, int index, int thread);

  struct alignas(128) Share {
    std::atomic<int> next{0};
    int end = 0;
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
  std::atomic<int> sleeping_{0};

  alignas(128) std::atomic<unsigned> job_{0};
  std::atomic<bool> open_{false}, stopping_{false};
  std::atomic<int> working_{0};
  const void* task_ = nullptr;
  Call call_ = nullptr;
};

}  // namespace foretell
