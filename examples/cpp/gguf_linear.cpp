// Opens a GGUF, and multiplies a row by one of its weights without expanding that.
//
//   gguf_linear FILE TENSOR

#include <cmath>
#include <iostream>
#include <numeric>
#include <packmul/packmul.hpp>
#include <vector>

int main(int count, char** arguments) try {
  if (count != 3) {
    std::cerr << "usage: gguf_linear FILE TENSOR, such as model.gguf blk.0.attn_q.weight\n";
    return 2;
  }
  const packmul::gguf::Reader reader(arguments[1]);
  const packmul::Weight weight = reader.weight(arguments[2]);
  const std::int64_t outputs = weight.rows();
  const std::int64_t inputs = weight.columns();

  const std::vector<float> ones(inputs, 1.0F);
  std::vector<float> y(outputs);
  packmul::linear({ones.data(), 1, inputs}, weight, {y.data(), 1, outputs});

  // Each output is then the sum of a row.
  std::vector<float> row(inputs);
  weight.slice_rows(0, 1).dequantize({row.data(), 1, inputs});
  const float sum = std::accumulate(row.begin(), row.end(), 0.0F);
  const float norm = std::sqrt(std::inner_product(row.begin(), row.end(), row.begin(), 0.0F));
  std::cout << outputs << " x " << inputs << " in " << weight.format().name()
            << ". The first output is " << y[0] << ", and the first row sums to " << sum << ".\n";
  return std::abs(y[0] - sum) <= 0.02F * norm ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
