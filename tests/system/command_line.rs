//! Flags, config files and `status`.

use std::fs;
use std::process::Command;

use rustix::process::Signal;
use serde_json::json;

use crate::support::cluster::up;
use crate::support::nbd::Client;
use crate::support::process::{Process, TERCET, command_in, refusal, status};
use crate::support::scratch::Scratch;
use crate::support::{assert_contains, pass_over, until};
use crate::watching::report;

const ONE_VOLUME: &str =
    "dir = 'data'\n[[volume]]\nname = 'a'\nsize = '1M'\nreplicas = ['local:r']\n";

#[test]
fn status_has_the_documented_fields() {
    let scratch = Scratch::in_memory();
    let (mut tercet, mut client) = up(&scratch, &["--size", "1MiB", "--replicas", "1"]);
    client.write(0, &[1; 4096]);
    client.read(0, 512);
    let dir = scratch.path("up");
    let found = until("the counters", || {
        let found = serde_json::from_str::<serde_json::Value>(
            &command_in(&dir, "status --json").outcome().1,
        );
        found.ok().filter(|found| found["cores"][0]["operations"] == 2)
    });
    let (volume, core) = (&found["volumes"][0], &found["cores"][0]);
    assert_eq!(
        json!([volume["name"], volume["state"], volume["epoch"]]),
        json!(["vol0", "serving", 1])
    );
    let replica = &volume["replicas"][0];
    assert_eq!(
        json!([replica["address"], replica["state"], replica["repair_bytes_copied"]]),
        json!([format!("local:{dir}/replica-0"), "current", 0])
    );
    assert_eq!(json!([core["bytes_written"], core["bytes_read"]]), json!([4096, 512]));
    let manual = include_str!("../../docs/configuration.md");
    let image = &found["images"][0];
    for object in [volume, &volume["scrub"], replica, image, &image["space"]] {
        let fields = object.as_object().unwrap().keys();
        fields.for_each(|field| assert_contains(manual, &format!("`{field}`")));
    }
    assert_contains(&report(&dir).1, "volume vol0: serving");
    tercet.stop();
    assert_contains(&refusal(&["status", "--dir", &dir]), "no tercet process is running");
}

#[test]
fn several_volumes_run_on_several_pinned_cores() {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let cpus: Vec<_> = (0..1024).filter(|&cpu| allowed.is_set(cpu)).take(2).collect();
    if cpus.len() < 2 {
        return pass_over("there is only one CPU");
    }
    let scratch = Scratch::in_memory();
    let hosts = format!(
        "dir = 'hosts'\ncores = {cpus:?}\n\
         [[replica]]\ndir = 'one'\nlisten = 'shm:one.sock'\n\
         [[replica]]\ndir = 'two'\nlisten = 'tcp:127.0.0.1:0'\n"
    );
    let mut hosts = Process::start(&["serve", "--config", &scratch.write("hosts.toml", hosts)]);
    let tcp = hosts.ready_line().rsplit_once(" at ").unwrap().1.to_owned();
    let names = ["first", "second", "données \"$1\" %s"];
    let mut config = format!("dir = 'relay'\ncores = {cpus:?}\n");
    for name in names {
        let replicas = format!("['local:own', 'shm:one.sock', '{tcp}']");
        config += &format!("[[volume]]\nname = '{name}'\nsize = '1MiB'\nreplicas = {replicas}\n");
    }
    let mut relay = Process::start(&["serve", "--config", &scratch.write("relay.toml", config)]);

    let socket = scratch.path("relay/nbd.sock");
    for (byte, name) in (1..).zip(names) {
        Client::open(&socket, name).unwrap().write(0, &[byte; 512]);
    }
    assert_eq!(Client::connect(&socket).read(0, 512), [1; 512]);
    let found = status(&scratch.path("relay"));
    assert_eq!(found["volumes"][2]["name"], names[2]);
    let threads = relay.threads("status");
    for (core, cpu) in cpus.iter().enumerate() {
        assert_eq!(found["volumes"][core]["core"], core);
        let thread = threads.iter().find(|thread| thread.contains(&format!("\tcore-{core}\n")));
        assert_contains(thread.unwrap(), &format!("Cpus_allowed_list:\t{cpu}\n"));
    }
    until("every replica to be current", || {
        let text = report(&scratch.path("relay")).1;
        (text.matches("\n  current ").count() == 9).then_some(())
    });
    relay.stop();
    hosts.stop();
    for (byte, name) in (1..).zip(names) {
        for dir in ["own", "one", "two"] {
            assert_eq!(scratch.read(&format!("{dir}/{name}.img"))[..512], [byte; 512]);
        }
    }
}

#[test]
fn only_an_adaptive_core_sleeps() {
    for (mode, sleeps) in [("adaptive", true), ("busy", false)] {
        let scratch = Scratch::in_memory();
        let (_tercet, mut client) = up(&scratch, &["--size", "1MiB", "--poll", mode]);
        (0..100).for_each(|_| client.write(0, &[1; 512]));
        assert_eq!(status(&scratch.path("up"))["cores"][0]["sleeps"] != 0, sleeps, "{mode}");
    }
}

#[test]
fn a_mistake_in_a_config_is_named_before_anything_is_made() {
    for (config, messages) in [
        (ONE_VOLUME.replace("size", "sise"), &["line 4", "unknown field `sise`"][..]),
        (format!("\nspinn = '1us'\n{ONE_VOLUME}"), &["line 2", "unknown field `spinn`"]),
        (ONE_VOLUME.replace("1M", "big"), &["line 4", "not a size"]),
        (ONE_VOLUME.replace("1M", "1000"), &["multiple of 512"]),
        (ONE_VOLUME.replace("1M", "65T"), &["at most 64"]),
        (ONE_VOLUME.replace("'a'", "'../a'"), &["line 3", "starts with a dot"]),
        (ONE_VOLUME.replace("local:r", "host:7400"), &["line 5", "tcp:HOST:PORT"]),
        (ONE_VOLUME.replace("'local:r'", ""), &["1 to 7 replicas"]),
        (ONE_VOLUME.replace("dir = 'data'", ""), &["`dir` is missing"]),
        (format!("{ONE_VOLUME}core = 1\n"), &["`core` is 1"]),
        (format!("{ONE_VOLUME}scrub_every = '0s'\n"), &["line 6", "from 1s to 366d"]),
        (format!("{ONE_VOLUME}scrub_rate = '1K'\n"), &["line 6", "a rate is from"]),
        (format!("cores = [1023]\n{ONE_VOLUME}"), &["CPU 1023"]),
        (format!("pool = '1M'\n{ONE_VOLUME}"), &["`pool` must be"]),
        ("dir = 'data'".into(), &["nothing to serve"]),
        ("#".repeat(17 << 20), &["longer than the limit"]),
    ] {
        let scratch = Scratch::in_memory();
        let said = refusal(&["serve", "--config", &scratch.write("tercet.toml", config)]);
        messages.iter().for_each(|message| assert_contains(&said, message));
        assert!(!fs::exists(scratch.path("data")).unwrap(), "{said}");
    }
}

#[test]
fn a_config_from_another_editor_works() {
    let scratch = Scratch::in_memory();
    let config = format!("\u{feff}{}", ONE_VOLUME.replace('\n', "\r\n"));
    let tercet = Process::start(&["serve", "--config", &scratch.write("tercet.toml", config)]);
    assert_contains(&tercet.ready_line(), "volume a of 1.0 MiB");
}

#[test]
fn the_example_config_serves() {
    let scratch = Scratch::in_memory();
    let config = scratch.write("tercet.toml", include_str!("../../deploy/tercet.toml"));
    let _tercet = Process::start(&["serve", "--config", &config]);
    for name in ["database", "logs"] {
        Client::open(&scratch.path("data/relay/nbd.sock"), name).unwrap().write(0, &[1; 512]);
    }
}

#[test]
fn rdma_without_a_device_says_so() {
    if fs::read_dir("/sys/class/infiniband").is_ok_and(|mut devices| devices.next().is_some()) {
        return pass_over("this machine has an RDMA device");
    }
    let scratch = Scratch::in_memory();
    let (dir, secret) = (scratch.path("data"), scratch.write("secret", "word"));
    let said = refusal(&[
        "replica",
        "--dir",
        &dir,
        "--secret-file",
        &secret,
        "--listen",
        "rdma:127.0.0.1:7400",
    ]);
    assert_contains(
        &said,
        if cfg!(feature = "verbs") { "no device found" } else { "without verbs" },
    );
}

#[test]
fn a_hangup_stops_it_cleanly_unless_under_nohup() {
    let scratch = Scratch::in_memory();
    let role = ["up", "--dir", &scratch.path("up"), "--size", "1MiB"];
    let mut plain =
        Process::of(Command::new("env").args(["--default-signal=HUP", TERCET]).args(role));
    plain.ready_line();
    plain.signal(Signal::HUP);
    assert_eq!(plain.exit_status().code(), Some(0));

    let mut detached = Process::of(Command::new("nohup").arg(TERCET).args(role));
    detached.ready_line();
    detached.signal(Signal::HUP);
    Client::connect(&scratch.path("up/nbd.sock")).flush();
    detached.stop();
    assert_contains(&detached.log(), "on SIGTERM");
}

#[test]
fn a_list_of_replicas_in_one_word_is_refused() {
    let scratch = Scratch::in_memory();
    let said = refusal(&["relay", "--dir", &scratch.path("relay"), "--replica", "shm:a,shm:b"]);
    assert_contains(&said, "give each replica by itself");
}
