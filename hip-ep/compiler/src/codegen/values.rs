//! Computes a value of the kernel's region at given coordinates, by pulling on its operands down to memory.

use hip_ep_ir::{DType, Expr, KernelKind, Node, Op, Piece, Scalar, ScalarOp, ValueId};
use hip_ep_program::Fault;

use super::emitter::{Access, Emitter, Local};
use super::scalar::{apply, literal, storage_type};
use super::sharing::Number;
use crate::analysis::{is_power_of_two, is_rearrangement, is_view, source_coordinates, splat, widens_byte};

/// One way for a choice to go.
pub struct Arm {
    pub condition: Expr,
    /// The value to compute and where; zero if absent.
    pub source: Option<(ValueId, Vec<Expr>)>,
}

/// A value that is only ever loaded, or padding.
#[derive(PartialEq)]
pub struct Location {
    pub operand: usize,
    pub address: Expr,
    /// Where this does not hold the value is padding, and the address means nothing.
    pub present: Expr,
    /// The padding of bytes, and its coordinates. Without one it is zero.
    pub fill: Option<(ValueId, Vec<Expr>)>,
}

impl Emitter<'_, '_> {
    pub fn value(&mut self, value: ValueId, at: &[Expr]) -> Local {
        if let Some(local) = self.recall(value, at) {
            return local;
        }
        let computes = |node: &&Node| matches!(node.op, Op::Map(_) | Op::Iota(_) | Op::Join(_) | Op::Gather { .. });
        self.values += usize::from(self.fused.definitions.get(&value).is_none_or(computes));
        let local = match self.fused.operand(value) {
            Some(operand) => self.load(operand, &self.fused.kernel.layouts[operand].at(at)),
            None => self.compute(self.fused.definitions[&value], at),
        };
        self.remember(value, at, local.clone());
        local
    }

    fn compute(&mut self, node: &Node, at: &[Expr]) -> Local {
        let dtype = self.fused.ty(node.outputs[0]).dtype;
        // A zero point takes no line of its own, or layers in which two are equal would differ from the others.
        let is_zero_point = widens_byte(self.fused.graph, node) && self.literal(node.outputs[0]).is_some();
        if is_zero_point || matches!(node.op, Op::Constant(_)) {
            let number = Number::literal(dtype, self.literal(node.outputs[0]).unwrap_or(0.into()));
            return Local { text: self.number(number), varies: false };
        }
        match &node.op {
            Op::Iota(expr) => {
                let expr = expr.at(at);
                let text = if dtype.bits() == 64 { self.integer(&expr) } else { self.index(&expr) };
                self.define(dtype, self.varies(&expr), &text)
            }
            Op::Map(op) => {
                let mut arguments: Vec<Local> = node.inputs.iter().map(|&input| self.value(input, at)).collect();
                // These are much cheaper when the compiler sees the number.
                let folds = |&number: &Scalar| match op {
                    ScalarOp::Div => !dtype.is_float() || is_power_of_two(number),
                    _ => matches!(op, ScalarOp::Rem | ScalarOp::Pow),
                };
                if let Some(number) = node.inputs.get(1).and_then(|&input| self.literal(input)).filter(folds) {
                    arguments[1].text = literal(dtype, number);
                }
                let texts: Vec<&str> = arguments.iter().map(|local| &local.text[..]).collect();
                let text = match op {
                    ScalarOp::Mul if dtype.is_float() && self.fused.summed.contains(&node.outputs[0]) => {
                        texts.join(" * ")
                    }
                    ScalarOp::Demote if dtype == DType::F16 => {
                        self.guard_range(&arguments[0], self.fused.ty(node.outputs[0]).class());
                        apply(*op, &texts, DType::F32, dtype)
                    }
                    ScalarOp::ErfPlusOne => format!("erf_plus_one({})", texts[0]),
                    _ => apply(*op, &texts, self.fused.ty(node.inputs[texts.len() - 1]).dtype, dtype),
                };
                self.define(dtype, arguments.iter().any(|local| local.varies), &text)
            }
            Op::Join(pieces) => {
                let arms = arms(node, pieces, at);
                self.load_padded(&arms).unwrap_or_else(|| self.choose(dtype, arms))
            }
            Op::Gather { index, limits } => match self.looked_up(node, at) {
                Some(at) => self.value(node.inputs[0], &at),
                None => self.gather(node, index, limits, at),
            },
            _ => self.value(node.inputs[0], &self.through(node, at)),
        }
    }

    /// Fails the run if `value` is too large for `float16`.
    fn guard_range(&mut self, value: &Local, class: u32) {
        self.faults = true;
        let (peak, flag) = (self.temporary(), Number::literal(DType::U32, i64::from(Fault::OVERFLOW | class).into()));
        self.line(format!("float {peak} = 0;"));
        self.statement(value.varies, &format!("{peak} = op_larger({peak}, op_abs({}));", value.text));
        let flag = self.number(flag);
        self.defer(format!("check_half_range({peak}, {flag}, fault);"));
    }

    /// Where a view reads its operand.
    fn through(&self, node: &Node, at: &[Expr]) -> Vec<Expr> {
        source_coordinates(&node.op, at, &self.fused.ty(node.outputs[0]).shape, &self.fused.ty(node.inputs[0]).shape)
    }

    /// The number that fills a value, if one does.
    pub fn literal(&self, value: ValueId) -> Option<Scalar> {
        splat(self.fused.graph, value, |value| self.fused.definitions.get(&value).copied())
    }

    /// The value of the first arm whose condition holds, else of the last. Only that arm touches memory.
    pub fn choose(&mut self, dtype: DType, arms: Vec<Arm>) -> Local {
        let arms = crate::plan::reachable(arms.into_iter().map(|arm| (arm.condition, arm.source)));
        let take = |e: &mut Self, source: &Option<(ValueId, Vec<Expr>)>| match source {
            Some((value, at)) => e.value(*value, at),
            None => Local { text: literal(dtype, 0.into()), varies: false },
        };
        if let [(_, only)] = &arms[..] {
            return take(self, only);
        }
        let branch = |e: &mut Self| {
            let varies = arms.iter().flat_map(|(_, source)| source).flat_map(|(_, at)| at).any(|expr| e.varies(expr));
            let result = e.declare(dtype, varies);
            for (position, (condition, source)) in arms.iter().enumerate() {
                let test = if condition.is(1) { String::new() } else { format!("if ({})", e.index(condition)) };
                let head = if position == 0 { test } else { format!("else {test}") };
                e.braces(head.trim_end(), "", |e| {
                    let value = take(e, source);
                    e.assign(&result, &value.text);
                });
            }
            result
        };
        let varies = arms.iter().any(|(condition, _)| self.varies(condition));
        self.conditionally(|e| if varies { e.per_element(dtype, branch) } else { branch(e) })
    }

    /// For what only some elements need, so that none of its indices is looked up ahead.
    fn conditionally<T>(&mut self, body: impl FnOnce(&mut Self) -> T) -> T {
        let was_open = std::mem::take(&mut self.lookups.is_open);
        let result = body(self);
        self.lookups.is_open = was_open;
        result
    }

    /// A reduction's vector that is loaded or is padding, without a branch, so that several such loads can be in flight.
    /// Padding reads the start of the buffer, which must exist whenever the kernel has a row.
    fn load_padded(&mut self, arms: &[Arm]) -> Option<Local> {
        let [Arm { condition, source: Some((value, at)) }, Arm { source: Some((fill, _)), .. }] = arms else {
            return None;
        };
        let (kernel, dtype, fill) = (self.fused.kernel, self.fused.ty(*value).dtype, self.literal(*fill)?);
        let suits =
            kernel.kind == KernelKind::Rows && dtype.bits() >= 8 && condition.vars() != 0 && !self.varies(condition);
        let Location { operand, address, .. } =
            suits.then(|| self.locate(*value, at))?.filter(|it| it.present.is(1))?;
        let start = self.vector_start(&address, dtype)?;
        let (fixed, dynamic): (Vec<&Expr>, Vec<&Expr>) =
            self.fused.ty(self.fused.node.inputs[operand]).shape.iter().partition(|size| size.as_const().is_some());
        kernel.space[0]
            .divide_exactly(&Expr::product(dynamic))
            .filter(|_| Expr::product(fixed).eval(&[]) >= self.width())?;

        self.accesses.push(Access { address, stores: false, scattered: false });
        let (local, offset, present) = (self.declare(dtype, true), self.address(&start), self.index(condition));
        let (name, fill) = (local.text.trim_end_matches("[e]"), literal(dtype, fill));
        self.line(format!("load_or({name}, in{operand}, (Index)({offset}), {present}, {fill});"));
        Some(local)
    }

    fn gather(&mut self, node: &Node, index: &[Expr], limits: &[Expr], at: &[Expr]) -> Local {
        self.faults = true;
        let indices: Vec<Local> = node.inputs[1..].iter().map(|&input| self.value(input, at)).collect();
        let fetch = |e: &mut Self| {
            e.scope(|e| {
                let mut at = at.to_vec();
                for (given, limit) in indices.iter().zip(limits) {
                    let (name, bound) = (e.temporary(), e.index(limit));
                    e.line(format!("const Index {name} = checked_index<Index>({}, {bound}, fault);", given.text));
                    at.push(e.variable(name, limit));
                }
                e.value(node.inputs[0], &index.iter().map(|expr| expr.at(&at)).collect::<Vec<_>>())
            })
        };
        match self.width() > 1 && indices.iter().any(|given| given.varies) {
            true => self.per_element(self.fused.ty(node.outputs[0]).dtype, fetch),
            false => fetch(self),
        }
    }

    fn load(&mut self, operand: usize, address: &Expr) -> Local {
        let dtype = self.fused.ty(self.fused.node.inputs[operand]).dtype;
        let (varies, start) = (self.varies(address), self.vector_start(address, dtype));
        self.accesses.push(Access {
            address: address.clone(),
            stores: false,
            scattered: self.in_element || (varies && start.is_none()),
        });
        let offset = self.address(start.as_ref().unwrap_or(address));
        if start.is_none() {
            return self.define(dtype, varies, &format!("load(in{operand}, {offset})"));
        }
        let local = self.declare(dtype, true);
        self.line(format!("load({}, in{operand}, {offset});", local.text.trim_end_matches("[e]")));
        local
    }

    /// Where a value lies in memory, if computing it takes no more than views and padding.
    pub fn locate(&mut self, value: ValueId, at: &[Expr]) -> Option<Location> {
        let [(_, only)] = <[_; 1]>::try_from(self.locate_parts(value, at)?).ok()?;
        Some(only)
    }

    /// The same for one that may also be joined from parts. It lies in the first whose condition holds.
    pub fn locate_parts(&mut self, value: ValueId, at: &[Expr]) -> Option<Vec<(Expr, Location)>> {
        if let Some(operand) = self.fused.operand(value) {
            let address = self.fused.kernel.layouts[operand].at(at);
            return Some(vec![(1.into(), Location { operand, address, present: 1.into(), fill: None })]);
        }
        let node = self.fused.definitions[&value];
        if let Some(at) = self.looked_up(node, at) {
            return self.locate_parts(node.inputs[0], &at);
        }
        let Op::Join(pieces) = &node.op else {
            return is_view(&node.op).then(|| self.locate_parts(node.inputs[0], &self.through(node, at)))?;
        };
        let mut arms = arms(node, pieces, at);
        let inside = |e: &mut Self, arm: &Arm| {
            arm.source.as_ref().and_then(|(value, at)| e.conditionally(|e| e.locate_parts(*value, at)))
        };
        if let ([first, _], [_, padding]) = (&arms[..], &pieces[..]) {
            let is_zero = self.literal(node.inputs[1]).is_some_and(|fill| fill.to_f64().to_bits() == 0);
            let is_byte = self.fused.ty(value).dtype.is_byte() && padding.index.iter().all(|at| at.vars() == 0);
            let fill = Some((node.inputs[1], padding.index.clone())).filter(|_| !is_zero);
            let padded = |(when, inner): (Expr, Location)| {
                let agree = inner.present.is(1) || inner.fill == fill;
                agree.then(|| {
                    (when, Location { present: inner.present.and(&first.condition), fill: fill.clone(), ..inner })
                })
            };
            if is_zero || is_byte {
                return inside(self, first)?.into_iter().map(padded).collect();
            }
        }
        arms.last_mut()?.condition = 1.into();
        let mut parts = Vec::new();
        for arm in &arms {
            parts.extend(inside(self, arm)?.into_iter().map(|(when, location)| (when.and(&arm.condition), location)));
        }
        Some(crate::plan::reachable(parts))
    }

    /// Computes and stores the listed results at the point `at` of the kernel's space, where `guard` holds.
    pub fn store(&mut self, results: impl IntoIterator<Item = usize>, at: &[Expr], guard: Option<&str>) {
        let fused = self.fused;
        // Every load goes before the first store, which the compiler cannot always tell apart from them.
        let compute = |e: &mut Self, result: usize| {
            let home: Vec<Expr> = fused.kernel.stores[result].home.iter().map(|expr| expr.at(at)).collect();
            let value = fused.node.regions[0].results[result];
            let local = e.value(value, &home);
            let local = e.unrounded(value, &home).unwrap_or(local);
            (result, fused.kernel.stores[result].layout.at(&home), local)
        };
        let (computed, checks): (Vec<_>, _) =
            self.deferring(|e| results.into_iter().map(|result| compute(e, result)).collect());
        let write = |e: &mut Self| {
            computed.iter().for_each(|(result, address, local)| e.write(*result, address, local));
            checks.iter().for_each(|check| e.line(check));
        };
        match guard {
            Some(guard) if !computed.is_empty() => self.braces(&format!("if ({guard})"), "", write),
            _ => write(self),
        }
    }

    /// What a value was before it was cast to half floats, since a store rounds it alike.
    fn unrounded(&self, value: ValueId, at: &[Expr]) -> Option<Local> {
        let (node, dtype) = (self.fused.definitions.get(&value)?, |value| self.fused.ty(value).dtype);
        match node.op {
            _ if is_rearrangement(&node.op) => self.unrounded(node.inputs[0], &self.through(node, at)),
            Op::Map(ScalarOp::Cast | ScalarOp::Demote)
                if dtype(value).is_half() && dtype(node.inputs[0]) == DType::F32 =>
            {
                self.recall(node.inputs[0], at)
            }
            _ => None,
        }
    }

    pub fn write(&mut self, result: usize, address: &Expr, local: &Local) {
        let dtype = self.fused.ty(self.fused.node.outputs[result]).dtype;
        let (varies, start) = (self.varies(address), self.vector_start(address, dtype));
        self.accesses.push(Access { address: address.clone(), stores: true, scattered: varies && start.is_none() });
        let offset = self.index(start.as_ref().unwrap_or(address));
        if start.is_none() {
            return self.statement(varies, &format!("store(out{result}, {offset}, {});", local.text));
        }
        let pack = self.pack(dtype, local);
        self.line(format!("store_pack(out{result}, {offset}, {pack});"));
    }

    /// Writes the function `name`, from coordinates to the `width` elements of `value` that start there, as they
    /// lie in memory. The last coordinate counts in units of `width`.
    pub fn accessor(&mut self, name: &str, value: ValueId, width: i64) {
        let mut extents = self.fused.ty(value).shape.clone();
        let last = extents.len() - 1;
        extents[last] = extents[last].div_floor(width);
        self.accessor_by(name, value, width, &extents, |at| [&at[..last], &[&at[last] * width]].concat());
    }

    /// The same from parameters with these extents, which `start` turns into the first element's coordinates.
    pub fn accessor_by(
        &mut self,
        name: &str,
        value: ValueId,
        width: i64,
        extents: &[Expr],
        start: impl FnOnce(&[Expr]) -> Vec<Expr>,
    ) {
        let ty = self.fused.ty(value);
        let parameters: Vec<String> = (0..extents.len()).map(|axis| format!("Index i{axis}")).collect();
        self.braces(&format!("auto {name} = [&]({}) LAMBDA", parameters.join(", ")), ";", |e| {
            let given: Vec<Expr> =
                extents.iter().enumerate().map(|(axis, size)| e.variable(format!("i{axis}"), size)).collect();
            let mut at = start(&given);
            at[ty.rank() - 1] = &at[ty.rank() - 1] + e.vector(width);
            // A conversion to the computing type and back would make the thread wait for the load.
            if let Some(Location { operand, address, present, .. }) = e.locate(value, &at)
                && let Some(start) = if width == 1 { Some(address) } else { e.vector_start(&address, ty.dtype) }
                && present.is(1)
                && ty.dtype.is_half()
            {
                let offset = e.address(&start);
                return e.line(format!("return load_pack<{width}>(element(in{operand}, (Index)({offset})));"));
            }
            let local = e.value(value, &at);
            let pack = e.pack(ty.dtype, &local);
            e.line(format!("return {pack};"));
        });
    }

    /// Gathers the elements of a local as they lie in memory, and returns the pack's name.
    pub fn pack(&mut self, dtype: DType, local: &Local) -> String {
        let (name, ty) = (self.temporary(), storage_type(dtype));
        let element = if self.width() > 1 { "e" } else { "0" };
        self.line(format!("Pack<{ty}, {}> {name};", self.width()));
        self.statement(true, &format!("{name}.at[{element}] = narrow<{ty}>({});", local.text));
        name
    }
}

fn arms(node: &Node, pieces: &[Piece], at: &[Expr]) -> Vec<Arm> {
    let arm = |(piece, &input): (&Piece, &ValueId)| Arm {
        condition: piece.condition.at(at),
        source: Some((input, piece.index.iter().map(|expr| expr.at(at)).collect())),
    };
    pieces.iter().zip(&node.inputs).map(arm).collect()
}
