// Checks thousands of facts about a model's modules before each step. The weights have pushed all
// of those objects out of the cache by then, so in Python that would take a millisecond.

#include "watch.hpp"

#include <algorithm>
#include <cstdint>
#include <map>
#include <tuple>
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

/// Looks up one name, or compares a dict's size. Facts share the steps that they start with.
struct Step {
  PyObject* holder = nullptr;  // if null, what the step at `parent` has found
  std::size_t parent = 0;
  PyObject* name = nullptr;   // if null, it compares `size`
  PyObject* value = nullptr;  // if null, later steps go on from what it finds
  Py_ssize_t size = 0;
  /// To look up `__dict__` and `__class__` by name would take most of the time.
  enum class Name : std::uint8_t { Other, Dict, Class } kind = Name::Other;
  /// The object that it looked into last. That may have been freed, so it is only prefetched.
  const void* visited = nullptr;
  /// The item that it found in a dict of that version, which no other dict ever has.
  PyObject* item = nullptr;
  std::uint64_t version = 0;

  bool holds(nb::handle object, nb::object& found) {
    visited = object.ptr();
    if (name == nullptr) return PyDict_Check(object.ptr()) && PyDict_Size(object.ptr()) == size;
    if (kind == Name::Class && value != nullptr && object.type().is(referent(value))) return true;
    found = look_up(object);
    if (value == nullptr || found.ptr() == value) return true;
    return !found.is_none() && found.is(referent(value));
  }

  /// What is missing counts as None.
  nb::object look_up(nb::handle object) {
    if (kind == Name::Dict) {
      if (PyObject* state = PyObject_GenericGetDict(object.ptr(), nullptr)) return nb::steal(state);
      PyErr_Clear();
    }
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
  /// Each fact is a tuple: a holder, names and the value that they lead to. A name is a key in a
  /// dict, and else an attribute. A last name of None stands for a dict's size. The holder and the
  /// value may be weak references. The list must outlive this.
  explicit Facts(const nb::list& facts) {
    std::map<std::tuple<PyObject*, std::size_t, PyObject*, PyObject*>, std::size_t> places;
    for (const nb::handle it : facts) {
      const auto fact = nb::cast<nb::tuple>(it);
      Step step{.holder = fact[0].ptr()};
      for (std::size_t i = 1; i + 1 < fact.size(); ++i) {
        if (i + 2 == fact.size()) step.value = fact[i + 1].ptr();
        if (fact[i].is_none()) {
          step.size = nb::cast<Py_ssize_t>(fact[i + 1]);
        } else {
          step.name = fact[i].ptr();
          if (PyUnicode_CompareWithASCIIString(step.name, "__dict__") == 0)
            step.kind = Step::Name::Dict;
          if (PyUnicode_CompareWithASCIIString(step.name, "__class__") == 0)
            step.kind = Step::Name::Class;
        }
        const auto [place, is_new] =
            places.try_emplace({step.holder, step.parent, step.name, step.value}, steps_.size());
        if (is_new) steps_.push_back(step);
        step = {.parent = place->second};
      }
    }
  }

  bool hold() {
    constexpr std::size_t ahead = 24;
    std::vector<nb::object> found(steps_.size());
    for (std::size_t i = 0; i < steps_.size(); ++i) {
      prefetch(steps_[std::min(i + ahead, steps_.size() - 1)].visited);
      Step& step = steps_[i];
      const bool is_first = step.holder != nullptr;
      if (!step.holds(is_first ? referent(step.holder) : found[step.parent], found[i]))
        return false;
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
