#include "check.h"

int main() {
  test_activations();
  test_api();
  test_frozen_models();
  test_programs();
  test_sequences();
  test_threads();
  test_xla_handlers();
  std::puts("ok");
}
