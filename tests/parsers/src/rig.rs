//! A relay and two replicas in memory, on disks that finish everything at once.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::time::Duration;

use tercet_fabric::{Poller, PollerHandle};
use tercet_frontend::View;
use tercet_memory::{Arena, Buffer, POOL_BYTES_MIN, Pool};
use tercet_protocol::{
    Blocks, Body, Geometry, Header, Instant, Maker, Members, Path, Record, Relay, RelayConfig,
    Replica, ReplicaId, Seq, SnapshotChange, Tag, VolumeId,
};
use tercet_store::{
    Batch, Condition, CrashNote, DirtyLimits, Disk, Finished, KeptFile, KeptJob, KeptMedium,
    Loaded, LogKind, LoggedSums, Medium, Replay, Replayed, Store, Task, first_metadata,
};

pub(crate) const GEOMETRY: Geometry =
    Geometry { size_bytes: 256 << 10, block_shift: 12, chunk_shift: 14, fanout_shift: 2 };
pub(crate) const LIMITS: DirtyLimits =
    DirtyLimits { max_bytes: 128 << 10, quiet: Duration::from_secs(10) };
const METADATA_BYTES: usize = 9 * 4096;

thread_local! {
    static CORE: RefCell<(Poller, Pool)> = RefCell::new((
        Poller::new(&PollerHandle::new().unwrap()).unwrap(),
        Pool::new(Arena::new(POOL_BYTES_MIN).unwrap()),
    ));
}

/// Whatever the input, every buffer must be back afterwards.
pub(crate) fn on_core<T>(work: impl FnOnce(&mut Poller, &Pool) -> T) -> T {
    CORE.with_borrow_mut(|(poller, pool)| {
        let result = work(poller, pool);
        assert_eq!(pool.buffers_in_use(), 0);
        result
    })
}

pub(crate) struct MemoryDisk {
    image: Vec<u8>,
    pub metadata: Vec<u8>,
    sums: Vec<u8>,
    kept: [Vec<u8>; 3],
    jobs: VecDeque<Box<KeptJob>>,
    finished: VecDeque<Finished<Buffer>>,
    pool: Pool,
}

impl MemoryDisk {
    pub(crate) fn new(metadata: Vec<u8>, pool: &Pool) -> Self {
        Self {
            image: vec![0; GEOMETRY.size_bytes as usize],
            metadata,
            sums: Vec::new(),
            kept: Default::default(),
            jobs: VecDeque::new(),
            finished: VecDeque::new(),
            pool: pool.clone(),
        }
    }

    fn finish(&mut self, task: Task, data: Option<Buffer>) {
        self.finished.push_back(Finished { task, result: Ok(data), unreadable: 0 });
    }

    /// False if there is no buffer.
    fn finish_with(&mut self, task: Task, bytes: &[u8]) -> bool {
        self.pool.copy_of(bytes).map(|data| self.finish(task, Some(data))).is_some()
    }
}

/// Zeros past the end.
fn read_padded(file: &[u8], offset: u64, bytes: &mut [u8]) {
    let found = file.get(offset as usize..).unwrap_or_default();
    let count = found.len().min(bytes.len());
    bytes[..count].copy_from_slice(&found[..count]);
    bytes[count..].fill(0);
}

fn write_batch(file: &mut Vec<u8>, batch: &Batch) {
    file.resize(METADATA_BYTES, 0);
    for (offset, bytes) in batch.pieces() {
        file[offset as usize..][..bytes.len()].copy_from_slice(bytes);
    }
}

impl Disk for MemoryDisk {
    type Payload = Buffer;

    fn write(&mut self, number: u64, offset: u64, payload: Buffer) {
        self.image[offset as usize..][..payload.len()].copy_from_slice(&payload);
        self.finish(Task::Data(number), None);
    }

    fn zero(&mut self, number: u64, offset: u64, length: u32, _: bool) {
        self.image[offset as usize..][..length as usize].fill(0);
        self.finish(Task::Data(number), None);
    }

    fn read(&mut self, number: u64, offset: u64, length: u32) -> bool {
        let data = self.pool.copy_of(&self.image[offset as usize..][..length as usize]);
        data.map(|data| self.finish(Task::Data(number), Some(data))).is_some()
    }

    fn reread(&mut self, number: u64, offset: u64, length: u32) -> bool {
        Disk::read(self, number, offset, length)
    }

    fn patch(&mut self, number: u64, offset: u64, payload: Buffer, write: Blocks, punch: Blocks) {
        let blocks = self.image[offset as usize..].chunks_mut(4096).zip(payload.chunks(4096));
        for (index, (old, new)) in blocks.enumerate() {
            if write >> index & 1 == 1 {
                old.copy_from_slice(new);
            } else if punch >> index & 1 == 1 {
                old.fill(0);
            }
        }
        self.finish(Task::Data(number), None);
    }

    fn find_data(&mut self, number: u64, bytes: Range<u64>, unit_bytes: u64) -> bool {
        self.finish_with(Task::Data(number), &vec![0; bytes.step_by(unit_bytes as usize).count()])
    }

    fn find_holes(&mut self, number: u64, _: u64, length: u32) -> bool {
        self.finish_with(Task::Data(number), &vec![0; length.div_ceil(4096) as usize])
    }

    fn edit(data: Buffer, change: impl FnOnce(&mut [u8]) -> usize) -> Buffer {
        let mut data = data.thaw().unwrap();
        let length = change(&mut data);
        data.truncate(length);
        data.freeze()
    }

    fn read_sums(&mut self, page: u64) -> bool {
        let mut bytes = [0; 4096];
        read_padded(&self.sums, page * 4096, &mut bytes);
        self.finish_with(Task::SumsRead(page), &bytes)
    }

    fn write_sums(&mut self, batch: &Batch) {
        write_batch(&mut self.sums, batch);
        self.finish(Task::SumsWrite, None);
    }

    fn is_full(&self) -> bool {
        false
    }

    fn condition(&self) -> Condition {
        Condition::default()
    }

    fn image_time(&self) -> u64 {
        0
    }

    fn grow(&mut self, _: u64) -> io::Result<()> {
        Err(io::ErrorKind::StorageFull.into())
    }

    fn sync_image(&mut self) {
        self.finish(Task::Sync, None);
    }

    fn sync_and_drop_cache(&mut self) {
        self.sync_image();
    }

    fn write_metadata(&mut self, batch: &Batch) {
        Medium::write_metadata(self, batch).unwrap();
        self.finish(Task::Metadata, None);
    }

    fn log_kind(&self) -> LogKind {
        LogKind::Mark
    }

    fn write_log(&mut self, _: u64, _: &[u8]) {
        unreachable!("a mark needs no records");
    }

    fn mark(&mut self, _: u64, _: Seq) -> bool {
        true
    }

    fn replay(&mut self, _: Replay) {
        unreachable!("this disk never fails");
    }

    fn copy_of(&mut self, bytes: &[u8]) -> Option<Buffer> {
        self.pool.copy_of(bytes)
    }

    fn start_kept(
        &mut self,
        mut job: Box<KeptJob>,
        input: &mut Option<Buffer>,
        answer_bytes: usize,
    ) -> Result<(), Box<KeptJob>> {
        let Some(mut answer) = self.pool.allocate(answer_bytes.max(1)) else { return Err(job) };
        job.run(self, input.take().as_deref().unwrap_or_default(), &mut answer)
            .expect("memory never fails");
        answer.truncate(job.answer_bytes());
        self.finish(Task::Kept, (job.answer_bytes() > 0).then(|| answer.freeze()));
        self.jobs.push_back(job);
        Ok(())
    }

    fn take_kept(&mut self) -> Box<KeptJob> {
        self.jobs.pop_front().expect("one has finished")
    }

    fn note(&mut self, _: CrashNote) {}

    fn submit(&mut self) {}

    fn poll(&mut self) -> Option<Finished<Buffer>> {
        self.finished.pop_front()
    }
}

impl KeptMedium for MemoryDisk {
    fn read_live(&mut self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.read_image(offset, bytes)
    }

    fn length(&mut self, file: KeptFile) -> io::Result<u64> {
        Ok(self.kept[file as usize].len() as u64)
    }

    fn read(&mut self, file: KeptFile, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        read_padded(&self.kept[file as usize], offset, bytes);
        Ok(())
    }

    fn write(&mut self, file: KeptFile, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let file = &mut self.kept[file as usize];
        file.resize(file.len().max(offset as usize + bytes.len()), 0);
        file[offset as usize..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn sync(&mut self, _: KeptFile) -> io::Result<()> {
        Ok(())
    }

    fn drop_cache(&mut self, _: KeptFile) {}

    fn punch(&mut self, _: Range<u64>) -> io::Result<()> {
        Ok(())
    }

    fn truncate(&mut self, length: u64) -> io::Result<()> {
        self.kept[KeptFile::Blocks as usize].truncate(length as usize);
        Ok(())
    }

    fn remove_next_map(&mut self) -> io::Result<()> {
        self.kept[KeptFile::NextMap as usize].clear();
        Ok(())
    }

    fn install_next_map(&mut self) -> io::Result<()> {
        self.kept[KeptFile::Map as usize] =
            std::mem::take(&mut self.kept[KeptFile::NextMap as usize]);
        Ok(())
    }
}

impl Medium for MemoryDisk {
    fn with_kept<T>(&mut self, action: impl FnOnce(&mut dyn KeptMedium) -> T) -> T {
        action(self)
    }

    fn read_metadata(&mut self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        read_padded(&self.metadata, offset, bytes);
        Ok(())
    }

    fn read_image(&mut self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        read_padded(&self.image, offset, bytes);
        Ok(())
    }

    fn read_sums(&mut self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        read_padded(&self.sums, offset, bytes);
        Ok(())
    }

    fn has_sums(&mut self) -> io::Result<bool> {
        Ok(!self.sums.is_empty())
    }

    fn image_time(&mut self) -> io::Result<u64> {
        Ok(0)
    }

    fn write_metadata(&mut self, batch: &Batch) -> io::Result<()> {
        write_batch(&mut self.metadata, batch);
        Ok(())
    }

    fn replay(&mut self, replay: Replay) -> io::Result<(Replayed, LoggedSums)> {
        replay.run(0, |_, _| Ok(()), |_, _| Ok(()))
    }

    fn sync_and_drop_cache(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn check_file_system(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn data_after(&mut self, offset: u64) -> io::Result<Range<u64>> {
        Ok(offset..u64::MAX)
    }

    fn births(&mut self) -> io::Result<[u64; 2]> {
        Ok([1, 2])
    }

    fn inherited_note(&mut self) -> Option<CrashNote> {
        None
    }

    fn note(&mut self, _: CrashNote) {}
}

pub(crate) struct Rig {
    pub relay: Relay<Buffer>,
    pub replicas: [Replica<Store<MemoryDisk>>; 2],
    pub now: Instant,
    pool: Pool,
}

type Messages = Vec<(Header, Vec<u8>)>;

fn collect(messages: &mut Messages) -> impl FnMut(&Header, Body<'_, Buffer>) -> bool {
    |header, body| {
        // So that the pool never runs out.
        let has_room = messages.len() < 8;
        has_room.then(|| messages.push((*header, body.bytes().into()))).is_some()
    }
}

impl Rig {
    pub(crate) fn new(pool: &Pool) -> Self {
        Self::shaped(GEOMETRY, pool)
    }

    fn shaped(geometry: Geometry, pool: &Pool) -> Self {
        let (volume, ids) = (VolumeId([1; 16]), [2, 3].map(|byte| ReplicaId([byte; 16])));
        let replicas = ids.map(|id| {
            let mut disk = MemoryDisk::new(Vec::new(), pool);
            disk.image.resize(geometry.size_bytes as usize, 0);
            let record = Record::new(volume, id, geometry, Members::from_iter(ids));
            Medium::write_metadata(&mut disk, &first_metadata(&record)).unwrap();
            let loaded = Loaded::load(&mut disk, LIMITS).unwrap();
            Replica::new(Store::new(disk, loaded))
        });
        let config = RelayConfig {
            volume,
            geometry,
            link_count: ids.len(),
            name: Default::default(),
            run: Default::default(),
            last_served: Default::default(),
            floors: Vec::new(),
            takeover: false,
            durability: Default::default(),
            no_quorum_timeout: None,
            recovery_grace: Duration::ZERO,
            repair_rate: 1 << 40,
            window_writes: 16,
        };
        let mut rig = Self {
            relay: Relay::new(config, Instant(0)),
            replicas,
            now: Instant(0),
            pool: pool.clone(),
        };
        (0..ids.len()).for_each(|link| rig.reconnect(link));
        rig
    }

    pub(crate) fn serving(pool: &Pool) -> Self {
        Self::serving_shaped(GEOMETRY, pool)
    }

    pub(crate) fn serving_shaped(geometry: Geometry, pool: &Pool) -> Self {
        let mut rig = Self::shaped(geometry, pool);
        while rig.turn(&mut |_, _| {}) {}
        assert_eq!(rig.relay.failure(), None);
        rig
    }

    /// The one request that is out must succeed.
    pub(crate) fn await_completion(&mut self) {
        while self.turn(&mut |_, _| {}) {}
        self.relay.poll_completion().unwrap().result.unwrap();
    }

    pub(crate) fn change_snapshots(&mut self, change: SnapshotChange) {
        self.relay.change_snapshots(Tag(0), change).unwrap();
        self.await_completion();
    }

    pub(crate) fn take_snapshot(&mut self, name: &str) -> View {
        let name = name.into();
        self.change_snapshots(SnapshotChange::Create { name, created_ns: 0, maker: Maker::User });
        self.relay.snapshots().newest().unwrap().into()
    }

    pub(crate) fn reconnect(&mut self, link: usize) {
        use tercet_protocol::Storage;

        self.replicas[link].handle_disconnect(0);
        self.relay.handle_disconnect(link);
        self.relay.handle_connect(link, self.replicas[link].storage().record().replica);
    }

    /// `tamper` sees each message on its way. Returns whether anything happened.
    pub(crate) fn turn(&mut self, tamper: &mut impl FnMut(&mut Header, &mut Vec<u8>)) -> bool {
        self.now = self.now + Duration::from_micros(1);
        self.relay.handle_time(self.now);
        let mut worked = self.relay.drive_background(|_| self.pool.copy_of(&[]));
        let mut arrive = |(mut header, mut bytes): (Header, Vec<u8>)| {
            tamper(&mut header, &mut bytes);
            (header, self.pool.copy_of(&bytes).filter(|_| !bytes.is_empty()))
        };
        for (link, replica) in self.replicas.iter_mut().enumerate() {
            let (mut there, mut back) = (Messages::new(), Messages::new());
            self.relay.transmit(link, collect(&mut there));
            worked |= !there.is_empty();
            for (header, payload) in there.into_iter().map(&mut arrive) {
                if replica.wants_input(0) {
                    _ = replica.handle_message(0, &header, payload, Path::Wire);
                }
            }
            worked |= replica.storage_mut().poll(self.now) | replica.handle_storage();
            replica.transmit(0, collect(&mut back));
            worked |= !back.is_empty();
            back.into_iter().map(&mut arrive).for_each(|(header, payload)| {
                self.relay.handle_message(link, &header, payload, Path::Wire, |_, _| {})
            });
        }
        worked
    }
}
