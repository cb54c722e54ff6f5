//! Reads the file from disk.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::parse::{MAX_BYTES, SAVE_AS_UTF8, check_size};
use crate::{Cluster, ConfigError};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConfigFile {
    /// As the user gave it.
    pub path: PathBuf,
    /// The absolute folder of the file, which its relative paths start from.
    pub dir: PathBuf,
    pub cluster: Cluster,
}

impl ConfigFile {
    pub fn load(path: &Path) -> Result<ConfigFile, ConfigError> {
        let name = path.display().to_string();
        let unreadable = |error: io::Error| {
            let help = match error.kind() {
                io::ErrorKind::NotFound => {
                    "write one with `toklat init URL...`, or name another with --config FILE"
                }
                _ => "--config takes the path of a file that this user may read",
            };
            ConfigError::new(&format!("cannot read {name}: {error}"), help)
        };

        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
            .map_err(unreadable)?;
        check_size(bytes.len(), &name)?;
        let text = String::from_utf8(bytes)
            .map_err(|_| ConfigError::new(&format!("{name} is not UTF-8 text"), SAVE_AS_UTF8))?;

        let mut dir = std::path::absolute(path).map_err(unreadable)?;
        dir.pop();
        Ok(ConfigFile { path: path.to_owned(), dir, cluster: Cluster::parse(&text, &name)? })
    }
}
