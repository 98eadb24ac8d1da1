#include "tiles/int8_blocks.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <utility>

#include "runtime/arithmetic.hpp"
#include "runtime/message.hpp"
#include "runtime/parallel.hpp"
#include "tiles/int8_rows.hpp"
#include "tiles/row_words.hpp"

namespace packmul {
namespace {

constexpr std::uint32_t sparse_version = 1;

struct SparseHeader {
  std::uint32_t version;
  std::uint32_t rows;
  std::uint32_t columns;
  std::uint32_t block_rows;
  std::uint32_t block_columns;

  [[nodiscard]] std::int64_t strips() const { return divide_up(rows, block_rows); }
  [[nodiscard]] std::int64_t strip_blocks() const { return divide_up(columns, block_columns); }
  [[nodiscard]] std::int64_t block_bytes() const { return block_rows * block_columns; }
  [[nodiscard]] static std::int64_t scale_at(std::int64_t row) {
    return sizeof(SparseHeader) + row * sizeof(float);
  }
  [[nodiscard]] std::int64_t bits_at(std::int64_t strip) const {
    return scale_at(rows) + strip * divide_up(strip_blocks(), 8);
  }
  [[nodiscard]] std::int64_t block_at(std::int64_t index) const {
    return bits_at(strips()) + index * block_bytes();
  }
};

SparseHeader checked_header(std::span<const std::uint8_t> bytes, std::int64_t rows,
                            std::int64_t columns) {
  if (bytes.size() < sizeof(SparseHeader))
    fail("from_blocks: ", bytes.size(), " bytes are too few for a sparse_int8 weight's header.");
  const auto header = rows::read<SparseHeader>(bytes.data());
  if (header.version != sparse_version) {
    fail("from_blocks: the weight is in version ", header.version, " of sparse_int8, and this ",
         "release reads version ", sparse_version, ". It is damaged, or needs a newer packmul.");
  }
  if (std::cmp_not_equal(header.rows, rows) || std::cmp_not_equal(header.columns, columns)) {
    fail("from_blocks: the bytes hold a sparse_int8 weight of ", header.rows, " x ", header.columns,
         ", not ", rows, " x ", columns, ".");
  }
  const auto [least, most] = std::minmax(header.block_rows, header.block_columns);
  if (least < 1 || most > tile_rows) {
    fail("from_blocks: the sparse_int8 weight is damaged: its blocks cannot be ", header.block_rows,
         " x ", header.block_columns, ".");
  }
  if (std::ssize(bytes) < header.block_at(0)) {
    fail("from_blocks: a sparse_int8 weight of ", rows, " x ", columns, " takes at least ",
         header.block_at(0), " bytes, not ", bytes.size(), ".");
  }
  return header;
}

/// How many blocks lie before each strip.
std::vector<std::int64_t> checked_starts(std::span<const std::uint8_t> bytes,
                                         const SparseHeader& header) {
  std::vector<std::int64_t> starts(header.strips() + 1);
  const auto last_bits = static_cast<int>(header.strip_blocks() % 8);
  for (std::int64_t strip = 0; strip < header.strips(); ++strip) {
    const std::uint8_t* end = bytes.data() + header.bits_at(strip + 1);
    if (last_bits != 0 && end[-1] >> last_bits != 0) {
      fail("from_blocks: the sparse_int8 weight is damaged: row ", strip * header.block_rows,
           " has a block beyond its ", header.columns, " columns.");
    }
    starts[strip + 1] = std::accumulate(
        bytes.data() + header.bits_at(strip), end, starts[strip],
        [](std::int64_t sum, std::uint8_t bits) { return sum + std::popcount(bits); });
  }
  if (std::ssize(bytes) != header.block_at(starts.back())) {
    fail("from_blocks: the sparse_int8 weight is damaged: its index lists ", starts.back(),
         " blocks, so it takes ", header.block_at(starts.back()), " bytes, not ", bytes.size(),
         ".");
  }
  return starts;
}

/// Picks the shape of blocks that takes the fewest bytes, and writes them.
class SparseWriter {
 public:
  SparseWriter(const Weight& weight, const Executor& executor)
      : weight_(weight), executor_(executor), bands_(divide_up(weight.rows(), tile_rows)) {
    std::array<std::vector<std::int64_t>, strip_shape_count> starts;
    starts.fill(std::vector<std::int64_t>(bands_ + 1));
    for_each_band([&](std::int64_t index, const Band& band, const float* /*scales*/) {
      const std::vector<std::uint16_t> masks = band.masks();
      for (int shape = 0; shape < strip_shape_count; ++shape)
        starts[shape][index + 1] = count_blocks(masks, strip_shapes[shape]);
    });
    for (int shape = 0; shape < strip_shape_count; ++shape) {
      std::partial_sum(starts[shape].begin(), starts[shape].end(), starts[shape].begin());
      const SparseHeader header{sparse_version, static_cast<std::uint32_t>(weight.rows()),
                                static_cast<std::uint32_t>(weight.columns()),
                                static_cast<std::uint32_t>(strip_shapes[shape].height),
                                strip_shapes[shape].whole_quads ? 4U : 1U};
      if (shape > 0 && header.block_at(starts[shape].back()) >= size()) continue;
      header_ = header;
      starts_ = std::move(starts[shape]);
    }
  }

  [[nodiscard]] std::int64_t size() const { return header_.block_at(starts_.back()); }

  void write(std::span<std::uint8_t> target) const {
    if (std::ssize(target) != size())
      fail("to_blocks: this sparse_int8 weight takes ", size(), " bytes, not ", target.size(), ".");
    std::uint8_t* bytes = target.data();
    std::fill_n(bytes, header_.block_at(0), 0);
    rows::write(bytes, header_);
    const int height = static_cast<int>(header_.block_rows);
    const int width = static_cast<int>(header_.block_columns);
    for_each_band([&](std::int64_t index, const Band& band, const float* scales) {
      const std::vector<std::uint16_t> masks = band.masks();
      std::uint8_t* next = bytes + header_.block_at(starts_[index]);
      for (int lane = 0; lane < rows_in(index); ++lane) {
        const std::int64_t row = index * tile_rows + lane;
        rows::write(bytes + SparseHeader::scale_at(row), scales[lane]);
        std::uint8_t* bits = bytes + header_.bits_at(row / height);
        for (std::int64_t block = 0; lane % height == 0 && block < header_.strip_blocks();
             ++block) {
          if ((either(&masks[block * width], width) >> lane) % (1U << height) == 0) continue;
          bits[block / 8] |= 1 << block % 8;
          for (int i = 0; i < height; ++i)
            next = std::copy_n(band.row(lane + i) + block * width, width, next);
        }
      }
    });
  }

 private:
  static unsigned either(const std::uint16_t* masks, int width) {
    return width == 1 ? masks[0] : masks[0] | masks[1] | masks[2] | masks[3];
  }

  static std::int64_t count_blocks(const std::vector<std::uint16_t>& masks,
                                   const StripShape& shape) {
    const int width = shape.whole_quads ? 4 : 1;
    const unsigned first_rows = 0xFFFFU / ((1U << shape.height) - 1);
    std::int64_t count = 0;
    for (std::size_t column = 0; column < masks.size(); column += width) {
      unsigned rows = either(&masks[column], width);
      for (int shift = 1; shift < shape.height; shift *= 2) rows |= rows >> shift;
      count += std::popcount(rows & first_rows);
    }
    return count;
  }

  [[nodiscard]] std::int64_t rows_in(std::int64_t band) const {
    return std::min<std::int64_t>(tile_rows, weight_.rows() - band * tile_rows);
  }

  template <class Body>
  void for_each_band(Body body) const {
    parallel_for(executor_, bands_, tile_rows * weight_.columns(), [&](std::int64_t index) {
      Band band(weight_.columns());
      std::array<float, tile_rows> scales{};
      for (int lane = 0; lane < rows_in(index); ++lane) {
        scales[lane] =
            read_int8_row(weight_, index * tile_rows + lane, 0, weight_.columns(), band.row(lane));
      }
      body(index, band, scales.data());
    });
  }

  const Weight& weight_;
  const Executor& executor_;
  std::int64_t bands_;
  SparseHeader header_{};
  std::vector<std::int64_t> starts_;  // how many blocks lie before each band
};

}  // namespace

Weight int8_from_blocks(std::span<const std::uint8_t> blocks, Format format, std::int64_t rows,
                        std::int64_t columns, const Executor& executor) {
  const auto read_row = [&](std::int64_t row, std::int8_t* codes) {
    const std::uint8_t* bytes = blocks.data() + row * format.row_bytes(columns);
    std::copy_n(bytes + sizeof(float), columns, codes);
    return rows::read<float>(bytes);
  };
  return pack_int8(format, rows, columns, read_row, executor);
}

Weight sparse_from_blocks(std::span<const std::uint8_t> bytes, Format format, std::int64_t rows,
                          std::int64_t columns, const Executor& executor) {
  const SparseHeader header = checked_header(bytes, rows, columns);
  const std::vector<std::int64_t> starts = checked_starts(bytes, header);
  const std::int64_t width = header.block_columns;
  const auto read_row = [&](std::int64_t row, std::int8_t* codes) {
    const std::int64_t strip = row / header.block_rows;
    const std::uint8_t* bits = bytes.data() + header.bits_at(strip);
    std::int64_t next = header.block_at(starts[strip]) + row % header.block_rows * width;
    for (std::int64_t first = 0; first < columns; first += 8 * width) {
      for (unsigned set = *bits++; set != 0; set &= set - 1, next += header.block_bytes()) {
        const std::int64_t column = first + std::countr_zero(set) * width;
        std::copy_n(bytes.data() + next, std::min(width, columns - column), codes + column);
      }
    }
    return rows::read<float>(bytes.data() + SparseHeader::scale_at(row));
  };
  return pack_int8(format, rows, columns, read_row, executor);
}

void sparse_to_blocks(const Weight& weight, std::span<std::uint8_t> blocks,
                      const Executor& executor) {
  SparseWriter(weight, executor).write(blocks);
}

std::size_t sparse_blocks_size(const Weight& weight) {
  return SparseWriter(weight, Threads(1)).size();
}

void int8_to_blocks(const Weight& weight, std::span<std::uint8_t> blocks,
                    const Executor& executor) {
  parallel_for(executor, weight.rows(), weight.columns(), [&](std::int64_t row) {
    std::uint8_t* bytes = blocks.data() + row * weight.format().row_bytes(weight.columns());
    auto* codes = reinterpret_cast<std::int8_t*>(bytes + sizeof(float));
    rows::write(bytes, read_int8_row(weight, row, 0, weight.columns(), codes));
  });
}

}  // namespace packmul
