#include "reservation.h"

#include <condition_variable>
#include <mutex>
#include <new>

#include "platform.h"

namespace keras_rnn {
namespace {

struct Queue {
  std::mutex mutex;
  std::condition_variable shortened;
  CoreReservation* last = nullptr;
};

// Never destroyed, since calls may outlive main. A forked child has no calls, and starts anew.
Queue& queue() {
  static Queue* const instance = [] {
    auto* created = new Queue;
    platform::at_fork(nullptr, nullptr, [] { new (&queue()) Queue; });
    return created;
  }();
  return *instance;
}

}  // namespace

CoreReservation::CoreReservation(Index threads, Index cores, double work)
    : threads_(threads), work_(work) {
  if (threads == 1) return;
  std::unique_lock lock(queue().mutex);
  earlier_ = queue().last;
  queue().last = this;
  queue().shortened.wait(lock, [&] {
    Index taken = 0;
    for (const CoreReservation* other = earlier_; other; other = other->earlier_) {
      if (other->work_ <= 2 * work) taken += other->threads_;
    }
    return taken == 0 || taken + threads <= cores;
  });
}

CoreReservation::~CoreReservation() {
  if (threads_ == 1) return;
  const std::lock_guard lock(queue().mutex);
  CoreReservation** link = &queue().last;
  while (*link != this) link = &(*link)->earlier_;
  *link = earlier_;
  queue().shortened.notify_all();
}

}  // namespace keras_rnn
