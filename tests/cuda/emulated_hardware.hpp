#pragma once

// What cuda/hardware.hpp offers, on the host. Instructions follow NVIDIA's PTX manual.

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <memory>

#include "formats/half.hpp"

#define PACKMUL_DEVICE_CONSTANT inline constexpr
#define PACKMUL_ROLLED

namespace packmul::cuda {

inline constexpr bool has_bfloat_products = true;
inline constexpr bool has_warpgroups = true;
inline bool has_e4m3_conversion() { return card_of(0).architecture >= 89; }
std::uint32_t widen_e4m3_pair(std::uint32_t codes);

namespace emulation {

/// The card that every device then is.
void use(const Card& card);

using Offer = std::array<std::uint32_t, 6>;

/// Waits for the warp, and returns what each of its lanes offered.
const Offer* exchange(const Offer& own);

/// Runs `body` for each thread, after `begin_block` for its block. Throws what `report` was given.
void run(const Launch& shape, const std::function<void()>& begin_block,
         const std::function<void()>& body);
void report(const char* fault);

/// Lets the block's other warps run. A warp that waits for them calls it until they have.
void yield();

/// Tells `yield` that the block is not stuck.
void note_progress();

/// Reports an access that is misaligned, or that comes before `wait_for_previous`.
void check_access(const void* address, std::size_t alignment);

}  // namespace emulation

int thread_index();
int thread_count();
int block_index();
int layer_index();

void sync_block();
void sync_warp();
bool any_lane(bool holds);

inline int warp_index() {
  sync_warp();
  return thread_index() / warp_lanes;
}

template <class T>
T shuffle_xor(T value, int lanes) {
  const emulation::Offer* all = emulation::exchange({std::bit_cast<std::uint32_t>(value)});
  return std::bit_cast<T>(all[(thread_index() ^ lanes) % warp_lanes][0]);
}

void add_bfloat_product(float (&sums)[4], const std::uint32_t (&a)[4], std::uint32_t b0,
                        std::uint32_t b1);
std::uint32_t permute_bytes(std::uint32_t low, std::uint32_t high, std::uint32_t picks);
int add_dot(int sum, std::uint32_t first, std::uint32_t second, std::uint32_t bytes);

inline float multiply_add(float a, float b, float c) { return std::fma(a, b, c); }
inline float reciprocal(float value) { return std::abs(value) > 0x1p126F ? 0 : 1 / value; }

inline float widen_half(std::uint32_t bits) {
  return half_to_float(static_cast<std::uint16_t>(bits));
}

inline std::uint32_t pair_halves(float low, float high) {
  return float_to_half(low) | std::uint32_t{float_to_half(high)} << 16;
}

inline std::uint32_t pair_bfloats(float low, float high) {
  return float_to_bfloat(low) | std::uint32_t{float_to_bfloat(high)} << 16;
}

template <class T>
T load(const void* from) {
  emulation::check_access(from, alignof(T));
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void store(void* to, const T& value) {
  emulation::check_access(to, alignof(T));
  std::memcpy(to, &value, sizeof value);
}

/// Threads take turns only where they wait for each other.
inline void raise_atomically(std::int32_t* number, std::int32_t least) {
  if (load<std::int32_t>(number) < least) store(number, least);
}

void prefetch(const std::uint8_t* from, unsigned bytes);
inline void let_next_start() {}
void wait_for_previous();
void fail_on_index();

template <class Kernel>
void launch(const Launch& shape, const typename Kernel::Arguments& arguments) {
  using Shared = typename Kernel::Shared;
  static_assert(sizeof(Shared) <= 227 * 1024);
  if (sizeof(Shared) > usual_shared_bytes && !card_of(0).has_warpgroups)
    throw DeviceError("a block has too much shared memory.");
  if (shape.threads > Kernel::most_threads) throw DeviceError("a block has too many threads.");
  const auto shared = std::make_unique<Shared>();
  // As NaN, so that reading it before writing shows.
  const auto spoil = [&] { std::memset(static_cast<void*>(shared.get()), 0xFF, sizeof(Shared)); };
  emulation::run(shape, spoil, [&] { Kernel::run(arguments, *shared); });
}

}  // namespace packmul::cuda
