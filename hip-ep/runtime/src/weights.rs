//! Streams a program's constants to the device, and runs the launches that repack them.
//!
//! A constant goes up just before its first use and, unless a run needs it, is freed after its last.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::Arc;

use hip_ep_device::{Address, Buffer as Memory, Device};
use hip_ep_ir::Data;
use hip_ep_program::{Argument, Buffer, Constant, Launch, Program, Step};

use crate::kernels::Kernels;
use crate::queue::Queue;
use crate::{Error, Options, Result, byte_size, sharing};

const MAX_STAGING_BYTES: usize = 16 << 20;
/// The last use of a constant that runs need.
const KEPT: usize = usize::MAX;

/// The memory of each constant that runs need.
pub fn load(
    device: &Device,
    program: &Program,
    kernels: &Kernels,
    options: &Options,
) -> Result<Vec<Option<Arc<Memory>>>> {
    let total = program.constants.iter().map(size_of).fold(4096, usize::saturating_add);
    let queue = Queue::new(device, total.min(MAX_STAGING_BYTES))?;
    let memory = program.constants.iter().map(|_| None).collect();
    let mut loader = Loader { program, kernels, options, queue, memory };
    let loaded = loader.load_all();
    let finished = loader.queue.finish();
    loaded.and(finished).map(|()| loader.memory)
}

/// Whether `memory` has room for each constant that the program's runs need.
pub fn are_loaded(program: &Program, memory: &[Option<Arc<Memory>>]) -> bool {
    let is_there = |((constant, last), memory): ((&Constant, Option<usize>), &Option<Arc<Memory>>)| {
        last != Some(KEPT) || memory.as_ref().is_some_and(|memory| memory.capacity() >= size_of(constant))
    };
    program.constants.len() == memory.len()
        && program.constants.iter().zip(last_uses(program)).zip(memory).all(is_there)
}

fn size_of(constant: &Constant) -> usize {
    byte_size(constant.ty.dtype, &constant.ty.fixed_shape().unwrap_or_default())
}

fn constants_in(buffers: impl IntoIterator<Item = Buffer>) -> impl Iterator<Item = usize> {
    buffers.into_iter().filter_map(|buffer| if let Buffer::Constant(index) = buffer { Some(index) } else { None })
}

/// For each constant, the last load-time launch that names it.
fn last_launches(program: &Program) -> Vec<Option<usize>> {
    let mut last = vec![None; program.constants.len()];
    for (position, launch) in program.prepare.iter().enumerate() {
        constants_in(launch.buffers()).for_each(|index| last[index] = Some(position));
    }
    last
}

/// As [`last_launches`], but [`KEPT`] for the constants that runs need.
fn last_uses(program: &Program) -> Vec<Option<usize>> {
    let mut last = last_launches(program);
    let buffers = |step: &Step| match step {
        Step::Run(segment) => segment.launches.iter().flat_map(Launch::buffers).collect(),
        Step::Read { buffer, .. } => vec![*buffer],
        Step::Move(moves) => moves.iter().map(|&(_, source)| source).collect(),
        _ => Vec::new(),
    };
    constants_in(program.all_steps().into_iter().flat_map(buffers)).for_each(|index| last[index] = Some(KEPT));
    last
}

struct Loader<'a> {
    program: &'a Program,
    kernels: &'a Kernels,
    options: &'a Options,
    queue: Queue,
    memory: Vec<Option<Arc<Memory>>>,
}

impl Loader<'_> {
    fn load_all(&mut self) -> Result<()> {
        let (last_launches, last_uses) = (last_launches(self.program), last_uses(self.program));
        if self.options.shares_constants {
            sharing::forget_closed();
        }
        for (position, launch) in self.program.prepare.iter().enumerate() {
            self.launch(launch)?;
            for index in constants_in(launch.buffers()).filter(|&index| last_launches[index] == Some(position)) {
                if last_uses[index] == Some(KEPT) {
                    self.keep(index)?;
                } else if let Some(memory) = self.memory[index].take().and_then(Arc::into_inner) {
                    self.queue.retire(memory);
                }
            }
            self.queue.limit_retired()?;
        }
        let is_plain = |&index: &usize| last_uses[index] == Some(KEPT) && last_launches[index].is_none();
        (0..last_uses.len()).filter(is_plain).try_for_each(|index| self.keep(index))
    }

    /// Has a constant stay, now that no launch will change it.
    fn keep(&mut self, index: usize) -> Result<()> {
        self.address(index)?;
        if let Some(memory) = self.memory[index].as_mut().filter(|_| self.options.shares_constants) {
            *memory = sharing::adopt(&mut self.queue, memory, size_of(&self.program.constants[index]))?;
        }
        Ok(())
    }

    fn launch(&mut self, launch: &Launch) -> Result<()> {
        let Some(variant) = launch.variants.iter().find(|variant| variant.condition.eval(&[]) != 0) else {
            return Ok(());
        };
        let workgroups = variant.workgroups.eval(&[]);
        let mut arguments = Vec::new();
        for argument in &variant.arguments {
            arguments.push(match argument {
                Argument::Buffer(Buffer::Constant(index)) => self.address(*index)?.bits(),
                Argument::Buffer(_) => unreachable!("validated programs name only constants here"),
                Argument::Fault => self.queue.fault_flag().bits(),
                Argument::Sizes(_) | Argument::FirstWorkgroup | Argument::Turn(_) => 0,
            });
        }
        // Sizes go up last: uploading weights may wait for the stream, which frees what has been retired.
        let mut blocks = Vec::new();
        for (argument, word) in variant.arguments.iter().zip(&mut arguments) {
            if let Argument::Sizes(sizes) = argument {
                let bytes: Vec<u8> = sizes.iter().flat_map(|size| size.eval(&[]).to_le_bytes()).collect();
                let block = self.queue.allocate(bytes.len())?;
                let address = block.address();
                *word = address.bits();
                blocks.push(block);
                self.queue.upload(address, &bytes)?;
            }
        }
        if workgroups > 0 {
            let parts = variant.is_divisible().then(|| self.options.parts(variant, &launch.nanoseconds).eval(&[]));
            let ready = self.kernels.ready(variant.kernel, workgroups, parts, arguments)?;
            self.kernels.launch(&ready, &mut self.queue.stream)?;
        }
        blocks.into_iter().for_each(|block| self.queue.retire(block));
        Ok(())
    }

    /// The address of a constant, which is allocated and filled the first time.
    fn address(&mut self, index: usize) -> Result<Address> {
        if let Some(memory) = &self.memory[index] {
            return Ok(memory.address());
        }
        let constant = &self.program.constants[index];
        let size = size_of(constant);
        let memory = self.queue.allocate_with(|device| device.allocate_exact(size))?;
        let address = self.memory[index].insert(Arc::new(memory)).address();
        match &constant.data {
            None => {}
            Some(Data::Bytes(bytes)) if bytes.len() == size => self.queue.upload(address, bytes)?,
            Some(Data::File { path, offset, length }) if *length == size as u64 => {
                self.upload_file(address, path, *offset, size)?;
            }
            Some(_) => return Err(Error::Malformed(format!("constant '{}' has the wrong size", constant.name))),
        }
        Ok(address)
    }

    fn upload_file(&mut self, to: Address, path: &Path, offset: u64, size: usize) -> Result<()> {
        let named = |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", path.display()));
        let mut file = File::open(path).map_err(named)?;
        file.seek(SeekFrom::Start(offset)).map_err(named)?;
        if self.queue.device().info().is_integrated() {
            return Ok(self.queue.upload_from(to, &mut file, size)?.map_err(named)?);
        }
        // A card reads slowly from the processor's caches, so the bytes are staged past them. A chunk is small enough to
        // stay there between the read and that copy.
        let mut chunk = vec![0; size.min(1 << 20)];
        for done in (0..size).step_by(1 << 20) {
            let chunk = &mut chunk[..(size - done).min(1 << 20)];
            file.read_exact(chunk).map_err(named)?;
            self.queue.upload(to.offset(done), chunk)?;
        }
        Ok(())
    }
}
