#pragma once

#include <deque>

#include "gguf/header.hpp"
#include "packmul/gguf.hpp"
#include "runtime/digest.hpp"
#include "runtime/file.hpp"

namespace packmul::gguf {

struct Writer::State {
  struct Slot {
    Tensor tensor;
    OutputFile* file;
    std::uint64_t start;
    std::uint64_t size;
    std::uint64_t written = 0;
  };

  std::filesystem::path path;
  std::endian byte_order = std::endian::little;
  std::deque<OutputFile> files;
  std::vector<std::uint64_t> file_sizes;
  /// Only of a split model: the headers, which `commit` writes again with the digest in them.
  std::vector<Header> part_headers;
  Digest digest;
  std::vector<Slot> slots;
  std::map<std::string, std::size_t, std::less<>> indices;
  /// The first tensor that still lacks bytes.
  std::size_t next = 0;

  /// Throws an Error unless the tensor may take bytes now.
  Slot& due(std::string_view name);
  void skip_complete();
};

}  // namespace packmul::gguf
