// The scratch memory of streams. It is many times as large as their states, and needed only during
// a call, so many streams can share a few workspaces.
#pragma once

#include <atomic>
#include <utility>

#include "workspace.h"

namespace keras_rnn {

template <class Real>
class Scratch {
 public:
  struct Slot {
    Slot(const ModelFile& file, Index block, Index batch) : space(file, file.stream) {
      measure_frames(file, space, block);
      space.allocate(batch);
    }

    alignas(kCacheLine) std::atomic<bool> is_busy = false;
    Workspace<Real> space;
    Index fitted = 0;  // The workspace is arranged for so many frames.
    Slot* next = nullptr;
  };

  // Holds a slot for one call. It tries first the one that the stream had last.
  class Claim {
   public:
    Claim(Scratch& scratch, Slot*& last, Carried<Real>& states)
        : slot(*(last = last && try_to_take(*last) ? last : scratch.take())), states_(states) {
      slot.space.attach(states);
    }
    ~Claim() {
      slot.space.detach(states_);
      slot.is_busy.store(false, std::memory_order_release);
    }

    Slot& slot;

   private:
    Carried<Real>& states_;
  };

  Scratch(const ModelFile& file, Index batch)
      : batch(batch), block(block_of(file, batch)), file_(file) {}

  ~Scratch() {
    for (Slot* slot = first_; slot;) delete std::exchange(slot, slot->next);
  }

  // Makes room for one more stream, so that its calls need not allocate.
  Carried<Real> add_stream() {
    constexpr int kMostPrepared = 16;
    if (!first_ || slots_ < std::min(streams_ + 1, kMostPrepared)) add_slot(false);
    ++streams_;
    return first_.load()->space.make_states();
  }

  void remove_stream() { --streams_; }

  const Index batch, block;  // A call goes through its frames in blocks of so many.

 private:
  static Index block_of(const ModelFile& file, Index batch) {
    constexpr Index kBlockBytes = 1 << 20, kBlockFrames = 96;
    Workspace<Real> space(file, file.stream);
    const Index period = file.stream.period;
    const Index bytes = measure_frames(file, space, period) * sizeof(Real);
    return period *
           std::max<Index>(std::min(kBlockBytes / bytes / batch, kBlockFrames / period), 1);
  }

  static bool try_to_take(Slot& slot) {
    return !slot.is_busy.exchange(true, std::memory_order_acquire);
  }

  Slot* take() {
    for (Slot* slot = first_; slot; slot = slot->next) {
      if (try_to_take(*slot)) return slot;
    }
    return add_slot(true);
  }

  Slot* add_slot(bool is_busy) {
    Slot* const slot = new Slot(file_, block, batch);
    slot->is_busy = is_busy;
    for (slot->next = first_; !first_.compare_exchange_weak(slot->next, slot);) {
    }
    ++slots_;
    return slot;
  }

  const ModelFile& file_;
  std::atomic<Slot*> first_ = nullptr;
  std::atomic<int> slots_ = 0, streams_ = 0;
};

}  // namespace keras_rnn
