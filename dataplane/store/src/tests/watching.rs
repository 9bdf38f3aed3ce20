//! What the monitor finds.

use super::rig::*;
use super::*;

fn changes(rig: &Rig) -> u32 {
    rig.room.condition().foreign_changes
}

#[test]
fn only_another_writer_counts_as_a_change() {
    let dir = scratch();
    let directory = Directory::lock(dir.path()).unwrap();
    drop(Rig::create(&directory, NAME, StoreKind::Auto, MIB));
    let mut rig = Rig::open(&directory, NAME, StoreKind::Auto);
    let other = Rig::create(&directory, "other", StoreKind::Auto, MIB);
    rig.write(0, &[1; CHUNK]).unwrap();
    rig.write_sums([0], 1).unwrap();
    rig.reread(0, CHUNK);
    fs::read(&rig.paths.image).unwrap();
    rig.room.make(3 * MIB).unwrap();
    until("a survey has passed", || other.room.condition().space.promised == 4 * MIB);
    assert_eq!(changes(&rig), 0);

    for path in [&rig.paths.image, &rig.paths.sums] {
        let before = changes(&rig);
        writable(path).write_all_at(&[2], 0).unwrap();
        until("the write counts", || changes(&rig) > before);
    }
    assert_eq!(changes(&other), 0);
}

#[test]
fn its_own_write_may_take_the_modification_time_back() {
    let dir = scratch();
    let directory = Directory::lock(dir.path()).unwrap();
    let mut rig = Rig::create(&directory, NAME, StoreKind::Threads, MIB);
    let other = Rig::create(&directory, "other", StoreKind::Threads, MIB);
    let ahead = std::time::SystemTime::now() + std::time::Duration::from_secs(3600);
    writable(&rig.paths.image).set_modified(ahead).unwrap();
    until("that counts", || changes(&rig) == 1);
    rig.write(0, &[1; BLOCK]).unwrap();
    for size in 2..5 {
        other.room.make(size * MIB).unwrap();
        until("a survey has passed", || rig.room.condition().space.promised == (size + 1) * MIB);
    }
    assert_eq!(changes(&rig), 1);
}

#[test]
fn a_change_of_length_counts_without_a_close_and_does_not_spoil_growth() {
    let dir = scratch();
    let directory = Directory::lock(dir.path()).unwrap();
    let rig = Rig::create(&directory, NAME, StoreKind::Auto, MIB);
    let image = writable(&rig.paths.image);
    image.set_len(4096).unwrap();
    until("the truncation counts", || changes(&rig) == 1);
    assert_eq!(image.metadata().unwrap().len(), MIB);

    image.write_all_at(&[1; BLOCK], MIB).unwrap();
    rig.room.make(2 * MIB).unwrap();
    assert_eq!(changes(&rig), 2);
    assert!(fs::read(&rig.paths.image).unwrap() == vec![0; 2 * MIB as usize]);
}

#[test]
fn a_file_is_missing_while_it_is_moved_replaced_or_removed() {
    let dir = scratch();
    let directory = Directory::lock(dir.path()).unwrap();
    let rigs = ["moved", "replaced", "removed", "spared"]
        .map(|name| Rig::create(&directory, name, StoreKind::Threads, MIB));
    let missing = || rigs.each_ref().map(|rig| rig.room.condition().is_missing);
    let aside = dir.path().join("aside");
    fs::copy(&rigs[1].paths.metadata, &aside).unwrap();
    fs::rename(&aside, &rigs[1].paths.metadata).unwrap();
    fs::rename(&rigs[0].paths.image, &aside).unwrap();
    fs::remove_file(&rigs[2].paths.image).unwrap();
    until("three are missing", || missing() == [true, true, true, false]);
    fs::rename(&aside, &rigs[0].paths.image).unwrap();
    until("one is back", || missing() == [false, true, true, false]);
}

#[test]
fn space_counts_closed_images_and_not_the_reserve() {
    let Some(mount) = Mount::tmpfs(32 * MIB) else { return };
    let directory = Directory::lock(mount.dir.path()).unwrap();
    directory.create("closed", new_record(100 * MIB)).unwrap();
    let mut rig = Rig::create(&directory, NAME, StoreKind::Threads, 50 * MIB);
    let space = Space { used: 0, promised: 150 * MIB, free: 27 * MIB, capacity: 32 * MIB };
    assert_eq!(rig.disk().condition().space, space);
    (0..16).for_each(|chunk| rig.write(chunk * CHUNK, &[1; CHUNK]).unwrap());
    assert_eq!(allocated_bytes(&rig.paths.image), 2 * MIB);
    let space = Space { used: 2 * MIB, free: 25 * MIB, ..space };
    until("the writes show", || rig.room.condition().space == space);
}
