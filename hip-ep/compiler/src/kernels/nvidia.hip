
// What differs on NVIDIA's GPUs, from sm_80 on.

#define DEVICE __device__ __forceinline__
#define LAMBDA
#define SHARED __shared__
#define KERNEL(threads, occupancy) extern "C" __global__ void __launch_bounds__(threads, occupancy)
// More than 48 KB can only be asked for at launch.
#define SHARED_BYTES(name, bytes) extern __shared__ __align__(1024) char name[]

struct f16 {
  u16 bits;
};
template <int N> struct Words {
  typedef Pack<u32, N> Type;
};

template <typename To, typename From> DEVICE To bits_as(From value) {
  To result;
  memcpy(&result, &value, sizeof(To));
  return result;
}

DEVICE float from_f16(f16 value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}

DEVICE f16 to_f16(float value) {
  f16 result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  return result;
}

DEVICE bf16 to_bf16(float value) {
  bf16 result;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  return result;
}

DEVICE u32 thread_id() { return threadIdx.x; }
DEVICE u32 wave_id() { return __shfl_sync(0xffffffff, threadIdx.x / WAVE_SIZE, 0); }
DEVICE u32 workgroup_id() { return blockIdx.x; }
DEVICE void barrier() { __syncthreads(); }
DEVICE void lds_barrier() { barrier(); }
DEVICE void role_barrier() { asm volatile("barrier.sync 0;" ::: "memory"); }
DEVICE void wave_barrier() { __syncwarp(); }
DEVICE void conclude(float&) {}

// From Hopper on, a kernel may start while the one before it runs. Until it has awaited that one, it may read only
// weights and its parameter block. Loads through a restricted pointer could be moved ahead of the wait.
#if __CUDA_ARCH__ >= 900
DEVICE void admit_successor() { asm volatile("griddepcontrol.launch_dependents;"); }
DEVICE void await_predecessor() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
#else
DEVICE void admit_successor() {}
DEVICE void await_predecessor() {}
#endif
#define UNALIASED

// A signed offset cannot wrap, so its constant part can go into the instruction. CUDA 13.0 does that to an unsigned
// one too, even where the rest is negative.
template <typename T, typename I> DEVICE T* element(T* base, I offset) { return base + offset; }

// NVRTC 13.0 can loop for ever on `__cvta_global_to_generic`.
template <typename T> DEVICE T* global_pointer(u64 address) {
  __builtin_assume(__isGlobal((T*)address));
  return (T*)address;
}

// The word of the lane whose number differs from this one's by the bits of MASK.
template <int MASK> DEVICE u32 exchange_word(u32 word) { return __shfl_xor_sync(0xffffffff, word, MASK); }

template <typename T> DEVICE T compare_and_swap(T* at, T expected, T desired) {
  return atomicCAS(at, expected, desired);
}

// Arithmetic that is rounded at every step. Contraction would differ from kernel to kernel, and so would a value
// that two of them compute.
#define ROUNDED(name)                                                       \
  DEVICE float op_##name(float a, float b) { return __f##name##_rn(a, b); } \
  DEVICE double op_##name(double a, double b) { return __d##name##_rn(a, b); }
ROUNDED(add)
ROUNDED(sub)
ROUNDED(mul)
DEVICE float op_fma(float a, float b, float c) { return __fmaf_rn(a, b, c); }

// CUDA 13.0 joins two minima or maxima of 32-bit integers into one instruction, and loses a negation on the way.
// Compared in 64 bits, they stay apart.
template <typename T> DEVICE auto comparable(T value) {
  if constexpr (sizeof(T) == 8 || (T)0.5 == 0.5) {
    return value;
  } else {
    i64 wide = value;
    asm("" : "+l"(wide));
    return wide;
  }
}

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// One instruction, which the compiler splits when both its operands are literals.
DEVICE u32 mask_and_set(u32 word, u32 mask, u32 set) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(set));
  return word;
}

// Two halves in a word.
DEVICE u32 pair_sub(u32 a, u32 b) {
  asm("sub.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEVICE u32 pair_mul(u32 a, u32 b) {
  asm("mul.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEVICE float pair_dot(u32 a, u32 b, float sum) {
  return sum + from_f16({(u16)a}) * from_f16({(u16)b}) + from_f16({(u16)(a >> 16)}) * from_f16({(u16)(b >> 16)});
}

#define MATH_FUNCTION(name, c_name)                        \
  DEVICE float op_##name(float x) { return c_name##f(x); } \
  DEVICE double op_##name(double x) { return c_name(x); }
#define MATH_FUNCTION_2(name, c_name)                                  \
  DEVICE float op_##name(float x, float y) { return c_name##f(x, y); } \
  DEVICE double op_##name(double x, double y) { return c_name(x, y); }
