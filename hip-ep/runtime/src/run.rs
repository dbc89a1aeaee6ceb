//! One run: binds the inputs, follows the program's steps, and delivers the outputs.

use std::rc::Rc;

use hip_ep_device::{Address, Buffer as Memory, Space};
use hip_ep_ir::{DType, Expr, Scalar, Symbol};
use hip_ep_program::Buffer;

use crate::action::Action;
use crate::context::{Request, StreamContext};
use crate::inputs::{Occupied, is_reread};
use crate::segment::Allocation;
use crate::sizes::{State, Values};
use crate::stop::{Pace, Stop};
use crate::{Error, Executable, Input, Mode, Outputs, Place, Report, Result, Visit, Visitor, byte_size};

/// Kernels assume this of every buffer.
const ALIGNMENT: u64 = 16;
/// A smaller pinned input is not worth a copy, however often it is read.
const LEAST_COPIED_BYTES: usize = 64 << 10;

/// The memory behind an input, an output or a held slot.
#[derive(Clone, Default)]
struct Slot {
    address: Address,
    /// Absent when the memory is the caller's or a constant's.
    owner: Option<Rc<Owned>>,
}

struct Owned {
    memory: Memory,
    /// What was asked for.
    bytes: usize,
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
    context: &'a mut StreamContext,
    inputs: &'a [Input<'a>],
    sink: &'a mut dyn Outputs,
    mode: Mode,
    pace: Pace<'a>,
    values: Values<'a>,
    occupied: Occupied,
    /// Room for one output's shape.
    shape: Vec<i64>,
    /// The inputs, then the outputs, then the held slots.
    slots: Vec<Slot>,
    deliveries: Vec<Delivery>,
    report: Report,
    visitor: Option<Visitor<'a>>,
}

/// The position in [`Run::slots`] of a buffer that has one.
fn position(executable: &Executable, buffer: Buffer) -> usize {
    match buffer {
        Buffer::Input(index) => index,
        Buffer::Output(index) => executable.inputs().len() + index,
        Buffer::Held(index) => executable.inputs().len() + executable.outputs.len() + index,
        Buffer::Constant(_) | Buffer::Temporary(_) => unreachable!("only indirect buffers have slots"),
    }
}

impl<'a> Run<'a> {
    pub fn new(
        executable: &'a Executable,
        (context, state): &'a mut (StreamContext, State),
        inputs: &'a [Input<'a>],
        sink: &'a mut dyn Outputs,
        mode: Mode,
        stop: &'a dyn Stop,
    ) -> Self {
        let slots = vec![Slot::default(); position(executable, Buffer::Held(executable.held_count))];
        Run {
            executable,
            context,
            inputs,
            sink,
            mode,
            pace: Pace::new(stop),
            values: Values { formulas: &executable.formulas, state },
            occupied: Occupied::new(inputs),
            shape: Vec::new(),
            slots,
            deliveries: Vec::new(),
            report: Report::default(),
            visitor: None,
        }
    }

    pub fn visited_by(self, visitor: Visitor<'a>) -> Self {
        Run { visitor: Some(visitor), ..self }
    }

    pub fn complete(mut self) -> Result<Report> {
        let queued = self.queue_all();
        // Slots are freed only after this wait. A driver's error comes first, since it condemns the context.
        match (queued, self.context.queue.finish()) {
            (Err(error @ Error::Device(_)), _) | (_, Err(error)) | (Err(error), _) => Err(error),
            (Ok(()), Ok(())) => Ok(self.report),
        }
    }

    fn queue_all(&mut self) -> Result<()> {
        let (executable, inputs) = (self.executable, self.inputs);
        executable.signature.bind(inputs, &mut self.values)?;
        if self.context.opened_at != Some(self.values.changes()) {
            self.follow(&executable.opening)?;
            self.context.opened_at = Some(self.values.changes());
        }
        inputs.iter().enumerate().try_for_each(|(index, input)| self.place_input(index, input))?;
        self.follow(&executable.actions)?;

        for Delivery { index, bytes, to } in std::mem::take(&mut self.deliveries) {
            let from = self.slot(Buffer::Output(index)).address;
            match to {
                Some(to) => self.context.queue.stream.copy(to, from, bytes)?,
                None => self.context.queue.download(self.sink.host_bytes(index)?, from)?,
            }
        }
        Ok(())
    }

    fn place_input(&mut self, index: usize, input: &Input<'_>) -> Result<()> {
        let (buffer, bytes) = (Buffer::Input(index), byte_size(input.dtype, input.shape));
        match input.place {
            Place::Host(data) if data.len() != bytes => {
                let (name, given) = (&self.executable.inputs()[index].name, data.len());
                return Err(Error::Input(format!("input '{name}' holds {given} bytes, but its shape needs {bytes}")));
            }
            _ if bytes == 0 => self.borrow(buffer, self.context.placeholder()),
            Place::Device(address) if address.bits() % ALIGNMENT == 0 && !self.is_too_far(index, address, bytes) => {
                self.borrow(buffer, address)
            }
            Place::Device(address) => {
                let aligned = self.allocate(buffer, bytes)?;
                self.context.queue.stream.copy(aligned, address, bytes)?;
            }
            Place::Host(data) => {
                let address = self.allocate_for_exchange(buffer, bytes)?;
                if !self.executable.device().write_in_place(address, data) {
                    self.context.queue.upload(address, data)?;
                }
            }
        }
        Ok(())
    }

    /// Whether an input is better copied than read in place: a discrete GPU fetches pinned memory over its bus each time.
    fn is_too_far(&self, index: usize, address: Address, bytes: usize) -> bool {
        let device = self.executable.device();
        device.info().is_discrete_amd()
            && bytes >= LEAST_COPIED_BYTES
            && matches!(device.space_of(address, bytes), Some(Space::Pinned | Space::Unified))
            && is_reread(index, &self.executable.schedules, self.values.symbols())
    }

    fn follow(&mut self, actions: &[Action]) -> Result<()> {
        for action in actions {
            match action {
                Action::Check { condition, message, values } => {
                    if self.values.get(*condition) == 0 {
                        let symbols = self.values.symbols();
                        let fill =
                            |text: String, value: &Expr| text.replacen("{}", &value.eval(symbols).to_string(), 1);
                        return Err(Error::Input(values.iter().fold(message.clone(), fill)));
                    }
                }
                Action::Run(segment) => self.launch(*segment)?,
                Action::Read { buffer, dtype, symbols } => self.read(*buffer, *dtype, symbols)?,
                Action::Bind(bindings) => {
                    let values: Vec<i64> = bindings.iter().map(|&(_, value)| self.values.get(value)).collect();
                    bindings.iter().zip(values).for_each(|(&(symbol, _), value)| self.values.set(symbol, value));
                }
                Action::Draw(symbol, draws) => self.values.set(*symbol, draws.next()),
                Action::Move(moves) => {
                    let sources: Vec<Slot> = moves.iter().map(|&(_, source)| self.slot(source)).collect();
                    moves.iter().zip(sources).for_each(|(&(slot, _), source)| self.replace(Buffer::Held(slot), source));
                }
                Action::Release(slots) => {
                    slots.iter().for_each(|&slot| self.borrow(Buffer::Held(slot), Address::default()))
                }
                Action::If { condition, then, otherwise } => {
                    let holds = self.values.get(*condition) != 0;
                    self.follow(if holds { then } else { otherwise })?;
                }
                Action::While { condition, body } => {
                    while self.values.get(*condition) != 0 {
                        self.pace.turn(&mut self.context.queue)?;
                        self.follow(body)?;
                    }
                }
            }
        }
        Ok(())
    }

    fn launch(&mut self, segment: usize) -> Result<()> {
        self.pace.check()?;
        let executable = self.executable;
        for allocation in &executable.schedules[segment].allocations {
            match *allocation {
                Allocation::Output { index, ref in_place } => self.allocate_output(index, in_place)?,
                Allocation::Held { slot, bytes, in_place } => {
                    let overflow = |_| Error::Input("the inputs give a tensor an impossible size".into());
                    let bytes = usize::try_from(self.values.get(bytes)).map_err(overflow)?;
                    self.allocate_held(slot, bytes, in_place)?;
                }
            }
        }
        let address_of = |buffer| self.slots[position(executable, buffer)].address;
        if let Some(visit) = &mut self.visitor {
            self.context.queue.finish()?;
            if visit(&Visit { segment, symbols: self.values.symbols(), executable, address_of: &address_of })?
                .is_break()
            {
                return Err(Error::Stopped("the rehearsal was ended".into()));
            }
        }
        let request = Request { executable, segment, mode: self.mode };
        self.context.launch(&request, &mut self.values, address_of, &mut self.pace, &mut self.report)
    }

    /// Takes over the memory of the slot `in_place`, if it has this size and no other name.
    fn allocate_held(&mut self, slot: usize, bytes: usize, in_place: Option<usize>) -> Result<()> {
        self.borrow(Buffer::Held(slot), Address::default());
        let is_free =
            |source: &&Slot| source.owner.as_ref().is_some_and(|it| it.bytes == bytes && Rc::strong_count(it) == 1);
        match in_place.map(|source| &self.slots[position(self.executable, Buffer::Held(source))]).filter(is_free) {
            Some(source) => self.replace(Buffer::Held(slot), source.clone()),
            None => _ = self.allocate(Buffer::Held(slot), bytes)?,
        }
        Ok(())
    }

    /// `in_place` lists the inputs that may be the same buffer.
    fn allocate_output(&mut self, index: usize, in_place: &[usize]) -> Result<()> {
        let (buffer, port, shape) = (Buffer::Output(index), &self.executable.outputs[index], &mut self.shape);
        shape.clear();
        shape.extend(self.executable.output_shapes[index].iter().map(|&size| self.values.get(size)));
        if shape.iter().any(|&size| size < 0) {
            return Err(Error::Input(format!("the inputs give output '{}' the shape {shape:?}", port.name)));
        }
        let bytes = byte_size(port.ty.dtype, shape);
        match self.sink.allocate(index, port, shape)? {
            _ if bytes == 0 => self.borrow(buffer, self.context.placeholder()),
            // Kernels may read an input after they have begun to write an output, so one that the host has laid over
            // an input is delivered when they are done.
            Some(to) if to.bits() % ALIGNMENT == 0 && !self.occupied.overlaps(to.bits(), bytes, in_place) => {
                self.borrow(buffer, to)
            }
            to => {
                if to.is_some() { self.allocate(buffer, bytes) } else { self.allocate_for_exchange(buffer, bytes) }?;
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
                self.context.queue.download(&mut bytes, address)?;
                self.report.reads += 1;
            }
        }
        let values = (0..).map_while(|index| Scalar::decode(dtype, &bytes, index)).map(Scalar::to_i64);
        for (symbol, value) in symbols.iter().zip(values) {
            if value < 0 && !symbol.signed {
                return Err(Error::Input(format!("a size computed from the inputs is negative: {value}")));
            }
            self.values.set(*symbol, value);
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
        if let Some(Owned { memory, .. }) = old.owner.and_then(Rc::into_inner) {
            self.context.queue.retire(memory);
        }
    }

    fn borrow(&mut self, buffer: Buffer, address: Address) {
        self.replace(buffer, Slot { address, owner: None });
    }

    fn allocate(&mut self, buffer: Buffer, bytes: usize) -> Result<Address> {
        self.borrow(buffer, Address::default());
        let memory = self.context.queue.allocate(bytes)?;
        Ok(self.own(buffer, memory, bytes))
    }

    /// Memory that the host fills or empties. If it can do so in place, no queued work is using it.
    fn allocate_for_exchange(&mut self, buffer: Buffer, bytes: usize) -> Result<Address> {
        match self.executable.device().space_for_exchange(bytes) {
            Space::Device => self.allocate(buffer, bytes),
            space => {
                let memory = self.context.queue.allocate_with(|device| device.allocate(space, bytes))?;
                Ok(self.own(buffer, memory, bytes))
            }
        }
    }

    fn own(&mut self, buffer: Buffer, memory: Memory, bytes: usize) -> Address {
        let address = memory.address();
        self.replace(buffer, Slot { address, owner: Some(Rc::new(Owned { memory, bytes })) });
        address
    }
}
