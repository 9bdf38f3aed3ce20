//! Runs tests in a virtual machine with Soft-RoCE, by starting this very program there.

use std::process::Command;
use std::sync::Mutex;

use super::skip;

/// What `tests/rdma-lab` exits with on a machine where it cannot work.
const UNAVAILABLE: i32 = 77;

/// The emulator wants every CPU.
static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

pub(crate) fn is_inside() -> bool {
    std::env::var_os("LAB_ADDR").is_some()
}

#[cfg(feature = "verbs")]
pub(crate) fn address() -> String {
    std::env::var("LAB_ADDR").unwrap()
}

/// Runs `body` in the lab, as root. It must be the whole of the test that calls this.
pub(crate) fn run(body: impl FnOnce()) {
    if is_inside() {
        return body();
    }
    let _turn = ONE_AT_A_TIME.lock();
    let test = std::thread::current().name().unwrap().to_owned();
    let output = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/rdma-lab"))
        .arg("--")
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", &test, "--nocapture", "--color=never"])
        .output()
        .unwrap();
    let text = [output.stdout, output.stderr].concat();
    let text = String::from_utf8_lossy(&text);
    if output.status.code() == Some(UNAVAILABLE) {
        return skip(text.trim());
    }
    assert!(output.status.success() && text.contains("ok. 1 passed"), "in the lab:\n{text}");
}
