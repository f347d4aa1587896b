// The one matrix product of the kernel: c = a * b + addend.
#pragma once

#include <array>
#include <utility>

#include "division.h"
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
  // If the caller's next b has the same strides, and is far from the core, this is where it starts.
  const Real* next_b = nullptr;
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

// Hides a value from the compiler, which would otherwise work out every address that depends on it
// before the first tile, and keep them on the stack.
template <class Value>
KERAS_RNN_INLINE Value hidden(Value value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Each sum is finished before the next of these calls. In the order that clang would choose, the
// full tile needs one more register than there is, and takes twice as long.
template <class V>
KERAS_RNN_INLINE void keep_order([[maybe_unused]] V& sum) {
#if defined(__clang__) && defined(__x86_64__) && !defined(KERAS_RNN_EMULATE_AVX512)
  asm volatile("" : "+v"(sum));
#endif
}

inline std::uintptr_t address_of(const void* data) {
  return reinterpret_cast<std::uintptr_t>(data);
}

// One that `fetches` asks early for its addend, and for the column of b that is `ahead` bytes on.
template <class Real, int height, int width, bool fetches = false>
KERAS_RNN_INLINE void multiply_tile(const Product<Real>& p, Index row, Index vector,
                                    std::uintptr_t ahead = 0) {
#pragma GCC unroll 24
  for (int i = 0; fetches && i < height * width; ++i) {
    __builtin_prefetch(p.addend.at(row + i / width, vector + i % width));
  }
  Vec<Real> sums[height][width] = {};
  const Index a_row = p.a.row_stride, a_step = p.a.column_stride;
  const Index b_vector = p.b.vector_stride, b_step = p.b.row_stride;
  const Real* a = p.a.data + row * a_row;
  const Real* b = p.b.data + vector * b_vector;
  // Left to itself, clang would add the strides up again at each step.
  Index a_at[height] = {}, b_at[width] = {};
#pragma GCC unroll 8
  for (int i = 1; i < height; ++i) a_at[i] = hidden(i * a_row);
#pragma GCC unroll 8
  for (int j = 1; j < width; ++j) b_at[j] = hidden(j * b_vector);
  for (Index k = p.depth; k > 0; --k, a = hidden(a + a_step), b = hidden(b + b_step)) {
    if constexpr (fetches)
      __builtin_prefetch(reinterpret_cast<const void*>(address_of(b) + ahead), 0, /*to L2*/ 2);
    // The operands of the shorter side stay in registers while those of the longer side pass.
    if constexpr (height < width) {
#pragma GCC unroll 8
      for (int j = 0; j < width; ++j) {
        const Vec<Real> b_j = vector_at(b + b_at[j]);
#pragma GCC unroll 8
        for (int i = 0; i < height; ++i) sums[i][j] += splat(a[a_at[i]]) * b_j;
      }
    } else {
      Vec<Real> b_row[width];
#pragma GCC unroll 8
      for (int j = 0; j < width; ++j) b_row[j] = vector_at(b + b_at[j]);
#pragma GCC unroll 8
      for (int i = 0; i < height; ++i) {
        const Vec<Real> a_i = splat(a[a_at[i]]);
#pragma GCC unroll 8
        for (int j = 0; j < width; ++j) {
          sums[i][j] += a_i * b_row[j];
          if constexpr (height == kTileRows && height * width == kAccumulators)
            keep_order(sums[i][j]);
        }
      }
    }
  }
  // Adding last keeps long running totals, such as weight gradients, accurate.
  const Product<Real>& q = *hidden(&p);
  const Real* addend = q.addend.at(row, vector);
  Real* c = q.c.at(row, vector);
  const Index addend_row = q.addend.row_stride, addend_vector = q.addend.vector_stride;
  const Index c_row = q.c.row_stride, c_vector = q.c.vector_stride;
#pragma GCC unroll 8
  for (int i = 0; i < height; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < width; ++j) {
      vector_at(c + j * c_vector) = sums[i][j] + vector_at(addend + j * addend_vector);
    }
    addend = hidden(addend + addend_row), c = hidden(c + c_row);
  }
}

// All rows from `first_row` on, of `count` strips that are `width` vectors wide and `step` apart.
template <class Real, int width, int height = std::min(kAccumulators / width, kLongestSide)>
__attribute__((noinline)) void multiply_strips(const Product<Real>& p, Index first_row,
                                               Index vector, Index count, Index step) {
  const Index rows = p.rows - first_row, rest = rows % height;
  // Two tiles share the last rows if the second would be so small as to wait on loads or latency.
  const bool shares_rest =
      rest > 0 && rest + 1 < height && (rest < 3 || rest * width < kLongestSide);
  const Index end = p.rows - rest - (shares_rest ? height : 0);
  if constexpr (height > 1) {
    if (end <= first_row) {
      return multiply_strips<Real, width, height - 1>(p, first_row, vector, count, step);
    }
  }
  for (; count > 0; --count, vector += step) {
    Index row = first_row;
    // The first tile of a strip would wait for all of its b. So each tile fetches one column of the
    // next strip, at a pace that even the memory keeps up with.
    if constexpr (height == kTileRows && width == kAccumulators / kTileRows) {
      const bool is_large =
          (p.depth + p.rows) * p.vectors * kVectorBytes > cached_bytes(kVectorBytes);
      const Real* const next = count > 1 ? p.b.at(0, vector + step) : p.next_b;
      for (Index tile = 0; (is_large || p.next_b) && row < end; row += height, ++tile) {
        const std::uintptr_t ahead =
            next && tile < width
                ? address_of(next + tile * p.b.vector_stride) - address_of(p.b.at(0, vector))
                : 0;
        multiply_tile<Real, height, width, true>(p, hidden(row), hidden(vector), ahead);
      }
    }
    for (; row < end; row += height) {
      multiply_tile<Real, height, width>(p, hidden(row), hidden(vector));
    }
    if constexpr (height > 1) {
      if (rest > 0) multiply_strips<Real, width, height - 1>(p, end, vector, 1, 0);
    }
  }
}

// The functions for strips of 1, 2, ... vectors. One row skips the way down from the tallest tile.
template <class Real, bool is_one_row, std::size_t... k>
constexpr auto strips_of(std::index_sequence<k...>) {
  if constexpr (is_one_row)
    return std::array{multiply_strips<Real, k + 1, 1>...};
  else
    return std::array{multiply_strips<Real, k + 1>...};
}

template <class Real, int height = kTileRows>
KERAS_RNN_INLINE void multiply_block(const Product<Real>& p, Index begin, Index end,
                                     bool reversed) {
  if constexpr (height > 1) {
    if (p.rows < height) return multiply_block<Real, height - 1>(p, begin, end, reversed);
  }
  static constexpr auto kStrips =
      strips_of<Real, height == 1>(std::make_index_sequence<kLongestSide>());
  const auto run = [&](Index width, Index count) {
    kStrips[width - 1](p, 0, reversed ? end - width : begin, count, reversed ? -width : width);
    if (reversed) end -= width * count;
    if (!reversed) begin += width * count;
  };
  constexpr int widest = std::min(kAccumulators / height, kLongestSide);
  const int size = end - begin;
  if (size <= widest) return run(size, 1);
  const int whole = size / widest, rest = size % widest;
  if (rest == 0) return run(widest, whole);
  // The last two strips share what is left, since a narrow one would wait on FMA latency.
  if (whole > 1) run(widest, whole - 1);
  const int last = widest + rest;
  if (last % 2 == 0) return run(last / 2, 2);
  run(last / 2 + 1, 1);
  run(last / 2, 1);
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
    multiply_columns(block, begin, end, reversed);
    block.addend = p.c.read_only();
  }
}

inline Index worthwhile_shares(Index rows, Index depth, Index vectors) {
  // With one or two rows, loading b is the cost, not the arithmetic.
  return std::min(std::max<Index>(rows, 3) * depth * vectors / kWorkPerShare, vectors / 2);
}

// Neither the team nor `reversed` changes a bit of the result. A caller that multiplies by the
// same b again and again alternates `reversed`, to start with the columns that are still cached.
template <class Real>
KERAS_RNN_INLINE void multiply(const Product<Real>& p, Team* team, bool reversed = false) {
  if (p.rows == 0 || p.vectors == 0) return;
  if (!team && p.rows == 1 && p.vectors <= kLongestSide && p.depth <= kDepthBlock) {
    static constexpr auto kStrips = strips_of<Real, true>(std::make_index_sequence<kLongestSide>());
    return kStrips[p.vectors - 1](p, 0, 0, 1, 0);
  }
  const Index shares =
      team ? std::min(team->size(), worthwhile_shares(p.rows, p.depth, p.vectors)) : 1;
  if (shares <= 1) return multiply_columns(p, 0, p.vectors, reversed);
  team->run_ranges(shares, p.vectors,
                   [&](Index begin, Index end) { multiply_columns(p, begin, end, reversed); });
}

// Whether every row is mostly zeros, as one-hot vectors are. A dense first row ends the search.
template <class Real>
bool is_sparse(Rows<const Real> a, Index rows, Index columns) {
  // With more nonzeros than this share, the tiles' speed makes up for the zeros that they multiply.
  const Index most = columns / 10;
  for (Index i = 0; i < rows && most > 0; ++i) {
    if (std::count_if(a[i], a[i] + columns, [](Real x) { return x != 0; }) > most) return false;
  }
  return most > 0;
}

// The same product as `multiply`, without the terms in which a is zero.
template <class Real>
void multiply_sparse(const Product<Real>& p) {
  for (Index i = 0; i < p.rows; ++i) {
    for (Index v = 0; v < p.vectors && p.addend.data != p.c.data; ++v) {
      vector_at(p.c.at(i, v)) = vector_at(p.addend.at(i, v));
    }
    for (Index k = 0; k < p.depth; ++k) {
      const Real a = p.a.data[i * p.a.row_stride + k * p.a.column_stride];
      if (a == 0) continue;
      for (Index v = 0; v < p.vectors; ++v) vector_at(p.c.at(i, v)) += a * vector_at(p.b.at(k, v));
    }
  }
}

}  // namespace keras_rnn::KERAS_RNN_TARGET
