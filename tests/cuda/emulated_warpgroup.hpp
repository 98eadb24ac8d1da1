#pragma once

// What cuda/warpgroup.hpp offers, on the host. Copies and products happen as late as they may, so
// that a missing wait changes a result.

#include <span>

namespace packmul::cuda {

class Barrier {
 public:
  void open(int arrivals) { *this = {}, arrivals_ = missing_ = arrivals; }
  void arrive();
  void arrive_with_copy(void* to, const void* from, unsigned bytes);
  void wait(unsigned phase);

 private:
  int arrivals_;
  int missing_;
  unsigned phase_;
  unsigned bytes_;
  void* to_;
  const void* from_;
};

namespace emulation {

/// Four sums for each band.
void start_products(std::span<float> sums, const std::uint32_t (&a)[4], const void* b,
                    int band_bytes);
void end_products(int pending);

}  // namespace emulation

void begin_products();

template <int Pending>
void end_products() {
  emulation::end_products(Pending);
}

template <int Bands>
void pin(float (&/*sums*/)[Bands][4]) {}

template <int BandBytes, int Bands>
void start_bfloat_products(float (&sums)[Bands][4], const std::uint32_t (&a)[4], const void* b) {
  emulation::start_products({&sums[0][0], 4 * Bands}, a, b, BandBytes);
}

}  // namespace packmul::cuda
