// What the forward and the backward pass share: the schedule, and its steps in chunks.
#pragma once

#include <deque>

#include "chains.h"
#include "connection.h"

namespace keras_rnn::KERAS_RNN_TARGET {

inline Index chunk_capacity(const Schedule& schedule, Index wanted) {
  return std::max(schedule.widest_group(), std::min(wanted, schedule.longest_group()));
}

// Packing costs about as much as four passes of a tile over unpacked weights. A step or two of a
// few rows, as in streaming, is done sooner without.
inline bool is_worth_packing(Index batch, Index steps) {
  return steps * divide_up(batch, kTileRows) > 4;
}

// Makes a part from `arguments` for each of the schedule's. A part's thread calls begin(), then
// run(chunk) for its chunks of at most `capacity` entries, in order or in reverse, and then end().
template <class Part, class... Arguments>
std::deque<Part> run_parts(const Schedule& schedule, Index capacity, bool reversed,
                           const Arguments&... arguments) {
  std::vector<std::vector<Chunk>> chunks;
  std::vector<Index> lengths;
  // They are made here, so that no threads queue for memory; and last first, so that each gets the
  // buffers that it had in the call before.
  std::deque<Part> parts;
  for (Index i = 0; i < schedule.division().parts; ++i) {
    lengths.push_back(chunks.emplace_back(schedule.chunks(i, capacity)).size());
    parts.emplace_front(arguments...);
  }
  run_chains(lengths, [&](Index i, Index link) {
    if (link == 0) parts[i].begin();
    parts[i].run(chunks[i][reversed ? lengths[i] - 1 - link : link]);
    if (link == lengths[i] - 1) parts[i].end();
  });
  return parts;
}

// What one thread needs for its units of each step.
template <class Real>
struct Member {
  Member(const Side<Real>& side, Index max_rows, Columns columns)
      : recurrent(side, max_rows, nullptr),
        columns(columns),
        first(columns.begin * kLanes<Real>),
        padded_count(columns.count() * kLanes<Real>),
        count(std::min(padded_count, side.units - first)),
        reader(count) {}

  Connection<Real> recurrent;
  const Columns columns;
  const Index first, padded_count, count;  // of its units
  const RowReader<Real> reader;
};

template <class Real>
struct Plan {
  Plan(const Layout& layout, const Problem<Real>& p, bool trains)
      : problem(p),
        input(input_side(layout, p)),
        recurrent(recurrent_side(layout, p)),
        width(padded<Real>(p.units)),
        line(layout.slots * width),
        sums(layout.product_slots() * width),
        states(layout.states),
        starts_from_zero(std::all_of(p.initial_states[0], p.initial_states[0] + p.batch * p.units,
                                     [](Real h) { return h == 0; })),
        schedule(p.batch, p.steps, p.mask, p.options, cost(layout, p, trains)) {}

  static Cost cost(const Layout& layout, const Problem<Real>& p, bool trains) {
    constexpr Index kActivationWork = 32;  // in multiply-adds, with the copies around it
    const Index width = padded<Real>(p.units), vectors = layout.gates * width / kLanes<Real>;
    Cost cost = {};
    cost.vector_bytes = kVectorBytes;
    cost.trains = trains;
    cost.recurrent_work = vectors * p.units;
    cost.cell_work = vectors * kActivationWork;
    cost.input_work = vectors * p.features;
    cost.most_members = divide_up(width * sizeof(Real), kCacheLine);
    // Forward they hand on h, and backward the gradient of every gate.
    cost.state_bytes = (1 + layout.gates) * width * sizeof(Real) / 2;
    cost.entry_bytes = (layout.slots * width + p.units) * sizeof(Real);
    cost.weight_bytes = vectors * (p.features + p.units) * kVectorBytes;
    return cost;
  }

  // Each part is made from this plan, its capacity and `arguments`.
  template <class Part, class... Arguments>
  std::deque<Part> run(bool reversed, const Arguments&... arguments) const {
    const Index capacity = chunk_capacity(schedule, kChunkEntries);
    return run_parts<Part>(schedule, capacity, reversed, *this, capacity, arguments...);
  }

  // If the steps are too small to share, the other threads do the work that need not wait for
  // them, one chunk ahead or behind.
  bool overlaps() const { return schedule.division().threads > 1 && members() == 1; }
  Index members() const { return schedule.division().members; }

  // Each gets whole cache lines, so that no two write to the same one.
  std::deque<Member<Real>> make_members() const {
    constexpr Index kPerLine = kCacheLine / kVectorBytes;
    const Index vectors = recurrent.vectors(), lines = divide_up(vectors, kPerLine);
    const auto border = [&](Index i) {
      return std::min(lines * i / members() * kPerLine, vectors);
    };
    std::deque<Member<Real>> made;
    for (Index i = 0; i < members(); ++i) {
      made.emplace_back(recurrent, schedule.widest_group(), Columns{border(i), border(i + 1)});
    }
    return made;
  }

  void gather_inputs(const std::vector<Entry>& entries, Rows<Real> to, Team& team) const {
    const Rows<const Real> x{problem.x, problem.features};
    const Real* const end = x[problem.batch * problem.steps];
    const RowReader<Real> reader(x.stride);
    for_entries(entries, x.stride, team, [&](Index i, const Entry& entry) {
      reader.copy(x[schedule.input_index(entry.row, entry.position)], end, to[i]);
    });
  }

  // Calls function(index, entry), which moves `count` numbers, for each entry.
  template <class Function>
  void for_entries(const std::vector<Entry>& entries, Index count, Team& team,
                   Function function) const {
    constexpr Index kBytesPerShare = 16 * 1024;
    const Index size = entries.size();
    const Index shares =
        std::clamp<Index>(size * count * sizeof(Real) / kBytesPerShare, 1, team.size());
    team.run_ranges(shares, size, [&](Index begin, Index end) {
      for (Index i = begin; i < end; ++i) function(i, entries[i]);
    });
  }

  // Each state of a group's rows, to and from its place in a row that holds them side by side.
  void gather_states(const RowGroup& group, const States<const Real>& from, Rows<Real> to) const {
    for_states(group, [&](int state, Index i, Index row) {
      copy_row(from[state] + row * problem.units, problem.units, to[i] + state * width);
    });
  }
  void scatter_states(const RowGroup& group, Rows<const Real> from, const States<Real>& to) const {
    for_states(group, [&](int state, Index i, Index row) {
      copy_row(from[i] + state * width, problem.units, to[state] + row * problem.units);
    });
  }
  template <class Function>
  void for_states(const RowGroup& group, Function function) const {
    for (int state = 0; state < states; ++state) {
      for (std::size_t i = 0; i < group.rows.size(); ++i) function(state, i, group.rows[i]);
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
