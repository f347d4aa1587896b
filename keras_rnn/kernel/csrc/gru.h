// The GRU. With a = x W + b_input and b = h U + b_recur, in Keras's gate order z, r, n:
//
//   z = gate(a_z + b_z)    r = gate(a_r + b_r)    h' = z h + (1 - z) n
#pragma once

#include "cell.h"

namespace keras_rnn::KERAS_RNN_TARGET {

// What the two forms share: the last equation and its gradient.
struct GruUpdate {
  enum Slot { kN, kZ, kR };

  // Returns r.
  template <class Units, class Activate>
  static KERAS_RNN_INLINE auto open_gates(const Units& u, Activate gate) {
    const auto z = gate(u[kZ]), r = gate(u[kR]);
    u[kZ] = z, u[kR] = r;
    return r;
  }

  template <class Real>
  static KERAS_RNN_INLINE void update(const StepArrays<Real>& step) {
    step.for_each(step.options.activation, [](auto u, auto activation) {
      const auto z = u[kZ], n = activation(u[kN]);
      u.h = z * u.h + (1 - z) * n;
      u[kN] = n;
    });
  }

  template <class Units>
  static KERAS_RNN_INLINE void update_gradient(const Units& u) {
    const auto d_h = u.d_h, z = u[kZ];
    u.through_gate(kZ, d_h * (u.h - u[kN]));
    u.through_activation(kN, d_h * (1 - z));
    u.d_h = d_h * z;
  }
};

// cuDNN's form: n = activation(a_n + r b_n).
struct Gru : GruUpdate {
  static constexpr int kBn = 3;
  static constexpr Layout kLayout = {
      1,              // states
      3,              // gates
      4,              // slots
      {kZ, kR, kN},   // input slots
      {kZ, kR, kBn},  // recurrent slots
      1,              // substep count
      {{0, 3, kH}},   // substeps
  };

  template <class Real>
  static void forward(int, const StepArrays<Real>& step) {
    step.for_each(step.options.gate_activation, [](auto u, auto gate) {
      const auto r = open_gates(u, gate);
      u[kN] += r * u[kBn];
    });
    update(step);
  }

  template <class Real>
  static void backward(int, const StepGradient<Real>& step) {
    step.for_each([](auto u) {
      update_gradient(u);
      const auto d_n = u.d(kN);
      u.through_gate(kR, d_n * u[kBn]);
      u.d(kBn) = d_n * u[kR];
    });
  }
};

// The original form: n = activation(a_n + (r h) U_n), whose product has to wait for r.
struct GruResetBefore : GruUpdate {
  static constexpr int kRh = 3;
  static constexpr Layout kLayout = {
      1,                          // states
      3,                          // gates
      4,                          // slots
      {kZ, kR, kN},               // input slots
      {kZ, kR, kN},               // recurrent slots
      2,                          // substep count
      {{0, 2, kH}, {2, 1, kRh}},  // substeps
  };

  template <class Real>
  static void forward(int substep, const StepArrays<Real>& step) {
    if (substep == 1) return update(step);
    step.for_each(step.options.gate_activation,
                  [](auto u, auto gate) { u[kRh] = open_gates(u, gate) * u.h; });
  }

  template <class Real>
  static void backward(int substep, const StepGradient<Real>& step) {
    if (substep == 1) return step.for_each([](auto u) { update_gradient(u); });
    step.for_each([](auto u) {
      u.through_gate(kR, u.d(kRh) * u.h);
      u.d_h += u.d(kRh) * u[kR];
    });
  }
};

}  // namespace keras_rnn::KERAS_RNN_TARGET
