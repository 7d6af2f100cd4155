#include "bind.h"
#include "blocks.h"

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

}  // namespace

#pragma GCC visibility push(default)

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

#pragma GCC visibility pop
