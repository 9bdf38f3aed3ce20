//! `tercet top`.

mod keys;
mod rates;
mod screen;
mod tables;

use std::io::{self, IsTerminal};
use std::mem::ManuallyDrop;
use std::process::ExitCode;
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event};
use tercet_control::status::Query;

use crate::admin::Endpoint;
use crate::status::Filter;
use rates::Sample;
use screen::Screen;

const INTERVAL: Duration = Duration::from_secs(1);
/// The worst and busiest volumes are fetched. A filter reaches the others.
const VOLUMES_MAX: u16 = 1024;

#[derive(clap::Args)]
pub(crate) struct Flags {
    #[command(flatten)]
    endpoint: Endpoint,
    #[command(flatten)]
    filter: Filter,
}

enum Input {
    Sample(Box<Result<Sample>>),
    Terminal(io::Result<Event>),
    Quit,
}

pub(crate) fn run(Flags { endpoint, filter }: Flags) -> Result<ExitCode> {
    ensure!(
        io::stdin().is_terminal() && io::stdout().is_terminal(),
        "top needs a terminal; in a script or a pipe, use `tercet status`"
    );
    // What is wrong with the secret's file is said before the screen is taken.
    endpoint.client()?;
    let ((sender, inputs), (queries, wanted)) = (mpsc::sync_channel(16), mpsc::channel());
    let mut query = Query { limit: Some(VOLUMES_MAX), ..filter.into() };
    let screen = Screen::new(&endpoint.name(), query.clone());
    let signals = sender.clone();
    tercet_control::on_stop_signal(move || _ = signals.send(Input::Quit))?;
    // On a thread of its own, so that keys work while the process does not answer.
    let mut pause = Duration::ZERO;
    feed(&sender, move || {
        let changed = wanted.recv_timeout(std::mem::replace(&mut pause, INTERVAL));
        changed.into_iter().chain(wanted.try_iter()).for_each(|latest| query = latest);
        let status = endpoint.status(query.clone());
        Input::Sample(Box::new(status.map(|status| Sample { status, taken: Instant::now() })))
    })?;
    let result = ratatui::try_init().context("setting up the terminal").and_then(|terminal| {
        // Its drop would panic if the terminal has hung up.
        let mut terminal = ManuallyDrop::new(terminal);
        let result = feed(&sender, || Input::Terminal(event::read()))
            .and_then(|()| show(&mut terminal, screen, &inputs, &queries));
        _ = terminal.show_cursor();
        result
    });
    _ = ratatui::try_restore();
    result.map(|()| ExitCode::SUCCESS)
}

fn feed(
    sender: &SyncSender<Input>,
    mut next: impl FnMut() -> Input + Send + 'static,
) -> Result<()> {
    let sender = sender.clone();
    let work = move || while sender.send(next()).is_ok() {};
    thread::Builder::new().spawn(work).map(drop).context("starting a thread")
}

fn show(
    terminal: &mut DefaultTerminal,
    mut screen: Screen,
    inputs: &Receiver<Input>,
    queries: &Sender<Query>,
) -> Result<()> {
    loop {
        terminal.draw(|frame| screen.draw(frame)).context("drawing")?;
        match inputs.recv()? {
            Input::Quit => return Ok(()),
            Input::Sample(sample) => screen.update(*sample),
            Input::Terminal(event) => {
                let key = event.context("reading the terminal")?.as_key_event();
                let before = screen.query.clone();
                if key.is_some_and(|key| keys::press(&mut screen, key).is_break()) {
                    return Ok(());
                }
                if screen.query != before {
                    _ = queries.send(screen.query.clone());
                }
            }
        }
    }
}
