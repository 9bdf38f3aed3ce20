//! How many NVMe controllers and connections a relay takes, and how long it waits for a Connect.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::support::nvme::code::BUSY;
use crate::support::nvme::{
    Command, DISCOVERY, Host, LISTEN, QUEUE_COUNT, property, up, volume_nqn,
};
use crate::support::process::Process;
use crate::support::scratch::Scratch;
use crate::support::{pass_over, until};

/// As many as this process may have, which it returns.
fn allow_descriptors() -> u64 {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    limit.maximum.unwrap_or(u64::MAX)
}

#[test]
fn a_volume_and_discovery_each_take_64_controllers() {
    let scratch = Scratch::in_memory();
    let (tercet, host, _) = up(&scratch, &["--size=1MiB"]);
    let before = tercet.descriptors();
    let mut kept = Vec::new();
    for host in [host.clone(), host.to(DISCOVERY)] {
        let mut all: Vec<_> = (0..64).map(|index| host.named(index).connect().unwrap()).collect();
        assert_eq!(all.iter().map(|controller| controller.id).collect::<BTreeSet<_>>().len(), 64);
        assert_eq!(host.connect().err(), Some(BUSY));
        all.pop();
        all.push(until("the free place", || host.connect().ok()));
        kept.push(all);
    }
    // A host that comes back takes the place of its own controller.
    assert_eq!(host.named(0).attach().1.read(0, 512), [0; 512]);
    kept[0][0].admin.assert_closed();
    drop(kept);
    until("their descriptors to close", || (tercet.descriptors() <= before).then_some(()));
}

#[test]
fn a_relay_takes_4096_controllers() {
    if allow_descriptors() < 8192 {
        return pass_over("it needs 8,192 descriptors");
    }
    let scratch = Scratch::in_memory();
    let volume =
        |index| format!("[[volume]]\nname = 'v{index}'\nsize = '1MiB'\nreplicas = ['local:a']\n");
    let config = format!("dir = 'relay'\ncores = 'any'\nspin = '0us'\nnvme = ['{}']\n", LISTEN[1]);
    let config = scratch.write("relay.toml", config + &(0..64).map(volume).collect::<String>());
    let mut relay = Process::start(&["serve", "--config", &config]);
    let first = Host::of(&relay);
    let host = |index: usize| first.named(index % 64).to(&volume_nqn(&format!("v{}", index / 64)));
    let admit = |host: Host| until("a place", || host.connect().ok());
    let mut all: Vec<_> = (0..4096).map(host).map(admit).collect();
    assert_eq!(first.to(DISCOVERY).connect().err(), Some(BUSY));
    relay.await_log("there are 4096 controllers");
    let (mut controller, mut queue) = host(0).attach();
    assert_eq!(queue.read(0, 512), [0; 512]);
    // With so many queues open, a host gets only four.
    all[1].configure(property::ENABLED, 1);
    let granted = all[1].admin.call(Command::set_feature(QUEUE_COUNT, 0x003f_003f)).result;
    assert_eq!(granted, 0x0003_0003);
    controller.admin.call(Command::keep_alive());
    all.pop();
    admit(first.to(DISCOVERY));
    relay.stop();
}

#[test]
fn connections_that_never_send_connect_are_limited() {
    allow_descriptors();
    let scratch = Scratch::in_memory();
    let (tercet, host, _) = up(&scratch, &["--size=1MiB"]);
    let (mut controller, mut queue) = host.attach();
    let before = tercet.descriptors();
    let mut idle: Vec<_> = (0..512).map(|_| host.greet().unwrap()).collect();
    let extra: Vec<_> = (0..20).map(|_| host.dial().unwrap()).collect();
    controller.admin.call(Command::keep_alive());
    assert_eq!(queue.read(0, 512), [0; 512]);
    // The others wait for a place, with a descriptor each.
    assert!(tercet.descriptors() <= before + 512 + extra.len());
    idle.clear();
    drop(extra);
    until("room for another", || host.greet().ok());
    assert_eq!(host.named("next").attach().1.read(0, 512), [0; 512]);
    until("their descriptors to close", || (tercet.descriptors() <= before).then_some(()));
}

#[test]
fn large_hosts_may_all_open_their_queues_before_any_connects() {
    allow_descriptors();
    let scratch = Scratch::in_memory();
    let (_tercet, host, _) = up(&scratch, &["--size=1MiB"]);
    // As Linux does. Together they have more than a listener's places.
    let hosts = [2, 3, 4, 5, 6].map(|machine| host.named(machine).via(machine)).map(|host| {
        let mut controller = host.enable();
        controller.admin.call(Command::set_feature(QUEUE_COUNT, 0x007f_007f));
        let queues: Vec<_> = (0..128).map(|_| host.greet().unwrap()).collect();
        (host, controller, queues)
    });
    for (host, controller, mut queues) in hosts {
        for (id, queue) in (1..).zip(&mut queues) {
            queue.call(host.io_connect(controller.id, id));
        }
        assert_eq!(queues[127].read(0, 512), [0; 512]);
    }
}

#[test]
fn a_connection_has_30_seconds_to_connect_and_to_authenticate() {
    let scratch = Scratch::in_memory();
    let (tercet, host, _) = up(&scratch, &["--size=1MiB"]);
    let holder = host.granted(&scratch.path("up"), "web");
    let (_controller, mut bystander) = holder.attach();
    let mut again = holder.via(2).connect().unwrap().admin;
    let began = Instant::now();
    again.exchange(&holder.transaction().negotiate()).unwrap();
    let mut unproved = host.greet().unwrap();
    unproved.call(host.admin_connect());
    let [mut halfway, mut refused] = [(); 2].map(|()| host.greet().unwrap());
    let (_, capsule) = halfway.capsule(host.admin_connect());
    halfway.send(&capsule[..capsule.len() - 1]);
    assert_ne!(
        refused.status_of(host.named("other").to("nqn.2026-12.test:none").admin_connect()),
        0
    );
    let late = [host.dial().unwrap(), host.greet().unwrap(), halfway, refused, unproved, again];
    std::thread::scope(|scope| {
        for mut queue in late {
            scope.spawn(move || {
                queue.assert_closed();
                assert!(began.elapsed() >= Duration::from_secs(30));
            });
        }
    });
    for what in ["connect", "authenticate", "authenticate again"] {
        tercet.await_log(&format!("it did not {what} in time"));
    }
    assert_eq!(bystander.read(0, 512), [0; 512]);
}
