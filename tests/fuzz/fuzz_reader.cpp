// Any bytes either give an Error that names the file and is safe to print, or a model that
// survives being written in the other byte order and read again.

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <optional>
#include <packmul/error.hpp>
#include <packmul/gguf.hpp>

#include "input.hpp"

namespace packmul::fuzz {
namespace {

namespace fs = std::filesystem;
using namespace gguf;

void require(bool holds, std::string_view what) {
  if (holds) return;
  std::cerr << "Failed: " << what << '\n';
  std::abort();
}

void put(const fs::path& path, std::string_view bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

std::vector<std::uint8_t> bytes_of(const Reader& reader, const Tensor& tensor) {
  std::vector<std::uint8_t> bytes(tensor.size());
  reader.read(tensor.name, bytes, 0, Threads(1));
  return bytes;
}

std::optional<Reader> try_to_open(const fs::path& path) {
  try {
    return Reader(path);
  } catch (const Error& error) {
    const std::string_view message = error.what();
    require(message.starts_with("cannot read '") && message.ends_with('.'), message);
    require(std::ranges::none_of(message, [](unsigned char it) { return it < ' '; }), message);
    return std::nullopt;
  }
}

void check_copy(const Reader& source, const fs::path& path) {
  const bool is_big = source.parts()[0].byte_order == std::endian::big;
  Writer writer(path, source.metadata(), {source.tensors().begin(), source.tensors().end()},
                {.byte_order = is_big ? std::endian::little : std::endian::big});
  for (const Tensor& tensor : source.tensors()) writer.write(tensor.name, bytes_of(source, tensor));
  writer.commit();

  const Reader copy(path);
  require(std::ranges::equal(copy.tensors(), source.tensors()), "the same tensors");
  for (const Tensor& tensor : source.tensors()) {
    require(bytes_of(copy, tensor) == bytes_of(source, tensor), "the same bytes");
  }
  for (const auto& [key, value] : source.metadata()) {
    const bool is_layout = key.starts_with("split.") || key.starts_with("comfy.") ||
                           key == "general.alignment" || key == "packmul.save_id";
    const bool holds_nan = value != Value(value);
    const Value* copied = copy.metadata().find(key);
    require(is_layout || (copied != nullptr && (holds_nan || *copied == value)), "the same values");
  }
}

void check(std::string_view input) {
  static const fs::path folder = fs::temp_directory_path();
  const fs::path first = folder / "input-00001-of-00002.gguf";
  const fs::path second = folder / "input-00002-of-00002.gguf";
  const std::size_t end = input.find(part_separator);
  put(first, input.substr(0, end));
  if (end == std::string_view::npos) {
    fs::remove(second);
  } else {
    put(second, input.substr(end + part_separator.size()));
  }
  const bool opens_second = end != std::string_view::npos && input.size() % 2 == 0;
  if (const auto reader = try_to_open(opens_second ? second : first)) {
    check_copy(*reader, folder / "copy.gguf");
  }
}

}  // namespace
}  // namespace packmul::fuzz

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer names it.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  packmul::fuzz::check({reinterpret_cast<const char*>(data), size});
  return 0;
}
