#include <deque>
#include <utility>
#include <vector>

#include "cuda/warpgroup.hpp"

namespace packmul::cuda {
namespace {

constexpr int depth = 16;

/// A lane's share of a product: its two rows of the first factor, and where the second lies.
struct Started {
  std::span<float> sums;
  std::array<std::array<float, depth>, 2> a;
  const std::uint8_t* b;
  int band_bytes;
};

struct Products {
  bool has_begun = false;
  std::vector<Started> open;
  std::deque<std::vector<Started>> groups;
};

Products& own_products() {
  static std::array<Products, 1024> all;
  return all.at(thread_index());
}

void complete(const Started& product) {
  for (std::size_t i = 0; i < product.sums.size(); ++i) {
    const std::size_t row = thread_index() % 4 * 2 + i % 2;
    const std::uint8_t* first = product.b + i / 4 * product.band_bytes + row * 16;
    std::array<std::uint16_t, depth> b{};
    std::memcpy(b.data(), first, 16);
    std::memcpy(&b[8], first + core_matrix_bytes, 16);
    for (int k = 0; k < depth; ++k)
      product.sums[i] += product.a[i / 2 % 2][k] * bfloat_to_float(b[k]);
  }
}

}  // namespace

void Barrier::arrive() {
  emulation::note_progress();
  if (--missing_ < 0) emulation::report("too many arrivals at a barrier.");
  if (missing_ > 0 || bytes_ > 0) return;
  missing_ = arrivals_;
  ++phase_;
}

void Barrier::arrive_with_copy(void* to, const void* from, unsigned bytes) {
  emulation::check_access(to, 16);
  emulation::check_access(from, 16);
  if (bytes == 0 || bytes % 16 != 0) emulation::report("a copy of no valid size.");
  std::memset(to, 0xFF, bytes);  // NaN for whoever still reads there
  to_ = to;
  from_ = from;
  bytes_ = bytes;
  arrive();
}

void Barrier::wait(unsigned phase) {
  sync_warp();
  for (;;) {
    if (bytes_ > 0 && missing_ == 0) {
      std::memcpy(to_, from_, std::exchange(bytes_, 0));
      missing_ = arrivals_;
      ++phase_;
    }
    if (phase_ % 2 != phase % 2) break;
    emulation::yield();
  }
  emulation::note_progress();
  sync_warp();
}

void begin_products() { own_products().has_begun = true; }

namespace emulation {

void start_products(std::span<float> sums, const std::uint32_t (&a)[4], const void* b,
                    int band_bytes) {
  if (!card_of(0).has_warpgroups) report("this card has no warpgroups.");
  if (thread_count() % (warpgroup_warps * warp_lanes) != 0) report("a partial warpgroup.");
  if (!own_products().has_begun) report("a product without its fence.");
  check_access(b, core_matrix_bytes);
  const Offer* lanes = exchange({a[0], a[1], a[2], a[3]}) + thread_index() % warp_lanes / 4 * 4;
  Started product{sums, {}, static_cast<const std::uint8_t*>(b), band_bytes};
  for (int i = 0; i < 2 * depth; ++i) {
    const int k = i % depth;
    const std::uint32_t pair = lanes[k % 8 / 2][i / depth + k / 8 * 2];
    product.a[i / depth][k] = bfloat_to_float(static_cast<std::uint16_t>(pair >> (k % 2 * 16)));
  }
  own_products().open.push_back(product);
}

void end_products(int pending) {
  Products& own = own_products();
  own.has_begun = false;
  own.groups.push_back(std::exchange(own.open, {}));
  for (; std::ssize(own.groups) > pending; own.groups.pop_front()) {
    for (const Started& product : own.groups.front()) complete(product);
  }
  sync_warp();
}

}  // namespace emulation
}  // namespace packmul::cuda
