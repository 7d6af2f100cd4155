// Transposing a packed right-hand matrix.
#pragma once

#include "formats.h"

namespace jaxinfer {

using Quad = Word __attribute__((vector_size(16)));

// Four rows of four values, in the words of a format, become the four columns.
JAXINFER_INLINE void transpose_square(Quad (&rows)[4]) {
  const auto low = [](Quad a, Quad b) { return Quad{a[0], b[0], a[1], b[1]}; };
  const auto high = [](Quad a, Quad b) { return Quad{a[2], b[2], a[3], b[3]}; };
  const Quad even[] = {low(rows[0], rows[2]), high(rows[0], rows[2])};
  const Quad odd[] = {low(rows[1], rows[3]), high(rows[1], rows[3])};
  for (int i = 0; i < 2; ++i) {
    rows[2 * i] = low(even[i], odd[i]);
    rows[2 * i + 1] = high(even[i], odd[i]);
  }
}

// A word holds two rows of one column.
JAXINFER_INLINE void transpose_square(Quad (&pairs)[2]) {
  const Quad a = pairs[0], b = pairs[1];
  const Quad even = {a[0], a[2], b[0], b[2]}, odd = {a[1], a[3], b[1], b[3]};
  const Quad first = (even & 0xffff) | odd << 16, second = even >> 16 | (odd & 0xffff0000);
  pairs[0] = Quad{first[0], second[0], first[2], second[2]};
  pairs[1] = Quad{first[1], second[1], first[3], second[3]};
}

// From [rows / kPack][kPanel] words to [kPanel / kPack][rows]. `rows` is a multiple of 4.
template <class Format>
void transpose_panel(const Word* from, Word* to, int64_t rows) {
  constexpr int kPack = Format::kPack, kQuads = 4 / kPack;
  for (int column = 0; column < kPanel; column += 4)
    for (int64_t row = 0; row < rows; row += 4) {
      Quad square[kQuads];
      for (int i = 0; i < kQuads; ++i)
        square[i] = load<Quad>(from + (row / kPack + i) * kPanel + column);
      transpose_square(square);
      for (int i = 0; i < kQuads; ++i) store(to + (column / kPack + i) * rows + row, square[i]);
    }
}

// A panel of [words][kPanel], from its columns, each of which is a run of words.
inline void pack_panel(const Word* const* columns, Word* to, int64_t words) {
  int64_t word = 0;
  for (; word + 4 <= words; word += 4)
    for (int column = 0; column < kPanel; column += 4) {
      Quad square[4];
      for (int i = 0; i < 4; ++i) square[i] = load<Quad>(columns[column + i] + word);
      transpose_square(square);
      for (int i = 0; i < 4; ++i) store(to + (word + i) * kPanel + column, square[i]);
    }
  for (; word < words; ++word)
    for (int column = 0; column < kPanel; ++column)
      to[word * kPanel + column] = columns[column][word];
}

}  // namespace jaxinfer
