//! `tercet client`: list and evict.

use std::time::Duration;

use serde_json::Value;

use crate::support::cluster::{Cluster, Fabric};
use crate::support::native::{options, retry_within};
use crate::support::process::{command_in, error_code};
use crate::support::scratch::Scratch;
use crate::support::{assert_contains, nvme, until};
use crate::watching::await_event;

/// The one client with this protocol, once it is listed.
#[track_caller]
fn listed(dir: &str, protocol: &str) -> Value {
    until("the client to be listed", || {
        let list = command_in(dir, "client list --json").succeeds();
        let list: Value = serde_json::from_str(&list).unwrap();
        let mut clients = list["clients"].as_array().unwrap().iter();
        clients.find(|client| client["protocol"] == protocol).cloned()
    })
}

#[test]
fn a_client_is_evicted_by_its_id_or_its_address_and_the_others_stay() {
    let scratch = Scratch::in_memory();
    let (_tercet, host, mut nbd) = nvme::up(&scratch, &["--size=1MiB"]);
    let (dir, (_controller, mut queue)) = (scratch.path("up"), host.attach());
    let evict = |target: &Value| format!("client evict {}", target.as_str().unwrap());
    let (by_nbd, by_nvme) = (listed(&dir, "nbd"), listed(&dir, "nvme"));
    assert_contains(by_nbd["address"].as_str().unwrap(), &std::process::id().to_string());
    assert_contains(&command_in(&dir, "client list").succeeds(), "127.0.0.1");
    assert_eq!(error_code(&dir, "client evict nbd-99999"), "no-such-client");

    nbd.write(0, &[1; 512]);
    command_in(&dir, &evict(&by_nbd["id"])).succeeds();
    nbd.assert_closed();
    await_event(&dir, "evicted");
    assert_eq!(queue.read(0, 512), [1; 512]);
    assert_eq!(error_code(&dir, "volume delete vol0 --yes"), "in-use");

    command_in(&dir, &evict(&by_nvme["address"])).succeeds();
    queue.assert_closed();
    until("the volume to be free", || {
        (command_in(&dir, "volume delete vol0 --yes").outcome().0 == Some(0)).then_some(())
    });
}

#[test]
fn an_evicted_native_client_does_not_come_back_by_itself() {
    let cluster = Cluster::start(Fabric::Shm, "1MiB");
    let (dir, address) = (cluster.scratch.path("relay"), cluster.native());
    let impatient = options(&[&address]).reconnect_timeout(Duration::from_secs(2));
    let mut client = retry_within(|| impatient.connect_blocking());
    retry_within(|| client.write(0, &[1; 512]));
    let id = listed(&dir, "native")["id"].take();
    cluster.command(&format!("client evict {}", id.as_str().unwrap())).succeeds();
    until("its connection to end", || (cluster.volume()["clients"][0].is_null()).then_some(()));
    assert_contains(&client.write(0, &[2; 512]).unwrap_err().to_string(), "evicted");
    assert_eq!(cluster.client().read(0, 512), [1; 512]);
}
