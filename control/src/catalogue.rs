//! Which volumes there are: those of the config, the ledger and etcd together.

use std::collections::BTreeSet;
use std::rc::Rc;

use anyhow::{Result, anyhow};

use crate::config::{VolumeConfig, VolumeName};
use crate::failover;
use crate::known::Known;
use crate::node::Node;
use crate::volume::{Life, Volume};

/// How much a change needs etcd, where there is one.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Publish {
    /// No relay may go on without knowing of it, and only the elected one may make it.
    First,
    /// The same, for a volume that no relay has.
    Unowned,
    /// Another relay would find out by itself.
    Later,
}

impl Node {
    pub(crate) fn configured(&self, name: &VolumeName) -> Option<&VolumeConfig> {
        self.config.volumes.iter().find(|volume| volume.name == *name)
    }

    fn look<T>(&self, name: &VolumeName, look: impl FnOnce(Option<&Known>) -> T) -> T {
        let board = self.failover.board.borrow();
        self.ledger.look(name, |own| {
            look(own.into_iter().chain(board.volumes.get(name)).max_by_key(|known| known.version))
        })
    }

    /// The newer of the ledger's and etcd's.
    pub(crate) fn known(&self, name: &VolumeName) -> Known {
        self.look(name, |known| known.cloned().unwrap_or_default())
    }

    /// The config's first, and in its order. Deleted ones too.
    pub(crate) fn all_names(&self) -> Vec<VolumeName> {
        let mut others: BTreeSet<_> = self.ledger.names().into_iter().collect();
        others.extend(self.failover.board.borrow().volumes.keys().cloned());
        let configured = self.config.volumes.iter().map(|volume| volume.name.clone());
        let mut names: Vec<_> = configured.inspect(|name| _ = others.remove(name)).collect();
        names.extend(others.into_iter().filter(|name| self.is_stored(name)));
        names
    }

    /// Without etcd, a volume that has left the config is no longer served.
    fn is_stored(&self, name: &VolumeName) -> bool {
        let counts =
            |known: &Known| known.is_commanded || (self.has_etcd() && known.settings.is_some());
        self.look(name, |known| known.is_some_and(counts))
    }

    fn is_deleted(&self, name: &VolumeName) -> bool {
        self.look(name, |known| known.is_some_and(|known| known.deleted.is_some()))
    }

    /// Whether it is among the [`names`](Self::names).
    pub(crate) fn has_name(&self, name: &VolumeName) -> bool {
        (self.configured(name).is_some() || self.is_stored(name)) && !self.is_deleted(name)
    }

    /// Those that this relay serves or stands by for.
    pub(crate) fn names(&self) -> Vec<VolumeName> {
        let mut names = self.all_names();
        names.retain(|name| !self.is_deleted(name));
        names
    }

    /// Until it holds for all of [`names`](Self::names) at once.
    pub(crate) async fn until_each_volume(&self, holds: impl Fn(&VolumeName) -> bool) {
        // One at a time, so that a change does not cost a look at them all.
        loop {
            let awaited: Vec<_> = self.names().into_iter().filter(|name| !holds(name)).collect();
            if awaited.is_empty() {
                return;
            }
            for name in &awaited {
                self.until(|| holds(name) || !self.has_name(name)).await;
            }
        }
    }

    /// For a client that names none. It never moves on to another volume when that one is deleted.
    pub(crate) fn default_volume(&self) -> Option<&VolumeName> {
        self.config.volumes.first().map(|volume| &volume.name)
    }

    /// The volume if it may get new clients, and otherwise why not.
    pub(crate) fn open_volume(&self, name: &VolumeName) -> Result<Rc<Volume>, String> {
        self.volume(name).filter(|volume| volume.life.get() <= Life::OnCore).ok_or_else(|| {
            if self.known(name).deleted.is_some() {
                "it has been deleted".into()
            } else {
                failover::why_standby(self, name)
            }
        })
    }

    /// The same, for a command.
    pub(crate) fn served_volume(&self, name: &VolumeName) -> Result<Rc<Volume>> {
        self.open_volume(name)
            .map_err(|reason| anyhow!("{name} is not this relay's to change: {reason}"))
    }

    /// If etcd fails, nothing has changed here, though it may have there.
    pub(crate) async fn remember(
        &self,
        name: &VolumeName,
        mut known: Known,
        publish: Publish,
    ) -> Result<()> {
        if !self.has_etcd() {
            known.version = known.version.max(Known::VERSION_WITHOUT_ETCD);
        } else if publish != Publish::Later {
            failover::publish(self, name, &mut known, publish == Publish::First).await?;
        }
        self.ledger.set(name, known);
        match self.volume(name) {
            Some(volume) => self.announce_change_of(&volume),
            None => self.announce_change(),
        }
        self.ledger.save().await
    }
}
