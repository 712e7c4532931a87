// What the XLA foreign-function handlers share. Python has checked the shapes; values that index memory are checked here.
#pragma once

#include "scratch.h"

#pragma GCC visibility push(default)
#include "xla/ffi/api/ffi.h"
#pragma GCC visibility pop

namespace moejax {

namespace ffi = xla::ffi;
using FloatBuffer = ffi::Buffer<ffi::F32>;
using IntBuffer = ffi::Buffer<ffi::S32>;
using FloatResult = ffi::Result<FloatBuffer>;

// XLA maps a program's temporaries anew for each call.
inline float* fresh(FloatBuffer& buffer) {
  prefer_huge_pages(buffer.untyped_data(), buffer.size_bytes());
  return buffer.typed_data();
}

}  // namespace moejax
