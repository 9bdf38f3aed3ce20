//! Thin volumes that outgrow their replicas' disks.

use std::net::Shutdown;
use std::{fs, thread};

use crate::nvme_reservations::attach;
use crate::support::cluster::Cluster;
use crate::support::loop_device::with_loop_devices;
use crate::support::model::{BLOCK, CHUNK, Model};
use crate::support::mount::{Mount, scratch_on};
use crate::support::native::options;
use crate::support::nbd::{Client, ENOSPC, NO_HOLE, Request, TRIM, WRITE, WRITE_ZEROES};
use crate::support::nvme::code::{CONFLICT, DO_NOT_RETRY};
use crate::support::nvme::reservation::{PREEMPT, REGISTER};
use crate::support::nvme::{self, Command};
use crate::support::tools::have;
use crate::support::{MIB, assert_same_bytes, noise, pass_over, until};

const CAPACITY_EXCEEDED: u16 = DO_NOT_RETRY | 0x81;
const DISK: usize = 32 * MIB;
const SIZE: usize = 64 * MIB;
/// Of a file that a test removes to make room.
const BALLAST: usize = 12 * MIB;

fn each_layout(test: fn(Cluster, &[Mount])) {
    if !have(&["mkfs.ext4"]) {
        return;
    }
    with_loop_devices(|| {
        for store in ["mmap", "auto", "threads"] {
            println!("store: {store}");
            let mounts = [DISK; 3].map(if store == "mmap" { Mount::tmpfs } else { Mount::ext4 });
            test(Cluster::with_store(scratch_on(&mounts), store, 3, SIZE), &mounts);
        }
    });
}

fn add_ballast(mount: &Mount) {
    fs::write(format!("{}/ballast", mount.path), vec![1; BALLAST]).unwrap();
}

fn remove_ballast(mount: &Mount) {
    fs::remove_file(format!("{}/ballast", mount.path)).unwrap();
}

fn is_full(cluster: &Cluster) -> bool {
    let status = cluster.status();
    let mut volumes = status["volumes"].as_array().unwrap().iter();
    volumes.any(|volume| volume["name"] == "vol0" && volume["full"] == true)
}

/// Writes from `offset` on until the disks are full. Returns a client whose one write waits, and
/// that write's offset. The model has it already.
fn write_until_one_waits(cluster: &Cluster, model: &mut Model, offset: usize) -> (Client, usize) {
    let mut writer = Client::open(&cluster.socket(), "vol0").unwrap();
    for offset in (offset..SIZE).step_by(MIB / 2) {
        let was_full = is_full(cluster);
        let data = &mut model.content[offset..][..MIB / 2];
        data.copy_from_slice(&noise(offset as u64, MIB / 2));
        writer.send(Request::new(WRITE, offset, data.len()), data).unwrap();
        let is_answered = until("an answer or a full disk", || {
            (writer.has_input() || was_full || is_full(cluster)).then(|| writer.has_input())
        });
        if !is_answered {
            return (writer, offset);
        }
        assert_eq!(writer.reply().unwrap(), (0, 0));
    }
    panic!("the disks never filled");
}

/// As `write_until_one_waits`, with one more write that began only when the disks were full.
fn fill_disks(cluster: &Cluster, model: &mut Model, offset: usize) -> [Client; 2] {
    let (first, offset) = write_until_one_waits(cluster, model, offset);
    [first, write_until_one_waits(cluster, model, offset + MIB / 2).0]
}

#[track_caller]
fn assert_resume(writers: [Client; 2]) {
    writers.into_iter().for_each(|mut writer| assert_eq!(writer.reply().unwrap(), (0, 0)));
}

#[test]
fn reads_and_overwrites_go_on_and_a_trim_lets_waiting_writes_resume() {
    each_layout(|mut cluster, _| {
        let (mut model, before) = (cluster.fill(12 * MIB), cluster.upheavals());
        let writers = fill_disks(&cluster, &mut model, 12 * MIB);
        model.write(BLOCK + 512, MIB);
        model.client.flush();
        model.assert_reads(0, MIB);
        model.assert_reads(SIZE - CHUNK, CHUNK);
        assert!(!writers[1].has_input() && !cluster.is_healthy());

        model.zero(Request::new(TRIM, 0, 12 * MIB));
        assert_resume(writers);
        assert_eq!(cluster.upheavals(), before);
        until("health", || cluster.is_healthy().then_some(()));
        cluster.settle(&mut model);
        cluster.stop_and_expect(&model);
    });
}

#[test]
fn a_burst_that_is_larger_than_the_disks_costs_no_epoch() {
    each_layout(|cluster, _| {
        let (mut model, epoch) = (cluster.fill(MIB), cluster.upheavals().0);
        let descriptors = cluster.relay.descriptors();
        let bursts = [0, 1].map(|half| {
            let (mut writer, offset) = (cluster.client(), MIB + half * 30 * MIB);
            let socket = writer.0.try_clone().unwrap();
            let request = Request::new(WRITE, offset, 30 * MIB);
            (socket, thread::spawn(move || writer.send(request, &vec![1; 30 * MIB])))
        });
        until("full disks", || is_full(&cluster).then_some(()));
        model.assert_reads(0, MIB);
        for (socket, sender) in bursts {
            socket.shutdown(Shutdown::Both).unwrap();
            _ = sender.join().unwrap();
        }
        until("the writers to leave", || {
            (cluster.relay.descriptors() <= descriptors).then_some(())
        });
        model.zero(Request::new(TRIM, MIB, SIZE - MIB));
        model.write(SIZE - MIB, MIB);
        cluster.settle(&mut model);
        assert_eq!(cluster.upheavals().0, epoch);
    });
}

#[test]
fn bursts_to_many_volumes_share_the_reserve_and_cost_no_epoch() {
    each_layout(|cluster, _| {
        let names = ["a", "b", "c", "d", "e", "f"];
        let bursts = names.map(|name| {
            cluster.command(&format!("volume create {name} --size 32MiB")).succeeds();
            let mut client = Client::open(&cluster.socket(), name).unwrap();
            client.write(0, &[1; BLOCK]);
            client
        });
        // The relay learns of each replica's allowance no later than of this.
        until("the replicas to count every volume", || {
            let (status, promised) = (cluster.status(), SIZE + names.len() * 32 * MIB);
            let volumes = status["volumes"].as_array().unwrap().iter();
            let mut replicas = volumes.flat_map(|volume| volume["replicas"].as_array().unwrap());
            replicas.all(|replica| replica["space"]["promised_bytes"] == promised).then_some(())
        });
        let bursts = bursts.map(|mut client| {
            thread::spawn(move || {
                client.send(Request::new(WRITE, MIB, 6 * MIB), &vec![1; 6 * MIB]).unwrap();
                client
            })
        });
        let _writers = bursts.map(|sender| sender.join().unwrap());
        until("full disks", || is_full(&cluster).then_some(()));
        for name in names {
            assert_eq!(Client::open(&cluster.socket(), name).unwrap().read(0, BLOCK), [1; BLOCK]);
        }
        let status = cluster.status();
        assert!(status["volumes"].as_array().unwrap().iter().all(|volume| volume["epoch"] == 1));
    });
}

#[test]
fn the_reserve_works_on_btrfs() {
    with_loop_devices(|| {
        let Some(mount) = have(&["mkfs.btrfs"]).then(|| Mount::btrfs(128 * MIB)).flatten() else {
            return pass_over("there is no btrfs");
        };
        let mounts = [mount];
        let cluster = Cluster::with_store(scratch_on(&mounts), "auto", 1, SIZE);
        let (mut model, before) = (cluster.fill(12 * MIB), cluster.upheavals());
        let writers = fill_disks(&cluster, &mut model, 12 * MIB);
        model.assert_reads(0, MIB);
        model.zero(Request::new(TRIM, 0, 12 * MIB));
        assert_resume(writers);
        assert_eq!(cluster.upheavals(), before);
    });
}

#[test]
fn a_read_and_a_trim_pass_many_waiting_writes_on_their_own_connection() {
    each_layout(|cluster, _| {
        let mut model = cluster.fill(12 * MIB);
        let writers = fill_disks(&cluster, &mut model, 12 * MIB);
        let (data, count) = (noise(1, MIB), 40);
        for _ in 0..count {
            let request = Request { cookie: 1, ..Request::new(WRITE, SIZE - MIB, MIB) };
            model.client.send(request, &data).unwrap();
        }
        model.assert_reads(0, BLOCK);
        model.client.send(Request::new(TRIM, 0, 12 * MIB), &[]).unwrap();
        assert!((0..=count).all(|_| model.client.reply().unwrap().1 == 0));
        assert_resume(writers);
        assert_same_bytes(&model.client.read(SIZE - MIB, MIB), &data, "the writes that waited");
    });
}

#[test]
fn other_volumes_are_overwritten_and_a_deletion_lets_waiting_writes_resume() {
    each_layout(|cluster, _| {
        let replicas = cluster.addresses.join(" --replica ");
        let [mut kept, _] = [("kept", MIB), ("spare", 12 * MIB)].map(|(name, size)| {
            cluster
                .command(&format!("volume create {name} --size {size} --replica {replicas}"))
                .succeeds();
            let mut model = Model::new(Client::open(&cluster.socket(), name).unwrap(), size);
            model.write(0, size);
            model.client.flush();
            model
        });
        let mut model = Model::new(Client::open(&cluster.socket(), "vol0").unwrap(), SIZE);
        let writers = fill_disks(&cluster, &mut model, 0);
        kept.write(0, MIB);
        kept.client.flush();
        kept.assert_reads_all();
        assert!(!writers[1].has_input());

        cluster.command("volume delete spare --yes").succeeds();
        assert_resume(writers);
        cluster.settle(&mut model);
    });
}

#[test]
fn every_kind_of_client_is_refused_after_the_timeout_until_there_is_room() {
    each_layout(|mut cluster, mounts| {
        mounts.iter().for_each(add_ballast);
        let host = nvme::serve(&mut cluster, "no_quorum_timeout = '500ms'");
        let (mut model, before) = (cluster.fill(MIB), cluster.upheavals());
        let data = noise(1, CHUNK);
        let refusal = (MIB..SIZE)
            .step_by(CHUNK)
            .map(|offset| model.client.call(Request::new(WRITE, offset, CHUNK), &data))
            .find(|&error| error != 0);
        assert_eq!(refusal, Some(ENOSPC));

        let last = SIZE - CHUNK;
        let allocation = Request { flags: NO_HOLE, ..Request::new(WRITE_ZEROES, last, CHUNK) };
        assert_eq!(model.client.call(allocation, &[]), ENOSPC);
        let mut native = options(&[&cluster.native()]).connect_blocking().unwrap();
        assert_eq!(native.write(last as u64, &data), Err(tercet_client::Error::NoSpace));
        let (_controller, mut queue) = host.attach();
        for length in [BLOCK, CHUNK] {
            assert_eq!(queue.status_of(Command::write(last, &data[..length])), CAPACITY_EXCEEDED);
        }
        let long = Command::write(SIZE - MIB, &data.repeat(MIB / CHUNK));
        assert_eq!(queue.status_of(long), CAPACITY_EXCEEDED);
        model.assert_reads(last, CHUNK);
        native.write(0, &data).unwrap();
        queue.write(CHUNK, &data);
        assert_same_bytes(&model.client.read(0, 2 * CHUNK), &data.repeat(2), "the overwrites");

        mounts.iter().for_each(remove_ballast);
        until("room", || native.write(last as u64, &data).ok());
        assert_same_bytes(&queue.read(last, CHUNK), &data, "the last write");
        assert_eq!(cluster.upheavals(), before);
    });
}

#[test]
fn a_host_is_preempted_while_the_disks_are_full_and_its_waiting_writes_fail() {
    with_loop_devices(|| {
        let mounts = [DISK; 3].map(Mount::tmpfs);
        mounts.iter().for_each(add_ballast);
        let mut cluster = Cluster::with_store(scratch_on(&mounts), "mmap", 3, SIZE);
        let host = nvme::serve(&mut cluster, "");
        let [(_own, mut queue), (_victim, mut victim)] = [1, 2].map(|id| attach(&host, id));
        let mut model = cluster.fill(MIB);
        let writers = fill_disks(&cluster, &mut model, MIB);

        victim.call(Command::register(REGISTER, [0, 2]));
        queue.call(Command::register(REGISTER, [0, 1]));
        // The relay holds the data of the first, and has yet to ask for that of the second.
        let last = SIZE - CHUNK;
        [BLOCK, CHUNK]
            .into_iter()
            .for_each(|length| _ = victim.submit(Command::write(last, &vec![7; length])));
        victim.read(0, BLOCK);
        assert_eq!(
            queue.statuses_of(Command::compare_and_write(last, [0, 1])),
            [CAPACITY_EXCEEDED; 2]
        );
        queue.call(Command::acquire(PREEMPT, 1, [1, 2]));
        assert_eq!([(); 2].map(|()| victim.answer().unwrap().status), [CONFLICT; 2]);
        assert!(is_full(&cluster));

        mounts.iter().for_each(remove_ballast);
        assert_resume(writers);
        model.assert_reads(last, CHUNK);
    });
}

#[test]
fn a_client_of_attach_that_dies_while_its_write_waits_holds_up_no_other() {
    with_loop_devices(|| {
        let mounts = [DISK; 3].map(Mount::tmpfs);
        let cluster = Cluster::with_store(scratch_on(&mounts), "mmap", 3, SIZE);
        let socket = cluster.scratch.path("disk.sock");
        let _process = crate::attach::attach(&cluster, &[&format!("--nbd=unix:{socket}")]);
        let mut model = cluster.fill(12 * MIB);
        let writers = fill_disks(&cluster, &mut model, 12 * MIB);
        let [mut dead, mut heir, mut other] = [(); 3].map(|()| Client::connect(&socket));
        let last = Request::new(WRITE, SIZE - BLOCK, BLOCK);
        dead.send(last, &[1; BLOCK]).unwrap();
        dead.read(0, BLOCK);
        drop(dead);
        assert_eq!(other.read(SIZE - BLOCK, BLOCK), [0; BLOCK]);
        heir.send(last, &[2; BLOCK]).unwrap();
        assert_eq!(other.call(Request::new(TRIM, 0, 12 * MIB), &[]), 0);
        assert_resume(writers);
        assert_eq!(heir.reply().unwrap().1, 0);
        assert_eq!(other.read(SIZE - BLOCK, BLOCK), [2; BLOCK]);
    });
}

#[test]
fn a_cluster_that_crashes_with_full_disks_starts_and_can_be_trimmed() {
    each_layout(|mut cluster, _| {
        let mut model = cluster.fill(12 * MIB);
        drop(fill_disks(&cluster, &mut model, 12 * MIB));
        cluster.kill_all();
        cluster.start_all(&mut model, &[]);
        model.assert_reads(11 * MIB, MIB);
        model.zero(Request::new(TRIM, MIB, SIZE - MIB));
        model.write(SIZE - MIB, MIB);
        cluster.settle(&mut model);
    });
}

#[test]
fn one_full_disk_holds_no_write_back_and_its_replica_catches_up() {
    each_layout(|mut cluster, mounts| {
        add_ballast(&mounts[0]);
        let ballast = format!("{}/more", mounts[0].path);
        fs::write(&ballast, vec![1; 4 * MIB]).unwrap();
        let (mut model, epoch) = (Model::new(cluster.client(), SIZE), cluster.upheavals().0);
        (0..17).for_each(|index| model.write(index * MIB, MIB));
        cluster.replicas[0].await_log("the disk is full");
        until("the alarm", || (!cluster.is_healthy()).then_some(()));
        model.assert_reads(16 * MIB, MIB);

        remove_ballast(&mounts[0]);
        fs::remove_file(ballast).unwrap();
        cluster.settle(&mut model);
        assert_eq!(cluster.upheavals().0, epoch);
        cluster.stop_and_expect(&model);
    });
}

#[test]
fn a_thick_volume_is_written_while_a_thin_one_waits_for_room() {
    with_loop_devices(|| {
        for mount in [Mount::tmpfs, Mount::ext4] {
            let mounts = [mount(2 * DISK)];
            let cluster = Cluster::with_store(scratch_on(&mounts), "auto", 1, SIZE);
            let create = |name: &str, size: &str| {
                let replica = &cluster.addresses[0];
                cluster.command(&format!(
                    "volume create {name} --size {size} --thick --replica {replica}"
                ))
            };
            create("large", "1GiB").fails_with("the disk can spare only");
            create("thick", "8MiB").succeeds();
            let mut thick = Client::open(&cluster.socket(), "thick").unwrap();
            thick.write(0, &noise(1, 8 * MIB));
            assert_eq!(thick.call(Request::new(TRIM, 0, 8 * MIB), &[]), 0);

            let mut thin = Model::new(Client::open(&cluster.socket(), "vol0").unwrap(), SIZE);
            let _writers = fill_disks(&cluster, &mut thin, 0);
            let content = noise(2, 8 * MIB);
            thick.write(0, &content);
            assert_same_bytes(&thick.read(0, 8 * MIB), &content, "the thick volume");
            assert!(is_full(&cluster));
        }
    });
}
