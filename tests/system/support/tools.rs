//! Other people's programs.

use std::path::Path;
use std::process::Command;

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
