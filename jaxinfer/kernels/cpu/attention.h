// Causal attention over a paged KV cache, for a ragged batch, with the write of the new tokens.
//
// A page holds, for each KV head, tiles of 16 tokens: the keys as [dim / kPack][16] words, then the
// values as [16 / kPack][dim] words. Both are then right-hand matrices for `accumulate`. A float8
// cache has a byte in place of each value, and is widened a block at a time.
//
// Latent attention stores only the keys. A block's values are transposed out of them when it is
// read, which costs little beside the products of the many heads that share it.
#pragma once

#include "amx.h"
#include "formats.h"
#include "threads.h"
#include "transpose.h"

namespace jaxinfer {

struct Attention {
  const float* queries;       // [tokens, heads, head_dim]
  const float* keys;          // [tokens, kv_heads, head_dim]
  const float* values;        // as keys, unless latent_dim is set
  Word* cache;                // [pages, kv_heads, tiles in a page, 2 or 1, words in a tile]
  float* out;                 // [tokens, heads, latent_dim or head_dim]
  const int32_t* page_table;  // [slots, table_width]
  const int32_t* slots;       // [rows]
  const int32_t* counts;      // [rows] new tokens, which lie row after row; 0 in unused rows
  const int32_t* lengths;     // [rows] tokens in the sequence, with the new ones
  int64_t tokens, rows, heads, kv_heads, head_dim, page_size, table_width;
  float scale, soft_cap;  // these four are `AttentionParams` in interfaces.py
  const float* slopes;
  int64_t window;
  bool float8;
  bool sees_ahead;  // a token attends to its whole sequence, as in an encoder
  const float* sinks;  // [heads], or null
  int64_t latent_dim;  // if not 0, a value is this many leading elements of its key
};

template <class Format>
class PagedAttention {
 public:
  explicit PagedAttention(const Attention& problem)
      : p_(problem),
        group_(p_.heads / p_.kv_heads),
        parts_(p_.latent_dim ? 1 : 2),
        out_dim_(p_.latent_dim ? p_.latent_dim : p_.head_dim),
        dim_(divide_up(p_.head_dim, kPanel) * kPanel),
        value_dim_(divide_up(out_dim_, kPanel) * kPanel),
        tile_words_(dim_ * kPanel / Format::kPack),
        stored_words_(p_.float8 ? dim_ * kPanel / 4 : tile_words_),
        page_tiles_(divide_up(p_.page_size, kPanel)),
        query_words_(dim_ / Format::kPack * Format::kLeftWords),
        partial_floats_(value_dim_ + kPanel) {}

  void run(ThreadPool& pool) const {
    std::vector<Task> rows, tasks, merges;
    int64_t token = 0, partials = 0;
    const int64_t span = std::max<int64_t>(1, kTaskQueries / group_);
    for (int64_t row = 0; row < p_.rows; token += p_.counts[row++]) {
      const int64_t count = p_.counts[row], position = p_.lengths[row] - count;
      for (int64_t head = 0; count && head < p_.kv_heads; ++head) {
        const int32_t* const pages = p_.page_table + p_.slots[row] * p_.table_width;
        const Task all{pages, head, token, position, count, p_.lengths[row]};
        rows.push_back(all);
        if (count > span) {
          for (int64_t i = 0; i < count; i += span)
            tasks.push_back(
                {pages, head, token + i, position + i, std::min(span, count - i), all.length});
          continue;
        }
        // A few tokens are split along their context, so that a few streams fill every thread.
        merges.push_back(all);
        merges.back().partial = partials;
        for (int64_t block = first_block(all); block < end_block(all); ++block) {
          tasks.push_back({pages, head, token, position, count, all.length, block, partials});
          partials += count * group_;
        }
      }
    }
    thread_local Scratch scratch;
    float* const split = scratch.get<float>(partials * partial_floats_);
    pool.run(rows.size(), [&](int64_t i) {
      p_.float8 ? write<Float8>(rows[i]) : write<Format>(rows[i]);
    });
    pool.run(tasks.size(), [&](int64_t i) { attend(tasks[i], split); });
    pool.run(merges.size(), [&](int64_t i) {
      float* const total = split + merges[i].partial * partial_floats_;
      const int64_t queries = merges[i].count * group_;
      for (int64_t block = 1; block < end_block(merges[i]) - first_block(merges[i]); ++block)
        merge(total, total + block * queries * partial_floats_, queries);
      emit(merges[i], total);
    });
    const int64_t width = p_.heads * out_dim_;
    std::fill(p_.out + token * width, p_.out + p_.tokens * width, 0.f);
  }

 private:
  // Each block of the context gets its own softmax, and blocks are merged in order. So a token's
  // result does not depend on how the work was cut up.
  static constexpr int kBlockTiles = 16, kBlock = kBlockTiles * kPanel;
  static constexpr int kTileSteps = kPanel / Format::kPack;
  static constexpr int kWeightWords = kBlock / Format::kPack * Format::kLeftWords;
  static constexpr int kTaskQueries = 48;

  // Neighbouring tokens of one sequence, for the query heads that share one KV head.
  struct Task {
    const int32_t* pages;
    int64_t head, token, position, count, length;
    int64_t block = -1;   // the only block to read, if the context is split
    int64_t partial = 0;  // where its result goes then
  };
  struct Tile {
    const Word *keys, *values;
    int32_t position, filled;
  };

  int64_t tile_of(int64_t position) const {
    return position / p_.page_size * page_tiles_ + position % p_.page_size / kPanel;
  }
  int64_t newest_seen(const Task& t, int64_t token) const {
    return p_.sees_ahead ? t.length - 1 : t.position + token;
  }
  int64_t tiles(const Task& t) const { return tile_of(newest_seen(t, t.count - 1)) + 1; }
  int64_t oldest_seen(int64_t position) const {
    return p_.window ? std::max<int64_t>(0, position + 1 - p_.window) : 0;
  }
  int64_t first_block(const Task& t) const { return tile_of(oldest_seen(t.position)) / kBlockTiles; }
  int64_t end_block(const Task& t) const { return divide_up(tiles(t), kBlockTiles); }
  Word* tile_address(const Task& t, int64_t tile) const {
    const int64_t page = t.pages[tile / page_tiles_];
    const int64_t index = (page * p_.kv_heads + t.head) * page_tiles_ + tile % page_tiles_;
    return p_.cache + index * parts_ * stored_words_;
  }
  int64_t head_of(const Task& t, int64_t query) const { return t.head * group_ + query % group_; }
  int64_t line_of(const Task& t, int64_t query) const {
    return (t.token + query / group_) * p_.heads + head_of(t, query);
  }

  template <class Storage>
  void write(const Task& t) const {
    using Stored = decltype(Storage::narrow(0));
    constexpr int kPack = Format::kPack;
    thread_local Scratch scratch;
    Stored* const row = scratch.get<Stored>(dim_);
    std::fill_n(row, dim_, 0);
    for (int64_t i = 0; i < t.count; ++i) {
      const int64_t position = t.position + i, place = position % p_.page_size % kPanel;
      Word* const tile = tile_address(t, tile_of(position));
      // A weight of zero would not cancel a NaN that the tile's last owner left.
      if (place == 0) std::memset(tile, 0, parts_ * stored_words_ * sizeof(Word));
      Stored* const keys = reinterpret_cast<Stored*>(tile) + place * kPack;
      const int64_t from = ((t.token + i) * p_.kv_heads + t.head) * p_.head_dim;
      const int64_t size = p_.head_dim;
      narrow_row<Storage>(p_.keys + from, size, row);
      for (int64_t d = 0; d < size; d += kPack)
        std::memcpy(keys + d * kPanel, row + d, sizeof row[0] * kPack);
      if (p_.latent_dim) continue;
      Stored* const values = reinterpret_cast<Stored*>(tile + stored_words_) +
                             place / kPack * dim_ * kPack + place % kPack;
      narrow_row<Storage>(p_.values + from, size, row);
      for (int64_t d = 0; d < size; ++d) values[d * kPack] = row[d];
    }
  }

  // Apart from the scattered writes, so that it is vectorised.
  template <class Storage, class Stored>
  static void narrow_row(const float* __restrict from, int64_t size, Stored* __restrict to) {
    for (int64_t d = 0; d < size; ++d) to[d] = Storage::narrow(from[d]);
  }

  void attend(const Task& t, float* split) const {
    const int64_t count = t.count * group_;
    thread_local Scratch query_scratch, partial_scratch;
    Word* const queries = query_scratch.get<Word>(count * query_words_);
    float* const total = partial_scratch.get<float>(2 * count * partial_floats_ + dim_);
    float* const part = total + count * partial_floats_;
    std::fill(part, part + dim_, 0.f);
    for (int64_t q = 0; q < count; ++q) {
      std::copy_n(p_.queries + line_of(t, q) * p_.head_dim, p_.head_dim, part);
      Format::prepare(part, queries + q * query_words_, dim_);
    }
    if (t.block >= 0) return attend_block(t, t.block, queries, split + t.partial * partial_floats_);
    attend_block(t, first_block(t), queries, total);
    for (int64_t block = first_block(t) + 1; block < end_block(t); ++block) {
      attend_block(t, block, queries, part);
      merge(total, part, count);
    }
    emit(t, total);
  }

  // A partial result is the weighted sums, then the largest score, then the sum of the weights.
  void attend_block(const Task& t, int64_t block, const Word* queries, float* partials) const {
    Tile list[kBlockTiles];
    const int live = std::min<int64_t>(kBlockTiles, tiles(t) - block * kBlockTiles);
    // Pages before the window may now be another sequence's, and a weight of zero would not
    // cancel a NaN in them. Their scores are masked, so the window's first tile is read instead.
    const int64_t first_tile = tile_of(oldest_seen(t.position));
    for (int i = 0; i < kBlockTiles; ++i) {
      const int64_t tile = block * kBlockTiles + std::min(i, live - 1);
      const int32_t offset = tile % page_tiles_ * kPanel;
      const Word* const keys = tile_address(t, std::max(tile, first_tile));
      list[i] = {keys, keys + stored_words_, int32_t(tile / page_tiles_ * p_.page_size + offset),
                 int32_t(p_.page_size - offset)};
    }
    if (p_.float8) widen(list, live);
    if (p_.latent_dim) transpose_values(list, live);
    const bool is_in_cache = p_.float8 || p_.latent_dim;
#if JAXINFER_AMX
    if (std::is_same_v<Format, BFloat16> && amx::is_allowed())
      return attend_with_amx(t, queries, list, live, !is_in_cache, partials);
#endif
    for_row_passes(t.count * group_, [&](auto rows, int first, int pass) {
      constexpr int kRows = decltype(rows)::value;
      alignas(64) float scores[kRows][kBlock];
      alignas(64) Word weights[kRows][kWeightWords];
      float* const out = partials + first * partial_floats_;
      score(queries + first * query_words_, list, live, pass == 0 && !is_in_cache, scores);
      for (int r = 0; r < kRows; ++r)
        soften(t, first + r, scores[r], list, live, weights[r], out + r * partial_floats_);
      constexpr int kVectors = vectors_for(kRows);
      int64_t d = 0;
      for (; d + kVectors * kLanes <= value_dim_; d += kVectors * kLanes)
        weigh<kRows, kVectors>(weights, list, live, d, out);
      for (; d < value_dim_; d += kLanes) weigh<kRows, 1>(weights, list, live, d, out);
    });
  }

#if JAXINFER_AMX
  void attend_with_amx(const Task& t, const Word* queries, const Tile* list, int live, bool cold,
                       float* partials) const {
    auto keys = [&](int tile, int i) { return list[tile].keys + i * kTileSteps * kPanel; };
    auto values = [&](int panel, int tile) { return list[tile].values + panel * kPanel; };
    for (int i = 0; cold && i < live; ++i)
      for (int64_t word = 0; word < 2 * tile_words_; word += 16)
        __builtin_prefetch(list[i].keys + word, 0, 2);
    for (int64_t first = 0; first < t.count * group_; first += amx::kTileRows) {
      const int rows = std::min<int64_t>(amx::kTileRows, t.count * group_ - first);
      alignas(64) float scores[amx::kTileRows][kBlock];
      alignas(64) Word weights[amx::kTileRows][kWeightWords];
      float* const out = partials + first * partial_floats_;
      amx::multiply_parts<kTileSteps>(queries + first * query_words_, query_words_, rows, keys,
                                      kPanel, live, dim_ / kPanel, scores[0], kBlock);
      for (int r = 0; r < rows; ++r) {
        for (int i = 0; i < live * kPanel; i += kLanes)
          store(scores[r] + i, load<Floats>(scores[r] + i) * p_.scale);
        soften(t, first + r, scores[r], list, live, weights[r], out + r * partial_floats_);
      }
      amx::multiply_parts<kTileSteps>(weights[0], kWeightWords, rows, values, value_dim_,
                                      value_dim_ / kPanel, live, out, partial_floats_);
    }
  }
#endif

  void widen(Tile* list, int live) const {
    using Stored = typename Format::Stored;
    thread_local Scratch scratch;
    Word* const wide = scratch.get<Word>(kBlockTiles * parts_ * tile_words_);
    const int64_t count = parts_ * dim_ * kPanel;
    for (int i = 0; i < live; ++i) {
      const uint8_t* __restrict from = reinterpret_cast<const uint8_t*>(list[i].keys);
      Stored* __restrict to = reinterpret_cast<Stored*>(wide) + i * count;
      for (int64_t j = 0; j < count; ++j) to[j] = Format::truncate(Float8::widen(from[j]));
    }
    for (int i = 0; i < kBlockTiles; ++i) {
      list[i].keys = wide + std::min(i, live - 1) * parts_ * tile_words_;
      list[i].values = list[i].keys + tile_words_;
    }
  }

  void transpose_values(Tile* list, int live) const {
    const int64_t words = value_dim_ * kTileSteps;
    thread_local Scratch scratch;
    Word* values = scratch.get<Word>(kBlockTiles * words);
    for (int i = 0; i < live; ++i, values += words) {
      transpose_panel<Format>(list[i].keys, values, value_dim_);
      list[i].values = values;
    }
  }

  template <int kRows>
  void score(const Word* queries, const Tile* list, int live, bool cold,
             float (&scores)[kRows][kBlock]) const {
    constexpr int kVectors = vectors_for(kRows), kWidth = kVectors * kLanes;
    for (int first = 0; first < live * kPanel; first += kWidth) {
      const Word* right[kVectors];
      for (int v = 0, column = first; v < kVectors; ++v, column += kLanes)
        right[v] = list[column / kPanel].keys + column % kPanel;
      // Pages are scattered, so the CPU cannot guess that these values are wanted next.
      for (int i = first / kPanel; cold && i < (first + kWidth) / kPanel; ++i)
        for (int64_t word = 0; word < tile_words_; word += 16)
          __builtin_prefetch(list[i].values + word, 0, 2);
      Floats sums[kRows][kVectors] = {};
      accumulate<Format>(sums, queries, query_words_, right, kPanel, dim_ / Format::kPack);
      for_each_sum(sums, [&](Floats& sum, int r, int v) {
        store(&scores[r][first + v * kLanes], sum * p_.scale);
      });
    }
  }

  // Turns one query's scores into weights, and notes their maximum and their sum in `partial`.
  void soften(const Task& t, int64_t query, float* scores, const Tile* list, int live,
              Word* weights, float* partial) const {
    const int32_t position = newest_seen(t, query / group_);
    const float slope = p_.slopes ? p_.slopes[head_of(t, query)] : 0;
    float* const notes = partial + value_dim_;
    Ints lane;
    for (int i = 0; i < kLanes; ++i) lane[i] = i;
    const int32_t oldest = oldest_seen(position);
    const float cap = p_.soft_cap;
    Floats largest = splat(kNoScore);
    // Most blocks are whole tiles that the query sees.
    const bool is_plain = !cap && !slope && p_.page_size % kPanel == 0 && list[0].position >= oldest;
    const int plain = is_plain ? std::clamp(position + 1 - list[0].position, 0, live * kPanel) : 0;
    int i = 0;
    for (; i + 2 * kLanes <= plain; i += 2 * kLanes) {
      const Floats a = load<Floats>(scores + i), b = load<Floats>(scores + i + kLanes);
      const Floats larger = a > b ? a : b;
      largest = larger > largest ? larger : largest;
    }
    for (; i < live * kPanel; i += kLanes) {
      const Tile& tile = list[i / kPanel];
      const int32_t start = tile.position + i % kPanel;
      const int32_t end = std::min(position + 1, tile.position + tile.filled);
      const Ints key = start + lane;
      Floats score = load<Floats>(scores + i);
      if (cap) score = cap * tanh(score / cap);
      if (slope) score += slope * __builtin_convertvector(key - position, Floats);
      if (start + kLanes > end) score = key < end ? score : splat(-INFINITY);
      if (start < oldest) score = key >= oldest ? score : splat(-INFINITY);
      store(scores + i, score);
      largest = score > largest ? score : largest;
    }
    notes[0] = reduce(largest, [](float a, float b) { return std::max(a, b); });
    Floats sum = {};
    for (int i = 0; i < live * kPanel; i += kLanes) {
      const Floats weight = exp_negative(load<Floats>(scores + i) - notes[0]);
      store(scores + i, weight);
      sum += weight;
    }
    notes[1] = sum_of_lanes(sum);
    Format::prepare(scores, weights, live * kPanel);
  }

  template <int kRows, int kVectors>
  void weigh(const Word (&weights)[kRows][kWeightWords], const Tile* list, int live, int64_t d,
             float* out) const {
    Floats sums[kRows][kVectors] = {};
    for (int i = 0; i < live; ++i) {
      const Word* right[kVectors];
      for (int v = 0; v < kVectors; ++v) right[v] = list[i].values + d + v * kLanes;
      accumulate<Format>(sums, weights[0] + i * kTileSteps * Format::kLeftWords, kWeightWords,
                         right, value_dim_, kTileSteps);
    }
    for_each_sum(sums, [&](Floats& sum, int r, int v) {
      store(out + r * partial_floats_ + d + v * kLanes, sum);
    });
  }

  void merge(float* total, const float* part, int64_t count) const {
    for (; count--; total += partial_floats_, part += partial_floats_) {
      const float largest = std::max(total[value_dim_], part[value_dim_]);
      const Floats scales = exp_negative(Floats{total[value_dim_], part[value_dim_]} - largest);
      for (int64_t d = 0; d <= value_dim_; d += kLanes)  // the last holds the sum of the weights
        store(total + d, multiply_add(load<Floats>(part + d), splat(scales[1]),
                                      load<Floats>(total + d) * scales[0]));
      total[value_dim_] = largest;
    }
  }

  void emit(const Task& t, const float* total) const {
    for (int64_t q = 0; q < t.count * group_; ++q, total += partial_floats_) {
      float* const out = p_.out + line_of(t, q) * out_dim_;
      const float sink = p_.sinks ? std::exp(p_.sinks[head_of(t, q)] - total[value_dim_]) : 0;
      const float scale = 1 / (total[value_dim_ + 1] + sink);
      for (int64_t d = 0; d < out_dim_; ++d) out[d] = total[d] * scale;
    }
  }

  // Finite, so that a block which a query cannot see yet gets weights of zero and not NaN.
  static constexpr float kNoScore = -1e30f;

  const Attention p_;
  const int64_t group_, parts_, out_dim_, dim_, value_dim_, tile_words_, stored_words_, page_tiles_,
      query_words_, partial_floats_;
};

}  // namespace jaxinfer
