//! Wraps a kernel's body in its signature.

use std::fmt::Write;

use hip_ep_ir::Expr;
use hip_ep_program::{Argument, KernelSource};

use super::emitter::Emitter;
use super::scalar::storage_type;

/// Indices up to this fit 32 bits, with room for a last tile that overhangs.
pub const LARGEST_SHORT_INDEX: i64 = (1 << 31) - (1 << 20);

/// How a kernel is launched.
pub struct Shape {
    /// A few words on what it does.
    pub stem: String,
    /// The text of the templates that it uses.
    pub templates: Vec<&'static str>,
    pub threads: i64,
    pub shared_bytes: i64,
    pub workgroups: Expr,
    /// Whether its template decides when to wait for the kernel before it, and when to let the next start.
    pub awaits: bool,
    pub condition: Expr,
}

impl Shape {
    pub fn new(stem: impl Into<String>, threads: i64, workgroups: Expr) -> Self {
        Self {
            stem: stem.into(),
            templates: Vec::new(),
            threads,
            shared_bytes: 0,
            workgroups,
            awaits: false,
            condition: 1.into(),
        }
    }
}

/// One variant of a kernel.
pub struct Generated {
    pub source: KernelSource,
    pub arguments: Vec<Argument>,
    pub workgroups: Expr,
    pub condition: Expr,
    /// Sizes that must not exceed [`LARGEST_SHORT_INDEX`].
    pub short_indices: Vec<Expr>,
}

impl Emitter<'_, '_> {
    pub fn finish(self, shape: Shape) -> Generated {
        let fused = self.fused;
        let mut extents = self.magnitudes;
        extents.extend(fused.buffer_types().map(|ty| ty.count()).chain(fused.kernel.space.iter().cloned()));
        let long = extents.iter().any(|extent| extent.range().0 > LARGEST_SHORT_INDEX.into());
        extents.retain(|extent| !long && extent.range().1 > LARGEST_SHORT_INDEX.into());

        let (mut parameters, mut arguments) = (Vec::new(), Vec::new());
        let mut head = format!("  using Index = {};\n", if long { "i64" } else { "i32" });
        for (position, (&buffer, ty)) in fused.buffers.iter().zip(fused.buffer_types()).enumerate() {
            let (name, ty) = match position.checked_sub(fused.node.inputs.len()) {
                None => (format!("in{position}"), format!("const {}", storage_type(ty.dtype))),
                Some(result) => (format!("out{result}"), storage_type(ty.dtype).to_owned()),
            };
            arguments.push(Argument::Buffer(buffer));
            if buffer.is_indirect() {
                parameters.push(format!("const u64* __restrict__ {name}_address"));
                _ = writeln!(head, "  {ty}* const {name} = global_pointer<{ty}>(*{name}_address);");
            } else {
                parameters.push(format!("{ty}* UNALIASED {name}"));
            }
        }
        if !self.sizes.is_empty() {
            (0..self.sizes.len()).for_each(|size| _ = writeln!(head, "  const Index s{size} = (Index)sizes[{size}];"));
            parameters.push("const i64* __restrict__ sizes".to_owned());
            arguments.push(Argument::Sizes(self.sizes));
        }
        if self.faults {
            parameters.push("u32* fault".to_owned());
            arguments.push(Argument::Fault);
        }

        head += if shape.awaits { "" } else { "  await_predecessor();\n  admit_successor();\n" };
        let rest = format!("(\n    {}) {{\n{head}{}}}\n", parameters.join(",\n    "), self.text);
        let name = format!("{}_{:012x}", shape.stem, fingerprint(&rest) >> 16);
        let source = format!("{}\nKERNEL({}) {name}{rest}", shape.templates.concat(), shape.threads);
        Generated {
            source: KernelSource {
                name,
                source,
                threads: shape.threads as u32,
                shared_bytes: shape.shared_bytes as u32,
            },
            arguments,
            workgroups: shape.workgroups,
            condition: shape.condition,
            short_indices: extents.into_iter().collect(),
        }
    }
}

/// FNV-1a, which tells kernels apart in profiles. Nothing relies on it being unique.
fn fingerprint(text: &str) -> u64 {
    text.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}
