//! Three hosts in network namespaces, run by the commands of docs/deployment.md. The scripts in
//! hosts/ make them, and stand in for ssh, scp and systemd.

use std::fs;
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::thread;

use serde_json::Value;

use crate::support::nbd::Client;
use crate::support::process::{Process, TERCET, status};
use crate::support::scratch::Scratch;
use crate::support::tools::{have, run, uri};
use crate::support::{MIB, skip, until};

const PAGE: &str = include_str!("../../docs/deployment.md");
const NODES: [&str; 3] = ["node1", "node2", "node3"];
const UNSHARE: [&str; 6] =
    ["--map-root-user", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"];
const LOADED_BYTES: usize = 2 * MIB;

struct Hosts {
    boot: Process,
    scratch: Scratch,
}

impl Hosts {
    fn environment(scratch: &Scratch) -> [(&'static str, String); 2] {
        let path = format!("{}:/usr/sbin:/usr/bin:/sbin:/bin", scratch.path("bin"));
        [("HOSTS", scratch.path(".")), ("PATH", path)]
    }

    fn boot() -> Self {
        let scratch = Scratch::on_disk();
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/system/hosts/boot");
        let mut command = Command::new("unshare");
        command.args(UNSHARE).args([script, TERCET]).envs(Self::environment(&scratch));
        let boot = Process::of(&mut command);
        boot.ready_line();
        Self { boot, scratch }
    }

    /// On the client's host, which also has the switch.
    fn spawn(&self, arguments: &[&str]) -> Process {
        let mut command = Command::new("nsenter");
        for (flag, name) in
            [("user", "user"), ("net", "net"), ("mount", "mnt"), ("pid", "pid_for_children")]
        {
            command.arg(format!("--{flag}={}", self.boot.proc_path(&format!("ns/{name}"))));
        }
        command
            .arg("--preserve-credentials")
            .args(arguments)
            .envs(Self::environment(&self.scratch));
        Process::of(&mut command)
    }

    #[track_caller]
    fn run(&self, arguments: &[&str]) {
        until("a command to be accepted", || {
            let mut process = self.spawn(arguments);
            let has_worked = process.exit_status().success();
            // An overloaded machine drops a healthy replica now and then.
            let may_pass = ["is not serving", "would lose its majority"];
            let is_early = may_pass.iter().any(|refusal| process.log().contains(refusal));
            assert!(has_worked || is_early, "{arguments:?}: {}", process.output());
            has_worked.then_some(())
        });
    }

    /// Runs each block of a section, on the hosts that its first line names.
    #[track_caller]
    fn follow(&self, heading: &str) {
        let section = PAGE.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
        let blocks: Vec<_> =
            section.split("```").filter_map(|part| part.strip_prefix("sh\n")).collect();
        assert!(!blocks.is_empty(), "{heading}");
        for block in blocks {
            let nodes = match block.lines().next().unwrap().strip_prefix("# On ").unwrap() {
                "every node" => &NODES[..],
                node => &[node],
            };
            nodes.iter().for_each(|node| self.run(&["ssh", node, block]));
        }
    }

    fn volume(&self) -> Value {
        status(&self.scratch.path("node1/lib/tercet/relay"))["volumes"][0].take()
    }

    #[track_caller]
    fn await_current(&self, wanted: [bool; 3]) {
        until(&format!("the current replicas to be {wanted:?}"), || {
            let volume = self.volume();
            let states = volume["replicas"].as_array().unwrap().iter();
            states.map(|replica| replica["state"] == "current").eq(wanted).then_some(())
        });
    }

    fn plug(&self, node: &str, state: &str) {
        self.run(&["ip", "link", "set", node, state]);
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        for name in [
            "node1/tercet-relay",
            "node1/tercet-replica",
            "node2/tercet-replica",
            "node3/tercet-replica",
        ] {
            let log = fs::read_to_string(self.scratch.path(&format!("{name}.log")));
            println!("--- {name}\n{}", log.unwrap_or_default());
        }
    }
}

/// Writes every block and reads it back. A block names its offset and its round, so old data fails.
fn fio(socket: &str, round: u32, flag: &str) {
    let flags = format!(
        "--name=round --thread --ioengine=nbd --uri={} --size={LOADED_BYTES} --rw=randwrite --bs=16k \
         --iodepth=8 --fsync=64 --verify=pattern --verify_pattern=0x7e{round:014x}%o --verify_fatal=1 \
         --verify_state_save=0 {flag}",
        uri(socket)
    );
    run("fio", &flags.split(' ').collect::<Vec<_>>());
}

/// Ends the load even if the test fails.
pub(crate) struct SetOnDrop<'a>(pub &'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn a_cluster_from_the_deployment_page_survives_its_upkeep_under_fio() {
    if !have(&["fio", "ip", "nsenter", "qemu-nbd", "unshare"]) {
        return;
    }
    if !Command::new("unshare")
        .args(UNSHARE)
        .args(["mount", "-t", "tmpfs", "a", "/dev/shm"])
        .status()
        .unwrap()
        .success()
    {
        return skip("this user may not make namespaces");
    }
    let hosts = Hosts::boot();
    hosts.follow("Set up");
    hosts.await_current([true; 3]);
    // The page does not ask for it.
    until("the links to other hosts to be encrypted", || {
        let volume = hosts.volume();
        [1, 2].iter().all(|&index| volume["replicas"][index]["encrypted"] == true).then_some(())
    });

    // fio cannot reconnect to a relay that restarts, so QEMU does it, as the page advises.
    let options = PAGE.split_whitespace().find(|word| word.starts_with("driver=nbd,")).unwrap();
    let options = options.replace("node1", "192.0.2.11");
    let socket = hosts.scratch.path("client.sock");
    let client = hosts.spawn(&[
        "qemu-nbd",
        "--persistent",
        "--verbose",
        "--socket",
        &socket,
        "--image-opts",
        &options,
    ]);
    until("QEMU to serve", || Client::open(&socket, "").ok());

    static ROUNDS: AtomicU32 = AtomicU32::new(0);
    static IS_OVER: AtomicBool = AtomicBool::new(false);
    let stop = SetOnDrop(&IS_OVER);
    let for_load = socket.clone();
    let load = thread::spawn(move || {
        while !IS_OVER.load(Relaxed) {
            fio(&for_load, ROUNDS.load(Relaxed) + 1, "--rate_iops=150");
            ROUNDS.fetch_add(1, Relaxed);
        }
    });
    let await_round = || {
        let before = ROUNDS.load(Relaxed);
        until("fio to end a round", || {
            assert!(!load.is_finished(), "fio has failed");
            (ROUNDS.load(Relaxed) > before).then_some(())
        });
    };
    await_round();

    hosts.plug("node2", "down");
    hosts.await_current([true, false, true]);
    await_round();
    hosts.plug("node3", "down");
    until("the majority to be lost", || (hosts.volume()["state"] != "serving").then_some(()));
    hosts.plug("node2", "up");
    hosts.plug("node3", "up");
    hosts.await_current([true; 3]);
    await_round();

    let old_id = hosts.volume()["replicas"][2]["id"].take();
    hosts.run(&["ssh", "node3", "systemctl crash tercet-replica; rm -r /var/lib/tercet/replica"]);
    hosts.follow("Replace a replica");
    hosts.await_current([true; 3]);
    assert_ne!(hosts.volume()["replicas"][2]["id"], old_id);

    hosts.follow("Grow a volume");
    await_round();
    let epoch = hosts.volume()["epoch"].as_u64();
    hosts.follow("Upgrade, or restart");
    await_round();
    hosts.await_current([true; 3]);
    assert!(hosts.volume()["epoch"].as_u64() > epoch);
    assert_eq!(hosts.volume()["size_bytes"], 512 * MIB);

    drop(stop);
    load.join().unwrap();
    fio(&socket, ROUNDS.load(Relaxed), "--verify_only");
    let served = Client::connect(&socket).read(0, LOADED_BYTES);
    drop(client);
    hosts.await_current([true; 3]);
    for node in NODES {
        let image =
            fs::File::open(hosts.scratch.path(&format!("{node}/lib/tercet/replica/vol0.img")))
                .unwrap();
        assert_eq!(image.metadata().unwrap().len(), 512 * MIB as u64);
        let mut held = vec![0; LOADED_BYTES];
        until("the last writes to reach the image", || {
            image.read_exact_at(&mut held, 0).unwrap();
            (held == served).then_some(())
        });
    }
}
