// What the bind_*.cc files share. They make the kernels XLA custom calls, and compile side by side.
// The Python files beside them describe the shapes.
#pragma once

#include "linear.h"
#include "xla/ffi/api/ffi.h"

namespace jaxinfer {

namespace ffi = xla::ffi;

using F32 = ffi::Buffer<ffi::F32>;
using S32 = ffi::Buffer<ffi::S32>;
using U32 = ffi::Buffer<ffi::U32>;

inline Workers* workers;

// A Region of arena.py.
template <class T>
const T* region(ffi::AnyBuffer array, S32 line) {
  return static_cast<const T*>(array.untyped_data()) + int64_t{*line.typed_data()} * 64 / sizeof(T);
}

inline Linear linear_of(F32 x, ffi::AnyBuffer weights, S32 line, S32 sizes, F32 out) {
  return {x.typed_data(),
          region<Word>(weights, line),
          out.typed_data(),
          sizes.typed_data(),
          int64_t(sizes.element_count()),
          x.dimensions()[0],
          x.dimensions()[1],
          out.dimensions()[1]};
}

inline const float* unless_empty(F32 array) {
  return array.element_count() ? array.typed_data() : nullptr;
}

inline auto bind_device() { return ffi::Ffi::Bind().Ctx<ffi::DeviceOrdinal>(); }

inline auto bind_linear() {
  return bind_device().Arg<F32>().Arg<ffi::AnyBuffer>().Arg<S32>().Arg<S32>().Ret<F32>();
}

}  // namespace jaxinfer
