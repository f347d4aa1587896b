// Back-propagation through time.
#pragma once

#include <optional>

#include "collector.h"

namespace keras_rnn::KERAS_RNN_TARGET {

template <class Real>
struct BackwardWeights {
  BackwardWeights(const Plan<Real>& plan, bool with_input)
      : recurrent(plan.recurrent, plan.schedule.threads()) {
    if (with_input) input.emplace(plan.input, plan.schedule.threads());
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
        overlaps_(plan.has_spare_thread()),
        recurrent_(plan.recurrent, capacity, plan.schedule.threads_per_part()),
        d_states_(plan.schedule.widest_band(), plan.states * plan.width),
        traces_{{plan, capacity}, {plan, overlaps_ ? capacity : 0}},
        collector_(kLayout, plan, capacity, plan.schedule.threads_per_part() - overlaps_,
                   weights.input ? &*weights.input : nullptr, gradients) {
    d_states_.clear();
  }

  const WeightTotals<Real>& totals() const { return collector_.totals(); }

  void run(const Chunk& chunk) {
    const Band& band = *chunk.band;
    if (chunk.is_last()) plan_.gather_states(band, gradients_.d_final_states, d_states_);
    Trace<Real>& trace = traces_[turn_];
    const Trace<Real>& earlier = traces_[!turn_];
    run_shares(overlaps_ && !chunk.is_last() ? 2 : 1, [&](Index share) {
      share == 0 ? run_steps(chunk, trace) : collector_.collect(earlier);
    });
    turn_ ^= overlaps_;
    if (!overlaps_ || chunk.is_first()) collector_.collect(trace);
    if (!chunk.is_first()) return;
    plan_.scatter_states(band, d_states_.read_only(), gradients_.d_initial_states);
    for (Index row : band.rows) collector_.clear_masked_inputs(row);
  }

 private:
  static constexpr const Layout& kLayout = Cell::kLayout;

  void run_steps(const Chunk& chunk, Trace<Real>& trace) {
    plan_.schedule.list_entries(chunk, trace.entries);
    trace.slots = Rows<const Real>{gradients_.saved, plan_.line}.from(chunk.first_entry());
    const bool has_zero_h = plan_.starts_from_zero && chunk.is_first() && chunk.end > 0;
    trace.zero_h_entries = has_zero_h ? chunk.band->running(0) : 0;
    gather_previous_h(trace);
    for (Index step = chunk.end - 1; step >= chunk.begin; --step) {
      run_step(trace, chunk.offset(step), chunk.band->running(step));
    }
  }

  // The outputs are h, so the forward pass need not save it.
  void gather_previous_h(const Trace<Real>& trace) const {
    const Problem<Real>& p = plan_.problem;
    Index i = 0;
    for (const Entry& entry : trace.entries) {
      const Real* h = entry.previous < 0
                          ? p.initial_states[0] + entry.row * p.units
                          : gradients_.outputs + plan_.output_offset(entry.row, entry.previous);
      Real* to = trace.previous_h[i++];
      vector_at(to + plan_.width - kLanes<Real>) = Vec<Real>{};  // the padding
      copy_row(h, p.units, to);
    }
  }

  void run_step(const Trace<Real>& trace, Index first, Index rows) {
    const Entry* entries = &trace.entries[first];
    const Rows<Real> d_slots = trace.d_slots.from(first);
    if (gradients_.d_outputs) {
      for (Index i = 0; i < rows; ++i) add_output_gradient(entries[i], d_states_[i]);
    }
    prefetch_earlier_slots(trace, first, rows);
    for (int s = kLayout.stage_count - 1; s >= 0; --s) {
      const Stage& stage = kLayout.stages[s];
      Cell::backward(
          s, StepGradient<Real>{plan_.problem.options, rows, plan_.width, trace.slots.from(first),
                                trace.previous_h.from(first).read_only(), d_slots, d_states_});
      const bool to_h = stage.operand == kH;
      recurrent_.backward({entries, rows, stage.first_gate, stage.gates}, d_slots.read_only(),
                          weights_.recurrent,
                          to_h ? d_states_.from(0) : d_slots.from(0, stage.operand * plan_.width),
                          /*add=*/to_h);
    }
  }

  // The processor does not foresee steps that go backwards, and a short one ends before it adapts.
  void prefetch_earlier_slots(const Trace<Real>& trace, Index first, Index rows) const {
    constexpr Index kPage = 4096 / sizeof(Real);
    const Index count = std::min(std::min(first, rows) * plan_.line, kPage);
    prefetch_row(trace.slots[first] - count, count);
  }

  // The masked steps that follow repeat this output, unless they are zero.
  void add_output_gradient(const Entry& entry, Real* d_h) const {
    const Problem<Real>& p = plan_.problem;
    const Index end = p.options.zero_output_for_mask ? entry.position + 1 : entry.next;
    for (Index position = entry.position; position < end; ++position) {
      const Real* d_output = gradients_.d_outputs + plan_.output_offset(entry.row, position);
      add_row(d_output, p.units, d_h);
    }
    // The processor does not foresee short runs that go backwards through many rows at once.
    if (entry.previous < 0) return;
    prefetch_row(gradients_.d_outputs + plan_.output_offset(entry.row, entry.previous), p.units);
  }

  const Plan<Real>& plan_;
  const BackwardWeights<Real>& weights_;
  const Gradients<Real>& gradients_;
  const bool overlaps_;
  bool turn_ = false;
  Connection<Real> recurrent_;
  const Scratch<Real> d_states_;
  Trace<Real> traces_[2];
  Collector<Real> collector_;
};

template <class Cell, class Real>
void backward(const Problem<Real>& problem, const Gradients<Real>& gradients) {
  const ThreadScope scope(problem.options.threads);
  const Plan<Real> plan(Cell::kLayout, problem);
  const BackwardWeights<Real> weights(plan, /*with_input=*/gradients.d_x != nullptr);
  const auto parts =
      plan.template run<BackwardPart<Cell, Real>>(/*reversed=*/true, weights, gradients);
  if (!gradients.d_recurrent_kernel) return;
  std::vector<const WeightTotals<Real>*> totals;
  for (const auto& part : parts) {
    if (part) totals.push_back(&part->totals());
  }
  write_weight_gradients(Cell::kLayout, plan, totals, gradients);
}

}  // namespace keras_rnn::KERAS_RNN_TARGET
