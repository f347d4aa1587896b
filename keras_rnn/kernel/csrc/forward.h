// The time loop of the forward pass.
#pragma once

#include "plan.h"

namespace keras_rnn::KERAS_RNN_TARGET {

template <class Real>
struct ForwardWeights {
  ForwardWeights(const Layout& layout, const Plan<Real>& plan)
      : packs(is_worth_packing(plan.problem.batch, plan.problem.steps)),
        input(plan.input, plan.schedule.threads(), packs),
        recurrent(plan.recurrent, plan.schedule.threads(), packs),
        bias(1, plan.sums) {
    bias.clear();
    for_bias(layout, plan.problem,
             [&](Index from, Index to) { bias.data[to] += plan.problem.bias[from]; });
  }

  const bool packs;
  const PackedWeights<Real> input, recurrent;
  const Scratch<Real> bias;  // laid out as the slots are
};

// A chunk whose slots hold the biases and the input product, ready for its steps.
template <class Real>
struct alignas(kCacheLine) Projection {
  Projection(const Plan<Real>& plan, Index unsaved_rows) : unsaved(unsaved_rows, plan.line) {}

  Chunk chunk = {};
  std::vector<Entry> entries;
  Rows<Real> slots = {};  // in the saved gates, or else in `unsaved`
  const Scratch<Real> unsaved;
};

// The work and the scratch memory of one part.
template <class Cell, class Real>
class alignas(kCacheLine) ForwardPart {
 public:
  ForwardPart(const Plan<Real>& plan, Index capacity, const ForwardWeights<Real>& weights,
              const Results<Real>& results)
      : plan_(plan),
        weights_(weights),
        results_(results),
        overlaps_(plan.has_spare_thread()),
        input_(plan.input, capacity, plan.schedule.threads_per_part() - overlaps_),
        recurrent_(plan.recurrent, capacity, plan.schedule.threads_per_part()),
        x_(capacity, plan.problem.features),
        states_(plan.schedule.widest_band(), plan.states * plan.width),
        projections_{{plan, results.saved ? 0 : capacity},
                     {plan, results.saved || !overlaps_ ? 0 : capacity}} {
    states_.clear();
  }

  void run(const Chunk& chunk) {
    const Band& band = *chunk.band;
    if (chunk.is_first()) plan_.gather_states(band, plan_.problem.initial_states, states_);
    Projection<Real>& projection = projections_[turn_];
    const Projection<Real>& earlier = projections_[!turn_];
    if (overlaps_ && !chunk.is_first()) {
      run_shares(2, [&](Index share) { share ? project(chunk, projection) : run_steps(earlier); });
    } else {
      project(chunk, projection);
    }
    turn_ ^= overlaps_;
    if (!overlaps_ || chunk.is_last()) run_steps(projection);
    if (!chunk.is_last()) return;
    plan_.scatter_states(band, states_.read_only(), results_.final_states);
    if (results_.outputs && plan_.problem.mask) {
      for (Index row : band.rows) fill_masked_outputs(row);
    }
  }

 private:
  static constexpr const Layout& kLayout = Cell::kLayout;

  void project(const Chunk& chunk, Projection<Real>& to) {
    to.chunk = chunk;
    plan_.schedule.list_entries(chunk, to.entries);
    to.slots = results_.saved ? Rows<Real>{results_.saved, plan_.line}.from(chunk.first_entry())
                              : to.unsaved.from(0);
    const Index rows = to.entries.size();
    const Real* bias = weights_.bias.data;
    plan_.gather_inputs(to.entries, x_);
    input_.forward({to.entries.data(), rows, 0, kLayout.gates}, x_.read_only(), weights_.input,
                   {bias, 0}, to.slots);
    if constexpr (kLayout.product_slots() > kLayout.gates) {
      const Index filled = kLayout.gates * plan_.width;
      for (Index i = 0; i < rows; ++i) {
        copy_row(bias + filled, plan_.sums - filled, to.slots[i] + filled);
      }
    }
  }

  void run_steps(const Projection<Real>& projection) {
    const Chunk& chunk = projection.chunk;
    for (Index step = chunk.begin; step < chunk.end; ++step) {
      const Index first = chunk.offset(step);
      run_step(&projection.entries[first], chunk.band->running(step), projection.slots.from(first),
               /*is_h_zero=*/step == 0 && plan_.starts_from_zero);
    }
  }

  void run_step(const Entry* entries, Index rows, Rows<Real> slots, bool is_h_zero) {
    for (int s = 0; s < kLayout.stage_count; ++s) {
      const Stage& stage = kLayout.stages[s];
      const Rows<Real> operand =
          stage.operand == kH ? states_.from(0) : slots.from(0, stage.operand * plan_.width);
      if (!is_h_zero || stage.operand != kH) {
        recurrent_.forward({entries, rows, stage.first_gate, stage.gates}, operand.read_only(),
                           weights_.recurrent, slots.read_only(), slots);
      }
      Cell::forward(s, Step<Real>{plan_.problem.options, rows, plan_.width, slots, states_});
    }
    if (!results_.outputs) return;
    for (Index i = 0; i < rows; ++i) {
      copy_row(states_[i], plan_.problem.units,
               results_.outputs + plan_.output_offset(entries[i].row, entries[i].position));
    }
  }

  // A masked step repeats the output before it, which is zero until the first valid step.
  void fill_masked_outputs(Index row) const {
    const Problem<Real>& p = plan_.problem;
    for (Index position = 0; position < p.steps; ++position) {
      if (!plan_.schedule.is_masked(row, position)) continue;
      Real* output = results_.outputs + plan_.output_offset(row, position);
      if (position == 0 || p.options.zero_output_for_mask) {
        std::fill_n(output, p.units, Real{0});
      } else {
        copy_row(output - p.units, p.units, output);
      }
    }
  }

  const Plan<Real>& plan_;
  const ForwardWeights<Real>& weights_;
  const Results<Real>& results_;
  const bool overlaps_;
  bool turn_ = false;
  Connection<Real> input_, recurrent_;
  const Scratch<Real> x_, states_;
  Projection<Real> projections_[2];
};

template <class Cell, class Real>
void forward(const Problem<Real>& problem, const Results<Real>& results) {
  const ThreadScope scope(problem.options.threads);
  const Plan<Real> plan(Cell::kLayout, problem);
  const ForwardWeights<Real> weights(Cell::kLayout, plan);
  plan.template run<ForwardPart<Cell, Real>>(/*reversed=*/false, weights, results);
}

}  // namespace keras_rnn::KERAS_RNN_TARGET
