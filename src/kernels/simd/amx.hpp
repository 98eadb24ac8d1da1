#pragma once

// Intel's matrix unit, for panels. In assembly, so that the AVX-512 build serves with and without
// it. A panel is already in the order that the unit wants: 16 lines of a tile are one operand.

#include "kernels/simd/line.hpp"

namespace packmul::PACKMUL_ISA {

/// Owns this thread's matrix registers for as long as it lives. It then puts their configuration
/// back, because ggml sets its own only once for each thread.
class MatrixUnit {
 public:
  /// Rows of lines, `stride` bytes apart.
  struct Operand {
    const void* lines;
    std::size_t stride;
  };

  MatrixUnit() {
    static constexpr Configuration all_full{
        {1}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    __asm__ volatile("sttilecfg %0" : "=m"(found_));
    __asm__ volatile("ldtilecfg %0" : : "m"(all_full));
  }
  ~MatrixUnit() {
    if (found_.palette[0] != 0) {  // NOLINT(bugprone-branch-clone): it does not read assembly
      __asm__ volatile("ldtilecfg %0" : : "m"(found_));
    } else {
      __asm__ volatile("tilerelease");
    }
  }
  MatrixUnit(const MatrixUnit&) = delete;
  MatrixUnit& operator=(const MatrixUnit&) = delete;

  /// Multiplies `rows` of `x`, each `depth` lines long, by `tiles` tiles of `panel`, and calls
  /// `add(row, tile, dots)`. It reads up to 15 rows past the last, and an even number of tiles.
  template <bool BFloat, class Add>
  PACKMUL_INLINE void multiply(Operand x, int rows, Operand panel, int tiles, int depth, Add add) {
    int done_row = 0;
    int done_rows = 0;
    int done_tile = 0;
    const auto hand_over = [&]() PACKMUL_INLINE_LAMBDA {
      for (int i = 0; i < done_rows; ++i) {
        add(done_row + i, done_tile, dots_[i][0]);
        add(done_row + i, done_tile + 1, dots_[i][1]);
      }
    };
    for (int row = 0; row < rows; row += 2 * height) {
      for (int tile = 0; tile < tiles; tile += 2) {
        start<BFloat>(moved(x, row, 0), moved(panel, 0, tile), depth, rows - row > height);
        // The vector unit takes the last block while the matrix unit works on this one.
        hand_over();
        store();
        done_row = row;
        done_rows = smaller(2 * height, rows - row);
        done_tile = tile;
      }
    }
    hand_over();
  }

  /// Multiplies a block of 32 x 32 sums `rounds` times over, and loads nothing.
  template <bool BFloat>
  void spin(std::int64_t rounds) {
    for (std::int64_t round = 0; round < rounds; ++round) {
      dot<BFloat, 0, 4, 6>();
      dot<BFloat, 1, 4, 7>();
      dot<BFloat, 2, 5, 6>();
      dot<BFloat, 3, 5, 7>();
    }
  }

 private:
  static constexpr int height = 16;

  struct alignas(64) Configuration {
    std::uint8_t palette[16];
    std::uint16_t bytes[16];
    std::uint8_t rows[16];
  };

  PACKMUL_INLINE static Operand moved(Operand from, int rows, int lines) {
    return {static_cast<const std::uint8_t*>(from.lines) + rows * from.stride + lines * line_bytes,
            from.stride};
  }

  template <int Register>
  PACKMUL_INLINE static void load(Operand from) {
    __asm__ volatile("tileloadd (%0,%1), %%tmm%c2"
                     :
                     : "r"(from.lines), "r"(from.stride), "i"(Register)
                     : "memory");
  }

  template <bool BFloat, int Sums, int X, int Weights>
  PACKMUL_INLINE static void dot() {
    if constexpr (BFloat) {  // NOLINT(bugprone-branch-clone): it does not read assembly
      __asm__ volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0"
                       :
                       : "i"(Sums), "i"(X), "i"(Weights));
    } else {
      __asm__ volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(X), "i"(Weights));
    }
  }

  template <bool BFloat>
  PACKMUL_INLINE static void start(Operand x, Operand panel, int depth, bool both_halves) {
    __asm__ volatile("tilezero %tmm0; tilezero %tmm1; tilezero %tmm2; tilezero %tmm3");
    for (int line = 0; line < depth; ++line) {
      load<4>(moved(x, 0, line));
      load<6>(moved(panel, line * height, 0));
      dot<BFloat, 0, 4, 6>();
      load<7>(moved(panel, line * height, 1));
      dot<BFloat, 1, 4, 7>();
      if (!both_halves) continue;
      load<5>(moved(x, height, line));
      dot<BFloat, 2, 5, 6>();
      dot<BFloat, 3, 5, 7>();
    }
  }

  PACKMUL_INLINE void store() {
    __asm__ volatile(
        "tilestored %%tmm0, (%0,%2); tilestored %%tmm1, 64(%0,%2);"
        "tilestored %%tmm2, (%1,%2); tilestored %%tmm3, 64(%1,%2)"
        :
        : "r"(dots_[0]), "r"(dots_[height]), "r"(sizeof dots_[0])
        : "memory");
  }

  Configuration found_;
  Words dots_[2 * height][2];
};

}  // namespace packmul::PACKMUL_ISA
