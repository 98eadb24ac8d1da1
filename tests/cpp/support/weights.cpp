#include "support/weights.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <numeric>
#include <span>
#include <utility>

#include "support/grouped_weights.hpp"
#include "support/int8_weights.hpp"

namespace packmul::test {
namespace {

/// Weights are drawn block by block from a pool, because quantizing is slow in an emulator.
constexpr std::int64_t pool_values = 1 << 15;

std::vector<float> decoded(const Bytes& blocks, Format format) {
  const std::int64_t count = std::ssize(blocks) / format.block_bytes() * format.block_values();
  return dequantized(Weight::from_blocks(blocks, format, 1, count)).values();
}

void put_half(Bytes& blocks, std::size_t at, float value) {
  const std::uint16_t bits = to_bits(value, DType::Float16);
  std::memcpy(&blocks[at], &bits, sizeof bits);
}

/// Where a block keeps its float16 scale and offset: only there do the bits of NaN decode to NaN.
std::vector<int> scale_places(Format format) {
  std::vector<int> places;
  for (int at = 0; at + 1 < format.block_bytes(); at += 2) {
    Bytes block(format.block_bytes());
    put_half(block, at, NAN);
    if (std::isnan(decoded(block, format).front())) places.push_back(at);
  }
  return places;
}

/// Sets all that scales a block to about `next()`, and any offset to `offset_gain` times another.
/// Where scales have one byte, they are unsigned and exact for powers of two.
template <class Next>
void put_scales(Bytes& blocks, std::size_t block, Format format, float offset_gain, Next next) {
  static std::map<std::size_t, std::vector<int>> known_places;
  const auto eighths_of_exponent = [&] { return std::lround(8 * std::log2(std::abs(next()))); };
  if (format.name() == "mxfp4") {
    blocks[block] = static_cast<std::uint8_t>(128 + eighths_of_exponent() / 8);
  } else if (format.name() == "nvfp4") {
    for (int i = 0; i < 4; ++i)
      blocks[block + i] = static_cast<std::uint8_t>(64 + eighths_of_exponent());
  } else if (format.name() == "iq1_m") {
    const std::uint16_t bits = to_bits(next(), DType::Float16);
    for (int i = 0; i < 4; ++i) {
      std::uint8_t& byte = blocks[block + 49 + 2 * i];
      byte = static_cast<std::uint8_t>((byte & 15) | (bits >> (4 * i) << 4));
    }
  } else {
    std::vector<int>& places = known_places[format.index()];
    if (places.empty()) places = scale_places(format);
    for (const int place : places) {
      put_half(blocks, block + place, next() * (place == places.front() ? 1 : offset_gain));
    }
  }
}

float root_mean_square(std::span<const float> values) {
  const float squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0F);
  return std::sqrt(squares / static_cast<float>(values.size()));
}

Bytes quantized_pool(Format format, Distribution distribution) {
  Random random;
  const auto value = [&](auto, auto) { return weight_size * (random.*distribution)(); };
  return blocks_of(Weight::quantize(make_array(1, pool_values, value).input(), format));
}

Bytes gaussian_pool(Format format) { return quantized_pool(format, &Random::gaussian); }
Bytes heavy_tailed_pool(Format format) { return quantized_pool(format, &Random::student); }

Bytes arbitrary_pool(Format format) {
  if (holds_floats(format)) return gaussian_pool(format);
  const auto with_scale = [&](float scale) {
    Random random;
    Bytes blocks = random.bytes(public_size(format, 1, pool_values));
    for (std::size_t block = 0; block < blocks.size(); block += format.block_bytes()) {
      put_scales(blocks, block, format, 4, [&] {
        const float magnitude = scale * (0.5F + random.uniform());
        return magnitude * random.sign();
      });
    }
    return blocks;
  };
  return with_scale(weight_size / root_mean_square(decoded(with_scale(1), format)));
}

template <Bytes (*MakePool)(Format)>
Weight draw_weight(Random& random, Format format, std::int64_t rows, std::int64_t columns) {
  static std::map<std::size_t, Bytes> pools;
  Bytes& pool = pools[format.index()];
  if (pool.empty()) pool = MakePool(format);
  const std::int64_t size = format.block_bytes();
  const std::int64_t choices = std::ssize(pool) / size;
  Bytes blocks(public_size(format, rows, columns));
  for (std::size_t at = 0; at < blocks.size(); at += size) {
    std::memcpy(&blocks[at], &pool[random.below(choices) * size], size);
  }
  return Weight::from_blocks(blocks, format, rows, columns);
}

/// Rows are runs from a pool of values, which is quicker than drawing each.
template <Distribution Draw>
Weight quantized_runs(Random& random, Format format, std::int64_t rows, std::int64_t columns) {
  static const std::vector<float> pool = [] {
    Random own;
    return make_array(1, pool_values, [&](auto, auto) { return weight_size * (own.*Draw)(); })
        .values();
  }();
  std::vector<float> values(rows * columns);
  constexpr std::int64_t run = 61;
  for (std::int64_t at = 0; at < rows * columns; at += run) {
    std::copy_n(&pool[random.below(pool_values - run)], std::min(run, rows * columns - at),
                &values[at]);
  }
  return Weight::quantize({values.data(), rows, columns}, format);
}

Bytes with_scale(Bytes block, Format format, float scale) {
  put_scales(block, 0, format, 0.5F, [=] { return scale; });
  return block;
}

/// Changes one byte at a time to push the block's sum in `direction`.
Bytes pushed(Bytes block, Format format, float direction) {
  const auto score = [&] {
    const std::vector<float> values = decoded(with_scale(block, format, 1), format);
    return direction * std::accumulate(values.begin(), values.end(), 0.0F);
  };
  float best = score();
  for (int at = 0; at < format.block_bytes(); ++at) {
    for (const std::uint8_t candidate : {0x00, 0x0F, 0x77, 0x7F, 0x80, 0xFF}) {
      const std::uint8_t previous = std::exchange(block[at], candidate);
      const float reached = score();
      if (reached <= best) block[at] = previous;
      best = std::max(best, reached);
    }
  }
  return block;
}

std::vector<Bytes> extreme_blocks(Format format) {
  std::vector<Bytes> blocks;
  if (holds_floats(format)) {
    for (const float value : {0x1p15F, -0x1p15F}) {
      blocks.push_back(blocks_of(Weight::quantize({&value, 1, 1}, format)));
    }
    return blocks;
  }
  const auto add = [&](const Bytes& block) {
    for (const float scale : {1.0F, -1.0F}) blocks.push_back(with_scale(block, format, scale));
  };
  for (const std::uint8_t byte : {0x00, 0x7F, 0x80, 0xFF}) add(Bytes(format.block_bytes(), byte));
  for (const std::uint8_t byte : {0x01, 0xFF}) {
    const Bytes start(format.block_bytes(), byte);
    for (const float direction : {1.0F, -1.0F}) add(pushed(start, format, direction));
  }
  return blocks;
}

}  // namespace

std::int64_t fitting(Format format, std::int64_t columns) {
  const int block = format.block_values();
  return (columns + block - 1) / block * block;
}

std::size_t public_size(Format format, std::int64_t rows, std::int64_t columns) {
  return rows * format.row_bytes(columns);
}

Bytes random_blocks(Random& random, Format format, std::int64_t rows, std::int64_t columns) {
  if (format.is_grouped()) return blocks_of(arbitrary_weight(random, format, rows, columns));
  return random.bytes(public_size(format, rows, columns));
}

Bytes blocks_of(const Weight& weight) {
  Bytes blocks(weight.blocks_size(), 0xA5);
  weight.to_blocks(blocks);
  return blocks;
}

Array dequantized(const Weight& weight, DType type, Order order) {
  Array values(weight.rows(), weight.columns(), type, order);
  weight.dequantize(values.output());
  return values;
}

Weight gaussian_weight(Random& random, Format format, std::int64_t rows, std::int64_t columns) {
  if (format.has_row_scales()) {
    return int8_values(random, format, rows, columns, [&] { return 40 * random.gaussian(); })
        .packed(format);
  }
  if (format.is_grouped()) return quantized_runs<&Random::gaussian>(random, format, rows, columns);
  return draw_weight<gaussian_pool>(random, format, rows, columns);
}

Weight heavy_tailed_weight(Random& random, Format format, std::int64_t rows, std::int64_t columns) {
  if (format.has_row_scales()) {
    return int8_values(random, format, rows, columns, [&] { return 10 * random.student(); })
        .packed(format);
  }
  if (format.is_grouped()) return quantized_runs<&Random::student>(random, format, rows, columns);
  return draw_weight<heavy_tailed_pool>(random, format, rows, columns);
}

Weight arbitrary_weight(Random& random, Format format, std::int64_t rows, std::int64_t columns) {
  if (format.has_row_scales()) {
    const auto level = [&] { return 256 * random.uniform() - 128; };
    return int8_values(random, format, rows, columns, level).packed(format);
  }
  if (format.is_grouped()) return arbitrary_groups(random, format, rows, columns).packed();
  return draw_weight<arbitrary_pool>(random, format, rows, columns);
}

Weight extreme_weight(Format format, std::int64_t columns) {
  if (format.has_row_scales()) {
    Int8Values values{4, columns, {}, {1, 1, -1, -1}};
    for (const std::int8_t code : {-128, 127, 64, 65})
      values.codes.insert(values.codes.end(), columns, code);
    return values.packed(format);
  }
  if (format.is_grouped()) return extreme_groups(format, columns).packed();
  const std::vector<Bytes> rows = extreme_blocks(format);
  Bytes blocks;
  for (const Bytes& block : rows) {
    for (std::int64_t column = 0; column < columns; column += format.block_values()) {
      blocks.insert(blocks.end(), block.begin(), block.end());
    }
  }
  return Weight::from_blocks(blocks, format, std::ssize(rows), columns);
}

Weight view_amid_poison(Random& random, Format format, Range rows, Range columns) {
  if (format.has_row_scales()) {
    Int8Values values =
        int8_values(random, format, 40, 768, [&] { return 40 * random.gaussian(); });
    std::fill_n(values.scales.begin(), rows.first, NAN);
    std::fill(values.scales.begin() + rows.second, values.scales.end(), NAN);
    return values.packed(format)
        .slice_rows(rows.first, rows.second)
        .slice_columns(columns.first, columns.second);
  }
  const Weight clean = gaussian_weight(random, format, 40, 768);
  const std::int64_t block = format.is_grouped() ? format.group_values() : format.block_values();
  const auto is_inside = [&](std::int64_t row, std::int64_t column) {
    return row >= rows.first && row < rows.second && column + block > columns.first &&
           column < columns.second;
  };
  const auto view_of = [&](const Weight& whole) {
    return whole.slice_rows(rows.first, rows.second).slice_columns(columns.first, columns.second);
  };
  if (format.is_grouped()) {
    GroupedValues values(clean);
    for (std::int64_t i = 0; i < std::ssize(values.scales); ++i) {
      if (!is_inside(i / values.groups, i % values.groups * block)) values.scales[i] = NAN;
    }
    return view_of(values.packed());
  }
  Bytes blocks = blocks_of(clean);
  const std::uint16_t infinity =
      to_bits(INFINITY, format == Format("bf16") ? DType::BFloat16 : DType::Float16);
  std::uint8_t* bytes = blocks.data();
  for (int row = 0; row < clean.rows(); ++row) {
    for (std::int64_t column = 0; column < clean.columns();
         column += block, bytes += format.block_bytes()) {
      if (is_inside(row, column)) continue;
      std::memset(bytes, 0xFF, format.block_bytes());
      if (holds_floats(format) && random.below(2) == 0) std::memcpy(bytes, &infinity, 2);
    }
  }
  return view_of(Weight::from_blocks(blocks, format, clean.rows(), clean.columns()));
}

}  // namespace packmul::test
