#include <algorithm>
#include <span>

#include "cuda/hardware.hpp"

namespace packmul::cuda {

bool any_lane(bool holds) {
  return std::ranges::any_of(std::span(emulation::exchange({holds}), warp_lanes),
                             [](const emulation::Offer& offer) { return offer[0] != 0; });
}

void add_bfloat_product(float (&sums)[4], const std::uint32_t (&a)[4], std::uint32_t b0,
                        std::uint32_t b1) {
  if (card_of(0).architecture < 80) emulation::report("this card has no bfloat16 products.");
  const emulation::Offer* lanes = emulation::exchange({a[0], a[1], a[2], a[3], b0, b1});
  const auto element = [&](int group, int word, int k) {
    const std::uint32_t pair = lanes[4 * group + k % 8 / 2][word];
    return bfloat_to_float(static_cast<std::uint16_t>(pair >> (k % 2 * 16)));
  };
  const int lane = thread_index() % warp_lanes;
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 16; ++k) {
      sums[i] +=
          element(lane / 4, i / 2 + k / 8 * 2, k) * element(lane % 4 * 2 + i % 2, 4 + k / 8, k);
    }
  }
}

std::uint32_t widen_e4m3_pair(std::uint32_t codes) {
  const auto value = [](std::uint32_t code) {
    const auto exponent = static_cast<int>(code >> 3 & 15);
    const auto digits = static_cast<float>((code & 7) + (exponent > 0 ? 8 : 0));
    const float size = (code & 0x7F) == 0x7F ? NAN : std::ldexp(digits, std::max(exponent, 1) - 10);
    return (code & 0x80) == 0 ? size : -size;
  };
  return pair_halves(value(codes), value(codes >> 8));
}

std::uint32_t permute_bytes(std::uint32_t low, std::uint32_t high, std::uint32_t picks) {
  const std::uint64_t bytes = std::uint64_t{high} << 32 | low;
  std::uint32_t picked = 0;
  for (int i = 0; i < 4; ++i, picks >>= 4) {
    const auto byte = static_cast<std::uint32_t>(bytes >> (picks % 8 * 8) & 0xFF);
    picked |= ((picks & 8) == 0 ? byte : byte / 128 * 0xFF) << (8 * i);
  }
  return picked;
}

int add_dot(int sum, std::uint32_t first, std::uint32_t second, std::uint32_t bytes) {
  const std::uint64_t shorts = std::uint64_t{second} << 32 | first;
  for (int i = 0; i < 4; ++i) {
    sum +=
        static_cast<std::int16_t>(shorts >> (16 * i)) * static_cast<std::uint8_t>(bytes >> (8 * i));
  }
  return sum;
}

void prefetch(const std::uint8_t* from, unsigned bytes) {
  if (bytes == 0 || (reinterpret_cast<std::uintptr_t>(from) | bytes) % 16 != 0)
    return emulation::report("a misaligned prefetch.");
  // For AddressSanitizer to see.
  [[maybe_unused]] const volatile int ends = from[0] + from[bytes - 1];
}

void fail_on_index() { emulation::report("an index is out of range for the weight."); }

}  // namespace packmul::cuda
