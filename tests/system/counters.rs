//! What a core counts, what it leaves at rest, and the system calls that it does not make.

use std::cell::Cell;
use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::Value;
use tercet_client::{Client, Options, Request};

use crate::support::cluster::{Cluster, Fabric, await_all_current, await_all_parked, up};
use crate::support::loop_device::with_loop_devices;
use crate::support::mount::{Mount, scratch_on};
use crate::support::native::options;
use crate::support::process::{Process, SHARED_HOST, TERCET, status};
use crate::support::scratch::Scratch;
use crate::support::tools::have;
use crate::support::{MIB, assert_contains, gate_or_soak, nbd, until};
use crate::watching::report;

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is no count"))
}

/// It never sleeps, so the relay has no wake-up to send.
fn write_blocks(client: &mut Client, count: u64, depth: usize) {
    let (mut sent, blocks) = (0, client.size_bytes() / 4096);
    while sent < count || client.in_flight() > 0 {
        while sent < count && client.in_flight() < depth {
            client.submit(Request::write(sent % blocks * 4096, client.buffer(4096).unwrap()));
            sent += 1;
        }
        client.poll().map_or_else(std::thread::yield_now, |completion| completion.result.unwrap());
    }
}

#[test]
fn the_counters_account_for_each_request_and_for_the_time() {
    let (scratch, start) = (Scratch::in_memory(), Instant::now());
    let ((_up, mut nbd), dir) = (up(&scratch, &["--size=1MiB"]), scratch.path("up"));
    await_all_current(&dir);
    let mut client = Options::new([format!("shm:{dir}/native.sock")]).connect().unwrap();
    write_blocks(&mut client, 100, 1);
    (0..10).for_each(|_| _ = nbd.read(0, 512));
    let replicas = |status: &Value| status["volumes"][0]["replicas"].as_array().unwrap().clone();
    let status = until("every replica's latencies", || {
        Some(status(&dir)).filter(|status| {
            replicas(status).iter().all(|replica| replica["latency_ns"]["count"] == 100)
        })
    });
    for replica in replicas(&status) {
        let latency = &replica["latency_ns"];
        let marks = ["p50", "p99", "p999", "max", "sum"].map(|key| number(&latency[key]));
        assert!(marks.is_sorted() && marks[0] > 0, "{latency}");
        assert_eq!(
            latency["buckets"]
                .as_array()
                .unwrap()
                .iter()
                .map(|bucket| number(&bucket[1]))
                .sum::<u64>(),
            100
        );
    }
    let volume = &status["volumes"][0];
    let counts =
        ["write", "read", "flush"].map(|kind| number(&volume["latency_ns"][kind]["count"]));
    assert_eq!(counts, [100, 10, 0]);
    assert_eq!(["bytes_written", "bytes_read"].map(|key| number(&volume[key])), [409_600, 5120]);
    let images = status["images"].as_array().unwrap();
    let total = |key: &str| images.iter().map(|image| number(&image[key])).sum::<u64>();
    assert_eq!([total("writes"), total("bytes_written")], [300, 3 * 409_600]);
    assert!(total("reads") >= 10 && total("log_records") == 0, "{images:?}");
    let core = &status["cores"][0];
    let counts = ["operations", "completions", "bytes_written", "bytes_read", "bytes_copied"]
        .map(|key| number(&core[key]));
    assert_eq!(counts, [110, 110, 409_600, 5120, 0]);
    assert!((109..=110).contains(&number(&core["polls"])), "{core}");
    let times = ["busy_ns", "idle_ns", "sleeping_ns"].map(|key| number(&core[key]));
    assert!(
        !times.contains(&0) && u128::from(times.iter().sum::<u64>()) < start.elapsed().as_nanos(),
        "{core}"
    );
    assert!((1..times[0]).contains(&number(&core["longest_turn_ns"])));
    for key in ["cycles", "instructions", "cache_misses"] {
        assert!(core[key] == "unavailable" || core[key].is_u64(), "{core}");
    }
    assert_contains(&report(&dir).1, "stalls: 0 for credits, 0 for buffers");
}

#[test]
fn a_frozen_replica_shows_as_stalls_and_in_its_own_histogram() {
    let cluster = Cluster::start(Fabric::Shm, "4MiB");
    let mut client = options(&[&cluster.native()]).connect().unwrap();
    cluster.replicas[1].freeze();
    write_blocks(&mut client, 2000, 32);
    let status = cluster.status();
    let (stalls, replicas) = (&status["cores"][0]["stalls"], &status["volumes"][0]["replicas"]);
    assert!(number(&stalls["credits"]) > 0, "{stalls}");
    assert_eq!(
        [0, 1, 2].map(|index| number(&replicas[index]["latency_ns"]["count"])),
        [2000, 0, 2000]
    );
    cluster.await_replica(0, "current");
    until("its dismissal", || {
        (cluster.volume()["replicas"][1]["disconnections"] != 0).then_some(())
    });
}

/// The faults last so long that no noise of the machine can pass for them.
#[test]
fn a_slow_disk_and_a_slow_way_to_it_show_in_their_own_parts_of_the_latency() {
    const DELAY: Duration = Duration::from_millis(600);
    with_loop_devices(|| {
        let mounts = [Mount::ext4(64 * MIB)];
        let cluster = Cluster::of(1, scratch_on(&mounts), Fabric::Tcp, "1MiB");
        let mut client = cluster.client();
        let mut write_through = |hold: &dyn Fn(), release: &dyn Fn(), part: &str| {
            hold();
            client.send(nbd::Request::new(nbd::WRITE, 0, 512), &[1; 512]).unwrap();
            std::thread::sleep(DELAY);
            release();
            assert_eq!(client.reply().unwrap(), (0, 0));
            let is_long = |time: &Value| u128::from(number(time)) > DELAY.as_nanos() / 2;
            let volume = until("the slow write", || {
                let volume = cluster.volume();
                let is_listed =
                    volume["slowest"].as_array()?.iter().any(|slow| is_long(&slow[part]));
                is_listed.then_some(volume)
            });
            ["disk_ns", "network_ns"].map(|part| is_long(&volume["replicas"][0][part]["max"]))
        };
        let frozen = Cell::new(None);
        let parts = write_through(
            &|| frozen.set(Some(mounts[0].freeze())),
            &|| frozen.set(None),
            "disk_ns",
        );
        assert_eq!(parts, [true, false]);
        let replica = &cluster.replicas[0];
        assert_eq!(
            write_through(&|| replica.freeze(), &|| replica.thaw(), "network_ns"),
            [true; 2]
        );
        assert_contains(&report(&cluster.scratch.path("relay")).1, "slowest   a write took");
        let image = status(&cluster.scratch.path("replica-0"))["images"][0].take();
        assert_eq!([&image["writes"], &image["log_records"]], [2, 2]);
    });
}

#[test]
fn the_kernels_workers_do_not_wait_for_a_polling_cores_cpu() {
    let scratch = Scratch::on_disk();
    let relay =
        Process::start(&["up", "--dir", &scratch.path("up"), "--size=64MiB", "--replicas=1"]);
    let (mut client, mut offsets) =
        (nbd::Client::connect(&scratch.path("up/nbd.sock")), (0..64).cycle());
    let cpus_of = |name: &str| -> Vec<String> {
        let threads = relay.threads("status").into_iter().filter(|status| status.contains(name));
        let cpus = |status: String| {
            status.lines().find(|line| line.starts_with("Cpus_allowed:")).map(String::from)
        };
        threads.filter_map(cpus).collect()
    };
    // A write that makes the log longer needs one.
    let workers = until("a worker", || {
        client.write(offsets.next().unwrap() * MIB, &[1; 4096]);
        Some(cpus_of("iou-wrk")).filter(|workers| !workers.is_empty())
    });
    let has_other_cpus = std::thread::available_parallelism().unwrap().get() > 1;
    assert_eq!(workers.contains(&cpus_of("core-0")[0]), !has_other_cpus, "{workers:?}");
}

/// A heartbeat wakes the volume ten times a second, and this core goes to sleep right after each.
#[test]
fn a_core_that_does_not_spin_rests_its_volume_between_heartbeats() {
    let scratch = Scratch::in_memory();
    let (_up, dir) = (up(&scratch, &["--size=1MiB"]), scratch.path("up"));
    let mut looks = Vec::new();
    until("three looks in four to find everything at rest", || {
        looks.push(status(&dir)["cores"][0]["awake"] == 0);
        let at_rest = looks.last_chunk::<100>()?.iter().filter(|&&is_at_rest| is_at_rest);
        (at_rest.count() >= 75).then_some(())
    });
}

#[test]
fn idle_volumes_and_connections_rest_and_then_serve() {
    let scratch = Scratch::in_memory();
    let volume = |index| {
        format!(
            "[[volume]]\nname = 'v{index}'\nsize = '1MiB'\nreplicas = ['local:a', 'local:b', 'local:c']\n"
        )
    };
    let config = scratch.write(
        "tercet.toml",
        "dir = 'relay'\n".to_owned() + &(0..4).map(volume).collect::<String>(),
    );
    for poll in ["adaptive", "busy"] {
        let mut relay = Process::start(
            &[&["serve", "--config", &config, "--poll", poll][..], &SHARED_HOST].concat(),
        );
        await_all_parked(&scratch.path("relay"));
        let names = || (0..8).map(|index| format!("v{}", index % 4));
        let connect =
            |name| Options::new([relay.address("native")]).volume(name).connect_blocking().unwrap();
        let mut natives: Vec<_> = names().map(connect).collect();
        let mut nbds: Vec<_> = names()
            .map(|name| nbd::Client::open(&scratch.path("relay/nbd.sock"), &name).unwrap())
            .collect();
        let mut busy = Options::new([relay.address("native")]).connect().unwrap();
        for (mark, (native, nbd)) in (1..).zip(natives.iter_mut().zip(&mut nbds)) {
            // At most that volume, its three images and its one client that works.
            until("the others to rest", || {
                write_blocks(&mut busy, 50, 1);
                (number(&status(&scratch.path("relay"))["cores"][0]["awake"]) <= 5).then_some(())
            });
            native.write(512 << 10, &[mark; 512]).unwrap();
            assert_eq!(nbd.read(512 << 10, 512), [mark; 512]);
        }
        await_all_parked(&scratch.path("relay"));
        drop((natives, nbds, busy));
        await_all_parked(&scratch.path("relay"));
        relay.stop();
    }
}

#[test]
fn a_busy_core_makes_no_system_calls_for_native_writes() {
    let writes = gate_or_soak(100_000, 300_000);
    if !have(&["strace"]) {
        return;
    }
    let scratch = Scratch::in_memory();
    let (dir, log) = (scratch.path("up"), scratch.path("strace.log"));
    // With -D, the child is tercet itself.
    let tracing = ["-D", "-f", "-o", &log, TERCET];
    let relay = Process::of(Command::new("strace").args(tracing).args([
        "up",
        "--dir",
        &dir,
        "--size=2MiB",
        "--poll=busy",
        "--cores=any",
    ]));
    let mut client = Options::new([relay.address("native")]).connect().unwrap();
    let core = relay.threads("stat").into_iter().find(|stat| stat.contains("(core-0)")).unwrap();
    let core = core.split(' ').next().unwrap();
    let calls = || {
        let log = fs::read_to_string(&log).unwrap();
        log.lines()
            .filter(|line| line.split(' ').next() == Some(core) && !line.contains("resumed>"))
            .map(String::from)
            .collect::<Vec<_>>()
    };
    // The first write to each part of the images needs a helper thread.
    write_blocks(&mut client, 2048, 200);
    // A replica whose helper is kept off its CPU finishes late, or is dismissed and repaired.
    for tries_left in (0..3).rev() {
        await_all_current(&dir);
        let (before, began) = (calls().len(), Instant::now());
        assert!(before > 0, "strace does not see the core");
        write_blocks(&mut client, writes, 200);
        let made = calls().split_off(before);
        // Each replica wakes a helper for a superblock at most every 400 ms.
        if made.len() as u128 <= 3 * (2 + began.elapsed().as_millis() / 400) {
            break;
        }
        assert!(tries_left > 0, "{made:#?}");
    }
    assert_eq!(status(&dir)["cores"][0]["sleeps"], 0);
}

#[test]
fn a_member_of_the_relays_own_process_is_reached_through_memory_at_any_address() {
    let scratch = Scratch::in_memory();
    std::os::unix::fs::symlink("own.sock", scratch.path("alias.sock")).unwrap();
    let config = "dir = 'relay'\n[[replica]]\ndir = 'own'\nlisten = 'shm:own.sock'\n\
                  [[volume]]\nname = 'vol0'\nsize = '1MiB'\nreplicas = ['shm:alias.sock']";
    let relay = Process::start(&["serve", "--config", &scratch.write("tercet.toml", config)]);
    let mut client = nbd::Client::connect(&scratch.path("relay/nbd.sock"));
    client.write(0, &[1; 512]);
    assert_eq!(client.read(0, 512), [1; 512]);
    assert_eq!(status(&scratch.path("relay"))["cores"][0]["sends"], 0);
    assert!(!relay.log().contains("WARN"));
}

#[test]
fn pools_are_bound_to_their_cores_numa_node() {
    let scratch = Scratch::in_memory();
    let relay = Process::start(&["up", "--dir", &scratch.path("up"), "--size=1MiB"]);
    let Ok(maps) = fs::read_to_string(relay.proc_path("numa_maps")) else {
        return crate::support::notice("this kernel has no NUMA, so no pool is bound to a node");
    };
    assert!(maps.contains(" prefer:"), "{maps}");
}
