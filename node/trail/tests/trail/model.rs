//! Any run of operations leaves a trail equal to a plain list of records.

use proptest::prelude::*;

use super::*;

#[derive(Debug, Clone)]
enum Step {
    Append { back: u8, span: u8, pieces: u8, filler_bytes: usize, is_whole: bool },
    Sync,
    Purge { back: u8 },
    CutBack { back: u8 },
    Reopen,
    Follow,
    Seek { back: u8 },
}

fn step() -> impl Strategy<Value = Step> {
    let filler_bytes = prop_oneof![0..50usize, 0..40_000usize];
    let append = (0..3u8, 1..6u8, 1..4u8, filler_bytes, prop::bool::weighted(0.9));
    prop_oneof![
        8 => append.prop_map(|(back, span, pieces, filler_bytes, is_whole)| {
            Step::Append { back, span, pieces, filler_bytes, is_whole }
        }),
        1 => Just(Step::Sync),
        1 => (0..20u8).prop_map(|back| Step::Purge { back }),
        1 => (0..8u8).prop_map(|back| Step::CutBack { back }),
        1 => Just(Step::Reopen),
        3 => Just(Step::Follow),
        2 => (0..20u8).prop_map(|back| Step::Seek { back }),
    ]
}

fn check_next(reader: &mut Reader, model: &[Vec<Chunk>]) {
    let position = reader.position();
    if model.first().is_some_and(|first| position < first[0].after()) {
        assert!(matches!(reader.next_record(), Err(TrailError::Purged { .. })));
    } else {
        let expected = model.iter().find(|record| end_of(record) > position.0);
        assert_eq!(reader.next_record().unwrap().as_ref(), expected);
    }
}

fn check(segment_bytes: u64, steps: Vec<Step>) {
    let (dir, mut trail) = trail_of(segment_bytes, &[]);
    let mut reader = trail.reader(Clock::ZERO);
    let mut model: Vec<Vec<Chunk>> = Vec::new();
    for step in steps {
        let end = model.last().map_or(0, |last| end_of(last) as u8);
        let behind = |back: u8| Clock(end.saturating_sub(back).into());
        match step {
            Step::Append { back, span, pieces, filler_bytes, is_whole } => {
                let after = end.saturating_sub(back);
                let record = record_in_pieces(after, after + span, pieces, filler_bytes);
                append(&trail, &record[..record.len() - usize::from(!is_whole)]).unwrap();
                model.extend((is_whole && after + span > end).then_some(record));
            }
            Step::Sync => {
                trail.sync().unwrap();
                assert_eq!(trail.extent().durable_end(), behind(0));
            }
            Step::Purge { back } => {
                trail.purge(behind(back)).unwrap();
                let left = records(&mut trail.reader(trail.extent().start)).len();
                let gone = model.drain(..model.len() - left).next_back();
                assert!(gone.is_none_or(|gone| left > 0 && end_of(&gone) <= behind(back).0));
            }
            Step::CutBack { back } => {
                trail.cut_back(behind(back)).unwrap();
                model.retain(|record| end_of(record) <= behind(back).0);
            }
            Step::Reopen => {
                trail = Trail::open_with(dir.path(), ORIGIN, segment_bytes).unwrap();
                reader = trail.reader(reader.position());
            }
            Step::Follow => check_next(&mut reader, &model),
            Step::Seek { back } => {
                reader = trail.reader(behind(back));
                check_next(&mut reader, &model);
            }
        }
        let extent = trail.extent();
        assert_eq!(extent.start, model.first().map_or(Clock::ZERO, |first| first[0].after()));
        assert_eq!(extent.end().0, model.last().map_or(0, |last| end_of(last)));
        assert!(extent.durable_end() <= extent.end());
        assert_eq!(extent.bytes, bytes_on_disk(&dir));
    }
    assert_eq!(records(&mut trail.reader(trail.extent().start)), model);
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::with_cases(96) })]

    #[test]
    fn a_trail_behaves_like_a_list(
        segment_bytes in prop::sample::select(&[RECORD_PER_SEGMENT, 300, 150_000, ONE_SEGMENT][..]),
        steps in prop::collection::vec(step(), 0..50),
    ) {
        check(segment_bytes, steps);
    }
}
