//! The names in a trail's folder, and making changes to them durable.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use toklat_protocol::{Clock, Origin};

use crate::TrailError;
use crate::error::Doing;
use crate::segment::Segment;

#[derive(Debug)]
pub struct Folder {
    pub dir: PathBuf,
    pub origin: Origin,
}

impl Folder {
    pub fn create(&self) -> Result<(), TrailError> {
        let dir = std::path::absolute(&self.dir).doing("find", &self.dir)?;
        let missing = dir.ancestors().take_while(|folder| !folder.exists()).count();
        fs::create_dir_all(&dir).doing("create", &dir)?;
        dir.ancestors().skip(1).take(missing).try_for_each(sync_folder)
    }

    pub fn sync(&self) -> Result<(), TrailError> {
        sync_folder(&self.dir)
    }

    pub fn segment(&self, base: Clock) -> Segment {
        Segment::new(self.dir.join(format!("{:020}.trail", base.0)), self.origin, base)
    }

    /// Oldest first. Files with other names are left alone.
    pub fn list(&self) -> Result<Vec<Segment>, TrailError> {
        let mut segments = Vec::new();
        for entry in fs::read_dir(&self.dir).doing("list", &self.dir)? {
            let path = entry.doing("list", &self.dir)?.path();
            let base = path.file_stem().and_then(|stem| stem.to_str()?.parse().ok());
            let named = base.map(|base| self.segment(Clock(base)));
            segments.extend(named.filter(|segment| segment.path == path));
        }
        segments.sort_by_key(|segment| segment.base);
        Ok(segments)
    }

    /// Copies `file` from `offset` on to a new `.damaged` file, and returns the copy's path.
    pub fn keep_damaged(&self, file: &Path, offset: u64) -> Result<PathBuf, TrailError> {
        let copy = (1..)
            .map(|number: u64| file.with_extension(format!("{offset}.{number}.damaged")))
            .find(|copy| !copy.exists())
            .expect("some number is free");
        let write = || {
            let (mut source, mut target) = (File::open(file)?, File::create_new(&copy)?);
            source.seek(SeekFrom::Start(offset))?;
            io::copy(&mut source, &mut target)?;
            target.sync_all()
        };
        write().doing("save damaged records in", &copy)?;
        self.sync()?;
        Ok(copy)
    }
}

/// A file that is gone already counts as removed.
pub fn remove(file: &Path) -> Result<(), TrailError> {
    match fs::remove_file(file) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result.doing("remove", file),
    }
}

fn sync_folder(dir: &Path) -> Result<(), TrailError> {
    File::open(dir).and_then(|folder| folder.sync_all()).doing("fsync", dir)
}
