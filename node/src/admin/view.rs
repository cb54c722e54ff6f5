//! LCRs as people read them.

use serde_json::Value as Json;
use toklat_protocol::{Clock, Row, Transaction, decode_record};
use toklat_trail::Trail;

use super::api::{LcrView, TrailPage};

/// A page ends with the record that takes it past this.
const PAGE_LCRS: usize = 2000;

pub fn lcrs<'a>(
    origin: &'a str,
    transaction: &'a Transaction,
) -> impl Iterator<Item = LcrView> + 'a {
    let header = &transaction.header;
    transaction.lcrs.iter().map(move |lcr| {
        let json = |row: Option<&Row>| row.map_or(Json::Null, |r| r.to_json(&lcr.shape.columns));
        LcrView {
            origin: origin.to_owned(),
            clock: lcr.clock,
            transaction_id: header.id,
            position: header.position.0,
            commit_time: header.commit_time.to_string(),
            tag: header.tag.clone(),
            table: lcr.shape.table.to_string(),
            operation: lcr.edit.name().to_owned(),
            old: json(lcr.edit.before()),
            new: json(lcr.edit.after()),
        }
    })
}

/// The LCRs that follow `after`, or the oldest that the trail still has. Blocks on the disk.
pub fn trail_page(trail: &Trail, origin: &str, after: Clock) -> Result<TrailPage, String> {
    let mut after = after.max(trail.extent().start);
    let mut reader = trail.reader(after);
    let mut page = Vec::new();
    while page.len() < PAGE_LCRS {
        let Some(record) = reader.next_record().map_err(|error| error.to_string())? else {
            return Ok(TrailPage { lcrs: page, next: None });
        };
        let transactions = decode_record(&record, after).map_err(|error| error.to_string())?;
        page.extend(transactions.iter().flat_map(|transaction| lcrs(origin, transaction)));
        after = reader.position();
    }
    Ok(TrailPage { lcrs: page, next: Some(after) })
}
