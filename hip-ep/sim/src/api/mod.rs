//! The HIP runtime's C ABI. Calls take turns under one lock, and none lets a panic out.
//!
//! Every function's safety contract is that of its namesake in `hip_runtime_api.h`.

#![allow(non_snake_case, clippy::missing_safety_doc, clippy::too_many_arguments)]

use std::cell::{Cell, RefCell};
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, PoisonError};

use crate::device::Device;
use crate::error::{self, Result, Status, fail};
use crate::settings::Settings;

/// Exports functions whose bodies see the device and return a [`Result`].
macro_rules! export {
    ($(fn $name:ident($device:pat_param $(, $argument:ident: $ty:ty)* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $ty),*) -> u32 {
            $crate::api::call(stringify!($name), |$device| $body)
        }
    )*};
}

mod device;
mod memory;
mod module;
mod report;
mod stream;

pub use self::{device::*, memory::*, module::*, report::*, stream::*};

/// A stream, event, module, function or graph: opaque, and the size of a pointer.
pub type Handle = usize;

/// Where a call leaves a result.
pub type Out<'a, T> = Option<&'a mut std::mem::MaybeUninit<T>>;

/// Gives the caller a result, which is not made if there is nowhere to put it.
fn give<T>(out: Out<T>, make: impl FnOnce() -> Result<T>) -> Result {
    let Some(out) = out else { fail!(InvalidValue, "a result pointer is null") };
    out.write(make()?);
    Ok(())
}

static DEVICE: Mutex<Option<Device>> = Mutex::new(None);

thread_local! {
    static LAST_STATUS: Cell<u32> = const { Cell::new(0) };
    static LAST_MESSAGE: RefCell<Option<(u32, CString)>> = const { RefCell::new(None) };
}

fn call(name: &str, body: impl FnOnce(&mut Device) -> Result) -> u32 {
    let mut body = Some(body);
    call_once(name, &mut |device| body.take().map_or(Ok(()), |body| body(device)))
}

/// The part of [`call`] that is compiled only once.
fn call_once(name: &str, body: &mut dyn FnMut(&mut Device) -> Result) -> u32 {
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        let mut device = DEVICE.lock().unwrap_or_else(PoisonError::into_inner);
        let device = match &mut *device {
            Some(device) => device,
            unopened => unopened.insert(Device::new(Settings::read()?)),
        };
        device.enter(name)?;
        body(device)
    }));
    let error = match outcome {
        Ok(Ok(())) => return 0,
        Ok(Err(error)) => error,
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str).or_else(|| panic.downcast_ref().copied());
            Status::Unknown.because(format!("the simulator panicked in {name}: {}", text.unwrap_or_default()))
        }
    };
    let code = error.status as u32;
    LAST_STATUS.set(code);
    // A thread that is exiting has nowhere to keep the message.
    _ = LAST_MESSAGE.try_with(|last| last.replace(CString::new(error.message).ok().map(|message| (code, message))));
    code
}

#[unsafe(no_mangle)]
pub extern "C" fn hipGetLastError() -> u32 {
    LAST_STATUS.take()
}

#[unsafe(no_mangle)]
pub extern "C" fn hipPeekAtLastError() -> u32 {
    LAST_STATUS.get()
}

#[unsafe(no_mangle)]
pub extern "C" fn hipGetErrorName(code: u32) -> *const c_char {
    error::describe(code).0.as_ptr()
}

/// For the code of this thread's latest failure, gives its whole message, which lasts until the next.
#[unsafe(no_mangle)]
pub extern "C" fn hipGetErrorString(code: u32) -> *const c_char {
    let latest =
        LAST_MESSAGE.try_with(|last| last.borrow().as_ref().filter(|last| last.0 == code).map(|last| last.1.as_ptr()));
    latest.ok().flatten().unwrap_or(error::describe(code).1.as_ptr())
}
