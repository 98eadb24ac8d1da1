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

/// It keeps its objects in a list of the caller's, where the garbage collector sees them.
class Facts {
 public:
  /// Each fact is a tuple: a dict and its size, a dict with a key and its value or None, or any
  /// other object with the name of an attribute and its value. The list must outlive this.
  explicit Facts(const nb::list& facts) {
    for (const nb::handle it : facts) {
      const auto fact = nb::cast<nb::tuple>(it);
      const bool is_size = fact.size() == 2;
      PyObject* holder = fact[0].ptr();
      facts_.push_back({holder, is_size ? nullptr : fact[1].ptr(),
                        is_size ? nullptr : fact[2].ptr(),
                        is_size ? nb::cast<Py_ssize_t>(fact[1]) : 0, PyDict_Check(holder) != 0});
    }
  }

  bool hold() {
    constexpr std::size_t ahead = 24;
    for (std::size_t i = 0; i < facts_.size(); ++i) {
      const auto* later = facts_[std::min(i + ahead, facts_.size() - 1)].holder;
      __builtin_prefetch(reinterpret_cast<const char*>(later) + sizeof(PyVarObject));
      Fact& fact = facts_[i];
      const std::uint64_t version = fact.is_in_dict ? version_of(fact.holder) : 0;
      if (version != 0 && version == fact.checked_version) continue;
      if (!fact.holds()) return false;
      fact.checked_version = version;
    }
    return true;
  }

 private:
  struct Fact {
    PyObject* holder;
    PyObject* key;
    PyObject* value;
    Py_ssize_t size;
    bool is_in_dict;
    std::uint64_t checked_version = 0;

    [[nodiscard]] bool holds() const {
      if (!is_in_dict) return nb::getattr(holder, key).is(nb::handle(value));
      if (key == nullptr) return PyDict_Size(holder) == size;
      const PyObject* found = PyDict_GetItem(holder, key);
      return (found != nullptr ? found : Py_None) == value;
    }
  };

  std::vector<Fact> facts_;
};

}  // namespace

void bind_watch(nb::module_& module) {
  nb::class_<Facts>(module, "Facts").def(nb::init<const nb::list&>()).def("hold", &Facts::hold);
}

}  // namespace packmul::python
