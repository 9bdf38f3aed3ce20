//! Power cuts under real file systems, on disks whose caches lose some of what was not flushed.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, fallocate};
use serde_json::Value;

use crate::support::failing_disk::with_failing_disks;
use crate::support::load::{Load, OnClose, Writes};
use crate::support::mount::Mount;
use crate::support::process::{Process, TERCET, refusal};
use crate::support::site::Site;
use crate::support::tools::{have, run};
use crate::support::{MIB, assert_contains, gate_or_soak, lab, noise, until};

const VOLUME_BYTES: usize = 4 * MIB;

impl Site {
    fn writes_to_replay(&self) -> u64 {
        let report = run(TERCET, &["inspect", "--dir", &self.mounts[0].path, "--json"]);
        let report: Value = serde_json::from_str(&report).unwrap();
        report["volumes"][0]["copies"][0]["writes_to_replay"].as_u64().unwrap()
    }

    /// Returns the offset and the byte of two adjacent blocks that the first image lacks.
    fn cut_power_after_logged_writes(&mut self) -> (usize, u8) {
        // A checkpoint may come between the writes and the cut.
        let mut marks = 1..;
        until("writes that only the log has", || {
            let mark = marks.next().unwrap();
            let (mut client, offset) = (self.cluster.client(), usize::from(mark) * 65536);
            // The first write waits for its region's flag, whose sync would take the others along.
            [8192, 0, 4096].into_iter().for_each(|at| client.write(offset + at, &[mark; 4096]));
            self.cut_power(0.0);
            if self.writes_to_replay() >= 2 && self.cluster.image(0)[offset] != mark {
                return Some((offset, mark));
            }
            self.restart();
            None
        })
    }
}

fn survives_power_cuts(mut site: Site, oldest: fn(&Writes) -> u64) {
    // The lab is some twenty times slower.
    let (rounds, writes) =
        if lab::is_inside() { (gate_or_soak(1, 4), 200) } else { (gate_or_soak(2, 20), 600) };
    for round in 0..rounds {
        let mut client = site.cluster.client();
        client.write(0, &vec![0; VOLUME_BYTES]);
        client.flush();
        let load = Load::start(&site.cluster.socket(), VOLUME_BYTES, OnClose::Stop);
        load.await_answers(writes + fastrand::u64(..writes));
        site.cut_power([0.5, 0.0][round % 2]);
        let history = load.finish();
        site.restart();
        history.check(&site.cluster.client().read(0, VOLUME_BYTES), oldest);
    }
}

#[test]
fn no_answered_write_is_lost_with_the_power_under_ext4() {
    with_failing_disks(|| {
        let site = Site::start(3, Mount::ext4_on, "4MiB", "--durability=always");
        survives_power_cuts(site, |writes| writes.acknowledged);
    });
}

#[test]
fn no_answered_write_is_lost_with_the_power_under_xfs() {
    with_failing_disks(|| {
        if have(&["mkfs.xfs"]) {
            let site = Site::start(1, Mount::xfs_on, "4MiB", "--durability=always");
            survives_power_cuts(site, |writes| writes.acknowledged);
        }
    });
}

#[test]
#[ignore = "all_lab_tests_pass runs it"]
fn no_answered_write_is_lost_with_the_power_under_debians_kernel() {
    if !have(&["mkfs.xfs"]) {
        return;
    }
    lab::run(|| {
        with_failing_disks(|| {
            for format in [Mount::ext4_on, Mount::xfs_on] {
                let site = Site::start(1, format, "4MiB", "--durability=always");
                survives_power_cuts(site, |writes| writes.acknowledged);
            }
        });
    });
}

#[test]
fn no_flushed_write_is_lost_with_the_power() {
    with_failing_disks(|| {
        let site = Site::start(1, Mount::ext4_on, "4MiB", "--durability=flush");
        survives_power_cuts(site, |writes| writes.durable);
    });
}

#[test]
fn an_image_is_completed_from_its_log_without_a_process() {
    with_failing_disks(|| {
        let mut site = Site::start(1, Mount::ext4_on, "4MiB", "--durability=always");
        let dir = site.mounts[0].path.clone();
        assert_contains(&refusal(&["replay", "--dir", &dir]), "a process is running");
        let block = site.cut_power_after_logged_writes();
        assert_contains(&run(TERCET, &["inspect", "--dir", &dir]), "`tercet replay` adds them");
        assert_contains(&run(TERCET, &["replay", "--dir", &dir]), "replayed");
        assert_eq!(
            (&site.cluster.image(0)[block.0..][..4096], site.writes_to_replay()),
            (&[block.1; 4096][..], 0)
        );
        assert_contains(&run(TERCET, &["replay", "--dir", &dir]), "lacks nothing");
        site.restart();
        assert_eq!(site.cluster.client().read(block.0, 4096), [block.1; 4096]);
    });
}

#[test]
fn a_sector_that_refuses_a_replay_costs_neither_the_start_nor_the_later_writes() {
    with_failing_disks(|| {
        let mut site = Site::start(1, Mount::ext4_on, "4MiB", "--durability=always");
        let (offset, mark) = site.cut_power_after_logged_writes();
        let image = File::options().write(true).open(site.cluster.file(0, "img")).unwrap();
        let old = noise(1, 4096);
        image.write_all_at(&old, offset as u64).and_then(|()| image.sync_all()).unwrap();
        site.disks[0].forbid_writes(site.disks[0].find(&old[..512]).unwrap());
        let (code, text) = Process::spawn(&["replay", "--dir", &site.mounts[0].path]).outcome();
        assert_eq!(code, Some(1));
        assert_contains(&text, "may lack 2 writes");
        assert_eq!(site.cluster.image(0)[offset + 4096..][..4096], [mark; 4096]);
        site.cluster.restart_replica(0);
        site.cluster.relay = site.cluster.spawn_relay("relay", &[]);
        site.cluster.relay.await_log("accept-loss");
    });
}

#[test]
fn a_replay_on_a_full_disk_takes_its_room_from_the_reserve() {
    with_failing_disks(|| {
        let mut site = Site::start(1, Mount::ext4_on, "4MiB", "--durability=always");
        let (offset, mark) = site.cut_power_after_logged_writes();
        let filler = File::create(format!("{}/filler", site.mounts[0].path)).unwrap();
        for step in [MIB as u64, 4096] {
            let end = || filler.metadata().unwrap().len();
            while fallocate(&filler, FallocateFlags::empty(), end(), step).is_ok() {}
        }
        site.restart();
        assert_eq!(site.cluster.client().read(offset, 8192), [mark; 8192]);
    });
}

#[test]
fn a_log_that_went_missing_with_the_power_is_not_taken_for_an_empty_one() {
    with_failing_disks(|| {
        let mut site = Site::start(1, Mount::ext4_on, "4MiB", "--durability=always");
        site.cluster.client().write(0, &[1; 4096]);
        site.cut_power(0.0);
        fs::remove_file(format!("{}/vol0.redo", site.mounts[0].path)).unwrap();
        site.cluster.restart_replica(0);
        site.cluster.relay = site.cluster.spawn_relay("relay", &[]);
        site.cluster.relay.await_log("accept-loss");
        assert_eq!(site.cluster.volume()["state"], "recovering");
    });
}
