//! A compiler in a process of its own: `hip-compiler`, started with a hidden flag.
//!
//! The worker greets, then answers each source on stdin with a status and a result on stdout. Every message is a
//! 64-bit length followed by that many bytes.

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, ExitCode, Stdio};
use std::thread::{self, JoinHandle};

use super::Job;
use super::rtc::Vendor;

/// The number is the protocol's version.
const FLAG: &str = "--kernel-worker=1";
const GREETING: &[u8; 16] = b"hip-ep worker 1\n";
const SUCCESS: &[u8] = b"ok";

fn send(to: &mut impl Write, message: &[u8]) -> io::Result<()> {
    to.write_all(&(message.len() as u64).to_le_bytes())?;
    to.write_all(message)?;
    to.flush()
}

fn receive(from: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut length = [0; 8];
    from.read_exact(&mut length)?;
    let (length, mut message) = (u64::from_le_bytes(length), Vec::new());
    let read = from.take(length).read_to_end(&mut message)?;
    if read as u64 == length { Ok(message) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

/// If this process was started as a worker, serves until its input ends and gives the exit code.
pub fn serve_if_asked() -> Option<ExitCode> {
    let mut args = std::env::args_os().skip(1);
    args.next().filter(|flag| flag == FLAG)?;
    let vendor = Vendor::of(args.next()?.to_str()?).ok()?;
    let library = PathBuf::from(args.next()?);
    let flags: Vec<String> = args.map(|flag| flag.to_string_lossy().into_owned()).collect();
    let serve = || -> io::Result<()> {
        let (mut input, mut output) = (io::stdin().lock(), io::stdout().lock());
        output.write_all(GREETING)?;
        output.flush()?;
        while let Ok(source) = receive(&mut input) {
            let (status, result) = match vendor.compile(&library, &flags, &String::from_utf8_lossy(&source)) {
                Ok(code) => (SUCCESS, code),
                Err(log) => (&b"error"[..], log.into_bytes()),
            };
            send(&mut output, status)?;
            send(&mut output, &result)?;
        }
        Ok(())
    };
    Some(if serve().is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

pub struct Worker {
    child: Child,
    input: Box<dyn Write>,
    output: ChildStdout,
    /// Collects the worker's stderr, which explains a crash.
    messages: Option<JoinHandle<String>>,
}

impl Worker {
    /// `None` where there is no `hip-compiler` that speaks our protocol. `scratch` replaces its temporary folder.
    pub fn start(job: &Job, scratch: Option<&Path>) -> Option<Worker> {
        let (input, childs_input) = channel().ok()?;
        let mut command = Command::new(hip_ep_locate::tool("hip-compiler")?);
        command.arg(FLAG).arg(&job.arch).arg(&job.library).args(&job.flags);
        command.envs(scratch.iter().flat_map(|dir| [("TMPDIR", dir), ("TMP", dir)]));
        command.stdin(childs_input).stdout(Stdio::piped()).stderr(Stdio::piped());
        #[cfg(windows)]
        {
            const CREATE_NO_WINDOW: u32 = 0x0800_0000;
            std::os::windows::process::CommandExt::creation_flags(&mut command, CREATE_NO_WINDOW);
        }
        let mut child = command.spawn().ok()?;
        drop(command);
        let (output, mut errors) = (child.stdout.take()?, child.stderr.take()?);
        let collect = move || {
            let mut bytes = Vec::new();
            errors
                .read_to_end(&mut bytes)
                .map_or_else(|error| error.to_string(), |_| String::from_utf8_lossy(&bytes).into())
        };
        let mut worker = Worker { child, input, output, messages: thread::Builder::new().spawn(collect).ok() };
        let mut greeting = [0; GREETING.len()];
        worker.output.read_exact(&mut greeting).ok()?;
        (greeting == *GREETING).then_some(worker)
    }

    /// The code object for `source`, or the compiler's complaint.
    pub fn compile(&mut self, source: &str) -> Result<Vec<u8>, String> {
        let exchange = send(&mut self.input, source.as_bytes())
            .and_then(|()| Ok((receive(&mut self.output)?, receive(&mut self.output)?)));
        match exchange {
            Ok((status, code)) if status == SUCCESS => Ok(code),
            Ok((_, log)) => Err(String::from_utf8_lossy(&log).into_owned()),
            Err(_) => {
                let (ending, messages) = self.stop();
                Err(format!("the compiler crashed ({ending})\n{messages}"))
            }
        }
    }

    /// Ends the worker, and says how it ended and what it wrote to stderr.
    fn stop(&mut self) -> (String, String) {
        // A host that reaps children itself makes these calls fail, and the worker is gone either way.
        let ending = self.child.kill().and_then(|()| self.child.wait());
        let messages = self.messages.take().and_then(|thread| thread.join().ok()).unwrap_or_default();
        (ending.map_or_else(|error| error.to_string(), |status| status.to_string()), messages)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.stop();
    }
}

/// A socket, because writing to the pipe of a dead worker would kill a host that does not ignore `SIGPIPE`.
#[cfg(unix)]
fn channel() -> io::Result<(Box<dyn Write>, Stdio)> {
    let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
    Ok((Box::new(ours), std::os::fd::OwnedFd::from(theirs).into()))
}

#[cfg(not(unix))]
fn channel() -> io::Result<(Box<dyn Write>, Stdio)> {
    let (theirs, ours) = io::pipe()?;
    Ok((Box::new(ours), theirs.into()))
}
