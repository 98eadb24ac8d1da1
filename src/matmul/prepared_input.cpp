#include "packmul/prepared_input.hpp"

#include <algorithm>
#include <vector>

#include "matmul/cuts.hpp"
#include "matmul/product.hpp"
#include "runtime/memory.hpp"
#include "runtime/message.hpp"
#include "runtime/nested.hpp"
#include "runtime/parallel.hpp"
#include "weight/additions.hpp"

namespace packmul {
namespace {

/// Prepared rows that outlast the thread's next product.
class KeptRows {
 public:
  void prepare(const Call& call, const RowForm& form, std::span<RoundingNoise* const> noises) {
    const std::int64_t count = call.x.rows;
    Cuts cuts(call, count, form.row_bytes);
    cuts.batch_rows = count;
    if (const std::int64_t size = PreparedRows::size(form, cuts); size > capacity_) {
      memory_ = allocate_zeroed(size);
      capacity_ = size;
    }
    PreparedRows& rows = rows_.emplace(form, cuts, memory_.get());
    Preparer preparer(call, {.count = count}, cuts, rows, noises);
    preparer.start_batch(0, count);
    parallel_for(call.executor, count, preparer.row_cycles(),
                 [&](std::int64_t row) { preparer.prepare(row, preparer.widen(row)); });
    preparer.outliers().collect(count, call.executor);
    keep_outliers(rows);
  }

  [[nodiscard]] const PreparedRows* rows() const { return rows_ ? &*rows_ : nullptr; }

 private:
  void keep_outliers(PreparedRows& rows) {
    blocks_.assign(rows.outliers, rows.outliers + rows.blocks());
    outliers_.clear();
    for (const auto& block : blocks_)
      outliers_.insert(outliers_.end(), block.outliers.begin(), block.outliers.end());
    const Outlier* next = outliers_.data();
    for (auto& block : blocks_) {
      block.outliers = {next, block.outliers.size()};
      next += block.outliers.size();
    }
    rows.outliers = blocks_.data();
  }

  std::shared_ptr<std::uint8_t> memory_;
  std::int64_t capacity_ = 0;
  std::optional<PreparedRows> rows_;
  std::vector<BatchOutliers::Block> blocks_;
  std::vector<Outlier> outliers_;
};

bool order_and_scale_alike(const Weight& one, const Weight& other) {
  const auto if_it_matters = [](const HeldAdditions* it) {
    return it != nullptr && it->moves_or_scales() ? it : nullptr;
  };
  const HeldAdditions* a = if_it_matters(one.additions());
  const HeldAdditions* b = if_it_matters(other.additions());
  if (a == nullptr || b == nullptr) return a == b;
  return a->order() == b->order() && a->tile_scale() == b->tile_scale();
}

/// A weight, and how it meets the present input.
struct Consumer {
  Weight weight;
  /// The first consumer that orders and scales its input alike.
  std::size_t input_group = 0;

  std::optional<RowForm> form = std::nullopt;  // unless `multiply` must prepare the rows itself
  int columns_before = 0;
  std::int64_t steps = 0;
  std::shared_ptr<const Profile> profile = nullptr;
  std::optional<RoundingNoise> noise = std::nullopt;
  const KeptRows* source = nullptr;  // its own, or those of an earlier consumer

  void choose_form(const ForwardCall& forward) {
    const Call& call = forward.call;
    // Adapters project rows while they are prepared, and sparse kernels lay them out again.
    if (call.low_rank != nullptr || call.is_sparse) return;
    const PassChoice pass = choose_pass(call, forward.base, call.x.rows);
    if (pass.arithmetic == Arithmetic::BFloat16 && pass.profile) return;
    profile = pass.profile;
    form.emplace(call, pass.arithmetic, call.x.rows, profile.get());
    columns_before = call.columns_before;
    steps = call.steps;
    if (profile) noise.emplace(call, *profile, call.x.rows);
  }

  [[nodiscard]] bool takes_rows_of(const Consumer& other) const {
    if (!form || !other.form || form->arithmetic != other.form->arithmetic) return false;
    const bool rounds_alike =
        weight.format() == other.weight.format() &&
        form->rounding.same_code_chance == other.form->rounding.same_code_chance;
    return input_group == other.input_group && columns_before == other.columns_before &&
           steps == other.steps && (form->arithmetic != Arithmetic::Int8 || rounds_alike);
  }
};

}  // namespace

class PreparedInput::State {
 public:
  State(Precision precision, Backend backend)
      : options_{.precision = precision, .backend = backend} {}

  void set_weights(std::span<const Weight> weights) {
    if (weights.empty()) fail("PreparedInput: it needs at least one weight.");
    for (const Weight& weight : weights) {
      check_is_matrix("PreparedInput", weight);
      if (weight.columns() != weights[0].columns()) {
        fail("PreparedInput: weights of ", weights[0].columns(), " and ", weight.columns(),
             " columns cannot take the same input.");
      }
    }
    x_.reset();
    consumers_.clear();
    if (kept_.size() < weights.size()) kept_.resize(weights.size());
    for (const Weight& weight : weights) {
      const auto alike = std::ranges::find_if(
          weights, [&](const Weight& it) { return order_and_scale_alike(it, weight); });
      consumers_.push_back({weight, static_cast<std::size_t>(alike - weights.begin())});
    }
  }

  void prepare(const ConstMatrix& x, const Executor& executor) {
    x_.reset();
    const Weight& first = consumers_[0].weight;
    check_sizes("prepare", x, first, false, {nullptr, x.rows, first.rows()}, options_);
    for (Consumer& consumer : consumers_) {
      consumer.form.reset();
      consumer.noise.reset();
      consumer.source = nullptr;
      if (x.rows == 0 || x.columns == 0 || consumer.weight.rows() == 0) continue;
      const Matrix y = output_like(x, consumer);
      consumer.choose_form(ForwardCall(x, consumer.weight, y, options_, executor));
    }
    forms_ = 0;
    for (Consumer& consumer : consumers_) {
      if (consumer.source != nullptr) continue;
      ++forms_;
      if (consumer.form) prepare_for(consumer, *consumer.form, x, executor);
    }
    x_ = x;
  }

  void multiply(std::size_t first, std::span<const Epilogue> epilogues,
                const Executor& executor) const {
    if (!x_) fail("multiply: no input has been prepared.");
    const ConstMatrix& x = *x_;
    std::int64_t cycles = 0;
    for (std::size_t i = 0; i < epilogues.size(); ++i) {
      const Weight& weight = consumers_[first + i].weight;
      check_sizes("multiply", x, weight, false, epilogues[i].y, options_for(epilogues[i]));
      cycles += product_cycles(x.rows, weight);
    }
    nested_for(executor, std::ssize(epilogues), cycles, [&](std::int64_t i, const Executor& team) {
      const Consumer& it = consumers_[first + i];
      const ReadyInput ready{it.source != nullptr ? it.source->rows() : nullptr,
                             it.noise ? &*it.noise : nullptr};
      multiply_forward(x, it.weight, epilogues[i].y, options_for(epilogues[i]), team, ready);
    });
  }

  [[nodiscard]] std::size_t size() const { return consumers_.size(); }
  [[nodiscard]] int forms() const { return forms_; }

 private:
  /// If the real output's type calls for another arithmetic, `multiply` prepares the rows again.
  static Matrix output_like(const ConstMatrix& x, const Consumer& consumer) {
    return {nullptr, x.rows, consumer.weight.rows(), x.type};
  }

  /// For this consumer, and all that can take the same rows.
  void prepare_for(Consumer& owner, const RowForm& form, const ConstMatrix& x,
                   const Executor& executor) {
    KeptRows& own = kept_[forms_ - 1];
    std::vector<RoundingNoise*> noises;
    for (Consumer& consumer : consumers_) {
      if (&consumer != &owner && !consumer.takes_rows_of(owner)) continue;
      consumer.source = &own;
      if (consumer.noise) noises.push_back(&*consumer.noise);
    }
    const Matrix y = output_like(x, owner);
    own.prepare(ForwardCall(x, owner.weight, y, options_, executor).call, form, noises);
  }

  [[nodiscard]] LinearOptions options_for(const Epilogue& epilogue) const {
    LinearOptions options = options_;
    options.bias = epilogue.bias;
    options.residual = epilogue.residual;
    return options;
  }

  LinearOptions options_;
  std::vector<Consumer> consumers_;
  std::vector<KeptRows> kept_;  // one for each form
  std::optional<ConstMatrix> x_;
  int forms_ = 0;
};

PreparedInput::PreparedInput(std::span<const Weight> weights, Precision precision, Backend backend)
    : state_(std::make_unique<State>(precision, backend)) {
  set_weights(weights);
}
PreparedInput::PreparedInput(PreparedInput&& other) noexcept = default;
PreparedInput& PreparedInput::operator=(PreparedInput&& other) noexcept = default;
PreparedInput::~PreparedInput() = default;

void PreparedInput::set_weights(std::span<const Weight> weights) { state_->set_weights(weights); }

void PreparedInput::prepare(ConstMatrix x, const Executor& executor) {
  state_->prepare(x, executor);
}

void PreparedInput::multiply(std::size_t index, const Epilogue& epilogue,
                             const Executor& executor) const {
  if (index >= state_->size())
    fail("multiply: index ", index, " is out of range for ", state_->size(), " weights.");
  state_->multiply(index, {&epilogue, 1}, executor);
}

void PreparedInput::multiply(std::span<const Epilogue> epilogues, const Executor& executor) const {
  if (epilogues.size() != state_->size()) {
    fail("multiply: ", state_->size(), " weights need as many epilogues, not ", epilogues.size(),
         ".");
  }
  state_->multiply(0, epilogues, executor);
}

int PreparedInput::forms() const noexcept { return state_->forms(); }

}  // namespace packmul
