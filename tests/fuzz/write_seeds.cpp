// Writes small files with every kind of value, tensor and layout into the given folder.

#include <fstream>
#include <iostream>
#include <numeric>
#include <packmul/gguf.hpp>

#include "input.hpp"

namespace packmul::fuzz {
namespace {

namespace fs = std::filesystem;
using namespace gguf;

Metadata every_value() {
  Metadata metadata;
  for (std::size_t id = 0; id < std::variant_size_v<Value>; ++id) {
    Array array{alternative<decltype(Array::elements)>(id)};
    std::visit([](auto& elements) { elements.resize(2); }, array.elements);
    metadata.set(std::to_string(id), alternative<Value>(id));
    metadata.set(std::to_string(id) + "s", array);
  }
  metadata.set("text", std::string("Grüße, 世界 \xff"));
  metadata.set("nested", Array{std::vector{Array{std::vector{Array{std::vector{1.5F}}}}}});
  return metadata;
}

void write_seed(const fs::path& seed, const Metadata& metadata, const std::vector<Tensor>& tensors,
                WriterOptions options) {
  Writer writer(fs::temp_directory_path() / "seed.gguf", metadata, tensors, options);
  for (const Tensor& tensor : tensors) {
    std::vector<std::uint8_t> bytes(tensor.size());
    std::iota(bytes.begin(), bytes.end(), 1);
    writer.write(tensor.name, bytes);
  }
  std::ofstream out(seed, std::ios::binary);
  for (std::string_view separator; const fs::path& part : writer.commit()) {
    out << separator << std::ifstream(part, std::ios::binary).rdbuf();
    separator = part_separator;
    fs::remove(part);
  }
}

void write_seeds(const fs::path& folder) {
  int count = 0;
  const auto next = [&] { return folder / ("seed-" + std::to_string(count++)); };
  const std::vector<Tensor> shapes{{"scalar", "i32", {}},
                                   {"empty", "f16", {0, 3}},
                                   {"spanning", "q4_0", {4, 8}},
                                   {"video", "i8", {2, 1, 2, 1, 2}}};
  Metadata aligned;
  aligned.set("general.alignment", std::uint32_t{8});
  for (const std::endian order : {std::endian::little, std::endian::big}) {
    write_seed(next(), every_value(), {}, {3, order});
    write_seed(next(), aligned, shapes, {2, order});
    write_seed(next(), aligned, shapes, {3, order, 28});
    for (const TensorType& type : tensor_types()) {
      write_seed(next(), {}, {{"a.weight", std::string(type.name), {1, type.block_values}}},
                 {3, order});
    }
  }
}

}  // namespace
}  // namespace packmul::fuzz

int main(int argc, char** argv) try {
  if (argc != 2) throw std::invalid_argument("usage: write_seeds FOLDER");
  packmul::fuzz::write_seeds(argv[1]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
