//! `volume create --copies`, `--thick`, and the limit on overcommitment.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;

use serde_json::{Value, json};

use super::farm::Farm;
use crate::support::mount::Mount;
use crate::support::process::command_in;
use crate::support::scratch::Scratch;
use crate::support::{MIB, assert_contains, until};

#[test]
fn copies_go_to_distinct_zones_and_to_the_hosts_with_most_room() {
    let zones = "aabbc";
    let mut farm = Farm::start(zones, "10m");
    for (index, flags) in ["--copies 3", "", "--copies 3", "--prefer relay"].iter().enumerate() {
        let name = format!("v{index}");
        farm.create(&name, flags);
        let hosts = farm.await_whole(&name, 3);
        let used: BTreeSet<_> = hosts.iter().map(|&host| &zones[host..=host]).collect();
        assert_eq!(used.len(), 3, "{name} is on {hosts:?}");
        farm.assert_data(&name, &hosts);
    }
    let list: Value = serde_json::from_str(&farm.command("host list --json").succeeds()).unwrap();
    let row = |it: &Value| json!([it["name"], it["zone"], it["copies"], it["promised_bytes"]]);
    assert_eq!(
        list["hosts"].as_array().unwrap().iter().map(row).collect::<Vec<_>>(),
        [("h0", "a", 2), ("h1", "a", 2), ("h2", "b", 2), ("h3", "b", 2), ("h4", "c", 4)]
            .map(|(name, zone, copies)| json!([name, zone, copies, copies * MIB]))
    );
    assert_contains(&farm.command("host list").succeeds(), &farm.address(4));
    let volume = farm.volume("v3");
    assert_eq!(json!([volume["copies"], volume["prefer"]]), json!([3, "relay"]));
    let places = volume["places"].as_array().unwrap();
    assert!(places.len() == 3 && places.iter().all(|host| host.as_str().unwrap().starts_with('h')));
    let set = format!("volume set {} --prefer", volume["name"].as_str().unwrap());
    assert_contains(&farm.command(&format!("{set} typo")).succeeds(), "no relay named typo");
    assert!(!farm.command(&format!("{set} relay")).succeeds().contains("no relay"));
    assert_contains(
        &farm.command("volume create wide --size 1M --copies 4").succeeds(),
        "share a zone",
    );

    for (words, code) in [
        ("volume create x --size 1M --copies 6", "no-room"),
        ("volume create x --size 60TiB --copies 1", "no-room"),
        ("volume create x --size 1M --copies 0", "invalid-argument"),
        ("volume create x --size 1M --copies 8", "invalid-argument"),
        ("volume create x --size 1000 --copies 3", "invalid-argument"),
        ("volume create x --size 1M --prefer a/b", "invalid-argument"),
        ("volume create v0 --size 1M --copies 3", "volume-exists"),
        ("volume set v0 --copies 6", "no-room"),
        ("volume set v0 --copies 0", "invalid-argument"),
    ] {
        assert_eq!(farm.error_code(words), code, "{words}");
    }

    farm.command("volume set v0 --copies 5").succeeds();
    farm.assert_data("v0", &farm.await_whole("v0", 5));
    farm.command("volume set v0 --copies 3").succeeds();
    let hosts = farm.await_whole("v0", 3);
    assert_eq!(hosts.iter().map(|&host| &zones[host..=host]).collect::<String>(), "abc");
    until("the spare copies to go", || {
        (0..5).all(|host| farm.images(host).contains("v0") == hosts.contains(&host)).then_some(())
    });

    // Its lease outlasts it, so the cluster still takes it for the only host of its zone.
    farm.hosts[4].kill();
    farm.create("late", "--copies 3");
    assert!(!farm.await_whole("late", 3).contains(&4));
}

#[test]
fn no_relay_promises_more_than_the_limit_and_thick_volumes_have_their_space() {
    let (scratch, mount) = (Scratch::in_memory(), Mount::tmpfs(256 * MIB));
    std::os::unix::fs::symlink(&mount.path, scratch.path("h0")).unwrap();
    let farm = Farm::with_flags(scratch, vec!["--overcommit 1.5".into()], "10m");
    let other = farm.spawn_relay("other");
    other.ready_line();
    let host = farm.host(0);
    assert_eq!(
        json!([host["capacity_bytes"], host["promised_limit_bytes"]]),
        json!([256 * MIB, 384 * MIB])
    );

    let dirs = ["relay", "other"].map(|name| farm.scratch.path(name));
    let create = |index: usize| {
        command_in(
            &dirs[index % 2],
            &format!("volume create v{index} --size 100MiB --copies 1 --json"),
        )
    };
    let answers: Vec<_> = (0..8).map(create).collect();
    let answers = answers.into_iter().map(|mut process| process.outcome().1);
    let codes: Vec<_> = answers
        .map(|text| serde_json::from_str::<Value>(&text).unwrap()["error"]["code"].take())
        .collect();
    assert_eq!(codes.iter().filter(|code| code.is_null()).count(), 3, "{codes:?}");
    assert_eq!(codes.iter().filter(|code| **code == "no-room").count(), 5, "{codes:?}");
    let made: Vec<_> = farm.images(0).into_iter().collect();
    assert_eq!(made.len(), 3);
    farm.command("volume create x --size 100MiB --copies 1").fails_with("overcommit limit");
    assert_eq!(farm.error_code(&format!("volume grow {} --size 200MiB", made[0])), "no-room");
    farm.command(&format!("volume grow {} --size 150MiB", made[0])).succeeds();

    // The limit does not bind a volume that is placed by address, though that counts against it.
    farm.command(&format!("volume create own --size 1GiB --replica {}", farm.address(0)))
        .succeeds();
    assert_eq!(farm.host(0)["promised_bytes"], (1024 + 350) * MIB);
    assert_eq!(farm.error_code("volume create x --size 1MiB --copies 1"), "no-room");
    for name in made.iter().map(String::as_str).chain(["own"]) {
        farm.command(&format!("volume delete {name} --yes")).succeeds();
    }

    let allocated =
        |name| fs::metadata(format!("{}/{name}.img", mount.path)).unwrap().blocks() as usize * 512;
    farm.command("volume create thick --size 100MiB --copies 1 --thick").succeeds();
    assert!(allocated("thick") >= 100 * MIB);
    assert_eq!(farm.volume("thick")["thick"], true);
    assert_eq!(farm.error_code("volume create x --size 200MiB --copies 1 --thick"), "no-room");
    let by_address = format!("volume create x --size 200MiB --thick --replica {}", farm.address(0));
    assert_eq!(farm.error_code(&by_address), "replica-refused");
    assert_eq!(farm.images(0), ["thick".to_owned()].into());
    farm.command("volume create thin --size 200MiB --copies 1").succeeds();
    assert!(allocated("thin") < MIB);
}
