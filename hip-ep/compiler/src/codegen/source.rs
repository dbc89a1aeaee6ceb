//! Wraps a kernel's body in its signature.

use std::fmt::Write;

use hip_ep_ir::{Expr, ValueId};
use hip_ep_program::{Argument, Dialect, KernelSource, LARGEST_SHORT_INDEX};
use serde_json::Value;

use super::emitter::Emitter;
use super::scalar::storage_type;
use super::sharing::{Number, Stencil};

/// What goes around a kernel's body, and how it is launched.
pub struct Frame {
    /// A few words on what it does.
    pub stem: String,
    /// The text of the templates that it uses.
    pub templates: Vec<&'static str>,
    pub threads: i64,
    /// The workgroups whose registers must fit a compute unit.
    pub occupancy: i64,
    /// Of the LDS that its template calls for with `SHARED_BYTES`.
    pub lds_bytes: i64,
    pub workgroups: Expr,
    /// Whether its template decides when to wait for the kernel before it, and when to let the next start.
    pub awaits: bool,
}

impl Frame {
    pub fn new(stem: impl Into<String>, threads: i64, workgroups: Expr) -> Self {
        Self {
            stem: stem.into(),
            templates: Vec::new(),
            threads,
            occupancy: 1,
            lds_bytes: 0,
            workgroups,
            awaits: false,
        }
    }
}

/// A struct of constants with the fields of all `parts`, in capitals. An object becomes a struct inside it, and a
/// string names a type.
fn constants(name: &str, parts: &[Value], indent: &str) -> String {
    let mut text = format!("{indent}struct {name} {{\n");
    for (field, value) in parts.iter().filter_map(Value::as_object).flatten() {
        let (constant, ty) = (field.to_uppercase(), field[..1].to_uppercase() + &field[1..]);
        text += &match value {
            Value::Object(_) => constants(&ty, std::slice::from_ref(value), &format!("{indent}  ")),
            Value::String(name) => format!("{indent}  typedef {name} {ty};\n"),
            Value::Bool(flag) => format!("{indent}  static constexpr bool {constant} = {flag};\n"),
            _ => format!("{indent}  static constexpr int {constant} = {value};\n"),
        };
    }
    text + indent + "};\n"
}

/// A kernel's source, but for its offsets and literals.
#[derive(PartialEq, Eq, Hash)]
pub struct Draft {
    stem: String,
    /// What goes before the kernel.
    before: String,
    threads: i64,
    occupancy: i64,
    shared_bytes: i64,
    parameters: String,
    /// Lines that read only the parameter block, and lines that wait for the kernel before.
    head: [String; 2],
    pub body: Stencil,
    pub has_sizes: bool,
    pub config: String,
}

impl Draft {
    /// With `loads`, the kernel has one more parameter, from which those lines take its numbers.
    pub fn kernel(&self, loads: Option<&str>, body: &str) -> KernelSource {
        let Self { stem, before, threads, occupancy, parameters, head: [head, wait], .. } = self;
        let more = if loads.is_some() { ",\n    const i64* __restrict__ numbers" } else { "" };
        let rest = format!("({parameters}{more}) {{\n{head}{}{wait}{body}}}\n", loads.unwrap_or_default());
        let name = format!("{stem}_{:012x}", fingerprint(&[before, &rest[..]].concat()) >> 16);
        let source = format!("{before}\nKERNEL({threads}, {occupancy}) {name}{rest}");
        KernelSource {
            name,
            source,
            threads: *threads as u32,
            shared_bytes: self.shared_bytes as u32,
            config: self.config.clone(),
        }
    }
}

/// One variant of a kernel.
pub struct Generated {
    pub draft: Draft,
    pub numbers: Vec<Number>,
    pub arguments: Vec<Argument>,
    pub workgroups: Expr,
    /// Sizes that may exceed [`LARGEST_SHORT_INDEX`].
    pub extents: Vec<Expr>,
}

/// What a body needs around it.
#[derive(Default)]
struct Signature {
    /// The type and the name of each.
    parameters: Vec<(String, String)>,
    arguments: Vec<Argument>,
    /// The body's first lines.
    head: String,
    extents: Vec<Expr>,
}

impl Signature {
    fn add(&mut self, ty: impl Into<String>, name: impl Into<String>, argument: Argument) {
        self.parameters.push((ty.into(), name.into()));
        self.arguments.push(argument);
    }

    fn parameter_list(&self) -> String {
        self.parameters.iter().map(|(ty, name)| format!("\n    {ty} {name}")).collect::<Vec<_>>().join(",")
    }
}

impl<'k, 'g> Emitter<'k, 'g> {
    /// Declares, before the kernel, the struct of constants that a template takes.
    pub fn declare_config(&mut self, name: &str, parts: &[Value]) {
        self.declarations += &format!("\n{}", constants(name, parts, ""));
    }

    /// Has the operand that is the only result of `callee` lie in LDS, where `callee` writes one row of
    /// it. Returns the call, after which the first workgroup stores the row if others need it.
    pub fn absorb(&mut self, callee: Emitter<'k, 'g>, threads: i64) -> String {
        let (fused, row) = (callee.fused, callee.fused.node.outputs[0]);
        let (ty, length) = (storage_type(fused.ty(row).dtype), fused.kernel.space[1].eval(&[]));
        self.line(format!("SHARED __attribute__((aligned(16))) {ty} own_row[{length}];"));
        for operand in (0..self.fused.node.inputs.len()).filter(|&operand| self.fused.node.inputs[operand] == row) {
            self.line(format!("const {ty}* const in{operand} = own_row;"));
        }
        let names = callee.signature(Some(row)).parameters.into_iter().map(|(_, name)| format!(", first_{name}"));
        self.callee = Some(Box::new(callee));
        let share = if self.fused.shares_row {
            format!("; share_row<{length}>(shared_row, own_row, {threads})")
        } else {
            String::new()
        };
        format!("first(own_row{}){share}", names.collect::<String>())
    }

    /// The buffer of the value `shared` is left out.
    fn signature(&self, shared: Option<ValueId>) -> Signature {
        let fused = self.fused;
        let mut extents = self.magnitudes.clone();
        extents.extend(fused.buffer_types().map(|ty| ty.count()).chain(fused.kernel.space.iter().cloned()));
        let long = extents.iter().any(|extent| extent.range().0 > LARGEST_SHORT_INDEX.into());
        extents.retain(|extent| extent.as_const().is_none() && extent.range().1 > LARGEST_SHORT_INDEX.into());

        let head = format!("  using Index = {};\n", if long { "i64" } else { "UsualIndex" });
        let mut s = Signature { head, extents: extents.into_iter().collect(), ..Signature::default() };
        let values = fused.node.inputs.iter().chain(&fused.node.outputs).zip(&fused.buffers).enumerate();
        for (position, (&value, &buffer)) in values.filter(|(_, (value, _))| Some(**value) != shared) {
            let ty = storage_type(fused.ty(value).dtype);
            let (name, ty) = match position.checked_sub(fused.node.inputs.len()) {
                None => (format!("in{position}"), format!("const {ty}")),
                Some(result) => (format!("out{result}"), ty.to_owned()),
            };
            if buffer.is_indirect() {
                s.add("const u64* __restrict__", format!("{name}_address"), Argument::Buffer(buffer));
                _ = writeln!(s.head, "  {ty}* const {name} = global_pointer<{ty}>(*{name}_address);");
            } else {
                s.add(format!("{ty}* UNALIASED"), name, Argument::Buffer(buffer));
            }
        }
        if !self.sizes.is_empty() {
            (0..self.sizes.len())
                .for_each(|size| _ = writeln!(s.head, "  const Index s{size} = (Index)sizes[{size}];"));
            s.add("const i64* __restrict__", "sizes", Argument::Sizes(self.sizes.clone()));
        }
        if let Some((turns, &workspace)) = self.turns.as_ref().zip(fused.buffers.last()) {
            s.add("float*", "workspace", Argument::Buffer(workspace));
            s.add("u64", "turn", Argument::Turn(turns.clone()));
        }
        if self.faults {
            s.add("u32*", "fault", Argument::Fault);
        }
        s
    }

    pub fn finish(self, frame: Frame) -> Generated {
        let (hardware, shared) =
            (self.fused.hardware(), self.callee.as_ref().map(|callee| callee.fused.node.outputs[0]));
        let (mut own, mut function) = (self.signature(shared), String::new());
        if let Some((callee, row)) = self.callee.as_ref().zip(shared) {
            let (inner, ty) = (callee.signature(shared), storage_type(callee.fused.ty(row).dtype));
            let (comma, list) = (if inner.parameters.is_empty() { "" } else { "," }, inner.parameter_list());
            let (body, numbers) = Stencil::cut(&callee.text, &callee.numbers);
            function = format!(
                "{}\nDEVICE void first({ty}* out0{comma}{list}) {{\n{}{}}}\n",
                callee.declarations,
                inner.head,
                body.bake(&numbers)
            );
            for ((ty, name), argument) in inner.parameters.into_iter().zip(inner.arguments) {
                own.add(ty, format!("first_{name}"), argument);
            }
            own.extents.extend(inner.extents);
            if self.fused.shares_row {
                own.add(
                    format!("{ty}*"),
                    "shared_row",
                    Argument::Buffer(callee.fused.buffers[callee.fused.node.inputs.len()]),
                );
            }
        }

        if hardware.has_watchdog {
            // `workgroup_id` reads it from the start of the arguments.
            own.parameters.insert(0, ("u64".into(), "first_workgroup".into()));
            own.arguments.insert(0, Argument::FirstWorkgroup);
        }
        let wait = if frame.awaits { "" } else { "  admit_successor();\n  await_predecessor();\n" };
        let lds_bytes = crate::plan::spreading_lds(hardware, frame.lds_bytes, &frame.workgroups, &self.fused.flops());
        let (body, numbers) = Stencil::cut(&self.text, &self.numbers);
        let draft = Draft {
            stem: frame.stem,
            before: frame.templates.concat() + &self.declarations + &function,
            threads: frame.threads,
            occupancy: frame.occupancy,
            // CUDA's `SHARED_BYTES` is asked for at launch.
            shared_bytes: if hardware.dialect == Dialect::Cuda { lds_bytes } else { 0 },
            config: String::new(),
            parameters: own.parameter_list(),
            head: [own.head, wait.to_owned()],
            body,
            has_sizes: !self.sizes.is_empty(),
        };
        Generated { draft, numbers, arguments: own.arguments, workgroups: frame.workgroups, extents: own.extents }
    }
}

/// FNV-1a, which tells kernels apart in profiles. Nothing relies on it being unique.
fn fingerprint(text: &str) -> u64 {
    text.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}
