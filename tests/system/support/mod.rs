//! What the tests share.

pub(crate) mod certificates;
pub(crate) mod cluster;
pub(crate) mod damage;
pub(crate) mod device;
#[cfg(feature = "etcd")]
pub(crate) mod etcd;
pub(crate) mod failing_disk;
pub(crate) mod golden;
#[cfg(feature = "verbs")]
pub(crate) mod initiator;
pub(crate) mod lab;
pub(crate) mod load;
pub(crate) mod loop_device;
pub(crate) mod model;
pub(crate) mod mount;
pub(crate) mod native;
pub(crate) mod nbd;
pub(crate) mod nvme;
pub(crate) mod package;
pub(crate) mod process;
pub(crate) mod proxy;
pub(crate) mod scratch;
pub(crate) mod site;
pub(crate) mod tools;

use std::fs::File;
use std::io::Write;
use std::time::{Duration, Instant};

pub(crate) const MIB: usize = 1 << 20;
const SKIPPED: &str = "!!! SKIPPED";

/// Turns a hang into a failure. It is far above any real wait, even on an emulated CPU.
pub(crate) const WAIT_TIMEOUT: Duration = Duration::from_secs(120);

const POLL_MIN: Duration = Duration::from_millis(5);
const POLL_MAX: Duration = Duration::from_millis(50);

#[track_caller]
pub(crate) fn until<T>(what: &str, mut find: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = find() {
            return found;
        }
        assert!(began.elapsed() < WAIT_TIMEOUT, "gave up waiting for {what}");
        std::thread::sleep((began.elapsed() / 20).clamp(POLL_MIN, POLL_MAX));
    }
}

pub(crate) fn is_soak() -> bool {
    std::env::var_os("SOAK").is_some()
}

/// A short count, or the full one under `tests/soak`.
pub(crate) fn gate_or_soak<T>(gate: T, soak: T) -> T {
    if is_soak() { soak } else { gate }
}

/// Shows a line even if the test passes: `tests/run` prints the file `NOTICES` at its end, and
/// `cargo test` hides only what the printing macros write.
pub(crate) fn notice(line: &str) {
    let line = format!("{line}\n");
    match std::env::var_os("NOTICES") {
        Some(path) => File::options().append(true).open(path).unwrap().write_all(line.as_bytes()),
        None => write!(std::io::stderr(), "\n{line}"),
    }
    .unwrap();
}

/// For a test that this machine cannot run.
#[track_caller]
pub(crate) fn skip(why: &str) {
    assert!(std::env::var_os("CI").is_none(), "this test must run in CI, but {why}");
    pass_over(why);
}

/// For a test that makes no sense on this machine, even in CI.
pub(crate) fn pass_over(why: &str) {
    let test = std::thread::current().name().unwrap_or("a test").to_owned();
    notice(&format!("{SKIPPED} {test}: {why} !!!"));
}

pub(crate) fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

#[track_caller]
pub(crate) fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}

/// Names the first difference, where `assert_eq` would print megabytes.
#[track_caller]
pub(crate) fn assert_same_bytes(actual: &[u8], expected: &[u8], what: &str) {
    assert_eq!(actual.len(), expected.len(), "the length of {what}");
    if actual != expected {
        let offset = actual.iter().zip(expected).position(|(left, right)| left != right);
        panic!("{what} differs at byte {}", offset.unwrap());
    }
}

/// A loopback address that no other test has.
pub(crate) fn unused_host() -> String {
    format!("127.{}.{}.{}", fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255))
}
