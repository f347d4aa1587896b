// The LSTM. With a = x W + b + h U, in Keras's gate order i, f, g, o:
//
//   i = gate(a_i)    f = gate(a_f)    g = activation(a_g)    o = gate(a_o)
//   c' = f c + i g    h' = o activation(c')
#pragma once

#include "cell.h"

namespace keras_rnn::KERAS_RNN_TARGET {

struct Lstm {
  enum Slot { kI, kF, kO, kG, kPreviousC, kActivatedC };  // one pass activates the first three
  static constexpr int kC = 1;                            // the second state
  static constexpr Layout kLayout = {
      2,                 // states
      4,                 // gates
      6,                 // slots
      {kI, kF, kG, kO},  // input slots
      {kI, kF, kG, kO},  // recurrent slots
      1,                 // substep count
      {{0, 4, kH}},      // substeps
  };

  template <class Real>
  static void forward(int, const StepArrays<Real>& step) {
    step.for_each(step.options.gate_activation, [](auto u, auto gate) {
      const auto i = gate(u[kI]), f = gate(u[kF]), o = gate(u[kO]);
      u[kI] = i, u[kF] = f, u[kO] = o;
    });
    step.for_each(step.options.activation, [](auto u, auto activation) {
      const auto c = u.state(kC), g = activation(u[kG]);
      u.state(kC) = u[kF] * c + u[kI] * g;
      u[kG] = g, u[kPreviousC] = c;
    });
    step.for_each(step.options.activation, [](auto u, auto activation) {
      const auto activated = activation(u.state(kC));
      u.h = u[kO] * activated;
      u[kActivatedC] = activated;
    });
  }

  template <class Real>
  static void backward(int, const StepGradient<Real>& step) {
    step.for_each([](auto u) {
      const auto d_h = u.d_h;
      const auto d_c = u.d_state(kC) + u.before_activation(kActivatedC, d_h * u[kO]);
      u.through_gate(kO, d_h * u[kActivatedC]);
      u.through_gate(kI, d_c * u[kG]);
      u.through_gate(kF, d_c * u[kPreviousC]);
      u.through_activation(kG, d_c * u[kI]);
      u.d_state(kC) = d_c * u[kF];
      u.d_h = Vec<Real>{};
    });
  }
};

}  // namespace keras_rnn::KERAS_RNN_TARGET
