#pragma once

// For a product whose x or y is no matrix in memory, as in a convolution. That matrix then gives
// only the sizes and the type, and has strides of 0.

#include <cstdint>

namespace packmul {

class RowSource {
 public:
  /// Any threads may call it at once. It may write a line past the row's end.
  virtual void read(std::int64_t row, float* values) const = 0;

 protected:
  ~RowSource() = default;
};

/// Some outputs of neighbouring rows, with their bias.
struct FinishedRows {
  static constexpr int most_rows = 64;

  const float* values;  // [row][task_outputs], and a line beyond
  std::int64_t first_row;
  int rows;
  std::int64_t first_column;
  int columns;
};

class RowSink {
 public:
  /// Any threads may call it at once. Rows that fail the check come again.
  virtual void write(const FinishedRows& finished) const = 0;

 protected:
  ~RowSink() = default;
};

struct RowAccess {
  const RowSource* source = nullptr;
  const RowSink* sink = nullptr;
  /// The number that both know the product's first row by.
  std::int64_t first_row = 0;
  bool allows_int8 = true;
};

}  // namespace packmul
