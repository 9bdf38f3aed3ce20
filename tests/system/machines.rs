//! Idle, unprivileged, and on RDMA links that flap or vanish.

use std::cell::RefCell;
use std::collections::HashMap;
use std::process::Command;
use std::time::{Duration, Instant};

use tercet_client::Options;

use crate::support::cluster::{await_all_current, await_all_parked};
use crate::support::nbd::Client;
use crate::support::process::{Process, TERCET};
use crate::support::scratch::Scratch;
use crate::support::{is_soak, until};

/// Counts wake-ups, of which a busy machine can only give fewer. The CPU time that they take
/// depends on the machine, so only the soak judges that.
#[test]
fn an_idle_process_sleeps_between_heartbeats() {
    let scratch = Scratch::in_memory();
    let tercet = Process::start(&["up", "--dir", &scratch.path("up"), "--size", "1MiB"]);
    let mut native = Options::new([tercet.address("native")]).connect_blocking().unwrap();
    let mut nbd = Client::connect(&scratch.path("up/nbd.sock"));
    native.write(0, &[1; 512]).unwrap();
    nbd.flush();
    await_all_current(&scratch.path("up"));
    await_all_parked(&scratch.path("up"));

    // A spare helper thread ends by itself, so each thread keeps its last figure here.
    let figures = RefCell::new(HashMap::new());
    let total = |file: &'static str, after: &str| -> u64 {
        let mut figures = figures.borrow_mut();
        let seen: &mut HashMap<_, u64> = figures.entry(file).or_default();
        for thread in std::fs::read_dir(tercet.proc_path("task")).unwrap().flatten() {
            let text = std::fs::read_to_string(thread.path().join(file)).unwrap_or_default();
            let figure =
                text.split_once(after).and_then(|(_, rest)| rest.split_whitespace().next());
            seen.extend(figure.map(|figure| (thread.file_name(), figure.parse::<u64>().unwrap())));
        }
        seen.values().sum()
    };
    let wake_ups = || total("status", "\nvoluntary_ctxt_switches:");
    let busy = || Duration::from_nanos(total("schedstat", ""));
    let (start, woken_before, busy_before) = (Instant::now(), wake_ups(), busy());
    // A thread that spins is never seen asleep, however little CPU it gets.
    let mut seen_asleep = 0;
    until("every thread to sleep, again and again", || {
        let is_asleep = tercet.threads("status").iter().all(|text| text.contains("State:\tS"));
        seen_asleep += u32::from(is_asleep);
        (seen_asleep >= 100 && wake_ups() > woken_before).then_some(())
    });
    let (woken, used) = (wake_ups() - woken_before, busy() - busy_before);
    let elapsed = start.elapsed();
    assert!((woken as f64) < 100.0 * elapsed.as_secs_f64(), "{woken} wake-ups in {elapsed:?}");
    assert!(!is_soak() || used < elapsed / 50, "{used:?} of CPU in {elapsed:?}");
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
    use crate::support::native::{Oracle, options, retry_within};
    use crate::support::process::status;
    use crate::support::tools::run;
    use crate::support::{assert_contains, assert_same_bytes, gate_or_soak, lab};

    fn footprint(cluster: &Cluster) -> Vec<usize> {
        let pairs = run("rdma", &["resource", "show", "qp"]).lines().count();
        let own = std::fs::read_dir("/proc/self/fd").unwrap().count();
        let processes = cluster.replicas.iter().chain([&cluster.relay]);
        processes.map(Process::descriptors).chain([own, pairs]).collect()
    }

    #[test]
    #[ignore = "all_lab_tests_pass runs it"]
    fn flaps_lose_nothing_and_leak_nothing() {
        lab::run(|| {
            let mut cluster = Cluster::start(Fabric::Rdma, "8MiB");
            let mut oracle = Oracle::new(&options(&[&cluster.native()]).traffic_class(104));
            oracle.size_shifts = 9..16;
            oracle.run(50);
            let before = cluster.with_all_connected(|| footprint(&cluster));
            // With `lab0 down` under load, this kernel's Soft-RoCE never connects again, for any program.
            let began = Instant::now();
            for _ in 0..gate_or_soak(4, 20) {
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
            // The log has each line once in a period of 30 s.
            let periods = 2 + began.elapsed().as_secs() as usize / 30;
            for log in logs {
                for line in log.lines().filter(|line| line.contains("port 1 is down")) {
                    let (_time, text) = line.split_once(' ').unwrap();
                    assert!(log.matches(text).count() <= periods, "{log}");
                }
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
            let mut volume = retry_within(|| impatient.connect_blocking());
            retry_within(|| volume.write(0, &[1; 8192]));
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
