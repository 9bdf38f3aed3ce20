//! Repairs and verifications of volumes that are mostly holes.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use rustix::fs::{SeekFrom, seek};
use serde_json::Value;

use crate::support::cluster::{Cluster, Fabric, up};
use crate::support::damage::{Platter, STORES};
use crate::support::model::{BLOCK, CHUNK};
use crate::support::nbd::{Request, TRIM};
use crate::support::process::status;
use crate::support::scratch::Scratch;
use crate::support::{MIB, assert_same_bytes, noise, until};

fn data_bytes(path: &str) -> usize {
    let (file, mut end, mut bytes) = (File::open(path).unwrap(), 0, 0);
    while let Ok(start) = seek(&file, SeekFrom::Data(end)) {
        end = seek(&file, SeekFrom::Hole(start)).unwrap();
        bytes += (end - start) as usize;
    }
    bytes
}

#[test]
fn only_256_mib_of_zeroings_wait_for_the_majority() {
    let mut cluster = Cluster::start(Fabric::Shm, "1GiB");
    let mut client = cluster.client();
    let count = |cluster: &Cluster, path: &str| {
        cluster.status()["cores"][0].pointer(path).unwrap().as_u64().unwrap()
    };
    cluster.replicas[..2].iter_mut().for_each(|replica| replica.kill());
    client.send(Request::new(TRIM, 0, 1024 * MIB), &[]).unwrap();
    until("a stall", || (count(&cluster, "/stalls/window") > 0).then_some(()));
    // Each is of one region.
    assert_eq!(count(&cluster, "/operations"), 4);
    cluster.restart_replica(0);
    assert_eq!(client.reply().unwrap(), (0, 0));
}

#[test]
fn a_repaired_or_new_copy_has_a_hole_for_each_empty_block() {
    const CHUNKS: usize = 32;
    for (store, scratch) in STORES {
        let mut cluster = Cluster::with_store(scratch(), store, 3, CHUNKS * CHUNK);
        let mut model = cluster.fill(CHUNKS / 2 * CHUNK);
        cluster.replicas[2].stop();
        // One block of each chunk has data. The rest was trimmed, or never written.
        for index in 0..CHUNKS {
            model.zero(Request::new(TRIM, index * CHUNK + BLOCK, CHUNK - BLOCK));
            model.zero(Request::new(TRIM, index * CHUNK, BLOCK));
            model.write(index * (CHUNK + BLOCK), BLOCK);
        }
        cluster.respawn_replica(2, &["--store", store]);
        // tmpfs cannot split a huge page that is being read, and then leaves zeros instead of a hole.
        cluster.await_all_current();
        cluster.settle(&mut model);
        let new = cluster.add_replica();
        cluster.command(&format!("member replace {} {new}", cluster.addresses[0])).succeeds();
        cluster.await_all_current();
        cluster.stop_all();
        for index in [2, 3] {
            let path = cluster.file(index, "img");
            // Seeking skips extents that are allocated and unwritten. The count has the extent tree too.
            let allocated = fs::metadata(&path).unwrap().blocks();
            assert!(allocated as usize * 512 <= 2 * CHUNKS * BLOCK, "{store}: {allocated} sectors");
            assert_eq!(data_bytes(&path), CHUNKS * BLOCK, "{store}, replica {index}");
            assert_same_bytes(&cluster.image(index), &model.content, "the image");
        }
    }
}

/// A pass that read the holes would outlast the test's timeout by hours.
#[test]
fn verification_of_a_huge_volume_visits_only_its_data() {
    let cluster = Cluster::start(Fabric::Shm, "16TiB");
    let (mut client, data) = (cluster.client(), noise(1, MIB));
    let offsets = [0, 5 << 40, (16 << 40) - MIB];
    offsets.into_iter().for_each(|offset| client.write(offset, &data));
    cluster.await_verified("");
    let platter = Platter::open(&cluster.file(1, "img"));
    offsets.into_iter().for_each(|offset| platter.rot(offset + MIB - 1));
    cluster.await_verified("--repair");
    for offset in offsets {
        assert_same_bytes(&platter.read(offset, MIB), &data, "the mended data");
    }
}

/// ext4 would otherwise set all its free space aside, and the release of that must pass for no
/// other program's write.
#[test]
fn scattered_writes_to_an_image_far_larger_than_its_disk_leave_it_healthy() {
    let scratch = Scratch::on_disk();
    for round in 0..8 {
        let (mut relay, mut client) = up(&scratch, &["--size=8TiB", "--replicas=1"]);
        let block = [round as u8 + 1; 4096];
        let offsets = || (0..100).map(|index| (index << 36) + (round << 24));
        offsets().for_each(|offset| client.write(offset, &block));
        assert!(offsets().all(|offset| client.read(offset, 4096) == block));
        assert_eq!(
            status(&scratch.path("up"))["volumes"][0]["replicas"][0]["needs_check"],
            Value::Null
        );
        client.write(round << 24, &block);
        relay.stop();
    }
}
