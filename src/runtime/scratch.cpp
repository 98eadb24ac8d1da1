#include "runtime/scratch.hpp"

#include "runtime/memory.hpp"
#include "runtime/system.hpp"

namespace packmul {

struct Scratch::Owner {
  std::shared_ptr<std::uint8_t> memory;
};

void Scratch::grow(std::size_t size) {
  if (owner_ == nullptr) {
    const auto owner = std::make_shared<Owner>();
    system::keep_until_thread_ends(owner);
    owner_ = owner.get();
  }
  bytes_ = nullptr;
  owner_->memory.reset();
  owner_->memory = allocate_zeroed(size);
  bytes_ = owner_->memory.get();
  size_ = size;
}

}  // namespace packmul
