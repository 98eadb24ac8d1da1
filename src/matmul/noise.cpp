#include "matmul/noise.hpp"

#include <algorithm>
#include <cmath>

#include "runtime/arithmetic.hpp"
#include "runtime/scratch.hpp"

namespace packmul {
namespace {

/// Rounding a weight to bfloat16 costs 0.17%, and 0.23% just above a power of two.
constexpr double bfloat_error = 0.0023;
/// Smaller squares than this may have vanished in float32.
constexpr double least_noise = 0x1p-120;
/// A row may meet a few weights, or a few that are alike, which no profile sees. An error of
/// bfloat16 is at most about thrice its mean square.
constexpr double least_bfloat_margin = 3;
/// The margin for chance, in standard deviations.
constexpr double deviations = 4;

/// The norm of an error in n directions has a standard deviation of 1 / sqrt(2 n) of itself. The
/// last term is for a small n, which is not well known, and of which a row may reach only a part.
double margin_for(double directions) {
  return squared(1 + deviations / std::sqrt(2 * directions) + 6 / directions);
}

/// The same for errors in the weights. The worst row gains (1 + r)^2 from many weak correlations
/// whose squares sum to r^2. If it lines up with one output, all of them go by a single chance.
double margin_for(const Correlations& correlations, double outputs) {
  const double squares = correlations.rest;
  return std::max({margin_for(outputs), squared(1 + std::sqrt(squares)), 1 + 12 * squares});
}

/// A row's exposure has its means under each scale, but not those of short runs. So the account by
/// those takes the worst row, which is constant in each.
double margin_for(const Coherence& coherence, double outputs) {
  const Correlations& short_runs = coherence.by_short_runs;
  return std::min(
      margin_for(coherence.by_scales, outputs),
      margin_for(short_runs, outputs) * (1 + (Coherence::short_run - 1) * short_runs.shared));
}

}  // namespace

RoundingNoise::RoundingNoise(const Call& call, const Profile& profile, std::int64_t rows)
    : profile_(profile),
      squared_scale_(squared(call.scale)),
      input_margin_(std::max(margin_for(profile.effective_rank),
                             1 + (squared(deviations) + 2) * profile.second_share)),
      bfloat_margin_(margin_for(profile.of_bfloats, profile.effective_outputs) +
                     profile.of_bfloats.by_scales.shared *
                         static_cast<float>(call.rounding.scale_group)),
      panel_margin_(margin_for(profile.of_panels, profile.effective_outputs)),
      level_margin_(margin_for(profile.of_levels, profile.effective_outputs)),
      rows_(rows) {}

void RoundingNoise::note_int8(std::int64_t row, const RowNoise& noise) {
  // The chance of few inputs and that of few directions add up in their squares. No error is more
  // than thrice its mean square.
  const double beyond = std::sqrt(squared((input_margin_ - 1) * noise.rest) +
                                  squared(deviations) * noise.rest_variance);
  const double rest = std::min(noise.rest + beyond, 3 * input_margin_ * noise.rest);
  const double of_levels =
      std::max<double>(noise.of_levels, profile_.level_noise * noise.exposure) +
      profile_.level_bias * squared(noise.sum);
  const double sum = squared(noise.step) * rest + noise.dominant + level_margin_ * of_levels;
  rows_[row].noise = noise.input == 0 ? 0 : total(sum, noise.input);
}

void RoundingNoise::note_bfloats(std::int64_t row, const BfloatNoise& noise) {
  const double of_inputs = std::max(input_margin_, least_bfloat_margin) * noise.rest;
  const double of_weights =
      std::max(bfloat_margin_, least_bfloat_margin) * squared(bfloat_error) * noise.weighed;
  const double sum = of_inputs + noise.dominant + of_weights;
  rows_[row].noise = noise.is_zero ? 0 : total(sum, noise.input);
}

void RoundingNoise::note_result(std::int64_t row, const OutputEnergy& energy) {
  rows_[row].energy =
      std::isfinite(energy.whole) ? std::min(energy.whole, energy.product) : energy.whole;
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

TaskEnergies::TaskEnergies(bool wanted, const Cuts& cuts) : cuts_(cuts) {
  thread_local Scratch scratch;
  if (wanted) energies_ = scratch.take<OutputEnergy>(cuts.groups * cuts.batch_rows);
}

OutputEnergy* TaskEnergies::of_task(std::int64_t block, std::int64_t group) const {
  if (energies_ == nullptr) return nullptr;
  return energies_ + group * cuts_.batch_rows + block * cuts_.block_rows;
}

void TaskEnergies::add_to(RoundingNoise* noise, std::int64_t first_row, std::int64_t count) const {
  if (energies_ == nullptr) return;
  for (std::int64_t group = 1; group < cuts_.groups; ++group) {
    std::transform(energies_, energies_ + count, energies_ + group * cuts_.batch_rows, energies_,
                   [](const OutputEnergy& a, const OutputEnergy& b) {
                     return OutputEnergy{a.whole + b.whole, a.product + b.product};
                   });
  }
  for (std::int64_t row = 0; row < count; ++row)
    noise->note_result(first_row + row, energies_[row]);
}

}  // namespace packmul
