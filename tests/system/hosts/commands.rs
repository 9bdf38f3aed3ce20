//! `tercet host` and `tercet rebalance`.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;

use serde_json::{Value, json};

use super::farm::{Farm, hosts_in};
use crate::support::process::{command_in, status};
use crate::support::{MIB, assert_contains, until};
use crate::watching::events_in;

#[test]
fn a_drain_moves_what_the_cluster_placed_and_nothing_else() {
    let mut farm = Farm::start("abc", "10m");
    farm.create("db", "--copies 3 --thick");
    farm.create("own", &format!("--replica {} {}", farm.address(0), farm.address(1)));
    for words in ["host drain h9", "host resume h9", "host remove h9", "host refill h9"] {
        assert_eq!(farm.error_code(words), "no-such-host", "{words}");
    }
    assert_eq!(farm.error_code("host remove h0"), "in-use");
    assert_eq!(farm.error_code("host drain h0"), "no-room");
    let host = farm.await_reason(0, "db has no other host");
    assert_eq!(
        json!([host["state"], host["copies"], host["copies_to_move"]]),
        json!(["draining", 2, 1])
    );

    // The drain goes on by itself once there is room, and any relay can wait for it.
    farm.add_host("--zone a");
    farm.await_host(0, "drained");
    let other = farm.spawn_relay("other");
    other.ready_line();
    let again = format!("host drain {} --json", farm.address(0));
    let answer: Value =
        serde_json::from_str(&command_in(&farm.scratch.path("other"), &again).succeeds()).unwrap();
    assert_contains(answer["message"].as_str().unwrap(), "1 copy placed by address");
    drop(other);
    assert_eq!(farm.await_whole("db", 3), [1, 2, 3].into());
    farm.assert_data("db", &[1, 2, 3].into());
    assert!(fs::metadata(farm.scratch.path("h3/db.img")).unwrap().blocks() as usize * 512 >= MIB);
    until("the old copy to go", || (farm.images(0) == ["own".to_owned()].into()).then_some(()));
    assert_eq!(farm.await_whole("own", 2), [0, 1].into());
    assert_eq!(farm.error_code("volume create x --size 1M --copies 4"), "no-room");

    // `--copies` hands a volume to the cluster.
    farm.command("volume set own --copies 2").succeeds();
    farm.command("host drain h0").succeeds();
    assert!(!farm.await_whole("own", 2).contains(&0));
    farm.command("host resume h0").succeeds();
    farm.await_host(0, "up");

    // The cluster undoes nothing that an operator does, and leaves such a member alone.
    farm.command(&format!("member add {} --volume db", farm.address(0))).succeeds();
    assert_eq!(farm.volume("db")["copies"], 4);
    farm.command(&format!("member remove {} --volume db", farm.address(3))).succeeds();
    farm.command("host drain h0").succeeds();
    assert_eq!(farm.volume("db")["copies"], 3);
    assert_eq!(farm.await_whole("db", 3), [0, 1, 2].into());
    assert!(farm.images(3).contains("db"));

    farm.command("volume delete own --yes").succeeds();
    farm.command("host remove h2 --force").succeeds();
    farm.hosts[2].await_log("it has been removed");
    until("h2 to be forgotten", || farm.host(2).is_null().then_some(()));
    assert_eq!(farm.await_whole("db", 3), [0, 1, 3].into());
    farm.assert_data("db", &[0, 1, 3].into());
    assert_eq!(farm.error_code("host remove h2"), "no-such-host");
    farm.hosts[2].stop();
    farm.restart_host(2);
    farm.await_host(2, "up");
    farm.command("host remove h2").succeeds();
    assert_eq!(hosts_in(&farm.relay_dir()).len(), 3);
}

#[test]
fn only_a_command_takes_an_empty_directory_for_a_new_disk() {
    let mut farm = Farm::start("abc", "1s");
    let names = ["v0", "v1", "v2", "v3", "v4", "v5", "own"];
    names[..6].iter().for_each(|name| farm.create(name, "--copies 3"));
    farm.create("own", &format!("--replica {}", [0, 1, 2].map(|it| farm.address(it)).join(" ")));
    assert_contains(&farm.command("host refill h1").succeeds(), "lacks no copy");
    farm.hosts[1].stop();
    farm.await_host(1, "lost");
    assert_eq!(farm.error_code("host refill h1"), "replica-unreachable");

    farm.restart_host(1);
    farm.await_host(1, "up");
    farm.replace_disk(1);
    farm.hosts[1].await_log("host refill h1");
    farm.await_host(1, "lost");
    farm.await_reason(1, "mount its disk");
    assert_eq!(farm.error_code("volume create x --size 1M --copies 3"), "no-room");
    assert_eq!(farm.images(1), BTreeSet::new());

    assert_contains(&farm.command("host refill h1").succeeds(), "refilled 7 copies");
    for name in names {
        farm.assert_data(name, &farm.await_whole(name, 3));
    }
    assert_eq!(farm.await_host(1, "up")["copies"], 7);
    assert_eq!(
        json!([farm.volume("v0")["copies"], farm.volume("own")["copies"]]),
        json!([3, null])
    );
    assert_contains(&farm.command("host refill h1").succeeds(), "lacks no copy");
}

#[test]
fn a_rebalance_spreads_zones_and_evens_out_hosts_and_relays() {
    let mut farm = Farm::start("aab", "10m");
    let names = ["v0", "v1", "v2", "v3", "v4", "v5"];
    names[..2].iter().for_each(|name| farm.create(name, "--copies 3 --prefer relay"));
    names[2..].iter().for_each(|name| farm.create(name, "--copies 3"));
    ["--zone b", "--zone c", "--zone c"].iter().for_each(|flags| _ = farm.add_host(flags));
    farm.await_all_up();
    let other = farm.spawn_relay("other");
    other.ready_line();
    let dir = farm.scratch.path("other");
    let copies =
        || hosts_in(&dir).iter().map(|it| it["copies"].as_u64().unwrap()).collect::<Vec<_>>();
    let served = || {
        let volumes = status(&dir)["volumes"].take();
        let own = volumes.as_array().unwrap().iter().filter(|it| it["served_by"] == "other");
        own.map(|it| it["name"].as_str().unwrap().to_owned()).collect::<Vec<_>>()
    };

    let plan = until("every volume to be known as sound", || {
        let plan = command_in(&dir, "rebalance --dry-run").succeeds();
        plan.contains("would move 9 copies").then_some(plan)
    });
    assert_contains(&plan, "would hand over 3 volumes");
    assert_eq!((copies(), served().len()), (vec![6, 6, 6, 0, 0, 0], 0));

    // A member that an overloaded machine has dropped keeps its volume out of one run.
    until("the copies to be even", || {
        command_in(&dir, "rebalance --copies").succeeds();
        (copies() == [3; 6]).then_some(())
    });
    assert!(served().is_empty());
    for name in names {
        let hosts = farm.await_whole(name, 3);
        assert!(hosts.iter().map(|host| host / 2).eq(0..3), "{name} is on {hosts:?}");
        farm.assert_data(name, &hosts);
    }
    until("the old copies to go", || (0..6).all(|it| farm.images(it).len() == 3).then_some(()));
    assert_eq!(events_in(&farm.relay_dir(), "moving").len(), 9);

    command_in(&dir, "rebalance --relays").succeeds();
    let moved = served();
    assert!(
        moved.len() == 3 && moved.iter().all(|name| names[2..].contains(&&**name)),
        "{moved:?}"
    );
    let again = farm.command("rebalance").succeeds();
    assert_eq!(again, "no copy needs another host\nno volume needs another relay\n");
    assert_eq!(command_in(&dir, "handover").succeeds().matches("relay serves").count(), 3);

    farm.command("handover --volume v0 --to other").succeeds();
    assert_contains(&farm.command("rebalance --relays").succeeds(), "v0 to relay");
    assert_eq!(farm.volume("v0")["served_by"], "relay");
}
