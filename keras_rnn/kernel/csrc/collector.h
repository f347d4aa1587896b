// The gradients that no later step waits for: those of the weights and of the input.
#pragma once

#include "plan.h"

namespace keras_rnn::KERAS_RNN_TARGET {

// What the steps of one chunk leave behind.
template <class Real>
struct Trace {
  Trace(const Plan<Real>& plan, Index capacity)
      : previous_h(capacity, plan.width), d_slots(capacity, plan.line) {}

  std::vector<Entry> entries;
  Index zero_h_entries = 0;  // the first ones, if they start from zero
  Rows<const Real> slots = {};
  const Scratch<Real> previous_h, d_slots;
};

// One part's share of the weight gradients. Its first chunk writes them, so nothing is zeroed.
template <class Real>
struct WeightTotals {
  explicit WeightTotals(const Plan<Real>& plan)
      : input(plan.input.depth, plan.input.gates * plan.input.vectors()),
        recurrent(plan.recurrent.depth, plan.recurrent.gates * plan.recurrent.vectors()),
        bias(1, plan.sums) {}

  Panels<Real> input, recurrent;
  const Scratch<Real> bias;
};

template <class Real>
class alignas(kCacheLine) Collector {
 public:
  // `kernel` is null if the input's gradient is not wanted.
  Collector(const Layout& layout, const Plan<Real>& plan, Index capacity, Team& team,
            const TransposedWeights<Real>* kernel, const Gradients<Real>& gradients)
      : layout_(layout),
        plan_(plan),
        team_(team),
        kernel_(kernel),
        d_x_{gradients.d_x, plan.problem.features},
        input_(plan.input, capacity, &team),
        recurrent_(plan.recurrent, capacity, &team),
        x_(capacity, plan.problem.features) {
    if (gradients.d_recurrent_kernel) totals_.emplace(plan);
  }

  // Null if it had no rows.
  const WeightTotals<Real>* totals() const { return has_collected_ ? &*totals_ : nullptr; }

  void collect(const Trace<Real>& trace) {
    const Span span{trace.entries.data(), static_cast<Index>(trace.entries.size()), 0,
                    layout_.gates};
    if (totals_) add_weight_gradients(trace, span);
    if (!kernel_) return;
    input_.backward(span, input_.operand_columns(), trace.d_slots.read_only(), *kernel_, x_,
                    /*add=*/false);
    plan_.for_entries(trace.entries, d_x_.stride, team_, [&](Index i, const Entry& entry) {
      copy_row(x_[i], d_x_.stride, d_x_[plan_.schedule.input_index(entry.row, entry.position)]);
    });
  }

  void clear_masked_inputs(Index row) const {
    if (!kernel_ || !plan_.problem.mask) return;
    for (Index position = 0; position < plan_.problem.steps; ++position) {
      if (!plan_.schedule.is_masked(row, position)) continue;
      std::fill_n(d_x_[plan_.schedule.input_index(row, position)], d_x_.stride, Real{0});
    }
  }

 private:
  void add_weight_gradients(const Trace<Real>& trace, const Span& span) {
    const Rows<const Real> d_slots = trace.d_slots.read_only();
    const bool add = std::exchange(has_collected_, true);
    static constexpr Real kOne = 1;
    const Vectors<Real> bias = as_vectors(totals_->bias.from(0));
    multiply<Real>({1,
                    span.rows,
                    plan_.sums / kLanes<Real>,
                    {&kOne, 0, 0},
                    as_vectors(d_slots),
                    add ? bias.read_only() : zeros<Real>(),
                    bias},
                   &team_);

    for (int s = 0; s < layout_.substep_count; ++s) {
      const Substep& substep = layout_.substeps[s];
      const Rows<const Real> operand = substep.operand == kH
                                           ? trace.previous_h.read_only()
                                           : trace.slots.from(0, substep.operand * plan_.width);
      const Index first = substep.operand == kH ? trace.zero_h_entries : 0;
      if (first == span.rows && add) continue;
      recurrent_.weight_gradient(
          {span.entries + first, span.rows - first, substep.first_gate, substep.gates},
          operand.from(first), d_slots.from(first), totals_->recurrent, add);
    }
    plan_.gather_inputs(trace.entries, x_, team_);
    input_.weight_gradient(span, x_.read_only(), d_slots, totals_->input, add);
  }

  const Layout& layout_;
  const Plan<Real>& plan_;
  Team& team_;
  const TransposedWeights<Real>* const kernel_;
  const Rows<Real> d_x_;
  std::optional<WeightTotals<Real>> totals_;
  bool has_collected_ = false;
  Connection<Real> input_, recurrent_;
  const Scratch<Real> x_;  // a chunk's inputs, then their gradients
};

template <class Real>
void write_weight_gradients(const Layout& layout, const Plan<Real>& plan,
                            const std::vector<const WeightTotals<Real>*>& totals,
                            const Gradients<Real>& gradients) {
  std::vector<Vectors<const Real>> input, recurrent;
  for (const auto& part : totals) {
    input.push_back(part->input.read_only());
    recurrent.push_back(part->recurrent.read_only());
  }
  Team team(plan.schedule.threads());
  unpack_sum(plan.input, input, team, gradients.d_kernel);
  unpack_sum(plan.recurrent, recurrent, team, gradients.d_recurrent_kernel);
  for_bias(layout, plan.problem, [&](Index to, Index from) {
    gradients.d_bias[to] = 0;
    for (const auto& part : totals) gradients.d_bias[to] += part->bias.data[from];
  });
}

}  // namespace keras_rnn::KERAS_RNN_TARGET
