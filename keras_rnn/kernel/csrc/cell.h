// What a cell tells the time loop, and what the time loop hands it.
//
// Each step of each row has one line of "slots", each H wide (padded to whole vectors). The time
// loop adds the biases, the input product and the recurrent product into slots; the cell turns
// them into gates in place, and that line is what training saves. The backward pass sees that line
// and the previous h, so any other state that it needs goes into a slot. A cell is a type with
//
//   static constexpr Layout kLayout;
//   static void forward(int substep, const StepArrays<Real>&);
//   static void backward(int substep, const StepGradient<Real>&);
#pragma once

#include "activations.h"

namespace keras_rnn::KERAS_RNN_TARGET {

constexpr int kMaxGates = 4, kMaxSubsteps = 2;
constexpr int kH = -1;

// One recurrent product, followed by one call of the cell.
struct Substep {
  int first_gate, gates;
  int operand;  // kH, or the slot that an earlier substep filled
};

struct Layout {
  int states, gates, slots;
  // Where each gate's products land, in Keras's gate order. The input slots come first, and the
  // recurrent slots of a substep are adjacent, so that one product fills them all. Slots that no
  // product lands in come last.
  int input_slots[kMaxGates], recurrent_slots[kMaxGates];
  int substep_count;
  Substep substeps[kMaxSubsteps];

  constexpr int product_slots() const {
    return std::max(gates, *std::max_element(recurrent_slots, recurrent_slots + gates) + 1);
  }
};

template <class Real>
struct StepArrays {
  const Options& options;
  Index rows, units;         // those that this thread computes, in whole vectors
  Index width;               // H, padded
  Rows<Real> slots, states;  // from the first of the units; each slot and state is `width` wide

  // One vector of units of one row.
  struct Units {
    Real *line, *states;
    Index width;
    Vec<Real>& h;  // state(0)

    // The previous one, which the last substep replaces.
    Vec<Real>& state(int index) const { return vector_at(states + index * width); }
    Vec<Real>& operator[](int slot) const { return vector_at(line + slot * width); }
  };

  // Calls function(units, the activation). A pass should not feed one activation into another:
  // the processor hides their latency only while the chain is short.
  template <class Function>
  KERAS_RNN_INLINE void for_each(Activation activation, Function function) const {
    const StepArrays step = *this;  // or every store of a vector might change it
    with_activation<Real>(activation, [&](auto activate) {
      for (Index row = 0; row < step.rows; ++row) {
        Real *line = step.slots[row], *state = step.states[row], *end = line + step.units;
        do {
          function(Units{line, state, step.width, vector_at(state)}, activate);
          state += kLanes<Real>;
        } while ((line += kLanes<Real>) < end);
      }
    });
  }
};

// Substeps run in reverse. After each, the time loop takes the gradients of the substep's slots
// back through the recurrent product: it adds them to d_h, or writes them to the operand's slot.
template <class Real>
struct StepGradient {
  const Options& options;
  Index rows, units, width;
  Rows<const Real> slots, previous_h;
  Rows<Real> d_slots, d_states;

  struct Units {
    const Real* line;
    Real *d_line, *d_states;
    Index width;
    Activation activation, gate_activation;
    Vec<Real> h;     // the previous one
    Vec<Real>& d_h;  // d_state(0)

    // Of the new state; the cell leaves the direct part for the previous one.
    Vec<Real>& d_state(int index) const { return vector_at(d_states + index * width); }
    Vec<Real> operator[](int slot) const { return vector_at(line + slot * width); }
    Vec<Real>& d(int slot) const { return vector_at(d_line + slot * width); }
    KERAS_RNN_INLINE Vec<Real> before_activation(int slot, Vec<Real> gradient) const {
      return backpropagate<Real>(activation, (*this)[slot], gradient);
    }
    KERAS_RNN_INLINE void through_activation(int slot, Vec<Real> gradient) const {
      d(slot) = before_activation(slot, gradient);
    }
    KERAS_RNN_INLINE void through_gate(int slot, Vec<Real> gradient) const {
      d(slot) = backpropagate<Real>(gate_activation, (*this)[slot], gradient);
    }
  };

  template <class Function>
  KERAS_RNN_INLINE void for_each(Function function) const {
    const StepGradient step = *this;  // or every store of a vector might change it
    const auto run = [&](Activation activation,
                         Activation gate_activation) __attribute__((always_inline)) {
      for (Index row = 0; row < step.rows; ++row) {
        Index unit = 0;
        do {
          Real* const d_state = step.d_states[row] + unit;
          function(Units{step.slots[row] + unit, step.d_slots[row] + unit, d_state, step.width,
                         activation, gate_activation, vector_at(step.previous_h[row] + unit),
                         vector_at(d_state)});
        } while ((unit += kLanes<Real>) < step.units);
      }
    };
    // With constants, the usual pair gets a loop without branches.
    if (options.activation == Activation::kTanh &&
        options.gate_activation == Activation::kSigmoid) {
      return run(Activation::kTanh, Activation::kSigmoid);
    }
    run(options.activation, options.gate_activation);
  }
};

}  // namespace keras_rnn::KERAS_RNN_TARGET
