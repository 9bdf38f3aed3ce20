//! The cluster rebuilds the copies of a host that stays away, and cleans that host when it returns.

pub(crate) mod namespaces;

use std::fs;

use crate::hosts::farm::Farm;
use crate::support::process::error_code;
use crate::support::scratch::remove_notes;
use crate::support::tools::run;
use crate::support::{MIB, assert_contains, assert_same_bytes, noise, until};
use crate::watching::events_in;

#[test]
fn healing_waits_while_many_hosts_are_away_and_an_operator_can_overrule_that() {
    let mut farm = Farm::start("abcde", "3s");
    farm.create("db", "--copies 5");
    farm.add_host("--zone f");
    farm.await_all_up();
    farm.hosts[..2].iter().for_each(|host| host.signal(rustix::process::Signal::TERM));
    let since = farm.await_reason(0, "2 of 6 hosts are away")["since_unix_ms"].as_u64().unwrap();
    until("the event", || events_in(&farm.relay_dir(), "healing-held").pop());
    until("rebuild_after to pass twice", || {
        assert_eq!([&farm.host(0)["state"], &farm.host(1)["state"]], ["away"; 2]);
        (std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64 > since + 6000).then_some(())
    });
    assert!(farm.images(5).is_empty());

    farm.command("host drain h0").succeeds();
    farm.await_reason(1, "db has no other host");
    assert_eq!(farm.host(1)["state"], "lost");
    farm.add_host("--zone g");
    farm.await_host(6, "up");
    assert_eq!(farm.await_whole("db", 5), [2, 3, 4, 5, 6].into());
    farm.assert_data("db", &[5, 6].into());
}

#[test]
fn a_target_that_dies_is_given_up_and_nothing_is_deleted_until_all_members_are_current() {
    let mut farm = Farm::start("abc", "1s");
    farm.command("volume create db --size 64MiB --copies 3").succeeds();
    let (mut client, data) = (farm.client("db"), noise(1, 24 * MIB));
    data.chunks(MIB).zip(0..).for_each(|(part, index)| client.write(index * MIB, part));
    farm.await_whole("db", 3);
    farm.command("volume set db --repair-rate 1MiB").succeeds();
    farm.add_host("--zone d");
    farm.await_all_up();
    farm.hosts[0].stop();
    until("the rebuild", || farm.images(3).contains("db").then_some(()));
    until("the target to be repaired", || {
        (farm.volume("db")["replicas"][3]["state"] == "repairing").then_some(())
    });
    farm.add_host("--zone e");
    farm.await_host(4, "up");
    farm.hosts[3].kill();
    farm.command("volume set db --repair-rate 1GiB").succeeds();
    assert_eq!(farm.await_whole("db", 3), [1, 2, 4].into());
    assert_eq!(events_in(&farm.relay_dir(), "move-failed")[0]["replica"], farm.address(3));

    // The second volume shows that cleaning has had its turn.
    farm.create("other", "--copies 1");
    let away = [1, 2, 4].into_iter().find(|&host| !farm.images(host).contains("other")).unwrap();
    farm.relay.stop();
    farm.hosts[away].stop();
    [0, 3].into_iter().for_each(|host| farm.restart_host(host));
    farm.relay = crate::hosts::farm::spawn(&format!(
        "relay --dir {} --etcd {}:23790",
        farm.relay_dir(),
        farm.ip
    ));
    farm.relay.ready_line();
    [0, 3].into_iter().for_each(|host| _ = farm.await_host(host, "up"));
    farm.command("volume set other --copies 3").succeeds();
    farm.command("volume set other --copies 1").succeeds();
    until("its copies to go", || {
        ((0..5).filter(|&host| farm.images(host).contains("other")).count() == 1).then_some(())
    });
    assert!(farm.images(0).contains("db") && farm.images(3).contains("db"));

    farm.restart_host(away);
    until("the old copies to go", || {
        [0, 3].iter().all(|&host| !farm.images(host).contains("db")).then_some(())
    });
    assert_contains(
        events_in(&farm.dir(0), "deleted").pop().unwrap()["cause"].as_str().unwrap(),
        "by order",
    );
    assert_same_bytes(&farm.client("db").read(0, data.len()), &data, "the volume");
}

#[test]
fn a_returning_host_keeps_the_copy_that_has_writes_which_the_volume_lost() {
    let mut farm = Farm::start("abc", "1s");
    farm.create("db", "--copies 3");
    farm.create("plain", "--copies 3");
    let stop_all = |farm: &mut Farm| {
        farm.relay.stop();
        farm.hosts.iter_mut().for_each(|host| host.stop());
    };
    let start = |farm: &mut Farm, hosts: &[usize]| {
        hosts.iter().for_each(|&host| farm.restart_host(host));
        farm.relay = farm.spawn_relay("relay");
        farm.relay.ready_line();
    };
    ["db", "plain"].iter().for_each(|name| _ = farm.await_whole(name, 3));
    stop_all(&mut farm);
    let copy = |from: &str, to: &str| {
        for ending in ["img", "meta", "sums", "redo"] {
            run(
                "cp",
                &["--preserve=timestamps", &format!("{from}.{ending}"), &format!("{to}.{ending}")],
            );
        }
    };
    let files = |farm: &Farm, host| {
        [format!("h{host}/db"), format!("saved{host}")].map(|it| farm.scratch.path(&it))
    };
    [1, 2].map(|host| files(&farm, host)).iter().for_each(|[live, saved]| copy(live, saved));
    start(&mut farm, &[0, 1, 2]);
    farm.await_whole("db", 3);
    let mut client = farm.client("db");
    client.write(MIB / 2, &[7; 4096]);
    client.flush();
    drop(client);
    stop_all(&mut farm);

    // A majority goes back in time, and a relay that cannot know it goes on from there.
    [1, 2].map(|host| files(&farm, host)).iter().for_each(|[live, saved]| copy(saved, live));
    [1, 2].iter().for_each(|&host| remove_notes(farm.dir(host).as_ref()));
    fs::remove_dir_all(farm.relay_dir()).unwrap();
    farm.add_host("--zone d");
    start(&mut farm, &[1, 2]);
    for name in ["db", "plain"] {
        until("the rebuild", || (farm.await_whole(name, 3) == [1, 2, 3].into()).then_some(()));
    }
    // More epochs than a superblock has room for.
    for grace in 1..=7 {
        for name in ["db", "plain"]
            .map(|it| format!("volume set {it} --recovery-grace {grace}s"))
            .map(|it| farm.command(&it))
        {
            name.succeeds();
        }
    }
    assert!(farm.volume("db")["epoch"].as_u64() > Some(8));

    farm.restart_host(0);
    farm.await_reason(0, "evidence of a fork: db");
    let kept = until("the event", || events_in(&farm.relay_dir(), "copy-kept").pop());
    assert_contains(kept["cause"].as_str().unwrap(), "flushed writes");
    until("the other copy to go", || (farm.images(0) == ["db".to_owned()].into()).then_some(()));
    // Nor does a repair overwrite it.
    assert_eq!(error_code(&farm.relay_dir(), "volume set db --copies 4"), "replica-refused");
    assert_eq!(farm.scratch.read("h0/db.img")[MIB / 2..][..4096], [7; 4096]);
}
