//! What deploy/ ships, `serve --check`, and what systemd is told.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::process::Command;

use rustix::process::{Signal, geteuid};

use crate::support::cluster::SECRET;
use crate::support::nbd::Client;
use crate::support::package::Package;
use crate::support::process::{Process, SHARED_HOST, TERCET, refusal};
use crate::support::scratch::Scratch;
use crate::support::tools::{have, run};
use crate::support::{WAIT_TIMEOUT, assert_contains, pass_over, until};

const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy");
const VOLUME: &str = "[[volume]]\nname = 'a'\nsize = '1M'\nreplicas = ['local:r']\n";

#[test]
fn check_names_what_would_stop_a_start_and_makes_nothing() {
    let replica = |listen: &str| format!("[[replica]]\nlisten = '{listen}'\n");
    let on_device = |path: &str| format!("{}devices.a = '{path}'", replica("shm:r.sock"));
    for (config, message) in [
        (replica("tcp:0.0.0.0:7400"), "off loopback it needs `secret_file`"),
        (replica("tcp:127.0.0.1:7400").repeat(2), "has that address too"),
        (replica("shm:data/admin.sock"), "has that address too"),
        (replica("shm:absent/r.sock"), "its directory does not exist"),
        (replica("shm:tercet.toml"), "is not a socket"),
        (replica(&format!("shm:{}", "r".repeat(100))), "can have 107 bytes"),
        (on_device("absent"), "No such file"),
        (on_device("tercet.toml"), "not a block device"),
        (format!("nbd = ['tcp:0.0.0.0:10809']\n{VOLUME}"), "off loopback it needs `allow`"),
        (format!("metrics = '0.0.0.0:7'\nnbd = ['tcp:127.0.0.1:7']\n{VOLUME}"), "that address too"),
        (format!("secret_file = 'absent'\npool = '1M'\n{VOLUME}"), "2 problems"),
        (VOLUME.replace("local:r", "local:tercet.toml/r"), "is not a directory"),
        (VOLUME.replace("= ", "=\u{a0}"), "in place of U+00A0"),
        (VOLUME.replace("'a'", "“a”"), "in place of U+201C"),
        (VOLUME.replace("local:r", "local:~/r"), "write ~/r in full"),
    ] {
        let scratch = Scratch::in_memory();
        let config = scratch.write("tercet.toml", format!("dir = 'data'\n{config}"));
        assert_contains(&refusal(&["serve", "--check", "--config", &config]), message);
        assert_eq!(fs::read_dir(scratch.path("")).unwrap().count(), 1);
    }
}

#[test]
fn a_config_works_as_people_save_it() {
    let has_ipv6 = std::net::TcpListener::bind("[::1]:0").is_ok();
    if !has_ipv6 {
        pass_over("there is no IPv6, so that part is left out");
    }
    let loopback = if has_ipv6 { "[::1]" } else { "127.0.0.1" };
    let scratch = Scratch::in_memory();
    let save = |name: &str, text: String| {
        scratch.write(name, format!("\u{feff}{}", text.replace('\n', "\r\n")))
    };
    save("secret", SECRET.into());
    let common = "cores = 'any'\nspin = '0 us'\nsecret_file = 'secret'";
    let hosts = format!(
        "dir = 'hosts'\n{common}\n[[replica]]\ndir = 'one'\nlisten = 'tcp:localhost:0'\n\
         [[replica]]\ndir = 'two'\nlisten = 'tcp:{loopback}:0'\n"
    );
    let hosts = Process::start(&["serve", "--config", &save("hosts.toml", hosts)]);
    let line = hosts.ready_line();
    let ports: Vec<_> = line.split(", ").map(|part| part.rsplit_once(':').unwrap().1).collect();
    let replicas =
        format!("replicas = ['tcp:localhost:{}', 'tcp:{loopback}:{}']", ports[0], ports[1]);
    let relay = format!(
        "dir = 'relay'\n{common}\n[[volume]]\nname = 'a'\nsize = '10G'\n{replicas}\n\
         [[volume]]\nname = 'b'\nsize = '10 GiB'\n{replicas}\n"
    );
    let config = save("relay.toml", relay.clone());
    let _relay = Process::start(&["serve", "--config", &config]);
    for name in ["a", "b"] {
        Client::open(&scratch.path("relay/nbd.sock"), name).unwrap().write(0, &[1; 512]);
        assert_eq!(fs::metadata(scratch.path(&format!("two/{name}.img"))).unwrap().len(), 10 << 30);
    }
    assert_contains(&run(TERCET, &["serve", "--check", "--config", &config]), "is valid");

    let wide: Vec<_> =
        format!("\u{feff}{relay}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let config = scratch.write("wide.toml", wide);
    assert_contains(&refusal(&["serve", "--check", "--config", &config]), "not UTF-8");
}

#[test]
fn the_cluster_examples_are_valid() {
    let scratch = Scratch::in_memory();
    scratch.write("secret", SECRET);
    let has_card = fs::read_dir("/sys/class/infiniband").is_ok_and(|mut all| all.next().is_some());
    for fabric in if cfg!(feature = "verbs") { &["tcp", "rdma"][..] } else { &["tcp"] } {
        for role in ["replica", "relay"] {
            let text = fs::read(format!("{DEPLOY}/examples/{fabric}/{role}.toml")).unwrap();
            let (config, dir) = (scratch.write("example.toml", text), scratch.path(role));
            let check = ["serve", "--check", "--config", &config, "--dir", &dir, "--cores", "any"];
            if *fabric == "tcp" || has_card {
                assert_contains(&run(TERCET, &check), "is valid");
            } else {
                let said = refusal(&check);
                let lacks = said.matches("has no RDMA device").count();
                let is_all =
                    said.contains(&format!("{lacks} problems")) || !said.contains("problems");
                assert!(lacks > 0 && is_all, "{said}");
            }
        }
    }
}

/// systemd's end of `$NOTIFY_SOCKET`.
struct Manager(UnixDatagram);

impl Manager {
    fn start(scratch: &Scratch, role: &[&str]) -> (Self, Process) {
        let socket = UnixDatagram::bind(scratch.path("notify")).unwrap();
        socket.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
        let mut command = Command::new(TERCET);
        command.args(role).args(["--dir", &scratch.path("data")]).args(SHARED_HOST);
        command.env("NOTIFY_SOCKET", scratch.path("notify")).env("WATCHDOG_USEC", "800000");
        (Self(socket), Process::of(command.env_remove("WATCHDOG_PID")))
    }

    fn next(&self) -> String {
        let mut message = [0; 4096];
        let length = self.0.recv(&mut message).unwrap();
        String::from_utf8(message[..length].into()).unwrap()
    }

    #[track_caller]
    fn await_message(&self, part: &str) {
        until(part, || self.next().contains(part).then_some(()));
    }
}

#[test]
fn systemd_learns_of_a_relay_that_still_waits_for_its_replicas() {
    let scratch = Scratch::in_memory();
    let replica = format!("shm:{}", scratch.path("replica.sock"));
    let (manager, mut relay) =
        Manager::start(&scratch, &["relay", "--size", "1M", "--replica", &replica]);
    assert_eq!(manager.next(), "READY=1\nSTATUS=volumes: 1 no-quorum; images: 0\n");
    manager.await_message("WATCHDOG=1");
    let role = ["replica", "--dir", &scratch.path("replica"), "--listen", &replica];
    let _replica = Process::start(&[&role[..], &SHARED_HOST].concat());
    manager.await_message("STATUS=volumes: 1 serving");
    relay.signal(Signal::TERM);
    manager.await_message("STOPPING=1");
    drop(manager);
    assert_eq!(relay.exit_status().code(), Some(0));
}

#[test]
fn the_watchdog_goes_hungry_while_a_core_stands_still() {
    if !geteuid().is_root() {
        return pass_over("only root may be sure to trace another process");
    }
    if !have(&["strace"]) {
        return;
    }
    let scratch = Scratch::in_memory();
    let (manager, tercet) = Manager::start(&scratch, &["up", "--size", "1M", "--replicas", "1"]);
    manager.await_message("WATCHDOG=1");
    let threads = tercet.threads("stat");
    let core = threads.iter().find_map(|thread| thread.split_once(" (core-0)")).unwrap().0;
    // That one thread stops at its next system call, for as long as its tracer does.
    let mut tracer = Process::of(Command::new("strace").args(["-o", "/dev/null", "-p", core]));
    tracer.await_log("attached");
    tracer.freeze();
    let mut in_a_row = 0;
    until("three reports of the stall", || {
        in_a_row = if manager.next() == "STATUS=core 0 has stalled\n" { in_a_row + 1 } else { 0 };
        (in_a_row == 3).then_some(())
    });
    tracer.kill();
    manager.await_message("WATCHDOG=1");
}

#[test]
fn tuning_changes_only_what_it_was_told_to() {
    let scratch = Scratch::in_memory();
    let governor = |cpu| format!("sys/devices/system/cpu/cpu{cpu}/cpufreq/scaling_governor");
    let files = [
        ("proc/sys/vm/nr_hugepages".into(), "0\n", "128\n"),
        ("proc/sys/kernel/numa_balancing".into(), "1\n", "0\n"),
        (
            "sys/kernel/mm/transparent_hugepage/enabled".into(),
            "always madvise [never]\n",
            "madvise\n",
        ),
        (governor(0), "powersave\n", "powersave\n"),
        (governor(1), "powersave\n", "performance\n"),
    ];
    files.iter().for_each(|(name, before, _)| _ = scratch.write(name, before));
    scratch.write("proc/meminfo", "MemTotal:  1048576 kB\nHugepagesize:  2048 kB\n");
    scratch.write("sys/devices/system/cpu/online", "0-1\n");
    let (script, root) = (format!("{DEPLOY}/tune-host"), scratch.path(""));
    let tune = |flags: &[&str]| run(&script, &[&["--root", &root, "--cores", "1"], flags].concat());

    assert_eq!(tune(&[]).matches("would set").count(), 4);
    for (flags, message) in
        [(["--cores", "1-2"], "no CPU 2"), (["--hugepages", "257"], "over half")]
    {
        let mut refused =
            Process::of(Command::new(&script).args(["--root", &root, "--apply"]).args(flags));
        assert_eq!(refused.exit_status().code(), Some(2));
        assert_contains(&refused.log(), message);
    }
    files.iter().for_each(|(name, before, _)| assert_eq!(scratch.read(name), before.as_bytes()));
    tune(&["--apply"]);
    assert_contains(&tune(&["--apply", "--hugepages", "8"]), "Nothing needs to change");
    files.iter().for_each(|(name, _, after)| assert_eq!(scratch.read(name), after.as_bytes()));
}

#[test]
fn the_package_installs_and_runs_outside_the_checkout() {
    if !have(&["man", "systemd-analyze"]) {
        return;
    }
    let Some(package) = Package::install() else { return };
    let (scratch, installed) = (&package.scratch, |path: &str| package.path(path));
    assert_contains(&run("dpkg-deb", &["--field", &package.file, "Depends"]), "libc6");

    let groups = fs::read_to_string(installed("etc/group")).unwrap();
    let config_dir = fs::metadata(installed("etc/tercet")).unwrap();
    assert_contains(&groups, &format!("tercet:x:{}:", config_dir.gid()));
    assert_eq!(config_dir.mode() & 0o7777, 0o2750);

    let config = scratch.write(
        "run/tercet.toml",
        fs::read(installed("usr/share/tercet/examples/one-process.toml")).unwrap(),
    );
    let mut command = Command::new(installed("usr/bin/tercet"));
    let mut tercet =
        Process::of(command.args(["serve", "--config", &config]).current_dir("/").env_clear());
    tercet.ready_line();
    Client::connect(&scratch.path("run/data/relay/nbd.sock")).write(0, &[1; 512]);
    tercet.stop();

    assert!(fs::exists(installed("usr/share/tercet/examples/haproxy.cfg")).unwrap());
    let page = run("man", &["-l", &installed("usr/share/man/man1/tercet-serve.1.gz")]);
    assert_contains(&page, "Only say whether");
    let complete = "source \"$0\"; COMP_WORDS=(tercet doc) COMP_CWORD=1; _tercet tercet doc tercet; echo \"${COMPREPLY[@]}\"";
    let completions = installed("usr/share/bash-completion/completions/tercet.bash");
    assert_eq!(run("bash", &["-c", complete, &completions]), "doctor\n");

    // Every unit requires this one, which systemd's own package would bring.
    scratch.write("root/lib/systemd/system/sysinit.target", "[Unit]\n");
    let mut verify = Command::new("systemd-analyze");
    verify.args([
        "verify",
        &format!("--root={}", installed("")),
        "tercet-relay.service",
        "tercet-replica.service",
        "tercet-tune.service",
        "tercet-attach@db.service",
    ]);
    let mut verify = Process::of(&mut verify);
    assert_eq!((verify.exit_status().code(), verify.log()), (Some(0), String::new()));

    scratch.write("root/etc/tercet/secret", SECRET);
    package.dpkg(&["--purge", "tercet"]);
    assert!(!fs::exists(installed("usr/bin/tercet")).unwrap());
    assert_eq!(scratch.read("root/etc/tercet/secret"), SECRET.as_bytes());
}
