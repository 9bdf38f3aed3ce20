//! NVMe over Fabrics, with Linux's own drivers and nvme-cli. All in the lab.

use std::fs;
use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::cluster::{Cluster, Fabric, await_all_parked, up};
use crate::support::initiator::{Controller, Disk, KEEP_ALIVE, KernelLog, Port, load_drivers};
use crate::support::nvme::grant;
use crate::support::process::{Process, command_in, status};
use crate::support::scratch::Scratch;
use crate::support::tools::{file_tree, fio_report, fio_verifies, have, run};
use crate::support::{MIB, assert_contains, assert_same_bytes, gate_or_soak, lab, noise, until};

const NQN: &str = "nqn.2026-12.io.tercet:vol0";
const TRANSPORTS: [&str; 2] = ["rdma", "tcp"];

/// A relay's flags for both transports.
fn listeners(port: u16) -> [String; 3] {
    let host = lab::address();
    let [rdma, tcp] = TRANSPORTS.map(|transport| format!("--nvme={transport}:{host}:{port}"));
    [rdma, tcp, format!("--allow={host}/32")]
}

fn up_with_nvme(scratch: &Scratch) -> Process {
    let [rdma, tcp, allow] = listeners(0);
    up(scratch, &["--size=8MiB", &rdma, &tcp, &allow]).0
}

/// `words` has no quotes.
#[track_caller]
fn nvme(words: &str) -> String {
    run("nvme", &words.split(' ').collect::<Vec<_>>())
}

#[track_caller]
fn nvme_json(words: &str) -> Value {
    serde_json::from_str(&nvme(&format!("{words} -o json"))).unwrap()
}

/// nvme-cli prints some numbers as strings.
#[track_caller]
fn number(value: &Value) -> usize {
    value.to_string().trim_matches('"').parse().unwrap()
}

#[track_caller]
fn await_no_controller(dir: &str) {
    until("the relay to have no controller", || {
        (status(dir)["volumes"][0]["nvme_controllers"] == json!([])).then_some(())
    });
}

fn connect_with_nvme_cli(port: &Port) -> Controller {
    let found = nvme_json(&format!("discover {}", port.flags()));
    let records = found["records"].as_array().unwrap();
    let fields =
        |record: &Value| ["subnqn", "trtype", "traddr", "trsvcid"].map(|key| record[key].clone());
    assert_eq!(
        json!(records.iter().map(fields).collect::<Vec<_>>()),
        json!([[NQN, port.transport, port.host, port.service]])
    );
    nvme(&format!("connect {} -n {NQN} --keep-alive-tmo={KEEP_ALIVE}", port.flags()));
    let mut controllers = Controller::all();
    assert_eq!(controllers.len(), 1);
    controllers.remove(0)
}

/// The first MiB of the disk must hold `content`.
fn discarded_and_zeroed_blocks_read_as_zeros(disk: &Disk, mut content: Vec<u8>) {
    for (flags, range) in [(&[][..], 4608..300 << 10), (&["-z"], 513 << 10..MIB - 512)] {
        let [offset, length] = [range.start, range.len()].map(|bytes| bytes.to_string());
        run("blkdiscard", &[flags, &["-o", &offset, "-l", &length, &disk.path]].concat());
        content[range].fill(0);
        assert_same_bytes(&disk.read(0, MIB), &content, "the disk");
    }
    // Or else the kernel has written those zeros itself.
    assert_ne!(disk.limit("write_zeroes_max_bytes"), 0);
}

fn growth_reaches_the_host(dir: &str, disk: &Disk) {
    let (old, content) = (disk.size(), noise(3, MIB));
    command_in(dir, &format!("volume grow --size {}", old + MIB)).succeeds();
    until("the disk to grow", || (disk.size() == old + MIB).then_some(()));
    disk.write(old, &content);
    assert_same_bytes(&disk.read(old, MIB), &content, "the new part");
}

#[test]
#[ignore = "all_lab_tests_pass runs it"]
fn nvme_cli_works_and_the_kernel_logs_no_error() {
    if !have(&["nvme", "blkdiscard"]) {
        return;
    }
    lab::run(|| {
        load_drivers();
        let (mut kernel, scratch) = (KernelLog::follow(), Scratch::in_memory());
        let (mut tercet, dir) = (up_with_nvme(&scratch), scratch.path("up"));
        assert_eq!(status(&dir)["volumes"][0]["nqn"], NQN);
        let [over_rdma, over_tcp] = [0, 1].map(|round| {
            let controller = connect_with_nvme_cli(&Port::of(&tercet, TRANSPORTS[round]));
            let (device, disk) = (format!("/dev/{}", controller.name), controller.disk());
            let identity = nvme_json(&format!("id-ctrl {device}"));
            assert_eq!(identity["subnqn"], NQN);
            let namespace = nvme_json(&format!("id-ns {}", disk.path));
            assert_eq!([number(&namespace["nsze"]) * 512, disk.size()], [(8 + round) * MIB; 2]);

            let content = noise(round as u64, MIB);
            await_all_parked(&dir);
            disk.write(0, &content);
            let health = nvme_json(&format!("smart-log {device}"));
            // A unit is 1,000 blocks.
            assert!(number(&health["data_units_written"]) >= 2, "{health}");
            assert_eq!(health["critical_warning"], 0);
            assert_eq!(health["temperature"], 293);
            let temperatures = controller.temperatures();
            assert!(temperatures.is_sorted() && temperatures[0] > -1000, "{temperatures:?}");
            assert_eq!(disk.limit("max_hw_sectors_kb"), 1024);
            if round == 0 {
                assert_contains(&nvme(&format!("show-regs {device}")), "version : 10400");
            }
            nvme(&format!("reset {device}"));
            assert_same_bytes(&disk.read(0, MIB), &content, "the disk after a reset");

            discarded_and_zeroed_blocks_read_as_zeros(&disk, content);
            growth_reaches_the_host(&dir, &disk);
            nvme(&format!("disconnect -n {NQN}"));
            assert!(Controller::all().is_empty());
            await_no_controller(&dir);
            await_all_parked(&dir);
            kernel.assert_no_error();
            json!([identity["sn"].as_str().unwrap(), namespace["nguid"].as_str().unwrap()])
        });
        assert_eq!(over_rdma, over_tcp);
        tercet.stop();
    });
}

#[test]
#[ignore = "all_lab_tests_pass runs it"]
fn linux_authenticates_over_each_transport_until_its_key_is_revoked() {
    const HOST: &str = "nqn.2026-12.test:linux";
    const ID: &str = "8f7d3c1e-5b0a-4c6e-9a21-0d4e6f8a1b3c";
    if !have(&["nvme"]) {
        return;
    }
    lab::run(|| {
        load_drivers();
        let (mut kernel, scratch) = (KernelLog::follow(), Scratch::in_memory());
        let (mut tercet, dir) = (up_with_nvme(&scratch), scratch.path("up"));
        for (round, transport) in TRANSPORTS.into_iter().enumerate() {
            let port = Port::of(&tercet, transport);
            let [own, controllers] = grant(&dir, HOST, transport);
            // Each queue costs the emulator several exponentiations.
            let connect = |secrets: String| {
                port.connect(NQN, &format!(",hostnqn={HOST},hostid={ID},nr_io_queues=1{secrets}"))
            };
            for (secrets, error, in_kernel, in_relay) in [
                (String::new(), libc::ENOKEY, "qid 0: no key", "needs --dhchap-secret"),
                (
                    format!(",dhchap_secret={controllers}"),
                    libc::EKEYREJECTED,
                    "qid 0: authentication failed",
                    "its DH-HMAC-CHAP secret is wrong",
                ),
                (
                    format!(",dhchap_secret={own},dhchap_ctrl_secret={own}"),
                    libc::EKEYREJECTED,
                    "controller authentication failed",
                    "its controller secret is wrong",
                ),
            ] {
                assert_eq!(connect(secrets).err().unwrap().raw_os_error(), Some(error));
                kernel.await_line(in_kernel);
                tercet.await_log(in_relay);
            }

            let content = noise(round as u64, MIB / 4);
            let one_way = connect(format!(",dhchap_secret={own}")).unwrap();
            one_way.disk().write(0, &content);
            drop(one_way);
            kernel.await_line("new ctrl");

            nvme(&format!(
                "connect {} -n {NQN} --hostnqn={HOST} --hostid={ID} --nr-io-queues=1 \
                 --keep-alive-tmo={KEEP_ALIVE} --reconnect-delay=1 \
                 --dhchap-secret={own} --dhchap-ctrl-secret={controllers}",
                port.flags()
            ));
            kernel.await_line("qid 0: controller authenticated");
            let controller = Controller::all().remove(0);
            let disk = controller.disk();
            // The second waits for the first to end.
            for _ in 0..2 {
                controller.authenticate_again(&own);
                let before = kernel.await_line("qid 0: controller authenticated");
                assert!(!before.contains("failed"), "{before}");
                assert_same_bytes(&disk.read(0, content.len()), &content, "the disk");
            }
            if transport == "rdma" {
                assert_eq!(status(&dir)["cores"][0]["bytes_copied"], 0);
            }

            command_in(&dir, &format!("access revoke {transport}")).succeeds();
            kernel.await_line("Failed reconnect attempt");
            drop(controller);
            await_no_controller(&dir);
        }
        tercet.stop();
    });
}

fn keeps_ext4(disk: &Disk, scratch: &Scratch) {
    let (tree, mount) = (file_tree(scratch, gate_or_soak(1, 2)), scratch.path("mount"));
    fs::create_dir_all(&mount).unwrap();
    run("mkfs.ext4", &["-qF", &disk.path]);
    run("mount", &[&disk.path, &mount]);
    run("cp", &["-r", &tree, &mount]);
    // This drops what is cached of it.
    run("umount", &[&mount]);
    run("mount", &[&disk.path, &mount]);
    run("diff", &["-r", &tree, &format!("{mount}/tree")]);
    run("umount", &[&mount]);
}

fn counter(cluster: &Cluster, name: &str) -> usize {
    cluster.status()["cores"].as_array().unwrap().iter().map(|core| number(&core[name])).sum()
}

#[test]
#[ignore = "all_lab_tests_pass runs it"]
fn fio_and_ext4_pass_over_each_transport() {
    if !have(&["fio", "mkfs.ext4", "e2fsck"]) {
        return;
    }
    lab::run(|| {
        load_drivers();
        run("modprobe", &["ext4"]);
        let mut kernel = KernelLog::follow();
        let mut cluster = Cluster::with_relay_flags(Fabric::Rdma, "32MiB", &listeners(0));
        for (transport, options) in [("rdma", ""), ("tcp", ""), ("tcp", ",hdr_digest,data_digest")]
        {
            let controller = Port::of(&cluster.relay, transport).connect(NQN, options).unwrap();
            let (disk, before) = (controller.disk(), counter(&cluster, "nvme_commands"));
            let size = gate_or_soak("3m", "12m");
            fio_verifies(&["--ioengine=libaio", "--direct=1", "--filename", &disk.path], size);
            assert_eq!(counter(&cluster, "nvme_errors"), 0);
            keeps_ext4(&disk, &cluster.scratch);
            // A cached block can change on its way and spoil its digest. The host sends it again.
            assert!(counter(&cluster, "nvme_errors") == 0 || options.contains("digest"));
            assert!(counter(&cluster, "nvme_commands") > before + gate_or_soak(50, 200));
            if transport == "rdma" {
                assert_eq!(counter(&cluster, "bytes_copied"), 0);
            }
            drop(controller);
            kernel.assert_no_error();
        }
        cluster.await_all_current();
        cluster.stop_and_compare();
        run("e2fsck", &["-fn", &cluster.scratch.path("replica-1/vol0.img")]);
    });
}

/// A fio that writes a part of the disk and verifies it, over and over.
struct Verifier {
    /// First, since a fio that waits for a path cannot be killed.
    paths: Vec<Controller>,
    fio: Process,
}

impl Verifier {
    const BYTES_OF_A_PASS: usize = 5 * MIB / 4;

    /// Only with one block size to a job, and loops in place of a time, does fio tell a block from
    /// its older self. The small blocks fit in a capsule, and the large ones do not.
    fn start(paths: Vec<Controller>) -> Self {
        let flags = "--output-format=json --thread --ioengine=libaio --direct=1 --iodepth=16 \
            --rw=randwrite --loops=1000000 --randrepeat=0 --verify=crc32c --verify_fatal=1 \
            --verify_state_save=0 --name=small --bs=4k --size=256k \
            --name=large --bs=32k --offset=1m --size=1m";
        let file = ["--filename", &paths[0].disk().path];
        let fio = Process::of(Command::new("fio").args(file).args(flags.split(' ')));
        let verifier = Self { paths, fio };
        verifier.await_a_pass();
        verifier
    }

    #[track_caller]
    fn await_a_pass(&self) {
        let written = || self.fio.figure("io", "write_bytes");
        let wanted = written() + 2 * Self::BYTES_OF_A_PASS;
        until("fio to go on", || {
            assert_eq!(self.fio.log(), "", "fio has failed");
            (written() >= wanted).then_some(())
        });
    }

    #[track_caller]
    fn finish(mut self) {
        self.await_a_pass();
        self.fio.signal(Signal::INT);
        let report = fio_report(&self.fio.outcome().1);
        assert_eq!(self.fio.log(), "");
        for job in [&report["jobs"][0], &report["jobs"][1]] {
            assert!(job["error"] == 0 && number(&job["read"]["io_bytes"]) > 0, "{job}");
        }
    }
}

#[test]
#[ignore = "all_lab_tests_pass runs it"]
fn a_disk_outlasts_a_change_of_path_and_a_relay_with_a_wrong_config() {
    if !have(&["fio"]) {
        return;
    }
    lab::run(|| {
        load_drivers();
        let (mut kernel, scratch) = (KernelLog::follow(), Scratch::in_memory());
        let (dir, [rdma, tcp, allow]) = (scratch.path("up"), listeners(4420));
        let start = |more: &[&str]| {
            let words = ["up", "--dir", &dir, "--size=8MiB", &rdma, &tcp, &allow];
            Process::start(&[&words, more].concat())
        };
        let mut tercet = start(&[]);
        let connect = |transport| Port::of(&tercet, transport).connect(NQN, "").unwrap();
        let mut verifier = Verifier::start(vec![connect("rdma")]);
        for transport in ["tcp", "rdma"] {
            let second = connect(transport);
            second.await_path("non-optimized");
            verifier.await_a_pass();
            verifier.paths[0].await_path("optimized");
            verifier.paths = vec![second];
            verifier.await_a_pass();
            verifier.paths[0].await_path("optimized");
        }
        kernel.assert_no_error();

        verifier.paths.push(connect("tcp"));
        tercet.stop();
        tercet = start(&["--nvme-host=nqn.2026-12.test:another"]);
        for path in &verifier.paths {
            kernel.await_line(&format!("{}: Connect Invalid Data Parameter", path.name));
        }
        tercet.stop();
        tercet = start(&[]);
        verifier.await_a_pass();
        assert!(!verifier.paths.iter().any(Controller::is_gone));
        verifier.finish();
        await_no_controller(&dir);
        tercet.stop();
    });
}

#[cfg(feature = "etcd")]
mod failover {
    use rustix::io::Errno;

    use super::*;
    use crate::support::cluster::await_all_current;

    const NAMES: [&str; 2] = ["a", "b"];

    /// The process ends before its directory goes.
    fn start_etcd() -> (Process, Scratch) {
        let scratch = Scratch::in_memory();
        (Process::of(Command::new("etcd").args(["--data-dir", &scratch.path("etcd")])), scratch)
    }

    /// On a port of its own, where a host finds it again.
    fn spawn_relay(cluster: &Cluster, relay: usize) -> Process {
        let [rdma, tcp, allow] = listeners(4420 + relay as u16);
        let name = NAMES[relay];
        cluster.spawn_relay(name, &["--etcd=127.0.0.1:2379", "--name", name, &rdma, &tcp, &allow])
    }

    /// The relay that serves with every replica, once the host knows it from the standby. A lease
    /// can run out at any time, so that may have changed by the time it returns.
    #[track_caller]
    fn settle(cluster: &Cluster, paths: &[Controller]) -> usize {
        until("one relay to serve and one to stand by", || {
            let states = [0, 1].map(|relay| paths[relay].path_state().unwrap_or_default());
            let server = (0..2).find(|&relay| {
                states[relay] == "optimized" && states[1 - relay] == "inaccessible"
            })?;
            let volume = status(&cluster.scratch.path(NAMES[server]))["volumes"][0].take();
            (0..3).all(|index| volume["replicas"][index]["state"] == "current").then_some(server)
        })
    }

    /// Calls one of Linux's `IOC_PR_` ioctls, whose argument is these numbers. Returns its result.
    #[track_caller]
    fn reserve(disk: &Disk, request: u32, numbers: &str) -> String {
        let script = format!(
            "open(D, '+<', '{}') or die $!; $_ = pack('Q*', {numbers}); \
             print 0 + (ioctl(D, {request}, $_) // die $!)",
            disk.path
        );
        run("perl", &["-e", &script])
    }

    #[test]
    #[ignore = "all_lab_tests_pass runs it"]
    fn a_preempted_linux_host_cannot_write_before_or_after_a_failover() {
        const REGISTER: u32 = 0x4018_70c8;
        const RESERVE: u32 = 0x4010_70c9;
        const PREEMPT_AND_ABORT: u32 = 0x4018_70cc;
        const RIVAL: &str =
            ",hostnqn=nqn.2026-12.test:b,hostid=00000000-0000-4000-8000-00000000000b";
        if !have(&["nvme", "perl", "etcd"]) {
            return;
        }
        lab::run(|| {
            let (_kernel, _etcd) = (KernelLog::follow(), start_etcd());
            load_drivers();
            let mut cluster = Cluster::of(1, Scratch::in_memory(), Fabric::Shm, "1MiB");
            cluster.relay.stop();
            let mut relays = [0, 1].map(|relay| spawn_relay(&cluster, relay));
            let connect = |relay: &Process, transport, options| {
                until("a controller", || Port::of(relay, transport).connect(NQN, options).ok())
            };
            let paths = relays.each_ref().map(|relay| connect(relay, "rdma", ""));
            let server = until("a relay to serve", || {
                paths.iter().position(|path| path.path_state().is_some_and(|it| it == "optimized"))
            });
            let disk = paths[server].disk();
            assert_eq!(reserve(&disk, REGISTER, "0, 0xa, 0"), "0");
            assert_eq!(reserve(&disk, RESERVE, "0xa, 1"), "0");
            disk.write(0, &[1; 512]);

            // One kernel would join both hosts' paths in one disk. So the rival sends its commands
            // through its controller, and is gone before the disk is used.
            let rival = connect(&relays[server], "tcp", RIVAL);
            rival.await_path("optimized");
            let device = format!("/dev/{} -n 1", rival.name);
            nvme(&format!("resv-register {device} --nrkey=0xb"));
            nvme(&format!("resv-acquire {device} --crkey=0xb --prkey=0xa --rtype=1 --racqa=2"));
            drop(rival);
            let is_shut_out = || {
                let error = disk.try_write(0, &[2; 512]).unwrap_err();
                assert_eq!(Errno::from_io_error(&error), Some(Errno::BADE), "{error}");
                assert_eq!(disk.read(0, 512), [1; 512]);
            };
            is_shut_out();
            relays[server].kill();
            is_shut_out();

            let found = nvme_json(&format!("resv-report {} --eds", disk.path));
            assert_eq!([&found["regctl"], &found["regctlext"][0]["rkey"]], [1, 0xb], "{found}");
            // `PR_STS_RESERVATION_CONFLICT`.
            assert_eq!(reserve(&disk, PREEMPT_AND_ABORT, "0xa, 0xb, 1"), "24");
            assert_eq!(reserve(&disk, REGISTER, "0, 0xa, 0"), "0");
            assert_eq!(reserve(&disk, PREEMPT_AND_ABORT, "0xa, 0xb, 1"), "0");
            disk.write(0, &[3; 512]);
            assert_eq!(reserve(&disk, REGISTER, "0xa, 0, 0"), "0");
            let volume = status(&cluster.scratch.path(NAMES[1 - server]))["volumes"][0].take();
            assert_eq!(volume["reservation"]["registrants"], json!([]));
        });
    }

    #[test]
    #[ignore = "all_lab_tests_pass runs it"]
    fn fio_sees_no_error_when_the_relay_or_a_replica_is_killed() {
        if !have(&["fio", "etcd"]) {
            return;
        }
        lab::run(|| {
            let (_kernel, _etcd) = (KernelLog::follow(), start_etcd());
            load_drivers();
            let mut cluster = Cluster::start(Fabric::Rdma, "4MiB");
            cluster.relay.stop();
            let mut relays = Vec::from([0, 1].map(|relay| spawn_relay(&cluster, relay)));
            for (victim, transport) in TRANSPORTS.into_iter().enumerate().take(gate_or_soak(1, 2)) {
                let ports = [0, 1].map(|relay| Port::of(&relays[relay], transport));
                until("both relays to know the volume and each other", || {
                    let knows = |all: Value| {
                        all["etcd"]["relays"][1].is_string()
                            && all["volumes"][0]["served_by"].is_string()
                    };
                    NAMES
                        .iter()
                        .all(|name| knows(status(&cluster.scratch.path(name))))
                        .then_some(())
                });
                nvme(&format!(
                    "connect-all {} --keep-alive-tmo={KEEP_ALIVE} --reconnect-delay=1 --ctrl-loss-tmo=-1",
                    ports[victim].flags()
                ));
                assert_eq!(Controller::count(), 2);
                let paths = Vec::from(ports.each_ref().map(Controller::at));
                assert_eq!(paths[0].disk().path, paths[1].disk().path);
                let verifier = Verifier::start(paths);

                let server = settle(&cluster, &verifier.paths);
                relays[server].kill();
                verifier.await_a_pass();
                relays[server] = spawn_relay(&cluster, server);
                relays[server].ready_line();

                settle(&cluster, &verifier.paths);
                cluster.replicas[victim].kill();
                verifier.await_a_pass();
                cluster.restart_replica(victim);
                settle(&cluster, &verifier.paths);
                verifier.finish();
            }
            relays[1].stop();
            await_all_current(&cluster.scratch.path(NAMES[0]));
            cluster.relay = relays.remove(0);
            cluster.stop_and_compare();
        });
    }
}

#[test]
#[ignore = "all_lab_tests_pass runs it"]
fn connections_leave_descriptors_queue_pairs_and_memory_flat() {
    lab::run(|| {
        // With them, memory grows by 2 MiB whenever the kernel likes.
        let huge_pages = "/sys/kernel/mm/transparent_hugepage/enabled";
        fs::write(huge_pages, "never").unwrap();
        load_drivers();
        let (_kernel, scratch) = (KernelLog::follow(), Scratch::in_memory());
        let mut tercet = up_with_nvme(&scratch);
        let visit = |transport, times| {
            let port = Port::of(&tercet, transport);
            for round in 0..times {
                // Short queues spare the host most of its work.
                let controller = port.connect(NQN, ",queue_size=16").unwrap();
                let (disk, content) = (controller.disk(), noise(round, 8192));
                disk.write(0, &content);
                assert_same_bytes(&disk.read(0, content.len()), &content, "the disk");
            }
            await_no_controller(&scratch.path("up"));
        };
        let footprint = || {
            let [pairs, regions, ids] = ["qp", "mr", "cm_id"]
                .map(|kind| run("rdma", &["resource", "show", kind]).lines().count());
            let [resident, huge, pinned] =
                ["RssAnon", "HugetlbPages", "VmPin"].map(|key| tercet.figure("status", key));
            [tercet.descriptors(), pairs, regions, ids, pinned, resident + huge]
        };
        // The first ones open the device and grow the heap.
        TRANSPORTS.into_iter().for_each(|transport| visit(transport, 2));
        let mut limits = footprint();
        // In KiB, for the heap's ups and downs.
        limits[5] += 1024;
        TRANSPORTS.into_iter().for_each(|transport| visit(transport, gate_or_soak(5, 25)));
        until(&format!("the footprint to be within {limits:?}"), || {
            let found = footprint();
            println!("{found:?} of {limits:?}");
            found.iter().zip(limits).all(|(&found, limit)| found <= limit).then_some(())
        });
        tercet.stop();
        fs::write(huge_pages, "always").unwrap();
    });
}
