// Makes a gfx11 compilation take the kernels' RDNA 4 paths, and computes RDNA 4's matrix instruction for them from AMD's
// description of its registers. In wave32, element e of lane l holds:
//   A[i][k] and B[k][i], with i = l % 16 and k = e / 4 * 8 + l / 16 * 4 + e % 4
//   C[i][j] and D[i][j], with i = l / 16 * 8 + e and j = l % 16

#define __GFX12__ 1
#define EMULATION __attribute__((device, always_inline)) inline

template <typename T, int N> using Several = T __attribute__((ext_vector_type(N)));

EMULATION bool in_upper_half() { return __builtin_amdgcn_workitem_id_x() & 16; }

EMULATION unsigned of_other_half(unsigned word) {
  return __builtin_amdgcn_ds_bpermute((__builtin_amdgcn_workitem_id_x() % 32 ^ 16) * 4, word);
}

// RDNA 3 wants all sixteen k in each lane.
template <typename T> EMULATION Several<T, 16> whole_depth(Several<T, 8> operand) {
  const auto own = __builtin_bit_cast(Several<unsigned, 4>, operand);
  Several<unsigned, 8> whole;
  _Pragma("unroll") for (int word = 0; word < 4; ++word) {
    const unsigned other = of_other_half(own[word]);
    whole[word / 2 * 4 + word % 2] = in_upper_half() ? other : own[word];
    whole[word / 2 * 4 + word % 2 + 2] = in_upper_half() ? own[word] : other;
  }
  return __builtin_bit_cast(Several<T, 16>, whole);
}

// RDNA 3 gives row 2 * e + l / 16 of the product.
EMULATION Several<float, 8> add_product(Several<float, 8> sums, Several<float, 8> product) {
  _Pragma("unroll") for (int e = 0; e < 8; e += 2) {
    const float low = product[e / 2], high = product[4 + e / 2];
    const float kept = in_upper_half() ? high : low, sent = in_upper_half() ? low : high;
    const float received = __builtin_bit_cast(float, of_other_half(__builtin_bit_cast(unsigned, sent)));
    sums[e] += in_upper_half() ? received : kept;
    sums[e + 1] += in_upper_half() ? kept : received;
  }
  return sums;
}

#define EMULATE(type, Element) \
  EMULATION Several<float, 8> emulated_##type(Several<Element, 8> a, Several<Element, 8> b, Several<float, 8> c) { \
    const Several<float, 8> zeros = {}; \
    return add_product(c, __builtin_amdgcn_wmma_f32_16x16x16_##type##_w32(whole_depth(a), whole_depth(b), zeros)); \
  }
EMULATE(f16, _Float16)
EMULATE(bf16, short)

#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12 emulated_f16
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12 emulated_bf16
// A kernel that stays on its RDNA 3 path does not compile.
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32 not_on_rdna4
