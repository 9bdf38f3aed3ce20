//! Replicas on block devices.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};

use serde_json::Value;

use crate::support::loop_device::{Loop, with_loop_devices};
use crate::support::nbd::{Client, NO_HOLE, Request, TRIM, WRITE_ZEROES};
use crate::support::process::{Process, SHARED_HOST, TERCET};
use crate::support::scratch::Scratch;
use crate::support::tools::run;
use crate::support::{MIB, assert_contains, assert_same_bytes, noise, until};

fn spawn_replica(scratch: &Scratch, dir: &str, flags: &[&str]) -> Process {
    let listen = format!("shm:{}", scratch.path(&format!("{dir}.sock")));
    let role = ["replica", "--dir", &scratch.path(dir), "--listen", &listen];
    Process::spawn(&[&role, flags, &SHARED_HOST].concat())
}

fn spawn_relay(scratch: &Scratch, size: &str) -> Process {
    let replica = format!("shm:{}", scratch.path("a.sock"));
    let role = ["relay", "--dir", &scratch.path("relay"), "--replica", &replica, "--size", size];
    Process::spawn(&[&role[..], &SHARED_HOST].concat())
}

/// A replica in the directory `a`, its relay, and a client.
fn serve(scratch: &Scratch, size: &str, flags: &[&str]) -> (Process, Process, Client) {
    let replica = spawn_replica(scratch, "a", flags);
    replica.ready_line();
    let relay = spawn_relay(scratch, size);
    relay.ready_line();
    (replica, relay, Client::connect(&scratch.path("relay/nbd.sock")))
}

#[track_caller]
fn assert_refused(scratch: &Scratch, dir: &str, flags: &[&str], message: &str) {
    let mut replica = spawn_replica(scratch, dir, flags);
    assert_eq!(replica.exit_status().code(), Some(1));
    assert_contains(&replica.log(), message);
}

fn inspect(scratch: &Scratch) -> Value {
    let text = run(TERCET, &["inspect", "--dir", &scratch.path("a"), "--json"]);
    serde_json::from_str::<Value>(&text).unwrap()["volumes"][0]["copies"][0].take()
}

#[test]
fn a_device_of_either_sector_size_holds_a_raw_image_that_fills_it() {
    with_loop_devices(|| {
        for (sector_bytes, store) in [("512", "auto"), ("4096", "auto"), ("4096", "threads")] {
            let disks = Scratch::in_memory();
            let device = Loop::new(&disks, "disk", &noise(1, 2 * MIB), sector_bytes);
            let scratch = Scratch::in_memory();
            let flags = ["--device", &device.path, "--store", store, "--overwrite-devices"];
            let (mut replica, relay, mut client) = serve(&scratch, "2MiB", &flags);
            let log = replica.log();
            assert_eq!(
                log.contains("O_DIRECT and") || log.contains("O_DIRECT;"),
                log.contains("store uring")
            );
            let mut image = vec![0; 2 * MIB];
            assert_same_bytes(&client.read(0, 2 * MIB), &image, "a new volume");
            image[MIB - 512..].copy_from_slice(&noise(2, MIB + 512));
            client.write(MIB - 512, &image[MIB - 512..]);
            for (kind, flags, offset, length) in [
                (TRIM, 0, MIB + 512, 200 << 10),
                (WRITE_ZEROES, NO_HOLE, 3 * MIB / 2 - 512, 9 << 10),
                (WRITE_ZEROES, 0, 2 * MIB - 1024, 512),
            ] {
                let request = Request { flags, ..Request::new(kind, offset, length) };
                assert_eq!(client.call(request, &[]), 0);
                image[offset..][..length].fill(0);
            }
            replica.kill();
            drop(relay);

            // The flag is still there, and must not erase the replica.
            let (mut replica, mut relay, mut client) = serve(&scratch, "2MiB", &flags);
            assert_same_bytes(&client.read(0, 2 * MIB), &image, "the volume");
            relay.stop();
            replica.stop();
            assert_same_bytes(&device.content(), &image, "the device");
            let other = format!("vol1={}", device.path);
            let flags = ["--device", &other, "--overwrite-devices"];
            assert_refused(&scratch, "a", &flags, "this directory's replica of \"vol0\"");
        }
    });
}

#[test]
fn a_device_that_is_not_free_is_left_alone() {
    with_loop_devices(|| {
        let (disks, mut content) = (Scratch::in_memory(), vec![0; 2 * MIB]);
        let blank = Loop::new(&disks, "blank", &content, "512");
        content[MIB + 5] = 1;
        let used = Loop::new(&disks, "used", &content, "512");
        let scratch = Scratch::in_memory();
        assert_refused(&scratch, "a", &["--device", &used.path], "data, first at byte 1048581");
        assert_refused(&scratch, "a", &["--device", &used.backing], "not a block device");
        assert_refused(&scratch, "a", &["--device", &blank.path, "--store", "mmap"], "mmap");

        let mut replica = spawn_replica(&scratch, "a", &["--device", &blank.path]);
        replica.ready_line();
        spawn_relay(&scratch, "3MiB").await_log("is too small");
        replica.stop();
        let (mut replica, mut relay, mut client) =
            serve(&scratch, "1MiB", &["--device", &blank.path]);
        client.write(0, &[3; 512]);
        let by_force = ["--device", &blank.path, "--overwrite-devices"];
        assert_refused(&scratch, "b", &by_force, "it is in use");
        relay.stop();
        replica.stop();
        assert_refused(&scratch, "b", &by_force, &scratch.path("a/vol0.meta"));
        assert_eq!(blank.content()[..512], [3; 512]);

        // The name now leads to another disk, and then to the right one after it was wiped.
        let wrong = ["--device", &used.path, "--overwrite-devices"];
        assert_refused(&scratch, "a", &wrong, "but the replica is on");
        assert_same_bytes(&used.content(), &content, "the other disk");
        let device = File::options().write(true).open(&blank.path).unwrap();
        device.write_all_at(&vec![0; 2 * MIB], 0).unwrap();
        assert_refused(&scratch, "a", &by_force, "lacks the replica's label");
    });
}

#[test]
fn a_device_that_was_detached_counts_as_having_lost_power() {
    with_loop_devices(|| {
        let disks = Scratch::in_memory();
        let first = Loop::new(&disks, "disk", &vec![0; 2 * MIB], "512");
        let scratch = Scratch::in_memory();
        let (mut replica, relay, mut client) = serve(&scratch, "1MiB", &["--device", &first.path]);
        client.write(0, &[3; 512]);
        client.flush();
        let copy = until("no sync to run", || {
            Some(inspect(&scratch)).filter(|copy| copy["intact"] == true)
        });
        assert_eq!(copy["device"], first.path);
        replica.kill();
        drop(relay);

        // Its note would be left behind, since the device may come back under another name.
        let note = fs::read_dir("/dev/shm").unwrap().flatten().map(|entry| entry.path());
        let id = copy["replica_id"].as_str().unwrap();
        let note = note.filter(|path| path.to_string_lossy().contains(id)).last().unwrap();
        let backing = first.backing.clone();
        drop(first);
        let second = Loop::attach(backing, "512");
        let mut replica = spawn_replica(&scratch, "a", &["--device", &second.path]);
        replica.ready_line();
        replica.stop();
        assert_eq!(inspect(&scratch)["intact"], false);
        _ = fs::remove_file(note);

        // The directory alone is enough to find the device again.
        let (mut replica, mut relay, mut client) = serve(&scratch, "1MiB", &[]);
        assert_eq!(client.read(0, 512), [3; 512]);
        relay.stop();
        replica.stop();
        // While the device is still this test's.
        drop(scratch);
    });
}

/// Where a device cannot punch, zeros are written, and `mkfs` would write the whole of it.
#[test]
fn a_trim_of_what_is_zeros_already_does_not_reach_the_device() {
    with_loop_devices(|| {
        let (scratch, disks) = (Scratch::in_memory(), Scratch::in_memory());
        let device = Loop::new(&disks, "disk", &vec![0; 4 * MIB], "512");
        let (_replica, _relay, mut client) = serve(&scratch, "2MiB", &["--device", &device.path]);
        let allocated = || fs::metadata(&device.backing).unwrap().blocks();
        let before = allocated();
        assert_eq!(client.call(Request::new(TRIM, 0, MIB), &[]), 0);
        assert_eq!(allocated(), before);
        client.write(0, &[1; 512]);
        assert_eq!(client.call(Request::new(TRIM, 0, MIB), &[]), 0);
        assert!(allocated() < before);
    });
}
