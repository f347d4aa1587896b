// Chooses at run time among the builds of target.cc.
#include "kernel.h"

#include "frozen/model.h"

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

#define KERAS_RNN_TARGET_ROW(name, space) \
  {name, space::find_cell<Real>, space::interpret<Real>, space::make_engine<Real>}

template <class Real>
std::vector<Target<Real>> available_targets() {
  std::vector<Target<Real>> targets;
#ifdef KERAS_RNN_X86_TARGETS
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) {
      targets.push_back(KERAS_RNN_TARGET_ROW("avx512", avx512));
    }
    targets.push_back(KERAS_RNN_TARGET_ROW("avx2", avx2));
  }
#endif
#if defined(__x86_64__)
  targets.push_back(KERAS_RNN_TARGET_ROW("sse2", baseline));
#elif defined(__aarch64__)
  targets.push_back(KERAS_RNN_TARGET_ROW("neon", baseline));
#else
  targets.push_back(KERAS_RNN_TARGET_ROW("generic", baseline));
#endif
  return targets;
}

}  // namespace

std::vector<std::string_view> instruction_sets() {
  std::vector<std::string_view> names;
  for (const auto& target : available_targets<float>()) names.push_back(target.name);
  return names;
}

template <class Real>
const Kernel<Real>* find_kernel(std::string_view cell, std::string_view instruction_set) {
  for (const auto& target : available_targets<Real>()) {
    if (target.name == instruction_set) return target.find_cell(cell);
  }
  return nullptr;
}

template <class Real>
Interpreter<Real> find_interpreter(std::string_view instruction_set) {
  for (const auto& target : available_targets<Real>()) {
    if (target.name == instruction_set) return target.interpret;
  }
  return nullptr;
}

template <class Real>
EngineMaker<Real> find_engine(std::string_view instruction_set) {
  for (const auto& target : available_targets<Real>()) {
    if (target.name == instruction_set) return target.make_engine;
  }
  return nullptr;
}

template EngineMaker<float> find_engine(std::string_view);
template EngineMaker<double> find_engine(std::string_view);
template Interpreter<float> find_interpreter(std::string_view);
template Interpreter<double> find_interpreter(std::string_view);
template const Kernel<float>* find_kernel(std::string_view, std::string_view);
template const Kernel<double>* find_kernel(std::string_view, std::string_view);

}  // namespace keras_rnn
