//! What a GPU can do. The compiler asks this record, and never who made the GPU.

use hip_ep_chip::{Chip, LDS_PER_COMPUTE_UNIT, SIMDS_PER_COMPUTE_UNIT, WAVES_PER_SIMD};
use hip_ep_ir::DType;

use crate::Target;

/// The intrinsics that kernels are written in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    Hip,
    Cuda,
}

#[derive(Clone, Copy, Debug)]
pub struct Hardware {
    pub dialect: Dialect,
    pub wave_size: i64,
    /// Of the largest part with this architecture.
    pub compute_units: i64,
    pub waves_per_compute_unit: i64,
    pub threads_per_workgroup: i64,

    /// In bytes.
    pub lds_per_compute_unit: i64,
    pub lds_per_workgroup: i64,
    /// What a kernel may declare. More must be asked for at launch.
    pub static_lds: i64,
    /// Whether a matrix operand can be transposed as it is read from LDS.
    pub transposing_lds_reads: bool,

    /// Of 32 bits each.
    pub registers_per_compute_unit: i64,
    pub registers_per_thread: i64,
    /// Whether its compiler takes all the registers that it may, unless told how many workgroups must fit.
    pub needs_register_caps: bool,

    pub matrix: MatrixCores,
    /// Whether global memory can be copied to LDS without passing through registers.
    pub async_copies: bool,
    /// Whether a kernel may start while the one before it runs.
    pub overlapping_launches: bool,
    /// Whether it may drive a display, whose driver resets it after a long launch.
    pub has_watchdog: bool,
    /// What one compute unit can load from the caches, roughly.
    pub cache_bytes_per_cycle: i64,
    /// Its clock, caches and bandwidth, where they are known. The simulator's clock reads the same record.
    pub chip: Option<Chip>,
}

#[derive(Clone, Copy, Debug)]
pub struct MatrixCores {
    /// The side of the blocks that they multiply.
    pub block: i64,
    /// The fewest rows of an operand that take fewer registers than a whole block's; else those of a block.
    pub least_rows: i64,
    pub dtypes: &'static [DType],
    /// Of one compute unit.
    pub flops_per_cycle: i64,
    /// Whether four waves together can multiply straight from LDS.
    pub warpgroups: bool,
}

const MATRIX_TYPES: &[DType] = &[DType::F16, DType::BF16, DType::I8, DType::U8];

impl Target {
    pub fn hardware(&self) -> Hardware {
        let compute_units = self.compute_units().into();
        if let Some(chip) = Chip::named(self.name()) {
            let flops_per_cycle = chip.flops_per_cycle().into();
            return Hardware {
                dialect: Dialect::Hip,
                wave_size: 32,
                compute_units,
                waves_per_compute_unit: (SIMDS_PER_COMPUTE_UNIT * WAVES_PER_SIMD).into(),
                threads_per_workgroup: 1024,
                lds_per_compute_unit: LDS_PER_COMPUTE_UNIT.into(),
                lds_per_workgroup: 64 << 10,
                static_lds: 64 << 10,
                transposing_lds_reads: false,
                registers_per_compute_unit: (SIMDS_PER_COMPUTE_UNIT * 32 * chip.registers).into(),
                registers_per_thread: 256,
                needs_register_caps: false,
                matrix: MatrixCores {
                    block: 16,
                    least_rows: 16,
                    dtypes: MATRIX_TYPES,
                    flops_per_cycle,
                    warpgroups: false,
                },
                async_copies: false,
                overlapping_launches: false,
                has_watchdog: true,
                cache_bytes_per_cycle: 16,
                chip: Some(chip),
            };
        }
        let (lds_kilobytes, waves_per_compute_unit, flops_per_cycle) = match self.generation() {
            80 => (164, 64, 2048),
            90 | 100 => (228, 64, 4096),
            _ => (100, 48, 1024),
        };
        Hardware {
            dialect: Dialect::Cuda,
            wave_size: 32,
            compute_units,
            waves_per_compute_unit,
            threads_per_workgroup: 1024,
            lds_per_compute_unit: lds_kilobytes << 10,
            lds_per_workgroup: (lds_kilobytes - 1) << 10,
            static_lds: 48 << 10,
            transposing_lds_reads: true,
            registers_per_compute_unit: 64 << 10,
            registers_per_thread: 255,
            needs_register_caps: true,
            matrix: MatrixCores {
                block: 16,
                least_rows: 8,
                dtypes: MATRIX_TYPES,
                flops_per_cycle,
                warpgroups: self.generation() == 90,
            },
            async_copies: true,
            overlapping_launches: self.generation() >= 90,
            has_watchdog: false,
            cache_bytes_per_cycle: 40,
            chip: None,
        }
    }
}

impl Hardware {
    /// How many such workgroups a compute unit holds at once.
    pub fn occupancy(&self, threads: i64, lds_bytes: i64, registers_per_thread: i64) -> i64 {
        let reserved = self.lds_per_compute_unit - self.lds_per_workgroup;
        (self.waves_per_compute_unit * self.wave_size / threads)
            .min(self.lds_per_compute_unit / (lds_bytes + reserved).max(1))
            .min(self.registers_per_compute_unit / (threads * registers_per_thread.max(1)))
    }
}
