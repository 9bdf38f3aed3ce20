//! What each driver does for each operation.

use super::rig::*;
use super::*;

/// Each driver in memory and on ext4 over both sizes of sector, with a volume whose last block is short.
fn with_each_driver(test: impl Fn(&Directory, Rig)) {
    let (memory, disks) =
        (scratch(), [Mount::ext4(64 * MIB, 4096), Mount::ext4_on_large_sectors(64 * MIB)]);
    for dir in [&memory].into_iter().chain(disks.iter().flatten().map(|mount| &mount.dir)) {
        for kind in kinds() {
            println!("{kind:?} in {}", dir.path().display());
            let directory = Directory::lock(&dir.path().join(kind.name())).unwrap();
            test(&directory, Rig::create(&directory, NAME, kind, 4 * MIB + 4608));
        }
    }
}

fn bits(flags: &[u8]) -> u32 {
    flags.iter().rev().fold(0, |bits, &flag| bits << 1 | u32::from(flag))
}

#[test]
fn pages_of_checksums_are_zeros_until_written_and_run_beside_data() {
    with_each_driver(|_, mut rig| {
        assert_eq!(rig.fetch(|disk| disk.read_sums(3)).unwrap(), [0; BLOCK]);
        rig.write_sums([1, 40], 7).unwrap();
        rig.run(FileDisk::sync_and_drop_cache).unwrap();
        writable(&rig.paths.sums).write_all_at(&[9; 100], 41 * BLOCK as u64).unwrap();
        for number in 0..64 {
            assert!(rig.disk().read_sums(number) && rig.disk().reread(number, 0, 4096));
        }
        let mut pages = 0u64;
        for Finished { task, result, .. } in (0..128).map(|_| rig.next()) {
            let (Task::SumsRead(page), data) = (task, result.unwrap().unwrap()) else { continue };
            let mut expected = [if page == 1 || page == 40 { 7 } else { 0 }; BLOCK];
            if page == 41 {
                expected[..100].fill(9);
            }
            assert_eq!(*data, expected, "page {page}");
            pages |= 1 << page;
        }
        assert_eq!((pages, rig.pool.buffers_in_use()), (u64::MAX, 0));
    });
}

#[test]
fn a_write_to_any_sectors_changes_neither_the_rest_of_their_blocks_nor_the_length() {
    with_each_driver(|_, mut rig| {
        let (base, mut dice) = (4 * MIB as usize - 2 * BLOCK, fastrand::Rng::with_seed(1));
        let mut expected = vec![0; 3 * BLOCK + 512];
        for byte in 1..200 {
            let start = 512 * dice.usize(..expected.len() / 512);
            let end = 512 * dice.usize(start / 512 + 1..=expected.len() / 512);
            let changed = &mut expected[start..end];
            if byte % 4 == 0 {
                changed.fill(0);
                let (offset, length) = ((base + start) as u64, changed.len() as u32);
                rig.run(|disk| disk.zero(0, offset, length, dice.bool())).unwrap();
            } else {
                changed.fill(byte);
                rig.write(base + start, changed).unwrap();
            }
            assert!(rig.read(base, expected.len()).unwrap() == expected);
        }
        assert!(rig.reread(base, expected.len()) == (expected.clone(), 0));
        assert!(fs::read(&rig.paths.image).unwrap()[base..] == expected);
        assert_eq!(rig.room.condition().foreign_changes, 0);
    });
}

#[test]
fn a_missing_file_of_checksums_is_made_and_a_new_volume_inherits_none() {
    let dir = scratch();
    let (directory, sums) = (Directory::lock(dir.path()).unwrap(), dir.path().join("vol0.sums"));
    fs::write(&sums, "of an earlier volume").unwrap();
    create_used(&directory, MIB);
    assert_eq!(fs::read(&sums).unwrap(), []);
    fs::remove_file(&sums).unwrap();
    Rig::open(&directory, NAME, StoreKind::Auto).write_sums([0], 1).unwrap();
    assert_eq!(sums.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let mut rig = Rig::open(&directory, NAME, StoreKind::Auto);
    assert_eq!(rig.fetch(|disk| disk.read_sums(0)).unwrap(), [1; BLOCK]);
}

#[test]
fn a_patch_writes_and_punches_only_its_blocks() {
    with_each_driver(|_, mut rig| {
        let mut random = fastrand::Rng::with_seed(1);
        for (offset, length) in [(CHUNK, CHUNK), (4 * MIB as usize, 4608)] {
            let all = u32::MAX >> (32 - length.div_ceil(BLOCK));
            let (mut expected, mut holes) = (vec![0; length], all);
            let some: Vec<_> = (0..8).map(|_| (random.u32(..), random.u32(..))).collect();
            for (write, punch) in [(5, 0), (all, 0)].into_iter().chain(some).chain([(0, all)]) {
                let (write, punch, byte) = (write & all, punch & !write & all, random.u8(1..));
                rig.patch(offset, &vec![byte; length], write, punch).unwrap();
                for (index, block) in expected.chunks_mut(BLOCK).enumerate() {
                    if (write | punch) >> index & 1 == 1 {
                        block.fill(if write >> index & 1 == 1 { byte } else { 0 });
                    }
                }
                holes = holes & !write | punch;
                assert!(rig.read(offset, length).unwrap() == expected);
                assert!(rig.reread(offset, length) == (expected.clone(), 0));
                if length == CHUNK {
                    let found = rig.fetch(|disk| disk.find_holes(0, offset as u64, length as u32));
                    assert_eq!(bits(&found.unwrap()), holes);
                }
            }
        }
    });
}

#[test]
fn data_is_found_in_units() {
    with_each_driver(|_, mut rig| {
        for (chunk, block) in [(2, 0), (3, 31), (20, 7)] {
            rig.patch(chunk * CHUNK, &[1; CHUNK], 1 << block, 0).unwrap();
        }
        rig.patch(4 * MIB as usize, &[1; 4608], 2, 0).unwrap();
        let mut find =
            |bytes, unit| bits(&rig.fetch(|disk| disk.find_data(0, bytes, unit)).unwrap());
        let chunk = CHUNK as u64;
        assert_eq!(find(chunk..4 * MIB + 4608, chunk), 1 << 1 | 1 << 2 | 1 << 19 | 1 << 31);
        assert_eq!(find(20 * chunk..21 * chunk, 4096), 1 << 7);
        assert_eq!(find(4 * chunk..20 * chunk, 3 * chunk), 0);
    });
}

#[test]
fn a_block_that_is_partly_a_hole_may_need_space() {
    let Some(mount) = Mount::ext4(16 * MIB, 1024) else { return };
    let directory = Directory::lock(mount.dir.path()).unwrap();
    let mut rig = Rig::create(&directory, NAME, StoreKind::Auto, MIB);
    rig.write(0, &[1; BLOCK + 1024]).unwrap();
    assert_eq!(rig.fetch(|disk| disk.find_holes(0, 0, 3 * 4096)).unwrap(), [0, 1, 1]);
}

#[test]
fn btrfs_overwrites_an_image_in_place() {
    let Some(mount) = Mount::formatted(128 * MIB, "/sbin/mkfs.btrfs", &["-q"]) else { return };
    let directory = Directory::lock(mount.dir.path()).unwrap();
    let mut rig = Rig::create(&directory, NAME, StoreKind::Auto, MIB);
    rig.write(0, &[1; BLOCK]).unwrap();
    assert_eq!(rig.fetch(|disk| disk.find_holes(0, 0, 2 * 4096)).unwrap(), [0, 1]);
    let other = File::create(mount.dir.path().join("other")).unwrap();
    assert!(file_system::copies_on_write(&other));
}

#[test]
fn a_reread_sees_the_medium_and_a_device_has_no_holes() {
    for kind in kinds().into_iter().filter(|&kind| kind != StoreKind::Mmap) {
        let (Some(device), dir) = (Loop::new(2 * MIB), scratch()) else { return };
        let directory = device.start(&dir, false);
        let mut rig = Rig::create(&directory, NAME, kind, MIB);
        rig.write(0, &[1; CHUNK]).unwrap();
        rig.run(FileDisk::sync_image).unwrap();
        device.backing.as_file().write_all_at(&[2; BLOCK], BLOCK as u64).unwrap();
        assert_eq!(rig.reread(BLOCK, BLOCK), (vec![2; BLOCK], 0));

        rig.patch(0, &[3; CHUNK], 1, 2).unwrap();
        assert!(rig.read(0, 3 * BLOCK).unwrap() == [[3; BLOCK], [0; BLOCK], [1; BLOCK]].concat());
        assert_eq!(rig.fetch(|disk| disk.find_holes(0, 0, 8192)).unwrap(), [0, 0]);
        assert_eq!(rig.fetch(|disk| disk.find_data(0, 0..MIB, MIB / 2)).unwrap(), [0, 0]);
        assert_eq!(rig.disk().image_time(), 0);
        let space = Space { used: MIB, promised: MIB, free: MIB, capacity: 2 * MIB };
        assert_eq!(rig.room.condition(), Condition { space, ..Condition::default() });
        assert!(!dir.path().join(reserve::RESERVE_NAME).exists());
        device.scribble(0);
        until("a write to the device counts", || rig.room.condition().foreign_changes > 0);
    }
}

#[test]
fn two_reads_with_one_number_each_keep_their_own_buffer() {
    with_each_driver(|_, mut rig| {
        rig.write(0, &[1; CHUNK]).unwrap();
        rig.write(CHUNK, &[2; BLOCK]).unwrap();
        for _ in 0..50 {
            assert!(
                rig.disk().reread(0, 0, CHUNK as u32) && rig.disk().read(0, CHUNK as u64, 4096)
            );
            for _ in 0..2 {
                let data = rig.next().result.unwrap().unwrap();
                assert!(*data == [1; CHUNK] || *data == [2; BLOCK]);
            }
        }
    });
}

#[test]
fn data_can_be_edited_and_the_images_time_is_that_of_the_last_sync() {
    with_each_driver(|_, mut rig| {
        let edited = FileDisk::edit(rig.pool.copy_of(b"abcd").unwrap(), |bytes| {
            bytes.reverse();
            3
        });
        assert_eq!(*edited, *b"dcb");
        let time = std::time::UNIX_EPOCH + Duration::from_secs(1000);
        writable(&rig.paths.image).set_modified(time).unwrap();
        assert!(rig.disk().image_time() > 1_000_000_000_000);
        rig.run(FileDisk::sync_image).unwrap();
        assert_eq!(rig.disk().image_time(), 1_000_000_000_000);
    });
}

/// Without a monitor, which would make the image long again.
#[test]
fn what_a_truncation_took_is_unreadable_and_can_be_written_again() {
    with_each_driver(|directory, mut rig| {
        let _pause = directory.monitor().pause();
        (0..3).for_each(|chunk| rig.write(chunk * CHUNK, &[1; CHUNK]).unwrap());
        rig.run(FileDisk::sync_image).unwrap();
        writable(&rig.paths.image).set_len(2 * BLOCK as u64 + 512).unwrap();
        assert_eq!(rig.read(CHUNK, BLOCK).unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
        let (data, unreadable) = rig.reread(0, CHUNK);
        assert!(data[..2 * BLOCK] == [1; 2 * BLOCK] && data[2 * BLOCK..] == [0; 30 * BLOCK]);
        assert_eq!(unreadable, !3);

        rig.run(|disk| disk.zero(0, 8 * BLOCK as u64, 512, false)).unwrap();
        for byte in [2, 3] {
            rig.write(2 * CHUNK, &[byte; BLOCK]).unwrap();
            assert_eq!(rig.read(2 * CHUNK, BLOCK).unwrap(), [byte; BLOCK]);
            assert_eq!(fs::read(&rig.paths.image).unwrap()[2 * CHUNK..][..BLOCK], [byte; BLOCK]);
        }
    });
}

#[test]
fn what_a_reread_finds_in_a_supposed_hole_can_be_trimmed_away() {
    with_each_driver(|_, mut rig| {
        writable(&rig.paths.image).write_all_at(&[5; BLOCK], 0).unwrap();
        assert_eq!(rig.reread(0, BLOCK), (vec![5; BLOCK], 0));
        rig.run(|disk| disk.zero(0, 0, CHUNK as u32, true)).unwrap();
        assert_eq!(rig.reread(0, BLOCK), (vec![0; BLOCK], 0));
    });
}
