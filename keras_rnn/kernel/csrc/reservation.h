// Lets calls that each want most of the cores go one after the other.
//
// A framework runs the two directions of a bidirectional layer at once. Their threads would then
// push each other off the cores, and each call would wait for its slowest part.
#pragma once

#include "kernel.h"

namespace keras_rnn {

// Waits until `threads` of the `cores` are free of earlier calls. Calls with more than twice the
// `work` do not count, so that a short one never queues behind a long one.
class CoreReservation {
 public:
  CoreReservation(Index threads, Index cores, double work);
  ~CoreReservation();
  CoreReservation(const CoreReservation&) = delete;
  CoreReservation& operator=(const CoreReservation&) = delete;

 private:
  const Index threads_;
  const double work_;
  CoreReservation* earlier_ = nullptr;
};

}  // namespace keras_rnn
