//! One run: binds the inputs, follows the program's steps, and delivers the outputs.

use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};

use hip_ep_device::{Address, Buffer as Memory};
use hip_ep_ir::{DType, Expr, Scalar, Symbol};
use hip_ep_program::{Allocation, Buffer, Port, Step};

use crate::lane::{Lane, Request};
use crate::segment::Schedule;
use crate::{Error, Executable, Input, Mode, Outputs, Place, Report, Result, byte_size};

/// Kernels assume this of every buffer.
const ALIGNMENT: u64 = 16;

/// A [`Step`] whose segments have been analysed.
pub enum Action {
    Check {
        condition: Expr,
        message: String,
        values: Vec<Expr>,
    },
    /// A position in the executable's schedules.
    Run(usize),
    Read {
        buffer: Buffer,
        dtype: DType,
        symbols: Vec<Symbol>,
    },
    Bind(Vec<(Symbol, Expr)>),
    /// With the position in its stream.
    Draw(Symbol, AtomicU64),
    Move(Vec<(usize, Buffer)>),
    Release(Vec<usize>),
    If {
        condition: Expr,
        then: Vec<Action>,
        otherwise: Vec<Action>,
    },
    While {
        condition: Expr,
        body: Vec<Action>,
    },
}

impl Action {
    pub fn from_steps(steps: Vec<Step>, schedules: &mut Vec<Schedule>) -> Vec<Action> {
        let action = |step| match step {
            Step::Check { condition, message, values } => Action::Check { condition, message, values },
            Step::Run(segment) => {
                schedules.push(Schedule::new(segment));
                Action::Run(schedules.len() - 1)
            }
            Step::Read { buffer, dtype, symbols } => Action::Read { buffer, dtype, symbols },
            Step::Bind(bindings) => Action::Bind(bindings),
            Step::Draw { symbol, seed } => {
                let start = seed.map_or_else(|| RandomState::new().hash_one(0), |seed| scrambled(seed as u64));
                Action::Draw(symbol, start.into())
            }
            Step::Move(moves) => Action::Move(moves),
            Step::Release(slots) => Action::Release(slots),
            Step::If { condition, then, otherwise } => Action::If {
                condition,
                then: Action::from_steps(then, schedules),
                otherwise: Action::from_steps(otherwise, schedules),
            },
            Step::While { condition, body } => Action::While { condition, body: Action::from_steps(body, schedules) },
        };
        steps.into_iter().map(action).collect()
    }
}

/// The SplitMix64 generator's number at a position.
fn scrambled(position: u64) -> u64 {
    let x = position.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

/// The memory behind an input, an output or a held slot.
#[derive(Clone, Default)]
struct Slot {
    address: Address,
    /// Absent when the memory is the caller's or a constant's.
    owner: Option<Rc<Memory>>,
}

/// An output that kernels could not write in place.
struct Delivery {
    index: usize,
    bytes: usize,
    /// Absent for host memory.
    to: Option<Address>,
}

pub struct Run<'a> {
    executable: &'a Executable,
    lane: &'a mut Lane,
    inputs: &'a [Input<'a>],
    sink: &'a mut dyn Outputs,
    mode: Mode,
    symbols: Vec<i64>,
    /// The inputs, then the outputs, then the held slots.
    slots: Vec<Slot>,
    deliveries: Vec<Delivery>,
    report: Report,
}

/// The position in [`Run::slots`] of a buffer that has one.
fn position(executable: &Executable, buffer: Buffer) -> usize {
    match buffer {
        Buffer::Input(index) => index,
        Buffer::Output(index) => executable.inputs.len() + index,
        Buffer::Held(index) => executable.inputs.len() + executable.outputs.len() + index,
        Buffer::Constant(_) | Buffer::Temporary(_) => unreachable!("only indirect buffers have slots"),
    }
}

impl<'a> Run<'a> {
    pub fn new(
        executable: &'a Executable,
        lane: &'a mut Lane,
        inputs: &'a [Input<'a>],
        sink: &'a mut dyn Outputs,
        mode: Mode,
    ) -> Self {
        let slots = vec![Slot::default(); position(executable, Buffer::Held(executable.held_count))];
        Run {
            executable,
            lane,
            inputs,
            sink,
            mode,
            symbols: Vec::new(),
            slots,
            deliveries: Vec::new(),
            report: Report::default(),
        }
    }

    pub fn complete(mut self) -> Result<Report> {
        let queued = self.queue_all();
        // Slots are freed only after this wait. A driver's error comes first, since it condemns the lane.
        match (queued, self.lane.queue.finish()) {
            (Err(error @ Error::Device(_)), _) | (_, Err(error)) | (Err(error), _) => Err(error),
            (Ok(()), Ok(())) => Ok(self.report),
        }
    }

    fn queue_all(&mut self) -> Result<()> {
        let (actions, inputs) = (&self.executable.actions, self.inputs);
        let opening = actions.iter().take_while(|action| matches!(action, Action::Check { .. } | Action::Bind(_)));
        let (opening, rest) = actions.split_at(opening.count());
        let bound = bind_symbols(self.executable, inputs)?;
        match &self.lane.checked {
            Some((before, after)) if *before == bound => self.symbols.clone_from(after),
            _ => {
                self.symbols.clone_from(&bound);
                self.follow(opening)?;
                self.lane.checked = Some((bound, self.symbols.clone()));
            }
        }
        inputs.iter().enumerate().try_for_each(|(index, input)| self.place_input(index, input))?;
        self.follow(rest)?;

        for Delivery { index, bytes, to } in std::mem::take(&mut self.deliveries) {
            let from = self.slot(Buffer::Output(index)).address;
            match to {
                Some(to) => self.lane.queue.stream.copy(to, from, bytes)?,
                None => self.lane.queue.download(self.sink.host_bytes(index)?, from)?,
            }
        }
        Ok(())
    }

    fn place_input(&mut self, index: usize, input: &Input<'_>) -> Result<()> {
        let (buffer, bytes) = (Buffer::Input(index), byte_size(input.dtype, input.shape));
        match input.place {
            Place::Host(data) if data.len() != bytes => {
                let (name, given) = (&self.executable.inputs[index].name, data.len());
                return Err(Error::Input(format!("input '{name}' holds {given} bytes, but its shape needs {bytes}")));
            }
            _ if bytes == 0 => self.borrow(buffer, self.lane.placeholder()),
            Place::Device(address) if address % ALIGNMENT == 0 => self.borrow(buffer, address),
            Place::Device(address) => {
                let aligned = self.allocate(buffer, bytes)?;
                self.lane.queue.stream.copy(aligned, address, bytes)?;
            }
            Place::Host(data) => {
                let address = self.allocate(buffer, bytes)?;
                self.lane.queue.upload(address, data)?;
            }
        }
        Ok(())
    }

    fn follow(&mut self, actions: &[Action]) -> Result<()> {
        for action in actions {
            match action {
                Action::Check { condition, message, values } => {
                    if condition.eval(&self.symbols) == 0 {
                        let fill =
                            |text: String, value: &Expr| text.replacen("{}", &value.eval(&self.symbols).to_string(), 1);
                        return Err(Error::Input(values.iter().fold(message.clone(), fill)));
                    }
                }
                Action::Run(segment) => self.launch(*segment)?,
                Action::Read { buffer, dtype, symbols } => self.read(*buffer, *dtype, symbols)?,
                Action::Bind(bindings) => {
                    let values: Vec<i64> = bindings.iter().map(|(_, value)| value.eval(&self.symbols)).collect();
                    for ((symbol, _), value) in bindings.iter().zip(values) {
                        self.symbols[symbol.id as usize] = value;
                    }
                }
                Action::Draw(symbol, position) => {
                    self.symbols[symbol.id as usize] = scrambled(position.fetch_add(1, Ordering::Relaxed)) as i64;
                }
                Action::Move(moves) => {
                    let sources: Vec<Slot> = moves.iter().map(|&(_, source)| self.slot(source)).collect();
                    moves.iter().zip(sources).for_each(|(&(slot, _), source)| self.replace(Buffer::Held(slot), source));
                }
                Action::Release(slots) => slots.iter().for_each(|&slot| self.borrow(Buffer::Held(slot), 0)),
                Action::If { condition, then, otherwise } => {
                    self.follow(if condition.eval(&self.symbols) != 0 { then } else { otherwise })?;
                }
                Action::While { condition, body } => {
                    while condition.eval(&self.symbols) != 0 {
                        self.follow(body)?;
                    }
                }
            }
        }
        Ok(())
    }

    fn launch(&mut self, segment: usize) -> Result<()> {
        let executable = self.executable;
        for Allocation { buffer, bytes } in &executable.schedules[segment].allocations {
            match *buffer {
                Buffer::Output(index) => self.allocate_output(index, &executable.schedules[segment].pairs)?,
                held => {
                    let overflow = |_| Error::Input("the inputs give a tensor an impossible size".into());
                    self.allocate(held, usize::try_from(bytes.eval(&self.symbols)).map_err(overflow)?)?;
                }
            }
        }
        let address_of = &|buffer| self.slots[position(executable, buffer)].address;
        let request = Request { executable, segment, symbols: &self.symbols, address_of, mode: self.mode };
        self.lane.launch(&request, &mut self.report)
    }

    /// `in_place` lists the inputs and outputs that may be one buffer.
    fn allocate_output(&mut self, index: usize, in_place: &[[Buffer; 2]]) -> Result<()> {
        let (buffer, port) = (Buffer::Output(index), &self.executable.outputs[index]);
        let shape: Vec<i64> = port.ty.shape.iter().map(|size| size.eval(&self.symbols)).collect();
        if shape.iter().any(|&size| size < 0) {
            return Err(Error::Input(format!("the inputs give output '{}' the shape {shape:?}", port.name)));
        }
        let bytes = byte_size(port.ty.dtype, &shape);
        // Kernels may read an input after they have begun to write an output, so one that the host has laid over
        // an input is delivered when they are done.
        let inputs = self.inputs;
        let overwrites = |to: Address| {
            inputs.iter().enumerate().any(|(position, input)| match input.place {
                Place::Device(from) if from == to && in_place.contains(&[Buffer::Input(position), buffer]) => false,
                Place::Device(from) => {
                    from < to + bytes as u64 && to < from + byte_size(input.dtype, input.shape) as u64
                }
                Place::Host(_) => false,
            })
        };
        match self.sink.allocate(index, port, &shape)? {
            _ if bytes == 0 => self.borrow(buffer, self.lane.placeholder()),
            Some(address) if address % ALIGNMENT == 0 && !overwrites(address) => self.borrow(buffer, address),
            to => {
                self.allocate(buffer, bytes)?;
                self.deliveries.push(Delivery { index, bytes, to });
            }
        }
        Ok(())
    }

    fn read(&mut self, buffer: Buffer, dtype: DType, symbols: &[Symbol]) -> Result<()> {
        let (length, address) = (dtype.bytes(symbols.len() as u64) as usize, self.slot(buffer).address);
        let mut bytes = vec![0; length];
        let place = if let Buffer::Input(index) = buffer { Some(self.inputs[index].place) } else { None };
        match place {
            Some(Place::Host(data)) if data.len() >= length => bytes.copy_from_slice(&data[..length]),
            _ => {
                self.lane.queue.download(&mut bytes, address)?;
                self.report.reads += 1;
            }
        }
        let values = (0..).map_while(|index| Scalar::decode(dtype, &bytes, index)).map(Scalar::to_i64);
        for (symbol, value) in symbols.iter().zip(values) {
            if value < 0 && !symbol.signed {
                return Err(Error::Input(format!("a size computed from the inputs is negative: {value}")));
            }
            self.symbols[symbol.id as usize] = value;
        }
        Ok(())
    }

    fn slot(&self, buffer: Buffer) -> Slot {
        match buffer {
            Buffer::Constant(index) => Slot { address: self.executable.constant(index), owner: None },
            _ => self.slots[position(self.executable, buffer)].clone(),
        }
    }

    fn replace(&mut self, buffer: Buffer, slot: Slot) {
        let old = std::mem::replace(&mut self.slots[position(self.executable, buffer)], slot);
        if let Some(memory) = old.owner.and_then(Rc::into_inner) {
            self.lane.queue.retire(memory);
        }
    }

    fn borrow(&mut self, buffer: Buffer, address: Address) {
        self.replace(buffer, Slot { address, owner: None });
    }

    fn allocate(&mut self, buffer: Buffer, bytes: usize) -> Result<Address> {
        self.borrow(buffer, 0);
        let memory = self.lane.queue.allocate(bytes)?;
        let address = memory.address();
        self.replace(buffer, Slot { address, owner: Some(Rc::new(memory)) });
        Ok(address)
    }
}

/// Checks the inputs against their ports, and gives every symbol's value: a size, or zero if a step binds it.
fn bind_symbols(executable: &Executable, inputs: &[Input<'_>]) -> Result<Vec<i64>> {
    const UNBOUND: i64 = -1;
    let ports = &executable.inputs;
    if inputs.len() != ports.len() {
        return Err(Error::Input(format!("the model takes {} inputs, not {}", ports.len(), inputs.len())));
    }
    let mut symbols = vec![UNBOUND; executable.symbol_count];
    for (Port { name, ty }, Input { dtype, shape, .. }) in ports.iter().zip(inputs) {
        if *dtype != ty.dtype || shape.len() != ty.rank() || shape.iter().any(|&size| size < 0) {
            let wanted = format!("{} with {} dimensions", ty.dtype, ty.rank());
            return Err(Error::Input(format!("input '{name}' is {dtype} {shape:?}, but must be {wanted}")));
        }
        for (axis, (declared, &size)) in ty.shape.iter().zip(*shape).enumerate() {
            if let Some(symbol) = declared.as_symbol().filter(|symbol| symbols[symbol.id as usize] == UNBOUND) {
                symbols[symbol.id as usize] = size;
            } else if declared.eval(&symbols) != size {
                let (wanted, why) = (declared.eval(&symbols), origin(ports, declared));
                let message =
                    format!("input '{name}' has shape {shape:?}, but its dimension {axis} must be {wanted}{why}");
                return Err(Error::Input(message));
            }
        }
    }
    symbols.iter_mut().for_each(|value| *value = (*value).max(0));
    Ok(symbols)
}

/// Says which input fixed a symbolic size.
fn origin(ports: &[Port], size: &Expr) -> String {
    let first = ports.iter().find_map(|port| Some((port, port.ty.shape.iter().position(|other| other == size)?)));
    let first = first.filter(|_| size.as_const().is_none());
    first.map(|(port, axis)| format!(", as dimension {axis} of '{}' is", port.name)).unwrap_or_default()
}
