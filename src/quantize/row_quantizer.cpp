#include "quantize/row_quantizer.hpp"

#include "quantize/grids.hpp"
#include "quantize/quantizer.hpp"
#include "tiles/block_rows.hpp"

namespace packmul {
namespace {

using rows::Index;

template <std::size_t Format>
struct BlockQuantizer {
  using Rows = decltype(rows::rows_for<Format>());
  using Records = typename Rows::BlockRecords;
  static constexpr int block = Rows::block;

  static bool encode(const float* values, const float* weights, std::uint8_t* tile, int lane,
                     Index begin, Index end) {
    typename Records::Numbers fitted;
    for (Index done = 0; done < end - begin; done += block) {
      if (!quantize_block(format_specs[Format], values + done,
                          weights == nullptr ? nullptr : weights + done, fitted))
        return false;
      Records::put(fitted, tile + Rows::record_at(begin + done), lane);
    }
    return true;
  }

  static void grids(const std::uint8_t* tile, int lane, Index begin, Index end, float* steps,
                    float* origins) {
    constexpr Layout layout = format_specs[Format].layout;
    Block numbers;
    for (Index column = begin; column < end; column += block) {
      Records::get(tile + Rows::record_at(column), lane, numbers);
      for (int group = 0; group < block / layout.group; ++group) {
        const Grid grid = grid_of<layout>(numbers, group);
        *steps++ = grid.step;
        *origins++ = grid.origin;
      }
    }
  }

  static void round(const float* values, const std::uint8_t* source, std::uint8_t* tile, int lane,
                    Index begin, Index end) {
    Block numbers;
    for (Index column = begin; column < end; column += block, values += block) {
      Records::get(source + Rows::record_at(column), lane, numbers);
      round_to_grids<format_specs[Format].layout>(values, numbers);
      Records::put(numbers, tile + Rows::record_at(column), lane);
    }
  }
};

constexpr auto quantizers = for_each_format([]<std::size_t Format>() {
  constexpr const Layout& layout = format_specs[Format].layout;
  using Blocks = BlockQuantizer<Format>;
  if constexpr (!rows::has_plain_records(layout)) {
    return RowQuantizer{};
  } else if constexpr (holds_floats(layout)) {
    return RowQuantizer{rows::FloatRows<layout.family>::encode};
  } else if constexpr (layout.family == Family::Codebook) {
    return RowQuantizer{Blocks::encode};
  } else {
    return RowQuantizer{Blocks::encode, Blocks::grids, Blocks::round};
  }
});

}  // namespace

const RowQuantizer& row_quantizer(Format format) noexcept { return quantizers[format.index()]; }

}  // namespace packmul
