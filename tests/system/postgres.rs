//! PostgreSQL on ext4 on a volume, through a power cut of all its replicas, and then in a clone of a
//! snapshot. In the lab, where `initdb` takes so long that both share one database.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::support::cluster::Cluster;
use crate::support::failing_disk::with_failing_disks;
use crate::support::mount::Mount;
use crate::support::nbd::Client;
use crate::support::process::Process;
use crate::support::scratch::Scratch;
use crate::support::site::Site;
use crate::support::tools::{have, run};
use crate::support::{assert_contains, gate_or_soak, lab, until};

/// Debian 12's, which is all that the lab runs on.
const PROGRAMS: &str = "/usr/lib/postgresql/15/bin";
const DEVICE: &str = "/dev/nbd1";

/// The tables that pgbench's own transaction uses, with a hundredth of the accounts.
const TABLES: &str = "
    create table pgbench_branches as select 1 bid, 0 bbalance;
    create table pgbench_tellers as select generate_series(1, 10) tid, 0 tbalance;
    create table pgbench_accounts as select generate_series(100, 100000, 100) aid, 0 abalance;
    create unique index on pgbench_accounts (aid);
    create table pgbench_history (tid int, bid int, aid int, delta int, mtime timestamp)";
const TRANSACTION: &str = r"
    \set aid 100 * random(1, 1000)
    \set tid random(1, 10)
    \set delta random(-5000, 5000)
    begin;
    update pgbench_accounts set abalance = abalance + :delta where aid = :aid;
    update pgbench_tellers set tbalance = tbalance + :delta where tid = :tid;
    update pgbench_branches set bbalance = bbalance + :delta;
    insert into pgbench_history values (:tid, 1, :aid, :delta, now());
    end;";
const AUDIT: &str = "
    select count(*), sum(delta) = all(array[
        (select sum(abalance) from pgbench_accounts),
        (select sum(tbalance) from pgbench_tellers),
        (select sum(bbalance) from pgbench_branches)])
    from pgbench_history";

/// It listens only on a socket in its own directory.
struct Database {
    scratch: Scratch,
}

impl Database {
    /// `words` has no quotes.
    fn spawn(&self, words: &str, last: &[&str]) -> Process {
        let (program, flags) = words.split_once(' ').unwrap();
        let mut command = Command::new("setpriv");
        command.args(["--reuid=postgres", "--regid=postgres", "--clear-groups"]);
        command.arg(format!("{PROGRAMS}/{program}")).args(flags.split(' ')).args(last);
        command.env("PGDATA", self.scratch.path("mount/data")).env("PGHOST", self.scratch.path(""));
        Process::of(command.current_dir(self.scratch.path("")))
    }

    fn mount(&self) {
        run("mount", &[DEVICE, &self.scratch.path("mount")]);
        run("chown", &["postgres", &self.scratch.path("mount")]);
    }

    fn start(&self) -> Process {
        let sockets = self.scratch.path("");
        let server = self.spawn("postgres -c listen_addresses= -c jit=off -k", &[&sockets]);
        server.await_log("ready to accept connections");
        server
    }

    fn query(&self, sql: &str) -> String {
        self.spawn("psql -XAt -v ON_ERROR_STOP=1 -c", &[sql]).succeeds().trim().into()
    }

    /// Returns how many there are by then.
    fn await_commits(&self, least: u64) -> u64 {
        let commits = || self.query("select count(*) from pgbench_history").parse().unwrap();
        until("some commits", || Some(commits()).filter(|&count| count >= least))
    }

    /// With no checkpoint, and with nothing left in this kernel's cache.
    fn crash(&self, mut server: Process) {
        self.spawn("pg_ctl stop -m immediate", &[]).succeeds();
        server.exit_status();
        run("umount", &[&self.scratch.path("mount")]);
        run("blockdev", &["--flushbufs", DEVICE]);
    }
}

#[test]
#[ignore = "all_lab_tests_pass runs it"]
fn pgbench_loses_no_commit_when_all_replicas_lose_power_and_a_clone_of_its_snapshot_is_sound() {
    if !have(&["nbd-client", "pgbench"]) {
        return;
    }
    lab::run(|| with_failing_disks(pgbench_through_a_power_cut));
}

fn pgbench_through_a_power_cut() {
    let mut site = Site::start(3, Mount::ext4_on, "128MiB", "--durability=always");
    let database = Database { scratch: Scratch::in_memory() };
    fs::set_permissions(database.scratch.path(""), fs::Permissions::from_mode(0o777)).unwrap();
    fs::create_dir(database.scratch.path("mount")).unwrap();
    run("modprobe", &["nbd"]);
    run("nbd-client", &["-unix", &site.cluster.socket(), DEVICE, "-name", "vol0"]);
    run("mkfs.ext4", &["-q", "-b", "4096", "-E", "lazy_journal_init", DEVICE]);
    database.mount();
    database.spawn("initdb --no-sync --no-locale --data-checksums --wal-segsize=1", &[]).succeeds();
    run("sync", &["--file-system", &database.scratch.path("mount")]);
    let server = database.start();
    database.query(TABLES);

    let (script, count) = (database.scratch.write("script", TRANSACTION), gate_or_soak(200, 1000));
    let pgbench = database.spawn(&format!("pgbench -n -c 2 -t {} -f", count / 2), &[&script]);
    database.await_commits(10);
    // A replica that ran on would report its disk's errors, which no host without power does.
    site.cluster.replicas.iter().for_each(Process::freeze);
    site.cut_power_of_replicas(0.5);
    assert!(pgbench.output().lines().all(|line| !line.starts_with("tps")), "it has ended already");
    site.restart_replicas();
    assert_contains(&pgbench.succeeds(), &format!("processed: {count}/{count}"));
    assert!(!["ERROR", "FATAL", "PANIC"].iter().any(|level| server.log().contains(level)));

    database.crash(server);
    database.mount();
    let server = database.start();
    assert_eq!(database.query(AUDIT), format!("{count}|t"));
    snapshot_under_pgbench_and_clone(&site.cluster, &database, server, count);
}

/// `commits` is how many the database has so far.
fn snapshot_under_pgbench_and_clone(
    cluster: &Cluster,
    database: &Database,
    server: Process,
    commits: u64,
) {
    let pgbench = database.spawn("pgbench -n -c 2 -T 3600 -f", &[&database.scratch.path("script")]);
    let before = database.await_commits(commits + 10);
    cluster.command("snapshot create busy").succeeds();
    let after = database.await_commits(0);
    // The original goes on, and overwrites what the snapshot needs.
    database.await_commits(after + 10);
    drop(pgbench);
    database.query("checkpoint");
    database.crash(server);
    run("nbd-client", &["-d", DEVICE]);

    cluster.command("volume create clone --from vol0/busy").succeeds();
    until("the clone", || Client::open(&cluster.socket(), "clone").ok());
    run("nbd-client", &["-unix", &cluster.socket(), DEVICE, "-name", "clone"]);
    database.mount();
    let server = database.start();
    assert_contains(&server.log(), "automatic recovery in progress");
    let audit = database.query(AUDIT);
    let (found, is_balanced) = audit.split_once('|').unwrap();
    // Each of the two clients may have had a commit in the log that did not show yet.
    assert!((before..=after + 2).contains(&found.parse().unwrap()), "{audit}: {before}, {after}");
    assert_eq!(is_balanced, "t");
    let check = "pg_amcheck --install-missing --heapallindexed --progress -d postgres";
    let mut amcheck = database.spawn(check, &[]);
    assert_eq!(amcheck.outcome(), (Some(0), String::new()), "{}", amcheck.log());
    assert_contains(&amcheck.log(), "(100%)");
    database.crash(server);
    run("e2fsck", &["-fn", DEVICE]);
    run("nbd-client", &["-d", DEVICE]);
}
