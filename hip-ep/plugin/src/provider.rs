//! The provider's table: the calls through which ORT asks a [`Session`] to claim and compile, and steers its runs.

use std::ffi::{CStr, CString, c_char};
use std::ptr::{null, null_mut};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::compute::Compute;
use crate::context;
use crate::control::Control;
use crate::factory::Devices;
use crate::host_tensors::Supplier;
use crate::memory::Allocator;
use crate::ort::graph::{Node, View};
use crate::ort::sys::{self, OrtEp, OrtEpGraphSupportInfo, OrtGraph, OrtNode, OrtNodeComputeInfo, OrtStatus};
use crate::ort::sys::{OrtAllocator, OrtMemoryInfo, OrtRunOptions};
use crate::ort::{self, Logger, call, ep_api, guard, raw, slice, slice_mut};
use crate::session::Session;

#[repr(C)]
pub struct Provider {
    table: OrtEp,
    name: CString,
    compatibility: CString,
    session: Mutex<Session>,
    /// The session's, to be had without its lock.
    control: Arc<Control>,
    logger: Logger,
    devices: Arc<Devices>,
    _supplier: Option<Arc<Supplier>>,
}

impl Provider {
    pub fn create(
        name: CString,
        session: Session,
        devices: Arc<Devices>,
        supplier: Option<Arc<Supplier>>,
    ) -> *mut OrtEp {
        let table = OrtEp {
            ort_version_supported: sys::ORT_API_VERSION,
            GetName: Some(get_name),
            GetCapability: Some(get_capability),
            Compile: Some(compile),
            ReleaseNodeComputeInfos: Some(release_computes),
            IsConcurrentRunSupported: Some(is_concurrent),
            GetCompiledModelCompatibilityInfo: Some(get_compatibility),
            OnRunStart: Some(start_run),
            OnRunEnd: Some(end_run),
            SetDynamicOptions: Some(set_dynamic_options),
            CreateAllocator: Some(create_allocator),
            ..OrtEp::default()
        };
        let compatibility = ort::c_string(&session.compatibility());
        let (control, logger, session) = (session.control.clone(), session.logger, Mutex::new(session));
        let provider = Provider { table, name, compatibility, session, control, logger, devices, _supplier: supplier };
        Box::into_raw(Box::new(provider)).cast()
    }

    /// # Safety
    /// `provider` came from [`Provider::create`], and outlives `'a`.
    unsafe fn session<'a>(provider: *const OrtEp) -> MutexGuard<'a, Session> {
        // SAFETY: by this function's contract.
        unsafe { &*provider.cast::<Provider>() }.session.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

unsafe extern "C" fn get_name(this: *const OrtEp) -> *const c_char {
    // SAFETY: ORT passes the provider that we made.
    unsafe { &*this.cast::<Provider>() }.name.as_ptr()
}

unsafe extern "C" fn get_compatibility(this: *mut OrtEp, _: *const OrtGraph) -> *const c_char {
    // SAFETY: ORT passes the provider that we made.
    unsafe { &*this.cast::<Provider>() }.compatibility.as_ptr()
}

unsafe extern "C" fn is_concurrent(_: *mut OrtEp, answer: *mut bool) -> *mut OrtStatus {
    // SAFETY: ORT passes room for the result.
    unsafe { *answer = true };
    null_mut()
}

unsafe extern "C" fn get_capability(
    this: *mut OrtEp,
    graph: *const OrtGraph,
    support: *mut OrtEpGraphSupportInfo,
) -> *mut OrtStatus {
    // SAFETY: ORT passes the provider that we made, and a graph and a record that are live during the call.
    guard(|| unsafe {
        for part in Provider::session(this).claim(View::new(graph))? {
            // The weights are on the device once we have compiled, so ORT may drop its copy. An EPContext is compiled
            // already, and takes each of its inputs at run time, even one that has since become a constant.
            fuse(support, &part, !matches!(part[..], [node] if context::is_ours(node)?))?;
        }
        Ok(())
    })
}

/// Asks ORT to make one node of `nodes`.
///
/// # Safety
/// `support` is live, and is the record of their graph.
pub unsafe fn fuse(
    support: *mut OrtEpGraphSupportInfo,
    nodes: &[Node<'_>],
    drop_constant_initializers: bool,
) -> ort::Result<()> {
    let options = sys::OrtNodeFusionOptions { ort_version_supported: sys::ORT_API_VERSION, drop_constant_initializers };
    let nodes: Vec<_> = nodes.iter().map(|node| node.as_ptr()).collect();
    // SAFETY: by this function's contract; ORT copies the list.
    unsafe { call!(ep_api(), EpGraphSupportInfo_AddNodesToFuse(support, nodes.as_ptr(), nodes.len(), &options)) }
}

unsafe extern "C" fn compile(
    this: *mut OrtEp,
    graphs: *mut *const OrtGraph,
    fused: *mut *const OrtNode,
    count: usize,
    computes: *mut *mut OrtNodeComputeInfo,
    contexts: *mut *mut OrtNode,
) -> *mut OrtStatus {
    // SAFETY: ORT passes the provider that we made, `count` graphs and nodes that are live during the call, and room for
    // as many results.
    guard(|| unsafe {
        let parts = slice(graphs, count).iter().zip(slice(fused, count));
        let parts: Vec<_> = parts.map(|(&graph, &node)| (View::new(graph), View::new(node))).collect();
        let (compiled, exported) = Provider::session(this).compile(&parts)?;
        for (place, node) in slice_mut(contexts, exported.len()).iter_mut().zip(exported) {
            *place = node.into_raw();
        }
        for (place, compute) in slice_mut(computes, count).iter_mut().zip(compiled) {
            *place = Box::into_raw(Box::new(compute)).cast();
        }
        Ok(())
    })
}

unsafe extern "C" fn start_run(this: *mut OrtEp, options: *const OrtRunOptions) -> *mut OrtStatus {
    // SAFETY: ORT passes the provider that we made, and the run's options, which hold the strings that they give.
    guard(|| unsafe {
        let entry = |key: &CStr| {
            let value = if options.is_null() { null() } else { raw!(GetRunConfigEntry(options, key.as_ptr())) };
            (!value.is_null()).then(|| ort::text(value))
        };
        (*this.cast::<Provider>()).control.start_run(entry)
    })
}

unsafe extern "C" fn end_run(this: *mut OrtEp, _: *const OrtRunOptions, _synchronize: bool) -> *mut OrtStatus {
    guard(|| {
        // SAFETY: ORT passes the provider that we made.
        unsafe { &*this.cast::<Provider>() }.control.end_run();
        Ok(())
    })
}

unsafe extern "C" fn set_dynamic_options(
    this: *mut OrtEp,
    keys: *const *const c_char,
    values: *const *const c_char,
    count: usize,
) -> *mut OrtStatus {
    // SAFETY: ORT passes the provider that we made, and two arrays of `count` C strings.
    guard(|| unsafe {
        let (this, pairs) = (&*this.cast::<Provider>(), slice(keys, count).iter().zip(slice(values, count)));
        let entries = pairs.map(|(&key, &value)| (ort::text(key), ort::text(value))).collect();
        this.control.command(&entries, &|warning| this.logger.warn(warning))
    })
}

/// The session's own allocator, so that the tensors which ORT makes for it count towards its limit.
unsafe extern "C" fn create_allocator(
    this: *mut OrtEp,
    info: *const OrtMemoryInfo,
    allocator: *mut *mut OrtAllocator,
) -> *mut OrtStatus {
    // SAFETY: ORT passes the provider that we made, a description or null, and room for the result.
    guard(|| unsafe {
        let Provider { control, devices, .. } = &*this.cast::<Provider>();
        let own = &control.device;
        let device =
            |ordinal| if ordinal == own.info().ordinal { Ok(own) } else { devices.by_ordinal(ordinal) }.cloned();
        *allocator = if info.is_null() { null_mut() } else { Allocator::create(info, device, control.caches.clone())? };
        Ok(())
    })
}

unsafe extern "C" fn release_computes(_: *mut OrtEp, computes: *mut *mut OrtNodeComputeInfo, count: usize) {
    // SAFETY: ORT passes what `compile` gave it, once.
    unsafe { slice(computes, count).iter().for_each(|&compute| ort::release::<Compute, _>(compute)) }
}
