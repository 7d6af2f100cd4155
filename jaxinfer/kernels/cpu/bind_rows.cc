#include "bind.h"
#include "elementary.h"
#include "logprobs.h"
#include "rows.h"
#include "sampler.h"

using namespace jaxinfer;

namespace {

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

ffi::Error run_apply(int32_t device, F32 x, ffi::Result<F32> out, std::string_view function) {
  const Elementwise apply = elementwise(function);
  if (!apply) return ffi::Error::InvalidArgument("no function is named " + std::string(function));
  const int64_t size = x.dimensions().back();
  return for_rows(device, x, *out, [&](int64_t, auto from, auto to) { apply(from, size, to); });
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

// `rows` has each one's row of logits, its row of listed logits, and its token, or -1 if unused.
ffi::Error run_logprobs(int32_t device, F32 logits, S32 rows, ffi::Result<S32> out, int64_t usable,
                        int64_t modelled, bool is_normalized) {
  const int64_t width = logits.dimensions()[1], words = out->dimensions()[1];
  ThreadPool(*workers, device).run(out->dimensions()[0], [&](int64_t i) {
    const int32_t* const row = rows.typed_data() + 3 * i;
    int32_t* const record = out->typed_data() + i * words;
    if (row[2] < 0) return std::fill(record, record + words, 0);
    write_record({logits.typed_data() + row[0] * width, logits.typed_data() + row[1] * width, row[2],
                  usable, modelled, words / 2 - 1, is_normalized},
                 record);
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
        rotate(from, size, own, i < 2 ? pairs : 0,
               parts[i].typed_data() + (token * heads + head) * size);
  });
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)

static auto bind_rows() { return bind_device().Arg<F32>(); }

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxinfer_apply, run_apply,
                              bind_rows().Ret<F32>().Attr<std::string_view>("function"));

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

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxinfer_logprobs, run_logprobs,
                              bind_rows()
                                  .Arg<S32>()
                                  .Ret<S32>()
                                  .Attr<int64_t>("usable")
                                  .Attr<int64_t>("modelled")
                                  .Attr<bool>("is_normalized"));

#pragma GCC visibility pop
