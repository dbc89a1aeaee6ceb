//! The factory: tells ORT which devices we have, and makes providers, allocators and data transfers for them.

use std::ffi::{CString, c_char};
use std::path::PathBuf;
use std::ptr::{null, null_mut};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use hip_ep_compiler::Registry;
use hip_ep_device::compile::is_on;
use hip_ep_device::{Choice, Device, Kind, Space, discover};

use crate::context;
use crate::control::Caches;
use crate::hardware::{self, Hardware};
use crate::host_tensors::{self, Supplier};
use crate::keys::Entries;
use crate::memory::{Allocator, DataTransfer, MemoryInfo};
use crate::ort::sys::{self, OrtAllocator, OrtDataTransferImpl, OrtEp, OrtEpDevice, OrtEpFactory, OrtHardwareDevice};
use crate::ort::sys::{OrtKeyValuePairs, OrtLogger, OrtMemoryDevice, OrtMemoryInfo, OrtSessionOptions, OrtStatus};
use crate::ort::{self, Logger, Result, c_string, call, ep_api, get, guard, raw, slice, slice_mut};
use crate::provider::Provider;
use crate::reader::Reader;
use crate::session::Session;

/// AMD's PCI vendor id.
pub const AMD: u32 = 0x1002;

/// The devices that we can use, found when they are first needed.
#[derive(Default)]
pub struct Devices {
    /// The host's, which beats `HIP_EP_DEVICE`.
    choice: Option<String>,
    found: OnceLock<Result<Vec<Device>>>,
}

impl Devices {
    pub fn all(&self) -> Result<&[Device]> {
        self.found.get_or_init(|| self.find()).as_deref().map_err(Clone::clone)
    }

    fn find(&self) -> Result<Vec<Device>> {
        let mut devices = discover(self.choice.as_deref().map_or_else(Choice::from_env, str::parse)?)?;
        if devices.is_empty() && hip_ep_locate::is_mock() {
            devices = discover(Choice::Only(Kind::Sim))?;
        }
        let mut refusals = Vec::new();
        devices.retain(|device| hip_ep_runtime::target_of(device).map_err(|error| refusals.push(error)).is_ok());
        match refusals.pop() {
            Some(refusal) if devices.is_empty() => Err(refusal.into()),
            _ => Ok(devices),
        }
    }

    /// The kind of all our devices, if there are any.
    pub fn kind(&self) -> Option<Kind> {
        Some(self.all().ok()?.first()?.info().kind)
    }

    pub fn first(&self) -> Result<&Device> {
        self.all()?.first().ok_or_else(|| "no GPU found; HIP_EP_DEVICE=sim selects the simulator".into())
    }

    pub fn by_ordinal(&self, ordinal: u32) -> Result<&Device> {
        let first = self.first()?;
        let found = self.all()?.iter().find(|device| device.info().ordinal == ordinal);
        found.ok_or_else(|| format!("there is no usable {} device number {ordinal}", first.info().kind).into())
    }
}

#[repr(C)]
pub struct Factory {
    table: OrtEpFactory,
    /// The name that the library was registered under, which is the provider's.
    name: CString,
    /// That of the ORT which registered us.
    api: &'static sys::OrtApi,
    registry: &'static Registry,
    /// If set, sessions only write their graphs there, and no GPU is looked for.
    graph_file: Option<PathBuf>,
    /// Absent once ORT has released the factory.
    live: Mutex<Option<Live>>,
}

#[derive(Default)]
struct Live {
    devices: Arc<Devices>,
    /// What the devices that we described to ORT point to.
    memories: Vec<MemoryInfo>,
    hardware: Vec<Hardware>,
}

impl Factory {
    pub fn create(name: String, api: &'static sys::OrtApi, registry: &'static Registry) -> *mut OrtEpFactory {
        let table = OrtEpFactory {
            ort_version_supported: sys::ORT_API_VERSION,
            GetName: Some(get_name),
            GetVendor: Some(get_vendor),
            GetVendorId: Some(get_vendor_id),
            GetVersion: Some(get_version),
            GetSupportedDevices: Some(get_supported_devices),
            CreateEp: Some(create_provider),
            ReleaseEp: Some(release_provider),
            CreateAllocator: Some(create_allocator),
            ReleaseAllocator: Some(release_allocator),
            CreateDataTransfer: Some(create_data_transfer),
            ValidateCompiledModelCompatibilityInfo: Some(validate_compatibility),
            IsStreamAware: Some(is_stream_aware),
            CreateSyncStreamForDevice: Some(create_stream),
            ..OrtEpFactory::default()
        };
        let mut entries = environment_entries();
        let mut setting = |key| entries.remove(&format!("ep_factory.{name}.{key}")).filter(|value| !value.is_empty());
        let (choice, graph_file) = (setting("device"), setting("graph_file").map(PathBuf::from));
        let found = if graph_file.is_some() { OnceLock::from(Ok(Vec::new())) } else { OnceLock::new() };
        let live = Mutex::new(Some(Live { devices: Arc::new(Devices { choice, found }), ..Live::default() }));
        Box::into_raw(Box::new(Factory { table, name: c_string(&name), api, registry, graph_file, live })).cast()
    }

    /// Frees what the factory holds. Its table stays, since ORT releases a session that outlives the registration
    /// through it.
    ///
    /// # Safety
    /// `factory` came from [`Factory::create`].
    pub unsafe fn release(factory: *mut OrtEpFactory) {
        if hip_ep_device::threads::are_gone() {
            return;
        }
        // SAFETY: by this function's contract.
        unsafe { Factory::of(factory) }.live.lock().unwrap_or_else(PoisonError::into_inner).take();
    }

    /// # Safety
    /// `factory` came from [`Factory::create`].
    unsafe fn of(factory: *const OrtEpFactory) -> &'static Factory {
        // SAFETY: by this function's contract; a factory is never freed.
        unsafe { &*factory.cast() }
    }

    fn with_live<T>(&self, body: impl FnOnce(&mut Live) -> Result<T>) -> Result<T> {
        body(self.live.lock().unwrap_or_else(PoisonError::into_inner).as_mut().ok_or("the library was unregistered")?)
    }

    fn takes_host_tensors(&self) -> bool {
        self.name.to_bytes().ends_with(host_tensors::SUFFIX.as_bytes())
    }

    fn devices(&self) -> Result<Arc<Devices>> {
        self.with_live(|live| Ok(live.devices.clone()))
    }
}

/// The entries that ORT's environment was created with. There are none to be had if the first ORT to load us, whose
/// tables we use, has closed its environment and a second one is registering us.
fn environment_entries() -> Entries {
    // SAFETY: the pairs are null or ours, and are released after they have been copied.
    unsafe {
        let pairs = get!(ep_api(), GetEnvConfigEntries()).unwrap_or_default();
        let entries = ort::read_pairs(pairs);
        raw!(ReleaseKeyValuePairs(pairs));
        entries
    }
}

impl Live {
    /// Describes `device` to ORT, which lists the machine's hardware as `known`.
    ///
    /// # Safety
    /// The pointers are live.
    unsafe fn offer(
        &mut self,
        factory: *mut OrtEpFactory,
        device: &Device,
        known: &[*const OrtHardwareDevice],
    ) -> Result<*mut OrtEpDevice> {
        let info = device.info();
        let as_cpu = std::env::var("MORPHIZEN_EP_ENABLE_CPU_DEVICE").is_ok_and(|value| is_on(&value));
        // SAFETY: by this function's contract. What the result points to is kept until the factory is released.
        unsafe {
            let is_cpu =
                |&&hardware: &&_| as_cpu && raw!(HardwareDevice_Type(hardware)) == sys::OrtHardwareDeviceType_CPU;
            let hardware = match known.iter().find(is_cpu) {
                Some(&cpu) => cpu,
                None => hardware::describe(info, self.devices.all()?.len() == 1, known, &mut self.hardware)?,
            };
            let metadata = ort::create_pairs(&[
                ("device", info.kind.to_string()),
                ("ordinal", info.ordinal.to_string()),
                ("name", info.name.clone()),
                ("arch", info.arch.clone()),
            ]);
            let offered = get!(ep_api(), CreateEpDevice(factory, hardware, metadata, null()));
            raw!(ReleaseKeyValuePairs(metadata));
            let offered = offered?;
            // ORT hands a provider that has no memory of its own the host's tensors as they are.
            let has_memory = !as_cpu && !Factory::of(factory).takes_host_tensors();
            for space in [Space::Device, Space::Pinned].into_iter().filter(|_| has_memory) {
                let memory = MemoryInfo::new(device, space)?;
                call!(ep_api(), EpDevice_AddAllocatorInfo(offered, memory.as_ptr()))?;
                self.memories.push(memory);
            }
            Ok(offered)
        }
    }
}

unsafe extern "C" fn get_name(this: *const OrtEpFactory) -> *const c_char {
    // SAFETY: ORT passes the factory that we made.
    unsafe { Factory::of(this) }.name.as_ptr()
}

extern "C" fn get_vendor(_: *const OrtEpFactory) -> *const c_char {
    c"AMD".as_ptr()
}

extern "C" fn get_vendor_id(_: *const OrtEpFactory) -> u32 {
    AMD
}

extern "C" fn get_version(_: *const OrtEpFactory) -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

extern "C" fn is_stream_aware(_: *const OrtEpFactory) -> bool {
    false
}

unsafe extern "C" fn create_stream(
    _: *mut OrtEpFactory,
    _: *const OrtMemoryDevice,
    _: *const OrtKeyValuePairs,
    stream: *mut *mut sys::OrtSyncStreamImpl,
) -> *mut OrtStatus {
    // SAFETY: ORT passes room for the result.
    unsafe { *stream = null_mut() };
    null_mut()
}

unsafe extern "C" fn get_supported_devices(
    this: *mut OrtEpFactory,
    known: *const *const OrtHardwareDevice,
    known_count: usize,
    offered: *mut *mut OrtEpDevice,
    capacity: usize,
    count: *mut usize,
) -> *mut OrtStatus {
    // SAFETY: ORT passes the factory that we made, its list of hardware, and room for the results.
    guard(|| unsafe {
        *count = 0;
        if Factory::of(this).graph_file.is_some() {
            let is_cpu = |&&hardware: &&_| raw!(HardwareDevice_Type(hardware)) == sys::OrtHardwareDeviceType_CPU;
            for (&cpu, place) in
                slice(known, known_count).iter().find(is_cpu).into_iter().zip(slice_mut(offered, capacity))
            {
                (*place, *count) = (get!(ep_api(), CreateEpDevice(this, cpu, null(), null()))?, 1);
            }
        }
        Factory::of(this).with_live(|live| {
            for (device, place) in live.devices.clone().all()?.iter().zip(slice_mut(offered, capacity)) {
                *place = live.offer(this, device, slice(known, known_count))?;
                *count += 1;
            }
            Ok(())
        })
    })
}

/// Runs on the first device given, or on our first if none is.
unsafe extern "C" fn create_provider(
    this: *mut OrtEpFactory,
    _hardware: *const *const OrtHardwareDevice,
    metadata: *const *const OrtKeyValuePairs,
    count: usize,
    options: *const OrtSessionOptions,
    logger: *const OrtLogger,
    provider: *mut *mut OrtEp,
) -> *mut OrtStatus {
    // SAFETY: ORT passes the factory that we made, `count` sets of metadata, the session's options, a logger that
    // outlives the provider, and room for the result.
    guard(|| unsafe {
        let (factory, devices) = (Factory::of(this), Factory::of(this).devices()?);
        if let Some(file) = &factory.graph_file {
            *provider = Reader::create(factory.name.clone(), factory.registry, file.clone());
            return Ok(());
        }
        let metadata = ort::read_pairs(if count == 0 || metadata.is_null() { null() } else { *metadata });
        let device = match metadata.get("ordinal").and_then(|ordinal| ordinal.parse().ok()) {
            Some(ordinal) => devices.by_ordinal(ordinal)?,
            None => devices.first()?,
        };
        let pairs = if options.is_null() { null_mut() } else { get!(GetSessionOptionsConfigEntries(options))? };
        let entries = ort::read_pairs(pairs);
        raw!(ReleaseKeyValuePairs(pairs));
        let name = factory.name.to_string_lossy();
        let session = Session::new(device.clone(), &name, factory.registry, &entries, Logger::new(logger))?;
        let supplier =
            factory.takes_host_tensors().then(|| Supplier::start(factory.api, device.clone())).transpose()?;
        *provider = Provider::create(factory.name.clone(), session, devices, supplier);
        Ok(())
    })
}

/// ORT names the devices only by their hardware, so the answer is the worst over all of ours.
unsafe extern "C" fn validate_compatibility(
    this: *mut OrtEpFactory,
    _hardware: *const *const OrtHardwareDevice,
    _count: usize,
    info: *const c_char,
    answer: *mut sys::OrtCompiledModelCompatibility,
) -> *mut OrtStatus {
    // SAFETY: ORT passes the factory that we made, a C string, and room for the result.
    let (factory, info, answer) = unsafe { (Factory::of(this), ort::text(info), &mut *answer) };
    guard(|| {
        *answer = sys::OrtCompiledModelCompatibility_EP_NOT_APPLICABLE;
        for device in factory.devices()?.all()? {
            *answer = context::judge(&info, &hip_ep_runtime::target_of(device)?).max(*answer);
        }
        Ok(())
    })
}

unsafe extern "C" fn release_provider(this: *mut OrtEpFactory, provider: *mut OrtEp) {
    // SAFETY: ORT passes the factory that we made, and once a provider that it made, which is of this type.
    unsafe {
        match Factory::of(this).graph_file {
            Some(_) => ort::release::<Reader, _>(provider),
            None => ort::release::<Provider, _>(provider),
        }
    }
}

unsafe extern "C" fn create_allocator(
    this: *mut OrtEpFactory,
    info: *const OrtMemoryInfo,
    _options: *const OrtKeyValuePairs,
    allocator: *mut *mut OrtAllocator,
) -> *mut OrtStatus {
    // SAFETY: ORT passes the factory that we made, a description or null, and room for the result.
    guard(|| unsafe {
        // No allocator means ORT's own for the CPU.
        let device = |ordinal| Factory::of(this).devices()?.by_ordinal(ordinal).cloned();
        *allocator = if info.is_null() { null_mut() } else { Allocator::create(info, device, Caches::default())? };
        Ok(())
    })
}

unsafe extern "C" fn release_allocator(_: *mut OrtEpFactory, allocator: *mut OrtAllocator) {
    // SAFETY: ORT passes an allocator that we made, once.
    unsafe { Allocator::release(allocator) }
}

unsafe extern "C" fn create_data_transfer(
    this: *mut OrtEpFactory,
    transfer: *mut *mut OrtDataTransferImpl,
) -> *mut OrtStatus {
    // SAFETY: ORT passes the factory that we made, and room for the result.
    guard(|| unsafe {
        *transfer = DataTransfer::create(Factory::of(this).devices()?);
        Ok(())
    })
}
