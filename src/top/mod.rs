//! `tercet top`.

mod rates;
mod screen;
mod tables;

use std::io::{self, IsTerminal};
use std::mem::ManuallyDrop;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};

use crate::arguments::DEFAULT_DIR;
use rates::Sample;
use screen::Screen;

const INTERVAL: Duration = Duration::from_secs(1);
const PAGE_ROWS: isize = 10;

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// The process's directory
    #[arg(long, default_value = DEFAULT_DIR)]
    dir: PathBuf,
}

enum Input {
    Sample(Result<Sample>),
    Terminal(io::Result<Event>),
    Quit,
}

pub(crate) fn run(Flags { dir }: Flags) -> Result<ExitCode> {
    ensure!(
        io::stdin().is_terminal() && io::stdout().is_terminal(),
        "top needs a terminal; in a script or a pipe, use `tercet status`"
    );
    let (sender, inputs) = mpsc::sync_channel(16);
    let screen = Screen::new(&dir);
    let signals = sender.clone();
    tercet_control::on_stop_signal(move || _ = signals.send(Input::Quit))?;
    // On a thread of its own, so that keys work while the process does not answer.
    feed(&sender, INTERVAL, move || {
        let status = tercet_control::query_status(&dir);
        Input::Sample(status.map(|status| Sample { status, taken: Instant::now() }))
    })?;
    let result = ratatui::try_init().context("setting up the terminal").and_then(|terminal| {
        // Its drop would panic if the terminal has hung up.
        let mut terminal = ManuallyDrop::new(terminal);
        let result =
            feed(&sender, Duration::ZERO, read).and_then(|()| show(&mut terminal, screen, &inputs));
        _ = terminal.show_cursor();
        result
    });
    _ = ratatui::try_restore();
    result.map(|()| ExitCode::SUCCESS)
}

fn feed(
    sender: &SyncSender<Input>,
    pause: Duration,
    next: impl Fn() -> Input + Send + 'static,
) -> Result<()> {
    let sender = sender.clone();
    let work = move || {
        while sender.send(next()).is_ok() {
            thread::sleep(pause);
        }
    };
    thread::Builder::new().spawn(work).map(drop).context("starting a thread")
}

fn read() -> Input {
    match event::read() {
        Ok(Event::Key(KeyEvent { code: KeyCode::Char('q') | KeyCode::Esc, .. }))
        | Ok(Event::Key(KeyEvent {
            code: KeyCode::Char('c'),
            modifiers: KeyModifiers::CONTROL,
            ..
        })) => Input::Quit,
        other => Input::Terminal(other),
    }
}

fn show(
    terminal: &mut DefaultTerminal,
    mut screen: Screen,
    inputs: &Receiver<Input>,
) -> Result<()> {
    loop {
        terminal.draw(|frame| screen.draw(frame)).context("drawing")?;
        match inputs.recv()? {
            Input::Quit => return Ok(()),
            Input::Sample(sample) => screen.update(sample),
            Input::Terminal(event) => {
                match event.context("reading the terminal")?.as_key_event().map(|key| key.code) {
                    Some(KeyCode::Up | KeyCode::Char('k')) => screen.step(-1),
                    Some(KeyCode::Down | KeyCode::Char('j')) => screen.step(1),
                    Some(KeyCode::PageUp) => screen.step(-PAGE_ROWS),
                    Some(KeyCode::PageDown) => screen.step(PAGE_ROWS),
                    Some(KeyCode::Home) => screen.step(isize::MIN),
                    Some(KeyCode::End) => screen.step(isize::MAX),
                    Some(KeyCode::Tab) => screen.switch_list(),
                    Some(KeyCode::Char('l')) => screen.shows_latency ^= true,
                    _ => {}
                }
            }
        }
    }
}
