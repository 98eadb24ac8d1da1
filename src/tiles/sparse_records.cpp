#include "tiles/sparse_records.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>
#include <utility>

#include "runtime/arithmetic.hpp"
#include "tiles/row_words.hpp"
#include "tiles/steps/plain_machine.hpp"
#include "tiles/steps/sparse.hpp"

namespace packmul {
namespace {

using Masks = std::span<const std::uint16_t>;

constexpr std::uint16_t unused = chunk_quads;
/// The index of each byte, or `unused`.
using Quad = std::array<std::uint16_t, 4>;

struct Strip {
  const Band& band;
  const StripShape& shape;
  int first_row;
  std::int64_t first_column;

  [[nodiscard]] std::int8_t code(int row, std::uint16_t index, int byte) const {
    if (index == unused) return 0;
    return band.row(first_row + row)[first_column + 4 * index + byte];
  }

  /// Times 255, a sum beyond 128 leaves int16.
  [[nodiscard]] bool is_hot(int byte, std::uint16_t first_index, std::uint16_t second_index) const {
    for (int row = 0; row < shape.height; ++row) {
      if (std::abs(code(row, first_index, byte) + code(row, second_index, byte + 1)) > 128)
        return true;
    }
    return false;
  }
};

std::uint16_t rows_mask(const StripShape& shape, int first_row) {
  return static_cast<std::uint16_t>(((1 << shape.height) - 1) << first_row);
}

int count_quads(Masks masks, const StripShape& shape, int first_row) {
  const std::uint16_t rows = rows_mask(shape, first_row);
  const std::uint16_t* mask = masks.data();
  const std::size_t size = masks.size();
  if (shape.whole_quads) {
    int count = 0;
    for (std::size_t i = 0; i < size; i += 4)
      count += ((mask[i] | mask[i + 1] | mask[i + 2] | mask[i + 3]) & rows) != 0 ? 1 : 0;
    return count;
  }
  std::array<std::uint16_t, 8> counts{};
  for (std::size_t i = 0; i < size; i += counts.size()) {
    for (std::size_t j = 0; j < counts.size(); ++j) counts[j] += (mask[i + j] & rows) != 0 ? 1 : 0;
  }
  return std::max(
      {counts[0] + counts[4], counts[1] + counts[5], counts[2] + counts[6], counts[3] + counts[7]});
}

int smallest_shape(Masks masks) {
  std::array<std::int64_t, strip_shape_count> sizes{};
  for (int i = 0; i < strip_shape_count; ++i) {
    const StripShape& shape = strip_shapes[i];
    for (int row = 0; row < tile_rows; row += shape.height)
      sizes[i] += divide_up(count_quads(masks, shape, row), shape.quads) * shape.batch_bytes;
  }
  return static_cast<int>(std::ranges::min_element(sizes) - sizes.begin());
}

void find_quads(Masks masks, const Strip& strip, std::vector<Quad>& quads) {
  const std::uint16_t rows = rows_mask(strip.shape, strip.first_row);
  quads.assign(chunk_quads, {unused, unused, unused, unused});
  std::array<int, 4> counts{};
  for (int index = 0; index < std::ssize(masks) / 4; ++index) {
    const std::uint16_t* four = &masks[4 * index];
    const int any = strip.shape.whole_quads ? four[0] | four[1] | four[2] | four[3] : 0;
    for (int byte = 0; byte < 4; ++byte) {
      if (((four[byte] | any) & rows) != 0) quads[counts[byte]++][byte] = index;
    }
  }
  quads.resize(round_up(std::ranges::max(counts), strip.shape.quads));
}

/// Bytes with indices of their own may change partners, so that few pairs stay hot.
void cool(const Strip& strip, std::vector<Quad>& quads) {
  constexpr std::size_t most_tries = 32;
  for (const int byte : {0, 2}) {
    for (std::size_t i = 0; i < quads.size(); ++i) {
      for (std::size_t j = i; j < std::min(quads.size(), i + most_tries); ++j) {
        if (strip.is_hot(byte, quads[i][byte], quads[j][byte + 1])) continue;
        std::swap(quads[i][byte + 1], quads[j][byte + 1]);
        break;
      }
    }
  }
}

void append(const Strip& strip, const std::vector<Quad>& quads, std::vector<std::uint8_t>& bytes) {
  const StripShape& shape = strip.shape;
  const std::size_t size = quads.size() / shape.quads * shape.batch_bytes;
  bytes.resize(bytes.size() + size);
  std::uint8_t* next = bytes.data() + (bytes.size() - size);
  for (std::size_t first = 0; first < quads.size(); first += shape.quads) {
    const auto batch = std::span(quads).subspan(first, shape.quads);
    for (const Quad& quad : batch) {
      for (int byte = 0; byte < (shape.whole_quads ? 1 : 4); ++byte) *next++ = quad[byte] % unused;
    }
    for (const Quad& quad : batch) {
      for (int i = 0; i < 4 * shape.height; ++i) *next++ = strip.code(i / 4, quad[i % 4], i % 4);
    }
  }
}

const std::uint8_t* first_strip(const SparseRecord& record) {
  return reinterpret_cast<const std::uint8_t*>(&record) + record.distance;
}

/// Calls `put(index, row, codes)` for the words of some batches, or else for each of their bytes
/// among zeros. Unused places share an index with others, so `put` must merge.
template <class Put>
void for_each_word(const StripShape& shape, const std::uint8_t* batch, int batches, Put put) {
  constexpr StripShape whole = strip_shapes[0];
  for (int i = 0; shape.whole_quads && i < batches; ++i, batch += whole.batch_bytes) {
    for (int quad = 0; quad < whole.quads; ++quad)
      put(batch[quad], 0, rows::read<std::uint32_t>(batch + whole.index_bytes + 4 * quad));
  }
  for (int i = 0; !shape.whole_quads && i < batches; ++i, batch += shape.batch_bytes) {
    for (int place = 0; place < shape.index_bytes; ++place) {
      const std::uint8_t* words = batch + shape.index_bytes + place / 4 * 4 * shape.height;
      const int index = batch[place];
      const std::uint32_t mask = 0xFFU << (place % 4 * 8);
      for (int row = 0; row < shape.height; ++row)
        put(index, row, rows::read<std::uint32_t>(words + 4 * row) & mask);
    }
  }
}

void merge(std::uint8_t* word, std::uint32_t codes) {
  rows::write(word, rows::read<std::uint32_t>(word) ^ codes);
}

template <class IsWanted>
void merge_quads(const SparseRecord& record, std::uint8_t* lines, IsWanted is_wanted) {
  const StripShape shape = strip_shapes[record.shape];
  const std::uint8_t* batch = first_strip(record);
  for (int strip = 0; strip < tile_rows / shape.height; ++strip) {
    std::uint8_t* words = lines + 4 * strip * shape.height;
    const int batches = record.batches[strip];
    for_each_word(shape, batch, batches,
                  [=](std::ptrdiff_t index, std::ptrdiff_t row, std::uint32_t word) {
                    if (is_wanted(index)) merge(words + index * line_bytes + 4 * row, word);
                  });
    batch += batches * shape.batch_bytes;
  }
}

}  // namespace

Band::Band(std::int64_t columns)
    : columns_(round_up(columns, step_columns)), codes_(tile_rows * columns_) {}

std::vector<std::uint16_t> Band::masks() const {
  std::vector<std::uint16_t> masks(columns_);
  for (int lane = 0; lane < tile_rows; ++lane) {
    const auto bit = static_cast<std::uint16_t>(1 << lane);
    std::ranges::transform(
        masks, std::span(row(lane), columns_), masks.begin(),
        [=](std::uint16_t mask, std::int8_t code) { return mask | (code != 0 ? bit : 0); });
  }
  return masks;
}

std::vector<std::uint8_t> pack_sparse(const Band& band, SparseRecord* records) {
  const std::vector<std::uint16_t> all_masks = band.masks();
  std::vector<std::uint8_t> bytes;
  std::vector<Quad> quads;
  for (std::int64_t first = 0; first < band.columns(); first += chunk_columns) {
    const auto columns = std::min<std::int64_t>(chunk_columns, band.columns() - first);
    const Masks masks = std::span(all_masks).subspan(first, columns);
    SparseRecord& record = *records++;
    record.distance = std::ssize(bytes);
    record.shape = smallest_shape(masks);
    const StripShape& shape = strip_shapes[record.shape];
    for (int row = 0; row < tile_rows; ++row) {
      const std::int8_t* codes = band.row(row) + first;
      record.offsets[row] = -128 * std::accumulate(codes, codes + columns, 0);
    }
    for (int index = 0; index < tile_rows / shape.height; ++index) {
      const Strip strip{band, shape, index * shape.height, first};
      find_quads(masks, strip, quads);
      if (!shape.whole_quads) cool(strip, quads);
      const auto cold = std::ranges::partition(quads, [&](const Quad& quad) {
        return strip.is_hot(0, quad[0], quad[1]) || strip.is_hot(2, quad[2], quad[3]);
      });
      record.batches[index] = quads.size() / shape.quads;
      record.hot_batches[index] = divide_up(cold.begin() - quads.begin(), shape.quads);
      append(strip, quads, bytes);
    }
  }
  return bytes;
}

void read_sparse_row(const SparseRecord& record, int lane, int columns, std::int8_t* codes) {
  const steps::SparseRow<steps::PlainMachine> row(record, lane);
  std::fill_n(codes, columns, 0);
  for (int index = 0; index < row.quads(); ++index) {
    const steps::SparseQuad quad = row.quad(index);
    for (int i = 0; i < 4; ++i) codes[quad.column(i)] ^= quad.code(i);
  }
}

void expand_sparse(const SparseRecord& record, int columns, std::uint8_t* lines) {
  std::fill_n(lines, columns * tile_rows, 0x80);
  merge_quads(record, lines, [](std::ptrdiff_t /*quad*/) { return true; });
}

void expand_sparse_quads(const SparseRecord& record, std::span<const int> quads,
                         std::uint8_t* lines) {
  std::array<bool, chunk_quads> is_wanted{};
  for (const int quad : quads) {
    is_wanted[quad] = true;
    std::fill_n(lines + quad * line_bytes, line_bytes, 0x80);
  }
  merge_quads(record, lines, [&](std::ptrdiff_t quad) { return is_wanted[quad]; });
}

bool is_sound(const SparseRecord& record, int columns, std::span<const std::uint8_t> tiles) {
  const std::int64_t room =
      tiles.data() + tiles.size() - reinterpret_cast<const std::uint8_t*>(&record);
  if (std::cmp_greater_equal(record.shape, strip_shape_count) || record.distance < 0 ||
      record.distance > room)
    return false;
  const StripShape& shape = strip_shapes[record.shape];
  int batches = 0;
  for (int strip = 0; strip < tile_rows / shape.height; ++strip) {
    const std::uint8_t count = record.batches[strip];
    if (record.hot_batches[strip] > count || count * shape.quads > chunk_quads) return false;
    batches += count;
  }
  if (batches * shape.batch_bytes > room - record.distance) return false;
  const std::uint8_t* batch = first_strip(record);
  for (int i = 0; columns < chunk_columns && i < batches; ++i, batch += shape.batch_bytes) {
    if (4 * *std::max_element(batch, batch + shape.index_bytes) >= columns) return false;
  }
  return true;
}

}  // namespace packmul
