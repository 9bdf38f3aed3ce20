//! schemathesis against the API. The script beside this file sets it up.

use std::process::Command;

use crate::support::process::TERCET;
use crate::support::tools::have;
use crate::support::{assert_contains, gate_or_soak};

#[test]
fn schemathesis_finds_nothing() {
    if !have(&["etcd", "unshare", "ip"]) {
        return;
    }
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/system/api/schemathesis");
    // The gate has a fixed seed, so that it fails only for a change in the code.
    let flags = gate_or_soak(&["--max-time=25", "--seed=1"][..], &["--max-time=600"]);
    let output = Command::new(script).arg(TERCET).args(flags).output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{text}");
    assert_contains(&text, "The relay has stopped cleanly");
}
