//! Why a directory or a volume's files cannot be used.

use std::io;
use std::path::{Path, PathBuf};

use crate::reserve::MayLackRoom;

#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct StoreError {
    path: PathBuf,
    problem: String,
    lacks_room: bool,
}

impl StoreError {
    pub(crate) fn new(path: &Path, problem: impl ToString) -> Self {
        Self { path: path.into(), problem: problem.to_string(), lacks_room: false }
    }
}

impl MayLackRoom for StoreError {
    fn lacks_room(&self) -> bool {
        self.lacks_room
    }
}

pub(crate) trait At<T> {
    fn at(self, path: &Path, action: &str) -> Result<T, StoreError>;
}

impl<T, E: Into<io::Error>> At<T> for Result<T, E> {
    fn at(self, path: &Path, action: &str) -> Result<T, StoreError> {
        self.map_err(|cause| {
            let cause = cause.into();
            let error = StoreError::new(path, format!("cannot {action}: {cause}"));
            StoreError { lacks_room: cause.lacks_room(), ..error }
        })
    }
}
