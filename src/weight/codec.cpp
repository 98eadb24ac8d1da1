#include "weight/codec.hpp"

#include "quantize/grouped.hpp"
#include "quantize/int8.hpp"
#include "quantize/plain.hpp"
#include "tiles/grouped_blocks.hpp"
#include "tiles/int8_blocks.hpp"
#include "tiles/plain_blocks.hpp"

namespace packmul {
namespace {

constexpr WeightCodec plain{.quantize = quantize_plain,
                            .from_blocks = plain_from_blocks,
                            .to_blocks = plain_to_blocks,
                            .blocks_size = plain_blocks_size,
                            .grids = plain_grids,
                            .round = round_to_plain_grids};

constexpr WeightCodec grouped{.quantize = quantize_grouped,
                              .from_blocks = grouped_from_blocks,
                              .to_blocks = grouped_to_blocks,
                              .blocks_size = grouped_blocks_size,
                              .grids = grouped_grids,
                              .round = round_to_groups};

constexpr WeightCodec int8{.quantize = quantize_int8,
                           .from_blocks = int8_from_blocks,
                           .to_blocks = int8_to_blocks,
                           .blocks_size = plain_blocks_size};

constexpr WeightCodec sparse{.quantize = quantize_int8,
                             .from_blocks = sparse_from_blocks,
                             .to_blocks = sparse_to_blocks,
                             .blocks_size = sparse_blocks_size,
                             .has_fixed_size = false};

}  // namespace

const WeightCodec& weight_codec(Format format) noexcept {
  if (format.is_sparse()) return sparse;
  if (format.has_row_scales()) return int8;
  return format.is_grouped() ? grouped : plain;
}

}  // namespace packmul
