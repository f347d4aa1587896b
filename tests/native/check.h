// The little that the C++ tests need of a test framework.
#pragma once

#include <cstdio>
#include <cstdlib>

#define CHECK(condition, ...)                                             \
  do {                                                                    \
    if (!(condition)) {                                                   \
      std::printf("%s:%d: failed: %s: ", __FILE__, __LINE__, #condition); \
      std::printf(__VA_ARGS__);                                           \
      std::printf("\n");                                                  \
      std::exit(1);                                                       \
    }                                                                     \
  } while (false)

inline thread_local long allocations = 0;

void test_activations();
void test_api();
void test_convolutions();
void test_frozen_models();
void test_programs();
void test_sequences();
void test_threads();
void test_xla_handlers();
