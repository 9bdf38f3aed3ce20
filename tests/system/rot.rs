//! Bytes that change on a replica's disk, with no error from it.

use crate::support::cluster::{Cluster, Fabric};
use crate::support::damage::{Platter, STORES};
use crate::support::golden::Golden;
use crate::support::load::{Load, OnClose};
use crate::support::loop_device::{Loop, with_loop_devices};
use crate::support::model::{BLOCK, CHUNK, Model, SECTOR};
use crate::support::native::options;
use crate::support::nbd::{NO_HOLE, Request, TRIM, WRITE_ZEROES};
use crate::support::nvme::{self, Command, code::DO_NOT_RETRY};
use crate::support::process::Process;
use crate::support::scratch::{Scratch, remove_notes};
use crate::support::{MIB, assert_same_bytes, gate_or_soak, until};

const UNRECOVERED_READ_ERROR: u16 = DO_NOT_RETRY | 0x281;

/// Three replicas of 2 MiB, of which the first half has data.
fn start() -> (Cluster, Model, Vec<Platter>) {
    let cluster = Cluster::start(Fabric::Shm, "2MiB");
    let (model, platters) = (cluster.fill(MIB), cluster.platters());
    (cluster, model, platters)
}

#[track_caller]
fn read_until_mended(model: &mut Model, platter: &Platter, offset: usize) {
    until("the mend", || {
        model.assert_reads(offset / BLOCK * BLOCK, BLOCK);
        platter.holds(&model.content).then_some(())
    });
}

fn reads_mend_each_replica(cluster: &Cluster, platters: &[Platter]) {
    let mut model = cluster.fill(MIB + BLOCK);
    let before = cluster.upheavals();
    for (index, platter) in platters.iter().enumerate() {
        // In data, and in the zeros beside it.
        for offset in [index * CHUNK + 5000, MIB + (index + 1) * BLOCK] {
            platter.rot(offset);
            read_until_mended(&mut model, platter, offset);
        }
    }
    // No replica can answer this read alone.
    platters.iter().enumerate().for_each(|(index, platter)| platter.rot(index * BLOCK));
    model.assert_reads(0, 3 * BLOCK);
    cluster.settle(&mut model);
    for index in 0..3 {
        let replica = until("the counters", || {
            Some(cluster.volume()["replicas"][index].take()).filter(|it| it["mended_blocks"] == 3)
        });
        assert!(replica["bad_reads"].as_u64() >= Some(3), "{replica}");
        assert_eq!([&replica["bad_blocks"], &replica["damaged_blocks"]], [3, 0]);
    }
    assert_eq!(cluster.upheavals(), before);
}

#[test]
fn a_read_mends_any_replica_in_any_store_and_ejects_none() {
    for (store, scratch) in STORES {
        let cluster = Cluster::with_store(scratch(), store, 3, 2 * MIB);
        reads_mend_each_replica(&cluster, &cluster.platters());
    }
}

#[test]
fn a_read_mends_a_device() {
    with_loop_devices(|| {
        let disks = Scratch::in_memory();
        let kinds = [("a", "512", "auto"), ("b", "4096", "auto"), ("c", "4096", "threads")];
        let devices =
            kinds.map(|(name, sector, _)| Loop::new(&disks, name, &vec![0; 3 * MIB], sector));
        let flags =
            [0, 1, 2].map(|index| ["--device", &devices[index].path, "--store", kinds[index].2]);
        let flags = flags.each_ref().map(|flags| &flags[..]);
        let cluster = Cluster::with_replica_flags(Scratch::in_memory(), 2 * MIB, &flags);
        let platters = devices.each_ref().map(|device| Platter::open(&device.path));
        reads_mend_each_replica(&cluster, &platters);
    });
}

#[test]
fn mends_under_load_undo_no_write() {
    for (store, scratch) in STORES {
        let mut cluster = Cluster::with_store(scratch(), store, 3, 2 * CHUNK);
        let load = Load::start(&cluster.socket(), 2 * CHUNK, OnClose::Fail);
        let (platters, mut dice) = (cluster.platters(), fastrand::Rng::with_seed(1));
        for _ in 0..gate_or_soak(40, 1000) {
            // Each block has one replica that never harms it.
            let offset = dice.usize(..2 * CHUNK);
            platters[(offset / BLOCK + dice.usize(1..3)) % 3].rot(offset);
            load.await_answers(20);
        }
        let history = load.finish();
        cluster.await_verified("--repair");
        history.check_acknowledged(&cluster.stop_and_compare());
    }
}

#[test]
fn two_copies_with_the_same_rot_do_not_outvote_the_third() {
    let (mut cluster, mut model, platters) = start();
    for good in 0..3 {
        let rot_the_others = |offset| [1, 2].map(|step| platters[(good + step) % 3].rot(offset));
        rot_the_others(good * CHUNK);
        read_until_mended(&mut model, &platters[(good + 1) % 3], good * CHUNK);
        cluster.settle(&mut model);
        rot_the_others(MIB - 1);
        cluster.await_verified("--repair");
        assert!(platters.iter().all(|platter| platter.holds(&model.content)));
    }
    cluster.stop_and_expect(&model);
}

#[test]
fn a_block_that_is_bad_everywhere_fails_alone_until_it_is_written() {
    let (mut cluster, mut model, platters) = start();
    let (before, lost) = (cluster.upheavals(), CHUNK + BLOCK..CHUNK + 2 * BLOCK);
    type Cure = fn(&mut Model, usize);
    let cures: [Cure; 4] = [
        |model, offset| model.write(offset, BLOCK),
        |model, offset| model.zero(Request::new(TRIM, offset, BLOCK)),
        |model, offset| model.write(offset - SECTOR, CHUNK),
        |model, offset| {
            for sector in (offset..offset + BLOCK).step_by(SECTOR) {
                model.assert_lost(sector..offset + BLOCK);
                model.write(sector, SECTOR);
            }
        },
    ];
    for cure in cures {
        platters.iter().for_each(|platter| platter.rot(lost.end - 1));
        model.assert_lost(lost.clone());
        until("the loss to show", || (cluster.volume()["lost_bytes"] == BLOCK).then_some(()));
        assert!(!cluster.is_healthy());
        cure(&mut model, lost.start);
        model.assert_reads_all();
        until("the loss to end", || (cluster.volume()["lost_bytes"] == 0).then_some(()));
        cluster.settle(&mut model);
    }
    assert_eq!(cluster.upheavals(), before);
    cluster.await_verified("");
    cluster.stop_and_expect(&model);
}

#[test]
fn a_lost_block_stays_lost_through_restarts_and_on_new_members() {
    let (mut cluster, mut model, platters) = start();
    platters.iter().for_each(|platter| platter.rot(2 * BLOCK - 1));
    model.write(BLOCK, SECTOR);
    let lost = BLOCK + SECTOR..2 * BLOCK;
    for end in [Cluster::kill_all, Cluster::stop_all] {
        end(&mut cluster);
        cluster.start_all(&mut model, &[]);
        cluster.await_all_current();
        model.assert_lost(lost.clone());
    }
    platters.iter().for_each(|platter| platter.rot(CHUNK));
    for index in 0..3 {
        let new = cluster.add_replica();
        cluster.command(&format!("member replace {} {new}", cluster.addresses[index])).succeeds();
    }
    assert!(!model.can_read(CHUNK, BLOCK));
    model.write(CHUNK, BLOCK);
    model.assert_lost(lost.clone());
    model.write(lost.start, lost.len());
    model.assert_reads_all();
    cluster.await_verified("");
}

#[test]
fn native_and_nvme_clients_get_their_own_error_for_a_lost_block() {
    let (mut cluster, model, platters) = start();
    let host = nvme::serve(&mut cluster, "");
    for offset in [BLOCK, 3 * CHUNK] {
        platters.iter().for_each(|platter| platter.rot(offset));
    }
    let mut native = options(&[&cluster.native()]).connect_blocking().unwrap();
    let (_controller, mut queue) = host.attach();
    for (offset, length) in [(BLOCK, SECTOR), (0, CHUNK), (0, MIB), (CHUNK, MIB)] {
        let outcome = native.read(offset as u64, &mut vec![0; length]);
        assert_eq!(outcome, Err(tercet_client::Error::BadBlock));
        assert_eq!(queue.status_of(Command::read(offset, length)), UNRECOVERED_READ_ERROR);
    }
    let mut found = [0; BLOCK];
    native.read(0, &mut found).unwrap();
    assert_same_bytes(&found, &model.content[..BLOCK], "the block before");
    assert_same_bytes(&queue.read(0, BLOCK), &found, "the block before");
}

#[test]
fn a_change_of_part_of_a_block_does_not_vouch_for_the_rest() {
    type Change = fn(&mut Model, usize);
    // Each leaves the fourth sector of the block at this offset alone.
    let changes: [Change; 5] = [
        |model, block| model.write(block, SECTOR),
        |model, block| model.write(block - 2 * BLOCK + SECTOR, 2 * BLOCK),
        |model, block| model.write(block + BLOCK - SECTOR, CHUNK),
        |model, block| model.zero(Request::new(TRIM, block + BLOCK - SECTOR, 2 * BLOCK)),
        |model, block| {
            model.zero(Request { flags: NO_HOLE, ..Request::new(WRITE_ZEROES, block, SECTOR) })
        },
    ];
    let (mut cluster, mut model, platters) = start();
    let alone = Cluster::of(1, Scratch::in_memory(), Fabric::Shm, "1MiB");
    let (mut only_model, only_platter) = (alone.fill(MIB), alone.platters().remove(0));
    for (index, change) in changes.into_iter().enumerate() {
        let block = index * CHUNK + 4 * BLOCK;
        for victims in [&platters[..1], &platters[1..2], &platters[2..], &platters[1..]] {
            victims.iter().for_each(|platter| platter.rot(block + 3 * SECTOR));
            change(&mut model, block);
            model.assert_reads(block, BLOCK);
            cluster.settle(&mut model);
        }
        only_platter.rot(block + 3 * SECTOR);
        change(&mut only_model, block);
        assert!(!only_model.can_read(block + 3 * SECTOR, SECTOR));
    }
    cluster.await_verified("");
    cluster.stop_and_expect(&model);
}

#[test]
fn two_members_mend_each_other_while_the_third_is_dead() {
    let (mut cluster, mut model, platters) = start();
    cluster.replicas[2].kill();
    cluster.await_replica(2, "down");
    let before = cluster.upheavals();
    for (index, platter) in platters[..2].iter().enumerate() {
        platter.rot(index * BLOCK);
        read_until_mended(&mut model, platter, index * BLOCK);
    }
    assert_eq!(cluster.upheavals(), before);
}

#[test]
fn a_lagging_member_supplies_a_lost_block_when_it_returns_but_never_an_older_one() {
    for end in [Process::stop, Process::kill] {
        let (mut cluster, mut model, platters) = start();
        end(&mut cluster.replicas[2]);
        cluster.await_replica(2, "down");
        // In a chunk that it has whole, in one of which it has missed another block, and one missed.
        let [kept, beside, missed] = [0, CHUNK, 2 * CHUNK];
        model.write(beside + BLOCK, BLOCK);
        model.write(missed, BLOCK);
        for offset in [kept, beside, missed] {
            platters[..2].iter().for_each(|platter| platter.rot(offset));
            assert!(!model.can_read(offset, BLOCK));
        }
        cluster.restart_replica(2);
        cluster.await_all_current();
        model.assert_lost(missed..missed + BLOCK);
        model.write(missed, BLOCK);
        cluster.settle(&mut model);
    }
}

#[test]
fn a_repair_takes_each_block_from_a_member_that_has_it_whole() {
    let (mut cluster, mut model, platters) = start();
    cluster.replicas[2].stop();
    model.write(0, MIB);
    for (index, platter) in platters[..2].iter().enumerate() {
        [0, 3 * CHUNK].into_iter().for_each(|chunk| platter.rot(chunk + index * BLOCK));
        platter.rot((5 + index) * CHUNK);
    }
    cluster.restart_replica(2);
    cluster.await_all_current();
    assert_same_bytes(&cluster.image(2), &model.content, "the repaired image");
}

#[test]
fn a_new_member_gets_no_rot_from_those_that_it_is_copied_from() {
    for is_old_one_dead in [true, false] {
        let (mut cluster, mut model, platters) = start();
        for (index, platter) in platters[1..].iter().enumerate() {
            platter.rot(index * BLOCK);
            platter.rot((1 + index) * CHUNK);
        }
        if is_old_one_dead {
            cluster.replicas[0].kill();
        } else {
            // The member that leaves has the last good copy.
            platters[1..].iter().for_each(|platter| platter.rot(4 * CHUNK));
        }
        let new = cluster.add_replica();
        cluster.command(&format!("member replace {} {new}", cluster.addresses[0])).succeeds();
        assert_same_bytes(&cluster.image(3), &model.content, "the new image");
        model.assert_reads_all();
    }
}

#[test]
fn recovery_after_a_crash_of_all_believes_no_rotten_copy() {
    for loses_power in [false, true] {
        let (mut cluster, mut model, platters) = start();
        // Only the later writes have checksums that the crash takes.
        cluster.stop_all();
        cluster.start_all(&mut model, &[]);
        cluster.await_all_current();
        model.write(0, MIB / 2);
        cluster.settle(&mut model);
        cluster.kill_all();
        if loses_power {
            remove_notes(cluster.scratch.path("").as_ref());
        }
        for (index, platter) in platters.iter().enumerate() {
            for half in [0, MIB / 2] {
                platter.rot(half + index * BLOCK);
                platter.rot(half + (1 + index) * CHUNK);
            }
        }
        cluster.start_all(&mut model, &[]);
        model.assert_reads_all();
        cluster.await_verified("--repair");
        cluster.stop_and_expect(&model);
    }
}

#[test]
fn the_first_checksums_of_a_migrated_volume_believe_no_rotten_copy() {
    for name in ["stopped", "killed"] {
        let golden = Golden::unpack(name, Scratch::in_memory());
        for replica in 0..3 {
            // In a chunk with the others' rot, and in a hole.
            golden.rot(replica, 5000 + replica * BLOCK);
            golden.rot(replica, 3 * MIB + replica * CHUNK);
        }
        let (mut cluster, mut content) = golden.start(&[]);
        let mut model = Model::holding(cluster.client(), content.remove("vol0").unwrap());
        // The rest of these blocks has no checksum yet.
        (0..3).for_each(|replica| model.write((2 + replica) * BLOCK - SECTOR, SECTOR));
        model.assert_reads(0, CHUNK);
        model.assert_reads(3 * MIB, 3 * CHUNK);
        cluster.await_verified("--repair");
        cluster.stop_and_expect(&model);
    }
}
