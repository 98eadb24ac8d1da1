#pragma once

// The header of one file, to and from its bytes. Errors give the cause; callers add the file.

#include <cstdint>
#include <string_view>
#include <vector>

#include "packmul/gguf.hpp"
#include "runtime/file.hpp"

namespace packmul::gguf {

inline constexpr std::string_view magic = "GGUF";

struct Header {
  Part part;
  Metadata metadata;
  std::vector<Tensor> tensors;
  /// Where each tensor starts, counted from the start of the data.
  std::vector<std::uint64_t> offsets;
  /// Where the data starts in the file.
  std::uint64_t data_start = 0;
};

/// Every tensor of the result lies inside the file and apart from the others.
Header read_header(const InputFile& file);

/// Without the padding before the data.
std::vector<std::uint8_t> encode_header(const Header& header);

/// The steps of `read_header` before and after parsing.
void check_magic(const InputFile& file);
void check_extents(const Header& header);

inline std::uint64_t padded(std::uint64_t size, std::uint64_t alignment) {
  return (size + alignment - 1) / alignment * alignment;
}

/// Throws an Error such as "key 'x' has 9 elements; the limit is 8."
inline void check_limit(std::string_view subject, std::uint64_t count, std::string_view unit,
                        std::uint64_t limit) {
  if (count > limit) fail(subject, " has ", count, " ", unit, "; the limit is ", limit, ".");
}

inline void check_header_size(std::string_view subject, std::uint64_t size) {
  if (size > max_header_bytes) {
    fail(subject, " takes the header past its limit of ", max_header_bytes, " bytes.");
  }
}

}  // namespace packmul::gguf
