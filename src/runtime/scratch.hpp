#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "runtime/memory.hpp"

namespace packmul {

/// Memory that a thread keeps between calls, so that a call neither allocates nor faults pages in.
class Scratch {
 public:
  /// Room for `count` values. What an earlier call returned is no longer valid.
  template <class T>
  T* take(std::int64_t count) {
    const std::size_t size = count * sizeof(T);
    if (size > size_ || !memory_) {
      memory_.reset();
      memory_ = allocate_zeroed(size);
      size_ = size;
    }
    return reinterpret_cast<T*>(memory_.get());
  }

 private:
  std::shared_ptr<std::uint8_t> memory_;
  std::size_t size_ = 0;
};

}  // namespace packmul
