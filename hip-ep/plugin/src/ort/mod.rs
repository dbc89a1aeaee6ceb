//! Calls into ONNX Runtime, and the boundary for its calls into us.

pub mod graph;
pub mod sys;
pub mod tensor;

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};
use std::fmt::{self, Display};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use sys::{OrtApi, OrtApiBase, OrtEpApi, OrtErrorCode, OrtKeyValuePairs, OrtLogger, OrtLoggingLevel, OrtStatus};

/// An error on its way to ORT.
#[derive(Clone, Debug)]
pub struct Error {
    pub code: OrtErrorCode,
    pub message: String,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

// ORT's Python binding answers `ORT_EP_FAIL` by retrying on the CPU, which would hide the error.
macro_rules! failure_from {
    ($($source:ty),*) => {$(
        impl From<$source> for Error {
            fn from(error: $source) -> Error {
                Error { code: sys::ORT_FAIL, message: error.to_string() }
            }
        }
    )*};
}
failure_from!(&str, String, hip_ep_compiler::Error);

impl From<hip_ep_device::Error> for Error {
    fn from(error: hip_ep_device::Error) -> Error {
        hip_ep_runtime::Error::from(error).into()
    }
}

impl From<hip_ep_runtime::Error> for Error {
    fn from(error: hip_ep_runtime::Error) -> Error {
        let code = match error {
            hip_ep_runtime::Error::Input(_) => sys::ORT_INVALID_ARGUMENT,
            hip_ep_runtime::Error::Device(hip_ep_device::Error::Interrupted(_)) => sys::ORT_MODEL_LOAD_CANCELED,
            _ => sys::ORT_FAIL,
        };
        Error { code, message: error.to_string() }
    }
}

/// The tables and the version of the first ORT to load us. A process may hold a second, as Python's module and
/// onnxruntime-genai each bring one. Its objects then go through the first one's tables, so the versions must match.
static APIS: OnceLock<(&'static OrtApi, &'static OrtEpApi, String)> = OnceLock::new();

/// Fetches the API tables, and gives this ORT's own. An ORT that is too old for them gets a status made with the oldest table.
///
/// # Safety
/// `base` is ORT's, and ORT stays loaded for as long as we are called.
pub unsafe fn initialize(base: &OrtApiBase) -> std::result::Result<&'static OrtApi, *mut OrtStatus> {
    // SAFETY: the tables are static. `CreateStatus` is the first member of every version, so it is read through the raw
    // pointer, without claiming that the rest of the table exists.
    unsafe {
        let get = |version| base.GetApi.map_or(null(), |get| get(version));
        let api = get(sys::ORT_API_VERSION).as_ref();
        let version = text(base.GetVersionString.map_or(null(), |version| version()));
        let message = c_string(&match api.and_then(|api| Some((api, api.GetEpApi?().as_ref()?))) {
            Some(apis) => match APIS.get_or_init(|| (apis.0, apis.1, version.clone())) {
                (.., first) if *first == version => return Ok(apis.0),
                (.., first) => format!("hip-ep already serves ONNX Runtime {first} here, so it cannot serve {version}"),
            },
            None => format!("hip-ep needs ONNX Runtime 1.{} or later, not {version}", sys::ORT_API_VERSION),
        });
        let create = if get(1).is_null() { None } else { (*get(1)).CreateStatus };
        Err(create.map_or(null_mut(), |create| create(sys::ORT_FAIL, message.as_ptr())))
    }
}

pub fn api() -> &'static OrtApi {
    APIS.get().expect("ORT creates the factory first").0
}

pub fn ep_api() -> &'static OrtEpApi {
    APIS.get().expect("ORT creates the factory first").1
}

/// Calls a function of `OrtApi`, or of the table given first. It needs an `unsafe` block.
macro_rules! raw {
    ($name:ident($($arg:expr),* $(,)?)) => { $crate::ort::raw!($crate::ort::api(), $name($($arg),*)) };
    ($table:expr, $name:ident($($arg:expr),* $(,)?)) => {
        $table.$name.expect(concat!("this build of ONNX Runtime lacks ", stringify!($name)))($($arg),*)
    };
}

/// As [`raw`], for a function that returns a status.
macro_rules! call {
    ($($call:tt)*) => { $crate::ort::check($crate::ort::raw!($($call)*)) };
}

/// As [`call`], for a function whose last parameter receives its result.
macro_rules! get {
    ($name:ident($($arg:expr),* $(,)?)) => { $crate::ort::get!($crate::ort::api(), $name($($arg),*)) };
    ($table:expr, $name:ident($($arg:expr),* $(,)?)) => {{
        let mut result = Default::default();
        $crate::ort::call!($table, $name($($arg,)* &mut result)).map(|()| result)
    }};
}

pub(crate) use {call, get, raw};

/// # Safety
/// `status` is null, or a status that the caller owns.
#[inline]
pub unsafe fn check(status: *mut OrtStatus) -> Result<()> {
    if status.is_null() {
        return Ok(());
    }
    // SAFETY: by this function's contract.
    unsafe {
        let error = Error { code: raw!(GetErrorCode(status)), message: text(raw!(GetErrorMessage(status))) };
        raw!(ReleaseStatus(status));
        Err(error)
    }
}

/// Runs `body`, and makes an error of a panic.
pub fn catch<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or_else(|| panic.downcast_ref::<&str>().copied());
        Err(format!("internal error: {}", text.unwrap_or("unknown")).into())
    })
}

/// Runs the body of a callback, and gives its outcome as a status.
pub fn guard(body: impl FnOnce() -> Result<()>) -> *mut OrtStatus {
    match catch(body) {
        Ok(()) => null_mut(),
        // SAFETY: ORT copies the message.
        Err(Error { code, message }) => unsafe {
            raw!(CreateStatus(code, c_string(&format!("hip-ep: {message}")).as_ptr()))
        },
    }
}

/// Runs the body of a callback that has no status to return. A failure goes to stderr.
pub fn guard_quietly<T>(body: impl FnOnce() -> Result<T>) -> Option<T> {
    catch(body).map_err(|error| log::error!("{error}")).ok()
}

/// Frees one of our objects, given the pointer to its table, unless that could wait for a thread that is gone.
///
/// # Safety
/// `table` is null or came from `Box::<T>::into_raw`, and is not used again.
pub unsafe fn release<T, Table>(table: *mut Table) {
    if hip_ep_device::threads::are_gone() {
        return;
    }
    guard_quietly(|| {
        // SAFETY: by this function's contract.
        drop((!table.is_null()).then(|| unsafe { Box::from_raw(table.cast::<T>()) }));
        Ok(())
    });
}

pub fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}

/// # Safety
/// `string` is null or a C string.
pub unsafe fn text(string: *const c_char) -> String {
    // SAFETY: by this function's contract.
    if string.is_null() { String::new() } else { unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned() }
}

/// # Safety
/// `string` is null or a string of `ORTCHAR_T`, which is wide on Windows whatever the bindings say.
pub unsafe fn path(string: *const c_char) -> PathBuf {
    if string.is_null() {
        return PathBuf::new();
    }
    #[cfg(unix)]
    // SAFETY: by this function's contract.
    return <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(unsafe { CStr::from_ptr(string) }.to_bytes())
        .into();
    #[cfg(windows)]
    // SAFETY: by this function's contract.
    return unsafe {
        let wide: Vec<u16> = (0..).map(|at| *string.cast::<u16>().add(at)).take_while(|&unit| unit != 0).collect();
        <std::ffi::OsString as std::os::windows::ffi::OsStringExt>::from_wide(&wide).into()
    };
}

/// # Safety
/// `items` points to `count` values that outlive `'a`, or `count` is zero.
pub unsafe fn slice<'a, T>(items: *const T, count: usize) -> &'a [T] {
    // SAFETY: by this function's contract.
    if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(items, count) } }
}

/// # Safety
/// As for [`slice`], and nothing else refers to the values.
pub unsafe fn slice_mut<'a, T>(items: *mut T, count: usize) -> &'a mut [T] {
    // SAFETY: by this function's contract.
    if count == 0 { &mut [] } else { unsafe { std::slice::from_raw_parts_mut(items, count) } }
}

/// # Safety
/// `pairs` is null or live.
pub unsafe fn read_pairs(pairs: *const OrtKeyValuePairs) -> BTreeMap<String, String> {
    let (mut keys, mut values, mut count) = (null(), null(), 0);
    // SAFETY: ORT gives two arrays of `count` C strings.
    unsafe {
        if !pairs.is_null() {
            raw!(GetKeyValuePairs(pairs, &mut keys, &mut values, &mut count));
        }
        slice(keys, count).iter().zip(slice(values, count)).map(|(&key, &value)| (text(key), text(value))).collect()
    }
}

/// New pairs, which the caller releases or hands to ORT.
pub fn create_pairs(entries: &[(&str, String)]) -> *mut OrtKeyValuePairs {
    let mut pairs = null_mut();
    // SAFETY: ORT copies the strings.
    unsafe {
        raw!(CreateKeyValuePairs(&mut pairs));
        for (key, value) in entries {
            raw!(AddKeyValuePair(pairs, c_string(key).as_ptr(), c_string(value).as_ptr()));
        }
    }
    pairs
}

/// A session's log.
#[derive(Clone, Copy)]
pub struct Logger(*const OrtLogger);

// SAFETY: ORT logs to a session's logger from every thread that runs the session.
unsafe impl Send for Logger {}
// SAFETY: as for `Send`.
unsafe impl Sync for Logger {}

impl Logger {
    /// # Safety
    /// `logger` is null, or outlives every copy of the result.
    pub unsafe fn new(logger: *const OrtLogger) -> Logger {
        Logger(logger)
    }

    pub fn warn(self, message: impl Display) {
        self.log(sys::ORT_LOGGING_LEVEL_WARNING, message);
    }

    pub fn log(self, level: OrtLoggingLevel, message: impl Display) {
        let text = c_string(&message.to_string());
        // The file's name is a string of `ORTCHAR_T`.
        let wide: Vec<u16> = "hip-ep\0".encode_utf16().collect();
        let file = if cfg!(windows) { wide.as_ptr().cast() } else { c"hip-ep".as_ptr() };
        // SAFETY: the logger is live, by the contract of `new`.
        let log = || unsafe { call!(Logger_LogMessage(self.0, level, text.as_ptr(), file, 0, c"".as_ptr())) };
        if self.0.is_null() || log().is_err() {
            log::error!("{message}");
        }
    }
}
