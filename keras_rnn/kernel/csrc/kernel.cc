// Chooses at run time among the builds of target.cc.
#include "kernel.h"

#include "frozen/model.h"
#include "platform.h"

namespace keras_rnn {

KERAS_RNN_DECLARE_TARGET(baseline)
KERAS_RNN_DECLARE_TARGET(avx2)
KERAS_RNN_DECLARE_TARGET(avx512)

namespace {

template <class Real>
struct Target {
  std::string_view name;
  const Kernel<Real>* (*find_cell)(std::string_view);
  Interpreter<Real> interpret;
  EngineMaker<Real> make_engine;
};

#ifdef KERAS_RNN_INFERENCE_ONLY
#define KERAS_RNN_TARGET_ROW(name, space) {name, nullptr, nullptr, space::make_engine<Real>}
#else
#define KERAS_RNN_TARGET_ROW(name, space) \
  {name, space::find_cell<Real>, space::interpret<Real>, space::make_engine<Real>}
#endif

template <class Real>
std::vector<Target<Real>> available_targets() {
  std::vector<Target<Real>> targets;
#ifdef KERAS_RNN_X86_TARGETS
  // Once, since a virtual machine takes microseconds to answer.
  static const platform::WiderVectors has = platform::wider_vectors();
  if (has.avx512) targets.push_back(KERAS_RNN_TARGET_ROW("avx512", avx512));
  if (has.avx2) targets.push_back(KERAS_RNN_TARGET_ROW("avx2", avx2));
#endif
  targets.push_back(KERAS_RNN_TARGET_ROW(platform::kBaseline, baseline));
  return targets;
}

// Its functions are null if the instruction set is not available.
template <class Real>
Target<Real> find_target(std::string_view instruction_set) {
  for (const auto& target : available_targets<Real>()) {
    if (target.name == instruction_set) return target;
  }
  return {};
}

}  // namespace

std::vector<std::string_view> instruction_sets() {
  std::vector<std::string_view> names;
  for (const auto& target : available_targets<float>()) names.push_back(target.name);
  return names;
}

template <class Real>
const Kernel<Real>* find_kernel(std::string_view cell, std::string_view instruction_set) {
  const auto find_cell = find_target<Real>(instruction_set).find_cell;
  return find_cell ? find_cell(cell) : nullptr;
}

template <class Real>
Interpreter<Real> find_interpreter(std::string_view instruction_set) {
  return find_target<Real>(instruction_set).interpret;
}

template <class Real>
EngineMaker<Real> find_engine(std::string_view instruction_set) {
  return find_target<Real>(instruction_set).make_engine;
}

template EngineMaker<float> find_engine(std::string_view);
template EngineMaker<double> find_engine(std::string_view);
template Interpreter<float> find_interpreter(std::string_view);
template Interpreter<double> find_interpreter(std::string_view);
template const Kernel<float>* find_kernel(std::string_view, std::string_view);
template const Kernel<double>* find_kernel(std::string_view, std::string_view);

}  // namespace keras_rnn
