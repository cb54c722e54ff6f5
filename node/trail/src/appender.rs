//! Adds records to the end of a trail, chunk by chunk.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use toklat_protocol::{Checkpoint, Chunk, Clock, MAX_CHUNK_BYTES};

use crate::error::Doing;
use crate::format::{Due, Header, Prefix};
use crate::segment::{Boundary, Span};
use crate::store::{Store, Writer, lock};
use crate::{Damage, TrailError};

/// The one writer of a trail. Dropping it takes back an unfinished record.
#[derive(Debug)]
pub struct Appender {
    store: Arc<Store>,
    due: Due,
    unfinished: Option<Unfinished>,
}

/// Where a record is being written. Nobody else sees it, or its new segment, until it is whole.
#[derive(Debug)]
struct Unfinished {
    span: Span,
    file: Arc<File>,
}

impl Unfinished {
    fn write(&mut self, bytes: &[u8]) -> Result<(), TrailError> {
        self.file.write_all_at(bytes, self.span.length).doing("write", &self.span.segment.path)?;
        self.span.length += bytes.len() as u64;
        Ok(())
    }
}

impl Appender {
    pub(crate) fn claim(store: &Arc<Store>) -> Result<Appender, TrailError> {
        store.check_writable()?;
        let mut writer = lock(&store.writer);
        if writer.has_appender {
            return Err(TrailError::Busy);
        }
        store.trim(&mut writer)?;
        let mut state = lock(&store.state);
        // An fsync may have failed since the trim, and then its records are still to be dropped.
        state.sync_failed &= state.extent.durable_end() < state.extent.end();
        writer.has_appender = true;
        Ok(Appender { store: store.clone(), due: Due::default(), unfinished: None })
    }

    /// A record may overlap the end of the trail. One that adds nothing is dropped.
    ///
    /// After an error the unfinished record is gone, and chunk 0 of a record is due.
    pub fn append(&mut self, chunk: &Chunk) -> Result<(), TrailError> {
        let store = self.store.clone();
        let mut writer = lock(&store.writer);
        self.try_append(&mut writer, chunk).inspect_err(|_| {
            (self.due, self.unfinished) = (Due::default(), None);
            store.trim_or_warn(&mut writer);
        })
    }

    fn try_append(&mut self, writer: &mut Writer, chunk: &Chunk) -> Result<(), TrailError> {
        let store = &self.store;
        let bad_chunk = |cause| TrailError::BadChunk { dir: store.folder.dir.clone(), cause };
        let prefix = Prefix::of(chunk);
        if prefix.chunk_bytes > MAX_CHUNK_BYTES {
            return Err(bad_chunk(Damage::Oversized(prefix.chunk_bytes)));
        }
        self.due = self.due.accept(chunk, store.folder.origin).map_err(bad_chunk)?;

        let state = lock(&store.state);
        store.check_no_sync_failed(&state)?;
        let end = state.extent.written.as_ref().map(|last| last.clock);
        drop(state);
        if let Some(end) = end {
            if chunk.after() > end {
                return Err(TrailError::Gap { after: chunk.after(), end });
            }
            if prefix.end.is_some_and(|record_end| record_end <= end) {
                self.unfinished = None;
                return store.trim(writer);
            }
        }

        let mut record = match self.unfinished.take() {
            Some(record) => record,
            None => self.begin_record(writer, end, chunk.after())?,
        };
        record.write(&[&prefix.encode()[..], chunk.as_bytes()].concat())?;
        match chunk.checkpoint() {
            None => self.unfinished = Some(record),
            Some(checkpoint) => {
                self.publish(record, chunk.after(), checkpoint);
                writer.has_excess = false;
            }
        }
        Ok(())
    }

    fn begin_record(
        &self,
        writer: &mut Writer,
        end: Option<Clock>,
        after: Clock,
    ) -> Result<Unfinished, TrailError> {
        let store = &self.store;
        if writer.has_excess {
            store.trim(writer)?;
        }
        writer.has_excess = true;
        let state = lock(&store.state);
        store.check_no_sync_failed(&state)?;
        if let (Some(span), Some(file)) = (state.spans.last(), &state.file)
            && span.length < store.check_writable()?
        {
            return Ok(Unfinished { span: span.clone(), file: file.clone() });
        }
        drop(state);

        // Recovery reads only the last segment, so this one must be durable before the next exists.
        store.sync()?;
        let base = end.unwrap_or(after);
        let segment = Arc::new(store.folder.segment(base));
        let file = Arc::new(File::create_new(&segment.path).doing("create", &segment.path)?);
        let mut record = Unfinished { span: Span { segment, length: 0 }, file };
        record.write(&Header { origin: store.folder.origin, base, start: after }.encode())?;
        store.folder.sync()?;
        Ok(record)
    }

    fn publish(&self, Unfinished { span, file }: Unfinished, after: Clock, last: &Checkpoint) {
        span.segment.mark(Boundary { offset: span.length, clock: last.clock });
        let written = Some(Arc::new(last.clone()));
        self.store.publish(|state| {
            if state.spans.is_empty() {
                state.extent.start = after;
            }
            let before = state.spans.pop_if(|last| Arc::ptr_eq(&last.segment, &span.segment));
            state.extent.bytes += span.length - before.map_or(0, |before| before.length);
            state.extent.written = written;
            state.spans.push(span);
            state.file = Some(file);
        });
    }
}

impl Drop for Appender {
    fn drop(&mut self) {
        if let Ok(mut writer) = self.store.writer.lock() {
            self.store.trim_or_warn(&mut writer);
            writer.has_appender = false;
        }
    }
}

#[cfg(test)]
mod tests {
    use toklat_protocol::{Origin, RecordEncoder, TransactionHeader};

    use super::*;
    use crate::Trail;

    fn record(after: u64) -> Chunk {
        let (mut encoder, clock) = (RecordEncoder::new(Origin(1), Clock(after)), Clock(after + 1));
        encoder.begin(clock, &TransactionHeader::default(), &Arc::default());
        encoder.finish(Checkpoint { clock, ..Checkpoint::default() }).remove(0)
    }

    /// One durable record and one that is only written, on a disk that takes no write or fsync.
    fn on_failing_disk() -> (tempfile::TempDir, Trail, Appender) {
        let dir = tempfile::tempdir().unwrap();
        let trail = Trail::open(dir.path(), Origin(1)).unwrap();
        let mut appender = trail.appender().unwrap();
        appender.append(&record(0)).unwrap();
        trail.sync().unwrap();
        appender.append(&record(1)).unwrap();
        let full = File::options().write(true).open("/dev/full").unwrap();
        lock(&trail.store.state).file = Some(Arc::new(full));
        (dir, trail, appender)
    }

    #[test]
    fn a_full_disk_fails_one_append_only() {
        let (dir, trail, mut appender) = on_failing_disk();
        let error = appender.append(&record(2)).unwrap_err().to_string();
        assert!(error.contains(".trail") && error.contains("No space left"), "{error}");
        assert_eq!(trail.extent().end(), Clock(2));

        appender.append(&record(2)).unwrap();
        trail.sync().unwrap();
        assert_eq!(Trail::read_only(dir.path(), Origin(1)).unwrap().extent().end(), Clock(3));
    }

    #[test]
    fn what_a_failed_fsync_covered_is_written_again_before_it_counts() {
        let (dir, trail, mut appender) = on_failing_disk();
        assert!(matches!(trail.sync(), Err(TrailError::Io { action: "fsync", .. })));
        assert!(matches!(trail.sync(), Err(TrailError::SyncFailed { .. })));
        assert!(matches!(appender.append(&record(2)), Err(TrailError::SyncFailed { .. })));
        assert_eq!((trail.extent().durable_end(), trail.extent().end()), (Clock(1), Clock(1)));
        assert_eq!(Trail::read_only(dir.path(), Origin(1)).unwrap().extent().end(), Clock(1));

        drop(appender);
        trail.appender().unwrap().append(&record(1)).unwrap();
        trail.sync().unwrap();
        assert_eq!(trail.extent().durable_end(), Clock(2));
    }
}
