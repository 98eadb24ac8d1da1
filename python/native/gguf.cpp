// Binds the GGUF reader and writer. Text crosses with "surrogateescape", so that strings which are
// not UTF-8 come back unchanged.

#include "gguf.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <mutex>
#include <optional>
#include <type_traits>

#include "files.hpp"
#include "host_threads.hpp"
#include "packmul/packmul.hpp"

namespace nb = nanobind;

namespace packmul::python {
namespace {

using Shape = std::vector<std::int64_t>;
using Entry = std::tuple<nb::str, std::size_t, nb::object>;
using TensorFields = std::tuple<nb::str, std::string, Shape, Shape>;

nb::object owned(PyObject* object) {
  if (object == nullptr) throw nb::python_error();
  return nb::steal(object);
}

std::string bytes_of(nb::handle text) {
  const nb::bytes bytes(owned(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "surrogateescape")));
  return {bytes.c_str(), bytes.size()};
}

nb::bytes name_of(const std::filesystem::path& path) {
  return nb::bytes(path.c_str(), path.native().size());
}

// NOLINTBEGIN(misc-no-recursion): gguf::max_nesting bounds it on both sides.

template <class T>
nb::object to_python(const T& value) {
  if constexpr (std::is_same_v<T, gguf::Array>) {
    const auto to_list = []<class Element>(const std::vector<Element>& elements) {
      nb::object items = owned(PyList_New(std::ssize(elements)));
      for (Py_ssize_t i = 0; const Element& element : elements) {
        PyList_SetItem(items.ptr(), i++, to_python(element).release().ptr());
      }
      return items;
    };
    return nb::make_tuple(value.elements.index(), std::visit(to_list, value.elements));
  } else if constexpr (std::is_same_v<T, std::string>) {
    return owned(PyUnicode_DecodeUTF8(value.data(), std::ssize(value), "surrogateescape"));
  } else {
    return nb::cast(value);
  }
}

template <class T>
T from_python(nb::handle object) {
  if constexpr (std::is_same_v<T, gguf::Array>) {
    const auto fields = nb::cast<std::pair<std::size_t, nb::list>>(object);
    gguf::Array array{gguf::alternative<decltype(gguf::Array::elements)>(fields.first)};
    std::visit(
        [&]<class Element>(std::vector<Element>& elements) {
          for (const nb::handle item : fields.second)
            elements.push_back(from_python<Element>(item));
        },
        array.elements);
    return array;
  } else if constexpr (std::is_same_v<T, std::string>) {
    return bytes_of(object);
  } else {
    return nb::cast<T>(object);
  }
}

// NOLINTEND(misc-no-recursion)

/// A read works on its own copy of the reader, so that another thread may close this one.
class OpenReader {
 public:
  explicit OpenReader(const nb::bytes& path) : reader_(open(path_of(path))) {}

  [[nodiscard]] nb::list parts() const {
    nb::list parts;
    for (const gguf::Part& part : reader_.parts()) {
      const char* order = part.byte_order == std::endian::big ? "big" : "little";
      parts.append(
          nb::make_tuple(name_of(part.path), part.size, part.version, order, part.alignment));
    }
    return parts;
  }

  [[nodiscard]] nb::list keys() const {
    nb::list keys;
    for (const auto& [key, value] : reader_.metadata()) keys.append(to_python(key));
    return keys;
  }

  [[nodiscard]] nb::list metadata() const {
    nb::list entries;
    for (const auto& [key, value] : reader_.metadata()) {
      const nb::object converted = std::visit([](const auto& it) { return to_python(it); }, value);
      entries.append(nb::make_tuple(to_python(key), value.index(), converted));
    }
    return entries;
  }

  [[nodiscard]] nb::list tensors() const {
    nb::list tensors;
    for (const gguf::Tensor& it : reader_.tensors()) {
      tensors.append(nb::make_tuple(
          nb::make_tuple(to_python(it.name), it.type, it.shape, it.stored_shape), it.size()));
    }
    return tensors;
  }

  void read(const nb::str& name, const Bytes<std::uint8_t>& bytes, std::uint64_t offset,
            int threads) const {
    const gguf::Reader reader = reader_;
    const std::string key = bytes_of(name);
    const nb::gil_scoped_release release;
    reader.read(key, {bytes.data(), bytes.size()}, offset, HostThreads(threads));
  }

  [[nodiscard]] Weight matrix(const nb::str& name, std::int64_t columns, int threads) const {
    const gguf::Reader reader = reader_;
    const std::string key = bytes_of(name);
    const nb::gil_scoped_release release;
    return reader.matrix(key, columns, HostThreads(threads));
  }

  void close() { reader_.close(); }

 private:
  static gguf::Reader open(const std::filesystem::path& path) {
    const nb::gil_scoped_release release;
    return gguf::Reader(path);
  }

  gguf::Reader reader_;
};

/// Calls take turns, without the GIL.
class OpenWriter {
 public:
  OpenWriter(const nb::bytes& path, const std::vector<Entry>& entries,
             const std::vector<TensorFields>& plan, std::uint32_t version, bool is_big_endian,
             std::uint64_t split_bytes) {
    gguf::Metadata metadata;
    for (const Entry& entry : entries) {
      auto value = gguf::alternative<gguf::Value>(std::get<1>(entry));
      std::visit([&]<class T>(T& it) { it = from_python<T>(std::get<2>(entry)); }, value);
      metadata.set(bytes_of(std::get<0>(entry)), std::move(value));
    }
    std::vector<gguf::Tensor> tensors;
    tensors.reserve(plan.size());
    for (const auto& [name, type, shape, stored_shape] : plan) {
      tensors.push_back({bytes_of(name), type, shape, stored_shape});
    }
    const std::endian order = is_big_endian ? std::endian::big : std::endian::little;
    writer_.emplace(path_of(path), metadata, std::move(tensors),
                    gguf::WriterOptions{version, order, split_bytes});
  }

  void write(const nb::str& name, const Bytes<const std::uint8_t>& bytes) {
    const std::string key = bytes_of(name);
    in_turn([&] { get().write(key, {bytes.data(), bytes.size()}); });
  }

  nb::list commit() {
    std::vector<std::filesystem::path> paths;
    in_turn([&] { paths = get().commit(); });
    nb::list names;
    for (const std::filesystem::path& path : paths) names.append(name_of(path));
    return names;
  }

  void discard() {
    in_turn([&] { writer_.reset(); });
  }

 private:
  void in_turn(auto call) {
    const nb::gil_scoped_release release;
    const std::scoped_lock lock(mutex_);
    call();
  }

  gguf::Writer& get() {
    if (!writer_) throw Error("the GGUF writer is closed.");
    return *writer_;
  }

  std::mutex mutex_;
  std::optional<gguf::Writer> writer_;
};

}  // namespace

void bind_gguf(nb::module_& module) {
  bind_files(module);
  nb::class_<OpenReader>(module, "GGUFReader")
      .def(nb::init<const nb::bytes&>())
      .def("parts", &OpenReader::parts)
      .def("keys", &OpenReader::keys)
      .def("metadata", &OpenReader::metadata)
      .def("tensors", &OpenReader::tensors)
      .def("read", &OpenReader::read)
      .def("matrix", &OpenReader::matrix)
      .def("close", &OpenReader::close);
  nb::class_<OpenWriter>(module, "GGUFWriter")
      .def(nb::init<const nb::bytes&, const std::vector<Entry>&, const std::vector<TensorFields>&,
                    std::uint32_t, bool, std::uint64_t>())
      .def("write", &OpenWriter::write)
      .def("commit", &OpenWriter::commit)
      .def("discard", &OpenWriter::discard);
  module.def("gguf_block", [](std::string_view name) {
    const gguf::TensorType type = gguf::tensor_type(name);
    return std::pair(type.block_values, type.block_bytes);
  });
  module.attr("max_nesting") = gguf::max_nesting;
}

}  // namespace packmul::python
