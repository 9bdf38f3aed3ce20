//! Real disks and links that fail. All in the lab, because making them fail needs root.

use std::fs;
use std::process::Command;

use crate::support::cluster::{Cluster, Fabric, await_all_current, up};
use crate::support::device::Device;
use crate::support::load::{Load, OnClose};
use crate::support::nbd::{Client, Request, WRITE};
use crate::support::process::{Process, SHARED_HOST, TERCET, status};
use crate::support::scratch::Scratch;
use crate::support::tools::{have, run};
use crate::support::{MIB, assert_contains, assert_same_bytes, lab, noise, until};

fn await_replica(
    dir: &str,
    index: usize,
    holds: impl Fn(&serde_json::Value) -> bool,
) -> serde_json::Value {
    until("the replica's state", || {
        Some(status(dir)["volumes"][0]["replicas"][index].take()).filter(&holds)
    })
}

#[test]
#[ignore = "all_lab_tests_pass runs it"]
fn flushed_writes_survive_a_power_loss_everywhere() {
    if !have(&["dmsetup", "mkfs.ext4"]) {
        return;
    }
    lab::run(|| {
        // Only what tercet syncs is to reach the disks.
        fs::write("/proc/sys/vm/dirty_writeback_centisecs", "0").unwrap();
        let scratch = Scratch::in_memory();
        let devices = [0, 1, 2]
            .map(|index| Device::new(&scratch, &format!("up/replica-{index}"), "has_journal"));
        let (mut tercet, mut client) =
            up(&scratch, &["--size", "8MiB", "--store", "threads", "--durability=flush"]);
        let load = Load::start(&scratch.path("up/nbd.sock"), 4 * MIB, OnClose::Stop);
        load.await_answers(1500);
        let last = until("an unflushed write", || {
            // The load may flush it before the freeze, and then another is needed.
            let mark = noise(load.answers(), 4096);
            client.write(7 * MIB, &mark);
            tercet.freeze();
            let disks = (0..3).map(|index| scratch.read(&format!("up-replica-{index}.disk")));
            let has_landed =
                disks.into_iter().any(|disk| disk.chunks(4096).any(|block| block == mark));
            has_landed.then(|| tercet.thaw()).map_or(Some(mark), |()| None)
        });
        devices.iter().for_each(Device::cut_power);
        tercet.kill();
        let history = load.finish();
        devices.iter().for_each(Device::remount);

        let (mut tercet, mut client) = up(&scratch, &["--store", "uring"]);
        (0..3).for_each(|index| {
            _ = await_replica(&scratch.path("up"), index, |found| found["state"] == "current")
        });
        let mut image = client.read(0, 8 * MIB);
        assert_ne!(image[7 * MIB..][..4096], last, "the power loss took nothing");
        history.check(&image, |writes| writes.durable);

        // O_DIRECT leaves nothing in the cache, but the extents of new data wait in the journal.
        client.write(5 * MIB, &noise(1, MIB));
        client.flush();
        tercet.freeze();
        devices.iter().for_each(Device::cut_power);
        tercet.kill();
        devices.iter().for_each(Device::remount);
        let (mut tercet, mut client) = up(&scratch, &[]);
        (0..3).for_each(|index| {
            _ = await_replica(&scratch.path("up"), index, |found| found["state"] == "current")
        });
        image[5 * MIB..6 * MIB].copy_from_slice(&noise(1, MIB));
        assert_same_bytes(&client.read(0, 8 * MIB), &image, "the volume");
        await_all_current(&scratch.path("up"));
        tercet.stop();
        for index in 0..3 {
            assert_same_bytes(
                &scratch.read(&format!("up/replica-{index}/vol0.img")),
                &image,
                "an image",
            );
        }
    });
}

#[test]
#[ignore = "all_lab_tests_pass runs it"]
fn a_hung_or_failed_disk_goes_out_and_comes_back() {
    if !have(&["dmsetup", "mkfs.ext4"]) {
        return;
    }
    lab::run(|| {
        let scratch = Scratch::in_memory();
        // A journal that fails once makes the file system read-only until it is mounted again.
        let (device, dir) =
            (Device::new(&scratch, "up/replica-2", "^has_journal"), scratch.path("up"));
        let (mut tercet, mut client) = up(&scratch, &["--size", "32MiB"]);
        let is_current = |found: &serde_json::Value| found["state"] == "current";
        await_replica(&dir, 2, is_current);

        let hang = device.hang();
        client.write(0, &[1; 4096]);
        let found = await_replica(&dir, 2, |found| found["state"] == "stale");
        assert_contains(found["reason"].as_str().unwrap(), "its disk may be hung");
        assert!(found["oldest_write_ms"].as_u64() > Some(1000), "{found}");
        // A second later the relay has connected to it again.
        let later = found["oldest_write_ms"].as_u64().map(|age| age + 1000);
        let found = await_replica(&dir, 2, |found| found["oldest_write_ms"].as_u64() > later);
        assert_contains(found["reason"].as_str().unwrap(), "its disk may be hung");
        drop(hang);
        await_replica(&dir, 2, is_current);

        // More than the pool holds, so a hung disk that kept the buffers would stop it.
        let hang = device.hang();
        client.write(0, &noise(1, 32 * MIB));
        drop(hang);
        await_replica(&dir, 2, is_current);

        device.fail_writes();
        client.write(MIB, &noise(2, MIB));
        tercet.await_log("Input/output error");
        client.flush();
        device.mend();
        await_replica(&dir, 2, is_current);

        let hang = device.hang();
        tercet.signal(rustix::process::Signal::TERM);
        tercet.await_log("replica-2/vol0.img: still waiting for its disk");
        assert_eq!(status(&dir)["volumes"][0]["reason"], "the process is stopping");
        drop(hang);
        assert_eq!(tercet.exit_status().code(), Some(0));
        let image = |index: usize| scratch.read(&format!("up/replica-{index}/vol0.img"));
        assert_same_bytes(&image(2), &image(0), "the image");
        assert_same_bytes(&image(2)[MIB..2 * MIB], &noise(2, MIB), "the write that failed there");
    });
}

fn writes_that_fit_need_no_room_for_a_huge_page() {
    let (scratch, content) = (Scratch::in_memory(), noise(2, 3 * MIB / 4));
    let small = scratch.path("up/replica-0");
    fs::create_dir_all(&small).unwrap();
    run("mount", &["-t", "tmpfs", "-o", "size=1536k", "small", &small]);
    let (mut tercet, mut client) = up(&scratch, &["--size", "16MiB", "--replicas", "1"]);
    client.write(0, &content);
    assert_same_bytes(&client.read(0, content.len()), &content, "the volume");
    tercet.stop();
    assert!(!tercet.log().contains("No space") && !tercet.log().contains("is full"));
    run("umount", &[&small]);
}

#[test]
#[ignore = "all_lab_tests_pass runs it"]
fn a_full_disk_goes_out_and_comes_back() {
    lab::run(|| {
        writes_that_fit_need_no_room_for_a_huge_page();
        for store in ["mmap", "threads", "uring"] {
            let scratch = Scratch::in_memory();
            let (dir, content) = (scratch.path("up"), noise(1, 4 * MIB));
            let [first, second] = [1, 2].map(|index| format!("{dir}/replica-{index}"));
            for (small, size) in [(&first, "size=6m"), (&second, "size=2m")] {
                fs::create_dir_all(small).unwrap();
                run("mount", &["-t", "tmpfs", "-o", size, "small", small]);
            }
            let (mut tercet, mut client) = up(&scratch, &["--size", "16MiB", "--store", store]);
            client.write(0, &content);
            await_replica(&dir, 2, |found| {
                found["reason"].as_str().is_some_and(|why| why.contains("No space left"))
            });

            until("the image's own fault", || {
                status(&dir)["images"].to_string().contains("No space left").then_some(())
            });

            // With a second one full, a write that needs space waits. Reads go on, in the same epoch.
            let (volume, piece) = (|| status(&dir)["volumes"][0].take(), MIB / 4);
            let (epoch, mut end) = (volume()["epoch"].take(), 4 * MIB);
            let (connect, mut writers) =
                (|| Client::connect(&scratch.path("up/nbd.sock")), Vec::new());
            while volume()["full"] != true {
                let mut writer = connect();
                writer
                    .send(Request::new(WRITE, end, piece), &content[end - 4 * MIB..][..piece])
                    .unwrap();
                end += piece;
                until("an answer or a full disk", || {
                    (writer.has_input() || volume()["full"] == true).then_some(())
                });
                writers.push(writer);
            }
            client
                .send(Request::new(WRITE, end, 8 * MIB - end), &content[end - 4 * MIB..])
                .unwrap();
            assert_same_bytes(&connect().read(0, 4 * MIB), &content, store);
            assert!(!client.has_input());
            assert_eq!(volume()["epoch"], epoch);
            for small in [&first, &second] {
                run("mount", &["-o", "remount,size=64m", small]);
            }
            for writer in writers.iter_mut().chain([&mut client]) {
                assert_eq!(writer.reply().unwrap(), (0, 0), "{store}");
            }
            await_all_current(&dir);
            tercet.stop();
            for small in [&first, &second] {
                let image = fs::read(format!("{small}/vol0.img")).unwrap();
                assert_same_bytes(&image[..8 * MIB], &content.repeat(2), store);
                run("umount", &[small]);
            }
        }
    });
}

#[test]
#[ignore = "all_lab_tests_pass runs it"]
fn a_replica_behind_a_dead_link_is_noticed_and_comes_back() {
    lab::run(|| {
        let ip = |command: &str| run("ip", &command.split(' ').collect::<Vec<_>>());
        run("modprobe", &["veth"]);
        ip("netns add far");
        ip("link add near type veth peer name far netns far");
        ip("address add 198.51.100.1/24 dev near");
        ip("link set near up");
        ip("-n far address add 198.51.100.2/24 dev far");
        ip("-n far link set far up");

        let mut cluster = Cluster::start(Fabric::Tcp, "4MiB");
        cluster.relay.stop();
        cluster.replicas[2].stop();
        let (dir, secret) = (cluster.scratch.path("replica-2"), cluster.scratch.path("secret"));
        let role =
            ["replica", "--dir", &dir, "--secret-file", &secret, "--listen", "tcp:198.51.100.2:0"];
        cluster.replicas[2] = Process::of(
            Command::new("ip").args(["netns", "exec", "far", TERCET]).args(role).args(SHARED_HOST),
        );
        cluster.addresses[2] = cluster.replicas[2].address("replica");
        cluster.restart_relay();
        cluster.await_all_current();

        // Idle, so that only the missing heartbeats can tell.
        ip("-n far link set far down");
        cluster.relay.await_log("it has gone silent");
        ip("-n far link set far up");
        cluster.await_all_current();

        let load = Load::start(&cluster.socket(), 4 * MIB, OnClose::Fail);
        load.await_answers(100);
        ip("-n far link set far down");
        cluster.await_replica(2, "down");
        load.await_answers(100);
        ip("-n far link set far up");
        let history = load.finish();
        cluster.await_all_current();
        history.check_acknowledged(&Client::connect(&cluster.socket()).read(0, 4 * MIB));
        cluster.await_all_current();
        history.check_acknowledged(&cluster.stop_and_compare());
    });
}
