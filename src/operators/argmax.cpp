#include <algorithm>
#include <cmath>
#include <span>

#include "kernels/operators/interface.hpp"
#include "operators/rows.hpp"
#include "packmul/operators.hpp"
#include "runtime/message.hpp"

namespace packmul {

std::vector<std::int64_t> argmax(ConstMatrix logits, Backend backend) {
  if (logits.rows < 0 || logits.columns < 1)
    fail("argmax: a ", logits.rows, " x ", logits.columns, " matrix has no largest values.");
  // Only the best run is searched one value at a time.
  constexpr std::int64_t run_columns = 1024;
  const BackendKernels& kernels = backend.kernels();
  std::vector<std::int64_t> columns(logits.rows);
  for (std::int64_t row = 0; row < logits.rows; ++row) {
    const auto run_at = [&](std::int64_t first) {
      thread_local Scratch scratch;
      const std::int64_t count = std::min(run_columns, logits.columns - first);
      return std::span(as_floats(kernels, part_of_row(logits, row, first, count), scratch), count);
    };
    float best = -INFINITY;
    for (std::int64_t first = 0; first < logits.columns && !std::isnan(best);
         first += run_columns) {
      const auto run = run_at(first);
      if (const float peak = kernels.operators->largest(run.data(), std::ssize(run));
          !(peak <= best)) {
        best = peak;
        columns[row] = first;
      }
    }
    const auto run = run_at(columns[row]);
    const auto is_best = [=](float it) { return it == best || std::isnan(it); };
    columns[row] += std::ranges::find_if(run, is_best) - run.begin();
  }
  return columns;
}

}  // namespace packmul
