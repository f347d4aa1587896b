// The cells as plain scalar loops over dual numbers, which carry one directional derivative along.
// It shares no code with the kernel, and has no backward pass that could share its mistakes.
#pragma once

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "kernel.h"

namespace oracle {

using keras_rnn::Activation;
using keras_rnn::Index;

struct Dual {
  double value = 0, slope = 0;
};
inline Dual operator+(Dual a, Dual b) { return {a.value + b.value, a.slope + b.slope}; }
inline Dual operator-(Dual a, Dual b) { return {a.value - b.value, a.slope - b.slope}; }
inline Dual operator*(Dual a, Dual b) {
  return {a.value * b.value, a.slope * b.value + a.value * b.slope};
}
using Array = std::vector<Dual>;

inline Dual activate(Activation activation, Dual x) {
  switch (activation) {
    case Activation::kTanh:
      return {std::tanh(x.value), x.slope / std::pow(std::cosh(x.value), 2)};
    case Activation::kSigmoid:
      return {1 / (1 + std::exp(-x.value)), x.slope / (2 + 2 * std::cosh(x.value))};
    case Activation::kHardSigmoid:
      return x.value <= -3  ? Dual{0}
             : x.value >= 3 ? Dual{1}
                            : Dual{x.value / 6 + 0.5, x.slope / 6};
    case Activation::kRelu:
      return x.value > 0 ? x : Dual{};
    default:
      return x;
  }
}

struct Case {
  std::string cell;
  keras_rnn::Options options;
  Index batch, steps, features, units, states, gates;
  Array initial_states;  // (states, B, H)
  Array x, kernel, recurrent_kernel, bias, input_dropout, recurrent_dropout;
  std::vector<unsigned char> mask;

  // One gate of one side: 0 is the input side, 1 the recurrent one.
  Array product(int side, Index gate, Index row, const Dual* operand) const {
    const Array& weights = side ? recurrent_kernel : kernel;
    const Array& dropout = side ? recurrent_dropout : input_dropout;
    const Index depth = side ? units : features;
    Array sums(units);
    const std::size_t first_bias = (side * gates + gate) * units;
    if (first_bias < bias.size()) sums.assign(&bias[first_bias], &bias[first_bias] + units);
    for (Index k = 0; k < depth; ++k) {
      Dual factor = operand[k];
      if (!dropout.empty())
        factor = factor * dropout[((gate * batch + row) * depth + k) % dropout.size()];
      for (Index j = 0; j < units; ++j) {
        sums[j] = sums[j] + factor * weights[(k * gates + gate) * units + j];
      }
    }
    return sums;
  }

  // Takes the row's states, h first, and gives the next ones.
  std::vector<Array> step(Index row, const Dual* input, const std::vector<Array>& previous) const {
    const Array& h = previous[0];
    const auto gate = [&](Index g, Activation activation) {
      Array a = product(0, g, row, input), b = product(1, g, row, h.data());
      for (Index j = 0; j < units; ++j) a[j] = activate(activation, a[j] + b[j]);
      return a;
    };
    if (cell == "rnn") return {gate(0, options.activation)};
    if (cell == "lstm") {
      const Array i = gate(0, options.gate_activation), f = gate(1, options.gate_activation);
      const Array g = gate(2, options.activation), o = gate(3, options.gate_activation);
      Array next(units), c(units);
      for (Index j = 0; j < units; ++j) {
        c[j] = f[j] * previous[1][j] + i[j] * g[j];
        next[j] = o[j] * activate(options.activation, c[j]);
      }
      return {next, c};
    }
    const Array z = gate(0, options.gate_activation), r = gate(1, options.gate_activation);
    const bool after = cell == "gru";
    Array operand = h, next(units);
    for (Index j = 0; j < units && !after; ++j) operand[j] = r[j] * h[j];
    const Array a = product(0, 2, row, input), b = product(1, 2, row, operand.data());
    for (Index j = 0; j < units; ++j) {
      const Dual n = activate(options.activation, a[j] + (after ? r[j] * b[j] : b[j]));
      next[j] = z[j] * h[j] + (Dual{1} - z[j]) * n;
    }
    return {next};
  }

  void run(Array& outputs, Array& final_states) const {
    outputs.clear(), final_states.resize(initial_states.size());
    for (Index row = 0; row < batch; ++row) {
      const auto first = [&](Index state) { return (state * batch + row) * units; };
      std::vector<Array> carried;
      for (Index s = 0; s < states; ++s) {
        carried.emplace_back(&initial_states[first(s)], &initial_states[first(s)] + units);
      }
      Array output(units);
      for (Index position = 0; position < steps; ++position) {
        const Index at = row * steps + (options.go_backwards ? steps - 1 - position : position);
        if (mask.empty() || mask[at]) {
          carried = step(row, x.data() + at * features, carried);
          output = carried[0];
        } else if (options.zero_output_for_mask) {
          output = Array(units);
        }
        outputs.insert(outputs.end(), output.begin(), output.end());
      }
      for (Index s = 0; s < states; ++s) {
        std::copy_n(carried[s].begin(), units, &final_states[first(s)]);
      }
    }
  }
};

}  // namespace oracle
