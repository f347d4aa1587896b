// All that the kernel asks of the system or the processor, other than its vectors (vector.h).
#pragma once

#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <string>
#include <utility>

#ifdef _WIN32
#define NOMINMAX
#define WIN32_LEAN_AND_MEAN
#include <io.h>
#include <windows.h>
#else
#include <sys/stat.h>
#endif

#ifdef __linux__
#include <sys/mman.h>
#endif

#ifdef __x86_64__
#include <cpuid.h>
#include <xmmintrin.h>
#endif

#ifndef KERAS_RNN_INFERENCE_ONLY
#include <thread>
#ifndef _WIN32
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#endif
#endif

namespace keras_rnn::platform {

// ---- The processor ----

#if defined(__x86_64__)
constexpr char kBaseline[] = "sse2";
constexpr std::uint64_t kFlushBits = 0x8040;  // FTZ and DAZ
inline std::uint64_t float_mode() { return _mm_getcsr(); }
inline void set_float_mode(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
inline void relax() { _mm_pause(); }

struct WiderVectors {
  bool avx2, avx512;
};

// Asks the processor itself, since __builtin_cpu_supports answers no in a DLL that zig links.
inline WiderVectors wider_vectors() {
  const auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  unsigned a, b, c, d;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_OSXSAVE | bit_AVX | bit_FMA)) return {};
  // The system must also keep those registers when it switches threads.
  constexpr unsigned kAvxRegisters = 0x06, kAvx512Registers = 0xE6;
  unsigned kept;
  asm volatile("xgetbv" : "=a"(kept), "=d"(d) : "c"(0));
  if (!has(kept, kAvxRegisters) || !__get_cpuid_count(7, 0, &a, &b, &c, &d)) return {};
  return {has(b, bit_AVX2),
          has(b, bit_AVX2 | bit_AVX512F | bit_AVX512DQ) && has(kept, kAvx512Registers)};
}
#elif defined(__aarch64__)
constexpr char kBaseline[] = "neon";
constexpr std::uint64_t kFlushBits = 1 << 24;  // FZ
inline std::uint64_t float_mode() {
  std::uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
inline void set_float_mode(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
inline void relax() { asm volatile("yield"); }
#else
constexpr char kBaseline[] = "generic";
constexpr std::uint64_t kFlushBits = 0;
inline std::uint64_t float_mode() { return 0; }
inline void set_float_mode(std::uint64_t) {}
inline void relax() {}
#endif

// ---- Memory ----

// Its size is 0 where a program gets huge pages only with special rights.
#ifdef MADV_HUGEPAGE
constexpr std::size_t kHugePage = 2 << 20;
inline void prefer_huge_pages(void* data, std::size_t bytes) {
  madvise(data, bytes, MADV_HUGEPAGE);
}
#else
constexpr std::size_t kHugePage = 0;
inline void prefer_huge_pages(void*, std::size_t) {}
#endif

// ---- Files ----

// These give null or -1, and set errno, if they fail.
#ifdef _WIN32
// The path is in UTF-8, where fopen would take it in the user's code page.
inline std::FILE* open_to_read(const char* path) {
  std::wstring wide(MultiByteToWideChar(CP_UTF8, 0, path, -1, nullptr, 0), 0);
  MultiByteToWideChar(CP_UTF8, 0, path, -1, wide.data(), wide.size());
  return _wfopen(wide.c_str(), L"rb");
}
inline std::int64_t file_bytes(std::FILE* file) { return _filelengthi64(_fileno(file)); }
#else
inline std::FILE* open_to_read(const char* path) { return std::fopen(path, "rb"); }
inline std::int64_t file_bytes(std::FILE* file) {
  struct stat status = {};
  return fstat(fileno(file), &status) == 0 ? status.st_size : -1;
}
#endif

#ifndef KERAS_RNN_INFERENCE_ONLY

// ---- Threads ----

// Any of the three may be null.
#ifdef _WIN32
inline void at_fork(void (*)(), void (*)(), void (*)()) {}
#else
inline void at_fork(void (*before)(), void (*in_parent)(), void (*in_child)()) {
  pthread_atfork(before, in_parent, in_child);
}
#endif

// When the other cores look busy for a moment, as they do while TensorFlow's threads spin, Linux
// wakes a thread on its waker's core, and the two then take turns there. So a sleeping worker is
// barred from that core until it runs. The calls are only hints, and may fail.
class Placement {
 public:
#ifdef __linux__
  void follow(std::thread& worker) { worker_ = worker.native_handle(); }

  void avoid_this_core() {
    if (sched_getaffinity(0, sizeof allowed_, &allowed_) != 0) return;
    cpu_set_t others = allowed_;
    CPU_CLR(sched_getcpu(), &others);
    is_barred_ = pthread_setaffinity_np(worker_, sizeof others, &others) == 0;
  }

  void allow_all_cores() {
    if (std::exchange(is_barred_, false)) sched_setaffinity(0, sizeof allowed_, &allowed_);
  }

 private:
  pthread_t worker_{};
  cpu_set_t allowed_;
  bool is_barred_ = false;
#else
  void follow(std::thread&) {}
  void avoid_this_core() {}
  void allow_all_cores() {}
#endif
};

// ---- TensorFlow ----

// The libraries that may hold its C API, by the names that they have once they are loaded.
constexpr const char* kTensorFlowLibraries[] = {
#if defined(_WIN32)
    "_pywrap_tensorflow_common.dll",    // from 2.20 on
    "_pywrap_tensorflow_internal.pyd",  // before
#elif defined(__APPLE__)
    "@rpath/libtensorflow_framework.2.dylib",
    "libtensorflow_framework.2.dylib",
#else
    "libtensorflow_framework.so.2",
    "libtensorflow_cc.so.2",  // holds XLA in tensorflow-cpu and on Arm
#endif
};

// Null unless TensorFlow is loaded already, and exports that function.
inline void* find_in_tensorflow(const char* name) {
  for (const char* library : kTensorFlowLibraries) {
#ifdef _WIN32
    const HMODULE loaded = GetModuleHandleA(library);
    void* const found = loaded ? reinterpret_cast<void*>(GetProcAddress(loaded, name)) : nullptr;
#else
    void* const loaded = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    void* const found = loaded ? dlsym(loaded, name) : nullptr;
#endif
    if (found) return found;
  }
  return nullptr;
}

#endif

}  // namespace keras_rnn::platform
