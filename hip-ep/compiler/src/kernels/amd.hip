
// What differs on AMD's RDNA, in wave32.
static_assert(WAVE_SIZE == 32, "exchanges and fragments are those of wave32");

#define DEVICE __attribute__((device, always_inline)) inline
#define LAMBDA __attribute__((always_inline))
#define SHARED __attribute__((shared))
#define KERNEL(threads, occupancy) \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(threads, threads))) void
#define SHARED_BYTES(name, bytes) SHARED __attribute__((aligned(16))) char name[bytes]

#define EXT_VECTOR(type, n) type __attribute__((ext_vector_type(n)))

typedef _Float16 f16;
// Vectors stay in registers, where an array that is copied whole may go to scratch memory.
template <int N> struct Words {
  typedef EXT_VECTOR(u32, N) __attribute__((aligned(N < 4 ? 4 * N : 16))) Type;
};

template <typename To, typename From> DEVICE To bits_as(From value) { return __builtin_bit_cast(To, value); }
DEVICE float from_f16(f16 value) { return value; }
DEVICE f16 to_f16(float value) { return (f16)value; }

DEVICE bf16 to_bf16(float value) {
  const u32 bits = bits_as<u32>(value);
  return {(u16)(value != value ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

DEVICE u32 thread_id() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE u32 wave_id() { return __builtin_amdgcn_readfirstlane(thread_id() / WAVE_SIZE); }
// A long launch comes in parts, and every kernel's first argument says where this one starts.
DEVICE u32 workgroup_id() {
  return __builtin_amdgcn_workgroup_id_x() +
         *(const __attribute__((address_space(4))) u32*)__builtin_amdgcn_kernarg_segment_ptr();
}

DEVICE void barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

// Orders accesses to LDS alone. Global loads stay in flight, and the L0 cache keeps its lines.
DEVICE void lds_barrier() {
#if defined(__GFX12__)
  asm volatile("s_wait_dscnt 0" ::: "memory");
#else
  asm volatile("s_waitcnt lgkmcnt(0)" ::: "memory");
#endif
  __builtin_amdgcn_s_barrier();
  asm volatile("" ::: "memory");
}

// The same for waves that arrive from different places in the code.
DEVICE void role_barrier() { lds_barrier(); }

// The same within a wave, whose accesses to LDS are in order.
DEVICE void wave_barrier() { asm volatile("" ::: "memory"); }

// Computes a value before any later load starts. The compiler would hoist loads until their registers spill.
DEVICE void conclude(float& value) { asm volatile("" : "+v"(value)::"memory"); }

// A kernel starts only when the one before it has finished.
DEVICE void admit_successor() {}
DEVICE void await_predecessor() {}
#define UNALIASED __restrict__

// An unsigned offset of 32 bits takes one register, beside a base that all threads share.
template <typename T> DEVICE T* element(T* base, i32 offset) { return base + (u32)offset; }
template <typename T> DEVICE T* element(T* base, i64 offset) { return base + offset; }

// Saying where an address points spares the slower flat instructions.
template <typename T> DEVICE T* global_pointer(u64 address) {
  return (T*)(__attribute__((address_space(1))) T*)address;
}

// The word of the lane whose number differs from this one's by the bits of MASK.
template <int MASK> DEVICE u32 exchange_word(u32 word) {
  if constexpr (MASK == 16) word = __builtin_amdgcn_permlanex16(word, word, 0x76543210, 0xfedcba98, false, false);
  else word = __builtin_amdgcn_update_dpp(0u, word, 0x160 | MASK, 0xf, 0xf, true);
  // Without this, ROCm 6.3 moves the exchange into a branch that its result is used in, where the other lane is off.
  asm volatile("" : "+v"(word));
  return word;
}

template <typename T> DEVICE T compare_and_swap(T* at, T expected, T desired) {
  __hip_atomic_compare_exchange_strong(at, &expected, desired, __ATOMIC_RELAXED, __ATOMIC_RELAXED,
                                       __HIP_MEMORY_SCOPE_AGENT);
  return expected;
}

// Arithmetic that is rounded at every step. Contraction would differ from kernel to kernel, and so would a value
// that two of them compute.
#define ROUNDED(name, sign)                                                                  \
  DEVICE float name(float a, float b) { _Pragma("clang fp contract(off)") return a sign b; } \
  DEVICE double name(double a, double b) { _Pragma("clang fp contract(off)") return a sign b; }
ROUNDED(op_add, +)
ROUNDED(op_sub, -)
ROUNDED(op_mul, *)
DEVICE float op_fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

template <typename T> DEVICE T comparable(T value) { return value; }

DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }

// One instruction, which the compiler splits when both its operands are literals.
DEVICE u32 mask_and_set(u32 word, u32 mask, u32 set) {
  if (set != 0) asm("" : "+s"(mask));
  return word & mask | set;
}

// Two halves in a word.
typedef EXT_VECTOR(f16, 2) HalfPair;
DEVICE u32 pair_sub(u32 a, u32 b) { return bits_as<u32>(bits_as<HalfPair>(a) - bits_as<HalfPair>(b)); }
DEVICE u32 pair_mul(u32 a, u32 b) { return bits_as<u32>(bits_as<HalfPair>(a) * bits_as<HalfPair>(b)); }
DEVICE float pair_dot(u32 a, u32 b, float sum) {
  return __builtin_amdgcn_fdot2(bits_as<HalfPair>(a), bits_as<HalfPair>(b), sum, false);
}

// Every kernel parses these, and a declaration costs a fraction of a wrapper.
#define QUOTED(text) #text
#define NAMED(symbol) asm(QUOTED(symbol)) __attribute__((device, const))
#define MATH_FUNCTION(name, c_name)                    \
  float op_##name(float) NAMED(__ocml_##c_name##_f32); \
  double op_##name(double) NAMED(__ocml_##c_name##_f64);
#define MATH_FUNCTION_2(name, c_name)                         \
  float op_##name(float, float) NAMED(__ocml_##c_name##_f32); \
  double op_##name(double, double) NAMED(__ocml_##c_name##_f64);
