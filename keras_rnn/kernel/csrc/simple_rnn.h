// The simple recurrent cell: h' = activation(x W + b + h U).
#pragma once

#include "cell.h"

namespace keras_rnn::KERAS_RNN_TARGET {

struct SimpleRnn {
  static constexpr int kSum = 0;
  static constexpr Layout kLayout = {
      1,             // states
      1,             // gates
      1,             // slots
      {kSum},        // input slots
      {kSum},        // recurrent slots
      1,             // substep count
      {{0, 1, kH}},  // substeps
  };

  template <class Real>
  static void forward(int, const StepArrays<Real>& step) {
    step.for_each(step.options.activation,
                  [](auto u, auto activation) { u.h = u[kSum] = activation(u[kSum]); });
  }

  template <class Real>
  static void backward(int, const StepGradient<Real>& step) {
    step.for_each([](auto u) {
      u.through_activation(kSum, u.d_h);
      u.d_h = Vec<Real>{};
    });
  }
};

}  // namespace keras_rnn::KERAS_RNN_TARGET
