//! `tercet volume import`, in place and as a copy.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::Path;

use serde_json::Value;

use crate::support::cluster::{Cluster, Fabric, up};
use crate::support::loop_device::{Loop, with_loop_devices};
use crate::support::mount::{Mount, scratch_on};
use crate::support::nbd::Client;
use crate::support::process::{Process, error_code, status};
use crate::support::scratch::Scratch;
use crate::support::tools::{have, run};
use crate::support::{MIB, assert_contains, assert_same_bytes, noise, until};
use crate::watching::{await_event, await_report};

/// More than a region, and it ends in part of a block.
const SIZE: usize = 70 * MIB + 1536;
const DATA_BYTES: usize = 2 * MIB;

/// A file with holes, and its content. Its runs of data cross the ends of chunks and of a region.
fn sparse_image(scratch: &Scratch) -> (String, Vec<u8>) {
    let (path, mut content) = (scratch.path("disk.raw"), vec![0; SIZE]);
    let file = File::create(&path).unwrap();
    for (offset, length) in
        [(512, 512), (MIB - 4096, MIB), (64 * MIB - 8192, MIB / 2), (SIZE - 1024, 1024)]
    {
        content[offset..][..length].copy_from_slice(&noise(offset as u64, length));
        file.write_all_at(&content[offset..][..length], offset as u64).unwrap();
    }
    (path, content)
}

fn volume(dir: &str) -> Option<Value> {
    status(dir)["volumes"].as_array()?.iter().find(|volume| volume["name"] == "db").cloned()
}

/// Each image comes to hold the content, and the volume `db` serves it and takes a write.
#[track_caller]
fn assert_imported(dir: &str, images: &[String], content: &[u8]) {
    for image in images {
        until(image, || (fs::read(image).unwrap() == content).then_some(()));
    }
    let mut client = Client::open(&format!("{dir}/nbd.sock"), "db").unwrap();
    for (part, offset) in content.chunks(8 * MIB).zip((0..).step_by(8 * MIB)) {
        assert_same_bytes(&client.read(offset, part.len()), part, "the volume");
    }
    client.write(0, &content[..4096]);
    let found = volume(dir).unwrap();
    assert!(found["members"] == images.len() && found["importing"].is_null(), "{found}");
}

fn images_of(cluster: &Cluster) -> Vec<String> {
    (0..3).map(|index| cluster.scratch.path(&format!("replica-{index}/db.img"))).collect()
}

#[track_caller]
fn assert_sparse(images: &[String]) {
    for image in images {
        let bytes = fs::metadata(image).unwrap().blocks() * 512;
        assert!(bytes <= 4 * DATA_BYTES as u64, "{image} takes {bytes} bytes");
    }
}

fn inode(path: &str) -> u64 {
    fs::metadata(path).unwrap().ino()
}

#[test]
fn a_file_beside_a_replica_becomes_its_image_and_gets_checksums() {
    for scratch in [Scratch::in_memory(), Scratch::on_disk()] {
        let mut cluster = Cluster::start_in(scratch, Fabric::Tcp, "1MiB");
        let ((path, content), dir) =
            (sparse_image(&cluster.scratch), cluster.scratch.path("relay"));
        let (images, before) = (images_of(&cluster), inode(&path));
        let answer = cluster.command(&format!("volume import db --image {path}")).succeeds();
        assert_contains(&answer, &format!("in place; {path} has moved"));
        assert!(inode(&images[0]) == before && !Path::new(&path).exists());
        assert_eq!(fs::metadata(&images[0]).unwrap().mode() & 0o777, 0o600);
        assert_imported(&dir, &images, &content);
        assert_sparse(&images);
        assert_eq!(await_event(&dir, "imported")["cause"], path);

        let is_summed = |it: &Value| it["state"] == "current" && it["needs_check"].is_null();
        until("checksums", || {
            volume(&dir)?["replicas"].as_array()?.iter().all(is_summed).then_some(())
        });
        // Only its checksums can tell which of two copies has gone bad.
        cluster.replicas[2].stop();
        let image = File::options().write(true).open(&images[0]).unwrap();
        image.write_all_at(&[7; 4096], MIB as u64).unwrap();
        until("the block to be mended", || {
            cluster.command("verify --repair --volume db").outcome();
            (fs::read(&images[0]).unwrap() == content).then_some(())
        });
        assert_same_bytes(&fs::read(&images[1]).unwrap(), &content, "the other image");
    }
}

#[test]
fn any_other_file_is_copied_with_its_holes_and_stays_as_it_is() {
    let (cluster, elsewhere) = (Cluster::start(Fabric::Shm, "1MiB"), Scratch::on_disk());
    let (dir, images) = (cluster.scratch.path("relay"), images_of(&cluster));
    let ((far, content), (near, _)) = (sparse_image(&elsewhere), sparse_image(&cluster.scratch));
    File::options()
        .write(true)
        .open(&far)
        .unwrap()
        .write_all_at(&vec![0; 16 * MIB], 8 << 20)
        .unwrap();
    let import = |path: &str, flags: &str, part: &str| {
        let answer = cluster.command(&format!("volume import db --image {path}{flags}")).succeeds();
        assert_contains(&answer, &format!("as a copy of {path}"));
        assert_contains(&answer, part);
        assert_imported(&dir, &images, &content);
        assert_sparse(&images);
        assert_same_bytes(&fs::read(path).unwrap(), &content, path);
        assert_eq!(error_code(&dir, &format!("volume import db --image {path}")), "volume-exists");
        until("the deletion", || {
            (cluster.command("volume delete db --yes").outcome().0 == Some(0)).then_some(())
        });
    };
    import(&far, "", "on another mount");
    import(&near, " --copy", "70.0 MiB");
    fs::set_permissions(&near, fs::Permissions::from_mode(0o444)).unwrap();
    import(&near, "", "it is read-only");
}

#[test]
fn what_is_no_raw_image_is_refused_with_a_command_that_makes_one() {
    if !have(&["qemu-img", "qemu-nbd", "gzip"]) {
        return;
    }
    let scratch = Scratch::in_memory();
    let (_tercet, _) = up(&scratch, &["--size=1MiB", "--replicas=1"]);
    let (dir, content) = (scratch.path("up"), noise(1, MIB));
    let (raw, given) = (scratch.write("disk.raw", &content), scratch.path("it's given"));
    let refusal = |path: &str| {
        let mut command =
            Process::spawn(&["volume", "import", "db", "--image", path, "--dir", &dir]);
        assert_eq!(command.outcome().0, Some(1));
        command.log()
    };
    let follow_advice = || {
        let advice = refusal(&given);
        run(
            "sh",
            &["-c", &format!("cd {} && {}", scratch.path(""), advice.split('`').nth(1).unwrap())],
        );
    };
    for format in [
        "qcow2",
        "qcow",
        "qed",
        "vmdk",
        "vdi",
        "vhdx",
        "vpc",
        "vpc -o subformat=fixed",
        "parallels",
    ] {
        let words = ["convert", &raw, &given, "-O"].into_iter().chain(format.split(' '));
        run("qemu-img", &words.collect::<Vec<_>>());
        follow_advice();
        assert_same_bytes(&scratch.read("NEW.raw")[..MIB], &content, format);
        fs::remove_file(scratch.path("NEW.raw")).unwrap();
    }
    run("gzip", &["--keep", &raw]);
    fs::rename(format!("{raw}.gz"), &given).unwrap();
    follow_advice();
    assert_same_bytes(&scratch.read("NEW.raw"), &content, "the unpacked image");

    assert_contains(&refusal(&scratch.write("empty", "")), "it is empty");
    assert_contains(&refusal(&scratch.path("none")), "No such file");
    assert_contains(&refusal(&dir), "neither a file nor a block device");
    let socket = scratch.path("qemu.sock");
    let qemu = Process::of(
        std::process::Command::new("qemu-nbd").args(["-t", "-f", "raw", "-k", &socket, &raw]),
    );
    until("QEMU to serve it", || Client::open(&socket, "").ok());
    assert_eq!(error_code(&dir, &format!("volume import db --image {raw}")), "in-use");
    drop(qemu);
    assert_eq!(volume(&dir), None);

    fs::write(&given, &content[..5000]).unwrap();
    follow_advice();
    Process::spawn(&["volume", "import", "db", "--image", &given, "--dir", &dir]).succeeds();
    let padded = [&content[..5000], &[0; 120]].concat();
    assert_imported(&dir, &[scratch.path("up/replica-0/db.img")], &padded);
}

#[test]
fn an_import_in_place_that_fails_leaves_the_file_and_no_volume() {
    let mut cluster = Cluster::start(Fabric::Tcp, "1MiB");
    let ((path, content), dir) = (sparse_image(&cluster.scratch), cluster.scratch.path("relay"));
    let import = format!("volume import db --image {path}");
    cluster.replicas[2].stop();
    cluster.command(&import).fails_with(&format!("db is not imported, and {path} is as it was"));
    assert_same_bytes(&fs::read(&path).unwrap(), &content, "the file");
    assert!(volume(&dir).is_none() && fs::metadata(&path).unwrap().nlink() == 1);

    cluster.restart_replica(2);
    cluster.await_all_current();
    cluster.command(&import).succeeds();
    assert_imported(&dir, &images_of(&cluster), &content);
}

/// Kills the relay while a full disk holds the import up, and starts it again with room on the disks.
fn cut_off_import(
    cluster: &mut Cluster,
    full: &[Mount],
    words: &str,
    has_stalled: fn(&Value) -> bool,
) {
    let dir = cluster.scratch.path("relay");
    let ballast = |mount: &Mount| format!("{}/ballast", mount.path);
    full.iter().for_each(|mount| fs::write(ballast(mount), vec![1; 32 * MIB]).unwrap());
    let command = cluster.command(words);
    until("the import to stall", || volume(&dir).filter(has_stalled));
    // A device is open to only one program, so the command itself finds that in use.
    assert_eq!(
        error_code(&dir, words),
        if words.contains("/dev/loop") { "in-use" } else { "busy" }
    );
    cluster.relay.kill();
    command.fails_with("ended before it answered");
    full.iter().for_each(|mount| fs::remove_file(ballast(mount)).unwrap());
    cluster.restart_relay();

    await_report(&dir, 1, "has not finished, so it takes no clients");
    until("it to serve", || volume(&dir).filter(|it| it["snapshots"]["mode"] == "receiving"));
    assert!(Client::open(&cluster.socket(), "db").is_err());
    assert_eq!(error_code(&dir, "snapshot create a --volume db"), "read-only");
}

#[test]
fn a_copy_from_a_device_that_is_cut_off_is_not_served_and_can_be_repeated() {
    with_loop_devices(|| {
        let (mounts, disks) = ([64 * MIB; 3].map(Mount::tmpfs), Scratch::in_memory());
        let mut cluster = Cluster::start_in(scratch_on(&mounts), Fabric::Shm, "1MiB");
        let (dir, mut content) = (cluster.scratch.path("relay"), noise(1, 32 * MIB));
        let device = Loop::new(&disks, "disk", &content, "512");
        let import = format!("volume import db --image {} --snapshot-every 1s", device.path);
        cut_off_import(&mut cluster, &mounts, &import, |volume| volume["full"] == true);
        let other = format!("volume import db --image {}", disks.write("other", &content));
        assert_eq!(error_code(&dir, &other), "volume-exists");
        assert_eq!(volume(&dir).unwrap()["snapshots"]["count"], 0);

        // The first attempt has written this part.
        content[..MIB].fill(0);
        File::options()
            .write(true)
            .open(&device.path)
            .unwrap()
            .write_all_at(&content[..MIB], 0)
            .unwrap();
        cluster.command(&import).succeeds();
        assert_imported(&dir, &images_of(&cluster), &content);
        await_event(&dir, "snapshot-created");
    });
}

#[test]
fn an_import_in_place_that_is_cut_off_by_a_full_device_is_deleted_or_repeated_without_harm() {
    with_loop_devices(|| {
        let mounts = [128 * MIB, 128 * MIB, 64 * MIB].map(Mount::tmpfs);
        let mut cluster = Cluster::start_in(scratch_on(&mounts), Fabric::Shm, "1MiB");
        let (dir, content) = (cluster.scratch.path("relay"), noise(1, 32 * MIB));
        let path = format!("{}/disk.raw", mounts[1].path);
        fs::write(&path, &content).unwrap();
        let (import, before) = (format!("volume import db --image {path}"), inode(&path));
        let is_at_the_last = |volume: &Value| volume["replicas"][2]["member"] == false;
        cut_off_import(&mut cluster, &mounts[2..], &import, is_at_the_last);
        assert_eq!(error_code(&dir, "volume grow db --size 64MiB"), "read-only");
        File::options().write(true).open(&path).unwrap().write_all_at(&content[..512], 0).unwrap();
        assert_eq!(error_code(&dir, &import), "conflict");
        cluster.command("volume delete db --yes").succeeds();
        assert_same_bytes(&fs::read(&path).unwrap(), &content, "the file");

        cut_off_import(&mut cluster, &mounts[2..], &import, is_at_the_last);
        assert_eq!(error_code(&dir, &format!("{import} --copy")), "volume-exists");
        cluster.command(&import).succeeds();
        assert_imported(&dir, &images_of(&cluster), &content);
        assert_eq!(inode(&images_of(&cluster)[1]), before);

        // As after a crash just before the end.
        fs::hard_link(&images_of(&cluster)[1], &path).unwrap();
        assert_contains(&cluster.command(&import).succeeds(), "has moved now");
        assert!(!Path::new(&path).exists());
    });
}

#[cfg(feature = "etcd")]
#[test]
fn the_cluster_places_an_imported_volume_whichever_relay_is_to_serve_it() {
    if !have(&["etcd"]) {
        return;
    }
    let farm = crate::hosts::farm::Farm::start("abc", "10m");
    let (other, dir) = (farm.spawn_relay("other"), farm.scratch.path("other"));
    other.ready_line();
    let images = Vec::from_iter((0..3).map(|host| format!("{}/db.img", farm.dir(host))));
    let (path, content) = sparse_image(&farm.scratch);
    for (flags, part) in [(" --copy", "as a copy"), ("", "in place on h")] {
        let import = format!("volume import db --image {path} --prefer other{flags}");
        assert_contains(&farm.command(&import).succeeds(), part);
        let found = until("the other relay", || volume(&dir).filter(|it| it["state"] == "serving"));
        assert!(found["copies"] == 3 && found["prefer"] == "other", "{found}");
        assert_imported(&dir, &images, &content);
        until("the deletion", || {
            (farm.command("volume delete db --yes").outcome().0 == Some(0)).then_some(())
        });
        until("its end", || volume(&farm.relay_dir()).is_none().then_some(()));
    }
}
