//! The conformance suite, on each real provider.

#[path = "../../dataplane/fabric/tests/conformance/mod.rs"]
mod conformance;

use conformance::{Effort, conform};

use crate::support::scratch::Scratch;

const NATIVE_SPEED: Effort = Effort { races: 1_000_000, self_connections: 1000 };

#[test]
fn shm_conforms() {
    let scratch = Scratch::in_memory();
    conform(&format!("shm:{}", scratch.path("fabric.sock")), &NATIVE_SPEED);
}

#[test]
fn tcp_conforms() {
    conform("tcp:127.0.0.1:0", &NATIVE_SPEED);
}

#[test]
#[cfg(feature = "verbs")]
#[ignore = "all_lab_tests_pass runs it"]
fn verbs_conforms() {
    use crate::support::lab;
    let effort = Effort { races: 10_000, self_connections: 20 };
    lab::run_despite_stalls(|| conform(&format!("rdma:{}:0", lab::address()), &effort));
}
