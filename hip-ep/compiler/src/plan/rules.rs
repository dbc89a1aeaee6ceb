//! The tables behind the default configs. Those for NVIDIA were tuned by hand on an H100. Those for RDNA follow the
//! simulator's clock, and were never timed. The plain ones follow nothing, and show what tuning alone can do.

use hip_ep_program::Hardware;

/// A tile of a product, before it is fitted to a problem.
#[derive(Clone, Copy)]
pub struct Row {
    pub block: [i64; 2],
    /// The bytes of each row of an operand that one step takes.
    pub row_bytes: i64,
    pub waves: [i64; 3],
    pub stages: i64,
    pub warpgroups: bool,
    pub lag: i64,
    /// Whether it is among the few that are compiled when the choice depends on dynamic sizes.
    pub general: bool,
    /// The workgroups whose registers must fit a compute unit, or zero to let that follow from the rest.
    pub occupancy: i64,
    /// Whether its epilogue passes LDS by, if it can.
    pub direct: bool,
}

const BASE: Row = Row {
    block: [0; 2],
    row_bytes: 64,
    waves: [8, 1, 1],
    stages: 2,
    warpgroups: false,
    lag: 0,
    general: false,
    occupancy: 0,
    direct: false,
};
const WGMMA: Row = Row { row_bytes: 128, warpgroups: true, direct: true, ..BASE };
const DEEP: Row = Row { row_bytes: 256, ..BASE };

/// For fixed sizes, the tile that gives the busiest compute units the least to do is chosen from these.
pub struct Ratings {
    /// The multiplications of one compute unit, with a tile that is rated 100.
    pub per_microsecond: f64,
    /// Each with its time for one multiplication.
    pub tiles: &'static [(i64, Row)],
}

const UNRATED: Ratings = Ratings { per_microsecond: 1.0, tiles: &[] };

pub struct Rules {
    /// For half floats, from the tile that reuses most to the one that spreads a small product furthest.
    pub tiles: &'static [Row],
    /// These come first, and run the other way: the smallest of which each compute unit gets at most one. A small
    /// product's time is that of the bytes that one unit fetches, and a tile that is alone has all of LDS to fetch into.
    pub lone_tiles: &'static [Row],
    pub halves: Ratings,
    pub bytes: Ratings,
    pub floats: Ratings,
    /// How fast the whole chip moves partial sums.
    pub bytes_per_microsecond: f64,
    /// For many rows and at most its columns.
    pub narrow_tile: Row,
    /// For few columns and a long sum, in place of the last of `tiles`.
    pub deep_tile: Option<Row>,
    /// The workgroups of a `gemv` that each compute unit should get.
    pub gemv_workgroups: i64,
    /// Its slices are halved if a wave would get fewer than this.
    pub gemv_slices: i64,
    /// Whether two rows of halves do better in a `gemv` than on matrix cores.
    pub pairs_rows: bool,
    /// The most rows for which streaming quantised weights into matrix cores beats the smallest tile.
    pub skinny_rows: i64,
    /// The most columns for which a convolution does better with a patch of its input in LDS.
    pub patch_columns: i64,
    pub direct_patches: bool,
    /// Whether a depthwise convolution does best with the widest vector and one column of pixels to a thread.
    pub depthwise_columns: bool,
    /// Whether a light `gemv` takes slices so long that it uses all its registers.
    pub fills_registers: bool,
    /// The workgroups that splitting the keys of attention aims for, in all.
    pub attention_workgroups: i64,
    pub attention_splits: i64,
    /// Whether a reduction across rows that would leave compute units idle gets larger teams in smaller workgroups.
    pub spreads_teams: bool,
}

/// For types without matrix cores.
pub const FMA_TILES: &[Row] = &[
    Row { block: [128, 128], ..BASE },
    Row { block: [64, 64], general: true, ..BASE },
    Row { block: [16, 32], general: true, ..DEEP },
];

pub const NARROW_FMA_TILE: Row = Row { block: [64, 32], row_bytes: 128, ..BASE };

pub const PLAIN: Rules = Rules {
    tiles: &[
        Row { block: [128, 128], waves: [4, 2, 1], general: true, ..BASE },
        Row { block: [128, 64], waves: [4, 1, 1], ..BASE },
        Row { block: [64, 64], waves: [2, 2, 1], general: true, ..BASE },
        Row { block: [32, 32], row_bytes: 128, waves: [2, 2, 1], ..BASE },
        Row { block: [16, 32], waves: [1, 2, 2], general: true, ..DEEP },
    ],
    lone_tiles: &[],
    halves: UNRATED,
    bytes: UNRATED,
    floats: UNRATED,
    bytes_per_microsecond: 1.0,
    narrow_tile: Row { block: [128, 32], waves: [4, 1, 1], ..BASE },
    deep_tile: None,
    gemv_workgroups: 4,
    gemv_slices: 1,
    pairs_rows: false,
    skinny_rows: 16,
    patch_columns: 32,
    direct_patches: false,
    depthwise_columns: false,
    fills_registers: false,
    attention_workgroups: 128,
    attention_splits: 16,
    spreads_teams: false,
};

/// Whole cache lines in one stage take no more LDS than half lines in two.
const LINES: Row = Row { row_bytes: 128, waves: [2, 2, 1], stages: 1, ..BASE };

/// The clock flatters kernels that read LDS much, so small tiles are rated slower than it has them.
const RDNA_MATRIX: Ratings = Ratings {
    per_microsecond: 625e3,
    tiles: &[
        (100, Row { block: [256, 128], waves: [4, 2, 1], ..BASE }),
        (97, Row { block: [128, 128], waves: [2, 2, 1], ..BASE }),
        (101, Row { block: [128, 128], waves: [4, 2, 1], ..BASE }),
        (101, Row { block: [64, 128], ..LINES }),
        (102, Row { block: [128, 64], ..LINES }),
        (106, Row { block: [64, 64], waves: [2, 2, 1], ..BASE }),
        (111, Row { block: [64, 64], ..LINES }),
        (112, Row { block: [128, 32], waves: [4, 1, 1], ..BASE }),
        (118, Row { block: [32, 64], ..LINES }),
        (140, Row { block: [32, 32], row_bytes: 256, ..LINES }),
        (160, Row { block: [128, 16], waves: [4, 1, 1], ..LINES }),
        (190, Row { block: [16, 32], row_bytes: 256, waves: [1, 2, 2], ..LINES }),
    ],
};

const RDNA: Rules = Rules {
    halves: RDNA_MATRIX,
    bytes: RDNA_MATRIX,
    floats: Ratings {
        per_microsecond: 150e3,
        tiles: &[
            (100, Row { block: [128, 128], ..BASE }),
            (112, Row { block: [128, 64], ..BASE }),
            (130, Row { block: [64, 64], ..BASE }),
            (180, NARROW_FMA_TILE),
            (400, Row { block: [16, 32], ..DEEP }),
        ],
    },
    bytes_per_microsecond: 300e3,
    deep_tile: Some(Row { block: [16, 32], row_bytes: 512, waves: [1, 2, 4], ..LINES }),
    gemv_slices: 5,
    attention_splits: 32,
    spreads_teams: true,
    ..PLAIN
};

/// A step of whole cache lines, and two more on their way.
const AHEAD: Row = Row { row_bytes: 128, stages: 3, ..BASE };
const DIRECT: Row = Row { direct: true, ..AHEAD };
const SHARED: Row = Row { stages: 3, occupancy: 2, ..WGMMA };
const LONE: Row = Row { stages: 6, lag: 1, ..WGMMA };

const PIPELINED: Rules = Rules {
    tiles: &[
        Row { block: [128, 128], row_bytes: 128, waves: [2, 4, 1], stages: 3, general: true, ..BASE },
        Row { block: [128, 64], row_bytes: 128, waves: [4, 2, 1], stages: 3, ..BASE },
        Row { block: [64, 64], row_bytes: 128, waves: [2, 2, 2], stages: 4, general: true, ..BASE },
        Row { block: [32, 32], waves: [2, 1, 4], stages: 4, general: true, ..DEEP },
    ],
    narrow_tile: Row { block: [128, 32], row_bytes: 128, waves: [4, 1, 1], stages: 3, ..BASE },
    bytes: Ratings {
        per_microsecond: 3080e3,
        tiles: &[
            (105, Row { block: [128, 128], waves: [2, 4, 1], occupancy: 2, ..DIRECT }),
            (104, Row { block: [128, 192], waves: [2, 4, 1], ..DIRECT }),
            (108, Row { block: [128, 96], waves: [2, 2, 1], occupancy: 2, ..DIRECT }),
            (118, Row { block: [128, 64], waves: [2, 2, 1], occupancy: 3, ..DIRECT }),
            (190, Row { block: [64, 64], waves: [2, 2, 1], stages: 4, occupancy: 3, ..DIRECT }),
            (450, Row { block: [32, 32], waves: [2, 1, 4], stages: 4, occupancy: 2, ..DEEP }),
        ],
    },
    floats: Ratings {
        per_microsecond: 165e3,
        tiles: &[
            (93, Row { block: [256, 128], stages: 2, ..AHEAD }),
            (95, Row { block: [128, 192], stages: 2, ..AHEAD }),
            (100, Row { block: [128, 128], occupancy: 2, ..AHEAD }),
            (99, Row { block: [128, 96], occupancy: 2, ..AHEAD }),
            (108, Row { block: [128, 64], occupancy: 2, ..AHEAD }),
            (108, Row { block: [64, 128], occupancy: 2, ..AHEAD }),
            (122, Row { block: [64, 64], occupancy: 3, ..AHEAD }),
            (175, Row { block: [64, 32], occupancy: 3, ..AHEAD }),
            (360, Row { block: [16, 32], stages: 4, occupancy: 3, ..DEEP }),
        ],
    },
    bytes_per_microsecond: 3500e3,
    gemv_workgroups: 2,
    pairs_rows: true,
    direct_patches: true,
    depthwise_columns: true,
    fills_registers: true,
    ..PLAIN
};

const HOPPER: Rules = Rules {
    tiles: &[
        Row { block: [128, 128], stages: 3, general: true, ..WGMMA },
        Row { block: [64, 128], waves: [4, 1, 1], stages: 3, ..WGMMA },
        Row { block: [128, 64], stages: 3, ..WGMMA },
        Row { block: [64, 64], waves: [4, 1, 1], stages: 4, general: true, ..WGMMA },
        Row { block: [32, 32], waves: [2, 1, 4], stages: 4, general: true, ..DEEP },
        Row { block: [16, 32], waves: [1, 2, 4], stages: 6, general: true, ..DEEP },
    ],
    lone_tiles: &[
        Row { block: [16, 32], waves: [1, 2, 4], stages: 8, general: true, ..DEEP },
        Row { block: [32, 32], waves: [2, 1, 4], stages: 12, general: true, ..DEEP },
        Row { block: [32, 64], waves: [2, 2, 2], stages: 8, ..DEEP },
        Row { block: [32, 96], waves: [2, 2, 2], stages: 7, general: true, ..DEEP },
        Row { block: [64, 64], waves: [4, 1, 1], stages: 8, lag: 1, ..WGMMA },
        Row { block: [128, 64], stages: 7, lag: 1, ..WGMMA },
        Row { block: [128, 128], stages: 6, lag: 1, ..WGMMA },
        Row { block: [128, 192], stages: 5, lag: 1, general: true, ..WGMMA },
    ],
    halves: Ratings {
        per_microsecond: 2230e3,
        tiles: &[
            (100, Row { block: [128, 128], ..SHARED }),
            (96, Row { block: [128, 160], ..SHARED }),
            (112, Row { block: [128, 96], stages: 4, ..SHARED }),
            (132, Row { block: [128, 64], ..SHARED }),
            (128, Row { block: [64, 128], waves: [4, 1, 1], occupancy: 3, ..SHARED }),
            (190, Row { block: [64, 64], waves: [4, 1, 1], stages: 4, occupancy: 3, ..SHARED }),
            (94, Row { block: [128, 256], stages: 4, ..LONE }),
            (93, Row { block: [128, 192], stages: 5, ..LONE }),
            (100, Row { block: [128, 160], ..LONE }),
            (106, Row { block: [128, 128], ..LONE }),
            (122, Row { block: [128, 96], ..LONE }),
            (160, Row { block: [128, 64], stages: 7, ..LONE }),
            (213, Row { block: [64, 64], waves: [4, 1, 1], stages: 8, ..LONE }),
            (275, Row { block: [32, 96], waves: [2, 2, 2], stages: 7, ..DEEP }),
            (350, Row { block: [32, 64], waves: [2, 2, 2], stages: 8, ..DEEP }),
            (520, Row { block: [32, 32], waves: [2, 1, 4], stages: 12, ..DEEP }),
            (850, Row { block: [16, 32], waves: [1, 2, 4], stages: 8, ..DEEP }),
        ],
    },
    ..PIPELINED
};

impl Rules {
    pub fn without_warpgroups(&self) -> &Self {
        if self.tiles.iter().any(|row| row.warpgroups) { &PIPELINED } else { self }
    }

    pub fn of(hardware: &Hardware) -> &'static Self {
        match (hardware.matrix.warpgroups, hardware.async_copies) {
            (true, _) => &HOPPER,
            (false, true) => &PIPELINED,
            (false, false) => &RDNA,
        }
    }
}
