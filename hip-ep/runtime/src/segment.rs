//! A segment, analysed once for all runs.
//!
//! Its sizes fall in two groups. Those that kernels read go in the *parameter block*, with the addresses that change.
//! Those that decide the launches themselves (variants, grids, the arena's layout) are rounded up to buckets and form
//! the *key* of a recorded graph, so that one graph serves many shapes.

use std::collections::HashMap;
use std::hash::Hash;

use hip_ep_ir::Expr;
use hip_ep_program::{
    self as program, Argument, Buffer, ELEMENT_LIMIT, LARGEST_SHORT_INDEX, Launch, Lifetimes, Segment,
};

use crate::sizes::{Formulas, Size, Values};
use crate::{Error, Options, Result};

/// How an expression enters the key.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Role {
    Condition,
    Workgroups,
    Bytes,
    Turns,
}

impl Role {
    pub fn quantize(self, value: i64) -> i64 {
        match self {
            Role::Condition => (value != 0).into(),
            // Very large grids stay exact, lest rounding take them past a driver's limit.
            Role::Workgroups if value > 1 << 20 => value,
            Role::Workgroups => bucket(value, 1),
            Role::Bytes => bucket(value, 4096),
            // An idle turn costs a dispatch, so these come in eight values for each doubling.
            Role::Turns => rounded(value, 8, 1),
        }
    }
}

/// Rounds up to one of four values for each doubling, and to a multiple of `least`.
fn bucket(value: i64, least: u64) -> i64 {
    rounded(value, 4, least)
}

fn rounded(value: i64, per_doubling: u64, least: u64) -> i64 {
    let value = value.clamp(0, 1 << 62) as u64;
    value.next_multiple_of((value.next_power_of_two() / (2 * per_doubling)).max(least)) as i64
}

/// A number that decides a launch.
#[derive(Clone, Copy)]
pub enum Quantity {
    Fixed(i64),
    /// This element of the key.
    Keyed(usize),
}

impl Quantity {
    pub fn get(self, key: &[i64]) -> i64 {
        match self {
            Quantity::Fixed(value) => value,
            Quantity::Keyed(position) => key[position],
        }
    }
}

/// What a kernel's argument points to.
#[derive(Clone, Copy)]
pub enum Pointer {
    Constant(usize),
    Temporary(usize),
    /// This word of the parameter block.
    Parameter(usize),
    Fault,
    /// The first workgroup of a part, or the number of a turn.
    Counter,
}

pub struct Choice {
    pub condition: Quantity,
    pub kernel: usize,
    pub workgroups: Quantity,
    /// Absent if the kernel cannot be launched in parts.
    pub parts: Option<Quantity>,
    /// The position of the argument that counts its turns, and how many there are.
    pub turns: Option<(usize, Quantity)>,
    pub arguments: Vec<Pointer>,
}

/// A launch: its variants, and what a profile says of it.
pub struct Entry {
    pub choices: Vec<Choice>,
    /// The launch is left out when this one of the schedule's pairs shares an address.
    pub unless_same: Option<usize>,
    /// The model's inputs that it names.
    pub inputs: Vec<usize>,
    pub nodes: Vec<String>,
    pub flops: Expr,
    pub bytes: Expr,
}

pub enum Allocation {
    /// With the inputs that the caller may bind to the same memory.
    Output { index: usize, in_place: Vec<usize> },
    /// With the slot whose memory it may take over.
    Held { slot: usize, bytes: Size, in_place: Option<usize> },
}

pub struct Schedule {
    pub allocations: Vec<Allocation>,
    pub entries: Vec<Entry>,
    pub temporaries: Vec<Quantity>,
    pub lifetimes: Lifetimes,
    /// The words of the parameter block that hold an address, and whose.
    pub addresses: Vec<(usize, Buffer)>,
    pub block_words: usize,
    /// Whether it is in a loop.
    pub repeats: bool,
    /// Buffers that the caller may alias. Whether each pair does is appended to the key.
    pub pairs: Vec<[Buffer; 2]>,
    /// The words of the parameter block that hold a size, and which.
    sizes: Vec<(usize, Size)>,
    key: Vec<(Role, Size)>,
    extents: Vec<Size>,
}

/// Numbers things in order of first appearance.
struct Interner<T> {
    items: Vec<T>,
    positions: HashMap<T, usize>,
}

impl<T: Clone + Eq + Hash> Interner<T> {
    fn new() -> Self {
        Self { items: Vec::new(), positions: HashMap::new() }
    }

    fn position(&mut self, item: T) -> usize {
        *self.positions.entry(item).or_insert_with_key(|item| {
            self.items.push(item.clone());
            self.items.len() - 1
        })
    }
}

struct Analysis<'a> {
    formulas: &'a mut Formulas,
    options: &'a Options,
    key: Interner<(Role, Size)>,
    pairs: Interner<[Buffer; 2]>,
    /// Where each distinct argument starts in the parameter block.
    parameters: HashMap<Argument, usize>,
    addresses: Vec<(usize, Buffer)>,
    sizes: Vec<(usize, Size)>,
}

impl Analysis<'_> {
    fn quantity(&mut self, role: Role, expr: Expr) -> Quantity {
        match expr.as_const() {
            Some(value) => Quantity::Fixed(value),
            None => Quantity::Keyed(self.key.position((role, self.formulas.add(&expr)))),
        }
    }

    fn words(&self) -> usize {
        self.addresses.len() + self.sizes.len()
    }

    fn pointer(&mut self, argument: Argument) -> Pointer {
        if let Some(&word) = self.parameters.get(&argument) {
            return Pointer::Parameter(word);
        }
        let start = self.words();
        match &argument {
            Argument::Fault => return Pointer::Fault,
            Argument::FirstWorkgroup | Argument::Turn(_) => return Pointer::Counter,
            Argument::Buffer(Buffer::Constant(index)) => return Pointer::Constant(*index),
            Argument::Buffer(Buffer::Temporary(index)) => return Pointer::Temporary(*index),
            Argument::Buffer(buffer) => self.addresses.push((start, *buffer)),
            Argument::Sizes(sizes) => {
                self.sizes.extend((start..).zip(sizes.iter().map(|size| self.formulas.add(size))));
            }
        }
        self.parameters.insert(argument, start);
        Pointer::Parameter(start)
    }

    fn entry(&mut self, launch: Launch) -> Entry {
        let input = |buffer| if let Buffer::Input(index) = buffer { Some(index) } else { None };
        let inputs = launch.buffers().filter_map(input).collect();
        let Launch { variants, unless_same, nodes, flops, bytes, nanoseconds, .. } = launch;
        let unless_same = unless_same.filter(|pair| pair.iter().all(|buffer| buffer.is_indirect()));
        let unless_same = unless_same.map(|pair| self.pairs.position(pair));
        let choices = variants.into_iter().map(|variant| Choice {
            condition: self.quantity(Role::Condition, variant.condition.clone()),
            kernel: variant.kernel,
            workgroups: self.quantity(Role::Workgroups, variant.workgroups.clone()),
            parts: variant
                .is_divisible()
                .then(|| self.quantity(Role::Workgroups, self.options.parts(&variant, &nanoseconds))),
            turns: variant.turns().map(|(position, count)| (position, self.quantity(Role::Turns, count.clone()))),
            arguments: variant.arguments.into_iter().map(|argument| self.pointer(argument)).collect(),
        });
        Entry { choices: choices.collect(), unless_same, inputs, nodes, flops, bytes }
    }
}

impl Schedule {
    pub fn new(segment: Segment, options: &Options, formulas: &mut Formulas) -> Schedule {
        let lifetimes = Lifetimes::new(&segment);
        let mut analysis = Analysis {
            formulas,
            options,
            key: Interner::new(),
            pairs: Interner::new(),
            parameters: HashMap::new(),
            addresses: Vec::new(),
            sizes: Vec::new(),
        };
        let entries = segment.launches.into_iter().map(|launch| analysis.entry(launch)).collect();
        let temporaries = segment.temporaries.into_iter().map(|size| analysis.quantity(Role::Bytes, size)).collect();
        let block_words = analysis.words();
        let (addresses, sizes, key, pairs) =
            (analysis.addresses, analysis.sizes, analysis.key.items, analysis.pairs.items);
        let mut in_place: HashMap<Buffer, Vec<usize>> = HashMap::new();
        let mut spent: HashMap<Buffer, usize> = HashMap::new();
        for &[source, destination] in &pairs {
            match source {
                Buffer::Input(input) => in_place.entry(destination).or_default().push(input),
                Buffer::Held(slot) => spent.extend([(destination, slot)]),
                _ => {}
            }
        }
        let allocation = |program::Allocation { buffer, bytes }| match buffer {
            Buffer::Output(index) => {
                Allocation::Output { index, in_place: in_place.remove(&buffer).unwrap_or_default() }
            }
            Buffer::Held(slot) => {
                Allocation::Held { slot, bytes: formulas.add(&bytes), in_place: spent.get(&buffer).copied() }
            }
            _ => unreachable!("validated programs allocate nothing else"),
        };
        let allocations = segment.allocations.into_iter().map(allocation).collect();
        let extents = segment.extents.iter().map(|size| formulas.add_saturating(size)).collect();
        Schedule {
            allocations,
            entries,
            temporaries,
            lifetimes,
            addresses,
            block_words,
            repeats: false,
            pairs,
            sizes,
            key,
            extents,
        }
    }

    /// Whether the launches need long indices. Fails if not even those would do.
    pub fn is_long(&self, values: &mut Values<'_>) -> Result<bool> {
        match self.extents.iter().map(|&size| values.get(size)).max().unwrap_or(0) {
            ELEMENT_LIMIT.. => Err(Error::Input("the inputs are too large: a tensor would reach 2^48 elements".into())),
            largest => Ok(largest > LARGEST_SHORT_INDEX),
        }
    }

    /// The part of a whole key that says, for each of the pairs, whether it shares an address.
    pub fn aliased<'k>(&self, key: &'k [i64]) -> &'k [i64] {
        &key[key.len() - self.pairs.len()..]
    }

    /// Writes the sizes into the parameter block, and gives the key.
    pub fn evaluate(&self, values: &mut Values<'_>, block: &mut [[u8; 8]]) -> Vec<i64> {
        for &(word, size) in &self.sizes {
            block[word] = values.get(size).to_le_bytes();
        }
        let mut key = Vec::with_capacity(self.key.len() + self.pairs.len());
        key.extend(self.key.iter().map(|&(role, size)| role.quantize(values.get(size))));
        key
    }
}

#[test]
fn buckets_are_few_and_tight() {
    let buckets: std::collections::BTreeSet<i64> = (0..=4096).map(|value| bucket(value, 1)).collect();
    assert_eq!(buckets.len(), 45);
    assert!((0..=4096).all(|value| (value..=value + value / 4).contains(&bucket(value, 1))));
    assert_eq!((bucket(-5, 1), bucket(1, 4096), bucket(i64::MAX, 1)), (0, 4096, 1 << 62));
}
