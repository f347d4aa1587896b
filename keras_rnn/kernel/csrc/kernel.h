// The kernel as C++ sees it: a whole sequence, forward or backward.
//
// B is the batch size, T steps, F features, H units, G gates. Arrays are row-major and never
// overlap. api.cc checks shapes; the functions here throw only std::bad_alloc.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

namespace keras_rnn {

// As wide on a 32-bit processor, so that the same checks keep sizes from overflowing there.
using Index = std::int64_t;

// A cell's states, each (B, H). The first is h: the output, and the recurrent product's operand.
constexpr int kMaxStates = 2;
template <class Real>
using States = std::array<Real*, kMaxStates>;

enum class Activation { kLinear, kTanh, kSigmoid, kHardSigmoid, kRelu };

struct Options {
  Activation activation = Activation::kTanh;
  Activation gate_activation = Activation::kSigmoid;
  bool go_backwards = false;
  bool zero_output_for_mask = false;
  int threads = 1;
};

// Factors on a product's operand, the same at every step: none, one for all gates, or one each.
template <class Real>
struct Dropout {
  const Real* factors = nullptr;  // (count, B, F) or (count, B, H)
  Index count = 0;
};

template <class Real>
struct Problem {
  Options options;
  Index batch = 0, steps = 0, features = 0, units = 0;
  const Real* x = nullptr;  // (B, T, F)
  States<const Real> initial_states = {};
  const Real* kernel = nullptr;            // (F, G * H)
  const Real* recurrent_kernel = nullptr;  // (H, G * H)
  const Real* bias = nullptr;              // (bias_rows, G * H): input side, then recurrent side
  Index bias_rows = 0;
  const unsigned char* mask = nullptr;  // (B, T), zero skips a step; optional
  Dropout<Real> input_dropout, recurrent_dropout;
};

template <class Real>
struct Results {
  Real* outputs = nullptr;  // (B, T, H) in processing order; optional unless `saved` is given
  States<Real> final_states = {};
  Real* saved = nullptr;  // B * T * saved_width(H), 64-byte aligned; optional
};

template <class Real>
struct Gradients {
  // From a forward pass over the same problem on the same kernel.
  const Real* outputs = nullptr;
  const Real* saved = nullptr;
  // Incoming.
  const Real* d_outputs = nullptr;  // optional
  States<const Real> d_final_states = {};
  // Outgoing, each shaped like its array in Problem.
  Real* d_x = nullptr;  // optional
  States<Real> d_initial_states = {};
  Real* d_kernel = nullptr;  // optional, together with the next two
  Real* d_recurrent_kernel = nullptr;
  Real* d_bias = nullptr;
};

// One cell, compiled for one number type and one instruction set.
template <class Real>
struct Kernel {
  Index states, gates;
  Index (*saved_width)(Index units);
  void (*forward)(const Problem<Real>&, const Results<Real>&);
  void (*backward)(const Problem<Real>&, const Gradients<Real>&);
};

// Those that this build holds and this processor runs, fastest first.
std::vector<std::string_view> instruction_sets();

// Null if the cell is unknown or the instruction set is not available.
template <class Real>
const Kernel<Real>* find_kernel(std::string_view cell, std::string_view instruction_set);

}  // namespace keras_rnn
