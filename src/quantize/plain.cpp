#include "quantize/plain.hpp"

#include <algorithm>
#include <array>

#include "quantize/row_quantizer.hpp"
#include "runtime/arithmetic.hpp"
#include "runtime/parallel.hpp"
#include "tiles/plain_blocks.hpp"
#include "tiles/row_place.hpp"
#include "tiles/values.hpp"

namespace packmul {
namespace {

using Index = std::int64_t;

constexpr Index search_cost = 32;
constexpr Index rounding_cost = 4;

/// Rows pass through float32 in pieces of this many values: whole blocks of any format.
constexpr Index piece_columns = 4 * max_block;
using Values = std::array<float, piece_columns>;

/// `encode(piece, row, begin, tile, lane)` gets finite values, and says whether they fit.
template <class Encode>
Weight encode_pieces(const ConstMatrix& values, Format format, Index cost, Encode encode,
                     const Executor& executor) {
  const auto fill_row = [&](Index row, std::uint8_t* tile, int lane) {
    Values buffer;
    for (Index begin = 0; begin < values.columns; begin += piece_columns) {
      const Index count = std::min(piece_columns, values.columns - begin);
      const std::span<const float> piece(buffer.data(), count);
      read_values(part_of_row(values, row, begin, count), buffer.data());
      if (!all_finite(piece) || !encode(piece, row, begin, tile, lane))
        fail_to_quantize(piece, format, row, begin);
    }
  };
  return pack_plain(format, values.rows, values.columns, cost, fill_row, executor);
}

}  // namespace

Weight quantize_plain(const ConstMatrix& values, Format format, const Importance& importance,
                      const Executor& executor) {
  const auto encode = [&](std::span<const float> piece, Index row, Index begin, std::uint8_t* tile,
                          int lane) {
    const float* weights = importance.of_row(row);
    return row_quantizer(format).encode(piece.data(),
                                        weights == nullptr ? nullptr : weights + begin, tile, lane,
                                        begin, begin + std::ssize(piece));
  };
  return encode_pieces(values, format, search_cost, encode, executor);
}

void plain_grids(const Weight& weight, const Matrix& steps, const Matrix& origins,
                 const Executor& executor) {
  const int group = weight.format().group_values();
  parallel_for(executor, weight.rows(), weight.columns(), [&](Index row) {
    const auto [tile, lane] = locate(weight, row);
    for (Index begin = 0; begin < weight.columns(); begin += piece_columns) {
      const Index end = std::min(weight.columns(), begin + piece_columns);
      Values some_steps;
      Values some_origins;
      row_quantizer(weight.format())
          .grids(tile, lane, begin, end, some_steps.data(), some_origins.data());
      write_values(std::span(some_steps).first((end - begin) / group), steps, row, begin / group);
      write_values(std::span(some_origins).first((end - begin) / group), origins, row,
                   begin / group);
    }
  });
}

Weight round_to_plain_grids(const Weight& weight, const ConstMatrix& values,
                            const Executor& executor) {
  const auto round = [&](std::span<const float> piece, Index row, Index begin, std::uint8_t* tile,
                         int lane) {
    row_quantizer(weight.format())
        .round(piece.data(), locate(weight, row).tile, tile, lane, begin,
               begin + std::ssize(piece));
    return true;
  };
  return encode_pieces(values, weight.format(), rounding_cost, round, executor);
}

}  // namespace packmul
