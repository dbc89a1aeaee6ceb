//! Disassembly by AMD's code object manager, so that we need no decoder of our own.

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_char, c_void};

use libloading::Library;

use crate::error::{Result, Status, fail};

type Read = unsafe extern "C" fn(u64, *mut u8, u64, *mut c_void) -> u64;
type Print = unsafe extern "C" fn(*const c_char, *mut c_void);
type Annotate = extern "C" fn(u64, *mut c_void);
type Create = unsafe extern "C" fn(*const c_char, Read, Print, Annotate, *mut u64) -> u32;
type Disassemble = unsafe extern "C" fn(u64, u64, *mut c_void, *mut u64) -> u32;

/// What follows the last function, and fills the gaps between functions.
const PADDING: [[u8; 4]; 2] = [0xbf9f_0000_u32.to_le_bytes(), 0xbf80_0000_u32.to_le_bytes()];

pub struct Disassembler {
    create: Create,
    disassemble: Disassemble,
    by_arch: HashMap<&'static str, u64>,
    _library: Library,
}

struct Request<'a> {
    code: &'a [u8],
    text: String,
}

unsafe extern "C" fn read(from: u64, to: *mut u8, size: u64, request: *mut c_void) -> u64 {
    // SAFETY: comgr passes back our request, and a buffer of `size` bytes.
    unsafe {
        let code = (*request.cast::<Request>()).code;
        let rest = code.get(from as usize..).unwrap_or_default();
        let len = rest.len().min(size as usize);
        to.copy_from_nonoverlapping(rest.as_ptr(), len);
        len as u64
    }
}

unsafe extern "C" fn print(text: *const c_char, request: *mut c_void) {
    // SAFETY: comgr passes back our request, and a C string.
    unsafe { (*request.cast::<Request>()).text = CStr::from_ptr(text).to_string_lossy().trim().to_owned() };
}

extern "C" fn annotate(_: u64, _: *mut c_void) {}

/// Newer compilers select register halves on more instructions than an older comgr knows. It then adds
/// a comment to the operand, or silently leaves out a VOP3 instruction's `op_sel`.
fn mended(mut text: String, word: u32) -> String {
    while let Some((before, (_, after))) = text.split_once("/*").and_then(|(a, rest)| Some((a, rest.split_once("*/")?)))
    {
        text = format!("{before}{after}");
    }
    // Those with a scalar result keep it in the same bits.
    let has_op_sel = word >> 26 == 0b11_0101 && !matches!(word >> 16 & 0x3ff, 288..=290 | 764..=770);
    let op_sel = [11, 12, 13, 14].map(|bit| word >> bit & 1);
    if has_op_sel && op_sel != [0; 4] && !text.contains("op_sel") && text.starts_with("v_") {
        text += &format!(" op_sel:{op_sel:?}").replace(", ", ",");
    }
    text
}

impl Disassembler {
    pub fn open() -> Result<Disassembler> {
        let Some(path) = hip_ep_locate::comgr() else {
            fail!(NotInitialized, "the simulator needs libamd_comgr, which comes with hiprtc, and found none");
        };
        let unusable = |error| Status::NotInitialized.because(format!("cannot use {}: {error}", path.display()));
        // SAFETY: this is AMD's library, and the signatures are those of `amd_comgr.h`.
        unsafe {
            let library = Library::new(&path).map_err(unusable)?;
            Ok(Disassembler {
                create: *library.get(b"amd_comgr_create_disassembly_info").map_err(unusable)?,
                disassemble: *library.get(b"amd_comgr_disassemble_instruction").map_err(unusable)?,
                by_arch: HashMap::new(),
                _library: library,
            })
        }
    }

    fn info(&mut self, arch: &'static str) -> Result<u64> {
        if let Some(&info) = self.by_arch.get(arch) {
            return Ok(info);
        }
        let (isa, mut info) = (CString::new(format!("amdgcn-amd-amdhsa--{arch}")).unwrap_or_default(), 0);
        // SAFETY: the name is a C string, and the callbacks have the documented signatures.
        if unsafe { (self.create)(isa.as_ptr(), read, print, annotate, &mut info) } != 0 {
            fail!(NoBinaryForGpu, "the installed libamd_comgr cannot disassemble {arch}");
        }
        self.by_arch.insert(arch, info);
        Ok(info)
    }

    /// The text and the size of the instruction at `offset`.
    fn instruction(&self, info: u64, code: &[u8], offset: usize) -> Option<(String, usize)> {
        let (mut request, mut size) = (Request { code, text: String::new() }, 4);
        // SAFETY: the request outlives the call, and the callbacks expect its type.
        let status = unsafe { (self.disassemble)(info, offset as u64, (&raw mut request).cast(), &mut size) };
        (status == 0).then_some((request.text, size.max(4) as usize))
    }

    /// Reads one of a newer compiler's 16-bit instructions, which an older comgr refuses, as a relative that it knows.
    fn through_relative(&self, info: u64, word: u32, rest: &[u8]) -> Option<(String, usize)> {
        const UPPER_HALF: u32 = 128 << 17;
        const MOV_B16: u32 = 0xd59c;
        const MOV_B32: u32 = 0xd581;
        let read = |word: u32| self.instruction(info, &[&word.to_le_bytes(), &rest[..rest.len().min(8)]].concat(), 0);
        if word >> 25 == 0x3f && word & UPPER_HALF != 0 {
            // VOP1, writing the upper half of a register.
            read(word & !UPPER_HALF).map(|(text, size)| (text.replacen(',', ".h,", 1), size))
        } else if word >> 16 == MOV_B16 {
            // Its `op_sel` is left to `mended`.
            read(MOV_B32 << 16 | word & 0x87ff).map(|(text, size)| (text.replacen("_b32", "_b16", 1), size))
        } else {
            None
        }
    }

    /// Each instruction with its offset, `code` itself being at `start`. A word that is none becomes `.long`.
    pub fn text(&mut self, arch: &'static str, code: &[u8], start: u32) -> Result<Vec<(u32, String)>> {
        let (info, mut lines, mut offset) = (self.info(arch)?, Vec::new(), 0);
        while let Some((bytes, rest)) = code.get(offset..).and_then(<[u8]>::split_first_chunk) {
            let word = u32::from_le_bytes(*bytes);
            let (text, size) = if PADDING.contains(bytes) {
                ("s_nop".into(), 4)
            } else {
                let read = self.instruction(info, code, offset).or_else(|| self.through_relative(info, word, rest));
                read.unwrap_or_else(|| (format!(".long {word:#010x}"), 4))
            };
            lines.push((start + offset as u32, mended(text, word)));
            offset += size;
        }
        Ok(lines)
    }
}
