//! Recurrent layers. The loop is the template in `kernels/rnn.hip`; this writes what it takes.

use hip_ep_ir::{Expr, Formula, Graph, Node, Op, Phase, Term};
use itertools::Itertools;
use serde_json::json;

use super::Fused;
use super::emitter::{Emitter, Local};
use super::scalar::{apply, literal, storage_type};
use super::source::{Frame, Generated};
use crate::plan::rnn::{Rnn, RnnConfig};

fn phases(node: &Node) -> &[Phase] {
    if let Op::Rnn { phases, .. } = &node.op { phases } else { &[] }
}

/// How many states each phase starts with.
fn states(node: &Node) -> impl Iterator<Item = usize> {
    let handed_on = phases(node).iter().map(|phase| phase.update.results.len());
    [node.outputs.len() - 1].into_iter().chain(handed_on).take(phases(node).len())
}

/// What a kernel node needs beside its operands and results: the states twice, so that a turn can write some while it
/// reads others.
pub fn workspace_bytes(graph: &Graph, kernel: &Node) -> Option<Expr> {
    let bytes = |node: &Node| states(node).max().map(|most| graph.tensor(node.outputs[1]).bytes() * (2 * most as i64));
    kernel.regions[0].nodes.iter().find_map(bytes)
}

pub fn describe(fused: &Fused<'_>, node: &Node) -> Rnn {
    let space = &fused.kernel.space;
    Rnn {
        dtype: fused.ty(node.inputs[0]).dtype,
        steps: space[0].clone(),
        directions: space[1].clone(),
        batch: space[2].clone(),
        units: space[3].eval(&[]),
        gates: phases(node).iter().map(|phase| phase.gates as i64).collect(),
    }
}

pub fn emit(fused: &Fused<'_>, node: &Node, problem: &Rnn, config: &RnnConfig) -> Generated {
    let Op::Rnn { first_backward, phases } = &node.op else { unreachable!("only recurrent layers come here") };
    let (layout, mut e) = (problem.layout(fused.hardware(), config), Emitter::new(fused));
    let (first, givens) = node.inputs[1..].split_at(node.outputs.len() - 1);

    e.accessor("weight", node.inputs[0], layout.vector);
    e.accessor("start", first[0], layout.vector);
    e.braces("auto starts = [&](Index d, Index b, Index unit, float* states) LAMBDA", ";", |e| {
        let at = variables(e, 1);
        for (state, &value) in first.iter().enumerate() {
            let local = e.value(value, &at);
            e.line(format!("states[{state}] = {};", local.text));
        }
    });
    // They stay as they lie in memory, so that nothing waits for them before the next step.
    let mut fields = String::new();
    for (number, &given) in givens.iter().enumerate() {
        e.accessor(&format!("given{number}"), given, 1);
        fields += &format!("  {} g{number};\n", storage_type(fused.ty(given).dtype));
    }
    let loads = (0..givens.len()).map(|number| format!("given{number}(t, d, b, unit).at[0]")).join(", ");
    e.line(format!("auto given = [&](Index t, Index d, Index b, Index unit) LAMBDA {{ return Givens{{{loads}}}; }};"));
    e.braces(
        "auto update = [&](auto phase, const Givens& givens, const float* sums, float* states) LAMBDA",
        ";",
        |e| {
            for (number, Phase { gates, update }) in phases.iter().enumerate() {
                let arguments = (0..givens.len()).map(|given| format!("widen(givens.g{given})"));
                let arguments = arguments.chain((0..*gates).map(|gate| format!("sums[{gate}]")));
                let arguments = arguments.chain((0..).map(|state: usize| format!("states[{state}]")));
                e.braces(&format!("if constexpr (decltype(phase)::VALUE == {number})"), "", |e| {
                    for (state, result) in compute(e, update, arguments).iter().enumerate() {
                        e.line(format!("states[{state}] = {result};"));
                    }
                });
            }
        },
    );
    write_results(&mut e, node);

    let constants = json!({
        "units": problem.units,
        "phases": phases.len(),
        "carried": states(node).max(),
        "first_backward": first_backward,
        "constant_weights": fused.is_constant(&node.inputs[..1]),
    });
    e.declare_config("RnnConfig", &[constants, json!(config), json!(layout)]);
    let table = |name: &str, values: Vec<usize>| {
        let choices = values.iter().enumerate().map(|(phase, value)| format!("phase == {phase} ? {value} : ")).join("");
        format!("  DEVICE static constexpr int {name}(int phase) {{ return {choices}0; }}\n")
    };
    let first_gates = (0..=phases.len()).map(|end| phases[..end].iter().map(|phase| phase.gates).sum()).collect();
    let tables = table("first_gate", first_gates) + &table("states_before", states(node).collect());
    e.declarations += &format!("\nstruct Cell {{\n{tables}}};\n\nstruct Givens {{\n{fields}}};\n");

    let sizes = [&problem.steps, &problem.directions, &problem.batch].map(|size| e.index(size)).join(", ");
    let functions = "weight, start, starts, given, update, finish, last";
    e.line(format!("run_rnn<RnnConfig, Cell, Index>(workspace, turn, {sizes}, {functions});"));
    e.turns = Some(layout.turns);
    let frame =
        Frame::new(if layout.span > 1 { "rnn_sequence" } else { "rnn_step" }, config.threads, layout.workgroups);
    e.finish(Frame {
        templates: vec![include_str!("../kernels/rnn.hip")],
        lds_bytes: layout.lds_bytes,
        awaits: true,
        ..frame
    })
}

/// The kernel's coordinates from axis `first` on.
fn variables(e: &mut Emitter<'_, '_>, first: usize) -> Vec<Expr> {
    let axes = ["t", "d", "b", "unit"].into_iter().zip(&e.fused.kernel.space).skip(first);
    axes.map(|(name, size)| e.variable(name, size)).collect()
}

/// Writes `finish`, the epilogue on a step's output, and `last`, which stores the last states.
fn write_results(e: &mut Emitter<'_, '_>, node: &Node) {
    let fused = e.fused;
    let last: Vec<Option<usize>> = node.outputs[1..].iter().map(|&state| fused.result(state)).collect();
    e.braces("auto finish = [&](Index t, Index d, Index b, Index unit, float output) LAMBDA", ";", |e| {
        let at = variables(e, 0);
        e.bound.insert(node.outputs[0], Local { text: "output".to_owned(), varies: false });
        e.store((0..fused.node.outputs.len()).filter(|&result| !last.contains(&Some(result))), &at, None);
    });
    e.braces("auto last = [&](Index d, Index b, Index unit, const float* states) LAMBDA", ";", |e| {
        let at = variables(e, 1);
        for (state, result) in last.iter().enumerate().filter_map(|(state, &result)| Some((state, result?))) {
            let local = Local { text: format!("states[{state}]"), varies: false };
            e.write(result, &fused.kernel.stores[result].layout.at(&at), &local);
        }
    });
}

/// Writes a formula's terms, and returns the names of its results.
fn compute(e: &mut Emitter<'_, '_>, formula: &Formula, mut arguments: impl Iterator<Item = String>) -> Vec<String> {
    let mut names: Vec<String> = Vec::new();
    for (dtype, term) in &formula.terms {
        let text = match term {
            Term::Argument => arguments.next().unwrap_or_default(),
            Term::Literal(number) => literal(*dtype, *number),
            Term::Map(op, operands) => {
                let texts: Vec<&str> = operands.iter().map(|&operand| &names[operand][..]).collect();
                apply(*op, &texts, formula.terms[operands[operands.len() - 1]].0, *dtype)
            }
        };
        names.push(e.define(*dtype, false, &text).text);
    }
    formula.results.iter().map(|&result| names[result].clone()).collect()
}
