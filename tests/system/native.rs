//! The client library against real relays.

use std::time::Duration;

use tercet_client::{Error, Options, Request};

use crate::support::cluster::{Cluster, FLUSHING, Fabric, up};
use crate::support::native::{Oracle, options};
use crate::support::process::Process;
use crate::support::proxy::{Proxy, TARGET};
use crate::support::scratch::{Scratch, remove_notes};
use crate::support::{MIB, assert_contains, assert_same_bytes, noise, until};

fn passes_the_oracle(fabric: Fabric, size: &str, requests: usize) {
    let mut cluster = Cluster::start(fabric, size);
    let mut oracle = Oracle::new(&options(&[&cluster.native()]));
    oracle.run(requests);
    let content = oracle.finish();
    cluster.await_all_current();
    assert_same_bytes(&cluster.stop_and_compare(), &content, "the image");
}

#[test]
fn the_oracle_passes_over_shm() {
    passes_the_oracle(Fabric::Shm, "32MiB", 4000);
}

#[test]
fn the_oracle_passes_over_tcp() {
    passes_the_oracle(Fabric::Tcp, "32MiB", 4000);
}

#[test]
#[cfg(feature = "verbs")]
#[ignore = "all_lab_tests_pass runs it"]
fn the_oracle_passes_over_rdma() {
    use crate::support::gate_or_soak;

    crate::support::lab::run(|| {
        passes_the_oracle(Fabric::Rdma, gate_or_soak("16MiB", "32MiB"), gate_or_soak(80, 200));
        deep_large_writes_and_a_repair_share_the_smallest_pool(Fabric::Rdma, 300);
    });
}

fn deep_large_writes_and_a_repair_share_the_smallest_pool(fabric: Fabric, requests: usize) {
    let mut cluster = Cluster::start(fabric, "64MiB");
    let mut oracle = Oracle::new(&options(&[&cluster.native()]).pool_bytes(128 * MIB));
    (oracle.depth, oracle.size_shifts) = (256, 16..18);
    cluster.replicas[0].kill();
    oracle.run(requests);
    cluster.restart_replica(0);
    until("the repair to end", || {
        oracle.run(50);
        (cluster.volume()["replicas"][0]["state"] == "current").then_some(())
    });
    let content = oracle.finish();
    cluster.await_all_current();
    assert_same_bytes(&cluster.stop_and_compare(), &content, "the image");
}

#[test]
fn depth_256_and_a_repair_do_not_deadlock() {
    deep_large_writes_and_a_repair_share_the_smallest_pool(Fabric::Shm, 2000);
    deep_large_writes_and_a_repair_share_the_smallest_pool(Fabric::Tcp, 2000);
}

#[test]
fn a_client_carries_on_through_restarts_and_a_takeover() {
    let mut cluster = Cluster::start(Fabric::Shm, "32MiB");
    let second = format!("shm:{}", cluster.scratch.path("second/native.sock"));
    let mut oracle = Oracle::new(&options(&[&second, &cluster.native()]));
    for end in [Process::kill, Process::stop] {
        oracle.run(300);
        end(&mut cluster.relay);
        cluster.restart_relay();
    }
    oracle.run(300);
    // Only the missing heartbeats can tell the client of this.
    cluster.relay.freeze();
    let _successor = cluster.spawn_relay("second", &["--takeover"]);
    oracle.run(300);
    cluster.relay.thaw();
    cluster.await_state("fenced");
    oracle.run(300);
    oracle.finish();
}

#[test]
fn data_that_is_damaged_on_its_way_is_sent_again_and_in_the_end_fails() {
    let cluster = Cluster::start(Fabric::Tcp, "1MiB");
    let proxy = Proxy::to(&cluster.native(), false);
    let mut client = options(&[&proxy.address]).resend_writes(false).connect_blocking().unwrap();
    for (flips, outcome, stored) in [(4, Err(Error::Damaged), [0; 512]), (3, Ok(()), TARGET)] {
        proxy.flip_next(flips);
        assert_eq!((client.write(0, &TARGET), proxy.flip_next(0)), (outcome, 0));
        assert_eq!(cluster.client().read(0, 512), stored);
    }
    for (flips, outcome, read) in [(4, Err(Error::Damaged), [0; 512]), (3, Ok(()), TARGET)] {
        let mut found = [0; 512];
        proxy.flip_next(flips);
        assert_eq!((client.read(0, &mut found), proxy.flip_next(0), found), (outcome, 0, read));
    }
}

#[test]
fn a_growth_reaches_a_client_that_has_not_polled() {
    let cluster = Cluster::start(Fabric::Shm, "1MiB");
    let options = options(&[&cluster.native()]);
    let [mut writer, asker] = [(); 2].map(|()| options.connect_blocking().unwrap());
    let mut polling = options.connect().unwrap();
    cluster.command("volume grow --size 2MiB").succeeds();
    // The core has had a whole turn since.
    cluster.client().flush();
    assert_eq!((writer.write(MIB as u64, &[1; 512]), asker.size_bytes()), (Ok(()), 2 * MIB as u64));
    polling.submit(Request::zero(MIB as u64, 512));
    assert_eq!(polling.wait().unwrap().result, Ok(()));
    assert!(matches!(writer.zero(2 * MIB as u64, 512), Err(Error::Invalid { .. })));
}

#[test]
fn a_flush_reports_a_power_loss_even_to_a_client_of_an_earlier_relay() {
    for relay_survives in [true, false] {
        let mut cluster = Cluster::flushing("1MiB");
        let options = options(&[&cluster.native()]);
        let (mut writer, mut flusher) =
            (options.connect_blocking().unwrap(), options.connect().unwrap());
        // A replica that lags could make both writes durable with the first one's sync.
        cluster.replicas[2].kill();
        writer.write_fua(0, &[1; 512]).unwrap();
        writer.write(512, &[2; 512]).unwrap();
        cluster.replicas[..2].iter_mut().for_each(Process::kill);
        remove_notes(cluster.scratch.path("").as_ref());
        if !relay_survives {
            cluster.relay.kill();
            cluster.relay = cluster.spawn_relay("relay", &[FLUSHING]);
        }
        (0..3).for_each(|index| cluster.restart_replica(index));
        assert_eq!([writer.flush(), writer.flush()], [Err(Error::WritesLost), Ok(())]);
        // Both were submitted before either told of it.
        (0..2).for_each(|_| _ = flusher.submit(Request::flush()));
        (0..2).for_each(|_| assert_eq!(flusher.wait().unwrap().result, Err(Error::WritesLost)));
        assert_eq!(options.connect_blocking().unwrap().flush(), Ok(()));
    }
}

#[test]
fn requests_fail_after_the_reconnect_timeout_and_the_next_one_works() {
    let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
    let impatient = options(&[&cluster.native()]).reconnect_timeout(Duration::from_secs(2));
    let mut volume = impatient.connect_blocking().unwrap();
    cluster.relay.kill();
    assert!(matches!(volume.write(0, &noise(1, MIB)), Err(Error::Unreachable { .. })));
    cluster.restart_relay();
    volume.write(0, &[1; 512]).unwrap();

    cluster.replicas[..2].iter_mut().for_each(Process::kill);
    assert_contains(
        &volume.write(0, &[1; 512]).unwrap_err().to_string(),
        "needs 2 of its 3 members",
    );
}

#[test]
fn a_relay_that_gives_up_on_its_majority_fails_the_requests() {
    let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
    cluster.restart_relay_with("no_quorum_timeout = '50ms'");
    let mut volume = options(&[&cluster.native()]).connect_blocking().unwrap();
    cluster.replicas[..2].iter_mut().for_each(Process::kill);
    assert_eq!(volume.write(0, &[1; 512]), Err(Error::NoQuorum));
}

#[test]
fn a_write_need_not_be_sent_again() {
    let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
    let mut client = options(&[&cluster.native()]).resend_writes(false).connect().unwrap();
    cluster.relay.freeze();
    let write = client.submit(Request::write(0, client.buffer(512).unwrap()));
    let read = client.submit(Request::read(0, client.buffer(512).unwrap()));
    assert!(client.poll().is_none() && client.outage().is_none());
    cluster.relay.kill();
    let failed = client.wait().unwrap();
    assert_eq!((failed.ticket, failed.result), (write, Err(Error::Interrupted)));
    assert!(client.wait_timeout(Duration::from_millis(10)).is_none() && client.outage().is_some());
    cluster.restart_relay();
    let resent = client.wait().unwrap();
    assert_eq!((resent.ticket, resent.result), (read, Ok(())));
}

#[test]
fn a_client_never_moves_to_another_volume_of_the_same_name() {
    let scratch = Scratch::in_memory();
    let mut first = up(&scratch, &["--size", "1MiB"]).0;
    let options = Options::new([first.address("native")]).reconnect_timeout(Duration::ZERO);
    let mut volume = options.connect_blocking().unwrap();
    first.stop();
    std::fs::remove_dir_all(scratch.path("up")).unwrap();
    let _second = up(&scratch, &["--size", "1MiB"]);
    until("the refusal", || {
        volume.flush().unwrap_err().to_string().contains("wrong volume").then_some(())
    });
}

#[test]
fn mistakes_are_named() {
    let cluster = Cluster::start(Fabric::Tcp, "1MiB");
    let good = options(&[&cluster.native()]);
    for (options, cause) in [
        (options(&[]), "no relay address"),
        (options(&["localhost:1"]), "none of rdma:HOST:PORT"),
        (options(&[&format!("shm:{}", cluster.scratch.path("nothing"))]), "No such file"),
        (options(&[&cluster.addresses[0]]), "this is a replica"),
        (good.clone().secret("guess"), "wrong secret"),
        (good.clone().volume("other"), "no volume named \"other\""),
        (good.clone().pool_bytes(4096), "from 16 MiB"),
    ] {
        let error = options.connect().unwrap_err();
        assert_contains(&error.to_string(), cause);
        assert_eq!(matches!(error, Error::Unreachable { .. }), cause == "No such file");
    }

    let (mut client, other) = (good.connect().unwrap(), good.connect().unwrap());
    assert_contains(&client.register(vec![0; 4096], 8192).unwrap_err().to_string(), "at most 4096");
    for (request, cause) in [
        (Request::write(1, client.buffer(512).unwrap()), "not whole sectors"),
        (Request::read(0, client.buffer(100).unwrap()), "not whole sectors"),
        (Request::zero(MIB as u64, 512), "past the end"),
        (Request::zero(u64::MAX - 511, 512), "past the end"),
        (Request::write(0, other.buffer(512).unwrap()), "another client"),
    ] {
        let ticket = client.submit(request);
        let completion = client.wait().unwrap();
        assert_eq!(completion.ticket, ticket);
        assert_contains(&completion.result.unwrap_err().to_string(), cause);
    }
    let mut volume = good.connect_blocking().unwrap();
    volume.write(512, &noise(1, MIB)).unwrap_err();
    volume.write(0, &[]).unwrap();
    assert_eq!(cluster.client().read(0, MIB), vec![0; MIB]);
}
