//! Copies whose space stays reserved.

use super::rig::*;
use super::*;

const SIZE: u64 = 16 * MIB;

fn with_each_small_disk(test: impl Fn(&Mount, &Directory, StoreKind)) {
    for kind in kinds() {
        let ext4 = (kind != StoreKind::Mmap).then(|| Mount::ext4(96 * MIB, 4096));
        let others = (kind == StoreKind::Uring).then(Mount::others).into_iter().flatten();
        for mount in Mount::tmpfs(64 * MIB).into_iter().chain(ext4.flatten()).chain(others) {
            println!("{kind:?} in {}", mount.dir.path().display());
            test(&mount, &Directory::lock(&mount.dir.path().join("replica")).unwrap(), kind);
        }
    }
}

fn create_thick(directory: &Directory, kind: StoreKind) -> Rig {
    directory.create(NAME, new_record(SIZE)).unwrap();
    directory.make_thick(NAME).unwrap();
    Rig::open(directory, NAME, kind)
}

#[test]
fn it_keeps_its_space_through_trims_repairs_growth_and_restarts_and_is_written_on_a_full_disk() {
    with_each_small_disk(|mount, directory, kind| {
        let mut rig = create_thick(directory, kind);
        assert!(matches!(directory.inspect(NAME), Ok(Holding::Unused(_))));
        let size = SIZE + 4 * MIB;
        rig.room.make(size).unwrap();
        rig.disk().grow(size).unwrap();
        (0..24).for_each(|chunk| rig.write(chunk * CHUNK, &[1; CHUNK]).unwrap());
        rig.run(|disk| disk.zero(0, 512, 2 * MIB as u32 - 512, true)).unwrap();
        rig.patch(16 * CHUNK, &[2; CHUNK], 1, !1).unwrap();
        rig.run(|disk| disk.zero(0, 17 * CHUNK as u64, 18 * MIB as u32 - CHUNK as u32, true))
            .unwrap();
        let mut expected = vec![0; size as usize];
        expected[..512].fill(1);
        expected[16 * CHUNK..][..BLOCK].fill(2);
        let last = rig.fetch(|disk| disk.find_data(0, 4 * MIB..size, size)).unwrap();
        assert_eq!(last, [0], "what was never written still passes for a hole");
        assert!(fs::read(&rig.paths.image).unwrap() == expected);
        assert!(allocated_bytes(&rig.paths.image) >= size);
        assert_eq!(rig.room.condition().foreign_changes, 0);
        drop(rig);

        // As if the directory had been copied by a tool that skips zeros.
        let image = directory.path().join("vol0.img");
        zeros::zero_file(&writable(&image), 8 * MIB..SIZE, true).unwrap();
        let mut rig = Rig::open(directory, NAME, kind);
        let mut thin = Rig::create(directory, "thin", kind, 1024 * MIB);
        let mut filler = NamedTempFile::new_in(mount.dir.path()).unwrap();
        _ = (0..).step_by(CHUNK).find(|&offset| thin.write(offset, &[3; CHUNK]).is_err());
        while filler.write_all(&[1; BLOCK]).is_ok() {}
        assert!(thin.room.is_full() && !rig.room.is_full());
        rig.run(|disk| disk.zero(0, 0, SIZE as u32, true)).unwrap();
        // That would take whatever the trim had freed.
        while filler.write_all(&[1; BLOCK]).is_ok() {}
        (0..SIZE as usize).step_by(CHUNK).for_each(|at| rig.write(at, &[4; CHUNK]).unwrap());
        rig.write_sums(0..6, 5).and_then(|()| rig.run(|disk| disk.sync_image())).unwrap();
    });
}

#[test]
fn what_cannot_fit_is_refused_and_leaves_nothing_behind() {
    with_each_small_disk(|_, directory, kind| {
        let record = new_record(1024 * MIB);
        directory.create("large", record.clone()).unwrap();
        let error = directory.make_thick("large").unwrap_err().to_string();
        assert!(error.contains("the disk can spare only"), "{error}");
        let space = directory.space().unwrap();
        assert_eq!((space.used, space.promised), (0, 1024 * MIB));

        let rig = create_thick(directory, kind);
        let thin = Rig::create(directory, "thin", kind, MIB);
        let before = directory.space().unwrap();
        // That would leave no room for the reserve.
        directory.check_growth(NAME, SIZE + before.free).unwrap_err();
        rig.room.make(SIZE + before.free).unwrap_err();
        directory.check_growth(NAME, SIZE + MIB).unwrap();
        directory.check_growth("thin", SIZE + before.free).unwrap();
        assert!(!thin.room.is_full());
        assert_eq!((directory.space().unwrap(), rig.room.bytes()), (before, SIZE));
    });
}

#[test]
fn a_later_copy_of_the_same_name_is_thin_and_one_with_data_is_not_made_thick() {
    let dir = scratch();
    let directory = Directory::lock(dir.path()).unwrap();
    drop(create_thick(&directory, StoreKind::Auto));
    let record = create_used(&directory, SIZE);
    let error = directory.make_thick(NAME).unwrap_err().to_string();
    assert!(error.contains("only a new copy"), "{error}");
    assert_eq!(directory.space().unwrap().used, 0);
    directory.delete(NAME, record.volume).unwrap();

    let record = new_record(SIZE);
    directory.create(NAME, record.clone()).and_then(|()| directory.make_thick(NAME)).unwrap();
    directory.delete(NAME, record.volume).unwrap();
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);
}
