//! Images whose files are closed, and what happens to them meanwhile.

use std::fs::TryLockError;

use super::rig::*;
use super::*;
use crate::disk::UNREACHABLE;

fn changes(rig: &Rig) -> u32 {
    rig.room.condition().foreign_changes
}

/// Runs the test side by side for each kind of store, in memory and on disks, with an image that holds ones
/// and is closed.
fn with_each_closed_image(test: impl Fn(&Directory, Rig) + Sync) {
    let memory = scratch();
    let disks: Vec<_> = Mount::ext4(256 * MIB, 4096).into_iter().chain(Mount::others()).collect();
    let places = disks.iter().map(|mount| mount.dir.path()).chain([memory.path()]);
    std::thread::scope(|scope| {
        for (place, kind) in places.flat_map(|it| kinds().into_iter().map(move |kind| (it, kind))) {
            let (path, test) = (place.join(kind.name()), &test);
            let thread = std::thread::Builder::new().name(path.display().to_string());
            let run = move || {
                let directory = Directory::lock(&path).unwrap();
                let mut rig = Rig::create(&directory, NAME, kind, MIB);
                rig.write(0, &[1; CHUNK]).unwrap();
                rig.await_closed();
                test(&directory, rig);
            };
            thread.spawn_scoped(scope, run).unwrap();
        }
    });
}

#[test]
fn a_closed_image_keeps_its_lock_and_its_own_closes_are_no_change() {
    with_each_closed_image(|_, mut rig| {
        for (size, byte) in [(2 * MIB, 2), (8 * MIB, 3)] {
            let lock = File::open(&rig.paths.image).unwrap().try_lock();
            assert!(matches!(lock, Err(TryLockError::WouldBlock)));
            rig.room.make(size).unwrap();
            rig.await_closed();
            rig.disk().grow(size).unwrap();
            // The first goes to a helper, and the second does not.
            for offset in [0, BLOCK, size as usize - BLOCK] {
                rig.write(offset, &[byte; BLOCK]).unwrap();
                assert_eq!(rig.read(offset, BLOCK).unwrap(), [byte; BLOCK]);
            }
            rig.await_closed();
        }
        assert_eq!(changes(&rig), 0);
        drop(writable(&rig.paths.image));
        until("another's close counts", || changes(&rig) == 1);
    });
}

#[test]
fn files_are_opened_again_with_their_flags_and_locks() {
    with_each_closed_image(|directory, rig| {
        let describe = |rig: &Rig| {
            let describe_one = |number: String| {
                let info = fs::read_to_string(format!("/proc/self/fdinfo/{number}")).unwrap();
                let flags = info.lines().find(|line| line.starts_with("flags")).unwrap().to_owned();
                let path = fs::read_link(format!("/proc/self/fd/{number}")).unwrap();
                (path, flags, info.contains("FLOCK"))
            };
            rig.descriptors()
                .into_iter()
                .map(describe_one)
                .collect::<std::collections::BTreeSet<_>>()
        };
        let kind = directory.path().file_name().unwrap();
        let kind = kinds().into_iter().find(|other| other.name() == kind).unwrap();
        drop(rig);
        let mut rig = Rig::open(directory, NAME, kind);
        rig.read(0, BLOCK).unwrap();
        let first = describe(&rig);
        rig.await_closed();
        rig.reread(0, BLOCK);
        assert_eq!((describe(&rig), first.len()), (first, 4));
    });
}

#[test]
fn a_change_to_a_closed_image_counts_before_the_next_write_can_hide_it() {
    with_each_closed_image(|directory, mut rig| {
        // Under another name, so that it is not taken for one of the replica's descriptors.
        let alias = directory.path().join("alias");
        fs::hard_link(&rig.paths.image, &alias).unwrap();
        let image = writable(&alias);
        let paused = directory.monitor().pause();
        image.write_all_at(&[9], 0).unwrap();
        rig.write(BLOCK, &[2; BLOCK]).unwrap();
        assert_eq!(changes(&rig), 1);
        drop(paused);

        rig.await_closed();
        image.set_len(100).unwrap();
        until("the truncation counts unasked", || changes(&rig) == 2);
        assert_eq!(image.metadata().unwrap().len(), MIB);
    });
}

#[test]
fn a_file_that_replaces_a_closed_one_is_never_used() {
    with_each_closed_image(|directory, mut rig| {
        let aside = directory.path().join("aside");
        for path in [rig.paths.image.clone(), rig.paths.metadata.clone(), rig.paths.sums.clone()] {
            let paused = directory.monitor().pause();
            fs::rename(&path, &aside).unwrap();
            assert_eq!(rig.read(0, BLOCK).unwrap_err().kind(), UNREACHABLE);
            fs::copy(&aside, &path).unwrap();
            let error = rig.write(0, &[2; BLOCK]).unwrap_err().to_string();
            assert!(error.contains("another file has taken its place"), "{error}");
            drop(paused);
            until("it is missing", || rig.room.condition().is_missing);
            fs::rename(&aside, &path).unwrap();
            until("it is back", || !rig.room.condition().is_missing);
            assert_eq!(rig.read(0, BLOCK).unwrap(), [1; BLOCK]);
            rig.await_closed();
        }
        assert_eq!(changes(&rig), 0);

        // ext4 gives the new file the old one's inode number.
        let content = fs::read(&rig.paths.metadata).unwrap();
        fs::remove_file(&rig.paths.metadata).unwrap();
        fs::write(&rig.paths.metadata, content).unwrap();
        assert_eq!(rig.read(0, BLOCK).unwrap_err().kind(), UNREACHABLE);
    });
}

#[test]
fn a_log_that_is_removed_while_closed_takes_no_record_and_stops_nothing_else() {
    with_each_closed_image(|_, mut rig| {
        fs::remove_file(&rig.paths.log).unwrap();
        rig.write(0, &[2; BLOCK]).unwrap();
        if rig.disk().log_kind() != LogKind::Mark {
            rig.run(|disk| disk.write_log(BLOCK as u64, &[1; BLOCK])).unwrap_err();
        }
        until("that shows", || rig.room.condition().lacks_log);
        assert!(!rig.room.condition().is_missing && !rig.paths.log.exists());
    });
}

#[test]
fn a_closed_image_keeps_its_file_system_mounted_and_is_missing_under_another() {
    let Some(mount) = Mount::ext4(64 * MIB, 4096) else { return };
    let path = mount.dir.path();
    let mut rig = Rig::create(&Directory::lock(path).unwrap(), NAME, StoreKind::Auto, MIB);
    rig.write(0, &[1; BLOCK]).unwrap();
    rig.await_closed();
    let succeeds = |command: &[&str]| {
        Command::new(command[0]).args(&command[1..]).arg(path).output().unwrap().status.success()
    };
    assert!(!succeeds(&["umount"]) && !succeeds(&["mount", "-o", "remount,ro"]));
    assert!(succeeds(&["mount", "-t", "tmpfs", "tmpfs"]));
    let hidden = rig.read(0, BLOCK);
    assert!(succeeds(&["umount"]));
    assert_eq!(hidden.unwrap_err().kind(), UNREACHABLE);
    assert_eq!(rig.read(0, BLOCK).unwrap(), [1; BLOCK]);
}

#[test]
fn an_image_that_is_not_synced_stays_open_and_a_sync_that_fails_at_its_closing_is_reported() {
    // The disk has no room for what the file system will write back.
    let Some(below) = Mount::tmpfs(24 * MIB) else { return };
    let flags = ["-q", "-O", "^has_journal"];
    let Some(mount) = Mount::formatted_in(below.dir.path(), 256 * MIB, "/sbin/mkfs.ext4", &flags)
    else {
        return;
    };
    let directory = Directory::lock(mount.dir.path()).unwrap();
    let mut rig = Rig::create(&directory, NAME, StoreKind::Threads, 8 * MIB);
    let mut witness = Rig::create(&directory, "witness", StoreKind::Threads, MIB);
    let filler = below.fill();
    (0..64).for_each(|chunk| rig.write(chunk * CHUNK, &[1; CHUNK]).unwrap());
    rig.disk().submit();
    rig.disk().rest();
    for _ in 0..2 {
        witness.read(0, BLOCK).unwrap();
        witness.disk().rest();
        until("an idle image is closed", || witness.descriptors().is_empty());
    }
    assert_eq!(rig.descriptors().len(), 4);

    assert!(!rig.room.files().close(true));
    drop(filler);
    rig.run(|disk| disk.sync_image()).unwrap_err();
}
