//! The commands of xtask that need neither a build nor a download.

use std::fs;
use std::path::Path;
use std::process::Command;

use hip_ep_locate::library_name;
use xshell::{Shell, TempDir};

const LIB: &str = if cfg!(windows) { "bin" } else { "lib" };

/// Whether the command succeeded, and all that it printed.
fn xtask(folder: &Path, arguments: &[&str]) -> (bool, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_xtask")).args(arguments).current_dir(folder).output().unwrap();
    (output.status.success(), String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
}

fn scratch(files: &[&str]) -> TempDir {
    let sh = Shell::new().unwrap();
    let folder = sh.create_temp_dir().unwrap();
    files.iter().for_each(|file| sh.write_file(folder.path().join(file), "").unwrap());
    folder
}

#[test]
fn build_pys_spellings_find_the_users_libraries() {
    let (ort, hiprtc) =
        (format!("ort/lib/{}", library_name("onnxruntime")), format!("rocm/{LIB}/{}", library_name("hiprtc")));
    let folder = scratch(&[&ort, &hiprtc]);
    let line = "build --skip_build --skip_tests --skip_wheel --skip_submodule_sync --allow_running_as_root --mock \
        --parallel 2 --config RelWithDebInfo --hip_arch gfx1150 --therock_dist rocm --cmake_prefix_path none;ort";
    let (ok, printed) = xtask(folder.path(), &line.split_whitespace().collect::<Vec<_>>());
    assert!(ok && printed.lines().all(|line| line.starts_with("[build] ")), "{printed}");
    let printed = printed.replace('\\', "/");
    assert!(printed.contains("gfx1150") && printed.contains(&ort) && printed.ends_with("/rocm\n"), "{printed}");
}

#[test]
fn a_wrong_architecture_or_rocm_gets_one_message() {
    let folder = scratch(&[]);
    for (flag, cause) in
        [("--hip-arch=gfx9999", "unknown GPU architecture 'gfx9999'"), ("--therock-dist=.", "no hiprtc")]
    {
        let (ok, printed) = xtask(folder.path(), &["build", "--mock", flag]);
        assert!(!ok && printed.contains(cause) && printed.lines().count() == 1, "{printed}");
    }
}

#[test]
fn clean_deletes_only_what_a_build_made() {
    let folder = scratch(&["thesis/draft.txt", "prefix/bin/ours", "prefix/bin/theirs"]);
    let path = |name: &str| folder.path().join(name);
    fs::write(path("prefix/hip-ep-files.txt"), "# version 1\nbin/ours\n../thesis/draft.txt\n").unwrap();
    let clean = |build: &str| {
        let (build, install) = (path(build), path("prefix"));
        let dirs = ["--build_dir", build.to_str().unwrap(), "--install_dir", install.to_str().unwrap()];
        xtask(folder.path(), &[&["build", "--clean"], &dirs[..]].concat())
    };

    let (ok, printed) = clean("thesis");
    assert!(!ok && printed.contains("not a Cargo build folder") && path("prefix/bin/ours").exists(), "{printed}");

    fs::create_dir(path("build")).unwrap();
    fs::write(path("build/CACHEDIR.TAG"), "Signature: 8a477f597d28d172789f06886806bc55\n").unwrap();
    let (ok, printed) = clean("build");
    assert!(ok && !path("build").exists() && !path("prefix/bin/ours").exists(), "{printed}");
    assert!(path("prefix/bin/theirs").exists() && path("thesis/draft.txt").exists());
}

#[test]
fn doctor_says_what_is_missing_and_how_to_mend_it() {
    let folder = scratch(&[&format!("{LIB}/{}", library_name("hipgpu"))]);
    let (ok, printed) = xtask(folder.path(), &["doctor", "--install-dir", folder.path().to_str().unwrap()]);
    let status = |what: &str| printed.lines().find(|line| line.contains(what)).and_then(|line| line.split(' ').next());
    assert_eq!((ok, status("Provider"), status("ONNX Runtime")), (false, Some("ok"), Some("PROBLEM")), "{printed}");
    assert!(printed.contains("To mend: run `cargo xtask build`") && printed.contains("Kernel cache"), "{printed}");
}
