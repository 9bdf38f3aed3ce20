//! Backups, restores and a live migration, by the commands of docs/backup.md.

use std::fs;
use std::io::{BufRead, BufReader, Lines, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde_json::Value;

use crate::support::nbd::{Client, Request, TRIM, WRITE_ZEROES};
use crate::support::process::{Process, SHARED_HOST, TERCET};
use crate::support::scratch::Scratch;
use crate::support::tools::{have, run};
use crate::support::{MIB, WAIT_TIMEOUT, assert_same_bytes, noise, until};

const PAGE: &str = include_str!("../../docs/backup.md");
/// qcow2's unit.
const CLUSTER: usize = 64 << 10;

/// The code blocks of one section that are in this language.
fn blocks<const N: usize>(heading: &str, language: &str) -> [&'static str; N] {
    let section = PAGE.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
    let blocks = section.split("```").skip(1).step_by(2);
    let blocks = blocks.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n'));
    blocks.collect::<Vec<_>>().try_into().unwrap()
}

/// The directory in which the page's commands run.
struct Host {
    _tercet: Process,
    scratch: Scratch,
}

impl Host {
    fn start(size: &str) -> Self {
        let scratch = Scratch::in_memory();
        let up = ["up", "--dir", &scratch.path("tercet-data"), "--size", size];
        Self { _tercet: Process::start(&[&up[..], &SHARED_HOST].concat()), scratch }
    }

    fn spawn(&self, script: &str) -> Process {
        let programs = Path::new(TERCET).parent().unwrap().display();
        let path = format!("{programs}:{}", std::env::var("PATH").unwrap());
        let mut bash = Command::new("bash");
        Process::of(
            bash.args(["-ec", script]).env("PATH", path).current_dir(self.scratch.path(".")),
        )
    }

    #[track_caller]
    fn run(&self, script: &str) -> String {
        self.spawn(script).succeeds()
    }

    fn open(&self, export: &str) -> Client {
        Client::open(&self.scratch.path("tercet-data/nbd.sock"), export).unwrap()
    }

    #[track_caller]
    fn assert_holds(&self, export: &str, expected: &[u8]) {
        let mut client = self.open(export);
        for (offset, piece) in (0..).step_by(MIB).zip(expected.chunks(MIB)) {
            assert_same_bytes(&client.read(offset, piece.len()), piece, export);
        }
    }

    /// A day's writes, trims and zeroings. Returns how many of qcow2's clusters they touch.
    fn work(&self, seed: u64, image: &mut [u8]) -> usize {
        let (mut client, mut dice) = (self.open("vol0"), fastrand::Rng::with_seed(seed));
        let mut touched = vec![false; image.len().div_ceil(CLUSTER)];
        for number in 0..40 {
            let length = dice.choice([512, 4096, 4608, 200 << 10]).unwrap();
            let offset = dice.usize(..=(image.len() - length) / 512) * 512;
            let range = &mut image[offset..][..length];
            if let Some(&kind) = [TRIM, WRITE_ZEROES].get(number % 5) {
                range.fill(0);
                assert_eq!(client.call(Request::new(kind, offset, length), &[]), 0);
            } else {
                dice.fill(range);
                client.write(offset, range);
            }
            touched[offset / CLUSTER..(offset + length).div_ceil(CLUSTER)].fill(true);
        }
        touched.into_iter().filter(|&is_touched| is_touched).count()
    }

    /// Of one file alone, without those that it builds on.
    fn clusters_in(&self, file: &str) -> usize {
        let map = run("qemu-img", &["map", "--output=json", &self.scratch.path(file)]);
        let extents: Vec<Value> = serde_json::from_str(&map).unwrap();
        let own = extents.iter().filter(|extent| extent["depth"] == 0 && extent["data"] == true);
        own.map(|extent| extent["length"].as_u64().unwrap() as usize).sum::<usize>() / CLUSTER
    }

    fn await_no_clients(&self) {
        let dir = self.scratch.path("tercet-data");
        until("the clients to leave", || {
            let volumes = crate::support::process::status(&dir)["volumes"].take();
            let has_none = |volume: &Value| volume["clients"].as_array().unwrap().is_empty();
            volumes.as_array().unwrap().iter().all(has_none).then_some(())
        });
    }
}

#[test]
fn a_full_backup_and_three_incremental_ones_restore_to_the_last_snapshot() {
    if !have(&["qemu-img", "qemu-io", "nbdinfo"]) {
        return;
    }
    let ([script, days, check], [_, _, restore]) =
        (blocks("Backups", "sh"), blocks("Restoring", "sh"));
    let (host, mut image) = (Host::start("40MiB"), noise(1, 32 * MIB));
    host.scratch.write("backup", script);
    host.open("vol0").write(0, &image);
    image.resize(40 * MIB, 0);
    let days: [&str; 4] = days.lines().collect::<Vec<_>>().try_into().unwrap();
    for (day, command) in (0..).zip(days) {
        let mut touched = 0;
        if day == 2 {
            // The change lies past the older snapshot's end, and is longer than one read of qemu-io.
            host.run("tercet volume grow vol0 --size 72MiB --dir tercet-data");
            image.resize(72 * MIB, 0);
            image[52 * MIB..].copy_from_slice(&noise(2, 20 * MIB));
            host.open("vol0").write(52 * MIB, &image[52 * MIB..]);
            touched = 20 * MIB / CLUSTER;
        }
        touched += host.work(day, &mut image);
        host.run(command);
        let copied = host.clusters_in(&format!("{}.qcow2", command.split(' ').nth(2).unwrap()));
        assert!(copied > 0 && (day == 0 || copied <= touched), "{command}: {copied} of {touched}");
    }
    host.work(9, &mut image.clone());
    host.run(check);
    host.assert_holds("vol0/thu", &image);
    host.run(restore);
    host.assert_holds("restored", &image);
}

#[test]
fn a_backup_that_cannot_read_its_changes_leaves_no_file_and_keeps_the_last_snapshot() {
    if !have(&["qemu-img", "qemu-io", "nbdinfo"]) {
        return;
    }
    let (host, [script, _, _]) = (Host::start("1MiB"), blocks("Backups", "sh"));
    host.scratch.write("backup", script);
    host.run("bash backup mon");
    host.run("cp mon.qcow2 sun.qcow2");
    assert!(!host.spawn("bash backup tue sun").exit_status().success());
    assert!(!fs::exists(host.scratch.path("tue.qcow2")).unwrap());
    host.open("vol0/mon");

    // A name that comes round again would replace the full backup.
    host.run("bash backup wed mon");
    let full = host.scratch.read("mon.qcow2");
    assert!(!host.spawn("bash backup mon wed").exit_status().success());
    assert_eq!(host.scratch.read("mon.qcow2"), full);
}

#[test]
fn a_snapshot_is_restored_as_a_clone_and_by_a_rollback() {
    let ([take], [clone, roll_back, _]) = (blocks("Snapshots", "sh"), blocks("Restoring", "sh"));
    let (host, mut before) = (Host::start("4MiB"), vec![0; 4 * MIB]);
    host.work(1, &mut before);
    assert!(host.run(take).matches("before-upgrade").count() > 1);
    let mut after = before.clone();
    host.work(2, &mut after);
    host.run(clone);
    host.assert_holds("trial", &before);
    host.await_no_clients();
    host.run(roll_back);
    host.assert_holds("vol0", &before);
    host.assert_holds("vol0/before-rollback", &after);
}

struct Monitor {
    socket: UnixStream,
    messages: Lines<BufReader<UnixStream>>,
}

impl Monitor {
    fn connect(path: &str) -> Self {
        let socket = until("QEMU's monitor", || UnixStream::connect(path).ok());
        socket.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
        let mut monitor =
            Self { messages: BufReader::new(socket.try_clone().unwrap()).lines(), socket };
        writeln!(monitor.socket, r#"{{"execute": "qmp_capabilities"}}"#).unwrap();
        monitor
    }

    /// Sends the commands, and waits for the event. Nothing may fail meanwhile.
    fn send_until(&mut self, commands: &str, event: &str) {
        self.socket.write_all(commands.as_bytes()).unwrap();
        loop {
            let message: Value = self.messages.next().unwrap().unwrap().parse().unwrap();
            assert!(message["error"].is_null() && message["data"]["error"].is_null(), "{message}");
            if message["event"] == event {
                return;
            }
        }
    }
}

/// QEMU's storage daemon has a virtual machine's block layer, and a client of its export is the guest.
#[test]
fn a_guest_that_keeps_writing_moves_to_a_volume() {
    if !have(&["qemu-storage-daemon"]) {
        return;
    }
    let ([create], [begin, switch]) = (blocks("Moving", "sh"), blocks("Moving", "json"));
    let (host, mut image) = (Host::start("1MiB"), noise(1, 8 * MIB));
    image.resize(64 * MIB, 0);
    host.scratch.write("old.raw", &image);
    host.run(create);
    let _qemu = host.spawn(
        "exec qemu-storage-daemon --blockdev file,node-name=file0,filename=old.raw \
         --blockdev raw,node-name=disk0,file=file0 --nbd-server addr.type=unix,addr.path=guest.sock \
         --export nbd,id=guest,node-name=disk0,writable=on \
         --chardev socket,id=qmp,path=qmp.sock,server=on,wait=off --monitor chardev=qmp",
    );
    let mut monitor = Monitor::connect(&host.scratch.path("qmp.sock"));
    let mut guest = Client::open(&host.scratch.path("guest.sock"), "disk0").unwrap();
    let mut dice = fastrand::Rng::with_seed(2);
    let mut write = |image: &mut [u8]| {
        let offset = dice.usize(..image.len() / 4096) * 4096;
        dice.fill(&mut image[offset..][..4096]);
        guest.write(offset, &image[offset..][..4096]);
    };
    let has_moved = AtomicBool::new(false);
    std::thread::scope(|scope| {
        // Bounded, so that the copy catches up however slow the machine is.
        let busy = (0..5000).take_while(|_| !has_moved.load(Relaxed));
        scope.spawn(|| busy.for_each(|_| write(&mut image)));
        monitor.send_until(begin, "BLOCK_JOB_READY");
        monitor.send_until(switch, "BLOCK_JOB_COMPLETED");
        has_moved.store(true, Relaxed);
    });
    write(&mut image);
    host.assert_holds("guest", &image);
    assert!(host.scratch.read("old.raw") != image, "the guest still writes to its old disk");
}
