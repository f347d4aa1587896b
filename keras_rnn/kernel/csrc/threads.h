// A persistent pool of threads. It survives fork, and serves any number of callers at once.
#pragma once

#include <functional>

#include "denormals.h"
#include "kernel.h"

namespace keras_rnn {

constexpr Index kMaxThreads = 256;
// No thread posts to, wakes or waits for more workers than this. They pass the rest on.
constexpr Index kFanOut = 4;

// How often a share is passed on, at most, in a team of this size.
constexpr Index tree_levels(Index size) {
  return size <= 1 ? 0 : 1 + tree_levels((size - 2) / kFanOut + 1);
}

class Worker;
struct Job;

// The calling thread and up to `size` - 1 workers, hired when they are first needed and then kept.
// A worker gets the same share each time, so its data stays in that core's cache.
class Team {
 public:
  explicit Team(Index size) : size_(size) {}
  ~Team() { dismiss(); }
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;

  Index size() const { return size_; }

  // Calls function(0) ... function(count - 1), each on a thread of its own if one is free, so
  // shares must not wait for one another. A share may use another team. If one runs out of memory,
  // std::bad_alloc is thrown here after all have ended.
  template <class Function>
  void run(Index count, const Function& function) {
    if (count == 1) return function(0);
    run(
        count, [](const void* f, Index share) { (*static_cast<const Function*>(f))(share); },
        &function);
  }

  // Calls function(begin, end) on `count` even ranges of [0, size).
  template <class Function>
  void run_ranges(Index count, Index size, const Function& function) {
    run(count, [&](Index share) { function(size * share / count, size * (share + 1) / count); });
  }

  void dismiss();

 private:
  void run(Index count, void (*call)(const void* function, Index share), const void* function);
  void lead(Job& job, Index busy);
  void recruit(Index wanted);

  const Index size_;
  Index hired_ = 0, barriers_ = 0;
  Worker* workers_[kMaxThreads - 1];
};

// What all teams of the process have done so far; the tests count with it.
struct Tally {
  Index hires, barriers;
};
Tally tally();

// While it lives, work from this thread also uses at most `threads` threads, this one included.
class ThreadScope : FlushDenormals {
 public:
  explicit ThreadScope(int threads, Worker* borrowed = nullptr);
  ~ThreadScope();

 private:
  Index worker_limit_;
  Worker* borrowed_;
};

// OpenMP's GOMP_parallel. Null goes back to the pool, as a forked child does by itself.
using Lender = void (*)(void (*function)(void*), void* data, unsigned threads, unsigned flags);
void borrow_threads_from(Lender lender);

// Calls `pass` in a ThreadScope. Its teams have `threads` threads in all: the lender's if there is
// one, and otherwise some of the pool's first `limit`. The caller must not flush denormals yet,
// since the threads that the lender starts would inherit that for good.
void with_threads(Index threads, int limit, const std::function<void()>& pass);

}  // namespace keras_rnn
