//! Writes a file into a volume that is receiving. Holes and blocks of zeros are left out.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use rustix::fs::SeekFrom;
use rustix::io::Errno;
use tercet_protocol::{BLOCK_BYTES, CHUNK_BYTES, REGION_BYTES};

use crate::config::{ImageFile, Size};
use crate::relay::Term;
use crate::relay::clients::{OwnIo, OwnIoError};
use crate::runtime::Caller;
use crate::support::off_thread;
use crate::support::refusal::{ErrorCode, require};

const BATCH_BYTES: u64 = 4 << 20;

/// A part of the file, from the start of a chunk.
struct Batch {
    offset: u64,
    bytes: Vec<u8>,
    /// The runs of `bytes` that are not zeros. None crosses the end of a chunk.
    runs: Vec<Range<usize>>,
}

/// Unless the volume `is_blank`, it is first cleared of what an earlier attempt has written.
pub(super) async fn run(
    caller: &Caller,
    term: &Rc<Term>,
    image: &ImageFile,
    is_blank: bool,
) -> Result<()> {
    let open = |image: ImageFile| off_thread(move || image.open());
    let (file, size_bytes) = (Arc::new(open(image.clone()).await?), image.size_bytes);
    let io = term.open_io().await?;
    let show = |verb: &str, offset: u64| {
        caller.show(format!("{verb}: {} of {}", Size(offset), Size(size_bytes)));
        let is_wanted = !caller.is_gone() && !term.runtime.is_stopping();
        require!(is_wanted, Interrupted, "the command or the relay was stopped");
        Ok(())
    };
    let regions = (0..size_bytes).step_by(REGION_BYTES as usize).filter(|_| !is_blank);
    let clear = async |offset: u64| {
        show("clearing the earlier attempt", offset)?;
        io.zero(offset, (size_bytes - offset).min(REGION_BYTES.into()) as u32).await.map_err(failed)
    };
    stream::iter(regions).map(Ok).try_for_each_concurrent(OwnIo::DEPTH, clear).await?;

    let read = async |offset| {
        let file = file.clone();
        let batch = off_thread(move || read_batch(&file, offset..size_bytes)).await;
        batch.with_context(|| format!("reading {}", image.path.display()))
    };
    let mut next = read(0).await?;
    while let Some(Batch { offset, bytes, runs }) = next {
        show("copying", offset)?;
        let write = async |run: Range<usize>| {
            io.write(offset + run.start as u64, &bytes[run]).await.map_err(failed)
        };
        let writes = stream::iter(runs).map(Ok).try_for_each_concurrent(OwnIo::DEPTH, write);
        ((), next) = tokio::try_join!(writes, read(offset + bytes.len() as u64))?;
    }
    io.flush().await.map_err(failed)?;
    // A file that was written to meanwhile has given a copy of no one moment. A device is open to
    // only one at a time.
    off_thread(move || drop(file)).await;
    open(image.clone()).await.map(drop)
}

fn failed(error: OwnIoError) -> anyhow::Error {
    let code = if error == OwnIoError::Closed { ErrorCode::Interrupted } else { ErrorCode::Other };
    code.with(format!("writing to the volume: {error}"))
}

/// The first batch of the range that may have data.
fn read_batch(file: &File, range: Range<u64>) -> io::Result<Option<Batch>> {
    let data = match rustix::fs::seek(file, SeekFrom::Data(range.start)) {
        Ok(data) => data,
        Err(Errno::NXIO) => return Ok(None),
        // A block device knows nothing of holes.
        Err(Errno::INVAL) => range.start,
        Err(cause) => return Err(cause.into()),
    };
    if data >= range.end {
        return Ok(None);
    }
    let offset = data - data % u64::from(CHUNK_BYTES);
    let hole = rustix::fs::seek(file, SeekFrom::Hole(data)).unwrap_or(range.end).max(data + 1);
    let end = hole.next_multiple_of(CHUNK_BYTES.into()).min(offset + BATCH_BYTES).min(range.end);
    let mut bytes = vec![0; (end - offset) as usize];
    file.read_exact_at(&mut bytes, offset)?;
    Ok(Some(Batch { offset, runs: runs_of_data(&bytes), bytes }))
}

fn runs_of_data(bytes: &[u8]) -> Vec<Range<usize>> {
    const ZEROS: [u8; BLOCK_BYTES as usize] = [0; _];
    let mut runs = Vec::<Range<usize>>::new();
    for (block, start) in bytes.chunks(ZEROS.len()).zip((0usize..).step_by(ZEROS.len())) {
        match runs.last_mut() {
            _ if *block == ZEROS[..block.len()] => {}
            Some(run) if run.end == start && !start.is_multiple_of(CHUNK_BYTES as usize) => {
                run.end += block.len();
            }
            _ => runs.push(start..start + block.len()),
        }
    }
    runs
}
