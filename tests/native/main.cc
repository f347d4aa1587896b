#include "check.h"

int main() {
  test_frozen_models();
#ifndef KERAS_RNN_INFERENCE_ONLY
  test_activations();
  test_api();
  test_convolutions();
  test_programs();
  test_sequences();
  test_threads();
  test_xla_handlers();
#endif
  std::puts("ok");
}
