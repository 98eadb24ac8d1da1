#include "tiles/decode.hpp"

#include <algorithm>
#include <array>

#include "formats/table.hpp"
#include "runtime/arithmetic.hpp"
#include "tiles/grouped_rows.hpp"
#include "tiles/int8_rows.hpp"
#include "tiles/row_place.hpp"
#include "tiles/steps/plain_machine.hpp"
#include "tiles/steps/values.hpp"
#include "tiles/values.hpp"

namespace packmul {
namespace {

constexpr int piece_columns = 1024;

template <std::size_t Format>
void decode_steps(steps::Place at, int count, float* __restrict values) {
  constexpr Layout layout = format_specs[Format].layout;
  at.table = steps::table_of<layout>.words;
  for (; count > 0; --count, ++at.step, values += step_columns) {
    const steps::Step<layout, 1, steps::PlainMachine> step(at);
    PACKMUL_UNROLLED
    for (int eight = 0; eight < 4; ++eight) step.decode(0, eight, values + 8 * eight);
  }
}

constexpr auto step_decoders =
    for_each_format([]<std::size_t Format>() { return decode_steps<Format>; });

void decode_sparse(const Weight& weight, std::int64_t row, std::int64_t column,
                   std::span<float> values) {
  std::array<std::int8_t, piece_columns> codes;
  const float scale = read_int8_row(weight, row, column, std::ssize(values), codes.data());
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = codes[i] * scale;
}

}  // namespace

void decode_row(const Weight& weight, std::int64_t row, const Matrix& values, std::int64_t place) {
  const Format format = weight.format();
  const GroupedHead head = grouped_head(format, weight.stored_columns());
  const RowPlace stored = locate(weight, row);
  const std::uint8_t* tile = stored.tile;
  const auto lane = static_cast<unsigned>(stored.lane);
  const std::int64_t first = weight.first_column();
  const std::int64_t last = first + weight.columns();
  for (std::int64_t begin = first - first % step_columns; begin < last; begin += piece_columns) {
    const std::int64_t end = std::min(last, begin + piece_columns);
    const std::int64_t from = std::max(first, begin);
    std::array<float, piece_columns> piece;
    const std::span wanted(piece.data() + (from - begin), piece.data() + (end - begin));
    if (format.is_sparse()) {
      decode_sparse(weight, row, from - first, wanted);
    } else {
      step_decoders[format.index()](
          {tile, lane, static_cast<unsigned>(begin / step_columns), head, nullptr},
          static_cast<int>(divide_up(end - begin, step_columns)), piece.data());
    }
    if (const float scale = weight.scale(); scale != 1) {
      for (float& value : wanted) value *= scale;
    }
    write_values(wanted, values, place, from - first);
  }
}

}  // namespace packmul
