//! Runs a compiled part on the tensors of one of ORT's kernel contexts.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Instant;

use hip_ep_device::{Address, Device, Space};
use hip_ep_program::Port;
use hip_ep_runtime::{self as runtime, Executable, Input, Mode, Outputs, Place, Report, byte_size};
use hip_ep_tuner::Model;

use crate::cases::{Cases, Failure};
use crate::control::{Control, Watch};
use crate::memory::{Location, why_unallocated};
use crate::ort::sys::{self, OrtKernelContext, OrtNodeComputeContext, OrtNodeComputeInfo, OrtStatus};
use crate::ort::tensor::Tensor;
use crate::ort::{Result, get, guard, slice, slice_mut};
use crate::profile::Monitor;
use crate::session::on_large_stack;

/// A program on the device.
pub struct Loaded {
    pub executable: Arc<Executable>,
    /// With `tune=1`, it has the executable to run.
    pub tuned: Option<Model>,
}

pub enum Programs {
    One(Box<Loaded>),
    ByCase(Box<Cases>),
}

#[repr(C)]
pub struct Compute {
    table: OrtNodeComputeInfo,
    programs: Programs,
    control: Arc<Control>,
    /// For each of the program's inputs and outputs, its position among the fused node's. That may lack an output
    /// of an EPContext, if ORT has removed its last user. Inputs also have their names.
    inputs: Vec<(usize, String)>,
    outputs: Vec<Option<usize>>,
    mode: Mode,
    monitor: Option<Arc<Monitor>>,
}

type Callback = unsafe extern "C" fn(*mut OrtNodeComputeInfo, *mut c_void, *mut OrtKernelContext) -> *mut OrtStatus;

/// The table of a node that keeps no state of ORT's.
pub fn table(compute: Callback) -> OrtNodeComputeInfo {
    OrtNodeComputeInfo {
        ort_version_supported: sys::ORT_API_VERSION,
        CreateState: Some(create_state),
        Compute: Some(compute),
        ReleaseState: Some(release_state),
    }
}

impl Compute {
    pub fn new(
        programs: Programs,
        control: Arc<Control>,
        inputs: Vec<(usize, String)>,
        outputs: Vec<Option<usize>>,
        mode: Mode,
        monitor: Option<Arc<Monitor>>,
    ) -> Compute {
        Compute { table: table(compute), programs, control, inputs, outputs, mode, monitor }
    }

    /// # Safety
    /// `context` is that of a run of the fused node.
    unsafe fn run(&self, context: *mut OrtKernelContext) -> Result<()> {
        let started = self.monitor.as_ref().map(|monitor| (monitor, Instant::now()));
        let device = &self.control.device;
        let mut inputs = Vec::with_capacity(self.inputs.len());
        for &(position, ref name) in &self.inputs {
            // SAFETY: the context holds the inputs until the run ends.
            let tensor = unsafe { Tensor::new(get!(KernelContext_GetInput(context, position))?) }?;
            let (Some(dtype), shape) = tensor.describe()? else {
                return Err(format!("input '{name}' has an unsupported type").into());
            };
            let bytes = byte_size(dtype, shape);
            let place = match locate(tensor, bytes, device, name)? {
                // SAFETY: the device can use the tensor, which has this size, and the address ends with the run.
                (address, true) => Place::Device(unsafe { Address::lent(address, bytes) }),
                // SAFETY: the tensor is in host memory, and has this size.
                (address, false) => Place::Host(unsafe { slice(address, bytes) }),
            };
            inputs.push(Input { dtype, shape, place });
        }
        let watch = self.control.watch();
        let attempt = |loaded: &Loaded| {
            let mut outputs =
                ContextOutputs { compute: self, context, inputs: &inputs, on_host: Vec::new(), has_inputs: true };
            match self.run_program(loaded, &mut outputs, &watch) {
                Ok(report) => Ok((report, outputs.on_host)),
                Err(error) => Err(Failure { error, has_inputs: outputs.has_inputs }),
            }
        };
        let (report, on_host) = match &self.programs {
            Programs::One(loaded) => attempt(loaded).map_err(|failure| failure.error)?,
            Programs::ByCase(cases) => cases.run(&inputs, attempt)?,
        };
        drop(inputs);
        for HostOutput { tensor, spare, .. } in on_host {
            if let (Some(tensor), Some(spare)) = (tensor, spare) {
                // SAFETY: the tensor is in host memory and has this size, and the inputs are no longer borrowed.
                unsafe { slice_mut(tensor.start, spare.len()) }.copy_from_slice(&spare);
            }
        }
        if let Some((monitor, start)) = started {
            monitor.record(start, report, device);
        }
        Ok(())
    }

    fn run_program(&self, loaded: &Loaded, outputs: &mut ContextOutputs<'_>, watch: &Watch<'_>) -> Result<Report> {
        let inputs = outputs.inputs;
        if let Some(model) = loaded.tuned.as_ref().filter(|model| model.meets(inputs)) {
            on_large_stack(|| {
                model.tune(inputs, watch);
                Ok(())
            })?;
            self.control.caches.adopt(model.executable());
        }
        let tuned = loaded.tuned.as_ref().map(Model::executable);
        Ok(tuned.as_ref().unwrap_or(&loaded.executable).run_until(inputs, outputs, self.mode, watch)?)
    }
}

/// A tensor's address, and whether `device` can use it in place; if not, it is in host memory.
fn locate(tensor: Tensor<'_>, bytes: usize, device: &Device, name: &str) -> Result<(*mut u8, bool)> {
    let address = tensor.address()?;
    // SAFETY: the tensor, and so the description of its memory, is live.
    match unsafe { Location::of(tensor.device(), device.info().kind) } {
        _ if address.is_null() && bytes > 0 => Err(format!("'{name}': {}", why_unallocated()).into()),
        Location::Ours(ordinal, _) if ordinal == device.info().ordinal => Ok((address, true)),
        // It may lie in a block of ours all the same.
        Location::Host => Ok((address, device.space_at(address, bytes).is_some())),
        Location::Ours(_, Space::Pinned) => Ok((address, false)),
        _ => Err(format!("'{name}' is in the memory of another device than the session's").into()),
    }
}

struct ContextOutputs<'a> {
    compute: &'a Compute,
    context: *mut OrtKernelContext,
    inputs: &'a [Input<'a>],
    on_host: Vec<HostOutput>,
    /// False once an output on the device lies over an input.
    has_inputs: bool,
}

/// The host may bind any outputs and inputs to the same memory, so this holds no reference.
struct HostOutput {
    index: usize,
    /// Absent if ORT does not want the output.
    tensor: Option<Range<*mut u8>>,
    /// What the run writes instead, if there is no tensor or it overlaps an input, which is borrowed.
    spare: Option<Vec<u8>>,
}

impl ContextOutputs<'_> {
    fn place(&mut self, index: usize, port: &Port, shape: &[i64]) -> Result<Option<Address>> {
        let (bytes, mut tensor) = (byte_size(port.ty.dtype, shape), None);
        if let Some(position) = self.compute.outputs[index] {
            // SAFETY: the context is live, and holds the output until the run ends.
            let value = unsafe {
                Tensor::new(get!(KernelContext_GetOutput(self.context, position, shape.as_ptr(), shape.len()))?)
            };
            match locate(value?, bytes, &self.compute.control.device, &port.name)? {
                (address, true) => {
                    // SAFETY: as for an input.
                    let address = unsafe { Address::lent(address, bytes) };
                    if matches!(self.compute.programs, Programs::ByCase(_)) {
                        let is_same =
                            |input: &Input<'_>| matches!(input.place, Place::Device(at) if at.bits() == address.bits());
                        self.has_inputs &= !self.inputs.iter().any(is_same);
                    }
                    return Ok(Some(address));
                }
                (address, false) => tensor = Some(address..address.wrapping_add(bytes)),
            }
        }
        let mut spare = None;
        if tensor.as_ref().is_none_or(|tensor| self.overlaps_an_input(tensor)) {
            let spare = spare.insert(Vec::new());
            spare.try_reserve_exact(bytes).map_err(|error| error.to_string())?;
            spare.resize(bytes, 0);
        }
        self.on_host.push(HostOutput { index, tensor, spare });
        Ok(None)
    }

    fn overlaps_an_input(&self, output: &Range<*mut u8>) -> bool {
        let overlaps = |input: Range<*const u8>| input.start < output.end && output.start.cast_const() < input.end;
        self.inputs.iter().any(|input| matches!(input.place, Place::Host(bytes) if overlaps(bytes.as_ptr_range())))
    }
}

impl Outputs for ContextOutputs<'_> {
    fn allocate(&mut self, index: usize, port: &Port, shape: &[i64]) -> runtime::Result<Option<Address>> {
        self.place(index, port, shape)
            .map_err(|error| runtime::Error::Output(format!("cannot allocate output '{}': {error}", port.name)))
    }

    fn host_bytes(&mut self, index: usize) -> runtime::Result<&mut [u8]> {
        match self.on_host.iter_mut().find(|output| output.index == index) {
            Some(HostOutput { spare: Some(spare), .. }) => Ok(spare),
            Some(HostOutput { tensor: Some(tensor), .. }) => {
                // SAFETY: the tensor is in host memory and overlaps no input. Only one result borrows `self` at a time.
                Ok(unsafe { slice_mut(tensor.start, tensor.end.addr() - tensor.start.addr()) })
            }
            _ => Err(runtime::Error::Output("an output is not in host memory".into())),
        }
    }
}

unsafe extern "C" fn create_state(
    _: *mut OrtNodeComputeInfo,
    _: *mut OrtNodeComputeContext,
    state: *mut *mut c_void,
) -> *mut OrtStatus {
    // SAFETY: ORT passes room for the result.
    unsafe { *state = null_mut() };
    null_mut()
}

extern "C" fn release_state(_: *mut OrtNodeComputeInfo, _: *mut c_void) {}

unsafe extern "C" fn compute(
    this: *mut OrtNodeComputeInfo,
    _: *mut c_void,
    context: *mut OrtKernelContext,
) -> *mut OrtStatus {
    // SAFETY: ORT passes the object that we made for this node, and the run's context.
    guard(|| unsafe { (*this.cast::<Compute>()).run(context) })
}
