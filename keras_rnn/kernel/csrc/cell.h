// What a cell tells the time loop, and what the time loop hands it.
//
// Each step of each row has one line of "slots", each H wide (padded to whole vectors). The time
// loop adds the biases, the input product and the recurrent product into slots; the cell turns
// them into gates in place, and that line is what training saves. The backward pass sees that line
// and the previous h, so any other state that it needs goes into a slot. A cell is a type with
//
//   static constexpr Layout kLayout;
//   static void forward(int stage, const Step<Real>&);
//   static void backward(int stage, const StepGradient<Real>&);
#pragma once

#include "activations.h"

namespace keras_rnn::KERAS_RNN_TARGET {

constexpr int kMaxGates = 4, kMaxStages = 2;
constexpr int kH = -1;

// One recurrent product, followed by one call of the cell.
struct Stage {
  int first_gate, gates;
  int operand;  // kH, or the slot that an earlier stage filled
};

struct Layout {
  int states, gates, slots;
  // Where each gate's products land, in Keras's gate order. The input slots come first, and the
  // recurrent slots of a stage are adjacent, so that one product fills them all. Slots that no
  // product lands in come last.
  int input_slots[kMaxGates], recurrent_slots[kMaxGates];
  int stage_count;
  Stage stages[kMaxStages];

  constexpr int product_slots() const {
    return std::max(gates, *std::max_element(recurrent_slots, recurrent_slots + gates) + 1);
  }
};

template <class Real>
struct Step {
  const Options& options;
  Index rows, width;         // width is H, padded
  Rows<Real> slots, states;  // both lie side by side in a row, each `width` wide

  // One vector of units of one row.
  struct Units {
    Real *line, *states;
    Index width;
    Vec<Real>& h;  // state(0)

    // The previous one, which the last stage replaces.
    Vec<Real>& state(int index) const { return vector_at(states + index * width); }
    Vec<Real>& operator[](int slot) const { return vector_at(line + slot * width); }
  };

  void activate(Activation activation, int first_slot, int count = 1) const {
    KERAS_RNN_TARGET::activate(activation, slots.from(0, first_slot * width), rows, count * width);
  }

  template <class Function>
  KERAS_RNN_INLINE void for_each(Function function) const {
    for (Index row = 0; row < rows; ++row) {
      for (Index unit = 0; unit < width; unit += kLanes<Real>) {
        function(
            Units{slots[row] + unit, states[row] + unit, width, vector_at(states[row] + unit)});
      }
    }
  }
};

// Stages run in reverse. After each, the time loop takes the gradients of the stage's slots back
// through the recurrent product: it adds them to d_h, or writes them to the operand's slot.
template <class Real>
struct StepGradient {
  const Options& options;
  Index rows, width;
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
    const Activation activation = options.activation, gate_activation = options.gate_activation;
    for (Index row = 0; row < rows; ++row) {
      for (Index unit = 0; unit < width; unit += kLanes<Real>) {
        function(Units{slots[row] + unit, d_slots[row] + unit, d_states[row] + unit, width,
                       activation, gate_activation, vector_at(previous_h[row] + unit),
                       vector_at(d_states[row] + unit)});
      }
    }
  }
};

}  // namespace keras_rnn::KERAS_RNN_TARGET
