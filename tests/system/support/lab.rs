//! Runs tests in a virtual machine with Soft-RoCE, by starting this very program there.

use std::fs::File;
use std::process::{Command, Output};
use std::time::Instant;

use super::{SKIPPED, gate_or_soak, notice, skip, tools, until};

pub(crate) const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/rdma-lab");

/// What `tests/rdma-lab` exits with on a machine where it cannot work.
const UNAVAILABLE: i32 = 77;

const VERDICT: &str = "lab test";

/// The emulator wants every CPU, so tests take turns, and each may be a process of its own.
const TURN: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/lab.lock");

pub(crate) fn is_inside() -> bool {
    std::env::var_os("LAB_ADDR").is_some()
}

/// False, loudly, on a machine where it cannot work.
pub(crate) fn is_available() -> bool {
    let output = Command::new(SCRIPT).arg("--prepare").output().unwrap();
    let text = String::from_utf8_lossy(&output.stderr);
    if output.status.code() == Some(UNAVAILABLE) {
        skip(text.trim());
        return false;
    }
    assert!(output.status.success(), "{text}");
    true
}

#[cfg(feature = "verbs")]
pub(crate) fn address() -> String {
    std::env::var("LAB_ADDR").unwrap()
}

/// Runs `body` in the lab, as root. It must be the whole of the test that calls this. Mark that
/// test `#[ignore]`, and it shares a machine with the others.
pub(crate) fn run(body: impl FnOnce()) {
    if is_inside() {
        return body();
    }
    let turn = File::create(TURN).unwrap();
    turn.lock().unwrap();
    let test = std::thread::current().name().unwrap().to_owned();
    let mut lab = Command::new(SCRIPT);
    let switches = ["CI", "SOAK"].into_iter().filter(|name| std::env::var_os(name).is_some());
    lab.args(["--timeout", gate_or_soak("1200", "1800"), "--", "env"]);
    lab.args(switches.map(|name| format!("{name}=true")));
    let (output, text) = run_one(lab.arg(std::env::current_exe().unwrap()), &test);
    if output.status.code() == Some(UNAVAILABLE) {
        return skip(text.trim());
    }
    assert!(has_passed(&output, &text), "in the lab:\n{text}");
    show_lines(&text, &[VERDICT, SKIPPED]);
}

/// As `run`, for a test of what connects once and gives up after two seconds. The machine can stall
/// for longer. A test that then panics with the fabric's own timeout error as the payload starts
/// again, twice at most. Any other failure counts at once.
#[cfg(feature = "verbs")]
pub(crate) fn run_despite_stalls(body: impl Fn() + std::panic::RefUnwindSafe) {
    use tercet_fabric::Error::{Timeout, Unreachable};

    run(|| {
        for _ in 0..2 {
            let Err(panic) = std::panic::catch_unwind(&body) else { return };
            let Some(Timeout(_) | Unreachable) = panic.downcast_ref() else {
                std::panic::resume_unwind(panic);
            };
            note_timeout();
        }
        body();
    });
}

pub(crate) fn note_timeout() {
    notice(&format!("{VERDICT} tries again, after a connection that timed out"));
}

/// Each gets a process of its own, and so lets go of the device when it ends.
pub(crate) fn run_ignored_tests() {
    let program = std::env::current_exe().unwrap();
    let list = tools::run(program.to_str().unwrap(), &["--list", "--ignored"]);
    let tests: Vec<_> = list.lines().filter_map(|line| line.strip_suffix(": test")).collect();
    assert!(!tests.is_empty(), "{list}");
    let mut failed = Vec::new();
    for test in tests {
        let start = Instant::now();
        restore_device();
        let (output, text) = run_one(&mut Command::new(&program), test);
        if has_passed(&output, &text) {
            show_lines(&text, &[VERDICT, SKIPPED]);
            println!("\n{VERDICT} {test} ... ok in {} s", start.elapsed().as_secs());
        } else {
            println!("\n{VERDICT} {test} ... FAILED:\n{text}");
            failed.push(test);
        }
    }
    assert!(failed.is_empty(), "{failed:?}");
}

/// A test may have removed the device. Its name is free once the kernel has finished with that.
fn restore_device() {
    until("the RDMA device", || {
        let is_active = tools::run("rdma", &["link"]).contains("ACTIVE");
        if !is_active {
            let add = ["link", "add", "rxe0", "type", "rxe", "netdev", "lab0"];
            Command::new("rdma").args(add).output().unwrap();
        }
        is_active.then_some(())
    });
}

fn run_one(program: &mut Command, test: &str) -> (Output, String) {
    let flags = ["--exact", test, "--include-ignored", "--nocapture", "--color=never"];
    let output = program.args(flags).output().unwrap();
    let text = String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned();
    (output, text)
}

fn has_passed(output: &Output, text: &str) -> bool {
    output.status.success() && text.contains("ok. 1 passed")
}

fn show_lines(text: &str, starts: &[&str]) {
    for line in text.lines().filter(|line| starts.iter().any(|start| line.starts_with(start))) {
        notice(line);
    }
}
