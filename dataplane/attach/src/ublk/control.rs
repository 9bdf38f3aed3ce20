//! Adds, finds, recovers and removes the device, through the kernel's control node.

use std::cell::RefCell;
use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use libublk::ctrl::{UblkCtrl, UblkCtrlBuilder};
use libublk::io::UblkDev;
use libublk::{UblkError, UblkFlags, sys};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use tercet_client::SECTOR_BYTES;
use tracing::warn;
use xxhash_rust::xxh3::xxh3_64;

use super::queue::{DEPTH, TRANSFER_BYTES_MAX};
use crate::Volume;

const CONTROL_NODE: &str = "/dev/ublk-control";
const TARGET: &str = "tercet";
/// The top bytes of each mark, which tell tercet's devices from those of other programs.
const MARK_PREFIX: u64 = u16::from_be_bytes(*b"te") as u64;
const ZERO_SECTORS_MAX: u32 = (1 << 30) / SECTOR_BYTES as u32;

/// Above the 30 s after which a request times out.
const QUIESCE_TIMEOUT: Duration = Duration::from_secs(90);
const QUIESCE_LOOK_EVERY: Duration = Duration::from_millis(20);

/// libublk's own texts leave out the error number.
pub(super) fn explain(error: UblkError) -> anyhow::Error {
    match error {
        UblkError::UringIOError(code) | UblkError::OtherError(code) => {
            io::Error::from_raw_os_error(code.abs()).into()
        }
        UblkError::IOError(cause) => cause.into(),
        other => anyhow!("{other}"),
    }
}

pub(super) fn check_driver() -> Result<()> {
    match File::options().read(true).write(true).open(CONTROL_NODE) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
            bail!("there is no {CONTROL_NODE}; run `sudo modprobe ublk_drv`, on Linux 6.1 or later")
        }
        opened => drop(opened.with_context(|| format!("{CONTROL_NODE}, which needs root"))?),
    }
    // libublk writes there as root, and would make it writable for every user.
    let notes = UblkCtrl::run_dir();
    DirBuilder::new().recursive(true).mode(0o755).create(&notes).context(notes)
}

/// Names a volume, or one of its snapshots. The kernel keeps it with the device.
pub(super) fn mark_of(volume: &Volume) -> u64 {
    let snapshot = volume.name.split_once('/').map_or("", |(_, snapshot)| snapshot);
    MARK_PREFIX << 48 | xxh3_64(&[&volume.id, snapshot.as_bytes()].concat()) >> 16
}

fn control_of(number: u32) -> Result<UblkCtrl> {
    UblkCtrl::new_simple(number.try_into()?).map_err(explain)
}

fn own_devices() -> impl Iterator<Item = UblkCtrl> {
    let numbers = Rc::new(RefCell::new(Vec::new()));
    let found = numbers.clone();
    UblkCtrl::for_each_dev_id(move |number| found.borrow_mut().push(number));
    // Another program's device may be gone by now.
    let all = numbers.take().into_iter().flat_map(control_of);
    all.filter(|control| control.dev_info().ublksrv_flags >> 48 == MARK_PREFIX)
}

/// Whether any volume's device waits for its next process.
pub(super) fn is_any_left() -> bool {
    own_devices().any(|control| u32::from(control.dev_info().state) == sys::UBLK_S_DEV_QUIESCED)
}

/// The number of the device that an earlier process has left. One that never started is removed.
pub(super) fn find(mark: u64) -> Result<Option<u32>> {
    for control in own_devices() {
        let info = control.dev_info();
        if info.ublksrv_flags == mark && u32::from(info.state) == sys::UBLK_S_DEV_DEAD {
            control.del_dev().map_err(explain).context("removing a device that has stopped")?;
        } else if info.ublksrv_flags == mark {
            return Ok(Some(info.dev_id));
        }
    }
    Ok(None)
}

/// Removes a device whose process has ended. Its open requests fail.
pub fn detach(path: &Path) -> Result<()> {
    check_driver()?;
    let real = path.canonicalize().with_context(|| path.display().to_string())?;
    let number = real.to_str().and_then(|real| real.strip_prefix("/dev/ublkb")?.parse().ok());
    let control =
        control_of(number.with_context(|| format!("{} is no ublk device", path.display()))?)?;
    let info = control.dev_info();
    ensure!(info.ublksrv_flags >> 48 == MARK_PREFIX, "{} is another program's", path.display());
    ensure!(
        u32::from(info.state) != sys::UBLK_S_DEV_LIVE,
        "process {} serves {}; stop that with SIGINT",
        info.ublksrv_pid,
        path.display()
    );
    control.kill_dev().map_err(explain)?;
    delete(&control)
}

/// Linux before 6.11 has only the second way, which waits until the last program has closed the device.
fn delete(control: &UblkCtrl) -> Result<()> {
    control.del_dev_async().or_else(|_| control.del_dev()).map(drop).map_err(explain)
}

pub(super) struct BlockDevice {
    control: UblkCtrl,
    device: Arc<UblkDev>,
}

impl BlockDevice {
    /// Takes over the device `left`, or adds one.
    pub(super) fn open(volume: &Volume, mark: u64, left: Option<u32>) -> Result<Self> {
        let flags = sys::UBLK_F_USER_RECOVERY | sys::UBLK_F_USER_RECOVERY_REISSUE;
        let builder = UblkCtrlBuilder::default().name(TARGET).ctrl_target_flags(mark);
        let builder =
            builder.depth(DEPTH).io_buf_bytes(TRANSFER_BYTES_MAX).ctrl_flags(flags.into());
        let builder = match left {
            Some(number) => {
                begin_recovery(number, volume)
                    .with_context(|| format!("recovering /dev/ublkb{number}"))?;
                builder.id(number as i32).dev_flags(UblkFlags::UBLK_DEV_F_RECOVER_DEV)
            }
            None => builder.dev_flags(UblkFlags::UBLK_DEV_F_ADD_DEV),
        };
        let open = || {
            let control = builder.build()?;
            control.disown();
            let describe = |device: &mut UblkDev| {
                describe(device, volume);
                Ok(())
            };
            let device = UblkDev::new(TARGET.into(), describe, &control)?.into();
            Ok(Self { control, device })
        };
        open().map_err(explain).context("opening the ublk device")
    }

    pub(super) fn for_queue(&self) -> Arc<UblkDev> {
        self.device.clone()
    }

    pub(super) fn path(&self) -> String {
        self.control.get_bdev_path()
    }

    /// It reads the partition table, so the core must be running.
    pub(super) fn start(&self) -> Result<()> {
        let process = rustix::process::getpid().as_raw_nonzero().get();
        let started = (self.control.configure_queue(&self.device, 0, process))
            .and_then(|_| self.control.start_dev(&self.device));
        started.map(drop).map_err(explain).context("starting the ublk device")
    }

    /// Linux 6.12 notices a dead process at once only through a tag that has no request.
    pub(super) fn spare_a_tag(&self) {
        let limit = format!("/sys/block/ublkb{}/queue/nr_requests", self.control.dev_info().dev_id);
        if let Err(cause) = fs::write(&limit, (DEPTH - 1).to_string()) {
            warn!("a restart under load may take 30 s, since {limit} cannot be set: {cause}");
        }
    }

    pub(super) fn grow(&self, size_bytes: u64) {
        let (mut params, path) = (sys::ublk_params::default(), self.path());
        let has_size = self.control.get_params(&mut params).is_ok()
            && params.basic.dev_sectors * SECTOR_BYTES as u64 == size_bytes;
        let features = self.control.get_driver_features().unwrap_or(0);
        if has_size {
            return;
        }
        if features & u64::from(sys::UBLK_F_UPDATE_SIZE) == 0 {
            warn!(
                "{path} keeps its size until it is removed and attached again, since Linux resizes a ublk device only from 6.16 on"
            );
        } else if let Err(cause) = self.control.update_size(size_bytes) {
            warn!("resizing {path}: {}", explain(cause));
        }
    }

    /// Whether it or a partition is mounted, part of another device, or open in some process.
    pub(super) fn is_in_use(&self) -> bool {
        let path = self.path();
        let is_device = |link: &Path| {
            let rest = link.to_str().and_then(|link| link.strip_prefix(&path));
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('p'))
        };
        let entries = |dir: &Path| fs::read_dir(dir).into_iter().flatten().flatten();
        let mut descriptors =
            entries("/proc".as_ref()).flat_map(|process| entries(&process.path().join("fd")));
        descriptors.any(|fd| fs::read_link(fd.path()).is_ok_and(|link| is_device(&link)))
            || rustix::fs::open(&path, OFlags::EXCL | OFlags::CLOEXEC, Mode::empty()).is_err()
    }

    /// The core's queue ends after this.
    pub(super) fn stop(&self) -> Result<()> {
        self.control.kill_dev().map(drop).map_err(explain).context("stopping the ublk device")
    }

    pub(super) fn remove(self) -> Result<()> {
        drop(self.device);
        delete(&self.control).context("removing the ublk device")
    }
}

fn begin_recovery(number: u32, volume: &Volume) -> Result<()> {
    let (control, start) = (control_of(number)?, Instant::now());
    let mut params = sys::ublk_params::default();
    control.get_params(&mut params).map_err(explain)?;
    match (params.basic.attrs & sys::UBLK_ATTR_READ_ONLY != 0, volume.is_read_only) {
        (false, true) => bail!("it is writable, and this process could only read"),
        (true, false) => warn!("/dev/ublkb{number} stays read-only until it is removed"),
        _ => {}
    }
    loop {
        control.read_dev_info().map_err(explain)?;
        let is_quiesced = u32::from(control.dev_info().state) == sys::UBLK_S_DEV_QUIESCED;
        // It is busy until the kernel has closed the old process's files.
        match is_quiesced.then(|| control.start_user_recover()) {
            Some(Ok(0)) => return Ok(()),
            // A process that has died since had begun it.
            Some(Err(UblkError::UringIOError(code))) if code == -Errno::INVAL.raw_os_error() => {
                return Ok(());
            }
            Some(Err(cause)) if start.elapsed() > QUIESCE_TIMEOUT => return Err(explain(cause)),
            _ if start.elapsed() > QUIESCE_TIMEOUT => {
                bail!("its last process has not let go of it")
            }
            _ => thread::sleep(QUIESCE_LOOK_EVERY),
        }
    }
}

fn describe(device: &mut UblkDev, volume: &Volume) {
    device.set_default_params(volume.size_bytes);
    let params = &mut device.tgt.params;
    params.basic.attrs |= sys::UBLK_ATTR_FUA;
    if volume.is_read_only {
        params.basic.attrs |= sys::UBLK_ATTR_READ_ONLY;
    }
    params.types |= sys::UBLK_PARAM_TYPE_DISCARD;
    params.discard = sys::ublk_param_discard {
        discard_granularity: 1 << params.basic.physical_bs_shift,
        max_discard_sectors: ZERO_SECTORS_MAX,
        max_write_zeroes_sectors: ZERO_SECTORS_MAX,
        max_discard_segments: 1,
        ..Default::default()
    };
}
