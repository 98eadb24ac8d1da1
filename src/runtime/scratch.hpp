#pragma once

#include <cstddef>
#include <cstdint>

namespace packmul {

/// Memory that a thread keeps between calls, so that a call neither allocates nor faults pages in.
/// Declare it `thread_local`. It has no destructor, since MinGW would run that on freed memory.
class Scratch {
 public:
  /// Room for `count` values. What an earlier call returned is no longer valid.
  template <class T>
  T* take(std::int64_t count) {
    const std::size_t size = count * sizeof(T);
    if (size > size_ || bytes_ == nullptr) grow(size);
    return reinterpret_cast<T*>(bytes_);
  }

 private:
  struct Owner;

  void grow(std::size_t size);

  Owner* owner_ = nullptr;
  std::uint8_t* bytes_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace packmul
