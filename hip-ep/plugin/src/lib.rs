//! The plugin execution provider. This is the only crate that speaks ONNX Runtime's plugin ABI; [`export_provider`]
//! makes a library of it.
//!
//! ORT calls through tables of function pointers. Each of our objects is a `#[repr(C)]` structure that starts with its
//! table, so the pointer that ORT passes back is a pointer to the object. Every callback that can fail runs inside
//! [`ort::guard`], which turns errors and panics into a status.
#![allow(unsafe_code)]

mod cases;
mod compute;
mod config;
mod context;
mod control;
mod dump;
mod factory;
mod group;
mod hardware;
mod host_tensors;
mod import;
mod keys;
mod memory;
mod notices;
mod options;
mod ort;
mod profile;
mod provider;
mod reader;
mod session;

use std::ffi::{c_char, c_void};

use factory::Factory;
use std::sync::OnceLock;

use hip_ep_compiler::{Error, Registry};

/// Defines the two entry points that make a `cdylib` an execution provider. The argument is a
/// `fn() -> Result<Registry, hip_ep_compiler::Error>`, which gives the provider's operators and passes.
#[macro_export]
macro_rules! export_provider {
    ($registry:expr) => {
        #[allow(unsafe_code)]
        const _: () = {
            use ::std::ffi::{c_char, c_void};

            #[unsafe(no_mangle)]
            unsafe extern "C" fn CreateEpFactories(
                name: *const c_char,
                base: *const c_void,
                _logger: *const c_void,
                factories: *mut *mut c_void,
                capacity: usize,
                count: *mut usize,
            ) -> *mut c_void {
                let registry = $registry;
                // SAFETY: ORT calls this when the library is registered.
                unsafe { $crate::create_factories(registry, name, base, factories, capacity, count) }
            }

            #[unsafe(no_mangle)]
            unsafe extern "C" fn ReleaseEpFactory(factory: *mut c_void) -> *mut c_void {
                // SAFETY: ORT calls this with our factory when the library is unregistered.
                unsafe { $crate::release_factory(factory) }
            }
        };
    };
}

/// # Safety
/// The arguments after the first are those of ORT's `CreateEpApiFactoriesFn`, without the logger.
#[doc(hidden)]
pub unsafe fn create_factories(
    registry: fn() -> Result<Registry, Error>,
    name: *const c_char,
    base: *const c_void,
    factories: *mut *mut c_void,
    capacity: usize,
    count: *mut usize,
) -> *mut c_void {
    // SAFETY: ORT passes its API base, a C string, and room for `capacity` factories and the count.
    unsafe {
        let api = match ort::initialize(&*base.cast()) {
            Ok(api) => api,
            Err(status) => return status.cast(),
        };
        let status = ort::guard(|| {
            if capacity == 0 {
                return Err("there is no room for a factory".into());
            }
            hip_ep_device::log_to_stderr();
            hip_ep_locate::module_path();
            #[cfg(windows)]
            hip_ep_locate::pin_module().map_err(|error| format!("cannot keep the provider loaded: {error}"))?;
            *factories = Factory::create(ort::text(name), api, shared(registry)?).cast();
            *count = 1;
            Ok(())
        });
        status.cast()
    }
}

/// The library's one registry. A factory is never freed, so one for each would be a leak.
fn shared(make: fn() -> Result<Registry, Error>) -> Result<&'static Registry, Error> {
    static REGISTRY: OnceLock<Registry> = OnceLock::new();
    match REGISTRY.get() {
        Some(registry) => Ok(registry),
        None => make().map(|registry| REGISTRY.get_or_init(|| registry)),
    }
}

/// # Safety
/// `factory` came from [`create_factories`].
#[doc(hidden)]
pub unsafe fn release_factory(factory: *mut c_void) -> *mut c_void {
    let status = ort::guard(|| {
        // SAFETY: by this function's contract.
        unsafe { Factory::release(factory.cast()) };
        Ok(())
    });
    status.cast()
}
