// The kernels against plain loops, without JAX, so that they can be built for any instruction set.
#include <cstdio>
#include <random>

#include "attention.h"
#include "blocks.h"
#include "linear.h"
#include "mxfp4.h"
#include "recurrence.h"
#include "transpose.h"

using namespace jaxinfer;

namespace {

std::mt19937 generator(0);
int failures = 0;

// Multiples of 1/64, which bfloat16 holds exactly.
std::vector<float> random_values(size_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = (int(generator() % 129) - 64) / 64.f;
  return values;
}

void expect_near(const char* what, double got, double wanted, double tolerance) {
  if (!(std::abs(got - wanted) <= tolerance) && failures++ < 5)
    std::printf("%s: %g, not %g\n", what, got, wanted);
}

template <class Format>
void check_linear(ThreadPool& pool, int rows, int inputs, int outputs) {
  const auto x = random_values(rows * inputs), w = random_values(inputs * outputs);
  constexpr int kPack = Format::kPack;
  const int steps = divide_up(inputs, kPack);
  std::vector<typename Format::Stored> packed(steps * kPack * outputs);
  for (int k = 0; k < inputs; ++k)
    for (int n = 0; n < outputs; ++n)
      packed[((n / 16 * steps + k / kPack) * 16 + n % 16) * kPack + k % kPack] =
          Format::narrow(w[k * outputs + n]);
  std::vector<float> out(rows * outputs);
  linear<Format>({x.data(), (const Word*)packed.data(), out.data(), &rows, 1, rows, inputs, outputs},
                 pool);
  for (int r = 0; r < rows; ++r)
    for (int n = 0; n < outputs; ++n) {
      double sum = 0;
      for (int k = 0; k < inputs; ++k) sum += x[r * inputs + k] * w[k * outputs + n];
      expect_near("linear", out[r * outputs + n], sum, 1e-3);
    }
}

// The first row and column have the largest sums that there can be.
void check_int8(ThreadPool& pool, int rows, int inputs) {
  auto x = random_values(rows * inputs);
  std::fill_n(x.begin(), inputs, 1.f);
  const auto scales = random_values(64);
  const int steps = divide_up(inputs, 32) * 8;
  std::vector<uint8_t> packed(steps * 4 * 64);
  for (size_t i = 0; i < packed.size(); ++i) packed[i] = i % 128 < 4 ? 255 : generator();
  std::vector<float> out(rows * 64);
  for (bool may_round : {false, true}) {
    linear_blocks({x.data(), (const Word*)packed.data(), out.data(), &rows, 1, rows, inputs, 64},
                  {8}, may_round, pool, {scales.data(), 64});
    for (int i = 0; i < rows * 64; ++i) {
      double sum = 0;
      for (int k = 0; k < inputs; ++k)
        sum += x[i / 64 * inputs + k] * (packed[((i % 64 / 32 * steps + k / 4) * 32 + i % 32) * 4 + k % 4] - 128);
      const double rounding = 0.02 * (std::abs(sum) + 128 * std::sqrt(inputs));
      expect_near("int8", out[i], sum * scales[i % 64], may_round ? rounding : 0.1);
    }
  }
}

void check_mxfp4(ThreadPool& pool, int rows, int inputs) {
  const float sizes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  const auto x = random_values(rows * inputs);
  const int lines = divide_up(inputs, 128) * 17;
  std::vector<Word> packed(4 * lines * 16);
  for (size_t i = 0; i < packed.size(); ++i)  // scales are from 124 to 127
    packed[i] = i / 16 % 17 ? generator() : 0x7c7c7c7c | (generator() & 0x03030303);
  std::vector<float> out(rows * 64);
  linear_mxfp4({x.data(), packed.data(), out.data(), &rows, 1, rows, inputs, 64}, pool);
  for (int i = 0; i < rows * 64; ++i) {
    double sum = 0;
    for (int k = 0; k < inputs; ++k) {
      const Word* tile = &packed[(i % 64 / 16 * lines + k / 128 * 17) * 16 + i % 16];
      const int code = tile[(1 + k % 128 / 8) * 16] >> k % 8 * 4, scale = *tile >> k % 128 / 32 * 8 & 255;
      sum += x[i / 64 * inputs + k] * std::ldexp(sizes[code & 7], scale - 127) * (code & 8 ? -1 : 1);
    }
    expect_near("mxfp4", out[i], sum, 1e-4);
  }
}

// From -1 to 1, subnormals included.
uint16_t random_float16() { return generator() % 0x3c00 | generator() % 2 << 15; }

double float16_value(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const double size = std::ldexp(exponent ? 1024 + fraction : 2 * fraction, exponent - 25);
  return bits >> 15 ? -size : size;
}

void check_float16(ThreadPool& pool, int rows, int inputs) {
  const auto x = random_values(rows * inputs);
  std::vector<uint16_t> packed(inputs * 64);
  for (uint16_t& bits : packed) bits = random_float16();
  std::vector<float> out(rows * 64);
  linear<Float16>({x.data(), (const Word*)packed.data(), out.data(), &rows, 1, rows, inputs, 64}, pool);
  for (int i = 0; i < rows * 64; ++i) {
    double sum = 0;
    for (int k = 0; k < inputs; ++k)
      sum += x[i / 64 * inputs + k] * float16_value(packed[(i % 64 / 16 * inputs + k) * 16 + i % 16]);
    expect_near("float16", out[i], sum, 1e-5);
  }
}

// With float16 scales and no offsets. The inputs round to themselves, except for 8 bits.
void check_blocks(ThreadPool& pool, int bits, int block, bool is_float) {
  const int rows = 3, inputs = 96, unit_bytes = 32 * (2 + block * bits / 8);
  std::vector<float> x(rows * inputs), out(rows * 64);
  for (size_t i = 0; i < x.size(); ++i) x[i] = i % 32 && i >= inputs ? int(generator() % 255) - 127 : 127;
  std::vector<uint8_t> packed(2 * inputs / block * unit_bytes);
  for (size_t i = 0; i < packed.size(); i += 2) {  // the first column has the largest codes
    const int byte = i % unit_bytes - 64;
    store<uint16_t>(&packed[i], byte < 0 ? random_float16() : byte % 128 < 4 ? 0xffff : generator());
  }
  const BlockFormat format{bits, block, 0, BlockFormat::kFloat16, BlockFormat::kMiddle, is_float};
  const double sizes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  for (bool may_round : {false, true}) {
    linear_blocks({x.data(), (const Word*)packed.data(), out.data(), &rows, 1, rows, inputs, 64},
                  format, may_round, pool);
    for (int i = 0; i < rows * 64; ++i) {
      double sum = 0;
      for (int k = 0; k < inputs; ++k) {
        const uint8_t* unit = &packed[(i % 64 / 32 * inputs + k) / block * unit_bytes];
        auto byte = [&](int line) { return unit[64 + line * 128 + i % 32 * 4 + k % 4]; };
        const int step = k % block / 4, place = step * (bits - 4);
        int code = bits == 8 ? byte(step) : byte(step / 2) >> step % 2 * 4 & 15;
        if (bits % 4) code |= (byte(block / 8 + place / 8) >> place % 8 & (1 << bits - 4) - 1) << 4;
        const double value = is_float ? sizes[code & 7] * (code & 8 ? -1 : 1) : code - (1 << bits - 1);
        sum += x[i / 64 * inputs + k] * value * float16_value(load<uint16_t>(unit + i % 32 * 2));
      }
      expect_near("blocks", out[i], sum, may_round && bits == 8 ? 2000 + 0.02 * std::abs(sum) : 2e-3 * (1 << bits));
    }
  }
}

template <class Format>
void check_attention(ThreadPool& pool, int heads, int dim, int page_size, int latent_dim = 0) {
  const int length = 300, pages = divide_up(length, page_size), slot = 0;
  const auto q = random_values(length * heads * dim);
  const auto k = random_values(length * dim), v = latent_dim ? k : random_values(length * dim);
  const int out_dim = latent_dim ? latent_dim : dim;
  const int page_words = divide_up(page_size, 16) * 2 * divide_up(dim, 16) * 256 / Format::kPack;
  std::vector<Word> cache(pages * page_words, ~0u);
  std::vector<int32_t> table(pages);
  for (int i = 0; i < pages; ++i) table[i] = pages - 1 - i;
  std::vector<float> out(q.size());
  for (int32_t start = 0, count = 1; start < length; start += count, count = count > 1 ? 1 : 41) {
    count = std::min(count, length - start);
    const int32_t end = start + count;
    PagedAttention<Format>({&q[start * heads * dim], &k[start * dim], &v[start * dim], cache.data(),
                            &out[start * heads * out_dim], table.data(), &slot, &count, &end, count,
                            1, heads, 1, dim, page_size, pages, 0.5f, 0, nullptr, 0, false, false,
                            nullptr, latent_dim})
        .run(pool);
  }
  const bool rounds_weights = Format::kLeftWords < Format::kPack;
  for (int query = 0; query < length * heads; ++query) {
    std::vector<double> sums(dim);
    double total = 0;
    for (int t = 0; t <= query / heads; ++t) {
      double score = 0;
      for (int d = 0; d < dim; ++d) score += q[query * dim + d] * k[t * dim + d];
      total += std::exp(score * 0.5);
      for (int d = 0; d < dim; ++d) sums[d] += std::exp(score * 0.5) * v[t * dim + d];
    }
    for (int d = 0; d < out_dim; ++d)
      expect_near("attention", out[query * out_dim + d], sums[d] / total, rounds_weights ? 4e-3 : 1e-4);
  }
}

template <class Format>
void check_transpose(int rows) {
  constexpr int kPack = Format::kPack;
  const auto values = random_values(rows * kPanel);
  std::vector<typename Format::Stored> from(values.size()), to(values.size());
  for (size_t i = 0; i < values.size(); ++i) from[i] = Format::narrow(values[i]);
  transpose_panel<Format>((const Word*)from.data(), (Word*)to.data(), rows);
  for (int r = 0; r < rows; ++r)
    for (int c = 0; c < kPanel; ++c)
      expect_near("transpose", to[(c / kPack * rows + r) * kPack + c % kPack],
                  from[(r / kPack * kPanel + c) * kPack + r % kPack], 0);
}

// Calls `step(start, count, runs)` for each chunk of one sequence, whose state is in row 1.
template <class Step>
void in_chunks(int32_t length, Step step) {
  const int32_t row = 1;
  for (int32_t start = 0, count = 1; start < length; start += count, count = count > 1 ? 1 : 7) {
    count = std::min(count, length - start);
    const int32_t end = start + count;
    step(start, count, runs_of(&row, &count, &end, 1));
  }
}

void check_convolution(ThreadPool& pool, int channels, int width) {
  const int length = 20;
  const auto x = random_values(length * channels), taps = random_values(width * channels);
  const auto bias = random_values(channels);
  std::vector<float> tails(2 * (width - 1) * channels, NAN), out(x.size());
  in_chunks(length, [&](int start, int count, const std::vector<Run>& runs) {
    convolve({&x[start * channels], taps.data(), bias.data(), tails.data(), &out[start * channels],
              count, channels, width},
             runs, pool);
  });
  for (int t = 0; t < length; ++t)
    for (int c = 0; c < channels; ++c) {
      double sum = bias[c];
      for (int age = 0; age < width && age <= t; ++age)
        sum += x[(t - age) * channels + c] * taps[(width - 1 - age) * channels + c];
      expect_near("convolution", out[t * channels + c], sum, 1e-5);
    }
}

void check_scan(ThreadPool& pool, bool delta_rule) {
  const int length = 20, heads = 3, key_dim = 5, strips = 2, dim = strips * kStateStrip;
  const auto q = random_values(length * key_dim), k = random_values(length * key_dim);
  const auto v = random_values(length * heads * dim);
  const auto decay = random_values(length * heads), beta = random_values(length * heads);
  std::vector<float> matrices(2 * heads * key_dim * dim, NAN), out(v.size());
  in_chunks(length, [&](int start, int count, const std::vector<Run>& runs) {
    const int first = start * heads;
    scan({&q[start * key_dim], &k[start * key_dim], &v[first * dim], &decay[first],
          delta_rule ? &beta[first] : nullptr, matrices.data(), &out[first * dim], count, 1, heads,
          key_dim, strips},
         runs, pool);
  });
  for (int column = 0; column < heads * dim; ++column) {
    std::vector<double> state(key_dim);
    for (int t = 0; t < length; ++t) {
      const int head = t * heads + column / dim, at = t * heads * dim + column;
      double held = 0, sum = 0;
      for (int d = 0; d < key_dim; ++d) {
        state[d] *= decay[head];
        held += k[t * key_dim + d] * state[d];
      }
      const double written = delta_rule ? beta[head] * (v[at] - held) : v[at];
      for (int d = 0; d < key_dim; ++d) {
        state[d] += k[t * key_dim + d] * written;
        sum += q[t * key_dim + d] * state[d];
      }
      expect_near("scan", out[at], sum, 1e-4);
    }
  }
}

template <class Format>
void check(ThreadPool& pool) {
  for (int rows : {1, 2, 3, 4, 5, 6, 16, 17, 33, 101}) check_linear<Format>(pool, rows, 1601, 128);
  for (int inputs : {30, 32, 94}) check_linear<Format>(pool, 20, inputs, 64);
  check_attention<Format>(pool, 1, 64, 16);
  check_attention<Format>(pool, 2, 80, 32);
  check_attention<Format>(pool, 5, 22, 23);
  check_attention<Format>(pool, 3, 40, 16, 24);
  check_transpose<Format>(20);
}

}  // namespace

int main() {
  ThreadPool pool(*new Workers(3), 0);
  check<Float32>(pool);
  check<BFloat16>(pool);
  for (int rows : {1, 6, 11}) check_int8(pool, rows, 3203);
  for (int rows : {1, 6, 11}) check_mxfp4(pool, rows, 864);
  for (int rows : {1, 6}) check_float16(pool, rows, 34);
  for (int bits : {4, 5, 6, 8}) check_blocks(pool, bits, 32, false);
  for (int bits : {4, 6, 8}) check_blocks(pool, bits, 16, false);
  for (int block : {16, 32}) check_blocks(pool, 4, block, true);
  for (int width : {3, 4}) check_convolution(pool, 1031, width);
  for (bool delta_rule : {false, true}) check_scan(pool, delta_rule);
  return failures > 0;
}
