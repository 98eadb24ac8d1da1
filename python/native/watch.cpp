// Checks thousands of facts about a model's modules before each step. The weights have pushed all
// of those objects out of the cache by then, so in Python that would take a millisecond.

#include "watch.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

namespace nb = nanobind;

namespace packmul::python {
namespace {

/// A number that changes with the dict, or 0 where Python keeps none.
std::uint64_t version_of([[maybe_unused]] PyObject* table) {
#if PY_VERSION_HEX < 0x030C0000
  return reinterpret_cast<PyDictObject*>(table)->ma_version_tag;
#else
  return 0;
#endif
}

/// What a weak reference stands for, which may be None by now. Any other object is itself.
nb::object referent(PyObject* object) {
  if (!PyWeakref_CheckRefExact(object)) return nb::borrow(object);
#if PY_VERSION_HEX < 0x030D0000
  return nb::borrow(PyWeakref_GET_OBJECT(object));
#else
  return nb::handle(object)();
#endif
}

/// One tuple of the list that `Facts` takes.
class Fact {
 public:
  explicit Fact(const nb::tuple& fields)
      : holder_(fields[0].ptr()), is_in_dict_(PyDict_Check(holder_) != 0) {
    if (fields.size() == 2) {
      size_ = nb::cast<Py_ssize_t>(fields[1]);
      return;
    }
    name_ = fields[1].ptr();
    value_ = fields[fields.size() - 1].ptr();
    for (std::size_t i = 2; i + 1 < fields.size(); ++i) path_.push_back(fields[i].ptr());
  }

  void prefetch() const {
    __builtin_prefetch(reinterpret_cast<const char*>(holder_) + sizeof(PyVarObject));
    for (const void* it : passed_) __builtin_prefetch(it);
  }

  bool holds() {
    const std::uint64_t version = is_in_dict_ ? version_of(holder_) : 0;
    const bool is_unchanged = version != 0 && version == checked_version_;
    if (is_unchanged && path_.empty()) return true;
    if (name_ == nullptr ? PyDict_Size(holder_) != size_ : !is_value(follow(is_unchanged)))
      return false;
    checked_version_ = version;
    return true;
  }

 private:
  /// What is missing counts as None.
  nb::object follow(bool has_same_item) {
    nb::object found;
    if (is_in_dict_) {
      if (!has_same_item) passed_[0] = PyDict_GetItem(holder_, name_);
      found = nb::borrow(passed_[0] != nullptr ? passed_[0] : Py_None);
    } else {
      const nb::object holder = referent(holder_);
      passed_[0] = holder.ptr();
      found = nb::getattr(holder, name_, nb::none());
    }
    for (PyObject* name : path_) {
      passed_[1] = found.ptr();
      found = nb::getattr(found, name, nb::none());
    }
    return found;
  }

  [[nodiscard]] bool is_value(const nb::object& found) const {
    return found.ptr() == value_ || (!found.is_none() && found.is(referent(value_)));
  }

  PyObject* holder_;
  bool is_in_dict_;
  Py_ssize_t size_ = 0;
  PyObject* name_ = nullptr;
  PyObject* value_ = nullptr;
  std::vector<PyObject*> path_;
  std::uint64_t checked_version_ = 0;
  /// The first and the last object on the way to the value. They may have been freed since.
  std::array<PyObject*, 2> passed_{};
};

/// It keeps its objects in a list of the caller's, where the garbage collector sees them.
class Facts {
 public:
  /// Each fact is a tuple: a dict and its size, or a holder, names and the value that they lead to.
  /// A dict's first name is a key, and all others are attributes. The holder and the value may be
  /// weak references. The list must outlive this.
  explicit Facts(const nb::list& facts) {
    for (const nb::handle it : facts) facts_.emplace_back(nb::cast<nb::tuple>(it));
  }

  bool hold() {
    constexpr std::size_t ahead = 24;
    for (std::size_t i = 0; i < facts_.size(); ++i) {
      facts_[std::min(i + ahead, facts_.size() - 1)].prefetch();
      if (!facts_[i].holds()) return false;
    }
    return true;
  }

 private:
  std::vector<Fact> facts_;
};

}  // namespace

void bind_watch(nb::module_& module) {
  nb::class_<Facts>(module, "Facts").def(nb::init<const nb::list&>()).def("hold", &Facts::hold);
}

}  // namespace packmul::python
