// Each operator of a program: what it takes, and how it runs on a frame.

#include <algorithm>
#include <map>
#include <utility>

#include "matmul/delta.hpp"
#include "operators/attention.hpp"
#include "operators/mixture.hpp"
#include "operators/rows.hpp"
#include "program/frame.hpp"
#include "runtime/memory.hpp"
#include "runtime/message.hpp"
#include "weight/additions.hpp"

namespace packmul {
namespace {

/// The packed weights that take one node.
struct Products {
  std::size_t operator_index = 0;
  std::vector<Weight> weights;
  std::vector<std::optional<ConstVector>> biases;
  std::vector<Node> outputs;

  void run(Node x, Frame& frame, const Executor& executor) const {
    if (weights.size() == 1) {
      LinearOptions options = frame.options;
      options.bias = biases[0];
      return linear(as_input(frame.matrix(x)), weights[0], frame.matrix(outputs[0]), options,
                    executor);
    }
    std::vector<Epilogue> epilogues;
    epilogues.reserve(outputs.size());
    for (std::size_t i = 0; i < outputs.size(); ++i)
      epilogues.push_back({frame.matrix(outputs[i]), biases[i]});
    PreparedInput& input = frame.prepared_for(weights);
    input.prepare(as_input(frame.matrix(x)), executor);
    input.multiply(epilogues, executor);
  }
};

void check_product(Node x, std::int64_t rows, std::int64_t columns,
                   const std::optional<ConstVector>& bias) {
  if (columns != x.width)
    fail("linear: a ", rows, " x ", columns, " weight cannot take rows of ", x.width, " values.");
  if (bias && bias->size != rows)
    fail("linear: the bias has ", bias->size, " values, but the weight has ", rows, " rows.");
}

void check_width(const char* operation, Node node, std::int64_t width) {
  if (node.width != width)
    fail(operation, ": it needs rows of ", width, " values here, not of ", node.width, ".");
}

void check_runs(const char* operation, Node node, std::int64_t size) {
  if (size < 1 || node.width % size != 0)
    fail(operation, ": rows of ", node.width, " values do not divide into runs of ", size, ".");
}

/// An empty cache for such keys and values.
KvCache cache_for(const char* operation, Node keys, Node values, int head_size) {
  check_runs(operation, keys, head_size);
  check_width(operation, values, keys.width);
  return {static_cast<int>(keys.width / head_size), head_size};
}

void append_to(KvCache& cache, const Frame& frame, const Segment& it, Node keys, Node values,
               const Executor& executor) {
  cache.append(as_input(rows_of(frame.matrix(keys), it.first_row, it.rows)),
               as_input(rows_of(frame.matrix(values), it.first_row, it.rows)), executor);
}

}  // namespace

class ProgramBuilder::State {
 public:
  Node new_node(std::int64_t width) {
    if (width < 1 || width > max_dimension)
      fail("program: a row must have 1 to ", max_dimension, " values, not ", width, ".");
    widths_.push_back(width);
    return {nodes() - 1, width};
  }

  void check(Node node) const {
    if (node.index < 0 || node.index >= nodes() || widths_[node.index] != node.width)
      fail("program: a node does not come from this builder.");
  }

  /// `body(frame, row, result)` fills one row of a result, by default as wide as the first input.
  template <class Body>
  Node add_on_row(std::vector<Node> inputs, const Body& body, std::int64_t width = 0) {
    if (width == 0) width = inputs[0].width;
    Operator& it = add(std::move(inputs), width);
    it.on_row = [body, y = it.outputs[0]](const Frame& frame, std::int64_t row) {
      body(frame, row, frame.at(y, row));
    };
    return it.outputs[0];
  }

  /// `body(frame, result, executor)`.
  template <class Body>
  Node add_on_all_rows(std::vector<Node> inputs, std::int64_t width, const Body& body) {
    Operator& it = add(std::move(inputs), width);
    it.on_all_rows = [body, y = it.outputs[0]](Frame& frame, const Executor& executor) {
      body(frame, frame.matrix(y), executor);
    };
    return it.outputs[0];
  }

  /// `prepare(frame, segment's index, executor)` gives the cache and the mask that it attends to.
  template <class Prepare>
  Node add_attention(std::vector<Node> inputs, const KvCache& like, const AttentionOptions& options,
                     const Prepare& prepare) {
    const Node queries = inputs[0];
    check_attention(queries.width, like, options);
    const auto run = [=, index = plan.operators.size()](Frame& frame, const Matrix& y,
                                                        const Executor& executor) {
      std::vector<Queries> sequences;
      sequences.reserve(frame.segments.size());
      for (const auto& [sequence, first, rows, outputs] : frame.segments) {
        const auto [cache, mask] = prepare(frame, sequences.size(), executor);
        const std::int64_t skipped = frame.is_last_attention(index) ? rows - outputs : 0;
        sequences.push_back(
            {*cache, as_input(rows_of(frame.matrix(queries), first + skipped, rows - skipped)),
             rows_of(y, first + skipped, rows - skipped),
             mask.first(mask.empty() ? 0 : cache->tokens())});
      }
      packmul::attention(sequences, options, executor);
    };
    return add_on_all_rows(std::move(inputs), queries.width, run);
  }

  [[nodiscard]] int nodes() const { return static_cast<int>(widths_.size()); }

  Plan plan;
  std::map<int, std::shared_ptr<Products>> products;  // by their input

 private:
  Operator& add(std::vector<Node> inputs, std::int64_t width) {
    for (const Node& node : inputs) check(node);
    return plan.operators.emplace_back(Operator{std::move(inputs), {new_node(width)}});
  }

  std::vector<std::int64_t> widths_;
};

ProgramBuilder::ProgramBuilder() : state_(std::make_unique<State>()) {}
ProgramBuilder::ProgramBuilder(ProgramBuilder&& other) noexcept = default;
ProgramBuilder& ProgramBuilder::operator=(ProgramBuilder&& other) noexcept = default;
ProgramBuilder::~ProgramBuilder() = default;

Node ProgramBuilder::input(std::int64_t width) {
  return state_->plan.inputs.emplace_back(state_->new_node(width));
}

Node ProgramBuilder::linear(Node x, const Weight& weight, std::optional<ConstVector> bias) {
  state_->check(x);
  check_is_matrix("linear", weight);
  check_product(x, weight.rows(), weight.columns(), bias);
  const Node y = state_->new_node(weight.rows());
  std::vector<Operator>& operators = state_->plan.operators;
  std::shared_ptr<Products>& products = state_->products[x.index];
  if (!products) {
    products = std::make_shared<Products>();
    products->operator_index = operators.size();
    operators.push_back({{x}, {}, nullptr, [x, products](Frame& frame, const Executor& executor) {
                           products->run(x, frame, executor);
                         }});
  }
  products->weights.push_back(weight);
  products->biases.push_back(bias);
  products->outputs.push_back(y);
  Operator& it = operators[products->operator_index];
  it.outputs.push_back(y);
  it.weights.push_back(weight);
  it.constants = {bytes_of(*products), as_bytes(std::span(products->weights)),
                  as_bytes(std::span(products->biases)), as_bytes(std::span(products->outputs))};
  return y;
}

Node ProgramBuilder::linear(Node x, ConstMatrix weight, std::optional<ConstVector> bias) {
  check_product(x, weight.rows, weight.columns, bias);
  return state_->add_on_all_rows(
      {x}, weight.rows, [=](const Frame& frame, const Matrix& y, const Executor& executor) {
        const std::vector<float> sums =
            multiply_delta(as_input(frame.matrix(x)), weight, frame.kernels, executor);
        thread_local Scratch scratch;
        const float* added = bias ? as_floats(frame.kernels, *bias, scratch) : nullptr;
        for (std::int64_t row = 0; row < y.rows; ++row) {
          frame.operators.add_scaled(added, &sums[row * y.columns], 1,
                                     static_cast<float*>(address_of(y, row, 0)), y.columns);
        }
      });
}

Node ProgramBuilder::mixture(Node x, Node logits, const Mixture& mixture) {
  check_mixture(x.width, logits.width, mixture);
  return state_->add_on_all_rows(
      {x, logits}, mixture.down.rows(),
      [=](const Frame& frame, const Matrix& y, const Executor& executor) {
        run_mixture(as_input(frame.matrix(x)), as_input(frame.matrix(logits)), mixture, y,
                    frame.options, executor);
      });
}

Node ProgramBuilder::norm(Node x, const Norm& norm) {
  const std::int64_t size = norm.weight.size;
  check_runs("norm", x, size);
  if (norm.bias && norm.bias->size != size)
    fail("norm: the bias has ", norm.bias->size, " values, and the weight ", size, ".");
  const Node result = state_->add_on_row({x}, [=](const Frame& frame, std::int64_t row, float* y) {
    thread_local Scratch weights;
    thread_local Scratch biases;
    const float* weight = as_floats(frame.kernels, norm.weight, weights);
    const float* bias = norm.bias ? as_floats(frame.kernels, *norm.bias, biases) : nullptr;
    for (std::int64_t first = 0; first < x.width; first += size) {
      frame.operators.norm({frame.at(x, row) + first, y + first, size, weight, bias, norm.epsilon,
                            norm.offset, norm.centers});
    }
  });
  for (const ConstVector& it : {norm.weight, norm.bias.value_or(ConstVector{})}) {
    const std::size_t bytes = it.stride == 1 ? it.size * size_of(it.type) : 0;
    state_->plan.operators.back().constants.emplace_back(static_cast<const std::byte*>(it.data),
                                                         bytes);
  }
  return result;
}

Node ProgramBuilder::activate(Node x, Activation activation, std::optional<Node> factor) {
  check_width("activate", factor.value_or(x), x.width);
  return state_->add_on_row(
      {x, factor.value_or(x)}, [=](const Frame& frame, std::int64_t row, float* y) {
        frame.operators.activate(activation, frame.at(x, row),
                                 factor ? frame.at(*factor, row) : nullptr, y, x.width);
      });
}

Node ProgramBuilder::add(Node a, Node b, float scale) {
  check_width("add", b, a.width);
  return state_->add_on_row({a, b}, [=](const Frame& frame, std::int64_t row, float* y) {
    frame.operators.add_scaled(frame.at(a, row), frame.at(b, row), scale, y, a.width);
  });
}

Node ProgramBuilder::scale_rows(Node x, Node factor) {
  check_width("scale_rows", factor, 1);
  return state_->add_on_row({x, factor}, [=](const Frame& frame, std::int64_t row, float* y) {
    frame.operators.add_scaled(nullptr, frame.at(x, row), *frame.at(factor, row), y, x.width);
  });
}

Node ProgramBuilder::scale_columns(Node x, ConstVector factors) {
  check_width("scale_columns", x, factors.size);
  return state_->add_on_row({x}, [=](const Frame& frame, std::int64_t row, float* y) {
    thread_local Scratch scratch;
    frame.operators.activate(Activation::Identity, frame.at(x, row),
                             as_floats(frame.kernels, factors, scratch), y, x.width);
  });
}

Node ProgramBuilder::concatenate(Node a, Node b) {
  const auto copy = [=](const Frame& frame, std::int64_t row, float* y) {
    std::copy_n(frame.at(b, row), b.width, std::copy_n(frame.at(a, row), a.width, y));
  };
  return state_->add_on_row({a, b}, copy, a.width + b.width);
}

Node ProgramBuilder::rotary(Node x, int head_size, Node cosines, Node sines, RotaryPairs pairs) {
  check_runs("rotary", x, head_size);
  check_width("rotary", sines, cosines.width);
  if (2 * cosines.width > head_size)
    fail("rotary: a head of ", head_size, " values has no ", cosines.width, " pairs.");
  return state_->add_on_row(
      {x, cosines, sines}, [=](const Frame& frame, std::int64_t row, float* y) {
        if (y != frame.at(x, row)) std::copy_n(frame.at(x, row), x.width, y);
        for (std::int64_t first = 0; first < x.width; first += head_size) {
          frame.operators.rotate(y + first, frame.at(cosines, row), frame.at(sines, row),
                                 static_cast<int>(cosines.width), pairs);
        }
      });
}

Node ProgramBuilder::attention(Node queries, Node keys, Node values, int head_size,
                               const AttentionOptions& options) {
  const KvCache like = cache_for("attention", keys, values, head_size);
  const int heads = like.heads();
  Plan& plan = state_->plan;
  const auto prepare = [=, index = plan.caches.size(), is_causal = options.is_causal](
                           Frame& frame, std::size_t segment, const Executor& executor) {
    const Segment& it = frame.segments[segment];
    KvCache& cache =
        is_causal ? *it.sequence->caches[index] : frame.passing_cache(segment, heads, head_size);
    append_to(cache, frame, it, keys, values, executor);
    return std::pair(&cache, it.sequence->mask);
  };
  const Node y = state_->add_attention({queries, keys, values}, like, options, prepare);
  plan.operators.back().attends = true;
  plan.operators.back().takes_whole_sequences = !options.is_causal;
  if (options.is_causal) plan.caches.push_back({heads, head_size, false});
  return y;
}

void ProgramBuilder::append(Node keys, Node values, int head_size) {
  for (const Node& node : {keys, values}) state_->check(node);
  const int heads = cache_for("append", keys, values, head_size).heads();
  Plan& plan = state_->plan;
  const auto run = [=, index = plan.caches.size()](Frame& frame, const Executor& executor) {
    for (const Segment& it : frame.segments)
      append_to(*it.sequence->caches[index], frame, it, keys, values, executor);
  };
  plan.operators.push_back(
      {.inputs = {keys, values}, .outputs = {}, .on_all_rows = run, .attends = true});
  plan.caches.push_back({heads, head_size, false});
}

Node ProgramBuilder::cross_attention(Node queries, int heads, int head_size,
                                     std::optional<float> scale) {
  Plan& plan = state_->plan;
  const auto prepare = [index = plan.caches.size()](Frame& frame, std::size_t segment,
                                                    const Executor& /*executor*/) {
    const Sequence& it = *frame.segments[segment].sequence;
    return std::pair(it.caches[index], it.cross_mask);
  };
  const Node y = state_->add_attention({queries}, KvCache(heads, head_size),
                                       {.scale = scale, .is_causal = false}, prepare);
  plan.caches.push_back({heads, head_size, true});
  return y;
}

Program ProgramBuilder::finish(Node output) {
  state_->check(output);
  const std::unique_ptr<State> state = std::exchange(state_, std::make_unique<State>());
  state->plan.output = output;
  plan_buffers(state->plan, state->nodes());
  return Program(std::make_shared<const Plan>(std::move(state->plan)));
}

}  // namespace packmul
