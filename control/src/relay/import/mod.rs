//! `tercet volume import`. The volume's record has the import from its creation until the volume is
//! whole, and that keeps clients away. So an import that is cut off is never served, and the same
//! command takes it up again.

mod copy;
mod in_place;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tercet_protocol::{Mode, SnapshotChange, VolumeId};

use super::{Relay, Term};
use crate::admin::{ErrorCode, NewVolume, Refusal};
use crate::catalog::{self, VolumeRecord};
use crate::config::{ImageFile, Import, Size, VolumeName};
use crate::runtime::Caller;
use crate::support::off_thread;
use crate::support::refusal::{refusal, require};

/// How long an import waits for this relay to serve the volume.
const TERM_TIMEOUT: Duration = Duration::from_secs(60);

/// The names that this process is importing.
#[derive(Default)]
pub(super) struct Imports(RefCell<BTreeSet<VolumeName>>);

impl Relay {
    pub(crate) async fn import(
        self: &Rc<Self>,
        caller: &Caller,
        file: ImageFile,
        must_copy: bool,
        wanted: NewVolume,
    ) -> Result<String> {
        let name = &wanted.volume;
        let is_new = self.imports.0.borrow_mut().insert(name.clone());
        require!(is_new, Busy, "{name} is being imported already");
        let answer = self.import_once(caller, file, must_copy, &wanted).await;
        self.imports.0.borrow_mut().remove(name);
        answer
    }

    async fn import_once(
        self: &Rc<Self>,
        caller: &Caller,
        file: ImageFile,
        must_copy: bool,
        wanted: &NewVolume,
    ) -> Result<String> {
        let (name, earlier) = (&wanted.volume, self.find(&wanted.volume).ok());
        // A replica reserves the space of a thick copy only while that is blank.
        let must_copy = must_copy || wanted.thick;
        if let Some(record) =
            earlier.as_ref().filter(|record| record.import.is_none() && !must_copy)
            && self.finish_unlinking(record, &file).await
        {
            return Ok(format!(
                "{name} was imported in place already; {} has moved now",
                file.path.display()
            ));
        }
        let (import, objection) = match &earlier {
            Some(record) => (resumed(record, file, must_copy)?, None),
            None => self.begin_import(caller, file, must_copy, wanted).await?,
        };
        let (id, path) = (self.find(name)?.id, import.file.path.display());
        let filled = self.fill(caller, id, &import, earlier.is_none(), wanted).await;
        if let Err(error) = filled {
            // A replica would go on guarding the file, and take the user's own writes for damage.
            let is_undone = import.is_in_place
                && Refusal::of(&error).code != ErrorCode::Interrupted
                && self.find(name).is_ok_and(|it| it.id == id && it.import.is_some())
                && self.delete(name, false, || Ok(())).await.is_ok();
            return Err(error.context(match is_undone || self.label_of(id).is_none() {
                true => format!("{name} is not imported, and {path} is as it was"),
                false => format!(
                    "{name} is not whole, and takes no clients; repeat the command, or delete the \
                     volume, which leaves {path} as it was"
                ),
            }));
        }
        self.record_event(name, "imported", Some(path.to_string()));
        let (size, places) = (Size(import.file.size_bytes), self.describe_places(id));
        Ok(match import.is_in_place {
            true => {
                let fate = self.unlink(name, &import).await;
                format!("imported {name} of {size} in place{places}; {fate}")
            }
            false => {
                let why = objection.map_or_else(String::new, |cause| format!(" ({cause})"));
                format!("imported {name} of {size}{places}, as a copy of {path}{why}")
            }
        })
    }

    /// Creates the volume, with the file as its one member's image if some replica can adopt it.
    /// Also returns why none can, if that was tried.
    async fn begin_import(
        self: &Rc<Self>,
        caller: &Caller,
        file: ImageFile,
        must_copy: bool,
        wanted: &NewVolume,
    ) -> Result<(Import, Option<String>)> {
        let size = Size(file.size_bytes);
        let mut config = wanted.config(size);
        let copies = self.settle_places(&mut config, wanted.copies)?;
        let replicas = config.replicas.iter().map(|address| address.absolute()).collect();
        let mut import = Import { file, is_in_place: false, replicas, copies };
        let mut objection = None;
        if !must_copy {
            match self.find_adopter(&config.name, &import).await {
                Ok(address) => (import.is_in_place, config.replicas) = (true, vec![address]),
                Err(cause) => objection = Some(cause),
            }
        }
        if !import.is_in_place {
            let file = import.file.clone();
            let why = objection.as_ref().map_or_else(String::new, |cause| format!(" ({cause})"));
            off_thread(move || file.open().map(drop)).await.with_context(|| {
                format!("the file has to be copied{why}, by a relay on its host that may read it")
            })?;
        }
        config.prefer = self.own_name().or(config.prefer);
        config.import = Some(import.clone().into());
        let copies = copies.filter(|_| !import.is_in_place);
        self.create(caller, config, size, (copies, wanted.thick)).await?;
        Ok((import, objection))
    }

    /// What etcd calls this relay. An import is done by the relay that was asked, since only that
    /// one is known to have the file, so the volume prefers it meanwhile.
    fn own_name(&self) -> Option<String> {
        self.etcd.as_ref().map(|etcd| etcd.name.clone())
    }

    async fn fill(
        self: &Rc<Self>,
        caller: &Caller,
        id: VolumeId,
        import: &Import,
        is_blank: bool,
        wanted: &NewVolume,
    ) -> Result<()> {
        let term = self.own_term(caller, id).await?;
        term.change_snapshots(SnapshotChange::SetMode(Mode::Receiving { shown: None })).await?;
        match import.is_in_place {
            true => {
                self.add_other_members(caller, &term, import).await?;
                self.check_unchanged(&term, import).await?
            }
            false => copy::run(caller, &term, &import.file, is_blank).await?,
        }
        term.change_snapshots(SnapshotChange::SetMode(Mode::Writable)).await?;
        let finish = |record: &mut VolumeRecord| {
            require!(record.is_active(), NoSuchVolume, "it has been deleted in the meantime");
            record.import = None;
            if record.settings.prefer == self.own_name() {
                record.settings.prefer.clone_from(&wanted.prefer);
            }
            Ok(())
        };
        catalog::update(self, id, finish).await
    }

    async fn own_term(self: &Rc<Self>, caller: &Caller, id: VolumeId) -> Result<Rc<Term>> {
        let prefer_this = |record: &mut VolumeRecord| {
            require!(record.import.is_some(), VolumeExists, "another relay has imported it");
            record.settings.prefer = self.own_name().or(record.settings.prefer.take());
            Ok(())
        };
        catalog::update(self, id, prefer_this).await?;
        let (began, served) = (Instant::now(), || self.term(id).filter(|term| term.is_serving()));
        let awaited = || {
            let is_late = began.elapsed() > TERM_TIMEOUT || self.label_of(id).is_none();
            (served().is_none() && !is_late).then(|| "waiting to serve the volume".into())
        };
        caller.wait(&self.runtime, awaited).await?;
        let term = served().ok_or_else(|| refusal!(NotServing, "this relay does not serve it"))?;
        require!(term.record().import.is_some(), VolumeExists, "another relay has imported it");
        Ok(term)
    }
}

/// The import that a repeated command goes on with.
fn resumed(record: &VolumeRecord, file: ImageFile, must_copy: bool) -> Result<Import> {
    let name = &record.name;
    let begun = (record.import.as_deref())
        .ok_or_else(|| refusal!(VolumeExists, "there is a volume named {name} already"))?;
    require!(record.is_active(), Busy, "{name} is being created; try again");
    let fits = match begun.is_in_place {
        true => !must_copy && begun.file.is_same_file(&file),
        false => begun.file.path == file.path && begun.file.size_bytes == file.size_bytes,
    };
    require!(
        fits,
        VolumeExists,
        "{name} is an unfinished import {}of {} with {}; repeat that, or delete the volume",
        if begun.is_in_place { "in place " } else { "" },
        begun.file.path.display(),
        Size(begun.file.size_bytes)
    );
    require!(
        !begun.is_in_place || begun.file.is_as_old_as(&file),
        Conflict,
        "{} has changed since the import of {name} began; delete that volume, which leaves the file as it is, and import it again",
        file.path.display()
    );
    Ok(Import { file, ..begun.clone() })
}
