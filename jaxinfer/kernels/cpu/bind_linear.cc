#include "bind.h"
#include "lora.h"
#include "mxfp4.h"
#include "transpose.h"

using namespace jaxinfer;

namespace {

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

// Each part is [matrices..., columns, inputs], and their columns are joined. It runs on one thread,
// because meanwhile another stores the weights that were packed before.
ffi::Error run_pack(ffi::RemainingArgs parts, ffi::Result<U32> out) {
  const int64_t panels = out->dimensions().end()[-3], words = out->dimensions().end()[-2];
  const int64_t size = panels * words * kPanel;
  const std::vector<Word> zeros(words);
  for (int64_t matrix = 0; matrix * size < int64_t(out->element_count()); ++matrix) {
    std::vector<const Word*> columns;
    for (size_t i = 0; i < parts.size(); ++i) {
      const ffi::AnyBuffer part = *parts.get<ffi::AnyBuffer>(i);
      const auto* first = static_cast<const Word*>(part.untyped_data());
      for (int64_t column = 0, count = part.dimensions().end()[-2]; column < count; ++column)
        columns.push_back(first + (matrix * count + column) * words);
    }
    columns.resize(panels * kPanel, zeros.data());
    Word* const to = out->typed_data() + matrix * size;
    for (int64_t panel = 0; panel < panels; ++panel)
      pack_panel(&columns[panel * kPanel], to + panel * words * kPanel, words);
  }
  return ffi::Error::Success();
}

ffi::Error run_lora(int32_t device, F32, F32 x, ffi::AnyBuffer down, ffi::AnyBuffer up, S32 ranks,
                    S32 index, S32 adapters, ffi::Result<F32> y, ffi::Span<const int64_t> widths) {
  ThreadPool pool(*workers, device);
  auto start = [&](auto table) {
    return table.element_count() / table.dimensions()[0] * *index.typed_data();
  };
  auto run = [&](auto stored) {
    using Stored = decltype(stored);
    const Lora<Stored> problem{x.typed_data(),
                               y->typed_data(),
                               static_cast<const Stored*>(down.untyped_data()) + start(down),
                               static_cast<const Stored*>(up.untyped_data()) + start(up),
                               ranks.typed_data() + start(ranks),
                               adapters.typed_data(),
                               widths.begin(),
                               x.dimensions()[0],
                               x.dimensions()[1],
                               y->dimensions()[1],
                               int64_t(widths.size()),
                               up.dimensions()[2]};
    LoraKernel<Stored>(problem).run(pool);
  };
  down.element_type() == ffi::F32 ? run(float{}) : run(uint16_t{});
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)

extern "C" void jaxinfer_start(int threads) {
  if (!workers) workers = new Workers(threads);
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxinfer_linear, run_linear,
                              bind_linear().Attr<std::string_view>("format"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxinfer_pack, run_pack,
                              ffi::Ffi::Bind().RemainingArgs().Ret<U32>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxinfer_lora, run_lora,
                              bind_device()
                                  .Arg<F32>()
                                  .Arg<F32>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<S32>()
                                  .Arg<S32>()
                                  .Arg<S32>()
                                  .Ret<F32>()
                                  .Attr<ffi::Span<const int64_t>>("widths"));

#pragma GCC visibility pop
