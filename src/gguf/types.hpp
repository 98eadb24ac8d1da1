#pragma once

// Tensor types and shapes. Errors here give the tensor and the cause; callers add the file.

#include <bit>
#include <cstdint>
#include <span>
#include <string>

#include "packmul/gguf.hpp"

namespace packmul::gguf {

static_assert(std::endian::native == std::endian::little);

/// Sizes and offsets stay below this, so that sums of a few cannot overflow.
inline constexpr std::uint64_t max_file_bytes = std::uint64_t{1} << 60;

TensorType type_with_id(std::uint32_t id, std::string_view tensor_name);

/// Turns whole blocks from one byte order into the other.
void swap_blocks(const TensorType& type, std::span<std::uint8_t> blocks);

/// The dimensions that a file lists.
const std::vector<std::int64_t>& listed_shape(const Tensor& tensor);

/// Only for a shape that `Tensor::size` has accepted.
std::int64_t count_values(std::span<const std::int64_t> shape);

inline std::int64_t row_length(std::span<const std::int64_t> shape) {
  return shape.empty() ? 1 : shape.back();
}

std::string shape_text(std::span<const std::int64_t> shape);

}  // namespace packmul::gguf
