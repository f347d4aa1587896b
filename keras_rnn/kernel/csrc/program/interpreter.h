// Runs a step program over a sequence, with the schedule and the product of the built-in cells.
#pragma once

#include "../plan.h"
#include "convolution.h"
#include "instructions.h"

namespace keras_rnn::KERAS_RNN_TARGET {

// Moves rows between the lines and the arrays of a pass.
template <class Real>
class Transfers {
 public:
  Transfers(const Program& program, const Pass<Real>& pass, const Schedule& schedule)
      : program_(program), pass_(pass), schedule_(schedule) {}

  void load(const Instruction& load, const Entry* entries, Index rows, Rows<Real> to) const {
    const Index number = load.sizes[0];
    const auto [timing, width] = program_.inputs[number];
    const Rows<const Real> array{pass_.inputs[number], width};
    for (Index i = 0; i < rows; ++i) {
      const Entry& entry = entries[i];
      if (load.is_once_for_each_row() && !begins_row(entry)) continue;
      if (timing == Timing::kOutput && pass_.only_last_output && !gives_last_output(entry)) {
        std::fill_n(to[i], width, Real{0});
        continue;
      }
      const Real* from = array[index(timing, entry)];
      copy_row(from, width, to[i]);
      if (timing != Timing::kOutput || pass_.only_last_output) continue;
      // The masked steps that follow repeat this output, unless they are zero.
      for (Index later = entry.position + 1; later < entry.next && repeats(); ++later) {
        from += width;
        for (Index k = 0; k < width; ++k) to[i][k] += from[k];
      }
    }
  }

  void store(Index number, const Entry* entries, Index rows, Rows<Real> from) const {
    const auto [timing, width] = program_.outputs[number];
    const Rows<Real> array{pass_.outputs[number], width};
    for (Index i = 0; i < rows; ++i) {
      Real* to = array[index(timing, entries[i])];
      if (timing == Timing::kRow) {
        for (Index k = 0; k < width; ++k) to[k] += from[i][k];
      } else if (!is_per_row(timing) || gives_last_output(entries[i])) {
        copy_row(from[i], width, to);
      }
    }
  }

  // The outer products of a row's steps add up to one matrix product, while no other row ends.
  void store_outer(const Instruction& i, const Chunk& chunk, const Frame<Real>& f) const {
    const RowGroup& group = *chunk.group;
    const Rows<Real> array{pass_.outputs[i.sizes[0]], i.width}, a = f[i.from[0]], b = f[i.from[1]];
    const Index height = i.sizes[1], width = i.sizes[2];
    for (Index step = chunk.begin, end = step; step < chunk.end; step = end) {
      const Index rows = group.running(step), first = chunk.offset(step);
      while (end < chunk.end && group.running(end) == rows) ++end;
      for (Index k = 0; k < rows; ++k) {
        multiply_unaligned<Real>({a[first + k], 1, rows * a.stride},
                                 {b[first + k], rows * b.stride, 1}, {array[group.rows[k]], width},
                                 height, end - step, width, /*adds=*/true);
      }
    }
  }

  void begin_row(Index row, Real* states) const {
    for (std::size_t i = 0; i < program_.states.size(); ++i) {
      const auto [place, width] = program_.states[i];
      copy_row(pass_.initial_states[i] + row * width, width, states + place);
    }
    for (std::size_t i = 0; i < program_.outputs.size(); ++i) {
      const auto [timing, width] = program_.outputs[i];
      if (is_per_row(timing)) std::fill_n(pass_.outputs[i] + row * width, width, Real{0});
    }
  }

  void end_row(Index row, const Real* states) const {
    for (std::size_t i = 0; i < program_.states.size(); ++i) {
      const auto [place, width] = program_.states[i];
      copy_row(states + place, width, pass_.final_states[i] + row * width);
    }
    for (std::size_t i = 0; pass_.mask && i < program_.outputs.size(); ++i) {
      const auto [timing, width] = program_.outputs[i];
      for (Index position = 0; !is_per_row(timing) && position < pass_.steps; ++position) {
        if (!schedule_.is_masked(row, position)) continue;
        Real* to = pass_.outputs[i] + index(timing, {row, 0, position, 0}) * width;
        if (timing == Timing::kOutput && position > 0 && repeats()) {
          copy_row(to - width, width, to);
        } else {
          std::fill_n(to, width, Real{0});
        }
      }
    }
  }

 private:
  bool repeats() const { return !pass_.options.zero_output_for_mask; }

  bool is_per_row(Timing timing) const {
    return Program::Sequence{timing, 0}.is_per_row(pass_.only_last_output);
  }

  bool begins_row(const Entry& entry) const {
    return program_.is_backward ? entry.next == pass_.steps : entry.previous < 0;
  }

  bool gives_last_output(const Entry& entry) const {
    return (repeats() ? entry.next : entry.position + 1) == pass_.steps;
  }

  Index index(Timing timing, const Entry& entry) const {
    if (timing == Timing::kInput) return schedule_.input_index(entry.row, entry.position);
    return is_per_row(timing) ? entry.row : entry.row * pass_.steps + entry.position;
  }

  const Program& program_;
  const Pass<Real>& pass_;
  const Schedule& schedule_;
};

// Fetches the saved lines of the next step bit by bit. The processor cannot guess them, since each
// instruction touches a short piece of each.
template <class Real>
class Lookahead {
 public:
  Lookahead() = default;
  Lookahead(const Real* begin, const Real* end, Index shares)
      : next_(begin), end_(end), share_(divide_up(end - begin, kPerLine * shares + 1)) {}

  KERAS_RNN_INLINE void fetch_a_share() {
    for (Index left = share_; left > 0 && next_ < end_; --left, next_ += kPerLine) {
      __builtin_prefetch(next_, 0, /*to L2*/ 2);
    }
  }

 private:
  static constexpr Index kPerLine = kCacheLine / sizeof(Real);
  const Real *next_ = nullptr, *end_ = nullptr;
  Index share_ = 0;
};

// The work, the scratch memory and the share of the gradients of one part.
template <class Real>
class alignas(kCacheLine) ProgramPart {
 public:
  ProgramPart(const Program& program, const Pass<Real>& pass, const Schedule& schedule,
              const BoundParameters<Real>& parameters, const std::deque<Filter<Real>>& filters,
              Index capacity)
      : team(schedule.division().threads),
        totals(1, program.stride(kTotals)),
        matrix_totals(program.parameters.size()),
        processor{program, parameters, &team},
        convolver(filters, team),
        program_(program),
        schedule_(schedule),
        transfers_(program, pass, schedule),
        saved_{pass.saved, program.stride(kSaved)},
        chunk_(capacity, program.stride(kChunk)),
        step_(schedule.widest_group(), program.stride(kStep)) {
    for (std::size_t i = 0; i < program.parameters.size(); ++i) {
      const auto [rows, columns, place, has_gradient] = program.parameters[i].over(pass.steps);
      if (!has_gradient || place >= 0) continue;
      matrix_totals[i].emplace(rows, divide_up(columns, kLanes<Real>));
    }
  }

  void begin() {
    has_begun = true;
    totals.clear();
    chunk_.clear();
    step_.clear();
    convolver.begin();
    for (const auto& matrix : matrix_totals) {
      if (matrix) matrix->clear();
    }
  }

  void end() { team.dismiss(); }

  void run(const Chunk& chunk) {
    const RowGroup& group = *chunk.group;
    const bool is_backward = program_.is_backward;
    const Index rows = group.rows.size(), steps = chunk.end - chunk.begin;
    if (is_backward ? chunk.is_last() : chunk.is_first()) {
      for (Index i = 0; i < rows; ++i) transfers_.begin_row(group.rows[i], step_[i]);
    }
    if (steps > 0) {
      schedule_.list_entries(chunk, entries_);
      run_phase(kBeforeLoop, chunk, 0, entries_.size());
      for (Index i = 0; i < steps; ++i) {
        const Index step = is_backward ? chunk.end - 1 - i : chunk.begin + i;
        run_phase(kInLoop, chunk, chunk.offset(step), group.running(step));
      }
      run_phase(kAfterLoop, chunk, 0, entries_.size());
    }
    if (is_backward ? chunk.is_first() : chunk.is_last()) {
      for (Index i = 0; i < rows; ++i) transfers_.end_row(group.rows[i], step_[i]);
    }
  }

  bool has_begun = false;  // it does not without rows
  Team team;
  const Scratch<Real> totals;
  std::vector<std::optional<Panels<Real>>> matrix_totals;
  Processor<Real> processor;
  Convolver<Real> convolver;

 private:
  void run_phase(Phase phase, const Chunk& chunk, Index first, Index rows) {
    const Frame<Real> frame{{{processor.parameters.shared.data, 0},
                             saved_.from(chunk.first_entry() + first),
                             chunk_.from(first),
                             step_.from(0),
                             {totals.data, 0}},
                            rows};
    processor.reversed ^= true;
    const auto& code = program_.phases[phase];
    Lookahead<Real> next_step =
        phase == kInLoop ? lookahead(chunk, first, rows) : Lookahead<Real>();
    for (const Instruction& i : code) {
      next_step.fetch_a_share();
      switch (i.opcode) {
        case Opcode::kProduct:
        case Opcode::kTransposedProduct:
          for_positions(i, frame, first, [&](const Frame<Real>& f, Index position) {
            processor.product(i, f, position);
          });
          break;
        case Opcode::kProductGradient:
          for_positions(i, frame, first, [&](const Frame<Real>& f, Index position) {
            add_product_gradient(i, f, position);
          });
          break;
        case Opcode::kStoreOuter:
          transfers_.store_outer(i, chunk, frame);
          break;
        case Opcode::kLookupGradient:
          add_lookup_gradient(i, frame);
          break;
        case Opcode::kConvolution:
        case Opcode::kTransposedConvolution:
        case Opcode::kConvolutionGradient:
          convolver.run(i, frame);
          break;
        case Opcode::kLoad:
          transfers_.load(i, &entries_[first], rows, frame[i.to]);
          break;
        case Opcode::kStore:
          transfers_.store(i.sizes[0], &entries_[first], rows, frame[i.from[0]]);
          break;
        default:
          processor.execute(i, frame);
      }
    }
  }

  Lookahead<Real> lookahead(const Chunk& chunk, Index first, Index rows) const {
    const Index begin = chunk.group->first_entry, end = begin + chunk.group->starts.back();
    const Index next = chunk.first_entry() + first + (program_.is_backward ? -rows : rows);
    return {saved_[std::max(next, begin)], saved_[std::min(next + rows, end)],
            static_cast<Index>(program_.phases[kInLoop].size())};
  }

  // Calls use(rows of the frame, the number of the matrix that they share).
  template <class Use>
  KERAS_RNN_INLINE void for_positions(const Instruction& i, const Frame<Real>& f, Index first,
                                      Use use) const {
    if (!program_.parameters[i.sizes[0]].is_per_step()) return use(f, 0);
    const Entry* const entries = &entries_[first];
    for (Index begin = 0, end = 0; begin < f.rows; begin = end) {
      while (end < f.rows && entries[end].position == entries[begin].position) ++end;
      use(f.part(begin, end), entries[begin].position);
    }
  }

  // gradient += a^T * d
  void add_product_gradient(const Instruction& i, const Frame<Real>& f, Index position) const {
    const auto [number, first_row, rows] = i.sizes;
    const Rows<Real> a = f[i.from[0]];
    const Vectors<Real> c =
        matrix_totals[number]->from(position * program_.parameters[number].rows + first_row, 0);
    multiply<Real>({rows,
                    f.rows,
                    divide_up(i.width, kLanes<Real>),
                    {a.data, 1, a.stride},
                    as_vectors(f[i.from[1]].read_only()),
                    c.read_only(),
                    c},
                   processor.team);
  }

  void add_lookup_gradient(const Instruction& i, const Frame<Real>& f) {
    processor.look_up(i, f, [&](Index row, Index found) {
      for (Index column = 0; column < i.width; column += kLanes<Real>) {
        vector_at(matrix_totals[i.sizes[0]]->at(found, column / kLanes<Real>)) +=
            vector_at(f[i.from[1]][row] + column);
      }
    });
  }

  const Program& program_;
  const Schedule& schedule_;
  const Transfers<Real> transfers_;
  const Rows<Real> saved_;
  const Scratch<Real> chunk_, step_;
  std::vector<Entry> entries_;
};

template <class Real>
void write_gradient(const Program::Parameter& parameter, Index number,
                    const std::vector<const ProgramPart<Real>*>& parts, Team& team, Real* to) {
  if (parameter.place < 0) {
    std::vector<Vectors<const Real>> totals;
    for (const auto* part : parts) totals.push_back(part->matrix_totals[number]->read_only());
    unpack_sum(as_side<Real>(to, 0, parameter.rows, parameter.columns), totals, team, to);
    for (const auto* part : parts) part->convolver.add_gradient_of(number, to);
    return;
  }
  const Index size = parameter.rows * parameter.columns;
  std::fill_n(to, size, Real{0});
  for (const auto* part : parts) {
    for (Index k = 0; k < size; ++k) to[k] += part->totals.data[parameter.place + k];
  }
}

template <class Real>
Schedule schedule_of(const Program& program, const Pass<Real>& pass) {
  Cost cost = {};
  cost.vector_bytes = kVectorBytes;
  cost.trains = program.is_backward || program.stride(kSaved) > 0;
  cost.recurrent_work = divide_up(program.recurrent_weights, kLanes<Real>);
  // A team shares only products, and the program does not say how much of the rest they are.
  const Index rest =
      std::max<Index>(divide_up(program.work, kLanes<Real>) - cost.recurrent_work, 0);
  cost.serial_work = cost.input_work = divide_up(rest, 2);
  for (const auto& state : program.states) cost.state_bytes += state.width * sizeof(Real);
  cost.most_members = std::max<Index>(cost.state_bytes / kCacheLine, 1);
  cost.entry_bytes = program.stride(kSaved) * sizeof(Real) + cost.state_bytes;
  bool has_matrices_per_step = false;
  for (const auto& each : program.parameters) {
    has_matrices_per_step |= each.is_per_step();
    cost.weight_bytes += each.over(pass.steps).rows * each.columns * sizeof(Real);
  }
  // Wide rows go in smaller groups, which stay cached unless the weights are larger still. Without
  // saved values, the lines of a step are taken to hold a few times as much as its states.
  constexpr Index kGroupBytes = 256 * 1024, kLinesPerState = 4;
  Index row_bytes = std::max({cost.entry_bytes, kLinesPerState * cost.state_bytes, Index{1}});
  for (const auto& input : program.inputs) {
    if (input.timing == Timing::kRow) row_bytes += input.width * sizeof(Real);
  }
  const Index fitting = std::max(kGroupBytes, 2 * cost.weight_bytes) / row_bytes;
  cost.most_rows = std::clamp<Index>(fitting, 1, kMaxGroupRows);
  cost.chunk_entries = kChunkEntries * cost.most_rows / kMaxGroupRows;
  // While the weights stay cached, a step's saved lines are best few enough to be fetched ahead.
  constexpr Index kFetchedBytes = 48 * 1024, kEnoughRows = 16, kEnoughSteps = 6;
  const bool are_cached = program.recurrent_weights * Index{sizeof(Real)} <= kGroupBytes;
  if (cost.trains && are_cached && pass.steps >= kEnoughSteps && !has_matrices_per_step) {
    const Index fetched = kFetchedBytes / std::max<Index>(cost.entry_bytes, 1);
    cost.most_rows = std::min(cost.most_rows, std::max(fetched, kEnoughRows));
  }
  return {pass.batch, pass.steps, pass.mask, pass.options, cost};
}

template <class Real>
bool interpret_bound(const Program& program, const Pass<Real>& pass, const Schedule& schedule,
                     const BoundParameters<Real>& parameters) {
  // A chunk of wide lines takes fewer steps, so that it stays in the cache.
  constexpr Index kChunkBytes = 768 * 1024;
  const Index line_bytes = (program.stride(kChunk) + 1) * sizeof(Real);
  const Index capacity =
      chunk_capacity(schedule, std::clamp<Index>(kChunkBytes / line_bytes, 1, kChunkEntries));
  std::deque<Filter<Real>> filters;
  for (const Convolution& c : program.convolutions) {
    Team team(schedule.threads());
    const Index entries = std::max<Index>(pass.batch * pass.steps, 1);
    const Index points = choose_points(c, entries, std::max<Index>(schedule.widest_group(), 1));
    filters.emplace_back(c, points, parameters.raw[c.parameter], team);
  }
  const auto all = run_parts<ProgramPart<Real>>(schedule, capacity, program.is_backward, program,
                                                pass, schedule, parameters, filters, capacity);
  std::vector<const ProgramPart<Real>*> parts;
  for (const auto& part : all) {
    if (part.has_begun) parts.push_back(&part);
  }
  Team team(schedule.threads());
  auto gradient = pass.gradients.begin();
  for (std::size_t i = 0; i < program.parameters.size(); ++i) {
    if (!program.parameters[i].has_gradient) continue;
    write_gradient(program.parameters[i].over(pass.steps), i, parts, team, *gradient++);
  }
  return std::all_of(parts.begin(), parts.end(),
                     [](auto* part) { return part->processor.indices_fit; });
}

template <class Real>
bool interpret(const Program& program, const Pass<Real>& pass) {
  const ThreadScope scope(pass.options.threads);
  const Schedule schedule = schedule_of(program, pass);
  const CoreReservation reservation = schedule.reserve_cores();
  PackedMatrices<Real> matrices(schedule.threads(), is_worth_packing(pass.batch, pass.steps));
  return interpret_bound<Real>(program, pass, schedule,
                               {program, pass.parameters, matrices, pass.steps});
}

}  // namespace keras_rnn::KERAS_RNN_TARGET
