//! How an NVMe host finds a volume, and who may connect to it.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use rustix::thread::{CpuSet, sched_getaffinity};
use serde_json::json;

use crate::support::cluster::{self, Cluster, Fabric};
use crate::support::nbd::Client;
use crate::support::nvme::code::{
    BUSY, DO_NOT_RETRY, INCOMPATIBLE_FORMAT, INVALID_HOST, INVALID_LOG_PAGE, INVALID_PARAMETER,
    NOT_FOUND, OUT_OF_SEQUENCE,
};
use crate::support::nvme::{
    Command, Controller, DISCOVERY, Host, LISTEN, OPTIMIZED, QUEUE_COUNT, Queue, number, property,
    serve, text, up, volume_nqn,
};
use crate::support::process::{Process, command_in, refusal, status};
use crate::support::scratch::Scratch;
use crate::support::{assert_contains, pass_over, until};

const DISCOVERY_LOG: usize = 0x70;
/// Marks the offset of a refused parameter as one into Connect's data.
const IN_DATA: usize = 1 << 16;

/// The header first and then each entry, as nvme-cli reads them.
pub(crate) fn entries(discovery: &mut Controller) -> Vec<Vec<u8>> {
    let count = number(&discovery.log(DISCOVERY_LOG, 16)[8..]);
    let entry = |index| discovery.admin.call(Command::get_log(DISCOVERY_LOG, index * 1024, 1024));
    (1..=count).map(entry).map(|answer| answer.data).collect()
}

pub(crate) fn discover(host: &Host) -> BTreeSet<String> {
    let entries = entries(&mut host.to(DISCOVERY).enable());
    entries.iter().map(|entry| text(&entry[256..512]).into()).collect()
}

#[test]
fn discovery_lists_the_listener_that_was_asked() {
    let scratch = Scratch::in_memory();
    let flags = ["--size=1MiB", "--nvme=tcp:0.0.0.0:0", "--allow=127.0.0.0/8"];
    let (tercet, first, _) = up(&scratch, &flags);
    let line = tercet.ready_line();
    let second = line[line.rfind("tcp:").unwrap()..].split([',', ' ']).next().unwrap();
    let wildcard = SocketAddr::from(([127, 0, 0, 9], first.target.port()));
    for host in [Host { target: wildcard, ..first }, Host::at(second)] {
        let mut discovery = host.to(DISCOVERY).enable();
        let identity = discovery.identify(1, 0);
        assert_eq!((identity[111], text(&identity[768..1024])), (2, DISCOVERY));
        assert_eq!(number(&identity[78..80]), discovery.id);
        assert!(number(&identity[514..516]) >= 32 && identity[536] & 3 != 0);
        let [entry] = &entries(&mut discovery)[..] else { panic!("it has one volume") };
        // TCP, IPv4 and an NVM subsystem, whose controllers are made on demand.
        assert_eq!((&entry[..3], number(&entry[6..8])), (&[3, 1, 2][..], 0xffff));
        assert!(number(&entry[8..10]) >= 32);
        let address = format!("{}:{}", text(&entry[512..768]), text(&entry[32..64]));
        assert_eq!(address, host.target.to_string());
        assert_eq!(text(&entry[256..512]), volume_nqn("vol0"));

        let whole = discovery.log(DISCOVERY_LOG, 4096);
        assert_eq!(whole[1024..], [&entry[..], &[0; 2048]].concat());
        let part = discovery.admin.call(Command::get_log(DISCOVERY_LOG, 1284, 20)).data;
        assert_eq!(part, whole[1284..1304]);
        assert_eq!(discovery.admin.status_of(Command::get_log(2, 0, 512)), INVALID_LOG_PAGE);
        let io_connect = host.to(DISCOVERY).io_connect(discovery.id, 1);
        assert_eq!(host.greet().unwrap().status_of(io_connect), NOT_FOUND);
        discovery.configure(property::SHUT_DOWN, 0b1001);
    }
}

#[test]
fn a_discovery_controller_learns_of_volumes_that_come_and_go() {
    let scratch = Scratch::in_memory();
    let (_tercet, host, _) = up(&scratch, &["--size=1MiB"]);
    let mut discovery = Host { keep_alive_ms: 600_000, ..host.to(DISCOVERY) }.enable();
    for (words, count) in [("volume create more --size 1M", 2), ("volume delete more --yes", 1)] {
        let generation = number(&discovery.log(DISCOVERY_LOG, 8));
        discovery.listen();
        command_in(&scratch.path("up"), words).succeeds();
        assert_eq!(discovery.notice(), 0x0070_f002);
        assert!(number(&discovery.log(DISCOVERY_LOG, 8)) > generation);
        assert_eq!(entries(&mut discovery).len(), count);
    }
    assert_eq!(host.to(&volume_nqn("more")).connect().err(), Some(NOT_FOUND));
}

#[test]
fn a_discovery_log_beyond_a_mebibyte_reads_the_same_whole_and_in_pieces() {
    const VOLUMES: usize = 1100;
    let scratch = Scratch::in_memory();
    let volume =
        |index| format!("[[volume]]\nname = 'v{index}'\nsize = '1MiB'\nreplicas = ['local:a']\n");
    let config = format!("dir = 'relay'\ncores = 'any'\nspin = '0us'\nnvme = ['{}']\n", LISTEN[1]);
    let config = config + &(0..VOLUMES).map(volume).collect::<String>();
    let relay = Process::start(&["serve", "--config", &scratch.write("relay.toml", config)]);
    let mut discovery = Host::of(&relay).to(DISCOVERY).with_digests(3).enable();
    let length = (1 + VOLUMES) * 1024;
    assert!(4096 << discovery.identify(1, 0)[77] >= length);
    let whole = discovery.log(DISCOVERY_LOG, length);
    assert_eq!(number(&whole[8..16]), VOLUMES);
    for (index, entry) in whole[1024..].chunks(1024).enumerate() {
        assert_eq!(text(&entry[256..512]), volume_nqn(&format!("v{index}")));
    }
    for (offset, piece) in (0..).step_by(4100).zip(whole.chunks(4100)) {
        let command = Command::get_log(DISCOVERY_LOG, offset, piece.len());
        assert!(discovery.admin.call(command).data == piece, "at {offset}");
    }
    let rest = discovery.admin.call(Command::get_log(DISCOVERY_LOG, 1028, length)).data;
    assert!(rest == [&whole[1028..], &[0; 1028]].concat());
}

#[test]
fn a_host_without_an_nqn_is_known_by_its_identifier() {
    let scratch = Scratch::in_memory();
    let (_tercet, host, nbd) = up(&scratch, &["--size=1MiB"]);
    drop(nbd);
    let dir = scratch.path("up");
    assert_eq!(discover(&host.nameless(1)), [volume_nqn("vol0")].into());
    // A zero identifier is no other controller's. None of these ends or supersedes another.
    let mut all = [1, 2, 0, 0].map(|id| host.nameless(id).attach());
    for byte in [1, 2] {
        for (controller, queue) in &mut all {
            assert_eq!(controller.ana_state(), OPTIMIZED);
            queue.write(0, &[byte; 512]);
        }
    }
    let join = host.nameless(2).io_connect(all[0].0.id, 2);
    assert_eq!(host.greet().unwrap().status_of(join), NOT_FOUND);
    assert_eq!(host.nameless(1).via(2).enable().ana_state(), 2, "a second path");
    let (controller, mut queue) = host.nameless(1).attach();
    all[0].1.assert_closed();
    assert_eq!(all[1].1.read(0, 512), [2; 512]);

    drop(all);
    until("one host to be left", || {
        (status(&dir)["volumes"][0]["clients"].as_array().unwrap().len() == 1).then_some(())
    });
    command_in(&dir, "volume set --single-writer").succeeds();
    assert_eq!(host.nameless(2).connect().err(), Some(INVALID_HOST));
    drop(host.nameless(1).via(2).connect().unwrap());
    queue.write(0, &[3; 512]);

    command_in(&dir, "volume set --nvme-host nqn.2026-12.test:a --allow 127.0.0.3").succeeds();
    queue.assert_closed();
    drop(controller);
    assert_eq!(host.nameless(1).connect().err(), Some(NOT_FOUND));
    assert_eq!(discover(&host.nameless(1)), BTreeSet::new());
    assert_eq!(host.nameless(1).via(3).attach().1.read(0, 512), [3; 512]);
}

#[test]
fn a_refused_connect_names_its_field_and_ends_no_controller() {
    let scratch = Scratch::in_memory();
    let (_tercet, host, _) = up(&scratch, &["--size=1MiB"]);
    let (mut controller, mut queue) = host.attach();
    let (id, unknown) = (controller.id, host.to(&volume_nqn("none")));
    let with_host_nqn = |nqn: String| Host { nqn, ..host.clone() }.admin_connect();
    for (what, command, field) in [
        ("an endless volume name", host.to(&"n".repeat(256)).admin_connect(), IN_DATA | 256),
        ("no volume", host.to("").admin_connect(), IN_DATA | 256),
        ("an endless host name", with_host_nqn("n".repeat(256)), IN_DATA | 512),
        ("a chosen controller", host.io_connect(id, 0).with(44..46, 31), IN_DATA | 16),
        ("an admin queue of one entry", host.admin_connect().with(44..46, 0), 44),
        ("a huge admin queue", host.admin_connect().with(44..46, 0xffff), 44),
        ("a fifth queue", host.io_connect(id, 5), 42),
        ("a queue of one entry", host.io_connect(id, 2).with(44..46, 0), 44),
        ("a queue of 129 entries", host.io_connect(id, 2).with(44..46, 128), 44),
    ] {
        let answer = host.greet().unwrap().try_call(command).unwrap();
        assert_eq!((answer.status, answer.result), (INVALID_PARAMETER, field), "{what}");
    }
    // Each of these may be mended, and Linux gives a controller up at "do not retry".
    for (what, command, field) in [
        ("an unknown volume", unknown.admin_connect(), IN_DATA | 256),
        ("an unknown controller", host.io_connect(id % 0xffef + 1, 2), IN_DATA | 16),
        ("any controller", host.io_connect(0xffff, 2), IN_DATA | 16),
    ] {
        let answer = host.greet().unwrap().try_call(command).unwrap();
        assert_eq!((answer.status, answer.result), (NOT_FOUND, field), "{what}");
    }
    let disabled = host.named("disabled").connect().unwrap();
    for (what, command, status) in [
        ("another format", host.admin_connect().with(40..42, 1), INCOMPATIBLE_FORMAT),
        ("another's controller", host.named("other").io_connect(id, 2), NOT_FOUND),
        ("another volume's controller", unknown.io_connect(id, 2), NOT_FOUND),
        ("a queue that exists", host.io_connect(id, 1), OUT_OF_SEQUENCE & !DO_NOT_RETRY),
        (
            "a disabled controller",
            host.named("disabled").io_connect(disabled.id, 1),
            OUT_OF_SEQUENCE & !DO_NOT_RETRY,
        ),
        ("no Connect", Command::identify(1, 0), OUT_OF_SEQUENCE),
        ("no Connect for a property", Command::get_property(property::STATUS), OUT_OF_SEQUENCE),
    ] {
        assert_eq!(host.greet().unwrap().status_of(command), status, "{what}");
    }
    assert_ne!(host.greet().unwrap().status_of(host.admin_connect().carrying(&[0; 512])), 0);
    assert_eq!(controller.admin.status_of(host.admin_connect()), OUT_OF_SEQUENCE);
    assert_ne!(queue.status_of(host.io_connect(id, 2)) & DO_NOT_RETRY, 0);
    queue.write(0, &[1; 512]);
    assert_eq!(controller.io_queue(2).read(0, 512), [1; 512]);
}

#[test]
fn connect_may_wait_to_be_asked_for_its_data() {
    let scratch = Scratch::in_memory();
    let (_tercet, host, _) = up(&scratch, &["--size=1MiB"]);
    let [mut admin, mut queue] = [(); 2].map(|()| host.greet().unwrap());
    admin.piece_bytes = 400;
    let id = admin.call(host.admin_connect().solicited()).result;
    admin.call(Command::set_property(property::CONFIGURATION, property::ENABLED));
    admin.call(Command::set_feature(QUEUE_COUNT, 0));
    queue.call(host.io_connect(id, 1).solicited());
    assert_eq!(queue.read(0, 512), [0; 512]);
}

#[test]
fn a_queue_finds_its_volumes_core_and_ends_with_a_stop() {
    let allowed = sched_getaffinity(None).unwrap();
    let cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).take(2).collect();
    if cpus.len() < 2 {
        return pass_over("there is only one CPU");
    }
    let scratch = Scratch::in_memory();
    let volume = |core: usize| {
        format!(
            "[[volume]]\nname = '{core}'\nsize = '1M'\ncore = {core}\nreplicas = ['local:{core}']\n"
        )
    };
    let top = format!("dir = 'relay'\ncores = {cpus:?}\nspin = '0us'\nnvme = ['{}']\n", LISTEN[1]);
    let config = scratch.write("relay.toml", top + &volume(0) + &volume(1));
    let mut tercet = Process::start(&["serve", "--config", &config]);
    let mut queues = Vec::new();
    for core in [1, 0] {
        let host = Host::of(&tercet).to(&volume_nqn(&core.to_string()));
        let (controller, mut first) = host.attach();
        // Its first PDU does not name the volume.
        let mut second = host.greet().unwrap();
        second.call(host.io_connect(controller.id, 2).solicited());
        first.write(0, &[7; 512]);
        assert_eq!(second.read(0, 1024), [[7; 512], [0; 512]].concat());
        assert_eq!(status(&scratch.path("relay"))["cores"][core]["operations"], 2);
        queues.extend([controller.admin, first, second]);
    }
    tercet.stop();
    queues.iter_mut().for_each(Queue::assert_closed);
}

#[test]
fn every_volume_name_has_an_nqn_of_its_own() {
    let scratch = Scratch::in_memory();
    let (_tercet, host, _) = up(&scratch, &["--size=1MiB"]);
    let dir = scratch.path("up");
    let long = |end: &str| "%".repeat(60) + &"é".repeat(30) + end;
    let names = ["a b,c%d".into(), "a%20b%2Cc%25d".into(), "d\"b$é:=".into(), long("1"), long("2")];
    for name in &names {
        let create = ["volume", "create", name, "--size=1MiB", "--dir", &dir];
        Process::spawn(&create).succeeds();
    }
    let volumes = status(&dir)["volumes"].take();
    let nqn_of = |name: &String| {
        let volume = volumes.as_array().unwrap().iter().find(|volume| volume["name"] == **name);
        volume.unwrap()["nqn"].as_str().unwrap().to_owned()
    };
    let nqns = names.each_ref().map(nqn_of);
    assert_eq!(nqns[..3], ["a%20b%2Cc%25d", "a%2520b%252Cc%2525d", "d\"b$é:="].map(volume_nqn));
    assert_eq!(discover(&host), nqns.iter().cloned().chain([volume_nqn("vol0")]).collect());
    let mut identifiers = BTreeSet::new();
    for (byte, (name, nqn)) in (1..).zip(names.iter().zip(&nqns)) {
        assert!(nqn.len() <= 223, "{nqn}");
        let (mut controller, mut queue) = host.to(nqn).attach();
        assert_eq!(text(&controller.identify(1, 0)[768..1024]), nqn);
        identifiers.extend(identifiers_of(&mut controller));
        queue.write(0, &[byte; 512]);
        let client = Client::open(&scratch.path("up/nbd.sock"), name);
        assert_eq!(client.unwrap().read(0, 512), [byte; 512]);
    }
    assert_eq!(identifiers.len(), 3 * names.len());
}

/// The serial number, the NGUID and the list that has the UUID.
pub(crate) fn identifiers_of(controller: &mut Controller) -> [Vec<u8>; 3] {
    let serial = controller.identify(1, 0)[4..24].into();
    [serial, controller.identify(0, 1)[104..120].into(), controller.identify(3, 1)[..64].into()]
}

#[test]
fn identifiers_outlast_a_restart_and_a_takeover_but_not_the_volume() {
    let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
    let first = identifiers_of(&mut serve(&mut cluster, "").enable());
    let host = serve(&mut cluster, "");
    let (mut controller, mut queue) = host.attach();
    assert_eq!(identifiers_of(&mut controller), first);

    let other = cluster.spawn_relay("other", &["--takeover", LISTEN[0], LISTEN[1]]);
    assert_eq!(identifiers_of(&mut Host::of(&other).enable()), first);
    cluster.await_state("fenced");
    queue.assert_closed();
    controller.admin.assert_closed();
    assert_eq!(host.connect().err(), Some(BUSY));

    let dir = cluster.scratch.path("other");
    until("the deletion", || {
        (command_in(&dir, "volume delete vol0 --yes").outcome().0 == Some(0)).then_some(())
    });
    let replicas = cluster.addresses.join(" ");
    command_in(&dir, &format!("volume create vol0 --size 1M --replica {replicas}")).succeeds();
    let second = identifiers_of(&mut Host::of(&other).enable());
    assert!(first.iter().zip(&second).all(|(old, new)| old != new));
}

#[test]
fn a_relay_that_has_not_served_yet_is_busy() {
    let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
    cluster.relay.stop();
    cluster.replicas[..2].iter_mut().for_each(|replica| replica.stop());
    // No ready line will give its port, so it has a loopback address of its own.
    let address = format!("tcp:127.{}.{}.1:24420", fastrand::u8(1..), fastrand::u8(..));
    cluster.relay = cluster.spawn_relay("relay", &["--nvme", &address]);
    let host = Host::at(&address);
    until("the listener", || host.greet().ok());
    assert_eq!(host.connect().err(), Some(BUSY));
    (0..2).for_each(|index| cluster.restart_replica(index));
    cluster.relay.ready_line();
    assert_eq!(host.enable().size_bytes(), 1 << 20);
}

#[test]
fn allow_decides_who_is_greeted() {
    let scratch = Scratch::in_memory();
    let dir = scratch.path("up");
    assert_contains(&refusal(&["up", "--dir", &dir, "--nvme", "tcp:0.0.0.0:0"]), "--allow");
    let (tercet, host, _) = up(&scratch, &["--size=1MiB", "--allow=127.0.0.2/32"]);
    assert!(host.greet().is_err());
    tercet.await_log("not in --allow");
    assert_eq!(host.via(2).attach().1.read(0, 512), [0; 512]);
}

#[test]
fn a_list_of_hosts_hides_a_volume_from_the_others() {
    let scratch = Scratch::in_memory();
    let flags = ["--size=1MiB", "--nvme-host=nqn.2026-12.test:a", LISTEN[0], LISTEN[1]];
    for is_restart in [false, true] {
        let (mut tercet, _) = cluster::up(&scratch, &flags);
        if !is_restart {
            let hosts = "--nvme-host nqn.2026-12.test:a --nvme-host nqn.2026-12.test:b";
            for words in [&format!("shared {hosts}"), "open"] {
                command_in(&scratch.path("up"), &format!("volume create {words} --size 1M"))
                    .succeeds();
            }
        }
        let volumes = ["open", "shared", "vol0"].map(volume_nqn);
        for (name, count) in [("a", 3), ("b", 2), ("ab", 1)] {
            let host = Host::of(&tercet).named(name);
            assert_eq!(discover(&host), volumes[..count].iter().cloned().collect(), "{name}");
            for (index, volume) in volumes.iter().enumerate() {
                let refusal = (index >= count).then_some(NOT_FOUND);
                assert_eq!(host.to(volume).connect().err(), refusal, "{name} to {volume}");
            }
        }
        tercet.await_log("nqn.2026-12.test:ab");
        tercet.stop();
    }
}

#[test]
fn status_lists_each_controller_while_it_lives() {
    let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
    let host = serve(&mut cluster, "nvme_hosts = ['nqn.2026-12.test:host']").via(7);
    let host = Host { id: Some(0xab), ..host };
    assert_eq!(host.named("other").connect().err(), Some(NOT_FOUND));
    let (controller, mut first) = host.attach();
    let _second = controller.io_queue(2);
    let listed = until("both queues", || {
        Some(cluster.volume()["nvme_controllers"].take()).filter(|all| all[0]["io_queues"] == 2)
    });
    let expected = json!([{
        "id": controller.id, "host_nqn": host.nqn, "address": "127.0.0.7", "io_queues": 2,
        "listener": cluster.relay.address("NVMe"), "ana_state": "optimized",
        "host_id": "ab000000-0000-0000-0000-000000000000",
    }]);
    assert_eq!(listed, expected);
    cluster.command("volume delete vol0 --yes").fails_with("connected");

    drop(controller);
    first.assert_closed();
    until("its end", || (cluster.volume()["nvme_controllers"] == json!([])).then_some(()));
}

#[test]
fn flags_that_could_let_no_host_in_or_keep_none_out_are_refused() {
    let scratch = Scratch::in_memory();
    let up = |flags: &[&str]| refusal(&[&["up", "--dir", &scratch.path("up")], flags].concat());
    assert_contains(&up(&["--nvme=tcp:127.0.0.1:0", "--allow=10.0.0.0/24"]), "add 127.0.0.1");
    assert_contains(&up(&["--nvme-host=nqn.2026-12.test:a"]), "add --nvme");
}
