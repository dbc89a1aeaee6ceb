//! A segment, analysed once so that each run evaluates every distinct expression at most once.
//!
//! Its sizes fall in two groups. Those that kernels read go in the *parameter block*, with the addresses that change.
//! Those that decide the launches themselves (variants, grids, the arena's layout) are rounded up to buckets and form
//! the *key* of a recorded graph, so that one graph serves many shapes.

use std::collections::HashMap;
use std::hash::Hash;

use hip_ep_ir::Expr;
use hip_ep_program::{Allocation, Argument, Buffer, Launch, Lifetimes, Segment};

/// How an expression enters the key.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Role {
    Condition,
    Workgroups,
    Bytes,
}

impl Role {
    fn quantize(self, value: i64) -> i64 {
        match self {
            Role::Condition => (value != 0).into(),
            // Very large grids stay exact, lest rounding take them past a driver's limit.
            Role::Workgroups if value > 1 << 20 => value,
            Role::Workgroups => bucket(value, 1),
            Role::Bytes => bucket(value, 4096),
        }
    }
}

/// Rounds up to one of four values for each doubling, and to a multiple of `least`.
fn bucket(value: i64, least: u64) -> i64 {
    let value = value.clamp(0, 1 << 62) as u64;
    value.next_multiple_of((value.next_power_of_two() / 8).max(least)) as i64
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
}

pub struct Choice {
    pub condition: Quantity,
    pub kernel: usize,
    pub workgroups: Quantity,
    pub arguments: Vec<Pointer>,
}

/// A launch: its variants, and what a profile says of it.
pub struct Entry {
    pub choices: Vec<Choice>,
    /// The launch is left out when this one of the schedule's pairs shares an address.
    pub unless_same: Option<usize>,
    pub nodes: Vec<String>,
    pub flops: Expr,
    pub bytes: Expr,
}

pub struct Schedule {
    pub allocations: Vec<Allocation>,
    pub entries: Vec<Entry>,
    pub temporaries: Vec<Quantity>,
    pub lifetimes: Lifetimes,
    /// The words of the parameter block that hold an address, and whose.
    pub addresses: Vec<(usize, Buffer)>,
    pub block_words: usize,
    /// Buffers that the caller may alias. Whether each pair does is appended to the key.
    pub pairs: Vec<[Buffer; 2]>,
    /// The numbers of the symbols that the key and the sizes depend on.
    pub symbols: Vec<usize>,
    expressions: Vec<Expr>,
    /// The words of the parameter block that hold a size, and which expression's.
    sizes: Vec<(usize, usize)>,
    key: Vec<(Role, usize)>,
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

struct Analysis {
    expressions: Interner<Expr>,
    key: Interner<(Role, usize)>,
    pairs: Interner<[Buffer; 2]>,
    /// Where each distinct argument starts in the parameter block.
    parameters: HashMap<Argument, usize>,
    addresses: Vec<(usize, Buffer)>,
    sizes: Vec<(usize, usize)>,
}

impl Analysis {
    fn quantity(&mut self, role: Role, expr: Expr) -> Quantity {
        match expr.as_const() {
            Some(value) => Quantity::Fixed(value),
            None => Quantity::Keyed(self.key.position((role, self.expressions.position(expr)))),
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
            Argument::Buffer(Buffer::Constant(index)) => return Pointer::Constant(*index),
            Argument::Buffer(Buffer::Temporary(index)) => return Pointer::Temporary(*index),
            Argument::Buffer(buffer) => self.addresses.push((start, *buffer)),
            Argument::Sizes(sizes) => {
                self.sizes.extend((start..).zip(sizes.iter().map(|size| self.expressions.position(size.clone()))));
            }
        }
        self.parameters.insert(argument, start);
        Pointer::Parameter(start)
    }

    fn entry(&mut self, Launch { variants, unless_same, nodes, flops, bytes }: Launch) -> Entry {
        let unless_same = unless_same.filter(|pair| pair.iter().all(|buffer| buffer.is_indirect()));
        let unless_same = unless_same.map(|pair| self.pairs.position(pair));
        let choices = variants.into_iter().map(|variant| Choice {
            condition: self.quantity(Role::Condition, variant.condition),
            kernel: variant.kernel,
            workgroups: self.quantity(Role::Workgroups, variant.workgroups),
            arguments: variant.arguments.into_iter().map(|argument| self.pointer(argument)).collect(),
        });
        Entry { choices: choices.collect(), unless_same, nodes, flops, bytes }
    }
}

impl Schedule {
    pub fn new(segment: Segment) -> Schedule {
        let lifetimes = Lifetimes::new(&segment);
        let mut analysis = Analysis {
            expressions: Interner::new(),
            key: Interner::new(),
            pairs: Interner::new(),
            parameters: HashMap::new(),
            addresses: Vec::new(),
            sizes: Vec::new(),
        };
        let entries = segment.launches.into_iter().map(|launch| analysis.entry(launch)).collect();
        let temporaries = segment.temporaries.into_iter().map(|size| analysis.quantity(Role::Bytes, size)).collect();
        let block_words = analysis.words();
        let expressions = analysis.expressions.items;
        let mut symbols: Vec<_> = expressions.iter().flat_map(Expr::symbols).map(|symbol| symbol.id as usize).collect();
        symbols.sort_unstable();
        symbols.dedup();
        let (addresses, sizes, key) = (analysis.addresses, analysis.sizes, analysis.key.items);
        let (allocations, pairs) = (segment.allocations, analysis.pairs.items);
        Schedule {
            allocations,
            entries,
            temporaries,
            lifetimes,
            addresses,
            block_words,
            pairs,
            symbols,
            expressions,
            sizes,
            key,
        }
    }

    /// Writes the sizes into the parameter block, and gives the key.
    pub fn evaluate(&self, symbols: &[i64], block: &mut [[u8; 8]]) -> Vec<i64> {
        let values: Vec<i64> = self.expressions.iter().map(|expr| expr.eval(symbols)).collect();
        for &(word, expression) in &self.sizes {
            block[word] = values[expression].to_le_bytes();
        }
        self.key.iter().map(|&(role, expression)| role.quantize(values[expression])).collect()
    }
}

#[test]
fn buckets_are_few_and_tight() {
    let buckets: std::collections::BTreeSet<i64> = (0..=4096).map(|value| bucket(value, 1)).collect();
    assert_eq!(buckets.len(), 45);
    assert!((0..=4096).all(|value| (value..=value + value / 4).contains(&bucket(value, 1))));
    assert_eq!((bucket(-5, 1), bucket(1, 4096), bucket(i64::MAX, 1)), (0, 4096, 1 << 62));
}
