// C = A B for row-major square matrices, in 128x128 tiles of which each of 256 threads holds 8x8.
KERNEL __attribute__((amdgpu_flat_work_group_size(1, 256))) k(const f32* a, const f32* b, f32* c, int n) {
    typedef vec<f32, 4> f4;
    SHARED f4 as[16][32], bs[16][32];
    int t = THREAD, tx = t % 16, ty = t / 16, row = GROUP / (n / 128) * 128, column = GROUP % (n / 128) * 128;
    f4 sum[8][2] = {};
    for (int k0 = 0; k0 < n; k0 += 16) {
        for (int i = t; i < 512; i += 256) {
            f4 v = *(const f4*)(a + (row + i / 4) * n + k0 + i % 4 * 4);
            for (int j = 0; j < 4; j++) ((f32*)as[i % 4 * 4 + j])[i / 4] = v[j];
            bs[i / 32][i % 32] = *(const f4*)(b + (k0 + i / 32) * n + column + i % 32 * 4);
        }
        BARRIER;
#pragma unroll 4
        for (int k = 0; k < 16; k++) {
            f4 x[2] = {as[k][ty], as[k][ty + 16]}, y[2] = {bs[k][tx], bs[k][tx + 16]};
            for (int i = 0; i < 8; i++)
                for (int j = 0; j < 2; j++) sum[i][j] += x[i / 4][i % 4] * y[j];
        }
        BARRIER;
    }
    for (int i = 0; i < 8; i++)
        for (int j = 0; j < 2; j++) *(f4*)(c + (row + i / 4 * 64 + ty * 4 + i % 4) * n + column + j * 64 + tx * 4) = sum[i][j];
}
