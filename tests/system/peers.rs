//! Who may talk to whom.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;

use tercet_fabric::{Encryption, Secrets, dial};

use crate::support::cluster::{Cluster, Fabric};
use crate::support::process::{Process, refusal, status};
use crate::support::scratch::Scratch;
use crate::support::{WAIT_TIMEOUT, assert_contains, until};

fn replica(scratch: &Scratch, flags: &[&str]) -> (Process, String) {
    let dir = scratch.path("replica");
    let role = ["replica", "--dir", &dir, "--listen", "tcp:127.0.0.1:0"];
    let process = Process::start(&[&role, flags].concat());
    let address = process.address("replica");
    (process, address)
}

fn connect(address: &str) -> TcpStream {
    let stream = TcpStream::connect(address.strip_prefix("tcp:").unwrap()).unwrap();
    stream.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
    stream
}

fn rest_of(mut stream: TcpStream) -> String {
    let mut answer = Vec::new();
    _ = stream.read_to_end(&mut answer);
    String::from_utf8_lossy(&answer).into()
}

#[test]
fn a_wrong_secret_shows_on_both_sides_and_creates_nothing() {
    let scratch = Scratch::in_memory();
    let (replica, address) = replica(&scratch, &["--secret-file", &scratch.write("a", "first")]);
    let dir = scratch.path("relay");
    for flags in [&["--secret-file", &scratch.write("b", "second")][..], &[]] {
        let role = ["relay", "--dir", &dir, "--replica", &address, "--size", "1MiB"];
        let mut relay = Process::spawn(&[&role, flags].concat());
        relay.await_log("wrong secret");
        let reason = &status(&dir)["volumes"][0]["replicas"][0]["reason"];
        assert_contains(reason.as_str().unwrap(), "wrong secret");
        relay.stop();
    }
    replica.await_log("wrong secret");
    assert!(!std::fs::exists(scratch.path("replica/vol0.img")).unwrap());
}

#[test]
fn a_secret_means_the_same_from_any_editor() {
    let scratch = Scratch::in_memory();
    let (_replica, address) = replica(&scratch, &["--secret-file", &scratch.write("a", "word")]);
    let (dir, secret) = (scratch.path("relay"), scratch.write("b", "\u{feff}word\r\n"));
    let role = ["relay", "--dir", &dir, "--replica", &address, "--size", "1MiB"];
    Process::start(&[&role[..], &["--secret-file", &secret]].concat()).stop();
}

#[test]
fn a_wrong_version_shows_on_both_sides() {
    let scratch = Scratch::in_memory();
    let (replica, address) = replica(&scratch, &[]);
    let mut stream = connect(&address);
    stream
        .write_all(&[&44u32.to_le_bytes()[..], b"tercet\r\n", &[99, 0, 0, 0], &[0; 32]].concat())
        .unwrap();
    assert_contains(&rest_of(stream), "wrong version: the dialer speaks fabric version 99");
    replica.await_log("fabric version 99");

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (address, secret) = (address.parse().unwrap(), Secrets::default());
    let error = runtime
        .block_on(dial(&address, &secret, Encryption::Auto, br#"{"protocol": 77}"#))
        .unwrap_err();
    assert_contains(&error.to_string(), "wrong version: the relay speaks protocol 77");
    replica.await_log("protocol 77");
}

#[test]
fn a_wrong_volume_shows_on_both_sides() {
    let mut ours = Cluster::start(Fabric::Shm, "1MiB");
    let theirs = Cluster::start(Fabric::Shm, "1MiB");
    theirs.client().write(0, &[7; 512]);
    ours.relay.stop();
    ours.addresses[2] = theirs.addresses[2].clone();
    let relay = ours.spawn_relay("relay", &[]);
    relay.await_log("wrong volume");
    theirs.replicas[2].await_log("wrong volume");
    assert_eq!(theirs.client().read(0, 512), [7; 512]);
    theirs.await_all_current();
}

#[test]
fn one_replica_under_two_addresses_is_refused() {
    let scratch = Scratch::in_memory();
    let (_replica, address) = replica(&scratch, &[]);
    let (dir, alias) = (scratch.path("relay"), address.replace("127.0.0.1", "localhost"));
    let relay = |second: &str| {
        refusal(&[
            "relay",
            "--dir",
            &dir,
            "--size",
            "1MiB",
            "--replica",
            &address,
            "--replica",
            second,
        ])
    };
    assert_contains(&relay(&address), "listed twice");
    assert_contains(&relay(&alias), "are the same replica");
}

#[test]
fn unauthenticated_peers_do_not_disturb_a_replica() {
    let cluster = Cluster::start(Fabric::Tcp, "1MiB");
    let _silent: Vec<_> = (0..50).map(|_| connect(&cluster.addresses[0])).collect();
    for junk in [&b"GET / HTTP/1.1\r\n\r\n"[..], &[0; 4], b"\x03\0\0\0abc"] {
        let mut stream = connect(&cluster.addresses[0]);
        stream.write_all(junk).unwrap();
        assert_eq!(rest_of(stream), "");
    }
    cluster.replicas[0].await_log("not a tercet handshake");
    cluster.client().write(0, &[1; 512]);
    until("the write to reach it", || (cluster.image(0)[0] == 1).then_some(()));
}

#[test]
fn listeners_off_loopback_need_a_secret_or_a_list() {
    let scratch = Scratch::in_memory();
    let dir = scratch.path("data");
    assert_contains(
        &refusal(&["replica", "--dir", &dir, "--listen", "tcp:0.0.0.0:0"]),
        "--secret-file",
    );
    assert_contains(&refusal(&["up", "--dir", &dir, "--nbd", "tcp:0.0.0.0:0"]), "--allow");
    let empty = scratch.write("empty", "\n");
    let listen = ["replica", "--dir", &dir, "--listen", "tcp:0.0.0.0:0", "--secret-file", &empty];
    assert_contains(&refusal(&listen), "it is empty");
}

#[test]
fn allow_decides_who_is_greeted() {
    let scratch = Scratch::in_memory();
    let dir = scratch.path("data");
    for (network, is_greeted) in [("192.0.2.0/24", false), ("192.0.2.0/24,127.0.0.0/8", true)] {
        let mut tercet =
            Process::start(&["up", "--dir", &dir, "--nbd", "tcp:127.0.0.1:0", "--allow", network]);
        assert_eq!(connect(&tercet.address("NBD")).read_exact(&mut [0; 8]).is_ok(), is_greeted);
        tercet.stop();
        assert_eq!(tercet.log().contains("not in --allow"), !is_greeted);
    }
}

#[test]
fn sockets_and_data_are_private() {
    let cluster = Cluster::start(Fabric::Shm, "1MiB");
    for name in ["relay/nbd.sock", "relay/admin.sock", "replica-0.sock", "replica-0/vol0.img"] {
        let mode = std::fs::metadata(cluster.scratch.path(name)).unwrap().permissions().mode();
        assert_eq!(mode & 0o777, 0o600, "{name}");
    }
}
