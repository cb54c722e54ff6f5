//! Flips bytes in a stopped node's files, and cuts them short.

use std::fs;
use std::path::{Path, PathBuf};

use fastrand::Rng;

use super::tell;

/// Damages one or two files of the trails, and as many of the control folder.
pub fn corrupt(data_dir: &Path, rng: &mut Rng) {
    for folder in ["trails", "control"] {
        let mut files = files_below(&data_dir.join(folder));
        files.sort();
        rng.shuffle(&mut files);
        for file in files.iter().take(rng.usize(1..=2)) {
            let mut bytes = fs::read(file).expect("the file is readable");
            let (length, offset) = (bytes.len(), rng.usize(..bytes.len()));
            let name = file.strip_prefix(data_dir).expect("it lies below").display();
            if rng.bool() {
                tell(&format!("  and cut {name} to {offset} of {length} bytes"));
                bytes.truncate(offset);
            } else {
                tell(&format!("  and flip byte {offset} of {length} in {name}"));
                bytes[offset] ^= rng.u8(1..);
            }
            fs::write(file, bytes).expect("the file is writable");
        }
    }
}

/// Those that are in use and not empty.
fn files_below(path: &Path) -> Vec<PathBuf> {
    if path.file_name().is_some_and(|name| name.to_string_lossy().contains("damaged")) {
        return Vec::new();
    }
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().flat_map(|entry| files_below(&entry.path())).collect(),
        Err(_) if path.metadata().is_ok_and(|file| file.len() > 0) => vec![path.to_owned()],
        Err(_) => Vec::new(),
    }
}
