//! Crashes, damaged files and folders that are not ours.

use super::*;

/// Three records, and the length of their one segment after each.
fn sample() -> (TempDir, Trail, Vec<Vec<Chunk>>, Vec<usize>) {
    let (dir, trail) = trail_of(ONE_SEGMENT, &[]);
    let written = vec![record(10, 20), record_in_pieces(20, 30, 3, 2), record(30, 40)];
    let length_after = |record: &Vec<Chunk>| {
        append(&trail, record).unwrap();
        trail.extent().bytes as usize
    };
    let lengths = written.iter().map(length_after).collect();
    (dir, trail, written, lengths)
}

#[test]
fn a_tail_torn_or_zeroed_at_any_byte_is_cut_off() {
    let (dir, _, written, lengths) = sample();
    let (path, whole) = segments(&dir).remove(0);
    for (length, zeros) in (0..=whole.len()).flat_map(|length| [(length, 0), (length, 300)]) {
        let torn = [&whole[..length], &vec![0; zeros]].concat();
        fs::write(&path, &torn).unwrap();
        let kept = lengths.iter().filter(|end| torn.starts_with(&whole[..**end])).count();

        let trail = Trail::open(dir.path(), ORIGIN).unwrap();
        assert_eq!(records(&mut trail.reader(Clock(10))), written[..kept], "at byte {length}");
        assert_eq!(trail.extent().durable, trail.extent().written);
        append(&trail, &written[kept..].concat()).unwrap();
        assert_eq!(fs::read(&path).unwrap(), whole);
    }
    assert!(files(dir.path(), "damaged").is_empty());
}

#[test]
fn a_last_segment_without_a_whole_record_is_removed() {
    let (dir, _) = trail_of(RECORD_PER_SEGMENT, &[10, 20, 30]);
    let before = segments(&dir);
    let (path, whole) = &before[1];
    for length in 0..whole.len() {
        fs::write(path, &whole[..length]).unwrap();
        assert_eq!(Trail::open(dir.path(), ORIGIN).unwrap().extent().durable_end(), Clock(20));
        assert_eq!(segments(&dir), before[..1]);
    }
}

fn flipped(bytes: &[u8], at: usize) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    // The lowest bit of the version, since any other makes it a newer one.
    bytes[at] ^= if at == 7 { 1 } else { 1 << (at % 8) };
    bytes
}

#[test]
fn opening_keeps_a_copy_of_what_follows_a_flipped_bit() {
    let (dir, _, written, lengths) = sample();
    let (path, whole) = segments(&dir).remove(0);
    for at in 0..whole.len() {
        let damaged = flipped(&whole, at);
        fs::write(&path, &damaged).unwrap();
        let kept = lengths.iter().filter(|end| **end <= at).count();

        let trail = Trail::open(dir.path(), ORIGIN).unwrap();
        assert_eq!(records(&mut trail.reader(Clock(10))), written[..kept], "at byte {at}");
        let copies = files(dir.path(), "damaged");
        assert_eq!(copies.len(), usize::from(kept < 2), "at byte {at}");
        for (copy, bytes) in copies {
            assert_eq!(bytes, damaged[trail.extent().bytes as usize..]);
            fs::remove_file(copy).unwrap();
        }
    }
}

#[test]
fn a_flipped_bit_in_an_old_segment_is_never_read_and_can_be_repaired() {
    let (dir, _, mut written, lengths) = sample();
    let (path, whole) = segments(&dir).remove(0);
    let open = || Trail::open_with(dir.path(), ORIGIN, whole.len() as u64).unwrap();
    written.push(record(40, 50));
    append(&open(), &written[3]).unwrap();
    for at in 0..whole.len() {
        fs::write(&path, flipped(&whole, at)).unwrap();
        let good = lengths.iter().filter(|end| **end <= at).count();
        let trail = open();
        assert_eq!(trail.extent().end(), Clock(50));

        let mut reader = trail.reader(Clock(10));
        for record in &written[..good] {
            assert_eq!(reader.next_record().unwrap().as_ref(), Some(record));
        }
        let Err(TrailError::Corrupt { file, offset, good_through, .. }) = reader.next_record()
        else {
            panic!("the flip at byte {at} went unnoticed");
        };
        assert_eq!((&file, good_through), (&path, reader.position()));
        assert!(offset as usize <= at);

        trail.cut_back(good_through).unwrap();
        append(&trail, &written[good..].concat()).unwrap();
        assert_eq!(records(&mut reader), written[good..]);
    }
}

#[test]
fn a_length_over_the_limit_is_damage_even_with_a_valid_checksum() {
    let (dir, trail) = trail_of(ONE_SEGMENT, &[10, 20]);
    let (path, mut bytes) = segments(&dir).remove(0);
    bytes[36..40].fill(0xff);
    let checksum = crc32c::crc32c(&bytes[36..48]);
    bytes[48..52].copy_from_slice(&checksum.to_le_bytes());
    fs::write(path, bytes).unwrap();
    let outcome = trail.reader(Clock(10)).next_chunk();
    assert!(matches!(outcome, Err(TrailError::Corrupt { offset: 36, .. })));
}

#[test]
fn a_missing_segment_is_found_by_whoever_needs_it() {
    let (dir, opened_before) = trail_of(RECORD_PER_SEGMENT, &[10, 20, 30, 40]);
    fs::remove_file(&segments(&dir)[1].0).unwrap();
    let opened_after = Trail::open(dir.path(), ORIGIN).unwrap();
    for trail in [&opened_before, &opened_after] {
        let mut from_start = trail.reader(Clock(10));
        assert_eq!(from_start.next_record().unwrap(), Some(record(10, 20)));
        for mut reader in [from_start, trail.reader(Clock(25))] {
            let outcome = reader.next_chunk();
            assert!(matches!(outcome, Err(TrailError::Corrupt { good_through: Clock(20), .. })));
        }
        assert_eq!(ends(&mut trail.reader(Clock(30))), [40]);
    }
    opened_before.cut_back(Clock(25)).unwrap();
    assert_eq!(opened_before.extent().end(), Clock(20));
}

#[test]
fn another_origin_or_a_newer_version_is_refused_untouched() {
    let (dir, _) = trail_of(RECORD_PER_SEGMENT, &[10, 20, 30]);
    let (last, mut bytes) = segments(&dir).remove(1);
    bytes.pop();
    for (origin, version, cause) in [(Origin(8), 1, "belongs to origin"), (ORIGIN, 2, "upgrade")] {
        bytes[7] = version;
        fs::write(&last, &bytes).unwrap();
        let before = segments(&dir);
        let error = Trail::open(dir.path(), origin).unwrap_err().to_string();
        assert!(error.contains(cause) && error.contains(".trail"), "{error}");
        assert_eq!(segments(&dir), before);
    }
}
