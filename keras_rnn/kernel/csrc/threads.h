// A persistent pool of threads. It survives fork, and serves any number of callers at once.
#pragma once

#include <cstdint>

#include "kernel.h"

namespace keras_rnn {

void run_shares(Index count, void (*call)(const void* function, Index share), const void* function);

// Calls function(0) ... function(count - 1), each on a thread of its own if one is free and
// otherwise on the caller's, so shares must not wait for one another. Calls may nest. If a share
// runs out of memory, std::bad_alloc is thrown here after all shares have ended.
template <class Function>
void run_shares(Index count, const Function& function) {
  if (count == 1) return function(0);
  run_shares(
      count, [](const void* f, Index share) { (*static_cast<const Function*>(f))(share); },
      &function);
}

// Calls function(begin, end) on `count` even ranges of [0, size).
template <class Function>
void run_ranges(Index count, Index size, const Function& function) {
  run_shares(count,
             [&](Index share) { function(size * share / count, size * (share + 1) / count); });
}

// While it lives, denormal numbers count as zero, as they do in TensorFlow. Vanishing gradients and
// fading states pass through them, and many processors take a hundred times as long there.
class FlushDenormals {
 public:
  FlushDenormals();
  ~FlushDenormals();
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;

 private:
  std::uint64_t float_mode_;
};

// While it lives, work from this thread also uses at most `threads` threads, this one included.
class ThreadScope : FlushDenormals {
 public:
  explicit ThreadScope(int threads);
  ~ThreadScope();

 private:
  Index worker_limit_;
};

}  // namespace keras_rnn
