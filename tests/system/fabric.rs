//! The conformance suite, on each real provider.

#[path = "../../dataplane/fabric/tests/conformance/mod.rs"]
mod conformance;

use conformance::{Effort, conform};
use tercet_fabric::Encryption;

use crate::support::gate_or_soak;
use crate::support::scratch::Scratch;

fn at_native_speed() -> Effort {
    Effort { races: gate_or_soak(200_000, 1_000_000), self_connections: gate_or_soak(200, 1000) }
}

#[test]
fn shm_conforms() {
    let scratch = Scratch::in_memory();
    conform(&format!("shm:{}", scratch.path("fabric.sock")), Encryption::Auto, &at_native_speed());
}

#[test]
fn tcp_conforms() {
    conform("tcp:127.0.0.1:0", Encryption::Auto, &at_native_speed());
}

#[test]
fn encrypted_tcp_conforms() {
    let effort =
        Effort { races: gate_or_soak(10_000, 1_000_000), self_connections: gate_or_soak(20, 1000) };
    conform("tcp:127.0.0.1:0", Encryption::Always, &effort);
}

#[test]
#[cfg(feature = "verbs")]
#[ignore = "all_lab_tests_pass runs it"]
fn verbs_conforms() {
    use crate::support::lab;
    let effort =
        Effort { races: gate_or_soak(2000, 10_000), self_connections: gate_or_soak(4, 20) };
    lab::run_despite_stalls(|| {
        conform(&format!("rdma:{}:0", lab::address()), Encryption::Auto, &effort)
    });
}
