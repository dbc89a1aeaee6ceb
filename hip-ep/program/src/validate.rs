//! Walks a program, and checks that every number in it refers to something.

use std::collections::HashSet;

use hip_ep_ir::{Expr, Symbol};

use crate::{Argument, Buffer, Launch, Program, Segment, Step, Variant};

/// The most symbols, and the most held slots, that a program may have.
const MAX_COUNT: usize = 1 << 24;

impl Variant {
    /// Whether it can be launched in parts.
    pub fn is_divisible(&self) -> bool {
        self.arguments.first() == Some(&Argument::FirstWorkgroup)
    }

    /// If it is launched several times in a row, the position of the argument that counts them, and how many.
    pub fn turns(&self) -> Option<(usize, &Expr)> {
        self.arguments.iter().enumerate().find_map(|(position, argument)| match argument {
            Argument::Turn(count) => Some((position, count)),
            _ => None,
        })
    }
}

impl Launch {
    /// The buffers that any of its variants names.
    pub fn buffers(&self) -> impl Iterator<Item = Buffer> {
        let arguments = self.variants.iter().flat_map(|variant| &variant.arguments);
        arguments.filter_map(|argument| if let Argument::Buffer(buffer) = argument { Some(*buffer) } else { None })
    }
}

impl Program {
    /// Every step, nested ones after the step that holds them.
    pub fn all_steps(&self) -> Vec<&Step> {
        let mut pending: Vec<&Step> = self.steps.iter().rev().collect();
        let mut steps = Vec::new();
        while let Some(step) = pending.pop() {
            match step {
                Step::If { then, otherwise, .. } => pending.extend(then.iter().chain(otherwise).rev()),
                Step::While { body, .. } => pending.extend(body.iter().rev()),
                _ => {}
            }
            steps.push(step);
        }
        steps
    }

    /// Every launch, those at load too, in no particular order.
    pub fn launches_mut(&mut self) -> Vec<&mut Launch> {
        let mut launches: Vec<&mut Launch> = self.prepare.iter_mut().collect();
        let mut pending: Vec<&mut Step> = self.steps.iter_mut().collect();
        while let Some(step) = pending.pop() {
            match step {
                Step::Run(segment) => launches.extend(&mut segment.launches),
                Step::If { then, otherwise, .. } => pending.extend(then.iter_mut().chain(otherwise)),
                Step::While { body, .. } => pending.extend(body),
                _ => {}
            }
        }
        launches
    }

    pub fn segments(&self) -> impl Iterator<Item = &Segment> {
        self.all_steps().into_iter().filter_map(|step| if let Step::Run(segment) = step { Some(segment) } else { None })
    }

    /// Says what is wrong with a program that the runtime could not index safely.
    pub fn validate(&self) -> Result<(), String> {
        require(self.symbol_count as usize <= MAX_COUNT && self.held_count <= MAX_COUNT, "it has too many values")?;
        for size in self.inputs.iter().flat_map(|input| &input.ty.shape).filter(|size| size.as_const().is_none()) {
            self.symbol(size.as_symbol().ok_or("an input's size is neither a number nor a symbol")?)?;
        }
        require(self.constants.iter().all(|constant| constant.ty.fixed_shape().is_some()), "a constant has no size")?;
        for launch in &self.prepare {
            self.launch(launch, 0)?;
            require(launch.variants.iter().all(|variant| variant.turns().is_none()), "a load-time launch has turns")?;
            require(launch.buffers().all(|b| matches!(b, Buffer::Constant(_))), "a load-time launch needs an input")?;
        }
        self.all_steps().into_iter().try_for_each(|step| self.step(step))?;

        let outputs = |segment: &Segment| {
            let buffers = segment.allocations.iter().map(|allocation| allocation.buffer);
            buffers.filter(|buffer| matches!(buffer, Buffer::Output(_))).collect::<Vec<_>>()
        };
        let outermost = self.steps.iter().filter_map(|step| if let Step::Run(run) = step { Some(run) } else { None });
        let distinct: HashSet<Buffer> = outermost.flat_map(outputs).collect();
        let counts = [distinct.len(), self.segments().flat_map(outputs).count()];
        require(counts == [self.outputs.len(); 2], "an output is not allocated exactly once")
    }

    fn step(&self, step: &Step) -> Result<(), String> {
        match step {
            Step::Run(segment) => {
                for allocation in &segment.allocations {
                    self.buffer(allocation.buffer, 0)?;
                    require(matches!(allocation.buffer, Buffer::Output(_) | Buffer::Held(_)), "it allocates an input")?;
                }
                segment.launches.iter().try_for_each(|launch| self.launch(launch, segment.temporaries.len()))
            }
            Step::Read { buffer, symbols, .. } => {
                self.buffer(*buffer, 0)?;
                symbols.iter().try_for_each(|&symbol| self.symbol(symbol))
            }
            Step::Bind(bindings) => bindings.iter().try_for_each(|(symbol, _)| self.symbol(*symbol)),
            Step::Draw { symbol, .. } => self.symbol(*symbol),
            Step::Move(moves) => moves
                .iter()
                .try_for_each(|&(slot, source)| self.buffer(Buffer::Held(slot), 0).and(self.buffer(source, 0))),
            Step::Release(slots) => slots.iter().try_for_each(|&slot| self.buffer(Buffer::Held(slot), 0)),
            Step::Check { .. } | Step::If { .. } | Step::While { .. } => Ok(()),
        }
    }

    fn launch(&self, launch: &Launch, temporaries: usize) -> Result<(), String> {
        require(launch.variants.iter().all(|variant| variant.kernel < self.kernels.len()), "a kernel does not exist")?;
        launch
            .buffers()
            .chain(launch.unless_same.into_iter().flatten())
            .try_for_each(|buffer| self.buffer(buffer, temporaries))
    }

    fn buffer(&self, buffer: Buffer, temporaries: usize) -> Result<(), String> {
        let exists = match buffer {
            Buffer::Input(index) => index < self.inputs.len(),
            Buffer::Output(index) => index < self.outputs.len(),
            Buffer::Constant(index) => index < self.constants.len(),
            Buffer::Temporary(index) => index < temporaries,
            Buffer::Held(index) => index < self.held_count,
        };
        require(exists, "a buffer does not exist")
    }

    fn symbol(&self, symbol: Symbol) -> Result<(), String> {
        require(symbol.id < self.symbol_count, "a symbol does not exist")
    }
}

fn require(condition: bool, complaint: &str) -> Result<(), String> {
    if condition { Ok(()) } else { Err(complaint.to_owned()) }
}
