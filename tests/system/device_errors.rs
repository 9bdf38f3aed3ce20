//! Sectors that a replica's disk cannot read, or write.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{FileExt, symlink};
use std::time::Duration;

use rustix::fs::{Advice, fadvise};

use crate::support::cluster::{Cluster, FLUSHING, await_all_current, up};
use crate::support::failing_disk::{FailingDisk, with_failing_disks};
use crate::support::model::{BLOCK, CHUNK, Model, SECTOR};
use crate::support::mount::{Mount, scratch_on};
use crate::support::nbd::{Client, EIO, Request, TRIM, WRITE};
use crate::support::process::{Process, SHARED_HOST, status};
use crate::support::scratch::Scratch;
use crate::support::{MIB, until};

/// In the order in which they must end.
struct Rig {
    cluster: Cluster,
    model: Model,
    _mounts: Vec<Mount>,
    disks: [FailingDisk; 3],
    store: &'static str,
}

impl Rig {
    fn new(has_files: bool, store: &'static str) -> Self {
        let disks = [(); 3].map(|()| FailingDisk::new(if has_files { 16 * MIB } else { 2 * MIB }));
        let formatted = disks.iter().filter(|_| has_files);
        let mounts: Vec<_> = formatted.map(|disk| Mount::ext4_on(&disk.device.path)).collect();
        let flags = disks.each_ref().map(|disk| ["--store", store, "--device", &disk.device.path]);
        let flags = flags.each_ref().map(|flags| if has_files { &flags[..2] } else { flags });
        let cluster = Cluster::with_replica_flags(scratch_on(&mounts), MIB, &flags);
        let model = cluster.fill(MIB);
        Self { cluster, model, _mounts: mounts, disks, store }
    }

    /// Makes the sector at this offset of the volume unreadable on one replica.
    fn spoil(&mut self, index: usize, offset: usize) {
        self.model.client.flush();
        let (disk, sector) = (&self.disks[index], &self.model.content[offset..][..SECTOR]);
        disk.spoil(until("the sector to reach the disk", || disk.find(sector)));
        self.drop_cache(index);
    }

    fn drop_cache(&self, index: usize) {
        let image = File::open(self.cluster.file(index, "img")).unwrap();
        image.sync_all().unwrap();
        fadvise(&image, 0, None, Advice::DontNeed).unwrap();
    }

    /// Nothing that was mapped or cached outlasts this.
    fn restart(&mut self, end: fn(&mut Cluster)) {
        end(&mut self.cluster);
        (0..3).for_each(|index| self.drop_cache(index));
        self.cluster.start_all(&mut self.model, &["--store", self.store]);
        self.cluster.await_all_current();
    }
}

fn each_layout(test: fn(Rig)) {
    with_failing_disks(|| {
        for (has_files, store) in
            [(false, "auto"), (false, "threads"), (true, "auto"), (true, "threads")]
        {
            println!("with files: {has_files}, store: {store}");
            test(Rig::new(has_files, store));
        }
    });
}

#[test]
fn a_sector_that_one_replica_cannot_read_is_written_again() {
    each_layout(|mut rig| {
        let before = rig.cluster.upheavals();
        for index in 0..3 {
            let block = index * CHUNK + BLOCK;
            rig.spoil(index, block + SECTOR);
            until("the mend", || {
                rig.model.assert_reads(block, BLOCK);
                (!rig.disks[index].has_bad_sectors()).then_some(())
            });
            assert!(rig.disks[index].failed_reads() > 0);

            // A write of the sector beside it must read the block.
            rig.spoil(index, block + 4 * CHUNK + SECTOR);
            rig.model.write(block + 4 * CHUNK, SECTOR);
            rig.model.assert_reads(block + 4 * CHUNK, BLOCK);
            rig.cluster.settle(&mut rig.model);
        }
        assert_eq!(rig.cluster.upheavals(), before);
        rig.cluster.await_verified("");
    });
}

#[test]
fn a_sector_that_no_replica_can_read_fails_its_block_alone_until_that_is_written() {
    each_layout(|mut rig| {
        let before = rig.cluster.upheavals();
        for (block, step) in [(CHUNK + BLOCK, BLOCK), (3 * CHUNK, SECTOR)] {
            (0..3).for_each(|index| rig.spoil(index, block + 2 * SECTOR));
            for offset in (block..block + BLOCK).step_by(step) {
                rig.model.assert_lost(offset..block + BLOCK);
                rig.model.write(block + BLOCK, BLOCK);
                rig.model.write(offset, step);
            }
            rig.model.assert_reads_all();
            rig.cluster.settle(&mut rig.model);
        }
        assert_eq!(rig.cluster.upheavals(), before);
        rig.cluster.await_verified("");
        assert!(!rig.disks.iter().any(FailingDisk::has_bad_sectors));
    });
}

#[test]
fn an_unreadable_sector_of_checksums_is_written_again() {
    with_failing_disks(|| {
        let mut rig = Rig::new(true, "auto");
        rig.cluster.stop_all();
        let mut sums = File::open(rig.cluster.file(0, "sums")).unwrap();
        let mut sector = [0; SECTOR];
        sums.read_exact(&mut sector).unwrap();
        rig.disks[0].spoil(rig.disks[0].find(&sector).unwrap());
        fadvise(sums, 0, None, Advice::DontNeed).unwrap();
        rig.cluster.start_all(&mut rig.model, &[]);
        rig.cluster.await_all_current();
        let before = rig.cluster.upheavals();
        rig.model.assert_reads_all();
        rig.model.write(SECTOR, BLOCK);
        rig.cluster.await_verified("--repair");
        assert_eq!(rig.cluster.upheavals(), before);
        rig.cluster.stop_and_expect(&rig.model);
        assert!(rig.disks[0].failed_reads() > 0 && !rig.disks[0].has_bad_sectors());
    });
}

#[test]
fn an_unreadable_sector_of_metadata_is_written_again() {
    with_failing_disks(|| {
        let mut rig = Rig::new(true, "auto");
        // A superblock, and the regions' entries.
        for offset in [0, 4 * BLOCK] {
            rig.cluster.stop_all();
            let (metadata, mut sector) =
                (File::open(rig.cluster.file(0, "meta")).unwrap(), [0; SECTOR]);
            metadata.read_exact_at(&mut sector, offset as u64).unwrap();
            rig.disks[0].spoil(rig.disks[0].find(&sector).unwrap());
            fadvise(metadata, 0, None, Advice::DontNeed).unwrap();
            rig.cluster.start_all(&mut rig.model, &[]);
            rig.cluster.await_all_current();
            rig.model.write(0, BLOCK);
            rig.cluster.settle(&mut rig.model);
            assert!(!rig.disks[0].has_bad_sectors());
        }
        assert!(rig.disks[0].failed_reads() >= 2);
    });
}

#[test]
fn a_sector_that_is_slow_to_fail_is_remembered_and_mended_or_refused_at_once() {
    with_failing_disks(|| {
        let mut rig = Rig::new(false, "auto");
        // Longer than the relay waits for a disk.
        rig.disks.iter().for_each(|disk| disk.delay_failures(Duration::from_millis(2500)));
        rig.spoil(0, BLOCK);
        until("the mend", || {
            rig.model.assert_reads(BLOCK, BLOCK);
            (!rig.disks[0].has_bad_sectors()).then_some(())
        });
        rig.cluster.await_all_current();

        rig.disks.iter().for_each(|disk| disk.delay_failures(Duration::from_millis(600)));
        (0..3).for_each(|index| rig.spoil(index, CHUNK));
        assert!(!rig.model.can_read(CHUNK, BLOCK));
        let failed_reads = rig.disks.each_ref().map(FailingDisk::failed_reads);
        rig.model.assert_lost(CHUNK..CHUNK + BLOCK);
        assert_eq!(rig.disks.each_ref().map(FailingDisk::failed_reads), failed_reads);
        rig.model.write(CHUNK, BLOCK);
        rig.model.assert_reads_all();
    });
}

#[test]
fn a_sector_that_cannot_be_written_fails_a_write_only_if_the_majority_needs_it() {
    with_failing_disks(|| {
        for has_files in [false, true] {
            let mut rig = Rig::new(has_files, "auto");
            let (disk, sector) = (&rig.disks[0], &rig.model.content[CHUNK..][..SECTOR]);
            disk.forbid_writes(disk.find(sector).unwrap());
            rig.model.write(CHUNK, BLOCK);
            until("the bad block to be listed", || {
                let replica = &rig.cluster.volume()["replicas"][0];
                (replica["state"] == "current" && replica["damaged_blocks"] == 1).then_some(())
            });

            rig.cluster.replicas[2].kill();
            rig.cluster.await_replica(2, "down");
            // A write that fails may take effect, so it brings what is there.
            let data = &rig.model.content[CHUNK..][..BLOCK];
            assert_eq!(rig.model.client.call(Request::new(WRITE, CHUNK, BLOCK), data), EIO);
            rig.model.write(CHUNK + BLOCK, BLOCK);
            rig.model.assert_reads_all();

            // A file system frees the sector, and a device has to write its zeros.
            let error = rig.model.client.call(Request::new(TRIM, CHUNK, 2 * CHUNK), &[]);
            assert_eq!(error, if has_files { 0 } else { EIO });
            rig.model.write(0, BLOCK);
            rig.model.assert_reads(0, CHUNK);
            assert_eq!(rig.cluster.volume()["epoch"], 1);
        }
    });
}

fn recovers_around_unreadable_sectors(mut rig: Rig) {
    (0..3).for_each(|index| rig.spoil(index, index * BLOCK));
    (0..3).for_each(|index| rig.spoil(index, CHUNK));
    rig.restart(Cluster::kill_all);
    let before = rig.cluster.upheavals();
    rig.model.assert_lost(CHUNK..CHUNK + BLOCK);
    rig.model.write(CHUNK, BLOCK);
    assert_eq!(rig.cluster.upheavals(), before);
    rig.cluster.await_verified("--repair");
    rig.restart(Cluster::stop_all);
    rig.model.assert_reads_all();
    assert!(!rig.disks.iter().any(FailingDisk::has_bad_sectors));
}

#[test]
fn recovery_after_a_crash_goes_around_unreadable_sectors() {
    each_layout(recovers_around_unreadable_sectors);
}

#[test]
fn an_unreadable_sector_under_a_mapping_kills_no_process() {
    with_failing_disks(|| recovers_around_unreadable_sectors(Rig::new(true, "mmap")));
}

/// ext4 notes a write's time in its journal before it starts the write, and so waits for a commit
/// that is stuck, even if it was told not to wait.
#[test]
fn a_stuck_journal_under_a_local_replica_stalls_no_core() {
    with_failing_disks(|| {
        let (disk, scratch) = (FailingDisk::new(64 * MIB), Scratch::in_memory());
        let mount = Mount::ext4_on(&disk.device.path);
        fs::create_dir(scratch.path("up")).unwrap();
        symlink(&mount.path, scratch.path("up/replica-2")).unwrap();
        let (_tercet, mut client) = up(&scratch, &["--size=1MiB", FLUSHING]);
        await_all_current(&scratch.path("up"));
        let image = File::open(format!("{}/vol0.img", mount.path)).unwrap();
        let mut overwrite = || {
            let before = image.metadata().unwrap().modified().unwrap();
            until("a later time", || {
                client.write(0, &vec![1; MIB]);
                (image.metadata().unwrap().modified().unwrap() > before).then_some(())
            });
        };
        overwrite();
        image.sync_all().unwrap();
        overwrite();
        std::thread::scope(|scope| {
            let _hang = disk.hang();
            scope.spawn(|| image.sync_all());
            // Each goes to another block, or it would wait for the one before it.
            let mut offsets = (0..MIB).step_by(BLOCK).cycle();
            until("the replica to be let go", || {
                client.write(offsets.next().unwrap(), &[2; BLOCK]);
                let replica = status(&scratch.path("up"))["volumes"][0]["replicas"][2].take();
                (replica["state"] != "current").then_some(())
            });
        });
        await_all_current(&scratch.path("up"));
    });
}

/// With this many images, some on the hung disk and some on the others are all but sure to share one
/// of the 64 queues of io_uring's workers. They also outnumber no disk's helper threads but their own.
#[test]
fn a_hung_disk_with_large_sectors_holds_up_no_image_on_another() {
    const VOLUMES: usize = 16;
    with_failing_disks(|| {
        let disks = [(); 3].map(|()| FailingDisk::with_sectors(128 * MIB, "4096"));
        let mounts = disks.each_ref().map(|disk| Mount::roomy_ext4_on(&disk.device.path));
        let scratch = scratch_on(&mounts);
        let volume = |index| {
            format!(
                "[[volume]]\nname = 'v{index}'\nsize = '1MiB'\ndurability = 'flush'\n\
                 replicas = ['local:replica-0', 'local:replica-1', 'local:replica-2']\n"
            )
        };
        let config = "dir = 'relay'\n".to_owned() + &(0..VOLUMES).map(volume).collect::<String>();
        let config = scratch.write("tercet.toml", config);
        let _relay = Process::start(&[&["serve", "--config", &config][..], &SHARED_HOST].concat());
        let connect = |index| Client::open(&scratch.path("relay/nbd.sock"), &format!("v{index}"));
        let mut clients: Vec<_> = (0..VOLUMES).map(|index| connect(index).unwrap()).collect();
        clients.iter_mut().for_each(|client| client.write(0, &[1; BLOCK]));
        // A frozen file system holds each write for certain, as a hung disk does sooner or later.
        let _frozen = mounts[2].freeze();
        for round in 1..4 {
            clients.iter_mut().for_each(|client| client.write(round * BLOCK, &[2; BLOCK]));
        }
    });
}
