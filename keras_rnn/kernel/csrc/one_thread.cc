// Takes the place of threads.cc, chains.cc and reservation.cc in a build for inference alone.
#ifdef KERAS_RNN_INFERENCE_ONLY

#include "chains.h"
#include "reservation.h"
#include "threads.h"

namespace keras_rnn {

void Team::run(Index count, void (*call)(const void*, Index), const void* function) {
  for (Index share = 0; share < count; ++share) call(function, share);
}
void Team::dismiss() {}

ThreadScope::ThreadScope(int, Worker*) {}
ThreadScope::~ThreadScope() {}

CoreReservation::CoreReservation(Index threads, Index, double work)
    : threads_(threads), work_(work) {}
CoreReservation::~CoreReservation() {}

void run_chains(const std::vector<Index>& lengths,
                const std::function<void(Index, Index)>& run_link) {
  for (std::size_t chain = 0; chain < lengths.size(); ++chain) {
    for (Index link = 0; link < lengths[chain]; ++link) run_link(chain, link);
  }
}

}  // namespace keras_rnn

#endif
