// Counts the memory that each thread takes, in the two ways that the kernel has.
#include <new>

#include "check.h"

void* operator new(std::size_t bytes) {
  ++allocations;
  void* const data = std::malloc(bytes);
  return data ? data : throw std::bad_alloc();
}
void* operator new(std::size_t bytes, const std::nothrow_t&) noexcept {
  return ++allocations, std::malloc(bytes);
}
void operator delete(void* data) noexcept { std::free(data); }
void operator delete(void* data, std::size_t) noexcept { std::free(data); }

#ifndef _WIN32
void* operator new(std::size_t bytes, std::align_val_t alignment, const std::nothrow_t&) noexcept {
  ++allocations;
  void* data = nullptr;
  return posix_memalign(&data, std::size_t(alignment), bytes) == 0 ? data : nullptr;
}
void* operator new(std::size_t bytes, std::align_val_t alignment) {
  void* const data = operator new(bytes, alignment, std::nothrow);
  return data ? data : throw std::bad_alloc();
}
void operator delete(void* data, std::align_val_t) noexcept { std::free(data); }
void operator delete(void* data, std::size_t, std::align_val_t) noexcept { std::free(data); }
#endif
