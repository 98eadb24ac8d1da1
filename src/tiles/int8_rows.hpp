#pragma once

// Weights with a scale for each row, dense or sparse, as rows of codes.

#include <cstdint>
#include <functional>

#include "packmul/weight.hpp"
#include "tiles/sparse_records.hpp"

namespace packmul {

/// Writes a row's codes over zeros, and returns its scale. Threads call it side by side.
using RowSource = std::function<float(std::int64_t row, std::int8_t* codes)>;

Weight pack_int8(Format format, std::int64_t rows, std::int64_t columns, const RowSource& source,
                 const Executor& executor);

/// Writes `count` codes of one of the view's rows, from `column` on, and returns their scale.
float read_int8_row(const Weight& weight, std::int64_t row, std::int64_t column, std::int64_t count,
                    std::int8_t* codes);

/// Throws an Error unless kernels can follow every distance and index in the tiles.
void check_sparse_tiles(const Weight& weight);

}  // namespace packmul
