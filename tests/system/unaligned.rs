//! Requests and volumes that begin or end within a checksum's block.

use fastrand::Rng;

use crate::support::cluster::Cluster;
use crate::support::damage::STORES;
use crate::support::model::{BLOCK, CHUNK, Model, SECTOR};
use crate::support::nbd::{NO_HOLE, Request, TRIM, WRITE, WRITE_ZEROES};
use crate::support::scratch::Scratch;
use crate::support::{gate_or_soak, noise};

const SIZE: usize = 8 * CHUNK + BLOCK + 3 * SECTOR;

fn make_requests(model: &mut Model, dice: &mut Rng) {
    let size = model.content.len();
    for _ in 0..gate_or_soak(100, 3000) {
        let lengths =
            [SECTOR, BLOCK, CHUNK, dice.usize(1..20) * SECTOR, dice.usize(1..600) * SECTOR];
        let length = dice.choice(lengths).unwrap();
        let offset = (size - length).min(dice.usize(..size / SECTOR) * SECTOR);
        match dice.u8(..8) {
            0 => model.zero(Request::new(TRIM, offset, length)),
            1 => {
                model.zero(Request { flags: NO_HOLE, ..Request::new(WRITE_ZEROES, offset, length) })
            }
            2..5 => model.write(offset, length),
            _ => assert!(model.can_read(offset, length), "{length} bytes at {offset}"),
        }
    }
    model.write(size - SECTOR, SECTOR);
    for offset in [SECTOR, CHUNK - SECTOR, size - CHUNK] {
        model.assert_reads(offset, CHUNK);
    }
    model.assert_reads_all();
}

fn grow(cluster: &Cluster, model: &mut Model, bytes: usize) {
    model.content.resize(model.content.len() + bytes, 0);
    cluster.command(&format!("volume grow vol0 --size {}", model.content.len())).succeeds();
    model.client = cluster.client();
}

#[test]
fn any_range_of_sectors_reads_back_before_and_after_growths_and_restarts() {
    for (store, scratch) in STORES {
        // With one replica, no other can hide a wrong checksum.
        let mut cluster = Cluster::with_store(scratch(), store, 1, SIZE);
        let (mut model, mut dice) = (Model::new(cluster.client(), SIZE), Rng::with_seed(1));
        let ends = [Cluster::stop_all, Cluster::kill_all];
        // Within the last block, past it, and past the last chunk.
        for (bytes, end) in
            [SECTOR, BLOCK, CHUNK + SECTOR].into_iter().zip(ends.into_iter().cycle())
        {
            make_requests(&mut model, &mut dice);
            grow(&cluster, &mut model, bytes);
            model.assert_reads_all();
            end(&mut cluster);
            cluster.start_all(&mut model, &["--store", store]);
            model.assert_reads_all();
        }
        make_requests(&mut model, &mut dice);
        cluster.stop_and_expect(&model);
    }
}

#[test]
fn writes_in_flight_to_sectors_of_one_block_all_land() {
    for (store, scratch) in STORES {
        let mut cluster = Cluster::with_store(scratch(), store, 1, SIZE);
        let mut model = cluster.fill(SIZE);
        let (start, length) = (CHUNK - 3 * BLOCK, 3 * SECTOR);
        for offset in (start..).step_by(length).take(32) {
            model.content[offset..][..length].copy_from_slice(&noise(offset as u64, length));
            let request = Request::new(WRITE, offset, length);
            model.client.send(request, &model.content[offset..][..length]).unwrap();
        }
        (0..32).for_each(|_| assert_eq!(model.client.reply().unwrap(), (0, 0)));
        model.assert_reads_all();
        cluster.stop_and_expect(&model);
    }
}

#[test]
fn a_short_last_block_is_repaired_and_mended_also_across_a_growth() {
    let mut cluster = Cluster::with_store(Scratch::in_memory(), "auto", 3, SIZE);
    let (mut model, mut dice) = (cluster.fill(SIZE), Rng::with_seed(2));
    let platters = cluster.platters();
    for bytes in [SECTOR, CHUNK] {
        cluster.replicas[2].stop();
        make_requests(&mut model, &mut dice);
        let last = model.content.len() - SECTOR;
        // A growth must not vouch for the block that it lengthens.
        platters[0].rot(last);
        grow(&cluster, &mut model, bytes);
        model.assert_reads(last, 2 * SECTOR);
        cluster.restart_replica(2);
        cluster.await_verified("--repair");
        cluster.settle(&mut model);
    }
    let last_block = model.content.len() / BLOCK * BLOCK;
    model.write(last_block, SECTOR);
    cluster.settle(&mut model);
    platters.iter().for_each(|platter| platter.rot(last_block));
    let lost = last_block..model.content.len();
    model.assert_lost(lost.clone());
    model.write(lost.start, lost.len());
    model.assert_reads_all();
    cluster.stop_and_expect(&model);
}
