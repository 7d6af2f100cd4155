// The kernels as XLA custom calls. The Python files beside this one describe the shapes.
#include <sys/mman.h>

#include "attention.h"
#include "blocks.h"
#include "linear.h"
#include "mxfp4.h"
#include "recurrence.h"
#include "rows.h"
#include "sampler.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using namespace jaxinfer;

XLA_FFI_REGISTER_ENUM_ATTR_DECODING(BlockFormat::Scale);
XLA_FFI_REGISTER_ENUM_ATTR_DECODING(BlockFormat::Offset);
XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(BlockFormat, ffi::StructMember<int64_t>("bits"),
                                      ffi::StructMember<int64_t>("block"),
                                      ffi::StructMember<int64_t>("super_block"),
                                      ffi::StructMember<BlockFormat::Scale>("scale"),
                                      ffi::StructMember<BlockFormat::Offset>("offset"),
                                      ffi::StructMember<bool>("is_float"));

namespace {

using F32 = ffi::Buffer<ffi::F32>;
using S32 = ffi::Buffer<ffi::S32>;
using U32 = ffi::Buffer<ffi::U32>;

Workers* workers;

// A Region of arena.py.
template <class T>
const T* region(ffi::AnyBuffer array, S32 line) {
  return static_cast<const T*>(array.untyped_data()) + int64_t{*line.typed_data()} * 64 / sizeof(T);
}

Linear linear_of(F32 x, ffi::AnyBuffer weights, S32 line, S32 sizes, F32 out) {
  return {x.typed_data(),
          region<Word>(weights, line),
          out.typed_data(),
          sizes.typed_data(),
          int64_t(sizes.element_count()),
          x.dimensions()[0],
          x.dimensions()[1],
          out.dimensions()[1]};
}

ffi::Error run_linear(int32_t device, F32 x, ffi::AnyBuffer weights, S32 line, S32 sizes,
                      ffi::Result<F32> out, std::string_view format) {
  ThreadPool pool(*workers, device);
  const auto run = format == "mxfp4"      ? linear_mxfp4
                   : format == "bfloat16" ? linear<BFloat16>
                   : format == "float16"  ? linear<Float16>
                                          : linear<Float32>;
  run(linear_of(x, weights, line, sizes, *out), pool);
  return ffi::Error::Success();
}

ffi::Error run_linear_blocks(int32_t device, F32 x, ffi::AnyBuffer weights, S32 line, S32 sizes,
                             ffi::Result<F32> out, ffi::AnyBuffer scales, S32 scales_line,
                             BlockFormat format, bool may_round, int64_t scaled) {
  ThreadPool pool(*workers, device);
  linear_blocks(linear_of(x, weights, line, sizes, *out), format, may_round, pool,
                {region<float>(scales, scales_line), scaled});
  return ffi::Error::Success();
}

ffi::Error run_block_columns(int32_t device, U32 weights, S32 indices, ffi::Result<F32> out,
                             BlockFormat format) {
  ThreadPool pool(*workers, device);
  block_columns(static_cast<const char*>(weights.untyped_data()), format, out->dimensions()[1],
                indices.typed_data(), indices.element_count(), out->typed_data(), pool);
  return ffi::Error::Success();
}

ffi::Error run_attention(int32_t device, F32 queries, F32 keys, F32 values, U32, S32 first_page,
                         S32 page_table, S32 slots, S32 counts, S32 lengths, F32 slopes, F32 sinks,
                         ffi::Result<F32> out, ffi::Result<U32> cache, bool bfloat16,
                         int64_t page_size, float scale, float soft_cap, int64_t window,
                         bool float8, bool sees_ahead) {
  ThreadPool pool(*workers, device);
  const auto shape = queries.dimensions();
  const int64_t page_words = cache->element_count() / cache->dimensions()[0];
  const Attention problem{queries.typed_data(),
                          keys.typed_data(),
                          values.typed_data(),
                          cache->typed_data() + *first_page.typed_data() * page_words,
                          out->typed_data(),
                          page_table.typed_data(),
                          slots.typed_data(),
                          counts.typed_data(),
                          lengths.typed_data(),
                          shape[0],
                          slots.dimensions()[0],
                          shape[1],
                          keys.dimensions()[1],
                          shape[2],
                          page_size,
                          page_table.dimensions()[1],
                          scale,
                          soft_cap,
                          slopes.element_count() ? slopes.typed_data() : nullptr,
                          window,
                          float8,
                          sees_ahead,
                          sinks.element_count() ? sinks.typed_data() : nullptr,
                          values.element_count() ? 0 : out->dimensions()[2]};
  bfloat16 ? PagedAttention<BFloat16>(problem).run(pool)
           : PagedAttention<Float32>(problem).run(pool);
  return ffi::Error::Success();
}

const float* unless_empty(F32 array) { return array.element_count() ? array.typed_data() : nullptr; }

std::vector<Run> runs_of(S32 rows, S32 counts, S32 lengths) {
  return jaxinfer::runs_of(rows.typed_data(), counts.typed_data(), lengths.typed_data(),
                           rows.element_count());
}

ffi::Error run_convolve(int32_t device, F32, S32 rows, S32 counts, S32 lengths, F32 x, F32 taps,
                        F32 bias, ffi::Result<F32> out, ffi::Result<F32> tails) {
  ThreadPool pool(*workers, device);
  const Convolution problem{x.typed_data(),      taps.typed_data(),   unless_empty(bias),
                            tails->typed_data(), out->typed_data(),   x.dimensions()[0],
                            x.dimensions()[1],   taps.dimensions()[0]};
  convolve(problem, runs_of(rows, counts, lengths), pool);
  return ffi::Error::Success();
}

ffi::Error run_scan(int32_t device, F32, S32 rows, S32 counts, S32 lengths, F32 values, F32 queries,
                    F32 keys, F32 decay, F32 beta, ffi::Result<F32> out,
                    ffi::Result<F32> matrices) {
  ThreadPool pool(*workers, device);
  const auto shape = matrices->dimensions();
  const Scan problem{queries.typed_data(), keys.typed_data(),    values.typed_data(),
                     decay.typed_data(),   unless_empty(beta),   matrices->typed_data(),
                     out->typed_data(),    keys.dimensions()[0], keys.dimensions()[1],
                     shape[1],             shape[3],             shape[2]};
  scan(problem, runs_of(rows, counts, lengths), pool);
  return ffi::Error::Success();
}

// Calls body(index, the row of x, the row of out), where a row is the last axis of `out`.
template <class Body>
ffi::Error for_rows(int32_t device, F32 x, F32 out, Body body) {
  ThreadPool pool(*workers, device);
  const int64_t size = out.dimensions().back(), rows = out.element_count() / size;
  const int64_t width = x.element_count() / rows;
  for_each_row(pool, rows, width, [&](int64_t row) {
    body(row, x.typed_data() + row * width, out.typed_data() + row * size);
  });
  return ffi::Error::Success();
}

ffi::Error run_sums(int32_t device, F32 x, ffi::Result<F32> out) {
  const int64_t size = x.dimensions().back();
  return for_rows(device, x, *out, [&](int64_t, auto from, auto to) { *to = sum_of_row(from, size); });
}

ffi::Error run_weighted_sums(int32_t device, F32 x, F32 weights, ffi::Result<F32> out) {
  const int64_t count = x.dimensions()[1], size = x.dimensions()[2];
  return for_rows(device, x, *out, [&](int64_t row, auto from, auto to) {
    weighted_sum(from, weights.typed_data() + row * count, count, size, to);
  });
}

ffi::Error run_normalize(int32_t device, F32 x, ffi::AnyBuffer scale, S32 line, F32 bias,
                         ffi::Result<F32> out, float eps, bool centers) {
  const int64_t size = x.dimensions().back();
  return for_rows(device, x, *out, [&](int64_t, auto from, auto to) {
    normalize(from, size, region<float>(scale, line), unless_empty(bias), eps, centers, to);
  });
}

ffi::Error run_activate(int32_t device, F32 x, ffi::Result<F32> out, float a, float b) {
  const int64_t size = out->dimensions().back();
  const bool is_gated = x.dimensions().back() > size;
  return for_rows(device, x, *out, [&](int64_t, auto from, auto to) {
    activate(from, is_gated ? from + size : nullptr, size, a, b, to);
  });
}

ffi::Error run_draw(int32_t device, F32 logits, S32 settings, ffi::Result<S32> out, int64_t usable,
                    bool is_greedy) {
  const auto rows = static_cast<const DrawSettings*>(settings.untyped_data());
  int64_t count = out->element_count();
  while (count && !rows[count - 1].position) out->typed_data()[--count] = 0;  // unused
  ThreadPool(*workers, device).run(count, [&](int64_t i) {
    Draw draw(logits.typed_data() + rows[i].source * logits.dimensions()[1], usable);
    out->typed_data()[i] = is_greedy ? draw.greedy() : draw.random(rows[i]);
  });
  return ffi::Error::Success();
}

// The parts are runs of heads. Queries and keys are the first two.
ffi::Error run_split_heads(int32_t device, F32 x, F32 turns, ffi::RemainingRets results) {
  const int64_t size = x.dimensions()[2], width = x.dimensions()[1] * size;
  const int64_t pairs = turns.dimensions()[2] / 2;
  std::vector<F32> parts;
  for (size_t i = 0; i < results.size(); ++i) parts.push_back(**results.get<F32>(i));
  ThreadPool pool(*workers, device);
  for_each_row(pool, x.dimensions()[0], width, [&](int64_t token) {
    const float *from = x.typed_data() + token * width, *own = turns.typed_data() + token * 2 * pairs;
    for (size_t i = 0; i < parts.size(); ++i)
      for (int64_t head = 0, heads = parts[i].dimensions()[1]; head < heads; ++head, from += size)
        rotate(from, size, own, i < 2 ? pairs : 0, parts[i].typed_data() + (token * heads + head) * size);
  });
  return ffi::Error::Success();
}

// Attention clears each tile that it begins, so a new pool may hold anything. Its memory is claimed
// from the system in the background, which takes seconds; that call changes no byte.
ffi::Error run_new_pool(ffi::Result<U32> out) {
#if defined(__linux__)
  constexpr uintptr_t kHuge = 2 << 20;
  constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers lack
  const auto start = reinterpret_cast<uintptr_t>(out->untyped_data());
  const uintptr_t first = divide_up(start, kHuge) * kHuge, end = start + out->size_bytes();
  if (first + kHuge > end) return ffi::Error::Success();
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
  std::thread([=] {
    for (uintptr_t at = first; at + kHuge <= end; at += kHuge)
      if (madvise(reinterpret_cast<void*>(at), kHuge, kPopulateWrite)) break;
  }).detach();
#endif
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)

extern "C" void jaxinfer_start(int threads) {
  if (!workers) workers = new Workers(threads);
}

static auto bind_device() { return ffi::Ffi::Bind().Ctx<ffi::DeviceOrdinal>(); }

static auto bind_linear() {
  return bind_device().Arg<F32>().Arg<ffi::AnyBuffer>().Arg<S32>().Arg<S32>().Ret<F32>();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxinfer_linear, run_linear,
                              bind_linear().Attr<std::string_view>("format"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxinfer_linear_blocks, run_linear_blocks,
                              bind_linear()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<S32>()
                                  .Attr<BlockFormat>("format")
                                  .Attr<bool>("may_round")
                                  .Attr<int64_t>("scaled"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxinfer_block_columns, run_block_columns,
    bind_device().Arg<U32>().Arg<S32>().Ret<F32>().Attr<BlockFormat>("format"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxinfer_new_pool, run_new_pool, ffi::Ffi::Bind().Ret<U32>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxinfer_attention, run_attention,
                              bind_device()
                                  .Arg<F32>()
                                  .Arg<F32>()
                                  .Arg<F32>()
                                  .Arg<U32>()
                                  .Arg<S32>()
                                  .Arg<S32>()
                                  .Arg<S32>()
                                  .Arg<S32>()
                                  .Arg<S32>()
                                  .Arg<F32>()
                                  .Arg<F32>()
                                  .Ret<F32>()
                                  .Ret<U32>()
                                  .Attr<bool>("bfloat16")
                                  .Attr<int64_t>("page_size")
                                  .Attr<float>("scale")
                                  .Attr<float>("soft_cap")
                                  .Attr<int64_t>("window")
                                  .Attr<bool>("float8")
                                  .Attr<bool>("sees_ahead"));

// The pool, and a StateMetadata's rows, query lengths and sequence lengths.
static auto bind_state() { return bind_device().Arg<F32>().Arg<S32>().Arg<S32>().Arg<S32>(); }

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxinfer_convolve, run_convolve,
                              bind_state().Arg<F32>().Arg<F32>().Arg<F32>().Ret<F32>().Ret<F32>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxinfer_scan, run_scan,
    bind_state().Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>().Ret<F32>().Ret<F32>());

static auto bind_rows() { return bind_device().Arg<F32>(); }

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxinfer_sums, run_sums, bind_rows().Ret<F32>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxinfer_weighted_sums, run_weighted_sums,
                              bind_rows().Arg<F32>().Ret<F32>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxinfer_normalize, run_normalize,
    bind_rows().Arg<ffi::AnyBuffer>().Arg<S32>().Arg<F32>().Ret<F32>().Attr<float>("eps").Attr<bool>(
        "centers"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxinfer_activate, run_activate,
                              bind_rows().Ret<F32>().Attr<float>("a").Attr<float>("b"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxinfer_split_heads, run_split_heads,
                              bind_rows().Arg<F32>().RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxinfer_draw, run_draw,
    bind_rows().Arg<S32>().Ret<S32>().Attr<int64_t>("usable").Attr<bool>("is_greedy"));

#pragma GCC visibility pop
