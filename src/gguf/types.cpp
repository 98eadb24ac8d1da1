#include "gguf/types.hpp"

#include <algorithm>
#include <array>
#include <limits>

#include "runtime/message.hpp"
#include "runtime/quote.hpp"

namespace packmul::gguf {
namespace {

/// `count` numbers of `width` bytes, from a block's byte `offset` on.
struct Numbers {
  int offset = 0;
  int width = 0;
  int count = 0;
};

struct Row {
  TensorType type;
  /// What ggml's block struct declares wider than a byte. Its byte arrays have no order.
  std::array<Numbers, 2> numbers;
};

constexpr Row row(std::uint32_t id, std::string_view name, int values, int bytes,
                  Numbers first = {}, Numbers second = {}) {
  return {{name, id, values, bytes}, {first, second}};
}

constexpr Row plain(std::uint32_t id, std::string_view name, int bytes) {
  return row(id, name, 1, bytes, {0, bytes, 1});
}

constexpr Numbers halves(int offset, int count = 1) { return {offset, 2, count}; }

constexpr std::array table{
    plain(0, "f32", 4),
    plain(1, "f16", 2),
    row(2, "q4_0", 32, 18, halves(0)),
    row(3, "q4_1", 32, 20, halves(0, 2)),
    row(6, "q5_0", 32, 22, halves(0)),
    row(7, "q5_1", 32, 24, halves(0, 2)),
    row(8, "q8_0", 32, 34, halves(0)),
    row(9, "q8_1", 32, 36, halves(0, 2)),
    row(10, "q2_k", 256, 84, halves(80, 2)),
    row(11, "q3_k", 256, 110, halves(108)),
    row(12, "q4_k", 256, 144, halves(0, 2)),
    row(13, "q5_k", 256, 176, halves(0, 2)),
    row(14, "q6_k", 256, 210, halves(208)),
    row(15, "q8_k", 256, 292, {0, 4, 1}, halves(260, 16)),
    row(16, "iq2_xxs", 256, 66, halves(0, 33)),
    row(17, "iq2_xs", 256, 74, halves(0, 33)),
    row(18, "iq3_xxs", 256, 98, halves(0)),
    row(19, "iq1_s", 256, 50, halves(0), halves(34, 8)),
    row(20, "iq4_nl", 32, 18, halves(0)),
    row(21, "iq3_s", 256, 110, halves(0)),
    row(22, "iq2_s", 256, 82, halves(0)),
    row(23, "iq4_xs", 256, 136, halves(0, 2)),
    plain(24, "i8", 1),
    plain(25, "i16", 2),
    plain(26, "i32", 4),
    plain(27, "i64", 8),
    plain(28, "f64", 8),
    row(29, "iq1_m", 256, 56),
    plain(30, "bf16", 2),
    row(34, "tq1_0", 256, 54, halves(52)),
    row(35, "tq2_0", 256, 66, halves(64)),
    row(39, "mxfp4", 32, 17),
    row(40, "nvfp4", 64, 36),
    row(41, "q1_0", 128, 18, halves(0)),
    row(42, "q2_0", 64, 18, halves(0)),
};

constexpr std::pair<std::uint32_t, std::string_view> retired[] = {
    {4, "q4_2"},      {5, "q4_3"},        {31, "q4_0_4_4"},   {32, "q4_0_4_8"},
    {33, "q4_0_8_8"}, {36, "iq4_nl_4_4"}, {37, "iq4_nl_4_8"}, {38, "iq4_nl_8_8"},
};

const Row* row_with_id(std::uint32_t id) {
  const auto* found = std::ranges::find(table, id, [](const Row& it) { return it.type.id; });
  return found == table.end() ? nullptr : found;
}

template <class... Parts>
[[noreturn]] void fail_on(const Tensor& tensor, const Parts&... cause) {
  fail("tensor ", quote(tensor.name), " ", cause...);
}

std::int64_t checked_values(const Tensor& tensor, std::span<const std::int64_t> shape) {
  if (shape.size() > max_rank) {
    fail_on(tensor, "has ", shape.size(), " dimensions; the limit is ", max_rank, ".");
  }
  // A size of 0 does not excuse the others: strides still multiply them.
  std::int64_t extent = 1;
  for (const std::int64_t size : shape) {
    if (size < 0) fail_on(tensor, "has a negative size in its shape ", shape_text(shape), ".");
    if (size > std::numeric_limits<std::int64_t>::max() / extent) {
      fail_on(tensor, "has the shape ", shape_text(shape), ", whose size overflows.");
    }
    extent *= std::max<std::int64_t>(size, 1);
  }
  return count_values(shape);
}

TensorType type_of(const Tensor& tensor) {
  try {
    return tensor_type(tensor.type);
  } catch (const Error& error) {
    fail("tensor ", quote(tensor.name), ": ", error.what());
  }
}

}  // namespace

std::vector<TensorType> tensor_types() {
  std::vector<TensorType> types(table.size());
  std::ranges::transform(table, types.begin(), &Row::type);
  return types;
}

TensorType tensor_type(std::string_view name) {
  const std::string wanted = lower_case(name);
  for (const Row& it : table) {
    if (it.type.name == wanted) return it.type;
  }
  std::string all;
  for (const Row& it : table) add_to_list(all, it.type.name);
  fail("GGUF has no type ", quote(name), ". Its types are ", all, ".");
}

TensorType type_with_id(std::uint32_t id, std::string_view tensor_name) {
  if (const Row* found = row_with_id(id)) return found->type;
  for (const auto& [retired_id, name] : retired) {
    if (id != retired_id) continue;
    fail("tensor ", quote(tensor_name), " has the retired type id ", id, " (", name,
         "), which ggml has removed. Get the model in another format.");
  }
  fail("tensor ", quote(tensor_name), " has the unknown type id ", id,
       ". The file is damaged, or comes from a fork of ggml or a release newer than packmul.");
}

void swap_blocks(const TensorType& type, std::span<std::uint8_t> blocks) {
  for (const auto [offset, width, count] : row_with_id(type.id)->numbers) {
    for (std::size_t block = 0; count > 0 && block < blocks.size(); block += type.block_bytes) {
      for (int i = 0; i < count; ++i) {
        std::ranges::reverse(blocks.subspan(block + offset + i * width, width));
      }
    }
  }
}

const std::vector<std::int64_t>& listed_shape(const Tensor& tensor) {
  return tensor.stored_shape.empty() ? tensor.shape : tensor.stored_shape;
}

std::int64_t count_values(std::span<const std::int64_t> shape) {
  std::int64_t count = 1;
  for (const std::int64_t size : shape) count *= size;
  return count;
}

std::string shape_text(std::span<const std::int64_t> shape) {
  std::string sizes;
  for (const std::int64_t size : shape) add_to_list(sizes, std::to_string(size));
  return std::string("[") + sizes + "]";
}

std::uint64_t Tensor::size() const {
  const TensorType layout = type_of(*this);
  const std::int64_t values = checked_values(*this, shape);
  if (!stored_shape.empty() && checked_values(*this, stored_shape) != values) {
    fail_on(*this, "is stored as ", shape_text(stored_shape), ", which is not as many values as ",
            "its orig_shape ", shape_text(shape), ".");
  }
  if (values % layout.block_values != 0) {
    fail_on(*this, "has the shape ", shape_text(shape), ", but ", layout.name, " stores blocks of ",
            layout.block_values, " values.");
  }
  const std::uint64_t blocks = values / layout.block_values;
  if (blocks > max_file_bytes / layout.block_bytes) {
    fail_on(*this, "has the shape ", shape_text(shape), ", whose size overflows.");
  }
  return blocks * layout.block_bytes;
}

}  // namespace packmul::gguf
