// Intel's matrix unit, which has eight registers of 16 rows of 16 words.
//
// Where a build has no such instructions, `MatrixUnit` imitates them. That gains nothing, but lets
// every CPU test the code that uses them.
#pragma once

#include "simd.h"

#if defined(__AVX512F__) && defined(__linux__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define JAXPAD_AMX
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace jaxpad {

constexpr Int kSide = 16;

// Registers are numbered. In memory, the rows of one lie `pitch` words apart.
class MatrixUnit {
 public:
#ifdef JAXPAD_AMX
  static constexpr bool kIsReal = true;

  // The first call asks Linux to let this process use the registers.
  static bool is_usable() {
    static const bool answer = [] {
      constexpr unsigned kPairsAndTiles = 1 << 22 | 1 << 24;
      constexpr int kRequestPermission = 0x1023, kTileData = 18;
      unsigned a, b, c, d;
      return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & kPairsAndTiles) == kPairsAndTiles &&
             syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
    }();
    return answer;
  }

  MatrixUnit() {
    struct alignas(64) {
      std::uint8_t palette, start_row, reserved[14];
      std::uint16_t row_bytes[16];
      std::uint8_t rows[16];
    } shapes = {1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    asm volatile("ldtilecfg %0" : : "m"(shapes));
  }
  ~MatrixUnit() { asm volatile("tilerelease"); }

  template <int kTo>
  JAXPAD_INLINE void zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(kTo));
  }
  template <int kTo>
  JAXPAD_INLINE void load(const float* from, Int pitch) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2"
                 :
                 : "r"(from), "r"(4 * pitch), "i"(kTo)
                 : "memory");
  }
  template <int kFrom>
  JAXPAD_INLINE void store(float* to, Int pitch) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)"
                 :
                 : "r"(to), "r"(4 * pitch), "i"(kFrom)
                 : "memory");
  }
  template <int kSums, int kLeft, int kRight>
  JAXPAD_INLINE void add_product() {
    asm volatile("tdpbf16ps %%tmm%c0, %%tmm%c1, %%tmm%c2" : : "i"(kRight), "i"(kLeft), "i"(kSums));
  }
#else
  static constexpr bool kIsReal = false;
  static bool is_usable() { return has_pair_products(); }

  template <int kTo>
  void zero() {
    clear(registers_[kTo][0], kSide * kSide);
  }
  template <int kTo>
  void load(const float* from, Int pitch) {
    for (Int row = 0; row < kSide; ++row) copy(registers_[kTo][row], from + row * pitch, kSide);
  }
  template <int kFrom>
  void store(float* to, Int pitch) {
    for (Int row = 0; row < kSide; ++row) copy(to + row * pitch, registers_[kFrom][row], kSide);
  }
  template <int kSums, int kLeft, int kRight>
  void add_product() {
    for_each_index({kSide, kSide, kSide / kLanes}, [&](Ints at) {
      const auto [row, term, vector] = at;
      float* sums = registers_[kSums][row] + vector * kLanes;
      const Vec left = splat(registers_[kLeft][row][term]);
      const Vec right = jaxpad::load(registers_[kRight][term] + vector * kLanes);
      jaxpad::store(sums, add_pair_products(jaxpad::load(sums), left, right));
    });
  }

 private:
  float registers_[8][kSide][kSide];
#endif
};

}  // namespace jaxpad
