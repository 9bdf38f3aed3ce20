//! What an idle image costs, and what guards it while its files are closed.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::FileExt;

use rustix::process::{Resource, Rlimit, getrlimit, prlimit};

use crate::support::cluster::{Cluster, await_all_current, up};
use crate::support::damage::STORES;
use crate::support::model::{BLOCK, CHUNK};
use crate::support::nbd::{Client, Request, WRITE};
use crate::support::process::{Process, command_in};
use crate::support::scratch::Scratch;
use crate::support::{MIB, assert_same_bytes, noise, until};

/// How many descriptors the process has for the files of its copies.
fn open_files(process: &Process) -> usize {
    let descriptors = fs::read_dir(process.proc_path("fd")).unwrap().flatten();
    let endings = ["img", "meta", "sums", "redo"];
    let targets = descriptors.flat_map(|descriptor| fs::read_link(descriptor.path()));
    targets
        .filter(|it| it.extension().is_some_and(|own| endings.iter().any(|it| *it == own)))
        .count()
}

fn await_closed(process: &Process) {
    until("its files to be closed", || (open_files(process) == 0).then_some(()));
}

fn limit_descriptors(process: &Process, count: u64) {
    let limit = Rlimit { current: Some(count), ..getrlimit(Resource::Nofile) };
    prlimit(Some(process.pid()), Resource::Nofile, limit).unwrap();
}

#[test]
fn an_idle_replica_closes_its_files_and_goes_on_as_if_it_had_not() {
    for (store, scratch) in STORES {
        let mut cluster = Cluster::with_store(scratch(), store, 1, 8 * MIB);
        let mut model = cluster.fill(8 * MIB);
        let upheavals = cluster.upheavals();
        await_closed(&cluster.replicas[0]);
        let lock = File::open(cluster.file(0, "img")).unwrap().try_lock();
        assert!(matches!(lock, Err(TryLockError::WouldBlock)));
        model.write(512, BLOCK);
        model.assert_reads_all();
        await_closed(&cluster.replicas[0]);
        assert_eq!(cluster.upheavals(), upheavals);

        cluster.replicas[0].kill();
        cluster.await_replica(0, "down");
        cluster.respawn_replica(0, &["--store", store]);
        cluster.await_all_current();
        model.assert_reads_all();
        let events = cluster.command("events").succeeds();
        assert!(!events.contains("check-needed") && !events.contains("power-loss"), "{events}");
        await_closed(&cluster.replicas[0]);
        cluster.stop_and_expect(&model);
    }
}

#[test]
fn a_closed_image_that_is_written_is_mended_and_one_that_is_replaced_is_left_alone() {
    let mut cluster = Cluster::with_store(Scratch::on_disk(), "auto", 3, MIB);
    let mut model = cluster.fill(MIB);
    let (path, aside) = (cluster.file(0, "img"), cluster.scratch.path("aside"));
    await_closed(&cluster.replicas[0]);
    let writer = File::options().write(true).open(&path).unwrap();
    writer.write_all_at(&[!model.content[CHUNK]], CHUNK as u64).unwrap();
    until("the mend", || (cluster.image(0) == model.content).then_some(()));
    until("health", || cluster.is_healthy().then_some(()));

    await_closed(&cluster.replicas[0]);
    fs::rename(&path, &aside).unwrap();
    fs::copy(&aside, &path).unwrap();
    let copied = model.content.clone();
    model.write(0, CHUNK);
    cluster.replicas[0].await_log("vol0.img: it has been removed or replaced");
    until("the alarm", || (!cluster.is_healthy()).then_some(()));
    assert_same_bytes(&fs::read(&path).unwrap(), &copied, "the file in the image's place");
    fs::rename(&aside, &path).unwrap();
    cluster.await_all_current();
    cluster.stop_and_expect(&model);
}

#[test]
fn the_only_replica_loses_nothing_while_it_has_no_descriptor_to_open_its_files() {
    for (store, scratch) in STORES {
        let mut cluster = Cluster::with_store(scratch(), store, 1, 32 * MIB);
        let mut model = cluster.fill(32 * MIB);
        await_closed(&cluster.replicas[0]);
        limit_descriptors(&cluster.replicas[0], 3);
        let mut writer = cluster.client();
        model.content[512..1024].fill(7);
        writer.send(Request::new(WRITE, 512, 512), &[7; 512]).unwrap();
        cluster.replicas[0].await_log("cannot open its files again");
        limit_descriptors(&cluster.replicas[0], 1000);
        assert_eq!(writer.reply().unwrap(), (0, 0));
        model.assert_reads_all();
        cluster.stop_and_expect(&model);
    }
}

#[test]
fn images_take_turns_with_few_descriptors_and_give_back_their_memory() {
    const VOLUMES: usize = 40;
    for scratch in [Scratch::in_memory(), Scratch::on_disk()] {
        let (dir, socket) = (scratch.path("up"), scratch.path("up/nbd.sock"));
        let (mut tercet, _) = up(&scratch, &["--size=1MiB", "--replicas=1", "--durability=flush"]);
        // That allows 20 images at once.
        limit_descriptors(&tercet, 200);
        let open = |index: usize| Client::open(&socket, &format!("v{index}")).unwrap();
        for index in 0..VOLUMES {
            command_in(&dir, &format!("volume create v{index} --size 4MiB")).succeeds();
            open(index).write(0, &noise(index as u64, 4 * MIB));
        }
        await_all_current(&dir);
        for index in 0..VOLUMES {
            assert_same_bytes(
                &open(index).read(0, MIB),
                &noise(index as u64, 4 * MIB)[..MIB],
                "it",
            );
        }
        assert!(!tercet.log().contains("Too many open files"), "{}", tercet.log());
        await_closed(&tercet);
        until("the images' pages to leave the process", || {
            let maps = fs::read_to_string(tercet.proc_path("smaps")).unwrap();
            let mut images = maps.split(".img\n").skip(1).peekable();
            assert!(images.peek().is_some());
            let is_released =
                |map: &str| map.split("Rss:").nth(1).unwrap().trim_start().starts_with("0 ");
            images.all(is_released).then_some(())
        });
        let events = command_in(&dir, "events").succeeds();
        assert!(!events.contains("check-needed"), "{events}");
        tercet.stop();
    }
}
