//! What the demo does and says. Every value that it shows is read from the databases.

use std::collections::BTreeSet;
use std::io::{self, IsTerminal};
use std::time::Duration;

use rusqlite::types::Value;

use super::stage::{Contents, SITES, Stage};
use crate::admin::api::{ConflictEntry, Pausable, Request, SiteRequest};
use crate::admin::client::Client;
use crate::cli::output::{self, indented, say, table};
use crate::cli::remote::with_client;
use crate::cli::{conflicts, wait};
use crate::failure::Failure;

const LONDON: &str = SITES[0];
const PARIS: &str = SITES[1];
const TOKYO: &str = SITES[2];
const PATIENCE: Duration = Duration::from_secs(15);
const READING_PAUSE: Duration = Duration::from_millis(1200);

pub async fn tell(stage: &Stage) -> Result<(), Failure> {
    with_client(&stage.config, async |client| {
        let mut story = Story { stage, client, chapter: 0 };
        story.introduce().await?;
        story.write_everywhere().await?;
        story.write_apart().await?;
        story.heal().await?;
        story.show_conflicts().await?;
        story.conclude().await
    })
    .await
}

struct Story<'a> {
    stage: &'a Stage,
    client: &'a mut Client,
    chapter: u8,
}

impl Story<'_> {
    async fn introduce(&mut self) -> Result<(), Failure> {
        say!("An auction house has offices in London, Paris and Tokyo. Each has a SQLite");
        say!("file of its own, with a Toklat node beside it. Starting the three nodes...");
        self.catch_up(SITES.len()).await
    }

    async fn write_everywhere(&mut self) -> Result<(), Failure> {
        self.begin("Write anywhere, with plain SQL").await;
        self.write(LONDON, "insert into accounts values (1, 'Ann', 100)")?;
        self.write(PARIS, "insert into lots values (1, 'Clock', 10, 'Ann')")?;
        self.write(TOKYO, "insert into lots values (2, 'Chair', 5, 'Ann')")?;
        self.catch_up(SITES.len()).await?;
        say!("\n  Each row arrives at the other two sites:\n");
        self.show_sites().map(drop)
    }

    async fn write_apart(&mut self) -> Result<(), Failure> {
        self.begin("Tokyo is cut off, and both sides go on changing the same rows").await;
        self.set_partition(true).await?;
        self.write(LONDON, "update accounts set balance = balance + 50 where id = 1")?;
        self.write(LONDON, "update lots set title = 'Old clock' where id = 1")?;
        self.catch_up(2).await?;
        self.write(PARIS, "update lots set bid = 40, bidder = 'Bea' where id = 1")?;
        self.write(PARIS, "delete from lots where id = 2")?;
        self.catch_up(2).await?;
        say!();
        self.write(TOKYO, "update accounts set balance = balance - 30 where id = 1")?;
        self.write(TOKYO, "update lots set title = 'Brass clock' where id = 1")?;
        self.write(TOKYO, "update lots set bid = 25, bidder = 'Cho' where id = 1")?;
        self.write(TOKYO, "update lots set bid = 8 where id = 2")?;
        self.begin("The sites now disagree").await;
        self.show_sites().map(drop)
    }

    async fn heal(&mut self) -> Result<(), Failure> {
        self.begin("The links come back, and every site applies the same rules").await;
        say!("  balance       delta        both sides' changes add up");
        say!("  bid, bidder   maximum      the highest bid wins, and its bidder with it");
        say!("  title         latest       the later change wins (the default)");
        say!("  a whole row   on_delete    a delete beats an update (the default)");
        self.set_partition(false).await?;
        self.catch_up(SITES.len()).await
    }

    async fn show_conflicts(&mut self) -> Result<(), Failure> {
        self.begin("What lost is not gone: the conflict log keeps both sides").await;
        let request = SiteRequest::Conflicts { number: None, table: None, limit: 20 };
        let entries: Vec<ConflictEntry> = self.client.at_site(LONDON, request).await?;
        let rows = entries.iter().rev().map(|ConflictEntry { id, conflict, .. }| {
            let decisions = conflict.decisions.iter().map(|d| conflicts::explain(conflict, d));
            let row = format!("{} {}", conflict.table, output::row(&conflict.key));
            vec![id.clone(), row, decisions.collect::<Vec<_>>().join("; ")]
        });
        say!("{}", indented(&table(&["id", "row", "decision"], rows)));
        Ok(())
    }

    async fn conclude(&mut self) -> Result<(), Failure> {
        self.begin("The result").await;
        if !self.show_sites()? {
            return Err(Failure::Failed("the sites differ, which is a bug in Toklat".to_owned()));
        }
        say!("\n  All three sites are equal.");
        Ok(())
    }

    async fn begin(&mut self, title: &str) {
        if io::stdout().is_terminal() {
            tokio::time::sleep(READING_PAUSE).await;
        }
        self.chapter += 1;
        say!("\n{}. {title}\n", self.chapter);
    }

    fn write(&self, site: &str, sql: &str) -> Result<(), Failure> {
        say!("  {site:>6}> {sql}");
        self.stage.execute(site, sql)
    }

    /// Among the first `count` sites.
    async fn catch_up(&mut self, count: usize) -> Result<(), Failure> {
        let sites = &self.stage.config.cluster.sites[..count];
        wait::until_applied(self.client, sites, PATIENCE).await
    }

    async fn set_partition(&mut self, paused: bool) -> Result<(), Failure> {
        for (from, to) in [(TOKYO, LONDON), (TOKYO, PARIS), (LONDON, TOKYO), (PARIS, TOKYO)] {
            let target = Pausable::Link { from: from.to_owned(), to: to.to_owned() };
            self.client.call::<bool>(&Request::SetPaused { target, paused }).await?;
        }
        Ok(())
    }

    /// Prints the sites side by side, and returns whether they are equal.
    fn show_sites(&self) -> Result<bool, Failure> {
        let sites = SITES.iter().map(|site| self.stage.contents(site));
        let sites: Vec<Contents> = sites.collect::<Result<_, _>>()?;
        let places: BTreeSet<_> = sites.iter().flat_map(Contents::keys).collect();
        let rows = places.into_iter().map(|place @ (table, id, position, column)| {
            let row = if *position == 1 { format!("{table} id={id}") } else { String::new() };
            let values: Vec<_> = sites.iter().map(|site| site.get(place)).collect();
            let mark = if all_equal(&values) { "" } else { "<- differs" };
            let cells = values.into_iter().map(cell).chain([mark.to_owned()]);
            [row, column.clone()].into_iter().chain(cells).collect()
        });
        say!("{}", indented(&table(&["", "", LONDON, PARIS, TOKYO, ""], rows)));
        Ok(all_equal(&sites))
    }
}

fn all_equal<T: PartialEq>(items: &[T]) -> bool {
    items.windows(2).all(|pair| pair[0] == pair[1])
}

fn cell(value: Option<&Value>) -> String {
    match value {
        None => "(no row)".to_owned(),
        Some(Value::Integer(number)) => number.to_string(),
        Some(Value::Text(text)) => text.clone(),
        Some(other) => format!("{other:?}"),
    }
}
