//! Prints the simulator's own speed, which says nothing about a GPU's.

#![allow(unsafe_code)]

#[allow(dead_code)]
#[path = "../tests/sim/harness.rs"]
mod harness;

use std::time::Instant;

use harness::{Buffer, Gpu, Kernel, Random, hip};

const WMMA_GEMM: &str = "
    KERNEL k(const vec<f16, 16>* a, const vec<f16, 16>* b, vec<f32, 8>* c, int n) {
        int row = GROUP / (n / 32) * 32 + THREAD % 16, column = GROUP % (n / 32) * 32 + THREAD % 16;
        vec<f32, 8> sum[4] = {};
        for (int k = 0; k < n / 16; k++)
            for (int i = 0; i < 4; i++)
                sum[i] = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(
                    a[(row + i / 2 * 16) * (n / 16) + k], b[(column + i % 2 * 16) * (n / 16) + k], sum[i]);
        for (int i = 0; i < 4; i++) c[GLOBAL * 4 + i] = sum[i];
    }";

const INT4_GEMV: &str = "
    typedef vec<f16, 2> h2;
    KERNEL k(const vec<u32, 4>* w, const vec<u32, 4>* x, f32* y, int n) {
        f32 sum = 0;
        for (int k = THREAD; k < n / 8; k += 32) {
            auto packed = w[GROUP * (n / 8) + k];
            for (int i = 0; i < 16; i++) {
                h2 pair = __builtin_bit_cast(h2, (packed[i / 4] >> i % 4 * 4 & 0x000f000f) | 0x64006400) - (h2)1032;
                sum = __builtin_amdgcn_fdot2(pair, __builtin_bit_cast(h2, (u32)x[k * 4 + i / 4][i % 4]), sum, false);
            }
        }
        y[GLOBAL] = sum;
    }";

const ELEMENTWISE: &str = r#"
    extern "C" DEVICE f32 __ocml_erf_f32(f32);
    KERNEL k(const f32* a, const f32* b, f32* c, int n) { u32 i = GLOBAL; c[i] = __ocml_erf_f32(a[i]) / b[i % n]; }"#;

/// The least of several runs, in seconds.
fn time(mut work: impl FnMut()) -> f64 {
    let once = |_| {
        let start = Instant::now();
        work();
        start.elapsed().as_secs_f64()
    };
    (0..9).map(once).fold(f64::INFINITY, f64::min)
}

fn main() {
    let (mut gpu, n) = (Gpu::take(), 512);
    gpu.set("THREADS", "1");
    let [a, b, c] = [1, 2, 3].map(|seed| Buffer::of(&Random(seed).floats(n * n)));
    let arguments = [a.at, b.at, c.at, n as u64];
    for (name, source, groups, threads) in [
        ("fp32 GEMM, 512 cubed", include_str!("../tests/sim/gemm.hip"), 16, 256),
        ("WMMA GEMM, 512 cubed", WMMA_GEMM, 256, 32),
        ("int4 GEMV, 2M weights", INT4_GEMV, 1024, 32),
        ("erf and divide, 256K values", ELEMENTWISE, 1024, 256),
    ] {
        let kernel = gpu.kernel(source);
        let run = || kernel.run(groups, threads, &arguments).unwrap();
        let counters = gpu.counters(run);
        let count: f64 = counters[0]["instructions"].as_object().unwrap().values().filter_map(|n| n.as_f64()).sum();
        let seconds = time(run);
        println!("{name}: {:.2} ms, {:.0} M wave instructions/s", seconds * 1e3, count / seconds / 1e6);
    }
    let gemm = gpu.kernel(include_str!("../tests/sim/gemm.hip"));
    let run = || gemm.run(16, 256, &arguments).unwrap();
    gpu.counters(|| println!("fp32 GEMM with counters: {:.0} ms", time(run) * 1e3));
    gpu.set("CHECK", "1");
    println!("fp32 GEMM in checking mode: {:.0} ms", time(run) * 1e3);
    gpu.set("CHECK", "0");
    let code = gpu.compile(ELEMENTWISE);
    println!("module load: {:.0} µs", time(|| drop(Kernel::load(&code))) * 1e6);
    let kernel = Kernel::load(&code).unwrap();
    let launches = || {
        (0..1000).for_each(|_| kernel.launch(0, 1, 32, &arguments).unwrap());
        hip!(hipDeviceSynchronize()).unwrap();
    };
    println!("launch of one wave: {:.1} µs", time(launches) * 1e3);
}
