//! The descent on tables in memory.

use std::collections::BTreeSet;

use toklat_protocol::Value;
use xxhash_rust::xxh3::xxh3_64;

use super::*;
use crate::verify::gathered::{Gathered, Tally, part_of};

/// Rows are pairs of a position and a value.
#[derive(Default)]
struct Tables {
    rows: Vec<Vec<(i64, u64)>>,
    /// At each read, the first side is ahead in this many rows, each time in others.
    in_flight: usize,
    size: u64,
    reads: usize,
    rows_read: usize,
    largest_answer: usize,
    items_sent: usize,
    gathered: Vec<Gathered>,
    suspects: BTreeSet<i64>,
}

impl Tables {
    /// Two equal sides.
    fn of(positions: impl Iterator<Item = i64>) -> Tables {
        let rows: Vec<_> = positions.map(|position| (position, 0)).collect();
        Tables { rows: vec![rows.clone(), rows], ..Tables::default() }
    }

    fn read(&mut self, spans: &[Span]) -> Vec<Vec<Entry>> {
        self.reads += 1;
        let mut sides = self.rows.clone();
        for nth in 0..self.in_flight {
            let at = hash(&[self.reads as u64, nth as u64]) as usize % sides[0].len();
            sides[0][at].1 += 1000;
        }
        let spans: Vec<_> = spans.iter().map(|span| (*span, 0)).collect();
        sides.iter_mut().for_each(|side| side.retain(|row| part_of(&spans, row.0).is_some()));
        self.rows_read += sides[0].len();
        let entry = |(position, value): (i64, u64)| Entry {
            position,
            digest: hash(&[position.cast_unsigned(), value]),
            key: Row::from_iter([Value::Integer(position)]),
        };
        sides.into_iter().map(|side| side.into_iter().map(entry).collect()).collect()
    }

    fn send<T>(&mut self, answers: Vec<Vec<T>>) -> Outcome<Vec<Vec<T>>> {
        self.items_sent += answers[0].len();
        self.largest_answer = answers.iter().map(Vec::len).fold(self.largest_answer, usize::max);
        Ok(answers)
    }

    async fn compare(&mut self, axis: Axis) -> Vec<i64> {
        let positions = || self.rows.iter().flatten().map(|row| row.0);
        let extent = Span(positions().min().unwrap(), positions().max().unwrap());
        let rows = self.rows.iter().map(Vec::len).max().unwrap() as u64;
        let shift = first_shift(if axis == Axis::Key { extent } else { Span::ALL }, rows);
        descend(self, axis, Span::ALL, shift).await.unwrap();
        assert_eq!(self.size, rows);
        self.suspects.iter().copied().collect()
    }
}

fn hash(numbers: &[u64]) -> u64 {
    xxh3_64(&Vec::from_iter(numbers.iter().flat_map(|number| number.to_le_bytes())))
}

fn hashed(count: u64) -> impl Iterator<Item = i64> {
    (0..count).map(|number| hash(&[number]).cast_signed())
}

#[async_trait]
impl Sides for Tables {
    async fn cells(&mut self, spans: &[Span], shift: u32) -> Outcome<Vec<Vec<Cell>>> {
        let cells = |entries: Vec<Entry>| {
            let mut tally = Tally::default();
            entries.iter().for_each(|e| tally.add(Cell(e.position >> shift, 1, e.digest)));
            tally.cells()
        };
        let answers = self.read(spans).into_iter().map(cells).collect();
        self.send(answers)
    }

    fn note_size(&mut self, rows: u64) {
        self.size += rows;
    }

    async fn gather(&mut self, parts: &[Vec<Span>]) -> Outcome<()> {
        let gather = |entries: Vec<Entry>| {
            let mut gathered = Gathered::new(&std::env::temp_dir(), parts);
            entries.iter().for_each(|entry| gathered.add(entry).unwrap());
            gathered
        };
        self.gathered = self.read(&parts.concat()).into_iter().map(gather).collect();
        Ok(())
    }

    async fn gathered_cells(&mut self, part: usize, shift: u32) -> Outcome<Vec<Vec<Cell>>> {
        self.send(self.gathered.iter().map(|side| side.cells(part, shift).unwrap()).collect())
    }

    async fn gathered(&mut self, part: usize, spans: &[Span]) -> Outcome<Vec<Vec<Entry>>> {
        self.send(self.gathered.iter().map(|side| side.entries(part, spans).unwrap()).collect())
    }

    fn portion(&self) -> u64 {
        8000
    }

    async fn suspect(&mut self, keys: Vec<(usize, Row)>) -> Outcome<()> {
        for (_, key) in keys {
            let Some(Value::Integer(position)) = key.values().next() else { panic!("{key:?}") };
            self.suspects.insert(position);
        }
        Ok(())
    }
}

#[tokio::test]
async fn a_few_differences_cost_one_read_and_little_traffic() {
    let mut tables = Tables::of(-50_000..50_000);
    tables.rows[1][7].1 = 1;
    tables.rows[1].remove(60_000);
    tables.rows[0].push((50_000, 0));
    assert_eq!(tables.compare(Axis::Key).await, [-49_993, 10_000, 50_000]);
    assert!(tables.rows_read < 102_000, "{} rows read", tables.rows_read);
    assert!(tables.items_sent < 1000, "{} items sent", tables.items_sent);
}

#[tokio::test]
async fn rows_in_flight_neither_hide_a_difference_nor_prolong_the_descent() {
    for (axis, mut tables) in
        [(Axis::Key, Tables::of(0..100_000)), (Axis::Hash, Tables::of(hashed(100_000)))]
    {
        tables.in_flight = 150;
        tables.rows[1][500].1 = 1;
        let suspects = tables.compare(axis).await;
        assert!(suspects.contains(&tables.rows[1][500].0));
        assert!(suspects.len() <= 151 && tables.reads <= 3, "{} reads", tables.reads);
    }
}

#[tokio::test]
async fn crowded_keys_and_the_ends_of_the_range_are_reached() {
    let mut tables = Tables::of((0..40_000).chain([i64::MIN, i64::MAX]));
    for at in [39_999, 40_000, 40_001] {
        tables.rows[1][at].1 = 1;
    }
    assert_eq!(tables.compare(Axis::Key).await, [i64::MIN, 39_999, i64::MAX]);
    assert!(tables.items_sent < 10_000, "{} items sent", tables.items_sent);
}

#[tokio::test]
async fn when_everything_differs_answers_stay_small_and_the_table_is_read_twice() {
    let mut tables = Tables::of(hashed(70_000));
    tables.rows.push(Vec::new());
    assert_eq!(tables.compare(Axis::Hash).await.len(), 70_000);
    assert_eq!(tables.reads, 2);
    assert!(tables.largest_answer < 10_000, "{} items at once", tables.largest_answer);
}

#[tokio::test]
async fn equal_rows_are_counted() {
    let mut tables = Tables::of(std::iter::repeat_n(5, 40_000).chain([9, 9, 11, 11]));
    tables.rows[1].remove(0);
    tables.rows[1].retain(|row| row.0 != 9);
    assert_eq!(tables.compare(Axis::Hash).await, [5, 9]);
    assert!(tables.items_sent < 100, "{} items sent", tables.items_sent);
}
