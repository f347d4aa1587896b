// At exit, Python on Linux ends a daemon thread that asks for the GIL by unwinding its stack.
//
// It does so with the system's unwinder, whose state would crash the one that zig links in. So the
// linker sends the function that C++ calls for each of our frames here, which passes over them.
#include <cstdint>

extern "C" {

int __real___gxx_personality_v0(int, int, std::uint64_t, void*, void*);

int __wrap___gxx_personality_v0(int version, int actions, std::uint64_t kind, void* exception,
                                void* context) {
  constexpr int kForceUnwind = 8, kContinueUnwind = 8;  // of the Itanium C++ ABI
  if (actions & kForceUnwind) return kContinueUnwind;
  return __real___gxx_personality_v0(version, actions, kind, exception, context);
}
}
