//! A client on another host: its order goes out, and its results come back as JSON in pieces.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use tercet_fabric::{Address, Endpoint, Error, Header, Poller};
use tercet_memory::{Pool, SMALL_BUFFER_BYTES};

use super::client::Measured;
use super::handshake::{PeerRole, Placement, Plan};
use super::station::{Site, Station, sleep_unless};

/// For connecting to every server, and for the results' way back.
const WAIT_TIMEOUT: Duration = Duration::from_secs(60);
const RESULTS_BYTES_MAX: usize = 16 << 20;
const NO_HEADER: Header = [0; _];

type Results = Result<Vec<Measured>, String>;

/// Sleeps between steps, until one says that it was the last.
fn converse(
    poller: &mut Poller,
    timeout: Duration,
    mut step: impl FnMut() -> Result<Step>,
) -> Result<()> {
    let deadline = Instant::now() + timeout;
    let mut turn = |poller: &mut Poller| {
        let found = poller.poll();
        step().map(|step| if found && step == Step::Idle { Step::Worked } else { step })
    };
    loop {
        ensure!(Instant::now() < deadline, "it has not answered in time");
        let mut outcome = turn(poller);
        if matches!(outcome, Ok(Step::Idle)) {
            sleep_unless(poller, |poller| {
                outcome = turn(poller);
                !matches!(outcome, Ok(Step::Idle))
            });
        }
        if outcome? == Step::Last {
            return Ok(());
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    Idle,
    Worked,
    Last,
}

pub(super) fn order(
    site: &Site,
    client: &Address,
    plan: &Plan,
) -> Result<(Placement, Vec<Measured>)> {
    let mut station = Station::new(site)?;
    let (mut endpoint, placement) = station.connect(site, client, PeerRole::Drive(plan.clone()))?;
    let mut json = Vec::new();
    let collect = || {
        let message = endpoint.receive()?;
        let has_flushed = endpoint.flush()?;
        let Some(message) = message else {
            return Ok(if has_flushed { Step::Worked } else { Step::Idle });
        };
        let Some(piece) = message.payload else { return Ok(Step::Last) };
        json.extend_from_slice(&piece);
        ensure!(json.len() <= RESULTS_BYTES_MAX, "its results are too long");
        Ok(Step::Worked)
    };
    let collected = converse(&mut station.poller, plan.warmup + plan.time + WAIT_TIMEOUT, collect);
    let results = collected.and_then(|()| {
        let results = serde_json::from_slice::<Results>(&json)?.map_err(|error| anyhow!(error))?;
        ensure!(results.len() == plan.servers.len(), "its results are for other servers");
        Ok(results)
    });
    Ok((placement, results.with_context(|| format!("the client at {client}"))?))
}

/// An empty message ends them. Whoever ordered them hangs up then.
pub(super) fn deliver(
    poller: &mut Poller,
    pool: &Pool,
    mut endpoint: Endpoint,
    results: &Results,
) -> Result<()> {
    let json = serde_json::to_vec(results)?;
    let mut pieces = json.chunks(SMALL_BUFFER_BYTES).chain([&[][..]]).peekable();
    converse(poller, WAIT_TIMEOUT, || {
        match endpoint.receive() {
            Err(Error::Closed) => return Ok(Step::Last),
            other => other?,
        };
        let send = |piece: &&[u8]| {
            pool.copy_of(piece).is_some_and(|piece| endpoint.send(&NO_HEADER, Some(&piece)))
        };
        let has_sent = pieces.next_if(send).is_some();
        Ok(if endpoint.flush()? || has_sent { Step::Worked } else { Step::Idle })
    })
}
