//! `tercet status`, `top` and `events`.

use std::fs;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use rustix::process::{Pid, Resource, Signal, getrlimit, kill_process, prlimit};
use serde_json::{Value, json};

use crate::support::cluster::{Cluster, FLUSHING, Fabric, up};
use crate::support::nbd::{Client, Request, TRIM, WRITE};
use crate::support::process::{Process, SHARED_HOST, TERCET, refusal};
use crate::support::scratch::{Scratch, remove_notes};
use crate::support::tools::{have, run};
use crate::support::{MIB, assert_contains, until};

const HEADER: &str = "{\"format\":\"tercet-events\",\"version\":1}\n";

fn outcome(arguments: &[&str]) -> (i32, String) {
    let output = Command::new(TERCET).args(arguments).output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

/// The exit code of `status`, and all that it says.
pub(crate) fn report(dir: &str) -> (i32, String) {
    outcome(&["status", "--dir", dir])
}

#[track_caller]
pub(crate) fn await_report(dir: &str, code: i32, part: &str) -> String {
    until(&format!("status to exit with {code} and say {part:?}"), || {
        let (found, text) = report(dir);
        (found == code && text.contains(part)).then_some(text)
    })
}

#[test]
fn status_tells_healthy_degraded_and_down_apart_and_answers_while_io_hangs() {
    let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
    let (dir, mut client) = (cluster.scratch.path("relay"), cluster.client());
    let json_code = || outcome(&["status", "--json", "--dir", &dir]).0;
    let text = await_report(&dir, 0, "volume vol0: serving, can take 1 more failure");
    assert!(text.starts_with("healthy: 1 of 1 volume serving\n"), "{text}");
    await_report(&cluster.scratch.path("replica-0"), 0, "healthy: no volume, 1 image open");

    cluster.replicas[2].stop();
    cluster.await_replica(2, "down");
    (0..3).for_each(|_| client.write(0, &[1; 512]));
    let text = await_report(&dir, 1, "lag 3 writes");
    assert_contains(&text, "serving, can take no failure");
    assert_contains(&text, &format!("down      {} since ", cluster.addresses[2]));
    until("--json to agree", || (json_code() == 1).then_some(()));

    cluster.replicas[1].freeze();
    client.send(Request::new(WRITE, 0, 512), &[2; 512]).unwrap();
    let text = await_report(&dir, 2, "volume vol0: NOT SERVING, no-quorum: it needs 2 of its 3");
    assert!(text.starts_with("down: 0 of 1 volume serving"), "{text}");
    assert_eq!(json_code(), 2);
    assert!(!client.has_input());

    cluster.replicas[1].thaw();
    cluster.restart_replica(2);
    assert_eq!(client.reply().unwrap(), (0, 0));
    await_report(&dir, 0, "3 of 3 members");
    until("the outage and its end among the events", || {
        let text = outcome(&["events", "--dir", &dir]).1;
        let (_, rest) =
            text.split_once(&format!("replica {}: down, epoch ", cluster.addresses[2]))?;
        let (_, rest) = rest.split_once("vol0: no-quorum, epoch ")?;
        (rest.contains(": it needs 2 of its 3") && rest.contains("vol0: serving")).then_some(())
    });
    cluster.relay.kill();
    await_report(&dir, 2, "down: no tercet process is running");
    assert_eq!(json_code(), 2);
}

/// A terminal of 80 by 24, with a server of its own.
pub(crate) struct Tmux(String);

impl Tmux {
    pub(crate) fn start(scratch: &Scratch, script: &str) -> Self {
        let (tmux, script) = (Self(scratch.path("tmux.sock")), scratch.write("script", script));
        tmux.tell(&["new-session", "-d", "-x", "80", "-y", "24", "sh", &script, TERCET]);
        tmux
    }

    pub(crate) fn tell(&self, arguments: &[&str]) -> String {
        run("tmux", &[&["-u", "-f", "/dev/null", "-S", &self.0], arguments].concat())
    }

    #[track_caller]
    pub(crate) fn await_screen(&self, parts: &[&str]) {
        let mut last = String::new();
        until(&format!("{parts:?} on the screen"), || {
            let screen = self.tell(&["capture-pane", "-p"]);
            if screen != last {
                println!("{screen}");
            }
            last = screen;
            parts.iter().all(|part| last.contains(part)).then_some(())
        });
    }
}

impl Drop for Tmux {
    fn drop(&mut self) {
        _ = Command::new("tmux").args(["-S", &self.0, "kill-server"]).output();
    }
}

#[test]
fn top_follows_a_process_in_a_terminal_and_restores_it() {
    assert_contains(&refusal(&["top"]), "needs a terminal");
    if !have(&["tmux"]) {
        return;
    }
    let scratch = Scratch::in_memory();
    let (mut tercet, _) = up(&scratch, &["--size", "1MiB"]);
    let script = r#"cd "$(dirname "$0")"
        modes=$(stty -g)
        for round in 1 2 3; do
            sh -c 'echo $$ > pid; exec "$0" top --dir up' "$1"
            echo "round $round ended with $?"
            [ "$(stty -g)" = "$modes" ] && echo "round $round restored the modes"
            read -r _
        done"#;
    let tmux = Tmux::start(&scratch, script);
    let whole = [
        "healthy: 1 of 1",
        "vol0",
        "CORE",
        "replica-2   current",
        "REPAIR",
        "PROMISED",
        "MAX TURN",
    ];
    tmux.await_screen(&[&whole[..], &["0 B", "q quit"]].concat());
    tercet.stop();
    tmux.await_screen(&["no tercet process is running in up"]);
    let _tercet = up(&scratch, &[]);
    tmux.await_screen(&whole);
    tmux.tell(&["send-keys", "Tab"]);
    tmux.await_screen(&["IMAGE", "replica-2/vol0.img"]);

    let await_end = |round: u32| {
        let lines =
            ["ended with 0", "restored the modes"].map(|end| format!("round {round} {end}"));
        tmux.await_screen(&[&lines[0], &lines[1]]);
        assert_eq!(tmux.tell(&["display", "-p", "#{alternate_on} #{cursor_flag}"]), "0 1\n");
    };
    tmux.tell(&["send-keys", "q"]);
    await_end(1);
    tmux.tell(&["send-keys", "Enter"]);
    tmux.await_screen(&whole);
    tmux.tell(&["send-keys", "C-c"]);
    await_end(2);
    tmux.tell(&["send-keys", "Enter"]);
    tmux.await_screen(&whole);
    let pid = String::from_utf8(scratch.read("pid")).unwrap().trim().parse().unwrap();
    kill_process(Pid::from_raw(pid).unwrap(), Signal::TERM).unwrap();
    await_end(3);
}

/// With no relay, it records little but its start. `wrapper` runs it.
fn lone_replica(scratch: &Scratch, wrapper: &[&str]) -> Process {
    let (dir, listen) = (scratch.path("dir"), format!("shm:{}", scratch.path("replica.sock")));
    let role = [TERCET, "replica", "--dir", &dir, "--listen", &listen];
    let process = Process::of(Command::new("env").args(wrapper).args(role).args(SHARED_HOST));
    process.ready_line();
    process
}

fn events(scratch: &Scratch, word: &str) -> Vec<Value> {
    events_in(&scratch.path("dir"), word)
}

/// The first of its kind.
#[track_caller]
pub(crate) fn await_event(dir: &str, word: &str) -> Value {
    until(&format!("the event {word}"), || events_in(dir, word).into_iter().next())
}

pub(crate) fn events_in(dir: &str, word: &str) -> Vec<Value> {
    let text = run(TERCET, &["events", "--json", "--dir", dir]);
    let all = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    all.filter(|event| event["event"] == word).collect()
}

fn append(path: &str, text: &str) {
    fs::File::options().append(true).open(path).unwrap().write_all(text.as_bytes()).unwrap();
}

#[test]
fn events_outlast_restarts_and_a_torn_line() {
    let scratch = Scratch::in_memory();
    let (dir, file) = (scratch.path("dir"), scratch.path("dir/events.jsonl"));
    assert_contains(&refusal(&["events", "--dir", &dir]), "there are no events");
    let mut process = lone_replica(&scratch, &[]);
    until("the journal", || {
        outcome(&["events", "--dir", &dir]).1.contains("Z started").then_some(())
    });
    process.kill();
    assert_eq!(fs::metadata(&file).unwrap().mode() & 0o777, 0o600);

    let odd = json!({
        "time_unix_ms": u64::MAX, "volume": "v", "replica": "r", "event": "down", "epoch": 7,
        "cause": "two\nlines\u{1b}", "by": "some\none",
    });
    append(&file, &format!("rot\n{odd}\n{{\"time_unix_ms\":17"));
    assert_eq!(events(&scratch, "down"), [odd]);
    lone_replica(&scratch, &[]).stop();
    assert_eq!(events(&scratch, "started").len(), 2);
    let (code, text) = outcome(&["events", "--dir", &dir]);
    assert_eq!(code, 0);
    assert_contains(&text, r"Z v: replica r: down, epoch 7, by some\none: two\nlines\u{1b}");
    assert_contains(&text, "damaged lines that were left out: 1\n");
}

#[test]
fn the_oldest_events_give_way_but_never_a_foreign_file() {
    let scratch = Scratch::in_memory();
    let journal = |word: &str, padding: usize| {
        format!("{HEADER}{}{}\n", " ".repeat(padding), json!({"time_unix_ms": 1, "event": word}))
    };
    let (full, later) = (journal("middle", 4 * MIB), HEADER.replace('1', "2"));
    for (newer, older) in [("my notes\n", HEADER), (&later, HEADER), (&full, "my notes\n")] {
        scratch.write("dir/events.jsonl", newer);
        scratch.write("dir/events.old.jsonl", older);
        let mut process = lone_replica(&scratch, &[]);
        process.await_log("move it away");
        process.stop();
        assert_contains(&refusal(&["events", "--dir", &scratch.path("dir")]), "move it away");
        assert!(scratch.read("dir/events.jsonl") == newer.as_bytes());
        assert!(scratch.read("dir/events.old.jsonl") == older.as_bytes());
    }
    scratch.write("dir/events.old.jsonl", journal("oldest", 0));
    assert_eq!(events(&scratch, "oldest").len(), 1);
    lone_replica(&scratch, &[]).stop();
    let text = run(TERCET, &["events", "--dir", &scratch.path("dir")]);
    assert!(text.starts_with("1970-01-01T00:00:00.001Z middle\n"), "{text}");
    assert_contains(&text, "Z started");
    assert!(scratch.read("dir/events.jsonl").len() < 4096);
}

#[test]
fn events_wait_for_room_on_the_disk() {
    // A limit on a file's size cuts a write short as a full disk does: in the header, and after it.
    for limit in [10, HEADER.len() + 10] {
        let (scratch, flag) = (Scratch::in_memory(), format!("--fsize={limit}:"));
        let mut process = lone_replica(&scratch, &["--ignore-signal=XFSZ", "prlimit", &flag]);
        process.await_log("events wait in memory");
        assert_eq!(report(&scratch.path("dir")).0, 0);
        assert_eq!(events(&scratch, "started").len(), 0);
        let own = getrlimit(Resource::Fsize);
        prlimit(Some(process.pid()), Resource::Fsize, own).unwrap();
        process.await_log("events are written again");
        process.stop();
        assert_eq!(events(&scratch, "started").len(), 1);
    }
}

#[test]
fn only_a_power_loss_that_can_have_taken_writes_leaves_an_event() {
    let mut cluster = Cluster::start(Fabric::Shm, "1MiB");
    for (loses_power, flags) in [(true, &[][..]), (false, &[FLUSHING]), (true, &[FLUSHING])] {
        cluster.relay.stop();
        cluster.relay = cluster.spawn_relay("relay", flags);
        cluster.relay.ready_line();
        cluster.await_caught_up(&mut cluster.client());
        cluster.await_all_current();
        cluster.relay.kill();
        cluster.replicas.iter_mut().for_each(Process::kill);
        if loses_power {
            remove_notes(cluster.scratch.path("").as_ref());
        }
        (0..3).for_each(|index| cluster.restart_replica(index));
        cluster.restart_relay();
        cluster.await_all_current();
        cluster.relay.stop();
        assert_eq!(
            cluster.command("events").succeeds().contains("power-loss"),
            loses_power && !flags.is_empty()
        );
        cluster.restart_relay();
    }
}

#[test]
fn a_replica_is_not_healthy_while_its_image_is_missing() {
    let cluster = Cluster::start(Fabric::Shm, "1MiB");
    let dir = cluster.scratch.path("replica-0");
    await_report(&dir, 0, "1.0 MiB promised");
    let [image, aside] = ["vol0.img", "aside"].map(|name| format!("{dir}/{name}"));
    fs::rename(&image, &aside).unwrap();
    await_report(&dir, 1, "has been removed or replaced");
    fs::rename(&aside, &image).unwrap();
    await_report(&cluster.scratch.path("relay"), 0, "healthy");
}

#[test]
fn a_full_disk_shows_until_a_trim_has_freed_it() {
    let scratch = Scratch::in_memory();
    let (dir, disk) = (scratch.path("relay"), scratch.path("disk"));
    fs::create_dir(&disk).unwrap();
    let config = "dir = 'relay'\n[[volume]]\nname = 'vol0'\nsize = '128MiB'\n\
                  replicas = ['local:disk']\nno_quorum_timeout = '1s'";
    let script = r#"mount -t tmpfs -o size=64m tmpfs "$0" && exec "$@""#;
    let serve = [TERCET, "serve", "--config", &scratch.write("tercet.toml", config)];
    let mut command = Command::new("unshare");
    let mut tercet =
        Process::of(command.args(["-rm", "sh", "-c", script, &disk]).args(serve).args(SHARED_HOST));
    tercet.ready_line();
    await_report(&dir, 0, "128.0 MiB promised");
    let mut client = Client::connect(&scratch.path("relay/nbd.sock"));
    let data = vec![1; MIB];
    assert!((0..128).any(|index| client.call(Request::new(WRITE, index * MIB, MIB), &data) != 0));

    let text = await_report(&dir, 1, &format!("replica local:{disk} has a full disk"));
    assert_contains(&text, "1 on a full disk");
    assert_contains(&text, "writes that need space are held back");
    assert_eq!(await_event(&dir, "disk-full")["replica"], format!("local:{disk}"));
    assert_eq!(client.call(Request::new(TRIM, 0, 128 * MIB), &[]), 0);
    await_event(&dir, "disk-has-room");
    await_report(&dir, 0, "healthy");
    tercet.stop();
}
