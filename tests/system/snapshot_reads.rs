//! Snapshots as NBD and native clients see them.

use std::fs;
use std::time::Duration;

use rustix::fs::{SeekFrom, seek};
use serde_json::Value;
use tercet_client::{BlockingClient, Error};

use crate::support::cluster::{Cluster, Fabric, SECRET, up};
use crate::support::loop_device::with_loop_devices;
use crate::support::mount::{Mount, scratch_on};
use crate::support::native::{options, retry_within};
use crate::support::nbd::{Client, EINVAL, EIO, EPERM, READ, Request, TRIM, WRITE, WRITE_ZEROES};
use crate::support::nvme::{self, Command, code::DO_NOT_RETRY, volume_nqn};
use crate::support::process::{command_in, status};
use crate::support::scratch::Scratch;
use crate::support::tools::{have, run};
use crate::support::{MIB, assert_contains, assert_same_bytes, noise, until, unused_host};

const CHUNK: usize = 128 << 10;
const WRITE_PROTECTED: u16 = DO_NOT_RETRY | 0x20;

fn uri(cluster: &Cluster, export: &str) -> String {
    format!("nbd+unix:///{export}?socket={}", cluster.socket())
}

/// The offset and length of each extent that has this state.
fn extents(cluster: &Cluster, export: &str, context: &str, state: u64) -> Vec<(usize, usize)> {
    let map = run("nbdinfo", &["--json", &format!("--map={context}"), &uri(cluster, export)]);
    let all: Vec<Value> = serde_json::from_str(&map).unwrap();
    let number = |value: &Value| value.as_u64().unwrap() as usize;
    let chosen = all.iter().filter(|extent| extent["type"] == state);
    chosen.map(|extent| (number(&extent["offset"]), number(&extent["length"]))).collect()
}

/// A volume of 1 MiB with the snapshot `old`, which has since been overwritten. Returns its bytes.
fn with_snapshot() -> (Cluster, Vec<u8>) {
    let (cluster, old) = (Cluster::start(Fabric::Shm, "1MiB"), noise(1, MIB));
    cluster.client().write(0, &old);
    cluster.command("snapshot create old").succeeds();
    cluster.client().write(512, &noise(2, MIB / 2));
    (cluster, old)
}

fn read_all(client: &mut BlockingClient) -> Result<Vec<u8>, Error> {
    let mut bytes = vec![0; client.size_bytes() as usize];
    client.read(0, &mut bytes).map(|()| bytes)
}

#[test]
fn an_export_of_a_snapshot_keeps_its_bytes_and_size_and_refuses_changes() {
    let (cluster, old) = with_snapshot();
    cluster.command("volume grow --size 2MiB").succeeds();
    let mut client = Client::open(&cluster.socket(), "vol0/old").unwrap();
    assert_eq!(client.call(Request::new(WRITE, 0, 512), &[1; 512]), EPERM);
    for kind in [TRIM, WRITE_ZEROES] {
        assert_eq!(client.call(Request::new(kind, 0, 512), &[]), EPERM);
    }
    assert_eq!(client.call(Request::new(READ, MIB, 512), &[]), EINVAL);
    client.flush();
    assert_same_bytes(&client.read(0, MIB), &old, "the snapshot");
    assert_eq!(cluster.client().read(0, 512), old[..512]);
    for (export, cause) in [
        ("vol0/new", "no snapshot named \"new\""),
        ("vol0/", "no snapshot named \"\""),
        ("vol0/old/x", "no snapshot named \"old/x\""),
        ("vol1/old", "no volume named \"vol1\""),
        ("/old", "no volume named \"\""),
    ] {
        assert_contains(&Client::open(&cluster.socket(), export).err().unwrap().to_string(), cause);
    }
}

#[test]
fn a_deleted_snapshot_gives_errors_though_its_name_is_used_again() {
    let (mut cluster, _) = with_snapshot();
    let mut nbd = Client::open(&cluster.socket(), "vol0/old").unwrap();
    let by_name = options(&[&cluster.native()]).volume("vol0/old");
    let mut native = retry_within(|| by_name.connect_blocking());
    for words in ["snapshot delete old", "volume grow --size 2MiB", "snapshot create old"] {
        cluster.command(words).succeeds();
    }
    assert_eq!(nbd.call(Request::new(READ, 0, 512), &[]), EIO);
    assert_eq!(read_all(&mut native), Err(Error::NoSnapshot));
    cluster.relay.kill();
    cluster.restart_relay();
    assert_eq!((read_all(&mut native), native.size_bytes()), (Err(Error::NoSnapshot), MIB as u64));
    let new = read_all(&mut retry_within(|| by_name.connect_blocking())).unwrap();
    assert_same_bytes(&new, &cluster.client().read(0, 2 * MIB), "the new snapshot");
}

#[test]
fn a_native_client_keeps_its_snapshot_through_a_takeover() {
    let (mut cluster, old) = with_snapshot();
    let second = format!("shm:{}", cluster.scratch.path("second/native.sock"));
    let mut client = retry_within(|| {
        options(&[&cluster.native(), &second]).volume("vol0/old").connect_blocking()
    });
    assert!(client.is_read_only());
    assert_eq!(client.write(0, &[1; 512]), Err(Error::ReadOnly));
    assert_eq!(client.zero(0, 512), Err(Error::ReadOnly));
    assert_eq!(client.flush(), Ok(()));
    cluster.relay.kill();
    let successor = cluster.spawn_relay("second", &["--takeover"]);
    successor.ready_line();
    assert_same_bytes(&read_all(&mut client).unwrap(), &old, "the snapshot");
    assert!(!retry_within(|| options(&[&second]).connect_blocking()).is_read_only());
    let refusal = until("an answer", || match options(&[&second]).volume("vol0/new").connect() {
        Err(Error::Unreachable { .. }) => None,
        outcome => Some(outcome.unwrap_err()),
    });
    assert!(matches!(refusal, Error::Refused { .. }), "{refusal}");
    assert_contains(&refusal.to_string(), "no snapshot named \"new\"");
}

#[test]
fn a_snapshot_s_readers_neither_hinder_a_rollback_nor_are_closed_by_it() {
    let (cluster, old) = with_snapshot();
    cluster.command("snapshot create new").succeeds();
    let mut reader = Client::open(&cluster.socket(), "vol0/new").unwrap();
    let new = reader.read(0, MIB);
    until("the other clients to leave", || {
        (cluster.volume()["clients"].as_array()?.len() == 1).then_some(())
    });
    cluster.command("snapshot rollback old").succeeds();
    assert_same_bytes(&reader.read(0, MIB), &new, "the newer snapshot");
    assert_same_bytes(&cluster.client().read(0, MIB), &old, "the volume");
}

#[test]
fn a_native_client_that_was_away_during_a_rollback_writes_no_more() {
    let (mut cluster, old) = with_snapshot();
    let options = options(&[&cluster.native()]).reconnect_timeout(Duration::from_secs(2));
    let mut client = retry_within(|| options.connect_blocking());
    // It knows only the first relay's address.
    cluster.relay.kill();
    let mut second = cluster.spawn_relay("second", &["--takeover"]);
    second.ready_line();
    command_in(&cluster.scratch.path("second"), "snapshot rollback old").succeeds();
    second.stop();
    cluster.relay = cluster.spawn_relay("relay", &["--takeover"]);
    cluster.relay.ready_line();
    until("its refusal", || {
        assert!(client.write(0, &[1; 512]).is_err());
        cluster.relay.log().contains("has been rolled back, and no longer").then_some(())
    });
    assert_same_bytes(&cluster.client().read(0, MIB), &old[..MIB], "the volume");
}

#[test]
fn nbdinfo_lists_the_snapshots_and_maps_what_differs_between_any_two() {
    if !have(&["nbdinfo"]) {
        return;
    }
    // One reply covers 64 MiB, and the second write crosses that line.
    let cluster = Cluster::start(Fabric::Shm, "80MiB");
    let (mut client, edge) = (cluster.client(), 64 * MIB - 4096);
    client.write(CHUNK, &[1; 512]);
    cluster.command("snapshot create a").succeeds();
    client.write(edge + 512, &[2; 4096]);
    cluster.command("snapshot create b").succeeds();
    assert_eq!(client.call(Request::new(TRIM, CHUNK, 512), &[]), 0);
    cluster.command("snapshot create c").succeeds();
    client.write(80 * MIB - 512, &[3; 512]);

    let listing: Value = run("nbdinfo", &["--list", "--json", &uri(&cluster, "")]).parse().unwrap();
    let exports = listing["exports"].as_array().unwrap();
    assert_eq!(exports.len(), 4);
    let contexts =
        ["base:allocation", "qemu:dirty-bitmap:a", "qemu:dirty-bitmap:b", "qemu:dirty-bitmap:c"];
    for (export, (name, count)) in
        exports.iter().zip([("vol0", 4), ("vol0/a", 1), ("vol0/b", 2), ("vol0/c", 3)])
    {
        assert_eq!(export["export-name"], name);
        assert_eq!(export["is_read_only"], name != "vol0");
        assert_eq!(export["contexts"], Value::from(&contexts[..count]));
    }

    let dirty = |export, older| extents(&cluster, export, &format!("qemu:dirty-bitmap:{older}"), 1);
    let (trimmed, written, last) = ((CHUNK, 4096), (edge, 8192), (80 * MIB - 4096, 4096));
    assert_eq!(dirty("vol0/b", "a"), [written]);
    assert_eq!(dirty("vol0/c", "b"), [trimmed]);
    assert_eq!(dirty("vol0", "b"), [trimmed, last]);
    assert_eq!(dirty("vol0/c", "a"), [trimmed, written]);
    cluster.command("snapshot delete b").succeeds();
    assert_eq!(dirty("vol0/c", "a"), [trimmed, written]);

    // A map may call zeros data, but never the reverse.
    let data = extents(&cluster, "vol0/a", "base:allocation", 0);
    assert_eq!(data[0], (CHUNK, CHUNK));
    assert!(data.iter().map(|extent| extent.1).sum::<usize>() < MIB, "{data:?}");
}

#[test]
fn a_trim_waits_for_room_on_the_device_to_keep_its_blocks_and_then_frees_them() {
    with_loop_devices(|| {
        let mounts = [32 * MIB; 3].map(Mount::tmpfs);
        let mut cluster = Cluster::with_store(scratch_on(&mounts), "mmap", 3, 4 * MIB);
        let (host, old) = (nvme::serve(&mut cluster, ""), noise(1, 4 * MIB));
        let (mut nbd, (_controller, mut queue)) = (cluster.client(), host.attach());
        nbd.write(0, &old);
        cluster.command("snapshot create old").succeeds();
        cluster.await_caught_up(&mut nbd);
        let ballast = mounts.each_ref().map(|mount| format!("{}/ballast", mount.path));
        ballast.iter().for_each(|path| _ = fs::write(path, vec![1; 32 * MIB]).unwrap_err());
        until("full disks", || (cluster.volume()["full"] == true).then_some(()));

        nbd.send(Request { cookie: 1, ..Request::new(TRIM, 0, MIB) }, &[]).unwrap();
        let deallocation = queue.submit(Command::deallocate(&[(MIB, MIB)]));
        assert_eq!(nbd.read(3 * MIB, 512), old[3 * MIB..][..512]);
        assert_eq!(queue.read(3 * MIB, 512), old[3 * MIB..][..512]);
        assert!(!nbd.has_input() && !queue.has_input());

        ballast.iter().for_each(|path| fs::remove_file(path).unwrap());
        assert_eq!(nbd.reply().unwrap(), (1, 0));
        let answer = queue.answer().unwrap();
        assert_eq!((answer.id, answer.status), (deallocation, 0));
        let image = fs::File::open(cluster.file(0, "img")).unwrap();
        until("holes", || (seek(&image, SeekFrom::Data(0)) == Ok(2 * MIB as u64)).then_some(()));
        let mut reader = Client::open(&cluster.socket(), "vol0/old").unwrap();
        assert_same_bytes(&reader.read(0, 4 * MIB), &old, "the snapshot");
    });
}

#[test]
fn clients_of_a_mirror_s_copy_cannot_write_and_never_see_a_second_moment() {
    let (scratches, address) = ([(); 2].map(|()| Scratch::in_memory()), unused_host());
    let (secret, address) = (scratches[0].write("secret", SECRET), format!("tcp:{address}:7700"));
    let flags = ["--size", "1MiB", "--secret-file", &secret];
    let (_near, mut source) = up(&scratches[0], &flags);
    let (far, host, _) =
        nvme::up(&scratches[1], &[&flags[..], &["--mirror-listen", &address]].concat());
    let (host, socket) = (host.to(&volume_nqn("copy")), scratches[1].path("up/nbd.sock"));
    let order =
        |site: usize, words: &str| command_in(&scratches[site].path("up"), words).succeeds();
    let native =
        || retry_within(|| options(&[&far.address("native")]).volume("copy").connect_blocking());
    let mut send = |byte: u8| {
        source.write(0, &[byte; 512]);
        order(0, "mirror sync");
    };
    order(0, &format!("mirror add --to {address} --as copy --max-lag 1h"));
    send(1);

    let (mut nbd, mut early, (mut controller, mut queue)) =
        (Client::open(&socket, "copy").unwrap(), native(), host.attach());
    let first = controller.identify(0, 1);
    assert_eq!(first[99], 1, "NSATTR");
    assert_eq!(queue.read(0, 512), [1; 512]);
    for change in [Command::write(0, &[9; 512]), Command::deallocate(&[(0, 512)])] {
        assert_eq!(queue.status_of(change), WRITE_PROTECTED);
    }
    assert_eq!(nbd.call(Request::new(WRITE, 0, 512), &[9; 512]), EPERM);
    assert_eq!(early.write(0, &[9; 512]), Err(Error::ReadOnly));

    send(2);
    assert_eq!(nbd.read(0, 512), [1; 512]);
    assert_eq!(read_all(&mut early).unwrap()[0], 1);
    assert_eq!(read_all(&mut native()).unwrap()[0], 2);
    // The mirror spares no snapshot for an NVMe host.
    drop((nbd, early));
    until("the other clients to leave", || {
        let clients = status(&scratches[1].path("up"))["volumes"][1]["clients"].take();
        clients.as_array()?.iter().all(|client| client["protocol"] == "nvme").then_some(())
    });
    send(3);
    queue.assert_closed();
    let (mut controller, mut queue) = host.attach();
    assert_ne!(controller.identify(0, 1)[104..120], first[104..120], "NGUID");
    assert_eq!(queue.read(0, 512), [3; 512]);

    order(1, "mirror promote --volume copy");
    let (mut controller, mut writable) = host.named("other").attach();
    assert_eq!(controller.identify(0, 1)[99], 0);
    writable.write(0, &[4; 512]);
    assert_eq!(queue.read(0, 512), [3; 512]);
}
