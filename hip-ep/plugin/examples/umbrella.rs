//! A stand-in for AMD's umbrella provider, for `hip-ep/tests/genai/test_umbrella.py`.
//!
//! Like the real one, it opens `hipgpu` by its bare file name, describes the device and its memories by itself, never
//! calls `GetSupportedDevices`, and calls `CreateEp` with no devices. It uses no crate, so `rustc` alone builds it.
#![allow(unsafe_code)]

#[path = "../src/ort/sys.rs"]
mod sys;

use std::ffi::{c_char, c_void};
use std::ptr::{null, null_mut};

use sys::{OrtAllocator, OrtApi, OrtApiBase, OrtDataTransferImpl, OrtEp, OrtEpDevice, OrtEpFactory, OrtHardwareDevice};
use sys::{OrtKeyValuePairs, OrtLogger, OrtMemoryInfo, OrtSessionOptions, OrtStatus};

const AMD: u32 = 0x1002;

type Status = *mut OrtStatus;
type CreateFactories = unsafe extern "C" fn(
    *const c_char,
    *const OrtApiBase,
    *const OrtLogger,
    *mut *mut OrtEpFactory,
    usize,
    *mut usize,
) -> Status;

#[cfg(unix)]
unsafe extern "C" {
    fn dlopen(name: *const c_char, flags: i32) -> *mut c_void;
    #[link_name = "dlsym"]
    fn symbol(library: *mut c_void, name: *const c_char) -> Option<CreateFactories>;
}
#[cfg(windows)]
unsafe extern "system" {
    fn LoadLibraryA(name: *const c_char) -> *mut c_void;
    #[link_name = "GetProcAddress"]
    fn symbol(library: *mut c_void, name: *const c_char) -> Option<CreateFactories>;
}

#[repr(C)]
struct Umbrella {
    table: OrtEpFactory,
    api: &'static OrtApi,
    backend: *mut OrtEpFactory,
}

/// Calls a function of a table, and returns its status if it fails.
macro_rules! attempt {
    ($table:expr, $name:ident($($argument:expr),*)) => {{
        let status = $table.$name.unwrap()($($argument),*);
        if !status.is_null() {
            return status;
        }
    }};
}

/// A function for the umbrella's table, which passes the call on to the backend's.
macro_rules! forward {
    ($name:ident($($argument:ident: $type:ty),*) -> $result:ty) => {{
        unsafe extern "C" fn call(this: *mut OrtEpFactory, $($argument: $type),*) -> $result {
            // SAFETY: ORT passes the factory that we made, and arguments that suit the backend as well.
            unsafe {
                let backend = (*this.cast::<Umbrella>()).backend;
                (*backend).$name.unwrap()(backend, $($argument),*)
            }
        }
        Some(call)
    }};
}

/// # Safety
/// The arguments are those of ORT's `CreateEpApiFactoriesFn`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn CreateEpFactories(
    name: *const c_char,
    base: *const OrtApiBase,
    logger: *const OrtLogger,
    factories: *mut *mut OrtEpFactory,
    _capacity: usize,
    count: *mut usize,
) -> Status {
    // SAFETY: by this function's contract; the backend's entry point has the same signature.
    unsafe {
        #[cfg(unix)]
        let library = dlopen(c"libhipgpu.so".as_ptr(), 2);
        #[cfg(windows)]
        let library = LoadLibraryA(c"hipgpu.dll".as_ptr());
        assert!(!library.is_null(), "hipgpu is not on the library path");
        let mut backend = null_mut();
        let status =
            symbol(library, c"CreateEpFactories".as_ptr()).unwrap()(name, base, logger, &mut backend, 1, count);
        if !status.is_null() {
            return status;
        }
        let table = OrtEpFactory {
            ort_version_supported: sys::ORT_API_VERSION,
            GetName: Some(get_name),
            GetSupportedDevices: Some(get_supported_devices),
            CreateEp: Some(create_provider),
            ReleaseEp: forward!(ReleaseEp(provider: *mut OrtEp) -> ()),
            CreateAllocator: forward!(CreateAllocator(
                info: *const OrtMemoryInfo, options: *const OrtKeyValuePairs, allocator: *mut *mut OrtAllocator
            ) -> Status),
            ReleaseAllocator: forward!(ReleaseAllocator(allocator: *mut OrtAllocator) -> ()),
            CreateDataTransfer: forward!(CreateDataTransfer(transfer: *mut *mut OrtDataTransferImpl) -> Status),
            // These answer the same for every factory.
            GetVendor: (*backend).GetVendor,
            GetVendorId: (*backend).GetVendorId,
            GetVersion: (*backend).GetVersion,
            IsStreamAware: (*backend).IsStreamAware,
            ..OrtEpFactory::default()
        };
        let api = &*(*base).GetApi.unwrap()(sys::ORT_API_VERSION);
        *factories = Box::into_raw(Box::new(Umbrella { table, api, backend })).cast();
    }
    null_mut()
}

/// The factory is left to the end of the process.
#[unsafe(no_mangle)]
pub extern "C" fn ReleaseEpFactory(_: *mut OrtEpFactory) -> Status {
    null_mut()
}

extern "C" fn get_name(_: *const OrtEpFactory) -> *const c_char {
    c"AMDGPUExecutionProvider".as_ptr()
}

unsafe extern "C" fn get_supported_devices(
    this: *mut OrtEpFactory,
    _known: *const *const OrtHardwareDevice,
    _known_count: usize,
    offered: *mut *mut OrtEpDevice,
    _capacity: usize,
    count: *mut usize,
) -> Status {
    // SAFETY: ORT passes the factory that we made, and room for the results. What they point to is never released.
    unsafe {
        let api = (*this.cast::<Umbrella>()).api;
        let (ep_api, mut hardware) = (&*api.GetEpApi.unwrap()(), null_mut());
        let gpu = sys::OrtHardwareDeviceType_GPU;
        attempt!(ep_api, CreateHardwareDevice(gpu, AMD, 0, c"AMD".as_ptr(), null(), &mut hardware));
        attempt!(ep_api, CreateEpDevice(this, hardware, null(), null(), offered));
        for (name, memory) in
            [(c"default", sys::OrtDeviceMemoryType_DEFAULT), (c"pinned", sys::OrtDeviceMemoryType_HOST_ACCESSIBLE)]
        {
            let (gpu, allocator, mut info) = (sys::OrtMemoryInfoDeviceType_GPU, sys::OrtDeviceAllocator, null_mut());
            attempt!(api, CreateMemoryInfo_V2(name.as_ptr(), gpu, AMD, 0, memory, 0, allocator, &mut info));
            attempt!(ep_api, EpDevice_AddAllocatorInfo(*offered, info));
        }
        *count = 1;
    }
    null_mut()
}

unsafe extern "C" fn create_provider(
    this: *mut OrtEpFactory,
    _hardware: *const *const OrtHardwareDevice,
    _metadata: *const *const OrtKeyValuePairs,
    _count: usize,
    options: *const OrtSessionOptions,
    logger: *const OrtLogger,
    provider: *mut *mut OrtEp,
) -> Status {
    // SAFETY: ORT passes the factory that we made, and arguments that suit the backend as well.
    unsafe {
        let backend = (*this.cast::<Umbrella>()).backend;
        (*backend).CreateEp.unwrap()(backend, null(), null(), 0, options, logger, provider)
    }
}
