// bfloat16 products on Intel's AMX. Sixteen lines of a panel already have a tile's layout.
#pragma once

#include "simd.h"

#if defined(__AMX_BF16__) && defined(__AVX512BF16__) && defined(__linux__)
#define JAXINFER_AMX 1
#include <sys/syscall.h>
#include <unistd.h>

namespace jaxinfer::amx {

constexpr int kTileRows = 16, kTileSteps = 16, kTileWords = kTileSteps * kPanel, kLine = 64;

// Linux wants a process to ask first, and some sandboxes refuse.
inline bool is_allowed() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  static const bool answer = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return answer;
}

// Tiles 0 to 3 are sums, 4 and 5 are rows of the left matrix, and 6 and 7 are of the right one.
// Tiles 0, 1 and 4 get `upper` rows, and 2, 3 and 5 get `lower`.
inline void configure(uint8_t upper, uint8_t lower, uint8_t steps = kTileSteps) {
  const uint16_t left_bytes = steps * sizeof(Word);
  const struct alignas(64) {
    uint8_t palette[16];
    uint16_t bytes[16];
    uint8_t rows[16];
  } config{{1},
           {kLine, kLine, kLine, kLine, left_bytes, left_bytes, kLine, kLine},
           {upper, upper, lower, lower, upper, lower, steps, steps}};
  // GCC does not know what the tile instructions read, so every earlier store must be made.
  asm volatile("ldtilecfg %0" : : "m"(config) : "memory");
}

JAXINFER_INLINE void clear_sums() {
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
}

// out = left · four panels, over whole tiles of `steps`. A row's sums are the same in any batch.
inline void multiply_group(const Word* left, int64_t left_stride, int rows, const Word* group,
                           int64_t panel_words, int64_t steps, float* out, int64_t out_stride) {
  const int64_t left_bytes = 4 * left_stride, out_bytes = 4 * out_stride;
  // The next group arrives at an even pace: each turn below asks for this many lines of it.
  const int lines = divide_up(2 * kTileSteps, divide_up(rows, 2 * kTileRows));
  const Word* ahead = group + 4 * panel_words;
  for (; rows > kTileRows; rows -= 2 * kTileRows) {
    configure(kTileRows, std::min(rows - kTileRows, kTileRows));
    for (int panel = 0; panel < 4; panel += 2) {
      const Word* right = group + panel * panel_words;
      clear_sums();
      for (int64_t k = 0; k < steps; k += kTileSteps, right += kTileWords) {
        _tile_loadd(4, left + k, left_bytes);
        _tile_loadd(6, right, kLine);
        _tile_dpbf16ps(0, 4, 6);
        _tile_loadd(7, right + panel_words, kLine);
        _tile_dpbf16ps(1, 4, 7);
        _tile_loadd(5, left + kTileRows * left_stride + k, left_bytes);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
        for (int line = 0; line < lines; ++line, ahead += kPanel) __builtin_prefetch(ahead, 0, 2);
      }
      float* const upper = out + panel * kPanel;
      _tile_stored(0, upper, out_bytes);
      _tile_stored(1, upper + kPanel, out_bytes);
      _tile_stored(2, upper + kTileRows * out_stride, out_bytes);
      _tile_stored(3, upper + kTileRows * out_stride + kPanel, out_bytes);
    }
    left += 2 * kTileRows * left_stride;
    out += 2 * kTileRows * out_stride;
  }
  if (rows > 0) {
    configure(rows, rows);
    clear_sums();
    const Word* right = group;
    for (int64_t k = 0; k < steps; k += kTileSteps, right += kTileWords) {
      // Two tiles ahead, or in the next group. Taking the panels in turn gets more bandwidth.
      const Word* next = right + 2 * kTileWords + (k + 2 * kTileSteps < steps ? 0 : 3 * panel_words);
      auto panel = [&](int p) {
        for (int line = 0; line < kTileSteps / 4; ++line, next += kPanel)
          for (int each = 0; each < 4; ++each) __builtin_prefetch(next + each * panel_words, 0, 3);
        return right + p * panel_words;
      };
      _tile_loadd(4, left + k, left_bytes);
      _tile_stream_loadd(6, panel(0), kLine);
      _tile_dpbf16ps(0, 4, 6);
      _tile_stream_loadd(7, panel(1), kLine);
      _tile_dpbf16ps(1, 4, 7);
      _tile_stream_loadd(6, panel(2), kLine);
      _tile_dpbf16ps(2, 4, 6);
      _tile_stream_loadd(7, panel(3), kLine);
      _tile_dpbf16ps(3, 4, 7);
    }
    _tile_stored(0, out, out_bytes);
    _tile_stored(1, out + kPanel, out_bytes);
    _tile_stored(2, out + 2 * kPanel, out_bytes);
    _tile_stored(3, out + 3 * kPanel, out_bytes);
  }
  _tile_release();  // or each switch of threads would save 8 KB of tiles
}

// out = left · right, for up to 16 rows, with a right matrix in scattered parts of `kSteps` lines.
// part(panel, i) is where the i-th of a panel's `parts` begins.
template <int kSteps, class Part>
void multiply_parts(const Word* left, int64_t left_stride, int rows, Part part, int64_t part_stride,
                    int panels, int parts, float* out, int64_t out_stride) {
  const int64_t part_bytes = 4 * part_stride, out_bytes = 4 * out_stride;
  configure(rows, rows, kSteps);
  for (int first = 0; first < panels; first += 4) {
    // Past the last panel, its work is repeated.
    auto panel = [&](int p) { return std::min(first + p, panels - 1); };
    clear_sums();
    for (int i = 0; i < parts; ++i) {
      _tile_loadd(4, left + i * kSteps, 4 * left_stride);
      _tile_loadd(6, part(panel(0), i), part_bytes);
      _tile_dpbf16ps(0, 4, 6);
      _tile_loadd(7, part(panel(1), i), part_bytes);
      _tile_dpbf16ps(1, 4, 7);
      _tile_loadd(6, part(panel(2), i), part_bytes);
      _tile_dpbf16ps(2, 4, 6);
      _tile_loadd(7, part(panel(3), i), part_bytes);
      _tile_dpbf16ps(3, 4, 7);
    }
    _tile_stored(0, out + panel(0) * kPanel, out_bytes);
    _tile_stored(1, out + panel(1) * kPanel, out_bytes);
    _tile_stored(2, out + panel(2) * kPanel, out_bytes);
    _tile_stored(3, out + panel(3) * kPanel, out_bytes);
  }
  _tile_release();
}

}  // namespace jaxinfer::amx
#endif
