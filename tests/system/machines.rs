//! Idle, unprivileged, and on RDMA links that flap or vanish.

use std::process::Command;
use std::time::{Duration, Instant};

use tercet_client::Options;

use crate::support::nbd::Client;
use crate::support::process::{Process, TERCET, status};
use crate::support::scratch::Scratch;
use crate::support::until;

#[test]
fn an_idle_process_takes_under_two_percent_of_a_cpu() {
    let scratch = Scratch::in_memory();
    let tercet = Process::start(&["up", "--dir", &scratch.path("up"), "--size", "1MiB"]);
    let mut native = Options::new([tercet.address("native")]).connect_blocking().unwrap();
    let mut nbd = Client::connect(&scratch.path("up/nbd.sock"));
    native.write(0, &[1; 512]).unwrap();
    nbd.flush();
    let busy = || {
        let nanoseconds = |line: &String| line.split(' ').next().unwrap().parse::<u64>().unwrap();
        Duration::from_nanos(tercet.threads("schedstat").iter().map(nanoseconds).sum::<u64>())
    };
    let (start, before) = (Instant::now(), busy());
    // The measurement's length, and no wait for anything.
    std::thread::sleep(Duration::from_secs(3));
    let used = busy().saturating_sub(before);
    assert!(used < start.elapsed() / 50, "{used:?}");
    assert!(
        before > Duration::ZERO
            && status(&scratch.path("up"))["cores"][0]["sleeps"].as_u64() > Some(0)
    );
}

/// Root keeps its files, and loses the right to lock memory.
fn with_64_kib_of_memlock(arguments: &[&str]) -> Process {
    let mut command = Command::new("prlimit");
    command.arg("--memlock=65536");
    if rustix::process::geteuid().is_root() {
        command.args(["setpriv", "--bounding-set=-ipc_lock"]);
    }
    Process::of(command.arg(TERCET).args(arguments))
}

#[test]
fn up_works_with_64_kib_of_memlock() {
    let scratch = Scratch::on_disk();
    let mut tercet =
        with_64_kib_of_memlock(&["up", "--dir", &scratch.path("up"), "--size", "1MiB"]);
    let mut volume = Options::new([tercet.address("native")]).connect_blocking().unwrap();
    volume.write(0, &[1; 8192]).unwrap();
    volume.flush().unwrap();
    tercet.stop();
    if std::fs::read_to_string("/proc/sys/vm/nr_hugepages").is_ok_and(|count| count.trim() == "0") {
        crate::support::assert_contains(&tercet.log(), "no reserved hugepages");
    }
    let has_write =
        |index: &usize| scratch.read(&format!("up/replica-{index}/vol0.img"))[..8192] == [1; 8192];
    assert!((0..3).filter(has_write).count() >= 2);
}

#[test]
fn the_traffic_class_marks_tcp_connections() {
    let scratch = Scratch::in_memory();
    let role =
        ["up", "--dir", &scratch.path("up"), "--size", "1MiB", "--native", "tcp:127.0.0.1:0"];
    let tercet = Process::start(&[&role[..], &["--traffic-class", "104"]].concat());
    let address = tercet.address("native");
    let _client = Options::new([&address]).traffic_class(32).connect().unwrap();
    let port = address.rsplit(':').next().unwrap();
    for (side, class) in [("sport", "tos:0x68"), ("dport", "tos:0x20")] {
        let filter = format!("{side} = :{port}");
        until(class, || {
            crate::support::tools::run("ss", &["-tn", "--tos", &filter])
                .contains(class)
                .then_some(())
        });
    }
}

#[cfg(feature = "verbs")]
mod rdma {
    use super::*;
    use crate::support::cluster::{Cluster, Fabric, SECRET};
    use crate::support::native::{Oracle, options, patiently};
    use crate::support::tools::run;
    use crate::support::{assert_contains, assert_same_bytes, lab};

    fn footprint(cluster: &Cluster) -> Vec<usize> {
        let pairs = run("rdma", &["resource", "show", "qp"]).lines().count();
        let own = std::fs::read_dir("/proc/self/fd").unwrap().count();
        let processes = cluster.replicas.iter().chain([&cluster.relay]);
        processes.map(Process::descriptors).chain([own, pairs]).collect()
    }

    #[test]
    #[ignore = "all_lab_tests_pass runs it"]
    fn twenty_flaps_lose_nothing_and_leak_nothing() {
        lab::run(|| {
            let mut cluster = Cluster::start(Fabric::Rdma, "8MiB");
            let mut oracle = Oracle::new(&options(&[&cluster.native()]).traffic_class(104));
            oracle.size_shifts = 9..16;
            oracle.run(50);
            let before = cluster.with_all_connected(|| footprint(&cluster));
            // With `lab0 down` under load, this kernel's Soft-RoCE never connects again, for any program.
            for _ in 0..20 {
                let epoch = cluster.volume()["epoch"].as_u64();
                run("ip", &["link", "set", "lab0", "carrier", "off"]);
                until("every link to break", || {
                    oracle.run(1);
                    (cluster.volume()["epoch"].as_u64() > epoch).then_some(())
                });
                run("ip", &["link", "set", "lab0", "carrier", "on"]);
                until("the port", || run("rdma", &["link"]).contains("ACTIVE").then_some(()));
                oracle.run(50);
            }
            cluster.await_all_current();
            until("the footprint to be as before", || {
                oracle.run(1);
                footprint(&cluster)
                    .iter()
                    .zip(&before)
                    .all(|(now, before)| now <= before)
                    .then_some(())
            });
            assert_contains(&cluster.relay.log(), "port 1 is down");
            let logs = cluster.replicas.iter().chain([&cluster.relay]).map(|process| process.log());
            for log in logs {
                assert!(log.matches("port 1 is down").count() < 20, "{log}");
            }
            let content = oracle.finish();
            cluster.await_all_current();
            assert_same_bytes(&cluster.stop_and_compare(), &content, "the image");
        });
    }

    #[test]
    #[ignore = "all_lab_tests_pass runs it"]
    fn a_low_memlock_is_named_and_a_removed_device_kills_no_process() {
        lab::run(|| {
            let scratch = Scratch::in_memory();
            let (dir, secret) = (scratch.path("up"), scratch.write("secret", SECRET));
            let listen = format!("rdma:{}:0", lab::address());
            let role = [
                "up",
                "--dir",
                &dir,
                "--size",
                "1MiB",
                "--secret-file",
                &secret,
                "--native",
                &listen,
            ];
            let limited = with_64_kib_of_memlock(&role);
            let said = options(&[&limited.address("native")]).connect().unwrap_err().to_string();
            for part in ["needs 4096 KiB", "limit is 64 KiB", "ulimit -l unlimited"] {
                assert_contains(&said, part);
                limited.await_log(part);
            }
            drop(limited);

            let mut cluster = Cluster::start(Fabric::Rdma, "8MiB");
            let impatient = options(&[&cluster.native()]).reconnect_timeout(Duration::from_secs(1));
            let mut volume = patiently(|| impatient.connect_blocking());
            patiently(|| volume.write(0, &[1; 8192]));
            until("all to have the write", || {
                (0..3).all(|index| cluster.image(index)[..8192] == [1; 8192]).then_some(())
            });
            // It does not return until every process that has used the device has ended.
            run("sh", &["-c", "rdma link delete rxe0 >/dev/null 2>&1 &"]);
            cluster.await_state("no-quorum");
            volume.write(0, &[2; 8192]).unwrap_err();
            cluster.relay.await_log("removed");
            for index in 0..3 {
                assert!(
                    status(&cluster.scratch.path(&format!("replica-{index}")))["images"].is_array()
                );
            }
            assert_eq!(cluster.stop_and_compare()[..8192], [1; 8192]);
        });
    }
}
