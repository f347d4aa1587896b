// Chooses at run time among the builds of target.cc.
#include "kernel.h"

#include "program/program.h"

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
};

template <class Real>
std::vector<Target<Real>> available_targets() {
  std::vector<Target<Real>> targets;
#ifdef KERAS_RNN_X86_TARGETS
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) {
      targets.push_back({"avx512", avx512::find_cell<Real>, avx512::interpret<Real>});
    }
    targets.push_back({"avx2", avx2::find_cell<Real>, avx2::interpret<Real>});
  }
#endif
#if defined(__x86_64__)
  targets.push_back({"sse2", baseline::find_cell<Real>, baseline::interpret<Real>});
#elif defined(__aarch64__)
  targets.push_back({"neon", baseline::find_cell<Real>, baseline::interpret<Real>});
#else
  targets.push_back({"generic", baseline::find_cell<Real>, baseline::interpret<Real>});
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

template Interpreter<float> find_interpreter(std::string_view);
template Interpreter<double> find_interpreter(std::string_view);
template const Kernel<float>* find_kernel(std::string_view, std::string_view);
template const Kernel<double>* find_kernel(std::string_view, std::string_view);

}  // namespace keras_rnn
