// The instructions on matrices that each row has for itself. They may start anywhere in a line.
#pragma once

#include "../product.h"
#include "arithmetic.h"

namespace keras_rnn::KERAS_RNN_TARGET {

// `from` is (rows, columns) and lies in a line, so the last vector of each row may be read whole.
template <class Real>
__attribute__((noinline)) void transpose_matrix(Rows<const Real> from, Index rows, Index columns,
                                                Rows<Real> to) {
  constexpr Index lanes = kLanes<Real>;
  Vec<Real> filled[lanes] = {}, turned[lanes];
  for (Index row = 0; row < rows; row += lanes) {
    for (Index column = 0; column < columns; column += lanes) {
      const Index height = std::min(lanes, rows - row), width = std::min(lanes, columns - column);
      Rows<const Real> square = from.from(row, column);
      const Rows<Real> target = to.from(column, row);
      if (4 * height * width <= lanes * lanes) {
        for (Index k = 0; k < width; ++k) {
          for (Index j = 0; j < height; ++j) target[k][j] = square[j][k];
        }
        continue;
      }
      if (height < lanes) {
        for (Index j = 0; j < height; ++j) filled[j] = load(square[j]);
        square = {reinterpret_cast<const Real*>(filled), lanes};
      }
      transpose_square(square, turned);
      for (Index k = 0; k < width; ++k) store(turned[k], height, target[k]);
    }
  }
}

// c = a * b, or c += a * b, block by block through the stack, since `multiply` takes only aligned
// vectors.
template <class Real>
void multiply_unaligned(Scalars<Real> a, Scalars<Real> b, Rows<Real> c, Index rows, Index depth,
                        Index columns, bool adds = false) {
  constexpr Index lanes = kLanes<Real>, kRows = 48, kDepth = 64, kColumns = 4 * lanes;
  alignas(kVectorBytes) Real packed_b[kDepth * kColumns], packed_c[kRows * kColumns];
  const Rows<Real> strip{packed_b, kColumns}, sums{packed_c, kColumns};
  for (Index column = 0; column < columns; column += kColumns) {
    const Index width = std::min(kColumns, columns - column), vectors = divide_up(width, lanes);
    for (Index row = 0; row < rows; row += kRows) {
      const Index height = std::min(kRows, rows - row);
      for (Index j = 0; adds && j < height; ++j) {
        vector_at(sums[j] + (vectors - 1) * lanes) = Vec<Real>{};
        copy_row(c[row + j] + column, width, sums[j]);
      }
      for (Index k = 0; k < depth; k += kDepth) {
        const Index deep = std::min(kDepth, depth - k);
        const Real* const corner = b.data + k * b.row_stride + column * b.column_stride;
        if (b.column_stride == 1) {
          for (Index j = 0; j < deep; ++j) {
            for (Index at = 0; at < width; at += lanes) {
              vector_at(strip[j] + at) = load(corner + j * b.row_stride + at);
            }
          }
        } else {
          for (Index j = 0; j < deep; ++j)
            vector_at(strip[j] + (vectors - 1) * lanes) = Vec<Real>{};
          transpose_matrix<Real>({corner, b.column_stride}, width, deep, strip);
        }
        multiply<Real>(
            {height,
             deep,
             vectors,
             {a.data + row * a.row_stride + k * a.column_stride, a.row_stride, a.column_stride},
             as_vectors(strip.read_only()),
             k == 0 && !adds ? zeros<Real>() : as_vectors(sums.read_only()),
             as_vectors(sums)},
            nullptr);
      }
      for (Index j = 0; j < height; ++j) copy_row(sums[j], width, c[row + j] + column);
    }
  }
}

// (groups, rows, depth) times (groups, depth, columns). Either may be stored transposed.
template <class Real>
__attribute__((noinline)) void matrix_product(const Instruction& i, const Frame<Real>& f) {
  const Index rows = i.sizes[0], depth = i.sizes[1], columns = i.sizes[2];
  const auto matrix = [&](int k, Index row, Index group, Index height, Index width) {
    const Real* const data = f[i.from[k]][row] + group * height * width;
    return i.variant() >> k & 1 ? Scalars<Real>{data, 1, height} : Scalars<Real>{data, width, 1};
  };
  for (Index row = 0; row < f.rows; ++row) {
    for (Index group = 0; group * rows * columns < i.width; ++group) {
      multiply_unaligned(matrix(0, row, group, rows, depth), matrix(1, row, group, depth, columns),
                         {f[i.to][row] + group * rows * columns, columns}, rows, depth, columns);
    }
  }
}

}  // namespace keras_rnn::KERAS_RNN_TARGET
