#include "program/products.hpp"

#include "matmul/product.hpp"

namespace packmul {
namespace {

class GatedRows final : public RowSource {
 public:
  GatedRows(const Gate& gate, const Frame& frame) : gate_(gate), frame_(frame) {}

  void read(std::int64_t row, float* values) const override { gate_.compute(frame_, row, values); }

 private:
  const Gate& gate_;
  const Frame& frame_;
};

}  // namespace

void Products::run(Frame& frame, const Executor& executor) const {
  if (weights.size() == 1) {
    LinearOptions options = frame.options;
    options.bias = biases[0];
    const Matrix y = frame.matrix(outputs[0]);
    if (!gate) return multiply_forward(as_input(frame.matrix(x)), weights[0], y, options, executor);
    const GatedRows rows(*gate, frame);
    // The product still prefetches the matrix that it is given.
    return multiply_forward(as_input(frame.matrix(gate->x)), weights[0], y, options, executor, {},
                            {.source = &rows});
  }
  std::vector<Epilogue> epilogues;
  epilogues.reserve(outputs.size());
  for (std::size_t i = 0; i < outputs.size(); ++i)
    epilogues.push_back({frame.matrix(outputs[i]), biases[i]});
  PreparedInput& input = frame.prepared_for(weights);
  input.prepare(as_input(frame.matrix(x)), executor);
  input.multiply(epilogues, executor);
}

}  // namespace packmul
