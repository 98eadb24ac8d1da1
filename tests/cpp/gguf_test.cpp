// What a C++ user does with GGUF files. The Python tests hold them against other readers.

#include <gmock/gmock.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <iterator>
#include <optional>
#include <packmul/packmul.hpp>
#include <random>
#include <set>

#include "support/errors.hpp"

namespace packmul::gguf {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::ElementsAreArray;
using testing::HasSubstr;
using testing::IsEmpty;
using Bytes = std::vector<std::uint8_t>;

/// The same for the same size.
Bytes noise(std::size_t size) {
  std::minstd_rand generator(size);
  Bytes bytes(size);
  for (std::uint8_t& byte : bytes) byte = generator() >> 8;
  return bytes;
}

Bytes bytes_of(const Reader& reader, const Tensor& tensor) {
  Bytes bytes(tensor.size());
  reader.read(tensor.name, bytes);
  return bytes;
}

Bytes blocks_of(const Weight& weight) {
  Bytes blocks(weight.blocks_size());
  weight.to_blocks(blocks);
  return blocks;
}

std::string contents_of(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

void overwrite(const fs::path& path, const std::string& contents) {
  std::ofstream(path, std::ios::binary) << contents;
}

class Gguf : public testing::Test {
 protected:
  Gguf() { fs::create_directory(folder); }
  ~Gguf() override { fs::remove_all(folder); }

  std::vector<fs::path> save(const std::vector<Tensor>& tensors, const Metadata& metadata = {},
                             WriterOptions options = {}) {
    Writer writer(path, metadata, tensors, options);
    for (const Tensor& tensor : tensors) writer.write(tensor.name, noise(tensor.size()));
    return writer.commit();
  }

  std::vector<fs::path> files() const {
    return {fs::directory_iterator(folder), fs::directory_iterator()};
  }

  const fs::path folder = (fs::temp_directory_path() / u8"packmul тест ")
                              .concat(std::to_string(std::random_device()()));
  const fs::path path = folder / u8"模型.gguf";
};

TEST_F(Gguf, KeepsEveryTypeInEveryLayout) {
  std::vector<Tensor> tensors{{"scalar", "f64", {}}, {"empty", "q4_0", {0, 32}}};
  for (const TensorType& type : tensor_types()) {
    const std::string name(type.name);
    tensors.push_back({name, name, {1, 3, 1, 2, type.block_values}});
  }
  Metadata metadata;
  for (std::size_t id = 0; id < std::variant_size_v<Value>; ++id) {
    metadata.set(std::to_string(id), alternative<Value>(id));
  }
  metadata.set("text", std::string("\xff\0é", 4));
  metadata.set("nested", Array{std::vector{Array{std::vector{-2, 3}}, Array{std::vector{0.5}}}});

  for (const std::endian order : {std::endian::little, std::endian::big}) {
    for (const std::uint32_t alignment : {1, 24, 4096}) {
      metadata.set("general.alignment", alignment);
      save(tensors, metadata, {2, order});
      const Reader reader(path);
      EXPECT_EQ(reader.parts()[0].byte_order, order);
      EXPECT_EQ(reader.parts()[0].size % alignment, 0);
      EXPECT_TRUE(reader.metadata() == metadata);
      ASSERT_THAT(reader.tensors(), ElementsAreArray(tensors));
      for (const Tensor& it : tensors) EXPECT_EQ(bytes_of(reader, it), noise(it.size())) << it.name;
    }
  }
}

TEST_F(Gguf, EveryFormatComesAndGoesAsAWeight) {
  for (const Format format : formats()) {
    if (format.has_row_scales() || format.is_grouped()) continue;
    SCOPED_TRACE(format.name());
    // Several slabs, the last of which ends inside a tile.
    const Tensor tensor{"w", std::string(format.name()), {3, 171, 2304}};
    const Weight expected = Weight::from_blocks(noise(tensor.size()), format, 513, 2304);
    Writer writer(path, {}, {tensor});
    writer.write("w", expected.slice_rows(0, 5));
    writer.write("w", expected.slice_rows(5, 513));
    writer.commit();
    const Reader reader(path);
    EXPECT_TRUE(bytes_of(reader, tensor) == noise(tensor.size()));
    for (const int threads : {1, 3}) {
      const Weight weight = reader.weight("w", Threads(threads));
      EXPECT_EQ(weight.rows(), 513);
      EXPECT_TRUE(std::ranges::equal(weight.tiles(), expected.tiles()));
    }
  }
}

TEST_F(Gguf, AWeightKeepsItsScale) {
  const Tensor tensor{"a.weight", "q4_0", {2, 32}};
  const float scale = 0.25F;
  const Weight weight = Weight::from_blocks(noise(36), Format("q4_0"), 2, 32).scaled(scale);
  EXPECT_THAT(ERROR_OF(Writer(path, {}, {tensor}).write("a.weight", weight)),
              HasSubstr("tensor 'a.weight' has the scale 0.25"));

  Writer writer(path, {}, {tensor, {"a.scale", "f32", {1}}});
  writer.write("a.weight", weight);
  writer.write("a.scale", {reinterpret_cast<const std::uint8_t*>(&scale), sizeof scale});
  writer.commit();
  EXPECT_EQ(Reader(path).weight("a.weight").scale(), scale);
  EXPECT_EQ(Reader(path).matrix("a.weight", 32).scale(), 1);
}

TEST_F(Gguf, BlocksMaySpanRows) {
  save({{"w", "Q4_K", {320, 320}}, {"ids", "i32", {4}}});
  const Reader reader(path);
  EXPECT_EQ(reader.tensors()[0], (Tensor{"w", "q4_k", {320, 320}, {400, 256}}));
  EXPECT_EQ(blocks_of(reader.matrix("w", 1280)), noise(57600));
  EXPECT_THAT(ERROR_OF(reader.weight("w")), HasSubstr("does not divide into rows of 320"));
  EXPECT_THAT(ERROR_OF(reader.weight("ids")), HasSubstr("tensor 'ids' has the type i32"));
  EXPECT_THAT(ERROR_OF(reader.weight("x")), HasSubstr("模型.gguf': it has no tensor 'x'."));
}

TEST_F(Gguf, AnyPartOpensAllOfThem) {
  const std::vector<Tensor> tensors{{"a", "f32", {16}}, {"b", "f32", {90}}, {"c", "f32", {8}}};
  const std::vector<fs::path> parts = save(tensors, {}, {.split_bytes = 100});
  ASSERT_EQ(parts.size(), 3);
  EXPECT_EQ(parts[1].filename(), u8"模型-00002-of-00003.gguf");
  for (const fs::path& part : parts) {
    const Reader reader(part);
    EXPECT_THAT(reader.tensors(), ElementsAreArray(tensors));
    EXPECT_EQ(bytes_of(reader, tensors[2]), noise(32));
  }
  fs::remove(parts[1]);
  EXPECT_THAT(ERROR_OF(Reader(parts[2])), HasSubstr("模型-00002-of-00003.gguf', is missing."));
}

TEST_F(Gguf, PartsOfTwoSavesDoNotOpenAsOne) {
  const std::vector<Tensor> tensors{{"a", "i8", {21}}, {"b", "i8", {21}}};
  const auto save_in_pieces = [&](const Bytes& a, std::size_t piece) {
    Writer writer(path, {}, tensors, {.split_bytes = 1});
    for (std::size_t i = 0; i < a.size(); i += piece) {
      writer.write("a", std::span(a).subspan(i, std::min(piece, a.size() - i)));
    }
    writer.write("b", noise(21));
    return writer.commit();
  };
  const std::vector<fs::path> parts = save_in_pieces(noise(21), 21);
  const std::string second = contents_of(parts[1]);
  for (const std::size_t piece : {1, 3, 8, 13}) {
    EXPECT_EQ(contents_of(save_in_pieces(noise(21), piece)[1]), second);
  }

  std::set<std::string> seconds{second};
  for (std::size_t bit = 0; bit < 168; bit += 5) {
    Bytes changed = noise(21);
    changed[bit / 8] ^= 1U << bit % 8;
    EXPECT_TRUE(seconds.insert(contents_of(save_in_pieces(changed, 21)[1])).second);
  }
  overwrite(parts[1], second);
  for (const fs::path& part : parts) {
    EXPECT_THAT(ERROR_OF(Reader(part)), HasSubstr("00002-of-00002.gguf': it comes from another"));
  }
}

TEST_F(Gguf, AFileThatIsOverwrittenWhileOpenIsRefused) {
  save({{"w", "q4_0", {4, 32}}});
  // The clock may not tick during this test.
  fs::last_write_time(path, fs::last_write_time(path) - std::chrono::hours(1));
  const Reader reader(path);
  std::string contents = contents_of(path);
  contents[contents.size() - 32] ^= 1;
  overwrite(path, contents);
  const auto says_so = HasSubstr("模型.gguf': it was overwritten after it was opened.");
  EXPECT_THAT(ERROR_OF(reader.weight("w")), says_so);
  EXPECT_THAT(ERROR_OF(bytes_of(reader, reader.tensors()[0])), says_so);
}

TEST_F(Gguf, AFileThatIsReplacedWhileOpenKeepsItsBytes) {
  save({{"w", "f32", {8}}});
  const Reader reader(path);
  save({{"w", "f32", {9}}});
  EXPECT_EQ(bytes_of(reader, reader.tensors()[0]), noise(32));
}

TEST_F(Gguf, EveryShorterFileIsRefused) {
  Metadata metadata;
  metadata.set("tokens", Array{std::vector<std::string>{"a", "bc"}});
  save({{"w", "f32", {8}}}, metadata);
  for (std::uintmax_t size = fs::file_size(path) - 1; size > 0; --size) {
    fs::resize_file(path, size);
    EXPECT_THAT(ERROR_OF(Reader(path)),
                AllOf(HasSubstr("cut off"), HasSubstr(", found " + std::to_string(size) + ".")));
  }
}

TEST_F(Gguf, ReadsOnlyWholeBlocksOfAnOpenFile) {
  save({{"w", "q4_0", {4, 32}}});
  Reader reader(path);
  Bytes block(18);
  reader.read("w", block, 54);
  EXPECT_THAT(block, ElementsAreArray(noise(72).data() + 54, 18));
  EXPECT_THAT(ERROR_OF(reader.read("w", block, 72)), HasSubstr("cannot give 18 from byte 72."));
  EXPECT_THAT(ERROR_OF(reader.read("w", block, 1)), HasSubstr("cannot give 18 from byte 1."));
  fs::resize_file(path, 10);
  EXPECT_THAT(ERROR_OF(reader.weight("w")), HasSubstr("cut off at tensor 'w' after it was opened"));
  reader.close();
  EXPECT_THAT(ERROR_OF(reader.weight("w")), HasSubstr("closed before tensor 'w' was read."));
  EXPECT_EQ(reader.tensors().size(), 1);
}

TEST_F(Gguf, AnUnfinishedWriterChangesNothing) {
  save({{"old", "f32", {8}}});
  std::optional<Writer> writer(Writer(path, {}, {{"a", "f32", {2}}, {"b", "f32", {2}}}));
  writer->write("a", noise(4));
  EXPECT_THAT(ERROR_OF(writer->write("b", noise(8))), HasSubstr("tensor 'b' comes too early"));
  EXPECT_THAT(ERROR_OF(writer->write("a", noise(8))), HasSubstr("has room for 4 more bytes"));
  EXPECT_THAT(ERROR_OF(writer->commit()), HasSubstr("tensor 'a' has only 4 of its 8 bytes."));
  writer.reset();
  EXPECT_THAT(files(), ElementsAre(path));
  EXPECT_EQ(Reader(path).tensors()[0].name, "old");
}

TEST_F(Gguf, TheWriterKeepsToTheReadersLimits) {
  Metadata metadata;
  Array array;
  for (std::uint64_t depth = 0; depth < max_nesting; ++depth) array = Array{std::vector{array}};
  metadata.set("deep", array);
  EXPECT_THAT(ERROR_OF(save({}, metadata)), HasSubstr("key 'deep' has 17 levels of nested arrays"));
  EXPECT_THAT(ERROR_OF(save({{std::string(65536, 'x'), "f32", {1}}})),
              HasSubstr("...' has 65536 bytes in its name; the limit is 65535."));
  EXPECT_THAT(ERROR_OF(save({{"w", "f32", {1, 1, 1, 1, 1, 1}}})), HasSubstr("has 6 dimensions"));
  EXPECT_THAT(ERROR_OF(save({{"w", "f32", {1LL << 32, 1LL << 32}}})), HasSubstr("size overflows"));
  EXPECT_THAT(ERROR_OF(save({{"w", "f32", {1}}, {"w", "f32", {1}}})), HasSubstr("appears twice"));
  EXPECT_THAT(ERROR_OF(save({{"é\x1b\xc2\x9b\xff", "q4_9", {1}}})),
              HasSubstr(R"(tensor 'é\x1b\xc2\x9b\xff': GGUF has no type 'q4_9'.)"));
  EXPECT_THAT(files(), IsEmpty());
}

}  // namespace
}  // namespace packmul::gguf
