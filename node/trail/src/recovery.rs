//! Finds the last whole record, after a crash or for a cut. Nothing here changes a segment.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;

use toklat_protocol::{Checkpoint, Clock};

use crate::TrailError;
use crate::error::Doing;
use crate::folder::Folder;
use crate::segment::{Cursor, Span};

/// What remains of a trail.
#[derive(Debug, Default)]
pub struct Remainder {
    pub spans: Vec<Span>,
    pub last: Option<Arc<Checkpoint>>,
    pub losses: Vec<Loss>,
}

/// Bytes left out that hold a valid chunk after a bad one, which a torn write does not explain.
#[derive(Debug)]
pub struct Loss {
    file: PathBuf,
    offset: u64,
    pub cause: TrailError,
}

impl Loss {
    pub fn preserve(&self, folder: &Folder) -> Result<(), TrailError> {
        let copy = folder.keep_damaged(&self.file, self.offset)?;
        tracing::warn!("{}; the bytes cut off are kept in {}", self.cause, copy.display());
        Ok(())
    }
}

/// The segments in a folder, at their full length.
pub fn survey(folder: &Folder) -> Result<Vec<Span>, TrailError> {
    let mut spans = Vec::new();
    for segment in folder.list()? {
        match segment.path.metadata() {
            // The node that writes this folder has just removed it.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            metadata => {
                let length = metadata.doing("inspect", &segment.path)?.len();
                spans.push(Span { segment: Arc::new(segment), length });
            }
        }
    }
    Ok(spans)
}

/// Keeps the records that end at or below `through`. Reads segments from the newest on, and stops
/// at the first that has a record to keep: those before it were fsynced before it was created.
pub fn keep_through(mut spans: Vec<Span>, through: Clock) -> Result<Remainder, TrailError> {
    spans.retain(|span| span.segment.base < through);
    let mut remainder = Remainder { spans, ..Remainder::default() };
    while remainder.last.is_none()
        && let Some(Span { segment, length }) = remainder.spans.pop()
    {
        let mut cursor = match Cursor::open(&segment, length) {
            Err(TrailError::Corrupt { .. }) => continue,
            cursor => cursor?,
        };
        let outcome = scan(&mut cursor, through, &mut remainder.last);
        let kept = if remainder.last.is_some() { cursor.boundary.offset } else { 0 };
        match outcome {
            Err(cause @ TrailError::Corrupt { offset, .. }) => match cursor.finds_chunk(offset) {
                Ok(true) => {
                    remainder.losses.push(Loss { file: segment.path.clone(), offset: kept, cause });
                }
                Ok(false) | Err(TrailError::Corrupt { .. }) => {}
                Err(error) => return Err(error),
            },
            outcome => outcome?,
        }
        if kept > 0 {
            remainder.spans.push(Span { segment, length: kept });
        }
    }
    Ok(remainder)
}

fn scan(
    cursor: &mut Cursor,
    through: Clock,
    last: &mut Option<Arc<Checkpoint>>,
) -> Result<(), TrailError> {
    cursor.header()?;
    while !cursor.is_at_end()
        && cursor.boundary.clock < through
        && cursor.prefix()?.end <= Some(through)
    {
        if let Some(checkpoint) = cursor.chunk()?.checkpoint() {
            *last = Some(Arc::new(checkpoint.clone()));
        }
    }
    Ok(())
}
