//! Images and checksum files that other programs change.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::time::{Duration, SystemTime};

use rustix::fs::{FallocateFlags, fallocate};

use crate::scrub::rot;
use crate::support::cluster::Cluster;
use crate::support::damage::STORES;
use crate::support::load::{Load, OnClose};
use crate::support::loop_device::{Loop, with_loop_devices};
use crate::support::model::{BLOCK, CHUNK, Model};
use crate::support::nbd::Client;
use crate::support::scratch::{Scratch, remove_notes};
use crate::support::{MIB, gate_or_soak, noise, until};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Harm {
    Truncated,
    Overwritten,
    Restored,
    Erased,
    Removed,
}

const HARMS: [Harm; 5] =
    [Harm::Truncated, Harm::Overwritten, Harm::Restored, Harm::Erased, Harm::Removed];

impl Harm {
    /// `older` is what the file held before the last writes.
    fn befall(self, path: &str, older: &[u8]) {
        let file = File::options().write(true).open(path).unwrap();
        let length = file.metadata().unwrap().len();
        match self {
            Self::Truncated => file.set_len(100).unwrap(),
            Self::Overwritten => file.write_all_at(&noise(99, length as usize), 0).unwrap(),
            Self::Restored => fs::write(path, older).unwrap(),
            Self::Erased => {
                let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                fallocate(&file, punch, 0, length).unwrap();
            }
            Self::Removed => fs::remove_file(path).unwrap(),
        }
        file.sync_all().unwrap();
    }
}

/// A cluster whose data has been written twice, and what replica 0's file held in between. All
/// checksums are saved.
fn start(scratch: Scratch, store: &str, count: usize, ending: &str) -> (Cluster, Model, Vec<u8>) {
    let (mut cluster, flags) =
        (Cluster::with_store(scratch, store, count, MIB), ["--store", store]);
    let mut model = cluster.fill(MIB / 2);
    cluster.stop_all();
    let older = fs::read(cluster.file(0, ending)).unwrap();
    cluster.start_all(&mut model, &flags);
    cluster.await_all_current();
    model.write(0, MIB - CHUNK);
    cluster.settle(&mut model);
    cluster.stop_all();
    cluster.start_all(&mut model, &flags);
    cluster.await_all_current();
    (cluster, model, older)
}

fn is_right(cluster: &Cluster, model: &Model) -> bool {
    fs::read(cluster.file(0, "img")).is_ok_and(|image| image == model.content)
}

/// Starts replica 0. False if it refuses its image, which it must then name.
fn reopens(cluster: &mut Cluster) -> bool {
    cluster.respawn_replica(0, &[]);
    let replica = &cluster.replicas[0];
    until("the replica to open its image or refuse it", || {
        let log = replica.log();
        let is_open = log.contains("vol0.img: store ");
        (is_open
            || log.contains("vol0.img: it has")
            || log.contains("vol0.img: the image is missing"))
        .then_some(is_open)
    })
}

#[test]
fn a_running_replica_whose_image_is_changed_gives_no_wrong_byte_and_is_mended() {
    for (store, scratch) in STORES {
        let (mut cluster, mut model, older) = start(scratch(), store, 3, "img");
        for harm in HARMS {
            println!("{store}: {harm:?}");
            harm.befall(&cluster.file(0, "img"), &older);
            // Nothing reads the volume yet.
            until("the alarm", || {
                (!cluster.is_healthy() || is_right(&cluster, &model)).then_some(())
            });
            model.write(BLOCK, BLOCK);
            model.assert_reads_all();
            if harm != Harm::Removed {
                cluster.await_verified("--repair");
                assert!(is_right(&cluster, &model));
                until("health", || cluster.is_healthy().then_some(()));
            }
        }
        assert!(!cluster.is_healthy());
        // It has died of no signal.
        cluster.replicas[0].signal(rustix::process::Signal::TERM);
        assert!(cluster.replicas[0].exit_status().code().is_some());
    }
}

#[test]
fn a_stopped_replica_whose_image_is_changed_gives_no_wrong_byte_and_is_not_healthy() {
    for is_killed in [false, true] {
        let (mut cluster, mut model, older) = start(Scratch::in_memory(), "auto", 3, "img");
        for harm in
            [Harm::Overwritten, Harm::Restored, Harm::Erased, Harm::Truncated, Harm::Removed]
        {
            println!("{harm:?}, killed: {is_killed}");
            let replica = &mut cluster.replicas[0];
            if is_killed || harm == Harm::Removed {
                replica.kill()
            } else {
                replica.stop()
            }
            cluster.await_replica(0, "down");
            harm.befall(&cluster.file(0, "img"), &older);
            let is_open = reopens(&mut cluster);
            if is_open {
                cluster.await_all_current();
            }
            assert!(!cluster.is_healthy() || is_right(&cluster, &model));
            model.assert_reads_all();
            if is_open {
                cluster.await_verified("--repair");
                assert!(is_right(&cluster, &model));
            }
        }
    }
}

#[test]
fn one_byte_is_noticed_while_its_writer_keeps_the_image_open_and_after_a_kill() {
    for (store, scratch) in STORES {
        let (mut cluster, model, _) = start(scratch(), store, 3, "img");
        let file = File::options().write(true).open(cluster.file(0, "img")).unwrap();
        for is_killed in [false, true] {
            println!("{store}, killed: {is_killed}");
            until("health", || cluster.is_healthy().then_some(()));
            if is_killed {
                cluster.replicas[0].kill();
                cluster.await_replica(0, "down");
            }
            // The sample that a start reads leaves this chunk out.
            let offset = CHUNK + 7;
            file.write_all_at(&[!model.content[offset]], offset as u64).unwrap();
            if is_killed {
                cluster.respawn_replica(0, &["--store", store]);
            }
            until("the mend", || is_right(&cluster, &model).then_some(()));
        }
    }
}

#[test]
fn a_replicas_own_writes_and_growth_raise_no_alarm_even_across_a_kill() {
    for (store, scratch) in STORES {
        let mut cluster = Cluster::with_store(scratch(), store, 3, MIB);
        let crash = |cluster: &mut Cluster| {
            cluster.replicas[0].kill();
            cluster.await_replica(0, "down");
            cluster.respawn_replica(0, &["--store", store]);
            cluster.await_all_current();
        };
        let load = Load::start(&cluster.socket(), MIB, OnClose::Fail);
        load.await_answers(200);
        crash(&mut cluster);
        load.finish();
        crash(&mut cluster);
        cluster.command("volume grow --size 2MiB").succeeds();
        crash(&mut cluster);
        assert!(cluster.is_healthy());
        let events = cluster.command("events").succeeds();
        assert!(!events.contains("check-needed"), "{events}");
    }
}

#[test]
fn one_byte_is_noticed_after_a_power_loss() {
    for was_writing in [false, true] {
        let mut cluster = Cluster::with_store(Scratch::in_memory(), "auto", 3, 8 * MIB);
        let mut model = cluster.fill(8 * MIB);
        if !was_writing {
            cluster.replicas[2].stop();
            cluster.await_replica(2, "down");
            cluster.restart_replica(2);
            cluster.await_all_current();
        }
        cluster.replicas[2].kill();
        cluster.await_replica(2, "down");
        remove_notes(cluster.scratch.path("replica-2").as_ref());
        // A block that the start does not sample, changed as late as a reboot would make it.
        let later = Duration::from_secs(if was_writing { 60 } else { 1 });
        rot(&cluster.scratch.path("replica-2"), 3 * CHUNK)
            .set_modified(SystemTime::now() + later)
            .unwrap();
        cluster.restart_replica(2);
        until("the replica to be called changed", || {
            cluster.command("events").succeeds().contains("check-needed").then_some(())
        });
        until("health", || cluster.is_healthy().then_some(()));
        model.assert_reads_all();
        cluster.stop_and_expect(&model);
    }
}

#[test]
fn a_mapped_image_that_is_cut_under_load_is_mended_unasked() {
    let mut cluster = Cluster::with_store(Scratch::in_memory(), "mmap", 3, MIB);
    let load = Load::start(&cluster.socket(), MIB, OnClose::Fail);
    for harm in [Harm::Truncated, Harm::Erased].repeat(gate_or_soak(5, 100)) {
        load.await_answers(200);
        harm.befall(&cluster.file(0, "img"), &[]);
    }
    let history = load.finish();
    until("the mend", || (cluster.image(0) == cluster.image(1)).then_some(()));
    until("health", || cluster.is_healthy().then_some(()));
    history.check_acknowledged(&cluster.stop_and_compare());
}

#[test]
fn an_image_that_is_changed_after_a_crash_of_all_overwrites_no_other() {
    let (mut cluster, mut model, older) = start(Scratch::in_memory(), "auto", 3, "img");
    for harm in [Harm::Overwritten, Harm::Restored, Harm::Erased] {
        for victim in 0..3 {
            println!("{harm:?}, replica {victim}");
            model.write(0, MIB / 2);
            cluster.settle(&mut model);
            cluster.kill_all();
            harm.befall(&cluster.file(victim, "img"), &older);
            cluster.start_all(&mut model, &[]);
            model.assert_reads_all();
            cluster.await_verified("--repair");
        }
    }
    cluster.stop_and_expect(&model);
}

#[test]
fn an_image_that_is_changed_after_a_crash_does_not_overwrite_the_only_other() {
    for harm in [Harm::Overwritten, Harm::Restored, Harm::Erased] {
        for victim in 0..2 {
            println!("{harm:?}, replica {victim}");
            let (mut cluster, mut model, _) = start(Scratch::in_memory(), "auto", 3, "img");
            let older = cluster.image(victim);
            model.write(0, MIB / 2);
            cluster.settle(&mut model);
            cluster.kill_all();
            harm.befall(&cluster.file(victim, "img"), &older);
            (0..2).for_each(|index| cluster.restart_replica(index));
            cluster.restart_relay();
            model.client = cluster.client();
            (0..MIB).step_by(CHUNK).for_each(|offset| _ = model.can_read(offset, CHUNK));
            cluster.restart_replica(2);
            cluster.await_verified("--repair");
            cluster.stop_and_expect(&model);
        }
    }
}

#[test]
fn a_device_that_is_erased_gives_errors_and_no_zeros() {
    with_loop_devices(|| {
        for is_running in [true, false] {
            // The volume fills it, so it has no label to lose.
            let disks = Scratch::in_memory();
            let device = Loop::new(&disks, "disk", &vec![0; MIB], "512");
            let flags = ["--device", &device.path];
            let mut cluster = Cluster::with_replica_flags(Scratch::in_memory(), MIB, &[&flags]);
            let mut model = cluster.fill(MIB);
            if !is_running {
                cluster.stop_all();
            }
            let eraser = File::options().write(true).open(&device.path).unwrap();
            eraser.write_all_at(&vec![0; MIB], 0).and_then(|()| eraser.sync_all()).unwrap();
            drop(eraser);
            if !is_running {
                cluster.start_all(&mut model, &flags);
            }
            until("the alarm", || (!cluster.is_healthy()).then_some(()));
            assert!((0..MIB).step_by(CHUNK).all(|offset| !model.can_read(offset, BLOCK)));
            model.write(0, MIB);
            model.assert_reads_all();
        }
    });
}

#[test]
fn the_only_image_gives_errors_and_no_wrong_byte_once_it_is_changed() {
    for (harm, is_running) in HARMS.into_iter().flat_map(|harm| [(harm, true), (harm, false)]) {
        println!("{harm:?}, running: {is_running}");
        let (mut cluster, mut model, older) = start(Scratch::in_memory(), "mmap", 1, "img");
        if !is_running {
            cluster.replicas[0].stop();
            cluster.await_replica(0, "down");
        }
        harm.befall(&cluster.file(0, "img"), &older);
        let serves = if is_running { harm != Harm::Removed } else { reopens(&mut cluster) };
        if serves {
            cluster.await_state("serving");
        }
        until("the alarm", || (!cluster.is_healthy()).then_some(()));
        if !serves {
            cluster.await_state("no-quorum");
            continue;
        }
        model.client = until("the volume", || Client::open(&cluster.socket(), "").ok());
        for offset in (0..MIB - CHUNK).step_by(CHUNK / 2) {
            assert!(!model.can_read(offset, BLOCK), "at {offset}");
        }
        assert!(!cluster.is_healthy());
        model.write(0, MIB);
        model.assert_reads_all();
        cluster.stop_and_expect(&model);
    }
}

#[test]
fn checksums_that_are_damaged_come_back_from_the_other_replicas_and_bless_no_rot() {
    for is_running in [false, true] {
        let (mut cluster, mut model, older) = start(Scratch::in_memory(), "auto", 3, "sums");
        for harm in HARMS {
            println!("{harm:?}, running: {is_running}");
            if !is_running {
                cluster.replicas[0].stop();
            }
            harm.befall(&cluster.file(0, "sums"), &older);
            cluster.platters()[0].rot(CHUNK);
            if is_running {
                if harm == Harm::Removed {
                    cluster.replicas[0].await_log("vol0.sums: it has been removed");
                }
                model.assert_reads_all();
                cluster.replicas[0].kill();
            }
            cluster.await_replica(0, "down");
            cluster.restart_replica(0);
            cluster.await_all_current();
            model.assert_reads_all();
            cluster.await_verified("--repair");
            assert!(is_right(&cluster, &model));
        }
        // Only its own checksums can vouch for the one replica that is left.
        for index in [1, 2] {
            cluster.command(&format!("member remove {}", cluster.addresses[index])).succeeds();
        }
        cluster.replicas[0].stop();
        cluster.restart_replica(0);
        model.assert_reads_all();
    }
}

#[test]
fn an_old_image_with_its_own_old_checksums_is_not_believed() {
    for count in [1, 3] {
        let mut cluster = Cluster::with_store(Scratch::in_memory(), "auto", count, MIB);
        let mut model = cluster.fill(MIB);
        cluster.stop_all();
        let paths = ["img", "sums"].map(|ending| cluster.file(0, ending));
        let older = paths.each_ref().map(|path| fs::read(path).unwrap());
        cluster.start_all(&mut model, &[]);
        cluster.await_all_current();
        model.write(CHUNK, BLOCK);
        cluster.settle(&mut model);
        cluster.stop_all();
        paths.iter().zip(older).for_each(|(path, older)| Harm::Restored.befall(path, &older));
        cluster.start_all(&mut model, &[]);
        assert_eq!(model.can_read(CHUNK, BLOCK), count == 3);
        model.assert_reads(0, CHUNK);
        model.write(CHUNK, CHUNK);
        cluster.await_verified("--repair");
        cluster.stop_and_expect(&model);
    }
}

#[test]
fn the_only_replica_blesses_no_rot_when_its_checksums_are_damaged() {
    for harm in [Harm::Truncated, Harm::Overwritten, Harm::Restored, Harm::Erased] {
        println!("{harm:?}");
        let (mut cluster, mut model, older) = start(Scratch::in_memory(), "auto", 1, "sums");
        cluster.stop_all();
        harm.befall(&cluster.file(0, "sums"), &older);
        cluster.platters()[0].rot(CHUNK);
        cluster.start_all(&mut model, &[]);
        assert!(!model.can_read(CHUNK, BLOCK));
        model.write(0, MIB);
        model.assert_reads_all();
        cluster.stop_and_expect(&model);
    }
}

#[test]
fn copies_that_agree_are_believed_when_all_have_lost_their_checksums() {
    let (mut cluster, mut model, _) = start(Scratch::in_memory(), "auto", 3, "sums");
    cluster.stop_all();
    for (index, platter) in cluster.platters().iter().enumerate() {
        fs::remove_file(cluster.file(index, "sums")).unwrap();
        platter.rot(index * BLOCK);
    }
    cluster.start_all(&mut model, &[]);
    model.assert_reads_all();
    cluster.await_verified("--repair");
    cluster.stop_and_expect(&model);
}
