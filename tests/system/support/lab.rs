//! Runs tests in a virtual machine with Soft-RoCE, by starting this very program there.

use std::io::Write;
use std::process::{Command, Output};
use std::sync::Mutex;
use std::time::Instant;

use super::{SKIPPED, skip, tools};

/// What `tests/rdma-lab` exits with on a machine where it cannot work.
const UNAVAILABLE: i32 = 77;

const VERDICT: &str = "lab test";

/// The emulator wants every CPU.
static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

pub(crate) fn is_inside() -> bool {
    std::env::var_os("LAB_ADDR").is_some()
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
    let _turn = ONE_AT_A_TIME.lock();
    let test = std::thread::current().name().unwrap().to_owned();
    let mut lab = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/rdma-lab"));
    lab.args(["--timeout", "1800", "--", "env"]).args(std::env::var_os("CI").map(|_| "CI=true"));
    let (output, text) = run_one(lab.arg(std::env::current_exe().unwrap()), &test);
    if output.status.code() == Some(UNAVAILABLE) {
        return skip(text.trim());
    }
    assert!(has_passed(&output, &text), "in the lab:\n{text}");
    show_lines(&text, &[VERDICT, SKIPPED]);
}

/// As `run`, for a test of what connects once and gives up after two seconds. The machine can stall
/// for longer, and then the test starts again. Any other failure counts at once.
#[cfg(feature = "verbs")]
pub(crate) fn run_despite_stalls(body: impl Fn() + std::panic::RefUnwindSafe) {
    use tercet_fabric::Error::{Timeout, Unreachable};

    let signs =
        [Unreachable, Timeout].map(|error| [error.to_string(), format!("value: {error:?}")]);
    run(|| {
        for _ in 0..2 {
            let Err(panic) = std::panic::catch_unwind(&body) else { return };
            let message = panic.downcast_ref::<String>().map_or("", String::as_str);
            if !signs.as_flattened().iter().any(|sign| message.contains(sign)) {
                std::panic::resume_unwind(panic);
            }
            println!("\n{VERDICT} starts again, after a connection that timed out");
        }
        body();
    });
}

/// Each gets a process of its own, and so lets go of the device when it ends.
pub(crate) fn run_ignored_tests() {
    let program = std::env::current_exe().unwrap();
    let list = tools::run(program.to_str().unwrap(), &["--list", "--ignored"]);
    let mut tests: Vec<_> = list.lines().filter_map(|line| line.strip_suffix(": test")).collect();
    assert!(!tests.is_empty(), "{list}");
    // No device is left after that one.
    tests.sort_by_key(|test| test.contains("removed_device"));
    for test in tests {
        let start = Instant::now();
        let (output, text) = run_one(&mut Command::new(&program), test);
        assert!(has_passed(&output, &text), "{test}:\n{text}");
        show_lines(&text, &[VERDICT, SKIPPED]);
        println!("\n{VERDICT} {test} ... ok in {} s", start.elapsed().as_secs());
    }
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

/// Goes around the test harness, which hides what a passing test prints.
fn show_lines(text: &str, starts: &[&str]) {
    for line in text.lines().filter(|line| starts.iter().any(|start| line.starts_with(start))) {
        _ = writeln!(std::io::stderr(), "{line}");
    }
}
