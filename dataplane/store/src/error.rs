//! Why a directory or a volume's files cannot be used.

use std::io;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct StoreError {
    path: PathBuf,
    problem: String,
}

impl StoreError {
    pub(crate) fn new(path: &Path, problem: impl ToString) -> Self {
        Self { path: path.into(), problem: problem.to_string() }
    }
}

pub(crate) trait At<T> {
    fn at(self, path: &Path, action: &str) -> Result<T, StoreError>;
}

impl<T, E: Into<io::Error>> At<T> for Result<T, E> {
    fn at(self, path: &Path, action: &str) -> Result<T, StoreError> {
        self.map_err(|cause| StoreError::new(path, format!("cannot {action}: {}", cause.into())))
    }
}
