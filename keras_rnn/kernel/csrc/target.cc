// The cells, the interpreter and the engine. The build compiles this file once per instruction set,
// each time with other flags and another KERAS_RNN_TARGET, the namespace of all vector code.
#include "backward.h"
#include "forward.h"
#include "frozen/engine.h"
#include "gru.h"
#include "lstm.h"
#include "program/interpreter.h"
#include "simple_rnn.h"

namespace keras_rnn::KERAS_RNN_TARGET {

template std::unique_ptr<Engine<float>> make_engine(const ModelFile&);
template std::unique_ptr<Engine<double>> make_engine(const ModelFile&);

#ifndef KERAS_RNN_INFERENCE_ONLY

template <class Cell, class Real>
constexpr Kernel<Real> kKernel = {
    Cell::kLayout.states,
    Cell::kLayout.gates,
    [](Index units) { return Cell::kLayout.slots * padded<Real>(units); },
    forward<Cell, Real>,
    backward<Cell, Real>,
};

template <class Real>
const Kernel<Real>* find_cell(std::string_view name) {
  if (name == "gru") return &kKernel<Gru, Real>;
  if (name == "gru_reset_before") return &kKernel<GruResetBefore, Real>;
  if (name == "lstm") return &kKernel<Lstm, Real>;
  if (name == "rnn") return &kKernel<SimpleRnn, Real>;
  return nullptr;
}

template const Kernel<float>* find_cell(std::string_view);
template const Kernel<double>* find_cell(std::string_view);
template bool interpret(const Program&, const Pass<float>&);
template bool interpret(const Program&, const Pass<double>&);

#endif

}  // namespace keras_rnn::KERAS_RNN_TARGET
