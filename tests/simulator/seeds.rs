//! Runs a range of seeds, and reports the paths that they reached.

use std::io::Write;
use std::ops::Range;
use std::panic::catch_unwind;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::chaos::Chaos;
use crate::context::{Context, Paths};

const DEFAULT_SEEDS: Range<u64> = 0..4000;

/// A run of the default number of seeds, or more, must reach each.
const REQUIRED_PATHS: [&str; 75] = [
    "recovery from an intact majority",
    "recovery from all members",
    "recovery by durability = always",
    "recovery by the run that served last",
    "recovery after the grace",
    "recovery by an operator",
    "writes were sent again in a new epoch",
    "a loss was reported",
    "clients were closed for another relay's epoch",
    "a relay was fenced",
    "a request timed out",
    "a repair found equal stamps",
    "a repair found equal hashes",
    "a repair copied",
    "a repair took checksums",
    "a silent replica was dropped",
    "a slow replica was dropped",
    "a stalled replica got a backlog",
    "a hung disk was dropped",
    "a full disk was dropped",
    "a failed disk was dropped",
    "a replica had promised another run",
    "a disk with an unwritable sector was dropped",
    "a non-member was turned away",
    "a corrupt message was caught",
    "a sync failed",
    "a sync failed as its process was killed",
    "a start failed",
    "a metadata page was damaged",
    "a replica stopped cleanly",
    "a member was added",
    "a member was removed",
    "a change of members was cut short",
    "a majority served while a member stayed sick",
    "a majority came back from a power loss without a sick member",
    "a read was judged",
    "a map was judged",
    "a relay served a larger size",
    "a replica had no room to grow",
    "a verification ended",
    "a write was lost",
    "a write went astray",
    "a write of checksums was lost",
    "a page of checksums was damaged",
    "a read gave an I/O error",
    "a bad block was mended",
    "a bad block was left",
    "a block had no good copy",
    "a read failed for a bad block",
    "a replica had gone back in time",
    "a write waited for space",
    "a write found no space",
    "a record was written",
    "a record failed",
    "a write was replayed",
    "a log was replayed after a disk error",
    "a snapshot was taken",
    "a snapshot was deleted",
    "an access list was stored",
    "a preempted host tried to write",
    "a comparison failed",
    "a compare-and-write was judged",
    "a rollback began",
    "a change of snapshots was cut short",
    "a snapshot was read",
    "a snapshot was mapped",
    "two snapshots were compared",
    "a read of a snapshot failed for a bad block",
    "a snapshot went while it was being read",
    "a snapshot was judged on each member",
    "a write was refused during a rollback",
    "a kept block was damaged",
    "a kept block's space was freed",
    "a map of kept blocks was damaged",
    "a map of kept blocks was written anew",
];

fn run(seed: u64, is_tracing: bool) -> (Paths, u64) {
    let context = Context::new(seed, is_tracing);
    let mut chaos = Chaos::new(context.clone());
    chaos.run();
    chaos.world.finish();
    (context.paths.take(), context.now().0)
}

/// `SEEDS` is one number, which is traced, or `FIRST..END`.
fn chosen_seeds() -> Range<u64> {
    let Ok(text) = std::env::var("SEEDS") else { return DEFAULT_SEEDS };
    let number = |text: &str| text.parse::<u64>().expect("SEEDS is N or FIRST..END");
    match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    }
}

#[test]
fn every_seed_keeps_the_promises() {
    let seeds = chosen_seeds();
    let (next, count) = (AtomicU64::new(seeds.start), seeds.end - seeds.start);
    let work = || {
        let mut paths = Vec::new();
        while let Some(seed) = Some(next.fetch_add(1, Relaxed)).filter(|seed| seeds.contains(seed))
        {
            let Ok((reached, _)) = catch_unwind(|| run(seed, count == 1)) else {
                next.store(seeds.end, Relaxed);
                return Err(seed);
            };
            paths.extend(reached);
        }
        Ok(paths)
    };
    let results: Vec<_> = std::thread::scope(|scope| {
        let threads = 0..std::thread::available_parallelism().map_or(1, usize::from);
        let threads: Vec<_> = threads.map(|_| scope.spawn(work)).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    if let Some(seed) = results.iter().filter_map(|result| result.as_ref().err()).min() {
        panic!(
            "seed {seed} failed; replay it with\n  SEEDS={seed} cargo test -p tercet-simulator every_seed"
        );
    }

    let mut paths = Paths::from_iter(REQUIRED_PATHS.map(|path| (path, 0)));
    for (path, times) in results.into_iter().flatten().flatten() {
        *paths.entry(path).or_default() += times;
    }
    let report: String =
        paths.iter().map(|(path, times)| format!("{times:>10}  {path}\n")).collect();
    // Past the harness, which hides what a passing test prints.
    _ = write!(std::io::stderr(), "\n{count} seeds reached:\n{report}");
    let is_enough = count >= DEFAULT_SEEDS.end;
    assert!(!is_enough || paths.values().all(|&times| times > 0), "a path was never reached");
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..20 {
        assert_eq!(run(seed, false), run(seed, false));
    }
}
