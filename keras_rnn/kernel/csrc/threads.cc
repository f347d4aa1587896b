#include "threads.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <new>
#include <thread>
#include <utility>

#include "buffer.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace keras_rnn {
namespace {

#if defined(__x86_64__)
constexpr std::uint64_t kFlushBits = 0x8040;  // FTZ and DAZ
std::uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
void relax() { _mm_pause(); }
#elif defined(__aarch64__)
constexpr std::uint64_t kFlushBits = 1 << 24;  // FZ
std::uint64_t float_mode() {
  std::uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
void relax() { asm volatile("yield"); }
#else
constexpr std::uint64_t kFlushBits = 0;
std::uint64_t float_mode() { return 0; }
void set_float_mode(std::uint64_t) {}
void relax() {}
#endif

// Long enough to bridge the gap between two ops or two calls of a training loop. Waking a thread
// for each op cost small steps a tenth of their time.
constexpr std::chrono::microseconds kSpinTime{1000};
constexpr Index kMaxWorkers = 255;

thread_local Index worker_limit = 0;

struct Job {
  void (*call)(const void*, Index);
  const void* function;
  int threads;
  std::atomic<bool> failed{false};

  void run(Index share) noexcept {
    try {
      call(function, share);
    } catch (const std::exception&) {
      failed = true;
    }
  }
};

// When the other cores look busy for a moment, as they do while TensorFlow's threads spin, Linux
// wakes a thread on its waker's core, and the two then take turns there. So a sleeping worker is
// barred from that core until it runs. The calls are only hints, and may fail.
class Placement {
 public:
#ifdef __linux__
  void avoid_this_core(pthread_t worker) {
    if (sched_getaffinity(0, sizeof allowed_, &allowed_) != 0) return;
    cpu_set_t others = allowed_;
    CPU_CLR(sched_getcpu(), &others);
    is_barred_ = pthread_setaffinity_np(worker, sizeof others, &others) == 0;
  }

  void allow_all_cores() {
    if (std::exchange(is_barred_, false)) sched_setaffinity(0, sizeof allowed_, &allowed_);
  }

 private:
  cpu_set_t allowed_;
  bool is_barred_ = false;
#else
  void avoid_this_core(pthread_t) {}
  void allow_all_cores() {}
#endif
};

// A thread and its mailbox. The caller that hires it owns it until it sets kIdle again.
class alignas(kCacheLine) Worker {
 public:
  bool try_hire(Job& job, Index share) {
    if (state_.load(std::memory_order_relaxed) != kIdle || !change(kIdle, kHired)) return false;
    if (!started_ && !start()) {
      state_ = kIdle;
      return false;
    }
    job_ = &job;
    share_ = share;
    if (sleepers_ > 0) placement_.avoid_this_core(thread_);
    announce(kPosted);
    return true;
  }

  // Runs the share here if the thread has not begun it, so a busy machine delays nobody.
  void take_back() {
    if (!change(kPosted, kHired)) return;
    job_->run(share_);
    state_ = kDone;
  }

  void release() {
    await(kDone);
    state_ = kIdle;
  }

 private:
  enum State { kIdle, kHired, kPosted, kRunning, kDone };

  bool change(State from, State to) { return state_.compare_exchange_strong(from, to); }

  bool start() noexcept {
    try {
      std::thread thread([this] { serve(); });
      thread_ = thread.native_handle();
      thread.detach();
      started_ = true;
    } catch (const std::exception&) {
      // The process may have no more threads; the caller then does the work.
    }
    return started_;
  }

  [[noreturn]] void serve() {
    for (;;) {
      await(kPosted);
      if (!change(kPosted, kRunning)) continue;
      placement_.allow_all_cores();
      const ThreadScope scope(job_->threads);
      job_->run(share_);
      announce(kDone);
    }
  }

  void announce(State state) {
    state_ = state;
    if (sleepers_ == 0) return;
    // A sleeper that saw the old state is waiting by the time the lock is free.
    mutex_.lock();
    mutex_.unlock();
    changed_.notify_all();
  }

  void await(State state) {
    if (state_ == state) return;
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    do {
      for (int i = 0; i < 64; ++i) {
        if (state_ == state) return;
        relax();
      }
      std::this_thread::yield();  // the awaited thread may be queued on this very core
    } while (std::chrono::steady_clock::now() < deadline);
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, [&] { return state_ == state; });
    --sleepers_;
  }

  std::atomic<State> state_{kIdle};
  std::atomic<int> sleepers_{0};
  Job* job_ = nullptr;
  Index share_ = 0;
  bool started_ = false;
  pthread_t thread_{};
  Placement placement_;
  std::mutex mutex_;
  std::condition_variable changed_;
};

// Never destroyed, since its threads are detached. A forked child has none of them, and starts
// anew.
Worker* workers() {
  static Worker* const pool = [] {
    auto* created = new Worker[kMaxWorkers];
    pthread_atfork(nullptr, nullptr, [] {
      for (Index i = 0; i < kMaxWorkers; ++i) new (workers() + i) Worker;
    });
    return created;
  }();
  return pool;
}

}  // namespace

void run_shares(Index count, void (*call)(const void*, Index), const void* function) {
  Job job{call, function, static_cast<int>(worker_limit) + 1};
  Worker* const pool = workers();
  Worker* hired[kMaxWorkers];
  Index hired_count = 0;
  // The caller works upward from the first share, and hands out the last ones whenever it can.
  for (Index first = 0, end = count; first < end; ++first) {
    for (Index i = 0; i < worker_limit && end - first > 1; ++i) {
      if (pool[i].try_hire(job, end - 1)) {
        hired[hired_count++] = &pool[i];
        --end;
      }
    }
    job.run(first);
  }
  for (Index i = 0; i < hired_count; ++i) hired[i]->take_back();
  for (Index i = 0; i < hired_count; ++i) hired[i]->release();
  if (job.failed) throw std::bad_alloc();
}

FlushDenormals::FlushDenormals() : float_mode_(float_mode()) {
  set_float_mode(float_mode_ | kFlushBits);
}

FlushDenormals::~FlushDenormals() { set_float_mode(float_mode_); }

ThreadScope::ThreadScope(int threads) : worker_limit_(worker_limit) {
  worker_limit = std::min<Index>(threads - 1, kMaxWorkers);
}

ThreadScope::~ThreadScope() { worker_limit = worker_limit_; }

}  // namespace keras_rnn
