//! The files that apply spills its history into. They are caches, so none outlives its process.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use tempfile::{NamedTempFile, TempPath};
use toklat_converge::{Fault, Scratch, ScratchFile};

#[derive(Debug)]
pub struct SpillDir(PathBuf);

impl SpillDir {
    /// Removes what an earlier process left there.
    pub fn emptied(dir: PathBuf) -> Result<SpillDir, Fault> {
        match fs::remove_dir_all(&dir) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(fault(&dir, &error)),
            _ => Ok(SpillDir(dir)),
        }
    }
}

impl Scratch for SpillDir {
    fn create(&self) -> Result<Rc<dyn ScratchFile>, Fault> {
        let file = fs::create_dir_all(&self.0).and_then(|()| NamedTempFile::new_in(&self.0));
        Ok(Rc::new(SpillFile(file.map_err(|error| fault(&self.0, &error))?.into_temp_path())))
    }
}

/// Opened for each use, since a long outage leaves more of them than a process may keep open.
#[derive(Debug)]
struct SpillFile(TempPath);

impl ScratchFile for SpillFile {
    fn append(&self, bytes: &[u8]) -> Result<(), Fault> {
        let file = OpenOptions::new().append(true).open(&self.0);
        file.and_then(|mut file| file.write_all(bytes)).map_err(|error| fault(&self.0, &error))
    }

    fn read(&self, range: Range<u64>) -> Result<Vec<u8>, Fault> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        let read = File::open(&self.0).and_then(|file| file.read_exact_at(&mut bytes, range.start));
        read.map(|()| bytes).map_err(|error| fault(&self.0, &error))
    }
}

fn fault(path: &Path, error: &io::Error) -> Fault {
    Fault::Unavailable(format!("cannot spill history to {}: {error}", path.display()))
}
