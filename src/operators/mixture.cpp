// A thread takes an expert's rows through its whole MLP, so they stay in its cache.

#include "operators/mixture.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "kernels/operators/interface.hpp"
#include "matmul/product.hpp"
#include "matmul/routes.hpp"
#include "runtime/arithmetic.hpp"
#include "runtime/nested.hpp"
#include "runtime/parallel.hpp"
#include "runtime/scratch.hpp"

namespace packmul {
namespace {

const float* row_of(const ConstMatrix& matrix, std::int64_t row) {
  return static_cast<const float*>(matrix.data) + row * matrix.row_stride;
}

float* row_of(const Matrix& matrix, std::int64_t row) {
  return static_cast<float*>(address_of(matrix, row, 0));
}

/// Picks a row's experts, and gives each its share of the result.
void route(std::span<const float> logits, const Mixture& mixture, std::int64_t* experts,
           float* shares) {
  // NaN is chosen first, so that it shows in the result.
  const auto beats = [&](std::int64_t one, std::int64_t other) {
    return logits[one] > logits[other] || std::isnan(logits[one]);
  };
  int found = 0;
  for (std::int64_t expert = 0; expert < std::ssize(logits); ++expert) {
    if (found == mixture.chosen && !beats(expert, experts[found - 1])) continue;
    found = std::min(found + 1, mixture.chosen);
    int place = found - 1;
    for (; place > 0 && beats(expert, experts[place - 1]); --place)
      experts[place] = experts[place - 1];
    experts[place] = expert;
  }
  const auto weight_of = [largest = logits[experts[0]]](float it) {
    return std::exp(it - largest);
  };
  for (int i = 0; i < found; ++i) shares[i] = weight_of(logits[experts[i]]);
  const float sum = mixture.renormalizes ? std::accumulate(shares, shares + found, 0.0F)
                                         : std::transform_reduce(logits.begin(), logits.end(), 0.0F,
                                                                 std::plus(), weight_of);
  for (int i = 0; i < found; ++i) shares[i] /= sum;
}

void run_expert(const ConstMatrix& x, const Mixture& mixture, const Routes::Group& group,
                const Matrix& y, const LinearOptions& options, const Executor& executor) {
  const std::int64_t rows = std::ssize(group.rows);
  const std::int64_t hidden = mixture.down.columns();
  thread_local Scratch scratch;
  const Matrix inputs{scratch.take<float>(rows * (x.columns + 2 * hidden)), rows, x.columns};
  const Matrix both{row_of(inputs, rows), rows, 2 * hidden};
  for (std::int64_t i = 0; i < rows; ++i)
    std::copy_n(row_of(x, group.rows[i] / mixture.chosen), x.columns, row_of(inputs, i));
  multiply_forward(as_input(inputs), mixture.gate_up.expert(group.expert), both, options, executor);
  parallel_for(executor, rows, hidden, [&](std::int64_t i) {
    float* gate = row_of(both, i);
    options.backend.kernels().operators->activate(mixture.activation, gate, gate + hidden, gate,
                                                  hidden);
  });
  multiply_forward(as_input(columns_of(both, 0, hidden)), mixture.down.expert(group.expert), y,
                   options, executor);
}

}  // namespace

void check_mixture(std::int64_t width, std::int64_t logits, const Mixture& mixture) {
  const auto& [gate_up, down, chosen, renormalizes, activation] = mixture;
  if (gate_up.experts() != logits || down.experts() != logits) {
    fail("mixture: ", logits, " logits need stacks of as many experts, not of ", gate_up.experts(),
         " and ", down.experts(), ".");
  }
  if (gate_up.columns() != width || gate_up.rows() != 2 * down.columns() || down.rows() < 1) {
    fail("mixture: experts of ", gate_up.rows(), " x ", gate_up.columns(), " and ", down.rows(),
         " x ", down.columns(), " are no gated MLP for rows of ", width, ".");
  }
  if (chosen < 1 || chosen > logits)
    fail("mixture: it cannot choose ", chosen, " of ", logits, " experts.");
}

void run_mixture(const ConstMatrix& x, const ConstMatrix& logits, const Mixture& mixture,
                 const Matrix& y, const LinearOptions& options, const Executor& executor) {
  const std::int64_t chosen = mixture.chosen;
  const std::int64_t count = x.rows * chosen;
  std::vector<std::int64_t> experts(count);
  std::vector<float> shares(count);
  parallel_for(executor, x.rows, 10 * logits.columns, [&](std::int64_t row) {
    route({row_of(logits, row), static_cast<std::size_t>(logits.columns)}, mixture,
          &experts[row * chosen], &shares[row * chosen]);
  });

  // Each expert's results lie together, and `places` finds a row's among them.
  const Routes routes(experts, logits.columns);
  std::vector<std::int64_t> places(count);
  std::int64_t next = 0;
  for (const Routes::Group& group : routes.groups()) {
    for (const std::int64_t row : group.rows) places[row] = next++;
  }
  thread_local Scratch scratch;
  const Matrix results{scratch.take<float>(count * y.columns), count, y.columns};
  const std::int64_t groups = std::ssize(routes.groups());
  nested_for(executor, groups, product_cycles(count + 2 * groups, mixture.gate_up),
             [&](std::int64_t i, const Executor& team) {
               const Routes::Group& group = routes.groups()[i];
               const Matrix own = rows_of(results, places[group.rows[0]], std::ssize(group.rows));
               run_expert(x, mixture, group, own, options, team);
             });

  parallel_for(executor, x.rows, chosen * y.columns / 4, [&](std::int64_t row) {
    float* sums = row_of(y, row);
    for (std::int64_t i = row * chosen; i < (row + 1) * chosen; ++i) {
      options.backend.kernels().operators->add_scaled(i > row * chosen ? sums : nullptr,
                                                      row_of(results, places[i]), shares[i], sums,
                                                      y.columns);
    }
  });
}

}  // namespace packmul
