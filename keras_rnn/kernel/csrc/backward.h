// Back-propagation through time.
#pragma once

#include <optional>

#include "collector.h"

namespace keras_rnn::KERAS_RNN_TARGET {

template <class Real>
struct BackwardWeights {
  BackwardWeights(const Plan<Real>& plan, bool with_input, Team&& team)
      : recurrent(plan.recurrent, team) {
    if (with_input) input.emplace(plan.input, team);
  }

  const TransposedWeights<Real> recurrent;
  std::optional<TransposedWeights<Real>> input;
};

// The work and the scratch memory of one part.
template <class Cell, class Real>
class alignas(kCacheLine) BackwardPart {
 public:
  BackwardPart(const Plan<Real>& plan, Index capacity, const BackwardWeights<Real>& weights,
               const Gradients<Real>& gradients)
      : plan_(plan),
        weights_(weights),
        gradients_(gradients),
        overlaps_(plan.overlaps()),
        team_(plan.schedule.division().threads - overlaps_),
        members_(plan.make_members()),
        d_states_(plan.schedule.widest_group(), plan.states * plan.width),
        traces_{{plan, capacity}, {plan, overlaps_ ? capacity : 0}},
        collector_(kLayout, plan, capacity, team_, weights.input ? &*weights.input : nullptr,
                   gradients) {}

  const WeightTotals<Real>* totals() const { return collector_.totals(); }

  void begin() const { d_states_.clear(); }

  void end() {
    pair_.dismiss();
    team_.dismiss();
  }

  void run(const Chunk& chunk) {
    const RowGroup& group = *chunk.group;
    if (chunk.is_last()) plan_.gather_states(group, gradients_.d_final_states, d_states_);
    Trace<Real>& trace = traces_[current_];
    const Trace<Real>& earlier = traces_[!current_];
    pair_.run(overlaps_ && !chunk.is_last() ? 2 : 1, [&](Index share) {
      share == 0 ? run_steps(chunk, trace) : collector_.collect(earlier);
    });
    current_ ^= overlaps_;
    if (!overlaps_ || chunk.is_first()) collector_.collect(trace);
    if (!chunk.is_first()) return;
    plan_.scatter_states(group, d_states_.read_only(), gradients_.d_initial_states);
    for (Index row : group.rows) collector_.clear_masked_inputs(row);
  }

 private:
  static constexpr const Layout& kLayout = Cell::kLayout;

  void run_steps(const Chunk& chunk, Trace<Real>& trace) {
    plan_.schedule.list_entries(chunk, trace.entries);
    trace.slots = Rows<const Real>{gradients_.saved, plan_.line}.from(chunk.first_entry());
    const bool has_zero_h = plan_.starts_from_zero && chunk.is_first() && chunk.end > 0;
    trace.zero_h_entries = has_zero_h ? chunk.group->running(0) : 0;
    // A product needs all members' gate gradients, but only the member's own units need its result.
    // So one barrier is enough for a substep: between the cell and the product.
    const Index members = plan_.members(), substeps = kLayout.substep_count;
    const Index begin = chunk.begin * substeps, end = chunk.end * substeps;
    for (Index at = end; at >= begin && begin < end; --at) {
      team_.run(members, [&](Index i) {
        if (at < end) run_product(members_[i], chunk, trace, at / substeps, at % substeps);
        if (at > begin)
          run_cell(members_[i], chunk, trace, (at - 1) / substeps, (at - 1) % substeps);
      });
    }
  }

  KERAS_RNN_INLINE void run_product(Member<Real>& member, const Chunk& chunk,
                                    const Trace<Real>& trace, Index step, int number) const {
    const Substep& substep = kLayout.substeps[number];
    const Index offset = chunk.offset(step);
    const Rows<Real> d_slots = trace.d_slots.from(offset);
    const bool to_h = substep.operand == kH;
    member.recurrent.backward(
        {&trace.entries[offset], chunk.group->running(step), substep.first_gate, substep.gates},
        member.columns, d_slots.read_only(), weights_.recurrent,
        to_h ? d_states_.from(0) : d_slots.from(0, substep.operand * plan_.width), /*add=*/to_h);
  }

  KERAS_RNN_INLINE void run_cell(const Member<Real>& member, const Chunk& chunk,
                                 const Trace<Real>& trace, Index step, int number) const {
    const Index offset = chunk.offset(step), rows = chunk.group->running(step),
                first = member.first;
    if (number == kLayout.substep_count - 1) {
      const Entry* entries = &trace.entries[offset];
      gather_previous_h(member, entries, rows, trace.previous_h.from(offset, first));
      if (gradients_.d_outputs) add_output_gradients(member, entries, rows);
      if (plan_.members() == 1) prefetch_earlier_slots(trace, offset, rows);
    }
    Cell::backward(number,
                   StepGradient<Real>{plan_.problem.options, rows, member.padded_count, plan_.width,
                                      trace.slots.from(offset, first),
                                      trace.previous_h.from(offset, first).read_only(),
                                      trace.d_slots.from(offset, first), d_states_.from(0, first)});
  }

  // The outputs are h, so the forward pass need not save it.
  void gather_previous_h(const Member<Real>& member, const Entry* entries, Index rows,
                         Rows<Real> to) const {
    const Problem<Real>& p = plan_.problem;
    const Index steps = p.steps, units = p.units, first = member.first, count = member.count;
    const RowReader<Real> reader = member.reader;
    const Real *outputs = gradients_.outputs, *end = outputs + p.batch * steps * units;
    for (Index i = 0; i < rows; ++i) {
      const Index row = entries[i].row, previous = entries[i].previous;
      if (previous < 0) {
        const Real* initial = p.initial_states[0];
        reader.copy(initial + row * units + first, initial + p.batch * units, to[i]);
      } else {
        const Real* h = outputs + (row * steps + previous) * units + first;
        reader.copy(h, end, to[i]);
        if (previous > 0) prefetch_row(h - units, count);
      }
    }
  }

  // The processor does not foresee steps that go backwards, and a short one ends before it adapts.
  void prefetch_earlier_slots(const Trace<Real>& trace, Index first, Index rows) const {
    constexpr Index kPage = 4096 / sizeof(Real);
    const Index count = std::min(std::min(first, rows) * plan_.line, kPage);
    prefetch_row(trace.slots[first] - count, count);
  }

  // The masked steps that follow repeat this output, unless they are zero.
  void add_output_gradients(const Member<Real>& member, const Entry* entries, Index rows) const {
    const Problem<Real>& p = plan_.problem;
    const Index steps = p.steps, units = p.units, first = member.first, count = member.count;
    const bool repeats = !p.options.zero_output_for_mask;
    const RowReader<Real> reader = member.reader;
    const Real *d_outputs = gradients_.d_outputs, *end = d_outputs + p.batch * steps * units;
    const Rows<Real> d_h = d_states_.from(0, first);
    for (Index i = 0; i < rows; ++i) {
      const auto [row, previous, position, next] = entries[i];
      const Rows<const Real> of_row{d_outputs + row * steps * units + first, units};
      reader.add(of_row[position], end, d_h[i]);
      for (Index later = position + 1; later < next && repeats; ++later) {
        reader.add(of_row[later], end, d_h[i]);
      }
      // The processor does not foresee short runs that go backwards through many rows at once.
      if (previous >= 0) prefetch_row(of_row[previous], count);
    }
  }

  const Plan<Real>& plan_;
  const BackwardWeights<Real>& weights_;
  const Gradients<Real>& gradients_;
  const bool overlaps_;
  bool current_ = false;
  Team pair_{2}, team_;  // if the work overlaps, the second of the pair leads the team
  std::deque<Member<Real>> members_;
  const Scratch<Real> d_states_;
  Trace<Real> traces_[2];
  Collector<Real> collector_;
};

template <class Cell, class Real>
void backward(const Problem<Real>& problem, const Gradients<Real>& gradients) {
  const Plan<Real> plan(Cell::kLayout, problem, /*trains=*/true);
  const CoreReservation reservation = plan.schedule.reserve_cores();
  with_threads(plan.schedule.threads(), problem.options.threads, [&] {
    const BackwardWeights<Real> weights(plan, /*with_input=*/gradients.d_x != nullptr,
                                        Team(plan.schedule.threads()));
    const auto parts =
        plan.template run<BackwardPart<Cell, Real>>(/*reversed=*/true, weights, gradients);
    if (!gradients.d_recurrent_kernel) return;
    std::vector<const WeightTotals<Real>*> totals;
    for (const auto& part : parts) {
      if (part.totals()) totals.push_back(part.totals());
    }
    write_weight_gradients(Cell::kLayout, plan, totals, gradients);
  });
}

}  // namespace keras_rnn::KERAS_RNN_TARGET
