#include "matmul/prepare.hpp"

#include <cmath>

#include "runtime/scratch.hpp"
#include "tiles/values.hpp"

namespace packmul {
namespace {

constexpr Rounding chunk_rounding{.group = span_columns, .shared_spans = chunk_spans};

std::int64_t bytes_of_span(Arithmetic arithmetic) {
  if (arithmetic == Arithmetic::Int8) return sizeof(Int8Span);
  return span_columns *
         size_of(arithmetic == Arithmetic::Float32 ? DType::Float32 : DType::BFloat16);
}

std::int64_t bytes_of_spans(const RowForm& form, const Cuts& cuts) {
  return cuts.batch_rows * form.row_bytes + slack_spans * form.span_bytes;
}

const float* inverse_scales(const Call& call, const ConstVector& scales, std::int64_t columns) {
  thread_local Scratch scratch;
  auto* factors = scratch.take<float>(columns);
  std::fill_n(factors, columns, 1.0F);
  call.kernels.widen(scales, factors + call.columns_before);
  std::transform(factors, factors + columns, factors, [](float scale) { return 1 / scale; });
  return factors;
}

void widen_row(const Call& call, std::int64_t row, float* values) {
  const RowAccess& access = call.access;
  if (access.source != nullptr) return access.source->read(access.first_row + row, values);
  call.kernels.widen(part_of_row(call.x, row, 0, call.x.columns), values);
}

void widen_in_order(const Call& call, std::int64_t row, float* values) {
  thread_local Scratch scratch;
  auto* channels = scratch.take<float>(call.x.columns + tile_rows);
  widen_row(call, row, channels);
  channels[call.x.columns] = 0;  // for tile columns outside the view
  std::ranges::transform(call.input_order, values, [=](auto channel) { return channels[channel]; });
}

Dither dither_of(const Profile& profile) {
  return {profile.dither.get(), profile.dither_amax, profile.span_norms.data()};
}

}  // namespace

float* workspace(std::int64_t count) {
  thread_local Scratch scratch;
  return scratch.take<float>(count);
}

RowForm::RowForm(const Call& call, Arithmetic arithmetic, std::int64_t rows, const Profile* profile)
    : arithmetic(arithmetic),
      method(choose_sparse_method(call, arithmetic == Arithmetic::Int8, rows)),
      rounding(method == SparseMethod::Chunks || method == SparseMethod::Groups ? chunk_rounding
                                                                                : call.rounding),
      spans(divide_up(call.steps, span_steps)),
      span_bytes(bytes_of_span(arithmetic)),
      row_bytes(spans * span_bytes) {
  if (arithmetic == Arithmetic::Int8 && rounding.same_code_chance > 0) {
    rounding.same_code_chance =
        std::max(rounding.same_code_chance, profile->of_panels.by_scales.shared);
  }
}

PreparedRows::PreparedRows(const RowForm& form, const Cuts& cuts, std::uint8_t* memory)
    : form(form),
      block_rows(cuts.block_rows),
      spans(memory),
      gains(reinterpret_cast<float*>(memory + bytes_of_spans(form, cuts))),
      steps(gains + cuts.batch_rows) {}

std::int64_t PreparedRows::size(const RowForm& form, const Cuts& cuts) {
  return bytes_of_spans(form, cuts) + 2 * cuts.batch_rows * size_of(DType::Float32);
}

Preparer::Preparer(const Call& call, RowSet rows, const Cuts& cuts, PreparedRows& batch,
                   std::span<RoundingNoise* const> noises)
    : call_(call),
      rows_(rows),
      batch_(batch),
      noises_(noises),
      columns_(call.steps * step_columns),
      outliers_(batch.form.arithmetic == Arithmetic::Int8, columns_, cuts.block_rows,
                cuts.batch_rows) {
  batch.outliers = &outliers_.block(0);
  if (call.options.input_scale)
    factors_ = inverse_scales(call, *call.options.input_scale, columns_);
}

void Preparer::start_batch(std::int64_t first, std::int64_t count) {
  first_ = first;
  batch_.count = count;
}

float* Preparer::widen(std::int64_t row) const {
  float* values = workspace(columns_ + batch_.form.spans * tile_rows);
  std::fill_n(values, call_.columns_before, 0.0F);
  (call_.input_order.empty() ? widen_row : widen_in_order)(call_, rows_[first_ + row],
                                                           values + call_.columns_before);
  std::fill_n(values + columns_ - call_.columns_after, call_.columns_after, 0.0F);
  if (factors_ != nullptr) call_.kernels.multiply_each(values, factors_, columns_);
  return values;
}

void Preparer::prepare(std::int64_t row, float* values) const {
  const BackendKernels& kernels = call_.kernels;
  const RowForm& form = batch_.form;
  RowToPrepare job{values, call_.steps, batch_.first_span(row), batch_.span_stride(row)};
  if (form.arithmetic == Arithmetic::Int8) return round_to_int8(row, job);
  if (form.method == SparseMethod::Floats)
    job = {values, call_.steps, batch_.spans + row * form.row_bytes, 1};
  // This rounding leaves nothing to measure for a second weight, so there is at most one.
  for (RoundingNoise* noise : noises_) {
    const InputNorms norms = noise->profile().norms.data();
    noise->note_bfloats(first_ + row, kernels.round_row_at_random(values, norms, call_.steps));
  }
  batch_.gains[row] = (form.arithmetic == Arithmetic::Float32 ? kernels.prepare_floats
                                                              : kernels.prepare_bfloats)(job);
  outliers_.set_count(row, 0);
  // In a dense product, NaN and Inf also show where they meet zeros.
  if (form.method == SparseMethod::Floats && !all_finite({values, values + columns_}))
    batch_.gains[row] = NAN;
}

void Preparer::round_to_int8(std::int64_t row, RowToPrepare& job) const {
  if (row + 1 < batch_.count && call_.x.column_stride == 1) {
    job.upcoming = part_of_row(call_.x, rows_[first_ + row + 1], 0, 0).data;
    job.upcoming_bytes = static_cast<int>(span_columns * size_of(call_.x.type));
  }
  const Rounding& rounding = batch_.form.rounding;
  const Profile& profile = noises_.front()->profile();
  RowNoise noise{};
  const int count =
      call_.kernels.prepare_int8(job, rounding, dither_of(profile), profile.norms.data(),
                                 outliers_.place_for(row), outliers_.room(), noise);
  batch_.gains[row] = 1;
  batch_.steps[row] = noise.step;
  outliers_.set_count(row, count);
  if (count < 0) return;
  noises_.front()->note_int8(first_ + row, noise);
  for (RoundingNoise* other : noises_.subspan(1)) {
    const Profile& its = other->profile();
    call_.kernels.predict_int8(job, rounding, dither_of(its), its.norms.data(), noise);
    other->note_int8(first_ + row, noise);
  }
}

}  // namespace packmul
