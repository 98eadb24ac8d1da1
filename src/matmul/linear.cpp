#include "packmul/linear.hpp"

#include "matmul/product.hpp"

namespace packmul {

void linear(ConstMatrix x, const Weight& weight, Matrix y, const LinearOptions& options,
            const Executor& executor) {
  check_sizes("linear", x, weight, false, y, options);
  multiply_forward(x, weight, y, options, executor);
}

void transposed_linear(ConstMatrix x, const Weight& weight, Matrix y, const LinearOptions& options,
                       const Executor& executor) {
  check_sizes("transposed_linear", x, weight, true, y, options);
  multiply_transposed(x, weight, y, options, executor);
}

}  // namespace packmul
