//! Other people's programs.

use std::path::Path;
use std::process::Command;

use serde_json::Value;

use super::scratch::Scratch;
use super::{noise, skip};

fn search_path() -> String {
    std::env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin"
}

/// False, loudly, if any of them is missing.
#[track_caller]
pub(crate) fn have(programs: &[&str]) -> bool {
    let is_installed =
        |program: &str| search_path().split(':').any(|dir| Path::new(dir).join(program).is_file());
    let missing = programs.iter().find(|program| !is_installed(program));
    missing.inspect(|program| skip(&format!("{program} is not installed"))).is_none()
}

/// The output of a program that must succeed.
#[track_caller]
pub(crate) fn run(program: &str, arguments: &[&str]) -> String {
    let output = Command::new(program).args(arguments).env("PATH", search_path()).output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(
        output.status.success(),
        "{program} {arguments:?}: {}\n{stdout}{stderr}",
        output.status
    );
    stdout
}

pub(crate) fn uri(socket: &str) -> String {
    format!("nbd+unix:///?socket={socket}")
}

/// Its JSON, which may follow some notes.
#[track_caller]
pub(crate) fn fio_report(output: &str) -> Value {
    serde_json::from_str(&output[output.find('{').expect(output)..]).unwrap()
}

/// Writes `size` in blocks from 512 bytes to 1 MiB, and reads it back. `target` names the engine.
#[track_caller]
pub(crate) fn fio_verifies(target: &[&str], size: &str) {
    let flags = [
        &format!("--size={size}"),
        "--rw=randwrite",
        "--bssplit=512/20:1536/10:4k/30:4608/10:64k/15:132k/10:1m/5",
        "--iodepth=32",
        "--verify=crc32c",
        "--verify_state_save=0",
        "--end_fsync=1",
        "--output-format=json",
    ];
    let report = fio_report(&run("fio", &[&["--name=verify"], target, &flags].concat()));
    let bytes = |direction: &str| report["jobs"][0][direction]["io_bytes"].as_u64().unwrap();
    assert!(bytes("write") > 0 && bytes("read") == bytes("write"), "{report}");
}

/// A directory of files from a few bytes to 1 MiB, about 2 MiB for each of `copies`.
pub(crate) fn file_tree(scratch: &Scratch, copies: u64) -> String {
    for copy in 0..copies {
        for power in 2..=20 {
            let content = noise(copy * 32 + power, (1 << power) + copy as usize);
            scratch.write(&format!("tree/{copy}/{power}"), content);
        }
    }
    scratch.path("tree")
}
