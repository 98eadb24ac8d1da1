// Writes a tiny Llama with random weights, for the example that generates.
//
//   write_llama FILE [KEY]
//
// The key is one more, with the value 4. llama.cpp runs the file too, and check_install.cmake holds
// its tokens, so a change here needs new ones from it.

#include <iostream>
#include <packmul/packmul.hpp>
#include <string>
#include <vector>

#include "support/random.hpp"

namespace gguf = packmul::gguf;

int main(int count, char** arguments) try {
  if (count < 2) return 2;
  gguf::Metadata metadata;
  metadata.set("general.architecture", std::string("llama"));
  metadata.set("tokenizer.ggml.model", std::string("none"));
  metadata.set("llama.attention.layer_norm_rms_epsilon", 1e-5F);
  metadata.set("llama.rope.freq_base", 100.0F);
  for (const auto& [key, value] : {std::pair{"vocab_size", 50U},
                                   {"context_length", 128U},
                                   {"block_count", 2U},
                                   {"embedding_length", 64U},
                                   {"feed_forward_length", 96U},
                                   {"attention.head_count", 4U},
                                   {"attention.head_count_kv", 2U}}) {
    metadata.set(std::string("llama.") + key, value);
  }
  if (count > 2) metadata.set(arguments[2], 4U);

  std::vector<gguf::Tensor> tensors{{"token_embd.weight", "q8_0", {50, 64}},
                                    {"output.weight", "f16", {50, 64}},
                                    {"output_norm.weight", "f32", {64}},
                                    {"rope_freqs.weight", "f32", {8}}};
  for (const std::string layer : {"blk.0.", "blk.1."}) {
    const auto add = [&](const char* name, const std::vector<std::int64_t>& shape) {
      tensors.push_back({layer + name + ".weight", shape.size() == 1 ? "f32" : "f16", shape});
    };
    for (const char* name : {"attn_norm", "ffn_norm"}) add(name, {64});
    for (const char* name : {"attn_q", "attn_output"}) add(name, {64, 64});
    for (const char* name : {"attn_k", "attn_v"}) add(name, {32, 64});
    for (const char* name : {"ffn_gate", "ffn_up"}) add(name, {96, 64});
    add("ffn_down", {64, 96});
  }

  packmul::test::Random random;
  gguf::Writer writer(arguments[1], metadata, tensors);
  for (const gguf::Tensor& tensor : tensors) {
    const bool is_vector = tensor.shape.size() == 1;
    const auto value = [&](auto, auto) {
      return is_vector ? 0.5F + random.uniform() : (random.uniform() - 0.5F) / 2;
    };
    const auto values =
        packmul::test::make_array(is_vector ? 1 : tensor.shape[0], tensor.shape.back(), value);
    writer.write(tensor.name,
                 packmul::Weight::quantize(values.input(), packmul::Format(tensor.type)));
  }
  writer.commit();
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
