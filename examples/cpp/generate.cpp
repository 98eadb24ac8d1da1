// Generates from a Llama GGUF. It has no tokenizer, so it takes and prints token ids.
//
//   generate [--seed N] FILE COUNT ID...

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <deque>
#include <iostream>
#include <optional>
#include <packmul/packmul.hpp>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

using packmul::Node;
using packmul::Weight;

/// A GGUF that notes which tensors are used, and keeps the vectors that a program points to.
class File {
 public:
  explicit File(const char* path) : reader_(path) {
    if (get<std::string>("general.architecture") != "llama")
      throw std::runtime_error("This example runs only the architecture llama.");
  }

  template <class T = std::uint32_t>
  T get(const std::string& key, std::optional<T> otherwise = std::nullopt) {
    used_.insert(key);
    const packmul::gguf::Value* value = reader_.metadata().find(key);
    if (value == nullptr && otherwise) return *otherwise;
    if (const T* found = std::get_if<T>(value)) return *found;
    throw std::runtime_error("The key " + key + " is missing or has an unusual type.");
  }

  [[nodiscard]] bool has(const std::string& name) const {
    return reader_.find(name + ".weight") != nullptr;
  }

  Weight weight(const std::string& name) {
    return reader_.weight(*used_.insert(name + ".weight").first);
  }

  const std::vector<float>& floats(const std::string& name) {
    const Weight stored = weight(name);
    std::vector<float>& values = vectors_.emplace_back(stored.columns());
    stored.dequantize({values.data(), 1, stored.columns()});
    return values;
  }

  /// To ignore a bias, a window or a scaling of the positions would give wrong tokens.
  void refuse_the_rest() {
    used_.insert(
        {"llama.context_length", "llama.embedding_length", "llama.feed_forward_length",
         "llama.vocab_size", "llama.attention.head_count_kv",
         "llama.attention.value_length"});  // these change nothing, or the shapes have them
    const auto refuse_if_unused = [&](const std::string& name) {
      if (!used_.contains(name))
        throw std::runtime_error("This example cannot apply " + name + ".");
    };
    for (const auto& tensor : reader_.tensors()) refuse_if_unused(tensor.name);
    for (const auto& [key, value] : reader_.metadata()) {
      if (key.starts_with("llama.")) refuse_if_unused(key);
    }
  }

 private:
  packmul::gguf::Reader reader_;
  std::set<std::string> used_;
  std::deque<std::vector<float>> vectors_;
};

class Llama {
 public:
  explicit Llama(const char* path)
      : file_(path),
        embeddings_(file_.weight("token_embd")),
        head_(file_.has("output") ? file_.weight("output") : embeddings_),
        program_(build()),
        caches_(program_.new_caches()) {
    file_.refuse_the_rest();
  }

  /// Reads more tokens, and picks one to follow them.
  std::int64_t next(const std::vector<std::int64_t>& tokens, const packmul::Sampling& sampling) {
    const std::int64_t rows = std::ssize(tokens);
    const std::int64_t width = embeddings_.columns();
    std::vector<float> x(rows * width);
    embeddings_.dequantize_rows(tokens, {x.data(), rows, width});

    std::vector<float> cosines;
    std::vector<float> sines;
    for (const std::int64_t end = position_ + rows; position_ < end; ++position_) {
      for (const double frequency : frequencies_) {
        cosines.push_back(std::cos(position_ * frequency));
        sines.push_back(std::sin(position_ * frequency));
      }
    }
    const std::int64_t pairs = std::ssize(frequencies_);
    const std::array<packmul::ConstMatrix, 3> inputs{
        {{x.data(), rows, width}, {cosines.data(), rows, pairs}, {sines.data(), rows, pairs}}};

    std::vector<packmul::KvCache*> caches;
    caches.reserve(caches_.size());
    for (packmul::KvCache& cache : caches_) caches.push_back(&cache);
    const packmul::Sequence sequence{.tokens = rows, .caches = caches, .outputs = 1};
    std::vector<float> logits(head_.rows());
    program_.run(inputs, {&sequence, 1}, {logits.data(), 1, head_.rows()});
    return packmul::sample({logits.data(), 1, head_.rows()}, {&sampling, 1})[0];
  }

  std::int64_t end_token() { return file_.get("tokenizer.ggml.eos_token_id", {UINT32_MAX}); }

 private:
  /// The angle by which each pair of a head turns from one token to the next.
  void find_frequencies(std::uint32_t head_size) {
    const std::uint32_t turned = file_.get("llama.rope.dimension_count", {head_size});
    if (turned != head_size || head_size > packmul::max_head_size)
      throw std::runtime_error("This example turns only whole heads of up to 256 values.");
    const double base = file_.get<float>("llama.rope.freq_base", 10000);
    const std::vector<float> divisors =
        file_.has("rope_freqs") ? file_.floats("rope_freqs") : std::vector<float>(turned / 2, 1);
    if (divisors.size() != turned / 2)
      throw std::runtime_error("rope_freqs must have a value for each pair of a head.");
    for (std::size_t i = 0; i < divisors.size(); ++i)
      frequencies_.push_back(std::pow(base, -2.0 * i / turned) / divisors[i]);
  }

  packmul::Program build() {
    const std::uint32_t heads = std::max(1U, file_.get("llama.attention.head_count"));
    const std::uint32_t head_size =
        file_.get("llama.attention.key_length", {embeddings_.columns() / heads});
    const auto epsilon = file_.get<float>("llama.attention.layer_norm_rms_epsilon");
    find_frequencies(head_size);

    packmul::ProgramBuilder builder;
    Node x = builder.input(embeddings_.columns());
    const Node cosines = builder.input(head_size / 2);
    const Node sines = builder.input(head_size / 2);
    const auto linear = [&](Node in, const std::string& name) {
      return builder.linear(in, file_.weight(name));
    };
    const auto norm = [&](Node in, const std::string& name) {
      const std::vector<float>& weight = file_.floats(name);
      return builder.norm(in, {{weight.data(), std::ssize(weight)}, epsilon});
    };
    const auto rotary = [&](Node in) {
      return builder.rotary(in, head_size, cosines, sines, packmul::RotaryPairs::Neighbours);
    };

    for (std::uint32_t i = 0; i < file_.get("llama.block_count"); ++i) {
      const std::string layer = "blk." + std::to_string(i) + ".";
      Node in = norm(x, layer + "attn_norm");
      const Node queries = rotary(linear(in, layer + "attn_q"));
      const Node keys = rotary(linear(in, layer + "attn_k"));
      const Node seen = builder.attention(queries, keys, linear(in, layer + "attn_v"), head_size);
      x = builder.add(x, linear(seen, layer + "attn_output"));

      in = norm(x, layer + "ffn_norm");
      const Node gate = linear(in, layer + "ffn_gate");
      const Node up = linear(in, layer + "ffn_up");
      const Node gated = builder.activate(gate, packmul::Activation::Silu, up);
      x = builder.add(x, linear(gated, layer + "ffn_down"));
    }
    return builder.finish(builder.linear(norm(x, "output_norm"), head_));
  }

  File file_;
  Weight embeddings_;
  Weight head_;
  std::vector<double> frequencies_;
  packmul::Program program_;
  std::vector<packmul::KvCache> caches_;
  std::int64_t position_ = 0;
};

std::int64_t number_in(const std::string& text) {
  std::uint32_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || *end != '\0')
    throw std::runtime_error(text + " is no count, seed or id.");
  return number;
}

}  // namespace

int main(int count, char** arguments) try {
  packmul::Sampling sampling{.temperature = 0};
  if (count > 2 && std::string(arguments[1]) == "--seed") {
    sampling = {.temperature = 0.7F, .top_p = 0.9};
    sampling.seed = number_in(arguments[2]);
    count -= 2;
    arguments += 2;
  }
  if (count < 4) {
    std::cerr
        << "usage: generate [--seed N] FILE COUNT ID..., which continues the ids by COUNT more\n";
    return 2;
  }
  const std::int64_t wanted = number_in(arguments[2]);
  std::vector<std::int64_t> tokens(count - 3);
  std::transform(arguments + 3, arguments + count, tokens.begin(), number_in);

  Llama model(arguments[1]);
  for (std::int64_t i = 0; i < wanted; ++i) {
    sampling.position = i;
    tokens = {model.next(tokens, sampling)};
    std::cout << (i > 0 ? " " : "") << tokens[0] << std::flush;
    if (tokens[0] == model.end_token()) break;
  }
  std::cout << '\n';
  return 0;
} catch (const std::exception& error) {
  std::string message = error.what();  // it may quote the file, which must not steer the terminal
  std::ranges::replace_if(
      message, [](unsigned char c) { return std::isprint(c) == 0; }, '?');
  std::cerr << message << '\n';
  return 1;
}
