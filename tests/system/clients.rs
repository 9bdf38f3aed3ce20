//! The clients that people really use.

use std::fs;

use serde_json::Value;

use crate::support::cluster::{Cluster, Fabric, await_all_current, up};
use crate::support::process::Process;
use crate::support::scratch::Scratch;
use crate::support::tools::{file_tree, fio_verifies, have, run, uri};
use crate::support::{MIB, assert_contains, assert_same_bytes, noise};

fn an_ext4_image_survives_a_restart(scratch: &Scratch) {
    if !have(&["qemu-img", "mkfs.ext4", "e2fsck"]) {
        return;
    }
    let source = scratch.path("source.ext4");
    run("mkfs.ext4", &["-q", "-d", &file_tree(scratch, 12), &source, "64M"]);
    let uri = uri(&scratch.path("up/nbd.sock"));

    let (mut tercet, mut client) = up(scratch, &["--size", "64MiB"]);
    // The source's holes must replace this.
    client.write(32 * MIB, &noise(1, 32 * MIB));
    run("qemu-img", &["convert", "-n", "-f", "raw", "-O", "raw", &source, &uri]);
    tercet.stop();

    let (mut tercet, _) = up(scratch, &[]);
    run("qemu-img", &["compare", "-f", "raw", "-F", "raw", &source, &uri]);
    await_all_current(&scratch.path("up"));
    tercet.stop();
    for index in 0..3 {
        let image = format!("up/replica-{index}/vol0.img");
        assert_same_bytes(&scratch.read(&image), &scratch.read("source.ext4"), &image);
    }
    run("e2fsck", &["-fn", &scratch.path("up/replica-2/vol0.img")]);
}

#[test]
fn qemu_img_on_tmpfs() {
    an_ext4_image_survives_a_restart(&Scratch::in_memory());
}

#[test]
fn qemu_img_on_a_disk() {
    an_ext4_image_survives_a_restart(&Scratch::on_disk());
}

fn fio_verifies_over_nbd(socket: &str, size: &str) {
    fio_verifies(&["--ioengine=nbd", "--uri", &uri(socket)], size);
}

fn fio_nbdcopy_and_nbdinfo(mut cluster: Cluster) {
    if !have(&["fio", "nbdcopy", "nbdinfo"]) {
        return;
    }
    let uri = uri(&cluster.socket());
    let info: Value = serde_json::from_str(&run("nbdinfo", &["--json", "--list", &uri])).unwrap();
    let export = &info["exports"][0];
    assert_eq!(info["protocol"], "newstyle-fixed");
    assert_eq!(export["export-name"], "vol0");
    assert_eq!(export["export-size"], 64 * MIB);
    assert_eq!(export["block_size_minimum"], 512);
    assert_eq!(export["block_size_maximum"], 32 * MIB);
    for ability in ["can_flush", "can_fua", "can_trim", "can_zero", "can_multi_conn"] {
        assert_eq!(export[ability], true, "{ability}");
    }

    fio_verifies_over_nbd(&cluster.socket(), "64m");

    let mut content = noise(2, 64 * MIB);
    content[5 * MIB..21 * MIB].fill(0);
    run("nbdcopy", &["--flush", &cluster.scratch.write("in", &content), &uri]);
    run("nbdcopy", &[&uri, &cluster.scratch.path("out")]);
    assert_same_bytes(&cluster.scratch.read("out"), &content, "the copy");
    cluster.await_all_current();
    assert_same_bytes(&cluster.stop_and_compare(), &content, "the image");
}

#[test]
fn fio_and_libnbd_over_shm() {
    fio_nbdcopy_and_nbdinfo(Cluster::start(Fabric::Shm, "64MiB"));
}

#[test]
fn fio_and_libnbd_over_tcp_to_disks() {
    fio_nbdcopy_and_nbdinfo(Cluster::start_in(Scratch::on_disk(), Fabric::Tcp, "64MiB"));
}

#[test]
#[cfg(feature = "verbs")]
#[ignore = "all_lab_tests_pass runs it"]
fn the_kernel_keeps_ext4_on_rdma() {
    if !have(&["nbd-client", "mkfs.ext4", "e2fsck", "fio"]) {
        return;
    }
    crate::support::lab::run(|| {
        let (fio_bytes, copies) = crate::support::gate_or_soak(("3m", 2), ("8m", 8));
        let mut cluster = Cluster::start(Fabric::Rdma, "64MiB");
        fio_verifies_over_nbd(&cluster.socket(), fio_bytes);
        let (tree, mount) = (file_tree(&cluster.scratch, copies), cluster.scratch.path("mount"));
        fs::create_dir(&mount).unwrap();
        run("modprobe", &["-a", "nbd", "crc32c_generic", "ext4"]);
        run("nbd-client", &["-unix", &cluster.socket(), "/dev/nbd0", "-name", "vol0", "-C", "2"]);
        run("mkfs.ext4", &["-q", "/dev/nbd0"]);
        run("mount", &["/dev/nbd0", &mount]);
        run("cp", &["-r", &tree, &mount]);
        run("umount", &[&mount]);
        // So that the comparison reads from the replicas.
        fs::write("/proc/sys/vm/drop_caches", "3").unwrap();
        run("mount", &["/dev/nbd0", &mount]);
        run("diff", &["-r", &tree, &format!("{mount}/tree")]);
        run("umount", &[&mount]);
        run("nbd-client", &["-d", "/dev/nbd0"]);
        cluster.await_all_current();
        cluster.stop_and_compare();
        run("e2fsck", &["-fn", &cluster.scratch.path("replica-1/vol0.img")]);
    });
}

#[test]
fn the_lines_that_up_prints_can_be_pasted() {
    if !have(&["qemu-img", "fio"]) {
        return;
    }
    let scratch = Scratch::in_memory();
    let dir = scratch.path("it's a $dir & more");
    for listener_flags in [&[][..], &["--nbd", "tcp:localhost:0"]] {
        let mut tercet =
            Process::start(&[&["up", "--dir", &dir, "--size", "1MiB"], listener_flags].concat());
        let line = |program: &str| {
            crate::support::until(program, || {
                tercet.output().lines().find(|line| line.contains(program)).map(String::from)
            })
        };
        assert_contains(&run("sh", &["-c", &line("qemu-img info")]), "virtual size: 1 MiB");
        assert_contains(&run("sh", &["-c", &line("fio --name")]), "err= 0");
        assert_contains(&line("nbd-client"), "/dev/nbd0 -name vol0");
        tercet.stop();
    }
    assert_ne!(fs::read(format!("{dir}/replica-0/vol0.img")).unwrap(), vec![0; MIB]);
}
