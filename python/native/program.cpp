#include "program.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <utility>

#include "fields.hpp"
#include "host_threads.hpp"
#include "packmul/program.hpp"
#include "runtime/message.hpp"

namespace nb = nanobind;

namespace packmul::python {
namespace {

using std::int64_t;
using Masks = nb::ndarray<const bool, nb::ndim<2>, nb::device::cpu>;

/// One layer's caches for a batch of equally long sequences.
class BatchCache {
 public:
  BatchCache(int64_t batch, int heads, int head_size, Precision precision)
      : caches_(std::max<int64_t>(batch, 1), KvCache(heads, head_size, precision)) {}

  /// A program runs without the GIL, so another thread could come here meanwhile.
  std::vector<KvCache>& caches() {
    if (is_running) throw Error("the cache is in use by another thread. Give each a copy.");
    return caches_;
  }

  BatchCache selected(const std::vector<std::size_t>& sequences) {
    if (sequences.empty()) throw Error("a cache must keep at least one sequence.");
    BatchCache result = *this;
    result.caches_.clear();
    for (const std::size_t it : sequences) result.caches_.push_back(caches().at(it));
    return result;
  }

  bool is_running = false;

 private:
  std::vector<KvCache> caches_;
};

/// Takes the GIL now and then, so that Ctrl-C stops a long prompt.
class SignalPoll {
 public:
  void operator()() {
    if (Clock::now() < next_) return;
    const nb::gil_scoped_acquire lock;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    next_ = Clock::now() + interval;
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds interval{100};
  Clock::time_point next_ = Clock::now() + interval;
};

/// Equally long sequences: their number, the tokens and outputs of each, each layer's caches, their
/// masks, and those of cross-attention.
using Batch = std::tuple<int64_t, int64_t, int64_t, std::vector<BatchCache*>, std::optional<Masks>,
                         std::optional<Masks>>;

std::span<const std::uint8_t> mask_of(const std::optional<Masks>& masks, int64_t sequence,
                                      int64_t batch) {
  if (!masks) return {};
  if (std::cmp_not_equal(masks->shape(0), batch) || (masks->shape(1) > 1 && masks->stride(1) != 1))
    fail("run: the cache and the mask must be for a batch of ", batch, ".");
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(masks->data());
  return {bytes + sequence * masks->stride(0), masks->shape(1)};
}

void run(const Program& program, const std::vector<MatrixFields>& inputs,
         const std::vector<Batch>& batches, const MatrixFields& output, Precision precision,
         int threads) {
  std::vector<ConstMatrix> matrices(inputs.size());
  std::ranges::transform(inputs, matrices.begin(), to_matrix<ConstMatrix>);
  const auto y = to_matrix<Matrix>(output);
  std::deque<std::vector<KvCache*>> caches;
  std::vector<Sequence> sequences;
  for (const auto& [size, tokens, outputs, layers, masks, cross_masks] : batches) {
    const auto suits = [size = size](BatchCache* it) {
      return it && std::ssize(it->caches()) == size;
    };
    if (!std::ranges::all_of(layers, suits))
      fail("run: the cache and the mask must be for a batch of ", size, ".");
    for (int64_t i = 0; i < size; ++i) {
      std::vector<KvCache*>& own = caches.emplace_back();
      for (BatchCache* layer : layers) own.push_back(&layer->caches()[i]);
      sequences.push_back(
          {tokens, own, outputs, mask_of(masks, i, size), mask_of(cross_masks, i, size)});
    }
  }
  const auto mark = [&](bool is_running) {
    for (const Batch& batch : batches) {
      for (BatchCache* layer : std::get<3>(batch)) layer->is_running = is_running;
    }
  };
  mark(true);
  try {
    const nb::gil_scoped_release unlocked;
    program.run(matrices, sequences, y, {.precision = precision, .poll = SignalPoll()},
                HostThreads(threads));
  } catch (...) {
    mark(false);
    throw;
  }
  mark(false);
}

/// The fields of a `Sampling`, in order.
using SamplingFields =
    std::tuple<float, int64_t, double, double, int64_t, std::uint64_t, std::uint64_t,
               std::vector<std::pair<int64_t, float>>, std::vector<int64_t>, float, float, float>;
using Scores = nb::ndarray<float, nb::c_contig, nb::device::cpu>;

std::vector<int64_t> sample_rows(const MatrixFields& logits,
                                 const std::vector<SamplingFields>& fields,
                                 const std::optional<Scores>& scores) {
  std::vector<Sampling> rows(fields.size());
  std::ranges::transform(fields, rows.begin(), [](const SamplingFields& row) {
    return std::apply([](const auto&... it) { return Sampling{it...}; }, row);
  });
  return sample(to_matrix<ConstMatrix>(logits), rows,
                scores ? std::span(scores->data(), scores->size()) : std::span<float>());
}

void bind_cache(nb::module_& module) {
  const auto for_all = [](void (KvCache::*change)(int64_t)) {
    return [change](BatchCache& it, int64_t token) {
      for (KvCache& cache : it.caches()) (cache.*change)(token);
    };
  };
  const auto of_first = [](auto getter) {
    return [getter](BatchCache& it) { return (it.caches()[0].*getter)(); };
  };
  nb::class_<BatchCache>(module, "BatchCache")
      .def(nb::init<int64_t, int, int, Precision>())
      .def_prop_ro("batch", [](BatchCache& it) { return it.caches().size(); })
      .def_prop_ro("heads", of_first(&KvCache::heads))
      .def_prop_ro("head_size", of_first(&KvCache::head_size))
      .def_prop_ro("precision", of_first(&KvCache::precision))
      .def_prop_ro("tokens", of_first(&KvCache::tokens))
      .def_prop_ro("first_token", of_first(&KvCache::first_token))
      .def("selected", &BatchCache::selected)
      .def("truncate", for_all(&KvCache::truncate))
      .def("forget_before", for_all(&KvCache::forget_before))
      .def("append",
           [](BatchCache& it, std::size_t sequence, const MatrixFields& keys,
              const MatrixFields& values, int threads) {
             it.caches().at(sequence).append(to_matrix<ConstMatrix>(keys),
                                             to_matrix<ConstMatrix>(values), HostThreads(threads));
           })
      .def("read", [](BatchCache& it, std::size_t sequence, int64_t first, const MatrixFields& keys,
                      const MatrixFields& values) {
        it.caches().at(sequence).read(first, to_matrix<Matrix>(keys), to_matrix<Matrix>(values));
      });
}

void bind_builder(nb::module_& module) {
  using Builder = ProgramBuilder;
  using Bias = std::optional<VectorFields>;
  nb::class_<Builder>(module, "ProgramBuilder")
      .def(nb::init<>())
      .def("input", &Builder::input)
      .def("linear", [](Builder& it, Node x, const Weight& weight,
                        const Bias& bias) { return it.linear(x, weight, to_vector(bias)); })
      .def("dense_linear",
           [](Builder& it, Node x, const MatrixFields& weight, const Bias& bias) {
             return it.linear(x, to_matrix<ConstMatrix>(weight), to_vector(bias));
           })
      .def("mixture",
           [](Builder& it, Node x, Node logits, const Weight& gate_up, const Weight& down,
              int chosen, bool renormalizes, Activation activation) {
             return it.mixture(x, logits, {gate_up, down, chosen, renormalizes, activation});
           })
      .def("norm",
           [](Builder& it, Node x, const VectorFields& weight, float epsilon, float offset,
              bool centers, const Bias& bias) {
             return it.norm(x, {to_vector(weight), epsilon, offset, centers, to_vector(bias)});
           })
      .def("activate", &Builder::activate)
      .def("add", &Builder::add)
      .def("scale_rows", &Builder::scale_rows)
      .def("scale_columns",
           [](Builder& it, Node x, const VectorFields& factors) {
             return it.scale_columns(x, to_vector(factors));
           })
      .def("concatenate", &Builder::concatenate)
      .def("rotary", &Builder::rotary)
      .def("attention",
           [](Builder& it, Node queries, Node keys, Node values, int head_size, float scale,
              int64_t window, float soft_cap, bool is_causal,
              const std::optional<std::pair<MatrixFields, std::vector<std::int32_t>>>& bias) {
             AttentionOptions options{scale, window, soft_cap, std::nullopt, is_causal};
             if (bias) options.bias = {to_matrix<ConstMatrix>(bias->first), bias->second};
             return it.attention(queries, keys, values, head_size, options);
           })
      .def("append", &Builder::append)
      .def("cross_attention", &Builder::cross_attention)
      .def("finish", &Builder::finish);
}

}  // namespace

void bind_program(nb::module_& module) {
  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::Silu)
      .value("gelu", Activation::Gelu)
      .value("gelu_tanh", Activation::GeluTanh)
      .value("relu", Activation::Relu)
      .value("sigmoid", Activation::Sigmoid)
      .value("quick_gelu", Activation::QuickGelu)
      .value("identity", Activation::Identity);
  nb::enum_<RotaryPairs>(module, "RotaryPairs")
      .value("halves", RotaryPairs::Halves)
      .value("neighbours", RotaryPairs::Neighbours);
  nb::class_<Node>(module, "Node").def_ro("width", &Node::width);
  bind_cache(module);
  nb::class_<Program>(module, "Program").def("run", &run);
  bind_builder(module);
  module.def("sample", &sample_rows, nb::arg("logits"), nb::arg("rows"),
             nb::arg("scores").noconvert().none());
}

}  // namespace packmul::python
