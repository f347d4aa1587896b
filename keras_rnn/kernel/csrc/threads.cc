#include "threads.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <new>
#include <thread>
#include <utility>
#include <vector>

#include "buffer.h"
#include "platform.h"

namespace keras_rnn {
namespace {

using Clock = std::chrono::steady_clock;

// Long enough to bridge the gap between two ops or two calls of a training loop. Waking a thread
// for each op cost small steps a tenth of their time.
constexpr Clock::duration kLongestSpin = std::chrono::microseconds{1000};
// Enough for the gap between two phases of one call.
constexpr Clock::duration kShortestSpin = std::chrono::microseconds{100};
// OpenMP waits for each of its threads, which takes whole time slices if other programs hold the
// cores. After such a delay, the pool serves for this many times as long.
constexpr Clock::duration kLongDelay = std::chrono::microseconds{1000};
constexpr int kPausePerDelay = 30;
constexpr Index kMaxWorkers = kMaxThreads - 1;

thread_local Index worker_limit = 0;
thread_local Worker* borrowed_workers = nullptr;  // if any, they stand in for the pool
std::atomic<Lender> lender{nullptr};
std::atomic<Clock::time_point> earliest_borrowing{Clock::time_point{}};
std::atomic<Index> hires{0}, barriers{0};

// A share, and the workers that are to take the shares after it.
struct Task {
  Job* job;
  Index share;
  Worker* const* workers;
  Index worker_count;

  void perform() const;
  void post() const;
  void join() const;

  // Calls function(worker, its task) for those that this thread deals with itself.
  template <class Function>
  void for_deputies(Function function) const {
    const Index count = std::min(worker_count, kFanOut);
    for (Index i = 0; i < count; ++i) {
      const Index begin = worker_count * i / count, end = worker_count * (i + 1) / count;
      function(*workers[begin], Task{job, share + 1 + begin, workers + begin + 1, end - begin - 1});
    }
  }
};

}  // namespace

struct alignas(kCacheLine) Job {
  void (*call)(const void*, Index);
  const void* function;
  Index count;
  int threads;
  Worker* borrowed;
  std::atomic<Index> next{0};  // the first share that no thread has been given
  std::atomic<bool> failed{false};

  void run(Index share) noexcept {
    try {
      call(function, share);
    } catch (const std::exception&) {
      failed = true;
    }
  }
};

// A thread and its mailbox. The team that hires it owns it until it is released.
class alignas(kCacheLine) Worker {
 public:
  bool try_hire(bool is_first) {
    if (state_.load(std::memory_order_relaxed) != kIdle || !change(kIdle, kReady)) return false;
    if (borrowed_workers || started_ || start(is_first)) return true;
    release();
    return false;
  }

  void release() { state_.store(kIdle, std::memory_order_release); }

  void post(const Task& task) {
    task_ = task;
    if (started_ && sleepers_ > 0) placement_.avoid_this_core();
    announce(kPosted);
  }

  // Does the task here if the thread has not begun it, so a busy machine delays nobody.
  void take_back() {
    if (state_.load(std::memory_order_relaxed) == kPosted && change(kPosted, kReady)) {
      task_.perform();
    }
  }

  void join() { await(kReady, kLongestSpin); }

  // For a borrowed thread. It is never moved to another core, since its owner may have pinned it.
  void serve_until_sent_back() { serve(/*is_first=*/true); }
  void send_back() { post({}); }

 private:
  enum State { kIdle, kReady, kPosted, kRunning };

  bool change(State from, State to) { return state_.compare_exchange_strong(from, to); }

  bool start(bool is_first) noexcept {
    try {
      std::thread thread([this, is_first] { serve(is_first); });
      placement_.follow(thread);
      thread.detach();
      started_ = true;
    } catch (const std::exception&) {
      // The process may have no more threads; the caller then does the work.
    }
    return started_;
  }

  // All workers but the first spin no longer than they have worked, so that many of them do not
  // keep the framework's own threads from the cores.
  void serve(bool is_first) {
    Clock::duration credit{};
    for (auto ended = Clock::now();;) {
      await(kPosted, is_first ? kLongestSpin : kShortestSpin + credit);
      if (!change(kPosted, kRunning)) continue;
      if (!task_.job) return;
      const auto began = Clock::now();
      placement_.allow_all_cores();
      {
        const ThreadScope scope(task_.job->threads, task_.job->borrowed);
        task_.perform();
        announce(kReady);
      }
      credit = std::max(credit - (began - ended), Clock::duration{});
      ended = Clock::now();
      credit = std::min(credit + (ended - began), kLongestSpin - kShortestSpin);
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

  void await(State state, Clock::duration spin) {
    if (state_ == state) return;
    const auto deadline = Clock::now() + spin;
    do {
      for (int i = 0; i < 64; ++i) {
        if (state_ == state) return;
        platform::relax();
      }
      std::this_thread::yield();  // the awaited thread may be queued on this very core
    } while (Clock::now() < deadline);
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, [&] { return state_ == state; });
    --sleepers_;
  }

  std::atomic<State> state_{kIdle};
  std::atomic<int> sleepers_{0};
  Task task_ = {};
  bool started_ = false;
  platform::Placement placement_;
  std::mutex mutex_;
  std::condition_variable changed_;
};

namespace {

void Task::post() const {
  for_deputies([](Worker& worker, const Task& task) { worker.post(task); });
}

void Task::join() const {
  for_deputies([](Worker& worker, const Task&) { worker.take_back(); });
  for_deputies([](Worker& worker, const Task&) { worker.join(); });
}

void Task::perform() const {
  post();
  job->run(share);
  for (Index extra; job->next < job->count && (extra = job->next++) < job->count;) job->run(extra);
  join();
}

// Never destroyed, since its threads are detached. A forked child has none of them, and starts
// anew.
Worker* pool() {
  static Worker* const workers = [] {
    auto* created = new Worker[kMaxWorkers];
    platform::at_fork(nullptr, nullptr, [] {
      for (Index i = 0; i < kMaxWorkers; ++i) new (pool() + i) Worker;
    });
    return created;
  }();
  return workers;
}

// One pass on borrowed threads. If fewer come than were hoped for, their tasks are taken back.
struct Borrowing {
  const std::function<void()>& pass;
  std::vector<Worker> workers;
  const std::thread::id caller = std::this_thread::get_id();
  std::atomic<std::size_t> arrived{0};
  std::exception_ptr failure = nullptr;
  Clock::duration pass_time{};

  void enter() noexcept {
    if (std::this_thread::get_id() != caller) {
      if (const std::size_t i = arrived++; i < workers.size()) workers[i].serve_until_sent_back();
      return;
    }
    const auto began = Clock::now();
    try {
      const ThreadScope scope(workers.size() + 1, workers.data());
      pass();
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    pass_time = Clock::now() - began;
    for (Worker& worker : workers) worker.send_back();
  }
};

}  // namespace

void Team::run(Index count, void (*call)(const void*, Index), const void* function) {
  Job job{call, function, count, static_cast<int>(worker_limit) + 1, borrowed_workers};
  lead(job, 0);
  ++barriers_;
  if (job.failed) throw std::bad_alloc();
}

// Before each share of its own, the leader looks for workers that another caller has let go.
void Team::lead(Job& job, Index busy) {
  const Index left = job.count - job.next;
  if (left <= 0) return;
  recruit(std::min(size_ - 1, busy + left - 1));
  const Index offered = std::min(hired_ - busy, left - 1);
  const Index share = job.next.fetch_add(1 + offered);
  if (share >= job.count) return;
  const Task task{&job, share, workers_ + busy, std::min(offered, job.count - share - 1)};
  task.post();
  job.run(share);
  lead(job, busy + task.worker_count);
  task.join();
}

void Team::recruit(Index wanted) {
  for (Index i = 0; i < worker_limit && hired_ < wanted; ++i) {
    Worker* const worker = (borrowed_workers ? borrowed_workers : pool()) + i;
    if (worker->try_hire(/*is_first=*/i == 0)) workers_[hired_++] = worker;
  }
}

void Team::dismiss() {
  if (barriers_ == 0) return;
  hires += hired_;
  barriers += std::exchange(barriers_, 0);
  while (hired_ > 0) workers_[--hired_]->release();
}

Tally tally() { return {hires, barriers}; }

ThreadScope::ThreadScope(int threads, Worker* borrowed)
    : worker_limit_(std::exchange(worker_limit, std::min<Index>(threads - 1, kMaxWorkers))),
      borrowed_(std::exchange(borrowed_workers, borrowed)) {}

ThreadScope::~ThreadScope() { worker_limit = worker_limit_, borrowed_workers = borrowed_; }

void borrow_threads_from(Lender new_lender) {
  // GNU OpenMP would wait for ever for the parent's threads.
  [[maybe_unused]] static const bool once =
      (platform::at_fork(nullptr, nullptr, [] { lender = nullptr; }), true);
  lender = new_lender;
  earliest_borrowing = Clock::time_point{};
}

void with_threads(Index threads, int limit, const std::function<void()>& pass) {
  const Lender lend = lender;
  const auto began = Clock::now();
  if (!lend || threads == 1 || began < earliest_borrowing.load()) {
    const ThreadScope scope(limit);
    return pass();
  }
  Borrowing borrowing{pass, std::vector<Worker>(threads - 1)};
  // All of its threads, since it would end those that a smaller team leaves out.
  lend([](void* each) { static_cast<Borrowing*>(each)->enter(); }, &borrowing, /*threads=*/0,
       /*flags=*/0);
  const auto ended = Clock::now();
  const Clock::duration delay = ended - began - borrowing.pass_time;
  if (delay > kLongDelay) earliest_borrowing = ended + kPausePerDelay * delay;
  if (borrowing.failure) std::rethrow_exception(borrowing.failure);
}

}  // namespace keras_rnn
