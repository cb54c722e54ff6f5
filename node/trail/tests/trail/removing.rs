//! Purging the start of a trail and cutting back its end.

use super::*;

#[test]
fn purge_removes_whole_segments_but_never_the_last() {
    let (dir, trail) = trail_of(RECORD_PER_SEGMENT, &[10, 20, 30]);
    append(&trail, &record(25, 40)).unwrap();
    let mut overtaken = trail.reader(Clock(10));
    for (through, start, left) in [(19, 10, 3), (29, 20, 2), (99, 25, 1)] {
        trail.purge(Clock(through)).unwrap();
        assert_eq!((trail.extent().start, segments(&dir).len()), (Clock(start), left));
    }
    assert!(matches!(overtaken.next_chunk(), Err(TrailError::Purged { start: Clock(25) })));
    assert_eq!(ends(&mut trail.reader(Clock(25))), [40]);
    assert_eq!(trail.extent().durable_end(), Clock(40));
    assert_eq!(Trail::open(dir.path(), ORIGIN).unwrap().extent(), trail.extent());
}

#[test]
fn readers_find_their_place_after_a_cut() {
    for segment_bytes in [ONE_SEGMENT, RECORD_PER_SEGMENT] {
        let (_dir, trail) = trail_of(segment_bytes, &[10, 20, 30, 40]);
        let (mut before, mut beyond) = (trail.reader(Clock(10)), trail.reader(Clock(10)));
        before.next_record().unwrap();
        assert_eq!(ends(&mut beyond), [20, 30, 40]);

        trail.cut_back(Clock(29)).unwrap();
        assert_eq!((trail.extent().end(), trail.extent().durable_end()), (Clock(20), Clock(20)));
        append(&trail, &[record(20, 35), record(35, 45)].concat()).unwrap();
        assert_eq!(ends(&mut before), [35, 45]);
        assert_eq!(ends(&mut beyond), [45]);
    }
}

#[test]
fn a_reader_within_a_record_starts_over_only_if_that_record_is_cut() {
    let (_dir, trail) = trail_of(ONE_SEGMENT, &[]);
    let chunks = record_in_pieces(10, 20, 3, 9);
    append(&trail, &[chunks.clone(), record(20, 30)].concat()).unwrap();
    let mut reader = trail.reader(Clock(10));
    reader.next_chunk().unwrap();
    trail.cut_back(Clock(20)).unwrap();
    assert_eq!(reader.next_chunk().unwrap().as_ref(), Some(&chunks[1]));

    trail.cut_back(Clock(10)).unwrap();
    assert_eq!(trail.extent(), toklat_trail::Extent::default());
    append(&trail, &record(10, 15)).unwrap();
    assert_eq!(reader.next_chunk().unwrap(), record(10, 15).pop());
}
