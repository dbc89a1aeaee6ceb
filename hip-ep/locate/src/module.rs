//! Asks the system's loader which file holds the running code.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

/// The shared library or executable that this code was linked into, with links resolved.
///
/// The first call fixes the answer. A library makes it on loading, before the working directory can change.
pub fn module_path() -> Option<&'static Path> {
    static PATH: OnceLock<Option<PathBuf>> = OnceLock::new();
    let find = || {
        let path = containing_file(module_path as *const c_void).or_else(|| std::env::current_exe().ok())?;
        // Windows reports an absolute path, and its loader dislikes the canonical `\\?\` form.
        if cfg!(windows) { Some(path) } else { path.canonicalize().ok() }
    };
    PATH.get_or_init(find).as_deref()
}

/// The shared library that holds `address`; `None` for the executable, which the loader knows only by `argv[0]`.
#[cfg(unix)]
fn containing_file(address: *const c_void) -> Option<PathBuf> {
    use std::ffi::{CStr, OsStr, c_char, c_int};
    use std::os::unix::ffi::OsStrExt;

    #[repr(C)]
    struct Info {
        file: *const c_char,
        rest: [usize; 3],
    }
    unsafe extern "C" {
        fn dladdr(address: *const c_void, info: *mut Info) -> c_int;
    }

    let mut info = Info { file: std::ptr::null(), rest: [0; 3] };
    // SAFETY: `Info` has the layout of `Dl_info`, and the address is only looked up.
    if unsafe { dladdr(address, &mut info) } == 0 || info.file.is_null() {
        return None;
    }
    // SAFETY: the loader keeps this string for as long as the module, which is running, stays loaded.
    let file = OsStr::from_bytes(unsafe { CStr::from_ptr(info.file) }.to_bytes());
    let is_executable = file.is_empty() || std::env::args_os().next().is_some_and(|program| program == file);
    (!is_executable).then(|| file.into())
}

#[cfg(windows)]
fn containing_file(address: *const c_void) -> Option<PathBuf> {
    use std::ffi::OsString;
    use std::os::windows::ffi::OsStringExt;

    const FROM_ADDRESS_UNCHANGED_REFCOUNT: u32 = 0x4 | 0x2;
    #[link(name = "kernel32")]
    unsafe extern "system" {
        fn GetModuleHandleExW(flags: u32, address: *const c_void, module: *mut *mut c_void) -> i32;
        fn GetModuleFileNameW(module: *mut c_void, name: *mut u16, capacity: u32) -> u32;
    }

    let mut module = std::ptr::null_mut();
    let mut name = vec![0u16; 32768];
    // SAFETY: the address is only looked up, and `name` has the stated capacity.
    let len = unsafe {
        if GetModuleHandleExW(FROM_ADDRESS_UNCHANGED_REFCOUNT, address, &mut module) == 0 {
            return None;
        }
        GetModuleFileNameW(module, name.as_mut_ptr(), name.len() as u32)
    };
    (len > 0).then(|| OsString::from_wide(&name[..len as usize]).into())
}
