// The one matrix product of the kernel: c = a * b + addend.
#pragma once

#include "threads.h"
#include "vector.h"

namespace keras_rnn::KERAS_RNN_TARGET {

// A matrix read one number at a time. Swapping the strides transposes it.
template <class Real>
struct Scalars {
  const Real* data;
  Index row_stride, column_stride;
};

// A matrix whose columns come in aligned vectors: row-major, or packed in one-vector panels.
template <class Real>
struct Vectors {
  Real* data;
  Index row_stride, vector_stride;

  Real* at(Index row, Index vector) const {
    return data + row * row_stride + vector * vector_stride;
  }
  Vectors from(Index row, Index vector) const {
    return {at(row, vector), row_stride, vector_stride};
  }
  Vectors<const Real> read_only() const { return {data, row_stride, vector_stride}; }
};

template <class Real>
Vectors<Real> as_vectors(Rows<Real> rows) {
  return {rows.data, rows.stride, kLanes<Real>};
}

template <class Real>
Vectors<const Real> zeros() {
  alignas(kVectorBytes) static constexpr Real kZeros[kLanes<Real>] = {};
  return {kZeros, 0, 0};
}

template <class Real>
struct Product {
  Index rows, depth, vectors;
  Scalars<Real> a;             // (rows, depth)
  Vectors<const Real> b;       // (depth, vectors)
  Vectors<const Real> addend;  // (rows, vectors); may be c
  Vectors<Real> c;             // (rows, vectors)
};

// A quarter of the registers stays free for operands.
constexpr int kAccumulators = kRegisters == 12 ? 8 : kRegisters * 3 / 4;
// The squarest full tile, which loads least per multiplication.
constexpr int kTileRows = kRegisters == 32 ? 6 : 4;
// Eight sums hide the latency of two FMA units, and more addresses would not fit in registers.
constexpr int kLongestSide = 8;
// A strip of b this deep stays in a small L2 cache while the tiles of rows pass. That keeps up with
// the arithmetic; blocks that fit in L1 were slower, for the extra passes over c.
constexpr Index kDepthBlock = 192 * 1024 / (kAccumulators / kTileRows * kVectorBytes);
// Multiply-adds of whole vectors that pay for handing a share to a spinning thread (about 2 us).
constexpr Index kWorkPerShare = 16 * 1024;

template <class Real, int height, int width>
KERAS_RNN_INLINE void multiply_tile(const Product<Real>& p, Index row, Index vector) {
  Vec<Real> sums[height][width] = {};
  const Real* a = p.a.data + row * p.a.row_stride;
  const Real* b = p.b.at(0, vector);
  const Index a_row = p.a.row_stride, a_step = p.a.column_stride;
  const Index b_vector = p.b.vector_stride, b_step = p.b.row_stride;
  for (Index k = p.depth; k > 0; --k, a += a_step, b += b_step) {
    // The operands of the shorter side stay in registers while those of the longer side pass.
    if constexpr (height < width) {
#pragma GCC unroll 8
      for (int j = 0; j < width; ++j) {
        const Vec<Real> b_j = vector_at(b + j * b_vector);
#pragma GCC unroll 8
        for (int i = 0; i < height; ++i) sums[i][j] += splat(a[i * a_row]) * b_j;
      }
    } else {
#pragma GCC unroll 8
      for (int i = 0; i < height; ++i) {
        const Vec<Real> a_i = splat(a[i * a_row]);
#pragma GCC unroll 8
        for (int j = 0; j < width; ++j) sums[i][j] += a_i * vector_at(b + j * b_vector);
      }
    }
  }
  // Adding last keeps long running totals, such as weight gradients, accurate.
  const Real* addend = p.addend.at(row, vector);
  Real* c = p.c.at(row, vector);
  Index addend_row = p.addend.row_stride, addend_vector = p.addend.vector_stride;
  Index c_row = p.c.row_stride, c_vector = p.c.vector_stride;
  // Or the compiler works out every address before the first tile, and keeps them on the stack.
  asm volatile("" : "+r"(addend_row), "+r"(addend_vector), "+r"(c_row), "+r"(c_vector));
#pragma GCC unroll 8
  for (int i = 0; i < height; ++i, addend += addend_row, c += c_row) {
#pragma GCC unroll 8
    for (int j = 0; j < width; ++j) {
      vector_at(c + j * c_vector) = sums[i][j] + vector_at(addend + j * addend_vector);
    }
  }
}

// All rows from `row` on, for `width` vectors of columns.
template <class Real, int width, int height = std::min(kAccumulators / width, kLongestSide)>
__attribute__((noinline)) void multiply_strip(const Product<Real>& p, Index row, Index vector) {
  for (; row + height <= p.rows; row += height) {
    // Two tiles share the last rows if the second would be so small as to wait on FMA latency.
    const Index rest = p.rows - row - height;
    if (rest > 0 && rest + 1 < height && rest * width < kLongestSide) break;
    multiply_tile<Real, height, width>(p, row, vector);
  }
  if constexpr (height > 1) {
    if (row < p.rows) multiply_strip<Real, width, height - 1>(p, row, vector);
  }
}

template <class Real>
void multiply_block(const Product<Real>& p, Index begin, Index end, bool reversed) {
  static constexpr void (*kStrips[kLongestSide])(const Product<Real>&, Index, Index) = {
      multiply_strip<Real, 1>, multiply_strip<Real, 2>, multiply_strip<Real, 3>,
      multiply_strip<Real, 4>, multiply_strip<Real, 5>, multiply_strip<Real, 6>,
      multiply_strip<Real, 7>, multiply_strip<Real, 8>};
  const int height = static_cast<int>(std::min<Index>(p.rows, kTileRows));
  const Index widest = std::min(kAccumulators / height, kLongestSide);
  while (begin < end) {
    // The last two strips share what is left, since a narrow one would wait on FMA latency.
    const Index left = end - begin;
    const Index width = left <= widest ? left : left < 2 * widest ? (left + 1) / 2 : widest;
    if (reversed) end -= width;
    kStrips[width - 1](p, 0, reversed ? end : begin);
    if (!reversed) begin += width;
  }
}

template <class Real>
void multiply_columns(const Product<Real>& p, Index begin, Index end, bool reversed) {
  if (p.depth <= kDepthBlock) return multiply_block(p, begin, end, reversed);
  const Index block_depth = divide_up(p.depth, divide_up(p.depth, kDepthBlock));
  Product<Real> block = p;
  for (Index k = 0; k < p.depth; k += block_depth) {
    block.depth = std::min(block_depth, p.depth - k);
    block.a.data = p.a.data + k * p.a.column_stride;
    block.b = p.b.from(k, 0);
    multiply_block(block, begin, end, reversed);
    block.addend = p.c.read_only();
  }
}

inline Index worthwhile_shares(Index rows, Index depth, Index vectors) {
  // With one or two rows, loading b is the cost, not the arithmetic.
  return std::min(std::max<Index>(rows, 3) * depth * vectors / kWorkPerShare, vectors / 2);
}

// Neither `threads` nor `reversed` changes a bit of the result. A caller that multiplies by the
// same b again and again alternates `reversed`, to start with the columns that are still cached.
template <class Real>
void multiply(const Product<Real>& p, int threads, bool reversed = false) {
  if (p.rows == 0) return;
  const Index shares = std::min<Index>(threads, worthwhile_shares(p.rows, p.depth, p.vectors));
  if (shares <= 1) return multiply_columns(p, 0, p.vectors, reversed);
  run_ranges(shares, p.vectors,
             [&](Index begin, Index end) { multiply_columns(p, begin, end, reversed); });
}

}  // namespace keras_rnn::KERAS_RNN_TARGET
