//! What a benchmark is doing, on stderr: a bar on a terminal, and otherwise a line for each step.

use std::io::{self, Write};
use std::thread::{self, ScopedJoinHandle};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Seldom, since it takes time from the threads that measure.
const REDRAW_EVERY: Duration = Duration::from_millis(250);

pub(crate) fn bar(label: String, length: u64) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{msg} {wide_bar} {percent:>3}%").expect("it is valid");
    let bar = ProgressBar::new(length).with_style(style).with_finish(ProgressFinish::AndClear);
    if bar.is_hidden() {
        _ = writeln!(io::stderr(), "{label}");
    }
    bar.with_message(label)
}

/// Runs each job on a thread of its own. They should take about `expected`.
pub(crate) fn watch<T: Send>(
    label: String,
    expected: Duration,
    jobs: impl IntoIterator<Item = impl FnOnce() -> T + Send>,
) -> Vec<T> {
    let (bar, start) = (bar(label, expected.as_millis() as u64), Instant::now());
    thread::scope(|scope| {
        let threads: Vec<_> = jobs.into_iter().map(|job| scope.spawn(job)).collect();
        while !bar.is_hidden() && !threads.iter().all(ScopedJoinHandle::is_finished) {
            bar.set_position(start.elapsed().as_millis() as u64);
            thread::sleep(REDRAW_EVERY);
        }
        threads.into_iter().map(|thread| thread.join().expect("a panic aborts")).collect()
    })
}
