//! Whoever gave a command. A command is never cancelled halfway, but it need not wait for nobody.

use std::cell::{Cell, RefCell};

use anyhow::Result;

use super::Runtime;
use crate::support::refusal::require;

#[derive(Default)]
pub(crate) struct Caller {
    who: String,
    /// Others on the network can read its answer.
    is_overheard: bool,
    progress: RefCell<String>,
    is_gone: Cell<bool>,
}

impl Caller {
    pub(crate) fn new(who: String) -> Self {
        Self { who, ..Self::default() }
    }

    pub(crate) fn overheard(self, is_overheard: bool) -> Self {
        Self { is_overheard, ..self }
    }

    pub(crate) fn who(&self) -> &str {
        &self.who
    }

    pub(crate) fn is_overheard(&self) -> bool {
        self.is_overheard
    }

    pub(crate) fn progress(&self) -> String {
        self.progress.borrow().clone()
    }

    pub(crate) fn show(&self, progress: String) {
        self.progress.replace(progress);
    }

    pub(crate) fn is_gone(&self) -> bool {
        self.is_gone.get()
    }

    pub(crate) fn note_gone(&self) {
        self.is_gone.set(true);
    }

    /// Waits for as long as `awaited` says what for, and shows that to the caller.
    pub(crate) async fn wait(
        &self,
        runtime: &Runtime,
        mut awaited: impl FnMut() -> Option<String>,
    ) -> Result<()> {
        let mut is_done = false;
        let has_ended = || {
            is_done = awaited().map(|text| self.progress.replace(text)).is_none();
            is_done || self.is_gone() || runtime.is_stopping()
        };
        runtime.until(has_ended).await;
        require!(
            is_done,
            Interrupted,
            "the process is stopping; a change that it has begun goes on when it is back"
        );
        Ok(())
    }
}
