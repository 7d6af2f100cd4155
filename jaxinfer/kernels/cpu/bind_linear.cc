#include "bind.h"
#include "mxfp4.h"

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

}  // namespace

#pragma GCC visibility push(default)

extern "C" void jaxinfer_start(int threads) {
  if (!workers) workers = new Workers(threads);
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxinfer_linear, run_linear,
                              bind_linear().Attr<std::string_view>("format"));

#pragma GCC visibility pop
