//! `bench volume`: a load on a volume, through any front end, or on anything else that stores
//! blocks.

mod content;
mod flags;
mod generator;
mod histogram_log;
mod history;
mod passes;
mod queue;
mod results;
mod target;
mod throwaway;

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, ensure};
use tercet_control::config::Size;
use tercet_control::status::ReplicaState;
use tercet_fabric::Address;
use tercet_native::Description;

use crate::flags::{allowed_cpus, check_writable, pin};
use crate::{progress, report};
pub use flags::Flags;
pub(crate) use flags::Load;
use generator::Generator;
use history::WriteHistory;
use results::{Replica, Results, Run, Setup};
use target::{Access, Target};

/// The coarsest that `--verify` keeps track in. It divides each step of a pass.
const UNIT_BYTES_MAX: usize = 1 << 20;

pub fn run(flags: &Flags, print: impl FnOnce(&str)) -> Result<()> {
    flags.common.check()?;
    let loads = flags.loads()?;
    flags.hdr_log.as_deref().map(check_writable).transpose()?;
    if let Some(Access::File(target)) = &flags.connect {
        let identity =
            |path: &Path| path.metadata().ok().map(|status| (status.dev(), status.ino()));
        let mut outputs = flags.hdr_log.iter().chain(&flags.common.output.plot);
        let clash = outputs.find(|path| path.exists() && identity(path) == identity(target));
        ensure!(clash.is_none(), "{} is measured, so no result can go there", target.display());
    }
    let target = Target::open(flags, fills(flags, &loads) || has_writes(&loads))?;
    let results = measure(flags, &loads, &target);
    // An interruption explains whatever failed with it.
    target.check_alive()?;
    let results = results?;
    report::present(&results, &flags.common.output, print)?;
    let Some(path) = &flags.hdr_log else { return Ok(()) };
    histogram_log::write(path, results.runs[0].began, &results.runs)
}

fn fills(flags: &Flags, loads: &[Load]) -> bool {
    let has_reads = loads.iter().any(|load| load.read_percent > 0);
    flags.fill || flags.connect.is_none() || (flags.verify && has_reads)
}

fn has_writes(loads: &[Load]) -> bool {
    loads.iter().any(|load| load.read_percent < 100)
}

fn measure(flags: &Flags, loads: &[Load], target: &Target) -> Result<Results> {
    let unit =
        1 << loads.iter().fold(UNIT_BYTES_MAX, |sizes, load| sizes | load.bs).trailing_zeros();
    let span = span_of(flags, loads, target.size_bytes)? / unit * unit;
    let mut history = flags.verify.then(|| WriteHistory::new(span, unit)).transpose()?;
    let description = target.describe()?;
    let cpu = client_cpu(flags, target, description.as_ref())?;

    let fills = fills(flags, loads);
    if (fills || has_writes(loads)) && !flags.overwrite && !target.is_throwaway() {
        passes::refuse_foreign_data(target)?;
    }
    if fills {
        passes::fill(target, span, history.as_mut())?;
    }
    let mut runs = Vec::new();
    for (number, &load) in (1..).zip(loads) {
        let (warmup, time, before) =
            (flags.common.warmup(), flags.common.time.0, target.describe()?);
        let job = || {
            let mut generator = Generator::new(target, flags, load, span, history.as_mut())?;
            pin(cpu)?;
            if !warmup.is_zero() {
                generator.run(warmup)?;
            }
            generator.run(time)
        };
        let label = format!("run {number} of {}: {}", loads.len(), load.label());
        let tally = progress::watch(label, warmup + time, [job]).remove(0)?;
        // A replica that left and came back has one more disconnection.
        let [before, after] = [before, target.describe()?]
            .map(|relay| relay.map_or_else(Vec::new, |relay| relay.replicas));
        let all_current = before
            .iter()
            .all(|replica| replica.state == ReplicaState::Current && !replica.is_stalled)
            && after == before;
        runs.push(Run::new(load, &tally, all_current));
    }
    history.iter().try_for_each(|history| passes::read_back(target, span, history))?;

    let (name, provider) = match &target.access {
        Access::Native(address) => (address.to_string(), address.provider()),
        Access::Nbd(uri) => (uri.to_string(), "nbd"),
        Access::VhostUser(path) => (format!("vhost-user:{path}"), "vhost-user"),
        Access::File(path) => (path.display().to_string(), "file"),
    };
    let relay = description.as_ref();
    let setup = Setup {
        replicas: relay.map_or_else(Vec::new, Replica::all_of),
        volume: relay.map_or(name, |relay| relay.volume.clone()),
        size_bytes: target.size_bytes,
        span_bytes: span,
        provider,
        client_cpu: cpu,
        client_poll: flags.common.poll_name(),
        relay_cpu: relay.and_then(|relay| relay.cpu),
        poll: relay.map(|relay| relay.poll.clone()),
        durability: relay.map(|relay| relay.durability),
        fua: flags.fua,
        flush_every: flags.flush_every,
        verified: flags.verify,
    };
    Ok(Results::new(setup, runs))
}

fn span_of(flags: &Flags, loads: &[Load], size_bytes: u64) -> Result<u64> {
    let span = flags.span.unwrap_or(Size(size_bytes));
    ensure!(span.0 <= size_bytes, "--span is {span}, but the volume has {}", Size(size_bytes));
    for load in loads {
        let needed = Size((load.bs * if flags.verify { load.depth } else { 1 }) as u64);
        ensure!(
            needed.0 <= span.0,
            "{} needs {needed} of the volume, and has {span}",
            load.label()
        );
    }
    Ok(span.0)
}

/// The first of `--cores`; by default, the first that a relay on this host does not poll on.
fn client_cpu(
    flags: &Flags,
    target: &Target,
    relay: Option<&Description>,
) -> Result<Option<usize>> {
    let taken = relay
        .and_then(|relay| relay.cpu)
        .filter(|_| matches!(target.access, Access::Native(Address::Shm(_))));
    let cpus = flags.common.cpus()?;
    let cpu = cpus.iter().find(|&&cpu| flags.common.cores.is_some() || Some(cpu) != taken).copied();
    let has_one_cpu = target.is_throwaway() && allowed_cpus()?.len() == 1;
    if has_one_cpu || (taken.is_some() && (cpu == taken || cpus == taken.as_slice())) {
        tracing::warn!("the load shares a CPU with the relay's core, so each waits for the other");
    }
    Ok(cpu)
}
