//! What volumes share: a core's pool and ring, and a disk's helper threads.

use std::fs;

use crate::support::cluster::{Cluster, Fabric, await_all_current, up};
use crate::support::nbd::{Client, Request, WRITE};
use crate::support::process::{Process, command_in};
use crate::support::scratch::Scratch;
use crate::support::{MIB, assert_same_bytes, noise, until};

const VOLUMES: usize = 24;

fn rings(process: &Process) -> usize {
    let descriptors = fs::read_dir(process.proc_path("fd")).unwrap().flatten();
    let targets = descriptors.flat_map(|descriptor| fs::read_link(descriptor.path()));
    targets.filter(|target| target.as_os_str() == "anon_inode:[io_uring]").count()
}

#[test]
fn more_images_bring_no_threads_or_rings_and_little_memory() {
    let scratch = Scratch::on_disk();
    let (dir, socket) = (scratch.path("up"), scratch.path("up/nbd.sock"));
    let (relay, mut first) = up(&scratch, &["--size=1MiB"]);
    first.write(0, &[1; 4096]);
    let (rings_before, bytes_before) = (rings(&relay), relay.resident_bytes());
    for index in 0..VOLUMES {
        command_in(&dir, &format!("volume create v{index} --size 1MiB")).succeeds();
        let mut client = Client::open(&socket, &format!("v{index}")).unwrap();
        client.write(0, &[index as u8; 4096]);
        assert_eq!(client.read(0, 4096), [index as u8; 4096]);
    }
    await_all_current(&dir);
    assert_eq!(rings(&relay), rings_before);
    let grown = relay.resident_bytes() - bytes_before;
    assert!(grown < VOLUMES * 8 * MIB, "{} MiB", grown / MIB);
    until("one idle helper of each kind, and a monitor, for each directory", || {
        let names = relay.threads("comm");
        (names.iter().filter(|name| name.starts_with("store-")).count() <= 3 * 5).then_some(())
    });
}

#[test]
fn volumes_without_a_majority_do_not_take_the_buffers_of_one_that_has_it() {
    let mut cluster = Cluster::start(Fabric::Tcp, "16MiB");
    let content = noise(1, 16 * MIB);
    let own = cluster.add_replica();
    cluster.command(&format!("volume create sound --size 16MiB --replica {own}")).succeeds();
    let stalled: Vec<_> = (0..10).map(|index| format!("v{index}")).collect();
    for name in &stalled {
        let replicas = cluster.addresses[..3].join(" ");
        cluster
            .command(&format!("volume create {name} --size 16MiB --replica {replicas}"))
            .succeeds();
    }
    let open = |name: &str| Client::open(&cluster.socket(), name).unwrap();
    let (mut sound, clients) =
        (open("sound"), stalled.iter().map(|name| open(name)).collect::<Vec<_>>());
    cluster.replicas[..2].iter().for_each(Process::freeze);
    std::thread::scope(|scope| {
        for mut client in clients {
            let content = &content;
            scope.spawn(move || {
                assert_eq!(client.call(Request::new(WRITE, 0, content.len()), content), 0)
            });
        }
        until("each of them to run out of buffers", || {
            let stalls = cluster.status()["cores"][0]["stalls"]["buffers"].as_u64();
            (stalls >= Some(stalled.len() as u64)).then_some(())
        });
        sound.write(0, &content);
        assert_same_bytes(&sound.read(0, content.len()), &content, "the sound volume");
        cluster.replicas[..2].iter().for_each(Process::thaw);
    });
}
