// What the forward and the backward pass share: the schedule, and its steps in chunks.
#pragma once

#include <optional>

#include "connection.h"
#include "relay.h"

namespace keras_rnn::KERAS_RNN_TARGET {

// Products that need not wait for the previous step (the input product, and the gradients of the
// input and the weights) take this many entries at once: enough to pay for reading the weights, and
// few enough to stay in the cache. No gate gradient outlives its chunk.
constexpr Index kChunkEntries = 96;

inline Index chunk_capacity(const Schedule& schedule, Index wanted) {
  return std::max(schedule.widest_band(), std::min(wanted, schedule.entry_count()));
}

// Packing costs about as much as four passes of a tile over unpacked weights. A step or two of a
// few rows, as in streaming, is done sooner without.
inline bool is_worth_packing(Index batch, Index steps) {
  return steps * divide_up(batch, kTileRows) > 4;
}

// Calls part.run(chunk) for all chunks of at most `capacity` entries, in order or in reverse.
// Each part is made from `arguments` by the thread that starts it.
template <class Part, class... Arguments>
std::vector<std::optional<Part>> run_parts(const Schedule& schedule, Index capacity, bool reversed,
                                           const Arguments&... arguments) {
  std::vector<std::vector<Chunk>> chunks;
  std::vector<Index> lengths;
  for (Index i = 0; i < schedule.part_count(); ++i) {
    lengths.push_back(chunks.emplace_back(schedule.chunks(i, capacity)).size());
  }
  std::vector<std::optional<Part>> parts(chunks.size());
  run_chains(lengths, [&](Index i, Index link) {
    if (link == 0) parts[i].emplace(arguments...);
    parts[i]->run(chunks[i][reversed ? lengths[i] - 1 - link : link]);
  });
  return parts;
}

template <class Real>
struct Plan {
  Plan(const Layout& layout, const Problem<Real>& p)
      : problem(p),
        input(input_side(layout, p)),
        recurrent(recurrent_side(layout, p)),
        width(padded<Real>(p.units)),
        line(layout.slots * width),
        sums(layout.product_slots() * width),
        states(layout.states),
        starts_from_zero(std::all_of(p.initial_states[0], p.initial_states[0] + p.batch * p.units,
                                     [](Real h) { return h == 0; })),
        schedule(p.batch, p.steps, p.mask, p.options, cost(layout, p)) {}

  static Cost cost(const Layout& layout, const Problem<Real>& p) {
    constexpr Index kActivationWork = 32;  // in multiply-adds, with the copies around it
    const Index vectors = layout.gates * padded<Real>(p.units) / kLanes<Real>;
    return {vectors * (p.features + p.units + kActivationWork), vectors * p.units * kVectorBytes};
  }

  // Each part is made from this plan, its capacity and `arguments`.
  template <class Part, class... Arguments>
  std::vector<std::optional<Part>> run(bool reversed, const Arguments&... arguments) const {
    const Index capacity = chunk_capacity(schedule, kChunkEntries);
    return run_parts<Part>(schedule, capacity, reversed, *this, capacity, arguments...);
  }

  // If the steps are too small to share, a second thread does the work that need not wait for
  // them, one chunk ahead or behind.
  bool has_spare_thread() const {
    const Index depth = recurrent.gates * recurrent.units;
    return schedule.threads_per_part() > 1 &&
           worthwhile_shares(schedule.widest_band(), depth, recurrent.vectors()) < 2;
  }

  void gather_inputs(const std::vector<Entry>& entries, Rows<Real> to) const {
    const Rows<const Real> x{problem.x, problem.features};
    for (const Entry& entry : entries) {
      copy_row(x[schedule.input_index(entry.row, entry.position)], x.stride, to.data);
      to.data += to.stride;
    }
  }

  // Each state of a band's rows, to and from its place in a row that holds them side by side.
  void gather_states(const Band& band, const States<const Real>& from, Rows<Real> to) const {
    for_states(band, [&](int state, Index i, Index row) {
      copy_row(from[state] + row * problem.units, problem.units, to[i] + state * width);
    });
  }
  void scatter_states(const Band& band, Rows<const Real> from, const States<Real>& to) const {
    for_states(band, [&](int state, Index i, Index row) {
      copy_row(from[i] + state * width, problem.units, to[state] + row * problem.units);
    });
  }
  template <class Function>
  void for_states(const Band& band, Function function) const {
    for (int state = 0; state < states; ++state) {
      for (std::size_t i = 0; i < band.rows.size(); ++i) function(state, i, band.rows[i]);
    }
  }

  // Into an array of shape (B, T, H).
  Index output_offset(Index row, Index position) const {
    return (row * problem.steps + position) * problem.units;
  }

  const Problem<Real>& problem;
  const Side<Real> input, recurrent;
  const Index width;  // of a slot
  const Index line;   // of all slots
  const Index sums;   // of those that biases and products land in
  const int states;
  const bool starts_from_zero;  // so that the first step needs no product with h
  const Schedule schedule;
};

}  // namespace keras_rnn::KERAS_RNN_TARGET
