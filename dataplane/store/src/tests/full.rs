//! Disks that fill.

use super::rig::*;
use super::*;
use crate::reserve::{MayLackRoom, RESERVE_NAME};

fn with_each_small_disk(test: impl Fn(&Mount, &Directory, StoreKind)) {
    for kind in kinds() {
        let ext4 = (kind != StoreKind::Mmap).then(|| Mount::ext4(32 * MIB, 4096));
        for mount in Mount::tmpfs(24 * MIB).into_iter().chain(ext4.flatten()) {
            println!("{kind:?} in {}", mount.dir.path().display());
            test(&mount, &Directory::lock(&mount.dir.path().join("replica")).unwrap(), kind);
        }
    }
}

fn reserve_bytes(directory: &Directory) -> u64 {
    fs::metadata(directory.path().join(RESERVE_NAME)).map_or(0, |status| status.len())
}

#[test]
fn writes_land_after_the_disk_fills_and_a_trim_ends_that() {
    with_each_small_disk(|_, directory, kind| {
        let mut rig = Rig::create(directory, NAME, kind, 64 * MIB);
        assert_eq!(reserve_bytes(directory), RESERVE_BYTES);
        let mut offsets = (0..).step_by(CHUNK);
        while !rig.disk().is_full() {
            rig.write(offsets.next().unwrap(), &[1; CHUNK]).unwrap();
        }
        // Scattered, so that a grain for each would not fit.
        for offset in offsets.by_ref().take(200) {
            rig.write(offset, &[2; BLOCK]).unwrap();
            assert_eq!(rig.read(offset, BLOCK).unwrap(), [2; BLOCK]);
        }
        rig.patch(offsets.next().unwrap(), &[3; CHUNK], !1, 1).unwrap();
        until("no space is free", || rig.room.condition().space.free == 0);
        let error = offsets.find_map(|offset| rig.write(offset, &[4; CHUNK]).err()).unwrap();
        assert!(error.lacks_room() && rig.room.is_full(), "{error}");

        rig.write(0, &[5; BLOCK]).unwrap();
        rig.write_sums(0..16, 6).unwrap();
        directory.install(&directory.path().join("relay.json"), &[7; 20_000], true).unwrap();
        rig.room.make(128 * MIB).unwrap();
        rig.run(|disk| disk.zero(0, 60 * MIB, MIB as u32, false)).unwrap();
        assert_eq!(rig.read(60 * MIB as usize, BLOCK).unwrap(), [0; BLOCK]);

        rig.run(|disk| disk.zero(0, 0, 12 * MIB as u32, true)).unwrap();
        until("there is room again", || !rig.room.is_full());
        assert_eq!(reserve_bytes(directory), RESERVE_BYTES);
    });
}

#[test]
fn every_kind_of_operation_gives_up_the_reserve() {
    let operations: [fn(&mut Rig) -> io::Result<()>; 3] = [
        |rig| rig.patch(0, &[1; CHUNK], !1, 0),
        |rig| rig.write_sums(0..32, 1),
        |rig| rig.run(|disk| disk.zero(0, 0, MIB as u32, false)),
    ];
    with_each_small_disk(|mount, directory, kind| {
        let other = Rig::create(directory, "other", kind, MIB);
        for (index, operation) in operations.iter().enumerate() {
            let mut rig = Rig::create(directory, &format!("v{index}"), kind, MIB);
            let filler = mount.fill();
            assert!(!other.room.is_full());
            operation(&mut rig).unwrap();
            assert!(other.room.is_full(), "operation {index}");
            drop(filler);
            until("there is room again", || !other.room.is_full());
        }
    });
}

#[test]
fn a_replica_starts_on_a_full_disk_and_its_deletion_takes_the_reserve_too() {
    with_each_small_disk(|mount, directory, kind| {
        let record = new_record(MIB);
        directory.create(NAME, record.clone()).unwrap();
        let filler = mount.fill();
        let rig = Rig::open(directory, NAME, kind);
        assert!(rig.room.is_full());
        drop(filler);
        until("there is room", || !rig.room.is_full());
        drop(rig);

        let _filler = mount.fill();
        directory.delete(NAME, record.volume).unwrap();
        assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 0);
    });
}

#[test]
fn a_mapped_image_survives_a_foreign_punch_on_a_full_disk() {
    let Some(mount) = Mount::tmpfs(24 * MIB) else { return };
    let directory = Directory::lock(mount.dir.path()).unwrap();
    let mut rig = Rig::create(&directory, NAME, StoreKind::Mmap, MIB);
    (0..2).for_each(|chunk| rig.write(chunk * CHUNK, &[1; CHUNK]).unwrap());
    zeros::zero_file(&writable(&rig.paths.image), 0..MIB, true).unwrap();
    let _filler = mount.fill();
    assert_eq!(rig.read(0, BLOCK).unwrap(), [0; BLOCK]);
    rig.write(CHUNK, &[2; BLOCK]).unwrap();
    assert_eq!(fs::read(&rig.paths.image).unwrap()[CHUNK..][..BLOCK], [2; BLOCK]);
    assert!(rig.room.is_full());
}
