//! `status`, `top` and the metrics for a whole cluster, and for more volumes than can be listed.

use serde_json::Value;

use crate::api::relays::Site;
use crate::metrics::{scrape, scrape_path, value};
use crate::support::nbd::Client;
use crate::support::process::{Process, SHARED_HOST, command_in};
use crate::support::scratch::Scratch;
use crate::support::tools::have;
use crate::support::{assert_contains, until};
use crate::watching::Tmux;

#[track_caller]
fn await_text(command: impl Fn() -> Process, code: i32, parts: &[&str]) -> String {
    let mut last = String::new();
    until(&format!("exit code {code} and {parts:?}"), || {
        let (found, text) = command().outcome();
        if text != std::mem::replace(&mut last, text.clone()) {
            println!("{text}");
        }
        (found == Some(code) && parts.iter().all(|part| text.contains(part))).then_some(text)
    })
}

fn names(mut status_json: Process) -> Vec<String> {
    let status: Value = serde_json::from_str(&status_json.outcome().1).unwrap();
    let volumes = status["volumes"].as_array().unwrap().iter();
    volumes.map(|volume| volume["name"].as_str().unwrap().into()).collect()
}

#[test]
fn a_standby_shows_the_relays_the_hosts_and_the_worst_volumes() {
    let Some(mut site) = Site::start() else { return };
    site.create("lone", 1);
    site.create("wide", 3);
    let whole = [
        "healthy: 0 of 2 volumes serving, 2 on standby\n",
        "relay a: serves 2 volumes\nrelay b: serves 0 volumes\nhosts: 3 up, in 3 zones\n",
        "; 4.0 MiB promised, ",
    ];
    await_text(|| site.command(1, "status"), 0, &whole);

    let hosts = site.apis[1].get("/v1/hosts")["hosts"].take();
    let index = (0..3).find(|&index| hosts[index]["copies"] == 1).unwrap();
    site.hosts[index].kill();
    let hurt = [
        "1 degraded, 2 on standby; 1 host away\nvolume wide: standby, served by a, where it is degraded",
        "relay a: serves 2 volumes, 1 degraded\n",
        &format!("\nhost h{index} in z{index}: away for "),
    ];
    await_text(|| site.command(1, "status"), 1, &hurt);
    await_text(|| site.command(1, "status --volume lone"), 0, &["healthy: 0 of 1 volume"]);
    for (flags, wanted) in [
        ("--all", &["lone", "wide"][..]),
        ("--unhealthy", &["wide"]),
        ("--filter on", &["lone"]),
        ("--served-by a", &["lone", "wide"]),
        ("--served-by b", &[]),
        (&format!("--host h{index}"), &["wide"]),
        ("--host nobody", &[]),
    ] {
        let list = || names(site.command(1, &format!("status --json {flags}")));
        until(flags, || (list() == wanted).then_some(()));
    }

    let metrics = scrape(&site.relays[1].address("metrics"));
    let host = format!("host=\"h{index}\",zone=\"z{index}\"");
    assert_eq!(value(&metrics, &format!("host_state{{{host},state=\"away\"}}")), 1.0);
    assert_eq!(value(&metrics, &format!("host_promised_bytes{{{host}}}")), 1_048_576.0);
    assert_eq!(value(&metrics, "volumes_size_bytes"), 2_097_152.0);
    crate::metrics::check_host_metrics(&site.scratch, &metrics);

    if have(&["tmux"]) {
        let (api, secret) = (site.relays[1].address("API"), site.scratch.path("secret"));
        let script = format!("exec \"$1\" top --api {api} --secret-file {secret} 2>/dev/null");
        let tmux = Tmux::start(&site.scratch, &script);
        tmux.await_screen(&["1 host away", "capacity: ", "RELAY", "2/3", "row 1 of 2"]);
        tmux.tell(&["send-keys", "/", "q", "BSpace", "l", "o", "Enter"]);
        tmux.await_screen(&["0 of 1 volume", "lone: standby, served by a", "/lo"]);
        tmux.tell(&["send-keys", "Tab"]);
        tmux.await_screen(&["TO MOVE", "away", "row 1 of 3"]);
        tmux.tell(&["send-keys", "Tab"]);
        tmux.await_screen(&["VOLUMES DEGRADED", "row 1 of 2"]);
    }
}

#[test]
fn more_volumes_than_can_be_listed_give_totals_and_the_worst() {
    const COUNT: usize = 1100;
    let scratch = Scratch::in_memory();
    let start_replica = |name: &str| {
        let (dir, listen) = (scratch.path(name), format!("shm:{}.sock", scratch.path(name)));
        Process::start(
            &[&["replica", "--dir", &dir, "--listen", &listen][..], &SHARED_HOST].concat(),
        )
    };
    let [_first, mut second] = ["first", "second"].map(start_replica);
    let volume = |index: usize| {
        let replica = if index >= 900 { "second" } else { "first" };
        format!(
            "[[volume]]\nname = 'v{index}'\nsize = '64KiB'\nreplicas = ['shm:{replica}.sock']\n"
        )
    };
    let volumes: String = (0..COUNT).map(volume).collect();
    let config =
        scratch.write("relay.toml", format!("dir = 'relay'\nmetrics = '127.0.0.1:0'\n{volumes}"));
    let relay = Process::start(&[&["serve", "--config", &config][..], &SHARED_HOST].concat());
    assert_contains(&relay.ready_line(), ", 1084 more volumes, ");
    let (address, dir) = (relay.address("metrics"), scratch.path("relay"));
    let detailed = |metrics: &str| metrics.matches("\ntercet_volume_info{").count();

    Client::open(&scratch.path("relay/nbd.sock"), "v500").unwrap().write(0, &[1; 512]);
    let metrics = until("the busy volume alone to have series", || {
        let metrics = scrape(&address);
        (detailed(&metrics) == 1 && metrics.contains("volume=\"v500\"")).then_some(metrics)
    });
    assert_eq!(value(&metrics, "volumes{health=\"healthy\"}"), COUNT as f64);
    assert_eq!(value(&metrics, "volumes_omitted{health=\"healthy\"}"), COUNT as f64 - 1.0);
    let one = scrape_path(&address, "/metrics?volume=v7");
    assert_eq!(value(&one, "volume_size_bytes{volume=\"v7\"}"), 65_536.0);
    assert!(one.lines().all(|line| line.starts_with('#') || line.contains("volume=\"v7\"")));

    second.kill();
    let parts = ["900 of 1100 volumes serving, 200 down\nvolume v900: NOT", "volume: 1088 more"];
    assert!(await_text(|| command_in(&dir, "status"), 2, &parts).lines().count() < 30);
    await_text(|| command_in(&dir, "status --unhealthy"), 2, &["volume: 188 more"]);
    await_text(|| command_in(&dir, "status --filter v89"), 0, &["11 of 11 volumes serving"]);
    let all = command_in(&dir, "status --all").outcome().1;
    assert_eq!(all.matches("\nvolume v").count(), COUNT);
    let in_order: Vec<_> = (0..COUNT).map(|index| format!("v{index}")).collect();
    assert_eq!(names(command_in(&dir, "status --json")), in_order);
    until("the worst to fill the scrape", || {
        let metrics = scrape(&address);
        let omitted = value(&metrics, "volumes_omitted{health=\"down\"}");
        (detailed(&metrics) == 128 && omitted == 72.0).then_some(())
    });
}
