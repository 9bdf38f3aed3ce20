//! The event log on disk: pairs of files, each a header and then a line of JSON for each entry. When
//! the newer of a pair is full it replaces the older. Everything here blocks.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::iter::from_fn;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::TimedEntry;

/// The newer file, and the older one.
type Pair = [&'static str; 2];

const CHANGES: Pair = ["events.jsonl", "events.old.jsonl"];
/// Anybody on the network can cause a refusal, and must not be able to push the changes out.
const LOGINS: Pair = ["logins.jsonl", "logins.old.jsonl"];
const HEADER: &[u8] = b"{\"format\":\"tercet-events\",\"version\":1}\n";
/// The entry that fills a file may end beyond this.
const FULL_BYTES: u64 = 4 << 20;

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct History {
    /// The oldest first.
    pub entries: Vec<TimedEntry>,
    pub damaged_lines: usize,
}

/// Works whether or not a process is running in the directory.
pub fn read(dir: &Path) -> Result<History> {
    read_if_any(dir)?.with_context(|| {
        format!(
            "there are no events in {}; give the --dir of a process that has run",
            dir.display()
        )
    })
}

/// `None` if no event has been written in the directory.
pub(crate) fn read_if_any(dir: &Path) -> Result<Option<History>> {
    let (changes, logins) = match (read_pair(dir, CHANGES)?, read_pair(dir, LOGINS)?) {
        (Some(changes), Some(logins)) => (changes, logins),
        (changes, logins) => return Ok(changes.or(logins)),
    };
    // Each pair keeps its order, even where the clock has gone back.
    let (mut entries, mut rest) = (Vec::new(), logins.entries.into_iter().peekable());
    for change in changes.entries {
        entries.extend(from_fn(|| rest.next_if(|login| login.time_unix_ms < change.time_unix_ms)));
        entries.push(change);
    }
    entries.extend(rest);
    Ok(Some(History { entries, damaged_lines: changes.damaged_lines + logins.damaged_lines }))
}

fn read_pair(dir: &Path, [newer, older]: Pair) -> Result<Option<History>> {
    // In this order, a rotation between the two shows as one file under both names.
    let newer = open(&dir.join(newer), false)?;
    let mut files: Vec<_> = open(&dir.join(older), false)?.into_iter().chain(newer).collect();
    files.dedup_by_key(|file| file.metadata().map(|found| found.ino()).ok());
    let mut history = History::default();
    for file in &files {
        let lines = whole_lines(file).with_context(|| format!("events in {}", dir.display()))?;
        for line in lines.split_inclusive(|&byte| byte == b'\n').skip(1) {
            match serde_json::from_slice(line) {
                Ok(entry) => history.entries.push(entry),
                Err(_) => history.damaged_lines += 1,
            }
        }
    }
    Ok((!files.is_empty()).then_some(history))
}

/// Takes out of `pending` what it has written, which may not be all even without an error.
pub(super) fn append(dir: &Path, pending: &mut VecDeque<TimedEntry>) -> Result<()> {
    let pair_of = |timed: &TimedEntry| if timed.entry.is_about_login() { LOGINS } else { CHANGES };
    pending.make_contiguous().sort_by_key(|timed| timed.entry.is_about_login());
    let pair = pending.front().map_or(CHANGES, pair_of);
    let [newer, older] = pair.map(|name| dir.join(name));
    let mut file = open(&newer, true)?;
    if file.as_ref().map(File::metadata).transpose()?.is_some_and(|found| found.len() >= FULL_BYTES)
    {
        // Only a event log may be replaced.
        open(&older, false)?;
        fs::rename(&newer, &older).with_context(|| older.display().to_string())?;
        file = None;
    }
    let fill = || -> Result<()> {
        let mut file = file.map_or_else(|| create(dir, &newer), Ok)?;
        let mut length = mend(&file)?;
        while let Some(entry) =
            pending.front().filter(|next| length < FULL_BYTES && pair_of(next) == pair)
        {
            let line = serde_json::to_string(entry)? + "\n";
            file.write_all(line.as_bytes())?;
            length += line.len() as u64;
            pending.pop_front();
        }
        Ok(file.sync_data()?)
    };
    fill().with_context(|| newer.display().to_string())
}

/// `None` if there is no such file, and an error if it is not a event log of this version.
fn open(path: &Path, to_append: bool) -> Result<Option<File>> {
    const FOREIGN: &str = "it is no event log that this version of tercet knows; move it away";
    let open = || {
        match fs::symlink_metadata(path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
            // Opening a pipe would block, and a link leads to somebody else's file.
            found => ensure!(found?.is_file(), FOREIGN),
        }
        let file = match File::options().read(true).append(to_append).open(path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
            opened => opened?,
        };
        let mut start = [0; HEADER.len()];
        let length = file.read_at(&mut start, 0)?;
        // A crash or a full disk may have cut the header short.
        ensure!(HEADER.starts_with(&start[..length]), FOREIGN);
        Ok(Some(file))
    };
    open().with_context(|| path.display().to_string())
}

fn create(dir: &Path, path: &Path) -> Result<File> {
    let file = File::options().read(true).append(true).create_new(true).mode(0o600).open(path)?;
    File::open(dir)?.sync_all()?;
    Ok(file)
}

/// Cuts off a torn last line, and sees to the header. Returns the new length.
fn mend(mut file: &File) -> Result<u64> {
    let (mut length, mut last) = (file.metadata()?.len(), [0]);
    if length > 0 && (file.read_at(&mut last, length - 1)?, last) != (1, *b"\n") {
        length = whole_lines(file)?.len() as u64;
        file.set_len(length)?;
    }
    if length == 0 {
        file.write_all(HEADER)?;
        length = HEADER.len() as u64;
    }
    Ok(length)
}

/// Reads a file that has just been opened, up to the end of its last whole line.
fn whole_lines(file: &File) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(2 * FULL_BYTES).read_to_end(&mut bytes)?;
    bytes.truncate(bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1));
    Ok(bytes)
}
