//! What the names of exports and of metadata contexts stand for.

use std::sync::Arc;

use tercet_protocol::{Snapshot, Snapshots};

use super::{Choice, Context};
use crate::{View, split_export_name};

const ALLOCATION: &str = "base:allocation";
const DIRTY_BITMAP: &str = "qemu:dirty-bitmap:";
/// In a listing, each of these asks for all the contexts that start with it.
const WILDCARDS: [&str; 3] = ["base:", "qemu:", DIRTY_BITMAP];

/// The volumes as one client may see them. One that is shut to it does not exist.
pub trait Exports {
    /// What an admitted client holds until its connection is handed over.
    type Reservation;

    fn list(&self) -> Vec<Export>;

    /// The volume of this name, or the one for a client that names none.
    fn find(&self, name: Option<&str>) -> Option<Export>;

    /// Lets the client in, or says why not. A client that only asks about an export gets no call.
    fn admit(&self, choice: &Choice) -> impl Future<Output = Result<Self::Reservation, String>>;
}

/// A volume. Each of its snapshots is an export too.
#[derive(Clone, Debug)]
pub struct Export {
    pub name: String,
    /// This client may not write.
    pub is_read_only: bool,
    /// Only one connection at a time may write.
    pub has_one_writer: bool,
    /// Or why it takes no client at present.
    pub size_bytes: Result<u64, String>,
    pub snapshots: Arc<Snapshots>,
    /// Why the live image takes no client, if there is a reason that the mode does not show.
    pub live_refusal: Option<String>,
}

/// The export that a client has named.
pub(super) struct Named<'a> {
    pub volume: Export,
    snapshot: Option<&'a str>,
}

impl Export {
    /// Its own name, and those of its snapshots' exports.
    pub(super) fn names(&self) -> impl Iterator<Item = String> {
        let snapshots = self.snapshots.list.iter().map(|snapshot| Some(snapshot.name.as_str()));
        [None].into_iter().chain(snapshots).map(|snapshot| self.name_of(snapshot))
    }

    fn name_of(&self, snapshot: Option<&str>) -> String {
        let volume = &self.name;
        snapshot.map_or_else(|| volume.clone(), |snapshot| format!("{volume}/{snapshot}"))
    }
}

impl<'a> Named<'a> {
    /// It need not take clients, and its snapshot need not exist.
    pub(super) fn find(exports: &impl Exports, name: &'a [u8]) -> Result<Self, String> {
        let found = str::from_utf8(name).ok().map(split_export_name).and_then(|(own, snapshot)| {
            Some(Self { volume: exports.find((!name.is_empty()).then_some(own))?, snapshot })
        });
        found.ok_or_else(|| {
            let text = String::from_utf8_lossy(name);
            let shown: String = split_export_name(&text).0.chars().take(128).collect();
            match name {
                [] => "there is no default volume, so name one".into(),
                _ => format!("there is no volume named {shown:?}"),
            }
        })
    }

    /// Its own name, also if the client asked for the default.
    pub(super) fn name(&self) -> String {
        self.volume.name_of(self.snapshot)
    }

    /// What a client would see and its size, or why it takes none.
    pub(super) fn open(&self) -> Result<(View, u64), String> {
        let volume_bytes = self.volume.size_bytes.clone()?;
        let view = View::choose(&self.volume.snapshots, self.snapshot);
        match (view.map_err(|error| error.to_string())?, &self.volume.live_refusal) {
            (View::Live, Some(reason)) => Err(reason.clone()),
            (view, _) => {
                Ok((view.restricted(self.volume.is_read_only), view.size_bytes(volume_bytes)))
            }
        }
    }

    /// The contexts that the queries ask for, each once and with its name.
    pub(super) fn contexts(&self, queries: &[&[u8]], is_listing: bool) -> Vec<(String, Context)> {
        let view = View::choose(&self.volume.snapshots, self.snapshot);
        let bitmap = |Snapshot { name, id, .. }: &Snapshot| {
            let context = Context::ChangesSince(*id);
            let is_offered = view.as_ref().is_ok_and(|&view| context.applies_to(view));
            is_offered.then(|| (format!("{DIRTY_BITMAP}{name}"), context))
        };
        let is_asked = |wanted: &str| queries.contains(&wanted.as_bytes());
        let wildcards: Vec<_> =
            WILDCARDS.into_iter().filter(|start| queries.is_empty() || is_asked(start)).collect();
        let is_listed = |name: &str| wildcards.iter().any(|start| name.starts_with(start));
        std::iter::once((ALLOCATION.into(), Context::Allocation))
            .chain(self.volume.snapshots.list.iter().filter_map(bitmap))
            .filter(|(name, _)| is_asked(name) || (is_listing && is_listed(name)))
            .collect()
    }
}

impl Context {
    /// A snapshot can be compared only with those before it.
    pub(super) fn applies_to(self, view: View) -> bool {
        match self {
            Self::Allocation => true,
            Self::ChangesSince(older) => view.snapshot().is_none_or(|own| older < own),
        }
    }
}
