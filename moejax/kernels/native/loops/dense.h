// The product of two small matrices that are already in the cache, for attention, float8 and the gradients.
// Each sum is one chain in the order of the depth, so no row's result depends on the rows beside it.
#pragma once

#include "vector.h"

namespace moejax {
namespace {

constexpr int kPanelRows = 6, kPanelVectors = kRegisters / 8;  // whose sums take three quarters of the registers

// Element (m, k) is rows[m][first + k * step].
template <typename T>
struct Left {
  const T* const* rows;
  int64_t first = 0, step = 1;
};

// Rows at equal distances, each padded to whole vectors.
template <typename T>
struct Grid {
  T* at;
  int64_t stride;

  T* operator[](int64_t row) const { return at + row * stride; }
  Grid from(int64_t row, int column) const { return {(*this)[row] + column, stride}; }
};

// `begin(row, column)` gives a vector of sums to start from, and `finish(row, column, sums)` takes it back.
template <int Rows, int Vectors, typename T, typename Begin, typename Finish>
ALWAYS_INLINE void multiply_panel(Left<T> left, int row, int depth, Grid<T> right, int column, Begin begin, Finish finish) {
  using Vector = typename VectorOf<T, kLanes>::Type;
  Vector sums[Rows][Vectors];
  const T* rows[Rows];
  UNROLL for (int r = 0; r < Rows; ++r) {
    rows[r] = left.rows[row + r] + left.first;
    UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = begin(row + r, column + v * kLanes);
  }
  for (int k = 0; k < depth; ++k) {
    Vector line[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) line[v] = load<Vector>(right[k] + column + v * kLanes);
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = multiply_add(sums[r][v], rows[r][k * left.step], line[v]);
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) finish(row + r, column + v * kLanes, sums[r][v]);
  }
}

template <int Vectors = kPanelVectors, typename T, typename Begin, typename Finish>
ALWAYS_INLINE void multiply_panels(Left<T> left, int rows, int depth, Grid<T> right, int width, Begin begin, Finish finish,
                                   int column = 0) {
  for (; column + (Vectors - 1) * kLanes < width; column += Vectors * kLanes) {
    int row = 0;
    for (; rows - row >= kPanelRows; row += kPanelRows) {
      multiply_panel<kPanelRows, Vectors>(left, row, depth, right, column, begin, finish);
    }
    const int rest = rows - row;
    if (rest & 4) multiply_panel<4, Vectors>(left, row, depth, right, column, begin, finish), row += 4;
    if (rest & 2) multiply_panel<2, Vectors>(left, row, depth, right, column, begin, finish), row += 2;
    if (rest & 1) multiply_panel<1, Vectors>(left, row, depth, right, column, begin, finish);
  }
  if constexpr (Vectors > 1) multiply_panels<Vectors / 2>(left, rows, depth, right, width, begin, finish, column);
}

// sums = left times right, or with `onto` that is added to them.
NEVER_INLINE void multiply_dense(Left<float> left, int rows, int depth, Grid<float> right, int width, Grid<float> sums, bool onto) {
  multiply_panels(
      left, rows, depth, right, width, [=](int row, int column) { return onto ? load<Floats>(sums[row] + column) : Floats{}; },
      [=](int row, int column, Floats sum) { store(sums[row] + column, sum); });
}

// A grid's first rows, as a left operand takes them.
template <int Most, typename T = float>
struct RowList {
  const T* rows[Most];

  RowList(Grid<T> grid, int count) {
    for (int row = 0; row < count; ++row) rows[row] = grid[row];
  }
};

// Pads with zeros to whole vectors.
ALWAYS_INLINE void copy_padded(float* to, const float* from, int count, float scale = 1) {
  for (int c = 0; c < count; c += kLanes) store(to + c, load_first<Floats>(from + c, count - c) * scale);
}

}  // namespace
}  // namespace moejax
