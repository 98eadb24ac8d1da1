#include "linear/noise.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "runtime/arithmetic.hpp"
#include "runtime/scratch.hpp"

namespace packmul {
namespace {

/// Rounding a factor to bfloat16 costs 0.17%, and somewhat more where many values are equal.
constexpr double bfloat_error = 0.0025;
/// Smaller squares than this may have vanished in float32.
constexpr double least_noise = 0x1p-120;

/// The norm of an error in n directions has a standard deviation of 1 / sqrt(2 n) of itself. The
/// last term is for a small n, which is not well known, and of which a row may reach only a part.
double margin_for(double directions) {
  constexpr double deviations = 4;
  return squared(1 + deviations / std::sqrt(2 * directions) + 6 / directions);
}

}  // namespace

RoundingNoise::RoundingNoise(const Call& call, const Profile& profile, std::int64_t rows)
    : profile_(profile),
      squared_scale_(squared(call.scale)),
      input_margin_(margin_for(profile.effective_rank)),
      weight_margin_(margin_for(profile.effective_outputs)),
      rows_(rows, std::numeric_limits<double>::infinity()) {}

void RoundingNoise::note_int8(std::int64_t row, const RowNoise& noise) {
  const double rest = noise.rest + 2.0 * (profile_.mean_gain - 1) * noise.of_means;
  const double of_levels =
      std::max<double>(noise.of_levels, profile_.level_noise * noise.exposure) +
      profile_.level_bias * squared(noise.sum);
  const double sum = input_margin_ * rest + noise.dominant + weight_margin_ * of_levels;
  rows_[row] = noise.input == 0 ? 0 : total(sum, noise.input);
}

void RoundingNoise::note_bfloats(std::int64_t row, const RowEnergy& energy) {
  const double of_inputs = input_margin_ * energy.rest;
  const double of_weights = weight_margin_ * (energy.rest + energy.dominant);
  const double sum = squared(bfloat_error) * (of_inputs + of_weights) + energy.bfloat_noise;
  rows_[row] = energy.is_zero ? 0 : total(sum, energy.input);
}

double RoundingNoise::total(double of_weight, float input) const {
  return squared_scale_ * squared(profile_.unit) * (of_weight + least_noise) +
         adapter_noise_ * (input + least_noise);
}

PanelNoise::PanelNoise(bool wanted, const Cuts& cuts, std::int64_t spans)
    : cuts_(cuts),
      spans_(spans),
      task_values_(divide_up(cuts.batch_rows, cuts.block_rows) * cuts.groups * spans) {
  if (!wanted || cuts.block_rows <= batch_invariant_rows) return;
  thread_local Scratch scratch;
  of_tasks_ = scratch.take<float>(task_values_ + cuts.batch_rows * spans);
  exposures_ = of_tasks_ + task_values_;
}

void PanelNoise::note_row(std::int64_t row, const void* first_span, int stride) const {
  for (std::int64_t span = 0; exposures_ != nullptr && span < spans_; ++span) {
    exposures_[row * spans_ + span] =
        static_cast<const Int8Span*>(first_span)[span * stride].exposure;
  }
}

void PanelNoise::clear_tasks() const {
  if (of_tasks_ != nullptr) std::fill_n(of_tasks_, task_values_, 0.0F);
}

float* PanelNoise::of_task(std::int64_t block, std::int64_t group) const {
  return of_tasks_ == nullptr ? nullptr : of_tasks_ + (block * cuts_.groups + group) * spans_;
}

void PanelNoise::add_to(RoundingNoise* noise, std::int64_t first_row, std::int64_t count) const {
  for (std::int64_t first = 0; of_tasks_ != nullptr && first < count; first += cuts_.block_rows) {
    float* sums = of_task(first / cuts_.block_rows, 0);
    for (std::int64_t group = 1; group < cuts_.groups; ++group)
      std::transform(sums, sums + spans_, sums + group * spans_, sums, std::plus());
    for (std::int64_t row = first; row < std::min(count, first + cuts_.block_rows); ++row) {
      double sum = 0;
      for (std::int64_t span = 0; span < spans_; ++span)
        sum += double{sums[span]} * exposures_[row * spans_ + span];
      noise->add_panels(first_row + row, sum);
    }
  }
}

}  // namespace packmul
