// The pool: many callers, nesting, failure, denormals, borrowed threads and fork.
#include "threads.h"

#ifndef _WIN32
#include <sys/wait.h>
#include <unistd.h>
#endif

#include <algorithm>
#include <atomic>
#include <chrono>
#include <new>
#include <thread>
#include <vector>

#include "buffer.h"
#include "check.h"
#include "lender.h"
#include "reservation.h"

namespace {

using namespace keras_rnn;

template <class Condition>
bool comes_true(Condition condition) {
  for (int i = 0; i < 30000 && !condition(); ++i) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return condition();
}

void check_each_share_runs_once() {
  const ThreadScope scope(4);
  Team team(2);
  for (int round = 0; round < 300; ++round) {
    int runs[3][5] = {};
    team.run(3, [&](Index i) {
      const Buffer buffer(100000);
      Team(5).run(5, [&](Index j) { buffer.as<int>()[j] = 1; });
      for (int j = 0; j < 5; ++j) runs[i][j] += buffer.as<int>()[j], buffer.as<int>()[j] = 0;
    });
    for (const auto& row : runs) {
      for (int count : row) CHECK(count == 1, "a share ran %d times", count);
    }
  }
}

// The first share waits, so only another thread can run the second.
void check_a_worker_helps_and_flushes_denormals() {
  volatile float small = 1e-30f;
  std::atomic<bool> began{false};
  bool overlapped = false;
  float products[2];
  {
    const ThreadScope scope(2);
    Team(2).run(2, [&](Index share) {
      products[share] = small * 1e-10f;
      if (share == 1) began = true;
      if (share == 0) overlapped = comes_true([&] { return began.load(); });
    });
  }
  CHECK(overlapped, "no worker came");
  CHECK(products[0] == 0 && products[1] == 0, "denormals were not flushed");
  CHECK(small * 1e-10f != 0, "the caller's mode was not restored");
}

// Every share waits for all others, so each needs a thread, whoever posts to it and wakes it.
void check_a_large_team_keeps_its_workers_and_their_shares() {
  constexpr Index kSize = 64;
  const ThreadScope scope(kSize);
  const Tally before = tally();
  std::thread::id owners[3][kSize];
  {
    Team team(kSize);
    for (auto& owner : owners) {
      std::atomic<Index> arrived{0};
      team.run(kSize, [&](Index share) {
        owner[share] = std::this_thread::get_id();
        ++arrived;
        CHECK(comes_true([&] { return arrived == kSize; }), "only %td came", arrived.load());
      });
      std::this_thread::sleep_for(std::chrono::milliseconds(20));  // so that they fall asleep
    }
  }
  CHECK(std::equal(owners[0], owners[0] + kSize, owners[2]), "the shares changed hands");
  CHECK(tally().hires - before.hires == kSize - 1, "%td", tally().hires - before.hires);
}

// The only worker is another team's until the first share ends.
void check_a_team_hires_a_worker_that_comes_free() {
  const ThreadScope scope(2);
  Team other(2);
  other.run(2, [](Index) {});
  std::atomic<bool> began{false};
  Team(3).run(3, [&](Index share) {
    if (share == 0) other.dismiss();
    if (share == 1) CHECK(comes_true([&] { return began.load(); }), "no worker came");
    if (share == 2) began = true;
  });
}

void check_calls_queue_unless_they_fit_or_are_short() {
  std::atomic<bool> began{false};
  std::thread waiting;
  {
    const CoreReservation first(6, /*cores=*/8, /*work=*/100);
    std::thread([] {
      CoreReservation(2, 8, 100);
      CoreReservation(1, 1, 100);
      CoreReservation(8, 8, 10);
    }).join();
    waiting = std::thread([&] {
      const CoreReservation second(6, 8, 100);
      began = true;
    });
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    CHECK(!began, "two calls took the same cores");
  }
  waiting.join();
}

void check_failure_reaches_the_caller() {
  const ThreadScope scope(3);
  bool caught = false;
  try {
    Team(3).run(3, [](Index share) {
      if (share == 2) throw std::bad_alloc();
    });
  } catch (const std::bad_alloc&) {
    caught = true;
  }
  CHECK(caught, "the failure was lost");
}

// Each share of the inner teams waits for all others, so every borrowed thread must take one.
void check_borrowed_threads_serve_nested_teams() {
  borrow_threads_from(lend<6>);
  std::atomic<int> arrived{0}, lent{0};
  with_threads(4, 4, [&] {
    Team(2).run(2, [&](Index) {
      Team(2).run(2, [&](Index) {
        ++arrived, lent += is_lent;
        CHECK(comes_true([&] { return arrived == 4; }), "only %d came", arrived.load());
      });
    });
    std::this_thread::sleep_for(std::chrono::milliseconds(20));  // so that they leave from sleep
  });
  CHECK(lent == 3, "%d were borrowed", lent.load());
}

void check_a_lender_may_send_nobody_and_passes_failure_on() {
  borrow_threads_from(lend<1>);
  int runs = 0;
  try {
    with_threads(8, 8, [&] {
      Team(8).run(8, [&](Index) { ++runs; });
      throw std::bad_alloc();
    });
    CHECK(false, "the failure was lost");
  } catch (const std::bad_alloc&) {
    CHECK(runs == 8, "%d shares ran", runs);
  }
}

void check_no_borrowing_for_one_thread_or_after_a_delay() {
  borrow_threads_from([](void (*function)(void*), void* data, unsigned, unsigned) {
    lend<2>(function, data, 0, 0);
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
  });
  const int before = borrowings;
  with_threads(1, 1, [] {});
  CHECK(borrowings == before, "one thread borrowed threads");
  with_threads(2, 2, [] {});
  with_threads(2, 2, [] {});
  CHECK(borrowings == before + 1, "%d borrowings", borrowings - before);
}

void check_fork() {
#ifndef _WIN32
  std::fflush(stdout);
  borrow_threads_from([](void (*)(void*), void*, unsigned, unsigned) { _exit(1); });
  const CoreReservation of_the_parent(2, 2, 1);
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    CoreReservation(2, 2, 1);
    with_threads(2, 2, [] {});
    check_a_worker_helps_and_flushes_denormals();
    check_each_share_runs_once();
    _exit(0);
  }
  int status = 0;
  CHECK(waitpid(child, &status, 0) == child && status == 0, "the child's status is %d", status);
#endif
}

}  // namespace

void test_threads() {
  std::vector<std::thread> callers;
  for (int i = 0; i < 8; ++i) callers.emplace_back(check_each_share_runs_once);
  for (auto& caller : callers) caller.join();
  check_a_large_team_keeps_its_workers_and_their_shares();
  check_a_team_hires_a_worker_that_comes_free();
  check_calls_queue_unless_they_fit_or_are_short();
  check_failure_reaches_the_caller();
  check_a_worker_helps_and_flushes_denormals();
  check_borrowed_threads_serve_nested_teams();
  check_a_lender_may_send_nobody_and_passes_failure_on();
  check_no_borrowing_for_one_thread_or_after_a_delay();
  // Sanitizers and qemu cannot start a thread in the child of a threaded process.
  if (!std::getenv("SKIP_FORK")) check_fork();
  borrow_threads_from(nullptr);
}
