//! `--nbd`, and through it what all devices share: the identity, growth and the command line.

use std::io::Write;
use std::path::Path;
use std::process::Command;

use rustix::process::geteuid;
use tercet_client::{Error, Options};

use super::{attach, fail_over, spawn_attach};
use crate::support::cluster::{Cluster, FLUSHING, Fabric};
use crate::support::load::{Load, OnClose};
use crate::support::model::Model;
use crate::support::nbd::{
    Client, DISCONNECT, EINVAL, EIO, ENOSPC, EPERM, FLUSH, NO_HOLE, READ, Request, TRIM, WRITE,
    WRITE_ZEROES,
};
use crate::support::nvme;
use crate::support::nvme::reservation::{ACQUIRE, REGISTER, RELEASE};
use crate::support::process::{Process, TERCET, command_in, refusal};
use crate::support::scratch::remove_notes;
use crate::support::tools::{fio_verifies, have, run, uri};
use crate::support::{MIB, assert_contains, assert_same_bytes, noise, until};

fn socket(cluster: &Cluster) -> String {
    cluster.scratch.path("disk.sock")
}

fn flag(cluster: &Cluster) -> String {
    format!("--nbd=unix:{}", socket(cluster))
}

fn await_no_clients(cluster: &Cluster) {
    until("the client to leave", || (cluster.volume()["clients"][0].is_null()).then_some(()));
}

#[test]
fn a_client_sees_no_failover_and_a_growth_at_once() {
    let mut cluster = Cluster::start(Fabric::Shm, "4MiB");
    let mut process = attach(&cluster, &[&flag(&cluster)]);
    let (load, mut client) = (
        Load::start(&socket(&cluster), 2 * MIB, OnClose::Fail),
        Client::connect(&socket(&cluster)),
    );
    load.await_answers(200);
    fail_over(&mut cluster);
    load.await_answers(200);
    let last = Request::new(WRITE, 8 * MIB - 512, 512);
    assert_eq!(client.call(last, &[1; 512]), ENOSPC);
    command_in(&cluster.scratch.path("next"), "volume grow --size 8MiB").succeeds();
    process.await_log("has grown to 8388608 bytes");
    assert_eq!(client.call(last, &[1; 512]), 0);
    cluster.replicas[0].kill();
    load.await_answers(200);
    load.finish().check_acknowledged(&client.read(0, 2 * MIB));
    process.stop();
    assert!(!Path::new(&socket(&cluster)).exists());
}

#[test]
fn an_nvme_hosts_reservation_shuts_a_client_out_until_it_is_released() {
    let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
    let (_controller, mut queue) = nvme::serve(&mut cluster, "").attach();
    let process = attach(&cluster, &[&flag(&cluster)]);
    let mut client = Client::connect(&socket(&cluster));
    queue.call(nvme::Command::register(REGISTER, [0, 1]));
    queue.call(nvme::Command::acquire(ACQUIRE, 1, [1, 0]));
    assert_eq!(client.call(Request::new(WRITE, 0, 512), &[1; 512]), EPERM);
    process.await_log("an NVMe host has reserved the volume");
    assert_eq!(client.read(0, 512), [0; 512]);
    queue.call(nvme::Command::release(RELEASE, 1, 1));
    client.write(0, &[1; 512]);
}

#[test]
fn every_command_and_size_works_and_a_bad_one_keeps_the_connection() {
    let cluster = Cluster::start(Fabric::Shm, "40MiB");
    let _process = attach(&cluster, &[&flag(&cluster)]);
    let mut model = Model::new(Client::connect(&socket(&cluster)), 40 * MIB);
    model.write(512, 32 * MIB);
    model.write(33 * MIB, 512);
    model.zero(Request::new(TRIM, 4096, 2 * MIB));
    model.zero(Request { flags: NO_HOLE, ..Request::new(WRITE_ZEROES, 5 * MIB + 512, MIB) });
    for (request, error) in [
        (Request::new(WRITE, 100, 512), EINVAL),
        (Request::new(WRITE, 0, 33 * MIB), EINVAL),
        (Request::new(WRITE, 40 * MIB, 200 << 10), ENOSPC),
        (Request::new(READ, 40 * MIB, 512), EINVAL),
        (Request::new(99, 0, 0), EINVAL),
        (Request::new(FLUSH, 0, 0), 0),
    ] {
        let payload = vec![9; if request.kind == WRITE { request.length as usize } else { 0 }];
        assert_eq!(model.client.call(request, &payload), error, "{request:?}");
    }
    model.assert_reads(MIB, 20 * MIB);
    assert_same_bytes(
        &cluster.client().read(0, 32 * MIB),
        &model.content[..32 * MIB],
        "the volume",
    );
    model.client.0.write_all(&[0; 28]).unwrap();
    model.client.assert_closed();
    // These ask for structured replies and for the status of blocks.
    if have(&["fio", "qemu-img"]) {
        let (uri, image) = (uri(&socket(&cluster)), cluster.scratch.write("image", &model.content));
        run("qemu-img", &["compare", "-f", "raw", "-F", "raw", &uri, &image]);
        fio_verifies(&["--ioengine=nbd", &format!("--uri={uri}")], "8m");
    }
}

#[test]
fn what_a_closed_connection_left_lands_before_a_newer_ones_writes() {
    let cluster = Cluster::start(Fabric::Shm, "1MiB");
    let _process = attach(&cluster, &[&flag(&cluster)]);
    let [mut old, mut new] = [(); 2].map(|()| Client::connect(&socket(&cluster)));
    cluster.relay.freeze();
    // More than a connection has open, so some stay in its socket.
    let write =
        |index: usize| [Request::new(WRITE, index * 512, 512).encode(), vec![1; 512]].concat();
    old.0.write_all(&(0..200).flat_map(write).collect::<Vec<_>>()).unwrap();
    old.send(Request::new(DISCONNECT, 0, 0), &[]).unwrap();
    drop(old);
    new.send(Request::new(WRITE, 199 * 512, 512), &[2; 512]).unwrap();
    cluster.relay.thaw();
    assert_eq!(new.reply().unwrap().1, 0);
    assert_same_bytes(&new.read(0, 200 * 512), &[&[1; 199 * 512][..], &[2; 512]].concat(), "it");
}

#[test]
fn a_restart_is_the_same_writer_and_refuses_a_volume_that_was_rolled_back_meanwhile() {
    let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
    let (flag, state) = (flag(&cluster), socket(&cluster) + ".tercet-state");
    cluster.command("snapshot create old").succeeds();
    cluster.command("volume set --single-writer").succeeds();
    let mut process = attach(&cluster, &[&flag]);
    spawn_attach(&cluster, &[&flag]).fails_with("another `tercet attach` is running");
    let mut client = Client::connect(&socket(&cluster));
    client.write(0, &[1; 512]);

    // A relay that starts keeps the volume for its last writer, and refuses any other.
    cluster.relay.kill();
    process.kill();
    process = spawn_attach(&cluster, &[&flag]);
    process.await_log("waiting: no relay serves the volume");
    cluster.restart_relay();
    process.ready_line();
    client = Client::connect(&socket(&cluster));
    client.write(0, &[2; 512]);
    assert!(!process.log().contains("one writer"));

    process.stop();
    process = attach(&cluster, &[&flag]);
    // Whoever only looks is not taken for the disk's user.
    drop(Client::connect(&socket(&cluster)));
    await_no_clients(&cluster);
    process.stop();
    spawn_attach(&cluster, &[&flag, "--volume=vol0/old"]).fails_with("had the volume vol0");
    cluster.command("snapshot rollback old").succeeds();
    // It waits, since the relay that it cannot reach has not refused it.
    process = spawn_attach(&cluster, &[&flag]);
    process.await_log(&format!("remove {state}"));
    assert!(process.log().contains("has been rolled back"));
    process.kill();
    std::fs::remove_file(&state).unwrap();
    process = attach(&cluster, &[&flag]);
    assert_eq!(Client::connect(&socket(&cluster)).read(0, 512), [0; 512]);

    // A socket that nobody uses holds neither the volume nor a memory of it.
    Client::connect(&socket(&cluster)).write(0, &[3; 512]);
    await_no_clients(&cluster);
    cluster.command("snapshot rollback old").succeeds();
    assert_eq!(Client::connect(&socket(&cluster)).read(0, 512), [0; 512]);
    await_no_clients(&cluster);
    process.stop();
    assert!(!Path::new(&state).exists());
}

#[test]
fn a_client_that_dies_while_no_relay_admits_it_leaves_the_socket_to_the_next() {
    let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
    cluster.command("snapshot create old").succeeds();
    let process = attach(&cluster, &[&flag(&cluster)]);
    let mut client = Client::connect(&socket(&cluster));
    client.write(0, &[1; 512]);
    process.freeze();
    cluster.relay.stop();
    cluster.restart_relay();
    cluster.command("snapshot rollback old").succeeds();
    process.thaw();
    client.send(Request::new(WRITE, 0, 512), &[2; 512]).unwrap();
    process.await_log("requests wait");
    drop(client);
    let state = socket(&cluster) + ".tercet-state";
    until("it to forget the volume", || {
        (!std::fs::read_to_string(&state).unwrap().contains("vol0")).then_some(())
    });
    assert_eq!(Client::connect(&socket(&cluster)).read(0, 512), [0; 512]);
}

#[test]
fn lost_writes_fail_one_flush_of_each_connection_even_across_a_restart() {
    let mut cluster = Cluster::flushing("1MiB");
    let mut process = attach(&cluster, &[&flag(&cluster)]);
    let mut client = Client::connect(&socket(&cluster));
    client.write(0, &[1; 512]);
    process.kill();
    cluster.relay.kill();
    cluster.replicas.iter_mut().for_each(Process::kill);
    remove_notes(cluster.scratch.path("").as_ref());
    (0..3).for_each(|index| cluster.restart_replica(index));
    cluster.relay = cluster.spawn_relay("relay", &[FLUSHING]);
    for first in [EIO, 0] {
        process = attach(&cluster, &[&flag(&cluster)]);
        let mut clients = [(); 2].map(|()| Client::connect(&socket(&cluster)));
        // Both connections have reached the core.
        clients.iter_mut().for_each(|client| _ = client.read(0, 512));
        for client in &mut clients {
            assert_eq!([(); 2].map(|()| client.call(Request::new(FLUSH, 0, 0), &[])), [first, 0]);
        }
        process.kill();
    }
}

#[test]
fn a_snapshot_or_a_read_only_socket_takes_no_write() {
    let cluster = Cluster::start(Fabric::Shm, "1MiB");
    cluster.client().write(0, &noise(1, MIB));
    cluster.command("snapshot create old").succeeds();
    cluster.client().write(0, &noise(2, MIB));
    for (option, seed) in [("--volume=vol0/old", 1), ("--read-only", 2)] {
        let mut process = attach(&cluster, &[&flag(&cluster), option]);
        let mut client = Client::connect(&socket(&cluster));
        assert_eq!(client.call(Request::new(WRITE, 0, 512), &[0; 512]), EPERM);
        assert_same_bytes(&client.read(0, MIB), &noise(seed, MIB), option);
        drop(client);
        await_no_clients(&cluster);
        process.stop();
    }
}

#[test]
fn a_disk_with_a_key_outlasts_a_relay_that_refuses_it_and_its_socket_has_the_owner_given() {
    let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
    let (native, key) = (cluster.native(), cluster.scratch.path("app.key"));
    cluster.command(&format!("access grant app --key-out {key}")).succeeds();
    let owner = if geteuid().is_root() { "nobody".into() } else { run("id", &["-un"]) };
    let flags = ["--secret-file", &key, "--socket-owner", owner.trim(), &flag(&cluster)];
    let process =
        Process::of(Command::new(TERCET).args(["attach", "--connect", &native]).args(flags));
    process.ready_line();
    assert_eq!(run("stat", &["-c%U", &socket(&cluster)]).trim(), owner.trim());
    let mut client = Client::connect(&socket(&cluster));
    let mut witness =
        Options::new([&native]).secret(std::fs::read(&key).unwrap()).connect_blocking().unwrap();

    cluster.relay.stop();
    let mut wrong = Process::start(&[
        "up",
        "--dir",
        &cluster.scratch.path("up"),
        "--size=1M",
        "--native",
        &native,
    ]);
    client.send(Request::new(WRITE, 0, 512), &[1; 512]).unwrap();
    process.await_log("every relay refuses");
    // A client with the default options has given up by now.
    assert!(matches!(witness.flush(), Err(Error::Refused { .. })));
    wrong.stop();
    cluster.restart_relay();
    assert_eq!(client.reply().unwrap().1, 0);
}

#[test]
fn a_wrong_command_line_names_its_cause() {
    let cluster = Cluster::start(Fabric::Shm, "1MiB");
    let (native, secret) = (cluster.native(), cluster.scratch.path("secret"));
    let common = ["attach", "--connect", &native, "--secret-file", &secret];
    let taken = format!("--vhost-user={}", cluster.scratch.write("file", "mine"));
    for (flags, cause) in [
        (&[][..], "--ublk"),
        (&["--ublk", &flag(&cluster)], "cannot be used with"),
        (&["--nbd=tcp:127.0.0.1:0"], "only unix:PATH"),
        (&[&flag(&cluster), "--volume=other"], "no volume named \"other\""),
        (&[&flag(&cluster), "--cores=1000"], "CPU 1000"),
        (&[&flag(&cluster), "--connect=nowhere"], "nowhere"),
        (&[&flag(&cluster), "--socket-owner=no one"], "no such user"),
        (&[&taken], "is not a socket"),
    ] {
        assert_contains(&refusal(&[&common, flags].concat()), cause);
    }
    assert_eq!(cluster.scratch.read("file"), b"mine");
}
