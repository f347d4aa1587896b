// The vector type of the instruction set being compiled, and row-major views made of it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>

#include "buffer.h"
#include "kernel.h"

#define KERAS_RNN_INLINE inline __attribute__((always_inline))

namespace keras_rnn::KERAS_RNN_TARGET {

// KERAS_RNN_EMULATE_AVX512 gives any machine the same lanes and tiles, for tests.
#if defined(__AVX512F__) || defined(KERAS_RNN_EMULATE_AVX512)
constexpr Index kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr Index kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr Index kVectorBytes = 16, kRegisters = 32;
#else
constexpr Index kVectorBytes = 16, kRegisters = 12;  // without FMA, products need some of the 16
#endif

template <class Real>
struct VectorTypes;
template <>
struct VectorTypes<float> {
  typedef float Vec __attribute__((vector_size(kVectorBytes)));
  typedef std::uint32_t Bits __attribute__((vector_size(kVectorBytes)));
};
template <>
struct VectorTypes<double> {
  typedef double Vec __attribute__((vector_size(kVectorBytes)));
  typedef std::uint64_t Bits __attribute__((vector_size(kVectorBytes)));
};

template <class Real>
using Vec = typename VectorTypes<Real>::Vec;

template <class Real>
constexpr Index kLanes = kVectorBytes / sizeof(Real);

template <class Real>
KERAS_RNN_INLINE Vec<Real> splat(Real value) {
  return value - Vec<Real>{};  // exact for every value, so it compiles to a plain broadcast
}

// `address` must be a multiple of kVectorBytes.
template <class Real>
KERAS_RNN_INLINE Vec<Real>& vector_at(Real* address) {
  return *reinterpret_cast<Vec<Real>*>(address);
}
template <class Real>
KERAS_RNN_INLINE const Vec<Real>& vector_at(const Real* address) {
  return *reinterpret_cast<const Vec<Real>*>(address);
}

template <class Real>
KERAS_RNN_INLINE void prefetch_row(const Real* row, Index count) {
  for (Index i = 0; i < count; i += kCacheLine / sizeof(Real)) __builtin_prefetch(row + i);
}

constexpr Index divide_up(Index count, Index unit) { return (count + unit - 1) / unit; }

template <class Real>
constexpr Index padded(Index count) {
  return divide_up(count, kLanes<Real>) * kLanes<Real>;
}

// An odd number of cache lines, so that the rows of a matrix spread over all cache sets.
template <class Real>
constexpr Index spread_stride(Index count) {
  constexpr Index line = kCacheLine / sizeof(Real);
  return (divide_up(count, line) | 1) * line;
}

// Rows are short, so this beats a call to memcpy. Neither address need be aligned.
template <class Real, Index lanes = kLanes<Real>>
KERAS_RNN_INLINE void copy_row(const Real* from, Index count, Real* to) {
  // Not memcpy, which GCC would split into halves.
  typedef Real Piece __attribute__((vector_size(lanes * sizeof(Real)), aligned(1), may_alias));
  const auto copy = [=](Index i) {
    *reinterpret_cast<Piece*>(to + i) = *reinterpret_cast<const Piece*>(from + i);
  };
  if (count >= lanes) {
    for (Index i = 0; i < count - lanes; i += lanes) copy(i);
    copy(count - lanes);
  } else if constexpr (lanes > 1) {
    copy_row<Real, lanes / 2>(from, count, to);
  }
}

// Reads rows of `count` numbers as whole vectors, the last one filled up with zeros. Pieces of a
// vector would take more steps, and whoever then loads it whole would wait for the cache.
template <class Real>
class RowReader {
 public:
  explicit RowReader(Index count) : whole_(count / kLanes<Real> * kLanes<Real>), count_(count) {
    for (Index lane = 0; lane < kLanes<Real>; ++lane) keep_[lane] = whole_ + lane < count ? -1 : 0;
  }

  // `to` must be aligned. Whatever follows the row may be read, up to `array_end`.
  KERAS_RNN_INLINE void copy(const Real* row, const Real* array_end, Real* to) const {
    read(row, array_end, [=](Index i, Vec<Real> part) { vector_at(to + i) = part; });
  }
  KERAS_RNN_INLINE void add(const Real* row, const Real* array_end, Real* to) const {
    read(row, array_end, [=](Index i, Vec<Real> part) { vector_at(to + i) += part; });
  }

 private:
  using Bits = typename VectorTypes<Real>::Bits;

  template <class Use>
  KERAS_RNN_INLINE void read(const Real* row, const Real* array_end, Use use) const {
    typedef Real Unaligned __attribute__((vector_size(kVectorBytes), aligned(1), may_alias));
    const auto load = [=](Index i) -> Vec<Real> {
      return *reinterpret_cast<const Unaligned*>(row + i);
    };
    const Index whole = whole_, count = count_;
    for (Index i = 0; i < whole; i += kLanes<Real>) use(i, load(i));
    if (whole == count) return;
    if (array_end - row >= whole + kLanes<Real>) {
      return use(whole, (Vec<Real>)((Bits)load(whole) & keep_));
    }
    Real last[kLanes<Real>] = {};
    std::copy(row + whole, row + count, last);
    use(whole, *reinterpret_cast<const Unaligned*>(last));
  }

  Bits keep_ = {};
  Index whole_, count_;
};

template <class Real>
struct Rows {
  Real* data;
  Index stride;

  Real* operator[](Index row) const { return data + row * stride; }
  Rows from(Index row, Index column = 0) const { return {data + row * stride + column, stride}; }
  Rows<const Real> read_only() const { return {data, stride}; }
};

// The lanes of a and b in turns, from lane `first` on.
template <int first, class V, std::size_t... lane>
KERAS_RNN_INLINE V interleave(V a, V b, std::index_sequence<lane...>) {
  return V{(lane % 2 ? b : a)[first + lane / 2]...};
}

// Interleaving the upper rows with the lower ones, log2(lanes) times over, transposes them.
template <class Real>
KERAS_RNN_INLINE void transpose_square(Rows<const Real> from, Vec<Real>* to) {
  constexpr int lanes = kLanes<Real>, half = lanes / 2;
  Vec<Real> rows[lanes], mixed[lanes];
  for (int i = 0; i < lanes; ++i) std::memcpy(&rows[i], from[i], kVectorBytes);
#pragma GCC unroll 4
  for (int round = 1; round < lanes; round *= 2) {
    for (int i = 0; i < half; ++i) {
      mixed[2 * i] = interleave<0>(rows[i], rows[i + half], std::make_index_sequence<lanes>());
      mixed[2 * i + 1] =
          interleave<half>(rows[i], rows[i + half], std::make_index_sequence<lanes>());
    }
    for (int i = 0; i < lanes; ++i) rows[i] = mixed[i];
  }
  for (int i = 0; i < lanes; ++i) to[i] = rows[i];
}

// A view that owns its memory, uninitialised.
template <template <class> class View, class Real>
class Owned : public View<Real> {
 public:
  Owned(const View<Real>& strides, Index size)
      : View<Real>(strides), size_(size), buffer_(size * sizeof(Real)) {
    this->data = buffer_.as<Real>();
  }

  void clear() const { std::fill_n(this->data, size_, Real{0}); }

 private:
  Index size_;
  Buffer buffer_;
};

template <class Real>
struct Scratch : Owned<Rows, Real> {
  Scratch(Index rows, Index columns)
      : Owned<Rows, Real>({nullptr, spread_stride<Real>(columns)},
                          rows * spread_stride<Real>(columns)) {}
};

}  // namespace keras_rnn::KERAS_RNN_TARGET
