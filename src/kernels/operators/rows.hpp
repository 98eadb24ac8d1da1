#pragma once

// Operators on one row of float32, of any size.

#include "kernels/operators/interface.hpp"
#include "kernels/operators/math.hpp"

namespace packmul::PACKMUL_ISA {

/// Loads and stores the vector at some place of any row. The last may be cut short.
template <bool Whole>
struct RowPlace {
  std::int64_t first;
  int count;

  PACKMUL_INLINE F32 operator()(const float* row, float beyond = 0) const {
    if constexpr (Whole) return read<F32>(row + first);
    F32 values = splat(beyond);
    for (int i = 0; i < count; ++i) values[i] = row[first + i];
    return values;
  }

  PACKMUL_INLINE void store(float* row, F32 values) const {
    if constexpr (Whole) return write(row + first, values);
    for (int i = 0; i < count; ++i) row[first + i] = values[i];
  }
};

template <class Body>
PACKMUL_INLINE void for_vectors(std::int64_t size, Body body) {
  std::int64_t first = 0;
  for (; first + lanes <= size; first += lanes) body(RowPlace<true>{first, lanes});
  if (first < size) body(RowPlace<false>{first, static_cast<int>(size - first)});
}

PACKMUL_INLINE float mean_of(F32 sums, std::int64_t size) {
  Floats line{};
  line.part[0] = sums;
  return sum_of_lanes(line) / static_cast<float>(size);
}

inline void normalize(const NormTask& given) {
  const NormTask task = given;  // stores could otherwise change it
  float mean = 0;
  if (task.centers) {
    F32 sums{};
    for_vectors(task.size, [&](auto at) PACKMUL_INLINE_LAMBDA { sums += at(task.x); });
    mean = mean_of(sums, task.size);
  }
  F32 squares{};
  for_vectors(task.size, [&](auto at) PACKMUL_INLINE_LAMBDA {
    const F32 centered = at(task.x, mean) - mean;
    squares += centered * centered;
  });
  const float gain = 1 / __builtin_sqrtf(mean_of(squares, task.size) + task.epsilon);
  for_vectors(task.size, [&](auto at) PACKMUL_INLINE_LAMBDA {
    const F32 scaled = (at(task.x) - mean) * gain * (at(task.weight) + task.offset);
    at.store(task.y, task.bias != nullptr ? scaled + at(task.bias) : scaled);
  });
}

template <Activation Kind>
PACKMUL_INLINE F32 activated(F32 x) {
  if constexpr (Kind == Activation::Silu) return x * sigmoid(x);
  if constexpr (Kind == Activation::Gelu) {
    const F32 size = smaller(opaque(12), magnitude(x));
    const F32 tail = normal_tail(size) * size;
    return larger(opaque(0), x) - tail;
  }
  if constexpr (Kind == Activation::GeluTanh)
    return x * sigmoid(1.59576912161F * x * multiply_add(x * x, splat(0.044715F), splat(1.0F)));
  if constexpr (Kind == Activation::Relu) return larger(F32{}, x);
  if constexpr (Kind == Activation::Sigmoid) return sigmoid(x);
  if constexpr (Kind == Activation::QuickGelu) return x * sigmoid(1.702F * x);
  if constexpr (Kind == Activation::Identity) return x;
}

template <Activation Kind>
void activate_as(const float* x, const float* factor, float* y, std::int64_t size) {
  for_vectors(size, [=](auto at) PACKMUL_INLINE_LAMBDA {
    const F32 values = activated<Kind>(at(x));
    at.store(y, factor != nullptr ? values * at(factor) : values);
  });
}

inline void activate(Activation kind, const float* x, const float* factor, float* y,
                     std::int64_t size) {
  using enum Activation;
  constexpr decltype(&activate_as<Silu>) kernels[]{
      activate_as<Silu>,    activate_as<Gelu>,      activate_as<GeluTanh>, activate_as<Relu>,
      activate_as<Sigmoid>, activate_as<QuickGelu>, activate_as<Identity>};
  kernels[static_cast<int>(kind)](x, factor, y, size);
}

inline void add_scaled_row(const float* a, const float* b, float scale, float* y,
                           std::int64_t size) {
  for_vectors(size, [=](auto at) PACKMUL_INLINE_LAMBDA {
    at.store(y, multiply_add(at(b), splat(scale), a != nullptr ? at(a) : F32{}));
  });
}

inline float largest_of(const float* x, std::int64_t size) {
  Floats peaks = filled(splat(-__builtin_inff()));
  I32 has_nan{};
  for_vectors(size, [&](auto at) PACKMUL_INLINE_LAMBDA {
    const F32 values = at(x, -__builtin_inff());
    peaks.part[0] = larger(values, peaks.part[0]);
    has_nan |= as<I32>(magnitude(values)) > 0x7F800000;
  });
  for (int i = 0; i < lanes; ++i) {
    if (has_nan[i] != 0) return __builtin_nanf("");
  }
  return largest_lane(peaks);
}

inline void rotate(float* head, const float* cosines, const float* sines, int pairs,
                   RotaryPairs kind) {
  if (kind == RotaryPairs::Neighbours) {
    for (std::ptrdiff_t i = 0; i < pairs; ++i) {
      const float first = head[2 * i];
      const float second = head[2 * i + 1];
      head[2 * i] = first * cosines[i] - second * sines[i];
      head[2 * i + 1] = second * cosines[i] + first * sines[i];
    }
    return;
  }
  for_vectors(pairs, [=](auto at) PACKMUL_INLINE_LAMBDA {
    const F32 first = at(head);
    const F32 second = at(head + pairs);
    at.store(head, first * at(cosines) - second * at(sines));
    at.store(head + pairs, second * at(cosines) + first * at(sines));
  });
}

}  // namespace packmul::PACKMUL_ISA
