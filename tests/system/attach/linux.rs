//! Linux's own drivers, in the lab: ext4 and fio go on through each kind of failure.

use std::fs;
use std::process::Command;

use super::{attach, fail_over};
use crate::support::cluster::{Cluster, Fabric};
use crate::support::process::{Process, command_in, status};
use crate::support::scratch::Scratch;
use crate::support::tools::{fio_report, have};
use crate::support::{MIB, lab, until};

const WORKLOAD: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/system/attach/workload");
const PROGRAMS: [&str; 3] = ["fio", "mkfs.ext4", "resize2fs"];

/// Until the relay in `dir` has served some more reads. Only fio's verification makes that many.
fn await_progress(cluster: &Cluster, dir: &str, workload: &Process, bytes: usize) {
    let read = || status(&cluster.scratch.path(dir))["cores"][0]["bytes_read"].as_u64().unwrap();
    let wanted = read() + bytes as u64;
    until("fio to go on", || {
        assert!(!workload.has_ended(), "the workload has ended: {}", workload.output());
        (read() >= wanted).then_some(())
    });
}

/// Returns the process that attaches the volume in the end.
fn inflict_failures(
    cluster: &mut Cluster,
    mut process: Process,
    flags: &[&str],
    workload: &Process,
) -> Process {
    let ready = process.ready_line();
    await_progress(cluster, "relay", workload, 4 * MIB);
    fail_over(cluster);
    await_progress(cluster, "next", workload, MIB);
    cluster.replicas[0].kill();
    await_progress(cluster, "next", workload, MIB);
    for end in [Process::kill, Process::stop] {
        end(&mut process);
        process = attach(cluster, flags);
        assert_eq!(process.ready_line(), ready);
        await_progress(cluster, "next", workload, MIB);
    }
    command_in(&cluster.scratch.path("next"), "volume grow --size 96MiB").succeeds();
    await_progress(cluster, "next", workload, MIB);
    process
}

fn finish(workload: Process, dir: &Scratch, size_bytes: usize) {
    fs::rename(dir.write("next", size_bytes.to_string()), dir.path("size")).unwrap();
    let report = fio_report(&workload.succeeds());
    let job = &report["jobs"][0];
    assert!(job["error"] == 0 && job["read"]["io_bytes"].as_u64() > Some(0), "{report}");
}

/// The cluster runs outside the guest, as in real use. So this has a machine of its own.
#[test]
fn a_guest_on_vhost_user_sees_no_error() {
    if !have(&PROGRAMS) || !lab::is_available() {
        return;
    }
    let (mut cluster, out) = (Cluster::start(Fabric::Shm, "64MiB"), Scratch::in_memory());
    let socket = cluster.scratch.path("disk.sock");
    let flags = ["--vhost-user", &socket];
    let process = attach(&cluster, &flags);
    let script = r#"modprobe -a virtio_blk crc32c_generic && test -d /sys/block/vda/mq/1 && "$0" /dev/vda /lab-out"#;
    let mut guest = Command::new(lab::SCRIPT);
    guest.env("LAB_OUT", out.path("")).args(["--memory", "1024"]).args(flags);
    let workload = Process::of(guest.args(["--", "sh", "-c", script, WORKLOAD]));
    let process = inflict_failures(&mut cluster, process, &flags, &workload);
    finish(workload, &out, 96 * MIB);
    process.await_log("the VMM has left");
}

#[cfg(feature = "ublk")]
#[test]
#[ignore = "all_lab_tests_pass runs it"]
fn a_ublk_device_sees_no_error_and_is_removed_only_when_unused() {
    use rustix::process::Signal;

    use crate::support::tools::run;

    if !have(&PROGRAMS) {
        return;
    }
    lab::run(|| {
        run("modprobe", &["ublk_drv"]);
        let (mut cluster, out) = (Cluster::start(Fabric::Shm, "64MiB"), Scratch::in_memory());
        let process = attach(&cluster, &["--ublk"]);
        let device = process.address("block device");
        let limit = device.replace("/dev", "/sys/block") + "/queue/nr_requests";
        assert_eq!(fs::read_to_string(limit).unwrap(), "127\n");
        let workload = Process::of(Command::new(WORKLOAD).args([&device, &out.path("")]));
        let mut process = inflict_failures(&mut cluster, process, &["--ublk"], &workload);
        process.await_log("only from 6.16 on");
        finish(workload, &out, 64 * MIB);

        Process::spawn(&["detach", &device]).fails_with("stop that with SIGINT");
        let (opened, exists) = (fs::File::open(&device).unwrap(), || fs::exists(&device).unwrap());
        process.signal(Signal::INT);
        assert!(process.exit_status().success() && exists());
        super::spawn_attach(&cluster, &["--ublk", "--read-only"]).fails_with("could only read");
        // As if a process had died at the very start of its recovery.
        let number = device["/dev/ublkb".len()..].parse().unwrap();
        let control = libublk::ctrl::UblkCtrl::new_simple(number).unwrap();
        until("a recovery to begin", || {
            control.start_user_recover().ok().filter(|&code| code == 0)
        });
        attach(&cluster, &["--ublk"]).stop();
        Process::spawn(&["detach", &device]).succeeds();
        drop(opened);
        assert!(!exists());

        process = attach(&cluster, &["--ublk"]);
        let device = process.address("block device");
        assert_eq!(run("blockdev", &["--getsize64", &device]).trim(), (96 * MIB).to_string());
        process.signal(Signal::INT);
        assert!(process.exit_status().success() && !fs::exists(&device).unwrap());
    });
}
