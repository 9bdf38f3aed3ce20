//! `bench fabric`: bare messages between clients and servers, with no volume behind them.

mod client;
mod echo;
mod handshake;
mod remote;
mod results;
mod server;
mod station;

use anyhow::{Result, ensure};
use clap::{Args, value_parser};
use tercet_control::config::Size;
use tercet_fabric::Address;
use tercet_memory::BUFFER_BYTES_MAX;

use crate::flags::{Common, RUNS_MAX};
use crate::{progress, report};
use client::Measured;
use handshake::{Placement, Plan};
use results::{Party, Results, Run, Setup, client_name, server_name};
use station::Site;

const CLIENTS_MAX: usize = 64;

#[derive(Args, Debug)]
pub struct Flags {
    /// Serve at rdma:HOST:PORT, shm:PATH or tcp:HOST:PORT, until stopped
    #[arg(long, value_name = "ADDR", required_unless_present = "connect")]
    #[arg(conflicts_with_all = ["connect", "from", "clients", "size", "all", "stream", "plot"])]
    listen: Option<Address>,
    /// A server to measure; may be repeated
    #[arg(long, value_name = "ADDR", num_args = 1..)]
    connect: Vec<Address>,
    /// How many clients to run here, each on a thread and with a connection to every server
    #[arg(long, value_name = "N", default_value = "1", value_parser = value_parser!(u8).range(1..=CLIENTS_MAX as i64))]
    clients: u8,
    /// Run none here, and make this listener a client; may be repeated
    #[arg(long, value_name = "ADDR", num_args = 1.., conflicts_with = "clients")]
    from: Vec<Address>,
    /// The payload of each message, up to 128KiB; a list sweeps
    #[arg(long, value_delimiter = ',', default_value = "64")]
    size: Vec<Size>,
    /// Sweep the powers of two from 2 bytes to 128KiB
    #[arg(long, conflicts_with = "size")]
    all: bool,
    /// Send one way, without waiting for each answer, and measure bandwidth
    #[arg(long)]
    stream: bool,
    /// The most unanswered messages of a stream, up to 4096
    #[arg(long, value_name = "N", default_value = "128", requires = "stream")]
    depth: usize,
    #[command(flatten)]
    common: Common,
}

pub fn run(flags: &Flags, print: impl FnOnce(&str)) -> Result<()> {
    let common = &flags.common;
    common.check()?;
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let (control, secret) = (runtime.handle().clone(), common.secret()?);
    let site = Site {
        control,
        secrets: secret.into(),
        encryption: common.encryption,
        settings: common.settings(),
        spin: common.spin(),
        poll: common.poll_name(),
    };
    let mut cpus = common.cpus()?;
    let outcome = match &flags.listen {
        Some(address) => {
            // So that on one host, a server and a client are apart by default.
            if common.cores.is_none() {
                cpus = cpus.split_off(cpus.len() - 1);
            }
            runtime.block_on(server::listen(
                site,
                address,
                [0, 1].map(|index| cpus.get(index).copied()),
                print,
            ))
        }
        None => measure(flags, &site, &cpus)
            .and_then(|results| report::present(&results, &common.output, print)),
    };
    // A name lookup that hangs is not waited for.
    runtime.shutdown_background();
    outcome
}

fn plans(flags: &Flags) -> Result<Vec<Plan>> {
    let sizes: Vec<_> = if flags.all {
        (1..=BUFFER_BYTES_MAX.ilog2()).map(|power| 1 << power).collect()
    } else {
        flags.size.iter().map(|size| size.0 as usize).collect()
    };
    ensure!(sizes.len() <= RUNS_MAX, "a sweep has at most {RUNS_MAX} runs");
    ensure!(flags.from.len() <= CLIENTS_MAX, "there are at most {CLIENTS_MAX} clients");
    let plan = |size| {
        let servers = flags.connect.iter().map(ToString::to_string).collect();
        let (warmup, time) = (flags.common.warmup(), flags.common.time.0);
        let plan =
            Plan { servers, size, stream_depth: flags.stream.then_some(flags.depth), warmup, time };
        plan.check().map(|_| plan)
    };
    sizes.into_iter().map(plan).collect()
}

fn measure(flags: &Flags, site: &Site, cpus: &[usize]) -> Result<Results> {
    let plans = plans(flags)?;
    let count = if flags.from.is_empty() { flags.clients.into() } else { flags.from.len() };
    let be_client = |index: usize, plan: &Plan| -> Result<(Placement, Vec<Measured>)> {
        if let Some(address) = flags.from.get(index) {
            return remote::order(site, address, plan);
        }
        let cpu = cpus.iter().copied().cycle().nth(index);
        Ok((Placement { cpu, poll: site.poll.into() }, client::drive(site, plan, cpu)?))
    };
    let mut providers: Vec<_> = flags.connect.iter().map(Address::provider).collect();
    providers.sort_unstable();
    providers.dedup();
    let mut setup = Setup {
        providers,
        stream_depth: plans[0].stream_depth,
        clients: Vec::new(),
        servers: Vec::new(),
    };
    let mut runs = Vec::new();
    for (number, plan) in (1..).zip(&plans) {
        let label = format!("run {number} of {}: {}", plans.len(), report::size_name(plan.size));
        let jobs = (0..count).map(|index| move || be_client(index, plan));
        let outcomes = progress::watch(label, plan.warmup + plan.time, jobs);
        let (placements, measured): (Vec<_>, Vec<_>) =
            outcomes.into_iter().collect::<Result<_>>()?;
        setup.clients = parties(client_name, &flags.from, placements);
        setup.servers = parties(
            server_name,
            &flags.connect,
            measured[0].iter().map(|pair| pair.server.clone()),
        );
        runs.push(Run::new(plan.size, &measured));
    }
    Ok(Results::new(setup, runs))
}

fn parties(
    name: fn(usize) -> String,
    addresses: &[Address],
    placements: impl IntoIterator<Item = Placement>,
) -> Vec<Party> {
    let party = |(index, placement)| Party {
        name: name(index),
        address: addresses.get(index).map(Address::to_string),
        placement,
    };
    placements.into_iter().enumerate().map(party).collect()
}
