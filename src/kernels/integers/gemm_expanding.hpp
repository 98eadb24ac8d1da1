#pragma once

// The GEMM of `fast` for codebook and base-3 formats.

#include "kernels/decode/expand.hpp"
#include "kernels/integers/gemm.hpp"

namespace packmul::PACKMUL_ISA {

/// Decodes the codes of one tile as they are needed.
template <Layout L, class Step>
struct LookedUpCodes {
  static constexpr int tiles = 1;
  const std::uint8_t* span;
  const Step* steps;

  [[nodiscard]] PACKMUL_INLINE auto begin(const std::uint8_t* /*head*/, int step) const {
    prefetch_step<L, stream_tiles == 1>(span, step);
    return typename Step::Reader(steps[step]);
  }
};

template <Layout L, class Step>
[[gnu::noinline]] void multiply_one_row_by_codebook(const Task& task) {
  Step steps[span_steps];
  std::uint8_t head[geometry<expanded<L>>.steps_at];
  OpenSpan<expanded<L>> open;
  for (int tile = 0; tile < task.tile_count; ++tile) {
    for (std::int64_t span = 0; span < span_count(task.steps); ++span) {
      const std::uint8_t* bytes = span_at<L>(task, tile, span);
      open_steps<L>(bytes, steps, head);
      open.open(head, span_steps);
      add_span<expanded<L>, 1>(LookedUpCodes<L, Step>{bytes, steps}, &open, span_steps,
                               int8_span(task, span), sums_at(task, 0, tile));
    }
  }
}

/// For a task of one `ExpandedSpan` in each tile.
template <Layout L>
void multiply_expanded_span(const Task& task) {
  if constexpr (has_vnni) {
    if (task.rows >= panel_rows<L>(task) && add_panel<L>(task, 0)) return;
  }
  const auto quads = [&](int tile) {
    return reinterpret_cast<const Words*>(step_at<L>(span_at<L>(task, tile, 0), 0));
  };
  add_unpacked<L>(task, 0, {quads(0), quads(1), quads(2), quads(3)});
}

/// For few rows, multiplying while decoding saves a trip through the cache.
template <Layout L>
void multiply_int8_expanding(const Task& task) {
  static_assert(code_drop<L> == 0);
  if constexpr (L.family == Family::Codebook) {
    if (task.rows == 1) {
      return with_codebook_step<L>(
          task, [&]<class Step>() { multiply_one_row_by_codebook<L, Step>(task); });
    }
  } else if (task.rows <= direct_int8_rows) {
    return multiply_streamed<L>(task);
  }
  multiply_expanded<L, multiply_expanded_span<expanded<L>>, sizeof(Int8Span)>(task);
}

}  // namespace packmul::PACKMUL_ISA
