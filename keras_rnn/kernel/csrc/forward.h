// The time loop of the forward pass.
#pragma once

#include "plan.h"

namespace keras_rnn::KERAS_RNN_TARGET {

template <class Real>
struct ForwardWeights {
  ForwardWeights(const Layout& layout, const Plan<Real>& plan, Team&& team)
      : packs(is_worth_packing(plan.problem.batch, plan.problem.steps)),
        input(plan.input, team, packs),
        recurrent(plan.recurrent, team, packs),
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
        overlaps_(plan.overlaps()),
        team_(plan.schedule.division().threads - overlaps_),
        members_(plan.make_members()),
        x_(capacity, plan.problem.features),
        states_(plan.schedule.widest_group(), plan.states * plan.width),
        shared_h_{{plan.members() > 1 ? plan.schedule.widest_group() : 0, plan.width},
                  {plan.members() > 1 ? plan.schedule.widest_group() : 0, plan.width}},
        projections_{{plan, results.saved ? 0 : capacity},
                     {plan, results.saved || !overlaps_ ? 0 : capacity}} {
    for (Index i = 0; i < plan.members(); ++i) {
      inputs_.emplace_back(plan.input, capacity, overlaps_ ? &team_ : nullptr);
    }
  }

  void begin() const { states_.clear(); }

  void end() {
    pair_.dismiss();
    team_.dismiss();
  }

  void run(const Chunk& chunk) {
    const RowGroup& group = *chunk.group;
    if (chunk.is_first()) {
      plan_.gather_states(group, plan_.problem.initial_states, states_);
      if (plan_.members() > 1) share_h(group.rows.size(), 0, plan_.width, /*step=*/0);
    }
    Projection<Real>& projection = projections_[current_];
    const Projection<Real>& earlier = projections_[!current_];
    if (overlaps_ && !chunk.is_first()) {
      pair_.run(2, [&](Index share) { share ? project(chunk, projection) : run_steps(earlier); });
    } else {
      project(chunk, projection);
    }
    current_ ^= overlaps_;
    if (!overlaps_ || chunk.is_last()) run_steps(projection);
    if (!chunk.is_last()) return;
    plan_.scatter_states(group, states_.read_only(), results_.final_states);
    if (results_.outputs && plan_.problem.mask) {
      for (Index row : group.rows) fill_masked_outputs(row);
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
    plan_.gather_inputs(to.entries, x_, team_);
    // Each member's units stay in its own cache.
    team_.run(plan_.members(), [&](Index i) {
      const Member<Real>& member = members_[i];
      const Real* bias = weights_.bias.data;
      inputs_[i].forward({to.entries.data(), rows, 0, kLayout.gates}, member.columns,
                         x_.read_only(), weights_.input, {bias, 0}, to.slots);
      // The slots that only the recurrent product lands in.
      for (int slot = kLayout.gates; slot < kLayout.product_slots(); ++slot) {
        const Index column = slot * plan_.width + member.first, count = member.padded_count;
        for (Index row = 0; row < rows; ++row) {
          copy_row(bias + column, count, to.slots[row] + column);
        }
      }
    });
  }

  void run_steps(const Projection<Real>& projection) {
    const Chunk& chunk = projection.chunk;
    const Index members = plan_.members();
    for (Index step = chunk.begin; step < chunk.end; ++step) {
      for (int substep = 0; substep < kLayout.substep_count; ++substep) {
        team_.run(members, [&](Index i) { run_substep(members_[i], projection, step, substep); });
      }
    }
  }

  KERAS_RNN_INLINE void run_substep(Member<Real>& member, const Projection<Real>& projection,
                                    Index step, int number) {
    const Substep& substep = kLayout.substeps[number];
    const Index offset = projection.chunk.offset(step), width = plan_.width;
    const Index rows = projection.chunk.group->running(step), first = member.first;
    const Entry* entries = &projection.entries[offset];
    const Rows<Real> slots = projection.slots.from(offset);
    const bool is_shared = plan_.members() > 1;
    if (substep.operand != kH || step > 0 || !plan_.starts_from_zero) {
      const Rows<Real> h = is_shared ? shared_h_[step % 2].from(0) : states_.from(0);
      const Rows<Real> operand = substep.operand == kH ? h : slots.from(0, substep.operand * width);
      member.recurrent.forward({entries, rows, substep.first_gate, substep.gates}, member.columns,
                               operand.read_only(), weights_.recurrent, slots.read_only(), slots);
    }
    Cell::forward(number, StepArrays<Real>{plan_.problem.options, rows, member.padded_count, width,
                                           slots.from(0, first), states_.from(0, first)});
    if (number < kLayout.substep_count - 1) return;
    if (is_shared) share_h(rows, first, member.padded_count, step + 1);
    for (Index i = 0; results_.outputs && i < rows; ++i) {
      const Index output = plan_.output_offset(entries[i].row, entries[i].position);
      copy_row(states_[i] + first, member.count, results_.outputs + output + first);
    }
  }

  // A member replaces its units of h while slower ones still multiply by them, so they read a copy.
  void share_h(Index rows, Index first, Index count, Index step) const {
    for (Index i = 0; i < rows; ++i) {
      copy_row(states_[i] + first, count, shared_h_[step % 2][i] + first);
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
  bool current_ = false;
  Team pair_{2}, team_;  // if the work overlaps, the second of the pair leads the team
  std::deque<Member<Real>> members_;
  std::deque<Connection<Real>> inputs_;  // of each member
  const Scratch<Real> x_, states_, shared_h_[2];
  Projection<Real> projections_[2];
};

template <class Cell, class Real>
void forward(const Problem<Real>& problem, const Results<Real>& results) {
  const Plan<Real> plan(Cell::kLayout, problem, /*trains=*/results.saved != nullptr);
  const CoreReservation reservation = plan.schedule.reserve_cores();
  with_threads(plan.schedule.threads(), problem.options.threads, [&] {
    const ForwardWeights<Real> weights(Cell::kLayout, plan, Team(plan.schedule.threads()));
    plan.template run<ForwardPart<Cell, Real>>(/*reversed=*/false, weights, results);
  });
}

}  // namespace keras_rnn::KERAS_RNN_TARGET
