// Stands in for OpenMP, whose library the sanitizers cannot follow.
#pragma once

#include <atomic>
#include <thread>
#include <vector>

#include "check.h"

inline thread_local bool is_lent = false;
inline std::atomic<int> borrowings{0};

template <int kThreads>
void lend(void (*function)(void*), void* data, unsigned, unsigned) {
  ++borrowings;
  std::vector<std::thread> others;
  for (int i = 1; i < kThreads; ++i) {
    others.emplace_back([=] {
      is_lent = true;
      function(data);
      // A thread inherits the mode of the one that starts it, and OpenMP would keep this one.
      volatile float small = 1e-30f;
      CHECK(small * 1e-10f != 0, "a borrowed thread goes on flushing denormals");
    });
  }
  function(data);
  for (auto& thread : others) thread.join();
}
