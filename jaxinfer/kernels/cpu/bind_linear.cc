#include "bind.h"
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

// On one thread, because meanwhile another stores the weights that were packed before.
ffi::Error run_pack(ffi::AnyBuffer columns, ffi::Result<U32> panels) {
  const int64_t words = panels->dimensions().end()[-2], size = words * kPanel;
  const auto* from = static_cast<const Word*>(columns.untyped_data());
  for (int64_t at = 0; at < int64_t(panels->element_count()); at += size)
    pack_panel(from + at, panels->typed_data() + at, words);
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
                              ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().Ret<U32>());

#pragma GCC visibility pop
