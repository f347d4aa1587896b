// Stands in for OpenMP, whose library the sanitizers cannot follow.
#pragma once

#include <atomic>
#include <thread>
#include <vector>

inline thread_local bool is_lent = false;
inline std::atomic<int> loans{0};

template <int kThreads>
void lend(void (*function)(void*), void* data, unsigned, unsigned) {
  ++loans;
  std::vector<std::thread> others;
  for (int i = 1; i < kThreads; ++i) {
    others.emplace_back([=] {
      is_lent = true;
      function(data);
    });
  }
  function(data);
  for (auto& thread : others) thread.join();
}
