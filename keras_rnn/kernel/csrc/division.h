// How many threads a pass gets, and whether they divide its rows or its units.
//
// Rows are independent, so threads with rows of their own never wait. But each of them reads all
// weights at every step, and sums a gradient of them all. A team on the same rows divides the
// weights too, and pays with a barrier at every step. An estimate of the time decides.
#pragma once

#include "kernel.h"

namespace keras_rnn {

// More rows at once would push a step's gates out of the cache, and gain nothing.
constexpr Index kMaxGroupRows = 48;
// Products that need not wait for the previous step (the input product, and the gradients of the
// input and the weights) take this many entries at once: enough to pay for reading the weights, and
// few enough to stay in the cache. No gate gradient outlives its chunk.
constexpr Index kChunkEntries = 96;

// A forward pass and its backward pass must give the same, or they would not agree on the order of
// the saved gates. That is why it names no cache size: the same bits must come out on any machine.
struct Cost {
  Index vector_bytes;
  bool trains;
  // Of one step of one row, in multiply-adds of whole vectors.
  Index recurrent_work;
  Index cell_work;     // which a team divides along with the recurrent product
  Index serial_work;   // which it does not
  Index input_work;    // which need not wait for the step before
  Index most_members;  // of a team: the pieces that the units come in
  Index state_bytes;   // of a row: what the members of a team hand each other at each step
  Index entry_bytes;   // what training keeps of one step of one row
  Index weight_bytes;
  Index most_rows = kMaxGroupRows;      // of a group
  Index chunk_entries = kChunkEntries;  // which are fewer if the rows are wide

  double work() const { return 1.0 * recurrent_work + cell_work + serial_work + input_work; }
};

struct Division {
  Index parts = 1;    // each has rows of its own
  Index threads = 1;  // of each part
  Index members = 1;  // that share each step: all, or one while the others work ahead or behind
};

// `entries` are the valid steps of all rows.
Division divide(Index rows, Index entries, const Cost& cost, Index threads);

// What a core's own cache holds beside a chunk. Processors with AVX-512 have twice the usual.
constexpr Index cached_bytes(Index vector_bytes) { return (vector_bytes == 64 ? 768 : 384) << 10; }

}  // namespace keras_rnn
