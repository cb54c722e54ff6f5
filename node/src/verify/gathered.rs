//! What a site keeps of the cells that differ, so that it reads its table only once for all of them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytes::{Buf, BufMut};
use toklat_converge::Fault;
use toklat_protocol::Row;
use toklat_site::compare::{Cell, Entry, Span};

const MOST_BYTES_IN_MEMORY: usize = 8 << 20;

/// Adds up the parts of cells.
#[derive(Debug, Default)]
pub struct Tally(HashMap<i64, (u64, u64)>);

impl Tally {
    pub fn add(&mut self, Cell(number, rows, digest): Cell) {
        let sums = self.0.entry(number).or_default();
        *sums = (sums.0 + rows, sums.1.wrapping_add(digest));
    }

    pub fn cells(self) -> Vec<Cell> {
        self.0.into_iter().map(|(number, (rows, digest))| Cell(number, rows, digest)).collect()
    }
}

/// Takes spans in order, each with the number of its part.
pub fn part_of(spans: &[(Span, usize)], position: i64) -> Option<usize> {
    let (span, part) = spans.get(spans.partition_point(|(span, _)| span.1 < position))?;
    (span.0 <= position).then_some(*part)
}

#[derive(Debug, Default, Clone)]
struct Part {
    in_file: Vec<Range<u64>>,
    in_memory: Vec<u8>,
}

/// Entries by part. What does not fit in memory goes into a file without a name.
#[derive(Debug, Default)]
pub struct Gathered {
    dir: PathBuf,
    spans: Vec<(Span, usize)>,
    parts: Vec<Part>,
    bytes_in_memory: usize,
    file: Option<File>,
}

impl Gathered {
    pub fn new(dir: &Path, parts: &[Vec<Span>]) -> Gathered {
        let numbered = parts.iter().zip(0..);
        Gathered {
            dir: dir.to_owned(),
            spans: numbered
                .flat_map(|(spans, part)| spans.iter().map(move |s| (*s, part)))
                .collect(),
            parts: vec![Part::default(); parts.len()],
            ..Gathered::default()
        }
    }

    pub fn wants(&self, position: i64) -> bool {
        part_of(&self.spans, position).is_some()
    }

    pub fn add(&mut self, Entry { position, digest, key }: &Entry) -> Result<(), Fault> {
        let Some(part) = part_of(&self.spans, *position) else { return Ok(()) };
        let bytes = &mut self.parts[part].in_memory;
        let before = bytes.len();
        bytes.put_i64(*position);
        bytes.put_u64(*digest);
        bytes.put_u64(key.as_bytes().len() as u64);
        bytes.put_slice(key.as_bytes());
        self.bytes_in_memory += bytes.len() - before;
        if self.bytes_in_memory > MOST_BYTES_IN_MEMORY {
            self.spill().map_err(|error| self.fault(&error))?;
        }
        Ok(())
    }

    fn spill(&mut self) -> io::Result<()> {
        let file = self.file.take().map_or_else(|| tempfile::tempfile_in(&self.dir), Ok)?;
        let file = self.file.insert(file);
        let mut end = file.metadata()?.len();
        for part in self.parts.iter_mut().filter(|part| !part.in_memory.is_empty()) {
            let bytes = std::mem::take(&mut part.in_memory);
            file.write_all(&bytes)?;
            part.in_file.push(end..end + bytes.len() as u64);
            end += bytes.len() as u64;
        }
        self.bytes_in_memory = 0;
        Ok(())
    }

    fn fault(&self, error: &io::Error) -> Fault {
        Fault::Unavailable(format!("cannot keep keys in {}: {error}", self.dir.display()))
    }

    fn for_each(&self, part: usize, mut take: impl FnMut(i64, u64, &[u8])) -> Result<(), Fault> {
        let lost = || Fault::Unavailable("the comparison was interrupted".to_owned());
        let part = self.parts.get(part).ok_or_else(lost)?;
        let mut take_all = |mut bytes: &[u8]| {
            while !bytes.is_empty() {
                let (position, digest, length) =
                    (bytes.get_i64(), bytes.get_u64(), bytes.get_u64());
                take(position, digest, &bytes[..length as usize]);
                bytes.advance(length as usize);
            }
        };
        for range in &part.in_file {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            let read = self.file.as_ref().ok_or_else(lost)?.read_exact_at(&mut bytes, range.start);
            read.map_err(|error| self.fault(&error))?;
            take_all(&bytes);
        }
        take_all(&part.in_memory);
        Ok(())
    }

    pub fn cells(&self, part: usize, shift: u32) -> Result<Vec<Cell>, Fault> {
        let mut tally = Tally::default();
        self.for_each(part, |position, digest, _| tally.add(Cell(position >> shift, 1, digest)))?;
        Ok(tally.cells())
    }

    /// Equal rows give one entry for each of their spellings, with the sum of all their digests.
    pub fn entries(&self, part: usize, spans: &[Span]) -> Result<Vec<Entry>, Fault> {
        let spans: Vec<_> = spans.iter().map(|span| (*span, part)).collect();
        let mut found = BTreeMap::<_, (u64, BTreeSet<Vec<u8>>)>::new();
        self.for_each(part, |position, digest, key| {
            if part_of(&spans, position).is_some() {
                let (sum, spellings) = found.entry((position, digest)).or_default();
                *sum = sum.wrapping_add(digest);
                spellings.insert(key.to_vec());
            }
        })?;
        let mut entries = Vec::new();
        for ((position, _), (digest, spellings)) in found {
            for key in spellings {
                entries.push(Entry { position, digest, key: Row::from_encoded(key)? });
            }
        }
        Ok(entries)
    }
}

#[cfg(test)]
mod tests {
    use toklat_protocol::Value;

    use super::*;

    #[test]
    fn what_is_spilled_comes_back_in_its_part() {
        let parts = [vec![Span(0, 9), Span(15, 19)], vec![Span(20, 29)]];
        let mut gathered = Gathered::new(&std::env::temp_dir(), &parts);
        let entry = |position: i64| {
            let key = Row::from_iter([Value::Binary(&vec![position as u8; 1 << 20])]);
            Entry { position, digest: 1, key }
        };
        (0..40).for_each(|nth| gathered.add(&entry(nth * 7 % 40)).unwrap());
        assert!(gathered.file.is_some() && gathered.bytes_in_memory <= MOST_BYTES_IN_MEMORY);
        assert_eq!(gathered.cells(0, 8), Ok(vec![Cell(0, 15, 15)]));
        assert!(gathered.entries(1, &[Span::ALL]) == Ok((20..30).map(entry).collect()));
    }
}
