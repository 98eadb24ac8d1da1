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
  const double sum = input_margin_ * rest + noise.dominant + weight_margin_ * noise.of_levels;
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

void RoundingNoise::add_panels(std::int64_t first_row, int rows, const void* spans,
                               std::span<const float> panel_noise) {
  const auto* span = static_cast<const Int8Span*>(spans);
  for (const float noise : panel_noise) {
    const double factor = weight_margin_ * squared_scale_ * noise;
    for (int row = 0; noise != 0 && row < rows; ++row)
      rows_[first_row + row] += factor * span[row].exposure;
    span += rows;
  }
}

PanelNoise::PanelNoise(bool wanted, const Cuts& cuts, std::int64_t spans)
    : blocks_(divide_up(cuts.batch_rows, cuts.block_rows)), groups_(cuts.groups), spans_(spans) {
  if (!wanted || cuts.block_rows <= batch_invariant_rows) return;
  thread_local Scratch scratch;
  values_ = scratch.take<float>(blocks_ * groups_ * spans_);
}

void PanelNoise::clear() const {
  if (values_ != nullptr) std::fill_n(values_, blocks_ * groups_ * spans_, 0.0F);
}

float* PanelNoise::of_task(std::int64_t block, std::int64_t group) const {
  return values_ == nullptr ? nullptr : values_ + (block * groups_ + group) * spans_;
}

std::span<const float> PanelNoise::of_block(std::int64_t block) const {
  float* sums = of_task(block, 0);
  if (sums == nullptr) return {};
  for (std::int64_t group = 1; group < groups_; ++group)
    std::transform(sums, sums + spans_, of_task(block, group), sums, std::plus());
  return {sums, sums + spans_};
}

}  // namespace packmul
