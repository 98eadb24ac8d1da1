// Checks thousands of facts about a model's modules before each step. The weights have pushed all
// of those objects out of the cache by then, so in Python that would take a millisecond.

#include "watch.hpp"

#include <algorithm>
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

/// Compares a dict's size, or looks up one name. A fact has a step for each of its names.
struct Step {
  PyObject* holder = nullptr;  // if null, what the step before has found
  PyObject* name = nullptr;
  PyObject* value = nullptr;  // if null, the next step goes on
  Py_ssize_t size = 0;
  /// The object that it looked into last. That may have been freed, so it is only prefetched.
  const void* visited = nullptr;
  /// The item that it found in a dict of that version, which no other dict ever has.
  PyObject* item = nullptr;
  std::uint64_t version = 0;

  bool holds(nb::object& found) {
    if (holder != nullptr && value != nullptr && version != 0 && version == version_of(holder))
      return true;
    if (name == nullptr) {
      version = PyDict_Size(holder) == size ? version_of(holder) : 0;
      return PyDict_Size(holder) == size;
    }
    found = look_up(holder != nullptr ? referent(holder) : found);
    if (value == nullptr || found.ptr() == value) return true;
    if (!found.is_none() && found.is(referent(value))) return true;
    version = 0;
    return false;
  }

  /// What is missing counts as None.
  nb::object look_up(const nb::object& object) {
    visited = object.ptr();
    if (PyDict_Check(object.ptr()) == 0) return nb::getattr(object, name, nb::none());
    if (const std::uint64_t now = version_of(object.ptr()); now == 0 || now != version) {
      item = PyDict_GetItem(object.ptr(), name);
      version = now;
    }
    return nb::borrow(item != nullptr ? item : Py_None);
  }
};

/// It keeps its objects in a list of the caller's, where the garbage collector sees them.
class Facts {
 public:
  /// Each fact is a tuple: a dict and its size, or a holder, names and the value that they lead to.
  /// A name is a key in a dict, and else an attribute. The value may be a weak reference, and so
  /// may a holder that is no dict. The list must outlive this.
  explicit Facts(const nb::list& facts) {
    for (const nb::handle it : facts) {
      const auto fact = nb::cast<nb::tuple>(it);
      if (fact.size() == 2) {
        steps_.push_back(
            {.holder = fact[0].ptr(), .value = Py_None, .size = nb::cast<Py_ssize_t>(fact[1])});
        continue;
      }
      steps_.push_back({.holder = fact[0].ptr(), .name = fact[1].ptr()});
      for (std::size_t i = 2; i + 1 < fact.size(); ++i) steps_.push_back({.name = fact[i].ptr()});
      steps_.back().value = fact[fact.size() - 1].ptr();
    }
  }

  bool hold() {
    constexpr std::size_t ahead = 24;
    nb::object found;
    for (std::size_t i = 0; i < steps_.size(); ++i) {
      const Step& later = steps_[std::min(i + ahead, steps_.size() - 1)];
      prefetch(later.holder);
      prefetch(later.visited);
      if (!steps_[i].holds(found)) return false;
    }
    return true;
  }

 private:
  /// An object's header, and what lies beside it: a dict's version, or an instance's dict.
  static void prefetch(const void* object) {
    if (object == nullptr) return;
    __builtin_prefetch(static_cast<const char*>(object) - sizeof(PyVarObject));
    __builtin_prefetch(static_cast<const char*>(object) + sizeof(PyVarObject));
  }

  std::vector<Step> steps_;
};

}  // namespace

void bind_watch(nb::module_& module) {
  nb::class_<Facts>(module, "Facts").def(nb::init<const nb::list&>()).def("hold", &Facts::hold);
}

}  // namespace packmul::python
