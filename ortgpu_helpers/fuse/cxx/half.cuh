// The 16-bit floats are only stored and converted, rounding to the nearest, ties to even.
// From a double they go through a float that is rounded to odd, so that they round only once.
FUNCTION float to_odd(double x) {
  const float near = float(x);
  if (double(near) == x || x != x) return near;
  return __uint_as_float((__float_as_uint(near) - (fabs(double(near)) > fabs(x))) | 1);
}

struct f16 {
  u16 bits;
  f16() = default;
  explicit FUNCTION f16(double x) : f16(to_odd(x)) {}
#if defined ORTGPU_EMULATOR || !defined __CUDA_ARCH__
  explicit f16(float x) {
    const u32 word = __float_as_uint(x), sign = word >> 16 & 0x8000, size = word & 0x7fffffff;
    bits = size > 0x7f800000    ? 0x7fff
           : size >= 0x477ff000 ? sign | 0x7c00
           : size < 0x38800000  ? sign | u32(rint(__uint_as_float(size) * 0x1p24f))
                                : sign | (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
  }
  explicit operator float() const {
    const u32 size = (bits & 0x7fffu) << 13;
    const float x = size >= 0x0f800000 ? __uint_as_float(size | 0x7f800000) : __uint_as_float(size) * 0x1p112f;
    return bits & 0x8000 ? -x : x;
  }
#else
  explicit FUNCTION f16(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  explicit FUNCTION operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
#endif
};

struct bf16 {
  u16 bits;
  bf16() = default;
  explicit FUNCTION bf16(double x) : bf16(to_odd(x)) {}
  explicit FUNCTION bf16(float x) {
    const u32 word = __float_as_uint(x);
    bits = x != x ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  explicit FUNCTION operator float() const { return __uint_as_float(u32(bits) << 16); }
};
