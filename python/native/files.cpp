// Binds the files under GGUF's reader and writer, so that safetensors gets the same guarantees.

#include "files.hpp"

#include <nanobind/stl/string.h>

#include <memory>

#include "runtime/digest.hpp"
#include "runtime/file.hpp"
#include "runtime/memory.hpp"

namespace nb = nanobind;

namespace packmul::python {
namespace {

/// A call shares the file while it runs without the GIL, so that another thread may close it.
template <class File>
class Closable {
 public:
  explicit Closable(const nb::bytes& path)
      : path_(path_of(path)), file_(std::make_shared<File>(path_)) {}

  auto use(auto call) const {
    const std::shared_ptr<File> file = file_;
    if (!file) throw FileError("use", path_, "it was closed.");
    const nb::gil_scoped_release release;
    return call(*file);
  }

  void close() { file_.reset(); }

 private:
  std::filesystem::path path_;
  std::shared_ptr<File> file_;
};

using Input = Closable<InputFile>;
using Output = Closable<OutputFile>;

std::uint64_t size(const Input& input) {
  return input.use([](const InputFile& file) { return file.size(); });
}

bool read(const Input& input, std::uint64_t offset, const Bytes<std::uint8_t>& bytes) {
  return input.use([&](const InputFile& file) {
    prefer_huge_pages(bytes.data(), bytes.size());
    return file.read(offset, {bytes.data(), bytes.size()});
  });
}

void require_unchanged(const Input& input) {
  input.use([](const InputFile& file) { file.require_unchanged(); });
}

void write(const Output& output, std::uint64_t offset, const Bytes<const std::uint8_t>& bytes) {
  output.use([&](OutputFile& file) { file.write(offset, {bytes.data(), bytes.size()}); });
}

void finish(const Output& output, std::uint64_t size) {
  output.use([&](OutputFile& file) { file.finish(size); });
}

void put_in_place(const Output& output) {
  output.use([](OutputFile& file) { file.put_in_place(); });
}

void add(Digest& digest, const Bytes<const std::uint8_t>& bytes) {
  digest.add({bytes.data(), bytes.size()});
}

}  // namespace

void bind_files(nb::module_& module) {
  nb::class_<Input>(module, "InputFile")
      .def(nb::init<const nb::bytes&>())
      .def("size", &size)
      .def("read", &read)
      .def("require_unchanged", &require_unchanged)
      .def("close", &Input::close);
  nb::class_<Output>(module, "OutputFile")
      .def(nb::init<const nb::bytes&>())
      .def("write", &write)
      .def("finish", &finish)
      .def("put_in_place", &put_in_place)
      .def("close", &Output::close);
  nb::class_<Digest>(module, "Digest")
      .def(nb::init<>())
      .def("add", &add)
      .def("text", &Digest::text);
}

}  // namespace packmul::python
