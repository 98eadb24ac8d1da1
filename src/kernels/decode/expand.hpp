#pragma once

// Codebook and base-3 formats borrow the kernels of plain codes: each span is first expanded, in
// the cache, to a record of one byte a code.

#include "kernels/decode/base_three.hpp"
#include "kernels/decode/codebook.hpp"
#if PACKMUL_HAS_VBMI
#include "kernels/decode/codebook_permuted.hpp"
#endif

namespace packmul::PACKMUL_ISA {

template <Layout L>
inline constexpr bool needs_expanding =
    L.family == Family::BaseThree || L.family == Family::Codebook;

template <Layout L>
inline constexpr Layout expanded{
    .block = L.block,
    .group = L.group,
    .code_bits = 8,
    .code_zero = zero_code<L>,
    .code_count = highest_code<L> + 1,
    .scale_divisor = L.scale_divisor,
    .sub_bits = L.sub_bits > 0 ? 8 : 0,
};

/// Calls `body.operator()<Step>()` with the quickest kind of step that the processor can run.
template <Layout L, class Body>
PACKMUL_INLINE void with_codebook_step([[maybe_unused]] const Task& task, Body body) {
#if PACKMUL_HAS_VBMI
  if (task.use_vbmi) return body.template operator()<PermutedStep<L>>();
#endif
  body.template operator()<CodebookStep<L>>();
}

/// Opens a span's steps, and writes the scales and sub-scales of its expanded record to `head`.
template <Layout L, class Step>
PACKMUL_INLINE void open_steps(const std::uint8_t* __restrict span, Step* __restrict steps,
                               std::uint8_t* __restrict head) {
  Step::look_up_span(span, steps);
  __builtin_memcpy(head, span, half_line_bytes);
  Words quad{};
  PACKMUL_UNROLL
  for (int step = 0; step < span_steps; ++step) {
    Words subs[step_groups<L>];
    steps[step].open(span, step, subs);
    PACKMUL_UNROLL
    for (int i = 0; i < step_groups<L>; ++i) {
      const int group = step * step_groups<L> + i;
      quad = group % 4 == 0 ? subs[i] : quad | (subs[i] << (group % 4 * 8));
      if (group % 4 < 3) continue;
      write_line(head + geometry<expanded<L>>.subs_at + group / 4 * line_bytes,
                 quad + quad + each_byte);
    }
  }
}

/// Half a line in front puts the codes on whole lines.
template <Layout L>
struct alignas(line_bytes) ExpandedSpan {
  std::uint8_t padding[half_line_bytes];
  std::uint8_t bytes[span_bytes<expanded<L>>];

  [[gnu::noinline]] void fill(const Task& task, const std::uint8_t* __restrict span) {
    std::uint8_t* quads = bytes + geometry<expanded<L>>.steps_at;
    if constexpr (L.family == Family::BaseThree) {
      prefetch<span_bytes<L>>(span, span_bytes<L>);
      __builtin_memcpy(bytes, span, half_line_bytes);
      for_each_base_three_quad(
          span, [&](std::ptrdiff_t quad, int /*digit*/, const Words& codes)
                    PACKMUL_INLINE_LAMBDA { write_line(quads + quad * line_bytes, codes); });
    } else {
      with_codebook_step<L>(task, [&]<class Step>() PACKMUL_INLINE_LAMBDA {
        Step steps[span_steps];
        open_steps<L>(span, steps, bytes);
#pragma GCC unroll 1
        for (int step = 0; step < span_steps; ++step, quads += step_quads * line_bytes) {
          prefetch_step<L, false>(span, step);
          typename Step::Reader reader(steps[step]);
          PACKMUL_UNROLL
          for (int quad = 0; quad < step_quads; ++quad)
            write_line(quads + quad * line_bytes, reader.quad(quad));
        }
      });
    }
  }
};

/// Runs a kernel for `expanded<L>` span by span. A span of one row of activations has `RowBytes`.
template <Layout L, Product Multiply, std::size_t RowBytes>
void multiply_expanded(const Task& task) {
  ExpandedSpan<L> spans[task_tiles];
  const std::int64_t count = span_count(task.steps);
  Task part = task;
  part.tiles = spans[0].bytes;
  part.tile_stride = sizeof spans[0];
  part.steps = span_steps;
  for (std::int64_t span = 0; span < count; ++span) {
    for (int tile = 0; tile < task.tile_count; ++tile) {
      spans[tile].fill(task, span_at<L>(task, tile, span));
      // Where a task's tiles are neighbours, the next task's do not follow their ends.
      if (stream_tiles == 1 && span == count - 1)
        prefetch<span_bytes<L>>(span_at<L>(task, tile, 0), task_tiles * task.tile_stride);
    }
    part.columns_before = span == 0 ? task.columns_before : 0;
    part.columns_after = span == count - 1 ? task.columns_after : 0;
    part.first_column = task.first_column + static_cast<std::int32_t>(span * span_columns);
    part.activations =
        static_cast<const std::uint8_t*>(task.activations) + span * task.rows * RowBytes;
    if (task.panel_noise != nullptr) part.panel_noise = task.panel_noise + span;
    Multiply(part);
  }
}

/// The exact weights of one column of a span, in any format of codes.
template <Layout L>
PACKMUL_INLINE Floats read_column(Span<L> span, int column) {
  const int step = column / step_columns;
  const int quad = column / 4 % step_quads;
  if constexpr (L.family == Family::BaseThree) {
    const Floats code = byte_to_floats(base_three_quad(span, column / 4), column);
    return (code - float{L.code_zero}) * read_scale<L>(span, 0);
  } else if constexpr (L.family == Family::Codebook) {
    CodebookStep<L> open;
    Words subs[step_groups<L>];
    open.open(span, step, subs);
    const Words& sub = subs[column / L.group % step_groups<L>];
    const Floats code =
        byte_to_floats(open.codes(open.template entries_from<1>(quad).entries[0], quad), column);
    return (code - float{zero_code<L>}) * each<to_floats>(sub + sub + 1U) * read_scale<L>(span, 0);
  } else if constexpr (has_small_floats<L>) {
    const std::uint8_t* lines = step_at<L>(span, step);
    std::uint8_t bytes[line_bytes];
    write_line(bytes,
               L.code_bits == 6 ? widen_six_bits<L>(lines, quad) : read_codes<L>(lines, quad));
    return read_small_floats<L>(bytes + column % 4 * tile_rows) *
           read_affine<L>(span, column / group_columns<L>).scale;
  } else {
    const Affine group = read_affine<L>(span, column / group_columns<L>);
    const Words codes = read_codes<L>(step_at<L>(span, step), quad);
    return value_in_quad<L>(codes >> (column % 4 * 8), 0, group);
  }
}

}  // namespace packmul::PACKMUL_ISA
