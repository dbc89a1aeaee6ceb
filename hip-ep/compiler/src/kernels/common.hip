
// Conversions between how elements are stored and how they are computed.

template <typename T> DEVICE T widen(T value) { return value; }
DEVICE float widen(f16 value) { return from_f16(value); }
DEVICE float widen(bf16 value) { return bits_as<float>((u32)value.bits << 16); }

template <typename T> struct Narrowing {
  DEVICE static T from(T value) { return value; }
};
template <> struct Narrowing<f16> {
  DEVICE static f16 from(float value) { return to_f16(value); }
};
template <> struct Narrowing<bf16> {
  DEVICE static bf16 from(float value) { return to_bf16(value); }
};
template <typename T, typename Wide> DEVICE T narrow(Wide value) { return Narrowing<T>::from(value); }

// Memory. Offsets count elements and are never negative.

DEVICE u32 as_unsigned(i32 value) { return value; }
DEVICE u64 as_unsigned(i64 value) { return value; }

// A word of N bytes, so that a pack moves as one access whatever its elements are.
template <int N> struct Word : Words<N / 4> {};
template <> struct Word<4> {
  typedef u32 Type;
};
template <> struct Word<2> {
  typedef u16 Type;
};
template <> struct Word<1> {
  typedef u8 Type;
};

template <int N, typename T> DEVICE Pack<T, N> load_pack(const T* at) {
  const auto word = *(const typename Word<sizeof(T) * N>::Type*)at;
  return bits_as<Pack<T, N>>(word);
}

template <typename T, typename I, int N> DEVICE void store_pack(T* base, I offset, const Pack<T, N>& pack) {
  typedef typename Word<sizeof(T) * N>::Type Bits;
  *(Bits*)element(base, offset) = bits_as<Bits>(pack);
}

DEVICE u8 nibble(u4 pair, int half) { return pair.bits >> 4 * half & 15; }
DEVICE i8 nibble(i4 pair, int half) { return (i8)(pair.bits << (4 - 4 * half)) >> 4; }

template <typename T, typename I> DEVICE auto load(const T* base, I offset) { return widen(*element(base, offset)); }
template <typename I> DEVICE u8 load(const u4* base, I offset) {
  return nibble(base[as_unsigned(offset) / 2], offset & 1);
}
template <typename I> DEVICE i8 load(const i4* base, I offset) {
  return nibble(base[as_unsigned(offset) / 2], offset & 1);
}

template <typename Wide, int N, typename T, typename I> DEVICE void load(Wide (&vector)[N], const T* base, I offset) {
  const Pack<T, N> pack = load_pack<N>(element(base, offset));
  UNROLLED(N) vector[e] = widen(pack.at[e]);
}

template <typename Wide, int N, typename T, typename I>
DEVICE void load_or(Wide (&vector)[N], const T* base, I offset, bool present, Wide fill) {
  typedef typename Word<sizeof(T) * N>::Type Bits;
  Pack<T, N> pack;
  UNROLLED(N) pack.at[e] = narrow<T>(fill);
  const Bits loaded = *(const Bits*)element(base, present ? offset : 0), filling = bits_as<Bits>(pack);
  pack = bits_as<Pack<T, N>>(present ? loaded : filling);
  UNROLLED(N) vector[e] = widen(pack.at[e]);
}

template <typename Wide, int N, typename T, typename I>
DEVICE void load_nibbles(Wide (&vector)[N], const T* base, I offset) {
  const Pack<T, N / 2> pack = load_pack<N / 2>(base + as_unsigned(offset) / 2);
  UNROLLED(N) vector[e] = nibble(pack.at[e / 2], e % 2);
}
template <int N, typename I> DEVICE void load(u8 (&vector)[N], const u4* base, I offset) {
  load_nibbles(vector, base, offset);
}
template <int N, typename I> DEVICE void load(i8 (&vector)[N], const i4* base, I offset) {
  load_nibbles(vector, base, offset);
}

template <typename T, typename I, typename Wide> DEVICE void store(T* base, I offset, Wide value) {
  *element(base, offset) = narrow<T>(value);
}

// Index arithmetic. `quotient` and `residue` are for operands that are not negative.

template <typename I> DEVICE I least(I a, I b) { return a < b ? a : b; }
template <typename I> DEVICE I greatest(I a, I b) { return a < b ? b : a; }
template <typename I> DEVICE I quotient(I a, I b) { return as_unsigned(a) / as_unsigned(b); }
template <typename I> DEVICE I residue(I a, I b) { return as_unsigned(a) % as_unsigned(b); }

template <typename I> DEVICE I floor_mod(I a, I b) {
  const I rest = b == 0 ? 0 : a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <typename I> DEVICE I floor_div(I a, I b) { return b == 0 ? 0 : (a - floor_mod(a, b)) / b; }

// An index from data, counted from the end if negative. One out of range fails the run and reads element 0.
template <typename I, typename Given> DEVICE I checked_index(Given given, I limit, u32* fault) {
  const u64 index = given < 0 ? (u64)given + limit : (u64)given;
  if (index < (u64)limit) return (I)index;
  *fault = 1;
  return 0;
}

// Like checked_index, for writes: one out of range clears `valid`.
template <typename I, typename Given> DEVICE I checked_target(Given given, I limit, u32* fault, bool& valid) {
  valid &= (given < 0 ? (u64)given + limit : (u64)given) < (u64)limit;
  return checked_index<I>(given, limit, fault);
}

// What follows from one overflow overflows too, so the first flag stands.
DEVICE void check_half_range(float magnitude, u32 flag, u32* fault) {
  if (magnitude >= 65520.0f && *fault == 0) *fault = flag;
}

// Scalar functions. Integers wrap, and dividing one by zero gives zero.

MATH_FUNCTIONS(MATH_FUNCTION)
MATH_FUNCTION_2(pow, pow)
MATH_FUNCTION_2(rem, fmod)
MATH_FUNCTION_2(larger, fmax)
MATH_FUNCTION_2(smaller, fmin)

// The sum hides erf's relative error near zero, so one formula serves everywhere. The polynomial is a minimax fit that
// gives erfc(t) within 2e-8, and falls without end past t = 4.
DEVICE float erf_plus_one(float x) {
  constexpr float FIT[] = {0.000445501355f, -0.00148942147f, -0.000774662301f, 0.0282537099f,
                           -0.148481622f,   -0.918416381f,   -1.62790859f};
  const float t = op_abs(x);
  float logarithm = -4.53578323e-05f;
  UNROLLED(7) logarithm = op_fma(logarithm, t, FIT[e]);
  const float tail = fast_exp2(logarithm * t);
  return x < 0 ? tail : 2 - tail;
}

// Most of this depends on the scale alone. A product by its reciprocal, corrected once, rounds as the quotient does.
// A power of two keeps every step in range, and adding 1.5 * 2^23 leaves an integer in the low bits.
template <typename T> DEVICE T quantize(float x, float scale, T zero) {
  constexpr int LOWEST = (T)-1 < 0 ? -128 : 0;
  const float size = op_abs(scale), shift = size < 0x1p-60f ? 0x1p80f : size > 0x1p60f ? 0x1p-80f : 1.0f;
  const float step = op_smaller(op_larger(size * shift, 0x1p-100f), 0x1p100f), reciprocal = 1.0f / step;
  const float shifted = op_mul(x, scale < 0 ? -shift : shift);
  const float held = op_smaller(op_larger(shifted, (LOWEST - zero) * step), (LOWEST + 255 - zero) * step);
  const float guess = op_mul(held, reciprocal), steps = op_fma(op_fma(-guess, step, held), reciprocal, guess);
  return (T)(bits_as<u32>(op_add(steps, 0x1.8p23f)) + zero);
}

template <typename T> DEVICE T op_add(T a, T b) { return (T)((u64)a + (u64)b); }
template <typename T> DEVICE T op_sub(T a, T b) { return (T)((u64)a - (u64)b); }
template <typename T> DEVICE T op_mul(T a, T b) { return (T)((u64)a * (u64)b); }
template <typename T> DEVICE T op_neg(T a) { return op_sub((T)0, a); }
template <typename T> DEVICE T op_abs(T a) { return a < 0 ? op_neg(a) : a; }
template <typename T> DEVICE T op_max(T a, T b) { return comparable(a) > comparable(b) || a != a ? a : b; }
template <typename T> DEVICE T op_min(T a, T b) { return comparable(a) < comparable(b) || a != a ? a : b; }

template <typename T> DEVICE bool is_minus_one(T a) { return a < 0 && a == (T)-1; }
template <typename T> DEVICE T op_div(T a, T b) { return b == 0 ? 0 : is_minus_one(b) ? op_neg(a) : (T)(a / b); }
template <typename T> DEVICE T op_rem(T a, T b) { return b == 0 || is_minus_one(b) ? 0 : (T)(a % b); }

template <typename T> DEVICE T op_shift_left(T a, T b) { return (u64)b < 8 * sizeof(T) ? (T)((u64)a << b) : 0; }
template <typename T> DEVICE T op_shift_right(T a, T b) {
  return (u64)b < 8 * sizeof(T) ? (T)(a >> b) : a < 0 ? (T)-1 : 0;
}

template <typename T> DEVICE T op_pow(T base, T exponent) {
  if (exponent < 0) return base == 1 || is_minus_one(base) ? (exponent & 1 ? base : 1) : 0;
  T power = 1;
  for (; exponent != 0; exponent >>= 1, base = op_mul(base, base))
    if (exponent & 1) power = op_mul(power, base);
  return power;
}

// Two 4-bit floats as halves. They lie `bit` bits up in the two halves of a word, and only their exponents' bias
// differs.
DEVICE u32 e2m1_pair(u32 word, int bit) {
  const u32 top = word << (12 - bit);
  return pair_mul(top & 0x80008000 | top >> 3 & 0x0e000e00, 0x74007400);
}
DEVICE float e2m1(u32 code) { return widen(bits_as<f16>((u16)e2m1_pair(code, 0))); }

// Folding across threads.

template <int MASK, typename T> DEVICE T exchange(T value) {
  if constexpr (sizeof(T) == 8) {
    const u64 bits = bits_as<u64>(value);
    return bits_as<T>((u64)exchange_word<MASK>(bits >> 32) << 32 | exchange_word<MASK>(bits));
  } else if constexpr (sizeof(T) == 4) {
    return bits_as<T>(exchange_word<MASK>(bits_as<u32>(value)));
  } else {
    return (T)exchange_word<MASK>(value);
  }
}

// Folds over the lanes whose numbers differ only in the bits from FIRST up to, and not including, END.
template <int FIRST, int END, typename T, typename Fold> DEVICE T fold_lanes(T value, Fold fold) {
  if constexpr (FIRST < END && FIRST < WAVE_SIZE)
    return fold_lanes<FIRST * 2, END, T>(fold(value, exchange<FIRST>(value)), fold);
  else return value;
}

// All of a kernel's reductions use the same LDS, one after the other.
template <typename C> DEVICE char* team_lds() {
  SHARED __attribute__((aligned(16))) char bytes[C::LDS_BYTES];
  return bytes;
}

// Folds each of N values over a team of threads that are STRIDE apart. All the workgroup's threads must call it.
// `plan/rows.rs` describes C.
template <typename C, int N, typename T, typename Fold> DEVICE void fold_team(T* values, Fold fold) {
  constexpr int SPAN = C::STRIDE * C::TEAM;
  UNROLLED(N) values[e] = fold_lanes<C::STRIDE, SPAN, T>(values[e], fold);
  if constexpr (SPAN > WAVE_SIZE) {
    constexpr int STEP = C::STRIDE > WAVE_SIZE ? C::STRIDE : WAVE_SIZE;
    T(*const partial)[C::THREADS] = (T(*)[C::THREADS])team_lds<C>();
    UNROLLED(N) partial[e][thread_id()] = values[e];
    barrier();
    const u32 first = thread_id() / SPAN * SPAN + thread_id() % STEP;
    UNROLLED(N) {
      values[e] = partial[e][first];
      UNROLL for (int other = STEP; other < SPAN; other += STEP) values[e] = fold(values[e], partial[e][first + other]);
    }
    barrier();
  }
}

// Copies a row that every workgroup has computed into LDS to global memory, once.
template <int LENGTH, typename T> DEVICE void share_row(T* to, const T* row, u32 threads) {
  if (workgroup_id() != 0) return;
  lds_barrier();
  for (u32 at = thread_id(); at < LENGTH; at += threads) to[at] = row[at];
}
