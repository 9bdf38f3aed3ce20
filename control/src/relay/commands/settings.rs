//! `tercet volume set`. A setting goes into the volume's record, so it lasts.

use std::rc::Rc;
use std::str::FromStr;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::json;

use crate::admin::SettingsChange;
use crate::catalog::{self, Settings};
use crate::config::{Durability, Span, VolumeName, check_admitted, check_name};
use crate::relay::{Life, Relay, Term, lifecycle};
use crate::runtime::Caller;
use crate::support::list;
use crate::support::refusal::{ErrorCode, refusal, require};

/// How long the command waits for the volume to be served again.
const RESTART_TIMEOUT: Duration = Duration::from_secs(30);

const ACCESS_KEYS: [&str; 5] = ["nvme_hosts", "allow", "private", "read_only", "single_writer"];

/// An empty text stands for none.
fn optional<T: FromStr<Err: ToString>>(key: &str, text: &str) -> Result<Option<T>> {
    let parsed = Some(text).filter(|text| !text.is_empty()).map(str::parse::<T>).transpose();
    parsed.map_err(|cause| refusal!(InvalidArgument, "`{key}`: {}", cause.to_string()))
}

/// Returns the names of the keys that the change has.
fn apply(change: &SettingsChange, settings: &mut Settings) -> Result<Vec<&'static str>> {
    let mut keys = Vec::new();
    macro_rules! set {
        ($($key:ident),+; $($optional:ident),+) => {
            // No key can be added to the settings without a place here.
            let Settings { $($key,)+ $($optional),+ } = settings;
            $(if let Some(value) = &change.$key {
                $key.clone_from(value);
                keys.push(stringify!($key));
            })+
            $(if let Some(text) = &change.$optional {
                *$optional = optional(stringify!($optional), text)?;
                keys.push(stringify!($optional));
            })+
        };
    }
    set!(durability, recovery_grace, repair_rate, scrub_every, snapshot_every, snapshot_keep, nvme_hosts, allow, private, read_only, single_writer; no_quorum_timeout, scrub_rate, prefer, iops, bandwidth);
    let invalid = ErrorCode::InvalidArgument.wrap();
    check_admitted(&settings.nvme_hosts, &settings.allow).map_err(&invalid)?;
    let prefer = change.prefer.iter().filter(|name| !name.is_empty());
    prefer.into_iter().try_for_each(|name| check_name("prefer", name)).map_err(&invalid)?;
    Ok(keys)
}

/// A key that decides access has its new value, so that the record tells opening from shutting.
fn with_value(key: &str, change: &SettingsChange) -> String {
    if ACCESS_KEYS.contains(&key) { format!("{key} = {}", json!(change)[key]) } else { key.into() }
}

/// The settings that a core takes only at the start of a term.
fn fixed(settings: &Settings) -> (Durability, Option<Span>, Span) {
    (settings.durability, settings.no_quorum_timeout, settings.recovery_grace)
}

impl Relay {
    /// `has_clients` tells of clients that the term does not know.
    pub(crate) async fn set(
        self: &Rc<Self>,
        caller: &Caller,
        label: &VolumeName,
        change: &SettingsChange,
        has_clients: impl Fn() -> bool,
    ) -> Result<String> {
        let (id, mut keys) = (self.find(label)?.id, apply(change, &mut Settings::default())?);
        keys.extend(change.copies.map(|_| "copies"));
        require!(!keys.is_empty(), InvalidArgument, "give a setting to change; see --help");
        let is_stricter = |term: &Term| {
            (term.durability(), change.durability) == (Durability::Flush, Some(Durability::Always))
        };
        // Without etcd, nothing else would begin the term again.
        if let Some(term) = self.term(id).filter(|term| is_stricter(term) && self.etcd.is_none()) {
            term.check_serving()?;
        }
        let changes_access = keys.iter().any(|key| ACCESS_KEYS.contains(key));
        if changes_access {
            self.check_list_is_known(id)?;
        }
        let writers = self.term(id).map(|term| term.writers.all()).unwrap_or_default();
        require!(
            change.single_writer != Some(true) || writers.len() <= 1,
            InUse,
            "{label} has {} writers, {}; detach all but one first, or run `tercet client evict`",
            writers.len(),
            list(writers.iter().take(3))
        );
        catalog::update(self, id, |record| {
            require!(record.is_active(), NotServing, "{label} is being created or deleted");
            require!(
                change.private != Some(false) || record.grants.is_empty(),
                InUse,
                "{label} has grants, which keep it shut; revoke them first, or admit more with --allow"
            );
            apply(change, &mut record.settings)?;
            change.copies.map_or(Ok(()), |count| self.set_copies(record, count))
        })
        .await?;
        let mut answer = format!("{label}: set {}", list(&keys));
        self.record_event(label, "set", Some(list(keys.iter().map(|key| with_value(key, change)))));
        if changes_access {
            answer += &self.settle_access(id).await;
        }
        let wanted = fixed(&self.find(label)?.settings);
        let needs_term = change.durability.is_some()
            || change.no_quorum_timeout.is_some()
            || change.recovery_grace.is_some();
        match self.term(id) {
            Some(term) if needs_term && fixed(&term.settings) != wanted => {
                let is_used = has_clients() || !term.clients.statuses().is_empty();
                if is_stricter(&term) || (term.is_serving() && !is_used) {
                    self.restart(caller, &term).await?;
                    answer += if is_used { "; its clients had to connect again" } else { "" };
                } else {
                    answer += "; it goes on with its old durability, no_quorum_timeout and \
                               recovery_grace until it changes hands or its relay restarts, or \
                               until you run this again while it has no clients";
                }
            }
            None if needs_term => answer += "; this holds once a relay next begins to serve it",
            _ => {}
        }
        if let Some(term) = self.term(id).filter(|term| term.is_held()) {
            term.scrub.set_period(term.record().settings.scrub_every);
            term.set_repair_rate(term.record().settings.repair_rate).await?;
            term.apply_caps().await?;
        }
        if let Some(name) = change.prefer.as_ref().filter(|name| !name.is_empty())
            && self.etcd_status().is_some_and(|etcd| !etcd.relays.contains(name))
        {
            answer += &format!("; no relay named {name} is running");
        }
        if change.copies.is_some() {
            self.await_copies(caller, id).await?;
            answer += &format!("; it is{}", self.describe_places(id));
        }
        Ok(answer)
    }

    /// Ends the term, which flushes, and waits for the next.
    async fn restart(self: &Rc<Self>, caller: &Caller, term: &Term) -> Result<()> {
        lifecycle::end(self, term).await;
        let (name, began) = (term.name(), Instant::now());
        let is_over = term.life.get() == Life::Over && !self.runtime.is_stopping();
        require!(
            is_over,
            Interrupted,
            "the process is stopping; the setting holds when it is back"
        );
        if self.etcd.is_none() && self.label_of(term.id).is_some() {
            lifecycle::begin(self, term.id, false).await?;
        }
        let is_served = || {
            self.term(term.id).is_some_and(|next| next.has_started())
                || self.etcd.as_ref().is_some_and(|etcd| etcd.server_of(term.id).is_some())
        };
        let awaited = || {
            (!is_served() && began.elapsed() < RESTART_TIMEOUT)
                .then(|| format!("{name} begins to serve again"))
        };
        caller.wait(&self.runtime, awaited).await?;
        require!(
            is_served(),
            NotServing,
            "{name} has the setting, and is not served yet; see `tercet status`"
        );
        Ok(())
    }
}
