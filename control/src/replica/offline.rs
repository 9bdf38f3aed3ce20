//! A stopped replica's files: what they say, and recovery from them alone.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use tercet_protocol::{Durability, MEMBERS_MAX, RelayName, ReplicaId, VolumeId};
pub use tercet_store::ReplayOutcome;
use tercet_store::{Directory, Examined, examine, is_in_use, volumes_in};

use crate::config::VolumeName;
use crate::support::random_id;

#[derive(Debug, Serialize)]
pub struct Inspection {
    pub volumes: Vec<Comparison>,
}

/// The copies that go by one name.
#[derive(Debug, Serialize)]
pub struct Comparison {
    pub name: VolumeName,
    /// The `dir` of the copy that a recovery would start from.
    pub newest: Option<String>,
    pub warnings: Vec<String>,
    pub copies: Vec<Found>,
}

#[derive(Debug, Serialize)]
pub struct Found {
    pub dir: String,
    pub running: bool,
    /// Why the replica would not start. There is no `state` then.
    pub damage: Option<String>,
    #[serde(flatten)]
    pub state: Option<State>,
}

#[derive(Clone, Debug, Serialize)]
pub struct State {
    pub volume_id: VolumeId,
    pub replica_id: ReplicaId,
    pub size_bytes: u64,
    pub device: Option<String>,
    pub rank: Rank,
    /// Writes up to here are on its disk, whatever has happened to the power.
    pub durable_rank: Rank,
    pub promise: Promise,
    pub members: Vec<ReplicaId>,
    pub durability: Durability,
    pub intact: bool,
    pub mixed: bool,
    pub dirty_bytes: u64,
    /// What its image may lack until its log is replayed.
    pub writes_to_replay: u64,
    /// The writes beyond its rank that it may have confirmed, and then lost with its log.
    pub lost_votes: u32,
    /// Whether some of the copy's data has no checksums yet.
    pub unsummed: bool,
    /// Something other than the replica may have written to its image.
    pub changed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Rank {
    pub epoch: u64,
    pub seq: u64,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Promise {
    pub epoch: u64,
    pub relay: RelayName,
}

impl std::fmt::Display for Rank {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "write {} of epoch {}", self.seq, self.epoch)
    }
}

impl State {
    fn of(examined: Examined) -> Self {
        let Examined { record, standing, dirty_bytes, device, is_unsummed, is_changed, .. } =
            examined;
        let [rank, durable_rank] =
            [standing.rank, record.rank].map(|rank| Rank { epoch: rank.epoch.0, seq: rank.seq.0 });
        Self {
            volume_id: record.volume,
            replica_id: record.replica,
            size_bytes: record.geometry.size_bytes,
            device: device.map(|path| path.display().to_string()),
            rank,
            durable_rank,
            promise: Promise { epoch: record.promise.epoch.0, relay: record.promise.name },
            members: record.members.to_vec(),
            durability: record.durability,
            intact: standing.intact,
            mixed: record.mixed.is_some(),
            dirty_bytes,
            writes_to_replay: examined.writes_to_replay,
            lost_votes: examined.lost_votes,
            unsummed: is_unsummed,
            changed: is_changed,
        }
    }

    pub fn is_member(&self) -> bool {
        self.members.contains(&self.replica_id)
    }

    /// Whether this copy is its volume's only member, which leaves nothing for a recovery to do.
    pub fn is_only_member(&self) -> bool {
        self.members == [self.replica_id] && !self.mixed
    }
}

impl Comparison {
    /// No copy is damaged, and all are of one volume.
    pub fn is_sound(&self) -> bool {
        self.copies.iter().all(|copy| copy.damage.is_none()) && !self.has_several_volumes()
    }

    fn states(&self) -> impl DoubleEndedIterator<Item = (&str, &State)> {
        self.copies.iter().filter_map(|copy| Some((copy.dir.as_str(), copy.state.as_ref()?)))
    }

    fn has_several_volumes(&self) -> bool {
        self.states().map(|(_, state)| state.volume_id.0).collect::<BTreeSet<_>>().len() > 1
    }

    fn of(name: VolumeName, dirs: &[PathBuf]) -> Result<Self> {
        let mut all = Self { name, newest: None, warnings: Vec::new(), copies: Vec::new() };
        for path in dirs {
            let (dir, running) = (path.display().to_string(), is_in_use(path)?);
            let Some(examined) = examine(path, all.name.as_str()).transpose() else {
                all.warnings.push(format!("{dir} holds no copy"));
                continue;
            };
            let damage = examined.as_ref().err().map(ToString::to_string);
            if damage.is_some() {
                all.warnings.push(format!("{dir} is damaged, and is left out of the comparison"));
            }
            if running {
                all.warnings.push(format!(
                    "a process is running in {dir}, so that copy may be changing; stop it first"
                ));
            }
            all.copies.push(Found { dir, running, damage, state: examined.ok().map(State::of) });
        }
        if all.has_several_volumes() {
            all.warnings.push(
                "the copies belong to different volumes, so their ranks cannot be compared; \
                 inspect those with one volume id"
                    .into(),
            );
        } else {
            all.choose_newest();
        }
        Ok(all)
    }

    /// Picks the newest copy, as a relay chooses its source. Among equals, the first given wins.
    fn choose_newest(&mut self) {
        let ranked = self.states().rev().filter(|(_, state)| !state.members.is_empty());
        let Some((dir, newest)) = ranked.max_by_key(|(_, state)| {
            (state.rank, !state.changed, state.intact, !state.mixed, Reverse(state.dirty_bytes))
        }) else {
            return;
        };
        let is_here = |id: &ReplicaId| self.states().any(|(_, state)| state.replica_id == *id);
        let absent: Vec<_> =
            newest.members.iter().filter(|id| !is_here(id)).map(ToString::to_string).collect();
        self.newest = Some(dir.into());
        if !absent.is_empty() {
            let absent = absent.join(", ");
            self.warnings.push(format!("members that were not compared may be newer: {absent}"));
        }
    }
}

/// The directory itself, or the replicas that `up` keeps in it. Each once.
fn replica_dirs(given: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let (mut dirs, mut seen) = (Vec::new(), BTreeSet::new());
    for dir in given {
        let inner = (0..MEMBERS_MAX).map(|index| dir.join(format!("replica-{index}")));
        let inner: Vec<_> = inner.filter(|inner| inner.is_dir()).collect();
        let own = (!volumes_in(dir)?.is_empty() || inner.is_empty()).then(|| dir.clone());
        for dir in own.into_iter().chain(inner) {
            if seen.insert(dir.canonicalize().with_context(|| dir.display().to_string())?) {
                dirs.push(dir);
            }
        }
    }
    Ok(dirs)
}

/// Changes nothing. An error if there is no copy at all.
pub fn inspect(given: &[PathBuf], volume: Option<&VolumeName>) -> Result<Inspection> {
    let (dirs, mut names) = (replica_dirs(given)?, BTreeSet::new());
    for dir in &dirs {
        names.extend(volumes_in(dir)?.iter().filter_map(|name| name.parse::<VolumeName>().ok()));
    }
    let mut volumes = Vec::new();
    for name in names.into_iter().filter(|name| volume.is_none_or(|wanted| wanted == name)) {
        volumes.extend(Some(Comparison::of(name, &dirs)?).filter(|all| !all.copies.is_empty()));
    }
    ensure!(
        !volumes.is_empty(),
        "there is no replica{} in {}; give a replica's --dir, and check that its disk is mounted",
        volume.map(|name| format!(" of {name}")).unwrap_or_default(),
        dirs.iter().map(|dir| dir.display().to_string()).collect::<Vec<_>>().join(", ")
    );
    Ok(Inspection { volumes })
}

/// `report` hears each copy's directory and name, and how many writes its image was given.
pub fn replay(
    given: &[PathBuf],
    volume: Option<&VolumeName>,
    mut report: impl FnMut(&str, &VolumeName, ReplayOutcome),
) -> Result<()> {
    let volumes = inspect(given, volume)?.volumes;
    for path in replica_dirs(given)? {
        let dir = path.display().to_string();
        ensure!(!is_in_use(&path)?, "a process is running in {dir}, and has replayed its logs");
        let directory = Directory::lock(&path)?;
        for Comparison { name, copies, .. } in &volumes {
            if copies.iter().any(|copy| copy.dir == dir) {
                report(&dir, name, directory.replay(name.as_str())?);
            }
        }
    }
    Ok(())
}

/// A stopped replica that a volume could be made of.
#[derive(Debug)]
pub struct Survivor {
    pub name: VolumeName,
    pub state: State,
    dir: PathBuf,
}

impl Survivor {
    /// Changes nothing.
    pub fn find(dir: &Path, volume: Option<&VolumeName>) -> Result<Self> {
        let (given, shown) = ([dir.to_owned()], dir.display());
        ensure!(
            replica_dirs(&given)? == given,
            "{shown} holds its replicas in directories of their own; `tercet inspect` names the \
             newest, so give that as --dir"
        );
        let mut volumes = inspect(&given, volume)?.volumes;
        let names: Vec<_> = volumes.iter().map(|all| all.name.as_str()).collect();
        ensure!(names.len() == 1, "{shown} holds {}; choose one with --volume", names.join(", "));
        let Comparison { name, mut copies, .. } = volumes.remove(0);
        let Found { running, damage, state, .. } = copies.remove(0);
        ensure!(!running, "a process is running in {shown}; stop it first");
        let Some(state) = state else {
            bail!("this copy cannot be recovered as it is: {}", damage.unwrap_or_default());
        };
        ensure!(
            state.promise.epoch > 0,
            "no relay has ever used the copy in {shown}, so it holds no data; choose another"
        );
        Ok(Self { name, state, dir: dir.into() })
    }

    /// Returns the id of the volume that it is the only member of.
    pub fn recover(&self) -> Result<VolumeId> {
        let (directory, id) =
            (Directory::lock(&self.dir)?, self.state.volume_id.successor(random_id()?));
        directory.promote_alone(self.name.as_str(), id)?;
        Ok(id)
    }
}
