//! Small versioned JSON files in the data directory, each replaced in one step.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::failure::Failure;

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Document<T> {
    format: u32,
    content: T,
}

/// `None` if there is no such file.
pub fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, Failure> {
    let unreadable = |cause: &dyn std::fmt::Display| Failure::of_file("read", path, cause);
    let bytes = match std::fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        result => result.map_err(|error| unreadable(&error))?,
    };
    let document: Document<serde_json::Value> =
        serde_json::from_slice(&bytes).map_err(|error| unreadable(&error))?;
    if document.format != FORMAT {
        return Err(unreadable(&"a newer release wrote it; upgrade Toklat"));
    }
    serde_json::from_value(document.content).map(Some).map_err(|error| unreadable(&error))
}

pub fn write(path: &Path, content: &impl Serialize) -> Result<(), Failure> {
    let replace = || {
        let draft = path.with_extension("new");
        let mut file = File::create(&draft)?;
        file.write_all(&serde_json::to_vec_pretty(&Document { format: FORMAT, content })?)?;
        file.sync_all()?;
        std::fs::rename(draft, path)?;
        File::open(path.parent().unwrap_or(path))?.sync_all()
    };
    replace().map_err(|error: io::Error| Failure::of_file("write", path, error))
}
