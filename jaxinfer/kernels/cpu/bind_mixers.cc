#include <sys/mman.h>

#include "attention.h"
#include "bind.h"
#include "recurrence.h"

using namespace jaxinfer;

namespace {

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

// Attention clears each tile that it begins, so a new pool may hold anything. Its memory is claimed
// from the system in the background, which takes seconds; that call changes no byte.
ffi::Error run_new_pool(ffi::Result<ffi::AnyBuffer> out) {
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

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxinfer_new_pool, run_new_pool,
                              ffi::Ffi::Bind().Ret<ffi::AnyBuffer>());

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

#pragma GCC visibility pop
