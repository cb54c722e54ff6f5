//! Has the server hash the rows.

use async_trait::async_trait;
use tokio_postgres::SimpleQueryRow;
use toklat_converge::Fault;
use toklat_site::compare::{Axis, Cell, Entry, Hashes, Pace, Selection, Sink, Span};

use super::subject::Subject;
use super::{PostgresReader, number, row_of};
use crate::sql;

impl PostgresReader {
    /// No index leads to a span of hashes, so under a limit the table is read in runs of pages.
    /// They share a snapshot, since an update moves its row.
    async fn paced(
        &self,
        subject: &Subject<'_>,
        (select, grouping): (String, &str),
        pace: &mut Pace,
        mut take: impl FnMut(&SimpleQueryRow) -> Result<u64, Fault>,
    ) -> Result<(), Fault> {
        let Some(stride) = pace.stride().filter(|_| subject.selection.axis == Axis::Hash) else {
            return self.stream(&format!("{select} {grouping}"), pace, take).await;
        };
        let rows_per_page = (subject.size.rows / subject.size.pages.max(1)).max(1);
        let step = stride.div_ceil(rows_per_page);
        sql::in_snapshot(&self.client, async {
            let pages = format!(
                "SELECT pg_relation_size({}) / current_setting('block_size')::int",
                subject.table.relation.oid
            );
            let pages = sql::row(&self.client, &pages).await?.get::<_, Option<i64>>(0);
            let pages = pages.unwrap_or_default().cast_unsigned();
            for first in (0..pages).step_by(step as usize) {
                let end = pages.min(first + step);
                let query = format!(
                    "{select} AND t.ctid >= '({first},0)' AND t.ctid < '({end},0)' {grouping}"
                );
                self.stream(&query, &mut Pace::new(None), &mut take).await?;
                pace.spend((end - first) * rows_per_page).await;
            }
            Ok(())
        })
        .await
    }
}

#[async_trait(?Send)]
impl Hashes for PostgresReader {
    async fn cells(
        &self,
        selection: &Selection,
        spans: &[Span],
        shift: u32,
        pace: &mut Pace,
        sink: Sink<'_, Cell>,
    ) -> Result<(), Fault> {
        let subject = self.subject(selection)?;
        let (position, digest) = (subject.position(), subject.digest());
        let outputs = format!("{position} >> {shift}, count(*), sum({digest})");
        let take = |row: &SimpleQueryRow| {
            let cell = Cell(number(row, 0)?, number(row, 1)?, number::<i128>(row, 2)? as u64);
            sink(cell).map(|()| cell.1)
        };
        self.paced(&subject, (subject.select(&outputs, spans), "GROUP BY 1"), pace, take).await
    }

    async fn entries(
        &self,
        selection: &Selection,
        spans: &[Span],
        pace: &mut Pace,
        sink: Sink<'_, Entry>,
    ) -> Result<(), Fault> {
        let subject = self.subject(selection)?;
        let width = subject.identifying();
        let outputs = [subject.position(), subject.digest()].into_iter();
        let outputs = sql::list(outputs.chain(subject.values(width)));
        let take = |row: &SimpleQueryRow| {
            let (position, digest) = (number(row, 0)?, number::<i64>(row, 1)?.cast_unsigned());
            let key = row_of(row, 2, &subject.columns[..width])?;
            sink(Entry { position, digest, key }).map(|()| 1)
        };
        self.paced(&subject, (subject.select(&outputs, spans), ""), pace, take).await
    }
}
