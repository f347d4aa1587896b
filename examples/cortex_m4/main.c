/* Runs the exported model `amp` on a Cortex-M4, and prints its outputs through semihosting. */
#include <stdio.h>

#include "amp.h"

extern char stack_end;
void _start(void);

/* The processor starts with its floating-point unit turned off. */
static void start(void) {
  *(volatile unsigned*)0xE000ED88 |= 0xF << 20;
  _start();
}

__attribute__((section(".vectors"), used)) static const struct {
  void* stack;
  void (*start)(void);
} vectors = {&stack_end, start};

static amp_state state;

int main(void) {
  amp_reset(&state);
  for (int t = 0; t < 20; ++t) {
    const float sample = (float)(t % 7 - 3) / 4;
    float output;
    if (amp_step(&state, &sample, &output)) return 1;
    printf("%.7f\n", (double)output);
  }
  return 0;
}
