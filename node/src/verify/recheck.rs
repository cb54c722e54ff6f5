//! Reads suspects as of one clock at all sites, and reports or mends those that differ even then.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::task::block_in_place;
use tokio::time::timeout;
use toklat_converge::{Counted, Reading, Rebased, Rows};
use toklat_protocol::{Clock, Row, Value};
use toklat_site::compare::{Mend, Pace, Selection};
use xxhash_rust::xxh3::xxh3_64;

use super::api::{Event, Mends, TableReport};
use super::descent::Outcome;
use super::judge::{Judge, Transfer, Version, mend};
use super::pass::Pass;
use super::run::{Goal, Run};
use super::station::Ask;
use super::suspect::{self, Answer, Suspect, by_value};
use super::{readiness, recent};
use crate::admin::api::AdminError;
use crate::apply::as_of::Moment;

/// How many rows are read at once starts low, and follows their size.
const FIRST_PORTION: usize = 128;
const LARGEST_PORTION: usize = 4096;
/// Without a key, each portion costs scans of the table.
const LARGEST_KEYLESS_PORTION: usize = 32_768;
const PORTION_BYTES: usize = 2 << 20;
/// A request can take twice this.
const MOST_WRITTEN_BYTES: usize = 6 << 20;
/// Rows that wait for others to get out of their way.
const MOST_DEFERRED_ROWS: usize = 20_000;
/// Each costs a transaction, so the search for the rows at fault is given up after this many.
const MOST_REFUSALS: usize = 200;
/// For one portion, during which the sites hold their watermarks.
const PATIENCE: Duration = Duration::from_secs(120);
const REFUSAL: &str = "a row cannot be mended at site";
const MOST_TRIES: usize = 4;
/// Past this many differences, one that is found twice is counted twice.
const MOST_REMEMBERED: usize = 1 << 19;

/// A suspect that differs, with its version at each site.
type Culprit = (Suspect, Vec<Version>);

/// A row that is to be written at a site.
struct Correction {
    suspect: Suspect,
    mend: Mend,
    wanted: Counted,
}

pub struct Recheck<'a> {
    pub run: &'a mut Run,
    pub goal: &'a Goal,
    pub pass: &'a Pass,
    pub report: &'a mut TableReport,
    pub portion: usize,
    /// The table's pass over all sites.
    pub whole: &'a Pass,
    /// The differences that were counted in any pass, each with that pass's number of sites.
    counted: &'a mut HashMap<u64, usize>,
    pending: BTreeMap<Vec<u8>, Suspect>,
    /// Those whose mends were refused, to be tried together.
    deferred: BTreeMap<Vec<u8>, Suspect>,
    deferred_bytes: usize,
    refusals: usize,
    /// Sent once no clock is held for them, since their reader may be slow.
    scripts: Vec<Event>,
    pace: Pace,
    /// Up to here, all sites had every change before their rows were listed.
    since: Clock,
}

impl<'a> Recheck<'a> {
    pub fn new(
        run: &'a mut Run,
        goal: &'a Goal,
        (whole, pass): (&'a Pass, &'a Pass),
        report: &'a mut TableReport,
        counted: &'a mut HashMap<u64, usize>,
    ) -> Recheck<'a> {
        let (plan, watermarks) = (run.node.control.plan(), run.node.trails.watermarks());
        let lives = pass.sites.iter().filter_map(|site| plan.origin(site));
        Recheck {
            since: lives.map(|life| watermarks.get(life)).min().unwrap_or_default(),
            pace: Pace::new(run.rate),
            run,
            goal,
            pass,
            report,
            portion: FIRST_PORTION,
            whole,
            counted,
            pending: BTreeMap::new(),
            deferred: BTreeMap::new(),
            deferred_bytes: 0,
            refusals: 0,
            scripts: Vec::new(),
        }
    }

    /// Takes keys, each with the site that has it.
    pub async fn add(&mut self, keys: Vec<(usize, Row)>) -> Outcome<()> {
        if !keys.is_empty() && !self.run.can_recheck {
            let problem = "rows may differ, and that can be decided only while all sites replicate";
            return Err(AdminError::Unavailable(problem.to_owned()));
        }
        for (site, key) in keys {
            self.pending.entry(self.pass.identity(&key)).or_default().0.push((site, key));
        }
        while self.pending.len() >= self.portion {
            self.settle_portion().await?;
        }
        Ok(())
    }

    pub async fn finish(&mut self) -> Outcome<()> {
        while !self.pending.is_empty() {
            self.settle_portion().await?;
        }
        self.settle_deferred().await
    }

    async fn settle_portion(&mut self) -> Outcome<()> {
        let (mut count, mut bytes, mut met) = (0, 0, HashSet::new());
        let has_room = |_: &Vec<u8>, suspect: &mut Suspect| {
            let key = suspect.any();
            let fits = count < self.portion && bytes < PORTION_BYTES && met.insert(by_value(key));
            if fits {
                (count, bytes) = (count + 1, bytes + key.as_bytes().len());
            }
            fits
        };
        let suspects = Vec::from_iter(self.pending.extract_if(.., has_room).map(|(_, it)| it));
        self.pace.spend(suspects.len() as u64).await;
        self.settle(suspects, false).await?;
        for script in std::mem::take(&mut self.scripts) {
            self.run.tell(script).await;
        }
        if self.deferred.len() >= MOST_DEFERRED_ROWS || self.deferred_bytes >= 2 * PORTION_BYTES {
            self.settle_deferred().await?;
        }
        Ok(())
    }

    async fn settle_deferred(&mut self) -> Outcome<()> {
        self.deferred_bytes = 0;
        let suspects = std::mem::take(&mut self.deferred).into_values().collect();
        self.settle(suspects, true).await
    }

    /// Takes a later clock for what cannot be told as of this one.
    async fn settle(&mut self, mut suspects: Vec<Suspect>, is_last_try: bool) -> Outcome<()> {
        let mut obstacle = AdminError::Unavailable("rows without a key keep changing".to_owned());
        for _ in 0..MOST_TRIES {
            if suspects.is_empty() {
                break;
            }
            let settled = timeout(PATIENCE, self.settle_once(&suspects, is_last_try)).await;
            let stuck = "its rows stay locked by other transactions, or a site is far behind";
            match settled.map_err(|_| AdminError::Unavailable(stuck.to_owned()))? {
                Ok(unsure) => suspects = unsure,
                // The rows may be much larger than those before them.
                Err(AdminError::Unavailable(_)) if suspects.len() > 1 && !is_last_try => {
                    self.portion = suspects.len().div_ceil(8);
                    self.run.moments.let_go();
                    self.pending
                        .extend(suspects.drain(..).map(|it| (self.pass.identity(it.any()), it)));
                }
                Err(error @ AdminError::Unavailable(_)) => obstacle = error,
                Err(error) => return Err(error),
            }
            if !suspects.is_empty() {
                self.run.moments.let_go();
            }
        }
        if suspects.is_empty() { Ok(()) } else { Err(obstacle) }
    }

    /// Returns the suspects that are still open.
    async fn settle_once(
        &mut self,
        suspects: &[Suspect],
        is_last_try: bool,
    ) -> Outcome<Vec<Suspect>> {
        let moment = self.run.moments.current(&self.run.node).await?;
        let (mut unsure, mut culprits) = (Vec::new(), Vec::new());
        let mut judge = Judge { pass: self.pass, stored: HashMap::new() };
        for (suspect, versions) in suspects.iter().zip(self.read(&moment, suspects).await?) {
            match versions {
                Some(versions) if !judge.differs(&versions) => {}
                Some(versions) => culprits.push((suspect.clone(), versions)),
                None => unsure.push(suspect.clone()),
            }
        }
        judge.stored = self.ask_databases(&judge, &culprits).await?;
        culprits.retain(|(_, versions)| judge.differs(versions));
        unsure.extend(self.take_respelt(&mut culprits).await?);
        let mut corrections: Vec<Vec<Correction>> = Vec::new();
        corrections.resize_with(self.pass.sites.len(), Vec::new);
        for culprit in &culprits {
            let is_news = !is_last_try && self.count(&judge, culprit);
            if is_news || matches!(self.goal, Goal::Mend(_)) {
                self.correct(&judge, culprit, &mut corrections);
            }
        }
        for (site, corrections) in self.pass.sites.iter().zip(corrections) {
            match self.goal {
                _ if corrections.is_empty() => {}
                Goal::Mend(_) => self.write(&moment, site, &corrections, is_last_try).await?,
                _ => self.plan(site, corrections).await?,
            }
        }
        Ok(unsure)
    }

    /// Takes out the rows without a key that were written meanwhile in a spelling that no site had
    /// listed. Only some sites have counted those copies, so all must be asked about that one too.
    async fn take_respelt(&self, culprits: &mut Vec<Culprit>) -> Outcome<Vec<Suspect>> {
        let (pass, node) = (self.pass, &self.run.node);
        let keyless = culprits.iter_mut().map(|(suspect, _)| suspect);
        let keyless = keyless.filter(|suspect| !pass.selection().is_keyed(suspect.any()));
        let mut keyless: HashMap<_, _> = keyless.map(|it| (pass.identity(it.any()), it)).collect();
        if keyless.is_empty() || !(0..pass.sites.len()).any(|site| pass.respells(site)) {
            return Ok(Vec::new());
        }
        readiness::await_trails(node, &pass.sites).await?;
        let mut respelt = HashSet::new();
        let take = |row: Row| {
            let identity = pass.identity(&row);
            if keyless.get_mut(&identity).is_some_and(|suspect| suspect.learn(row)) {
                respelt.insert(identity);
            }
        };
        block_in_place(|| recent::rows(node, pass.selection(), self.since, take));
        let is_respelt = |it: &mut Culprit| respelt.contains(&pass.identity(it.0.any()));
        Ok(culprits.extract_if(.., is_respelt).map(|(suspect, _)| suspect).collect())
    }

    fn rows(&self, rows: Vec<Counted>) -> Rows {
        let selection = self.pass.selection();
        Rows { table: selection.table.clone(), columns: selection.columns.clone(), rows }
    }

    /// Per suspect, its version at each site, unless a site cannot tell.
    async fn read(
        &mut self,
        moment: &Moment,
        suspects: &[Suspect],
    ) -> Outcome<Vec<Option<Vec<Version>>>> {
        let selection = self.pass.selection();
        let widened = |key: &Row| {
            let values = key.values().chain(std::iter::repeat(Value::Null));
            Counted { row: values.take(selection.columns.len()).collect(), copies: 0 }
        };
        let sites = 0..self.pass.sites.len();
        let spellings = |at| Vec::from_iter(suspects.iter().map(|it| it.spellings(self.pass, at)));
        let spellings: Vec<Vec<Vec<&Row>>> = sites.map(spellings).collect();
        let mut reads = Vec::new();
        for (site, spellings) in self.pass.sites.iter().zip(&spellings) {
            let rows = spellings.iter().flatten().map(|key| widened(key)).collect();
            reads.push(moment.read(site, self.rows(rows)));
        }
        let (mut found, mut bytes) = (vec![Some(Vec::new()); suspects.len()], 1);
        for (site, mut reading) in try_join_all(reads).await?.into_iter().enumerate() {
            // History spells a row as its origin does, and so need not match a row that is right.
            reading.astray.retain(|_| self.whole.is_uniform());
            bytes = bytes.max(reading.rows.rows.iter().map(|it| it.row.as_bytes().len()).sum());
            let mut answers = answers(selection, reading)?.into_iter();
            for (versions, spellings) in found.iter_mut().zip(&spellings[site]) {
                let answers = Vec::from_iter(answers.by_ref().take(spellings.len()));
                match (versions.as_mut(), answers.into_iter().collect()) {
                    (Some(so_far), Some(all)) => {
                        so_far.push(suspect::version(self.pass, site, all))
                    }
                    _ => *versions = None,
                }
            }
        }
        let fitting = suspects.len() * PORTION_BYTES / bytes;
        let largest =
            if selection.key_width > 0 { LARGEST_PORTION } else { LARGEST_KEYLESS_PORTION };
        self.portion = fitting.clamp(1, largest.min(8 * self.portion));
        Ok(found)
    }

    /// What each doubtful value would become at the other site.
    async fn ask_databases(
        &self,
        judge: &Judge<'_>,
        culprits: &[Culprit],
    ) -> Outcome<HashMap<Transfer, Row>> {
        let mut doubts: BTreeMap<(usize, usize), Vec<Row>> = BTreeMap::new();
        for (_, versions) in culprits {
            for (site, column, value) in judge.doubts(versions) {
                doubts.entry((site, column)).or_default().push(value);
            }
        }
        let mut answers = HashMap::new();
        for ((site, column), mut values) in doubts {
            values.retain(|value| value.as_bytes().len() < PORTION_BYTES);
            let selection = self.pass.selection().clone();
            let ask = Ask::AsStored { selection, column, values: values.clone() };
            let stored: Vec<Option<Row>> = self.run.crew.ask(&self.pass.sites[site], ask).await?;
            for (value, stored) in values.into_iter().zip(stored) {
                answers.extend(stored.map(|stored| ((site, column, value), stored)));
            }
        }
        Ok(answers)
    }

    /// Returns false if it was reported before.
    fn count(&mut self, judge: &Judge<'_>, (suspect, versions): &Culprit) -> bool {
        let (key, sites) = (suspect.any(), self.pass.sites.len());
        let identity = xxh3_64(&self.whole.identity(key));
        // Two rows without a key that an exact pass tells apart have one identity in the lenient one.
        let is_same = |pass: &usize| *pass != sites || self.pass.selection().is_keyed(key);
        if self.counted.get(&identity).is_some_and(is_same) {
            return false;
        }
        if self.counted.len() < MOST_REMEMBERED {
            self.counted.insert(identity, sites);
        }
        self.report.differing_rows += 1;
        if (self.report.differences.len() as u64) < self.run.limit {
            self.report.differences.push(judge.describe(key, versions));
        }
        true
    }

    /// Adds what each site must write to have the row that wins.
    fn correct(&self, judge: &Judge<'_>, culprit: &Culprit, corrections: &mut [Vec<Correction>]) {
        let Some(direction) = self.goal.direction() else { return };
        let ((suspect, versions), selection) = (culprit, self.pass.selection());
        let key = suspect.any();
        let winner =
            direction(&selection.table, &selection.columns[..selection.identifying(key)], key);
        let is_refusal = |problem: &String| problem.starts_with(REFUSAL);
        let source = match self.pass.sites.iter().position(|site| *site == winner) {
            Some(source) => source,
            None if !self.whole.sites.contains(&winner) => return,
            None if self.report.problems.iter().any(is_refusal) => return,
            // The pass over all sites has made each of these equal to the winner.
            None => 0,
        };
        for site in (0..versions.len()).filter(|site| judge.needs_mending(versions, source, *site))
        {
            let steps = suspect::steps(&versions[site], &versions[source], selection.is_keyed(key));
            corrections[site].extend(steps.into_iter().map(|(present, wanted)| Correction {
                suspect: suspect.clone(),
                mend: mend(&present, &wanted),
                wanted,
            }));
        }
    }

    async fn plan(&mut self, site: &str, corrections: Vec<Correction>) -> Outcome<()> {
        let mut mends: Vec<Mend> = corrections.into_iter().map(|it| it.mend).collect();
        let planned = self.report.planned.entry(site.to_owned()).or_default();
        mends.iter().for_each(|mend| *planned += mend.into());
        if let Goal::Script(_) = self.goal {
            // What goes makes room for what comes.
            mends.sort_by_key(|mend| match mend {
                Mend::Delete { .. } => 0,
                Mend::Update { .. } => 1,
                Mend::Insert { .. } => 2,
            });
            let ask = Ask::Script { selection: self.pass.selection().clone(), mends };
            let statements = self.run.crew.ask(site, ask).await?;
            self.scripts.push(Event::Script { site: site.to_owned(), statements });
        }
        Ok(())
    }

    /// Rows that are refused are first put off, since what is in their way may go, or may have to
    /// change in the same transaction. At their last try they are halved, to write what can be.
    async fn write(
        &mut self,
        moment: &Moment,
        site: &str,
        corrections: &[Correction],
        is_last_try: bool,
    ) -> Outcome<()> {
        let mut stack = vec![corrections];
        while let Some(some) = stack.pop() {
            let bytes: usize = some.iter().map(|it| it.wanted.row.as_bytes().len()).sum();
            let rows = self.rows(some.iter().map(|it| it.wanted.clone()).collect());
            let result = match bytes {
                ..MOST_WRITTEN_BYTES => moment.rebase(site, rows, true).await,
                _ => {
                    Err(AdminError::Failed(format!("it has over {} MB", MOST_WRITTEN_BYTES >> 20)))
                }
            };
            match result {
                Ok(Rebased { inserted, updated, deleted }) => {
                    let done = Mends { inserts: inserted, updates: updated, deletes: deleted };
                    self.run.progress.send_modify(|it| it.rows_mended += done.total());
                    *self.report.mended.entry(site.to_owned()).or_default() += done;
                }
                Err(AdminError::Failed(_)) if !is_last_try => {
                    let keyed = |it: &Correction| {
                        (self.pass.identity(it.suspect.any()), it.suspect.clone())
                    };
                    self.deferred.extend(some.iter().map(keyed));
                    self.deferred_bytes += bytes;
                }
                Err(AdminError::Failed(_)) if some.len() > 1 && self.refusals < MOST_REFUSALS => {
                    self.refusals += 1;
                    stack.extend(some.chunks(some.len().div_ceil(2)));
                }
                Err(AdminError::Failed(why)) => {
                    let opening = format!("{REFUSAL} {site}");
                    if !self.report.problems.iter().any(|problem| problem.starts_with(&opening)) {
                        self.report.problems.push(format!("{opening}: {why}"));
                    }
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

/// In the selection's columns. `None` where the site cannot tell.
fn answers(selection: &Selection, reading: Reading) -> Outcome<Vec<Option<Answer>>> {
    let Reading { rows, present, astray, unsure } = reading;
    let places = selection.places(rows.columns.iter());
    let places = places.map_err(|fault| AdminError::Failed(fault.to_string()))?;
    let answer = |(index, (Counted { row, copies }, present)): (usize, (&Counted, u64))| {
        let values: Vec<Value<'_>> = row.values().collect();
        let as_of = Counted { row: places.iter().map(|at| values[*at]).collect(), copies: *copies };
        let is_astray = astray.binary_search(&index).is_ok();
        unsure.binary_search(&index).is_err().then_some(Answer { as_of, present, is_astray })
    };
    Ok(rows.rows.iter().zip(present).enumerate().map(answer).collect())
}
