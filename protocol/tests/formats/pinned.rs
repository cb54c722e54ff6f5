//! Each format, byte by byte. A change that breaks one of these needs a new format version.

use std::fmt::Debug;

use super::*;

/// `transactions()`, before compression.
#[rustfmt::skip]
pub const PAYLOAD: &[u8] = &[
    2, 1, 8, 9,             // seen: one origin, 8, at clock 9
    3, 20, 1, 10, 20,       // begin: clock +20, commit time -1, id +5, position +10
    5, 1, b'x',             // tag
    1, 0, 1, b't',          // shape 0: default schema, table t,
    1, 1, b'k',             //   one column,
    1, 1, b'k', 0, 0, 0,    //   one exact key column, no groups, delete wins
    7, 0, 1, 2,             // insert, shape 0: integer 1
    4, 10, 21, 1, 3,        // begin a group: clock +10, commit time -11, id -1, position -2
    8, 0, 1, 2, 1, 4,       // update: 1 to 2
    6, 1, 9, 0, 1, 4,       // clock +1; delete: 2
    6, 1, 10, 0,            // clock +1; truncate
    3, 8, 41, 4, 8,         // begin: clock +8, commit time -21, id +2, position +4
];

#[rustfmt::skip]
const CHUNK_HEADER: &[u8] = &[
    1,                      // version
    7, 10, 0,               // origin, after, index
    PAYLOAD.len() as u8,
    1,                      // a checkpoint follows
    40, 32,                 // clock, last change
    251, 0x2c, 0x01,        // announced: 300
    1, 8, 9,                // seen
    253, 0, 0, 0, 0, 1, 0, 0, 0, // log identity: 2^32
    252, 0, 0, 1, 0,        // position: 2^16
    3,                      // catalog
    2, 5, 6,                // two invisible ids
    39, 4, 1,               // witness: time, mark, timeline
];

fn checkpoint() -> Checkpoint {
    Checkpoint {
        clock: Clock(40),
        last_change: Clock(32),
        announced: Clock(300),
        seen: frontiers(),
        log_identity: 1 << 32,
        position: LogPosition(1 << 16),
        catalog: 3,
        invisible: vec![5, 6],
        witness: toklat_protocol::Witness { time: Clock(39), mark: 4, timeline: 1 },
    }
}

/// Compressors may differ, so the block here is one run of literals.
fn chunk_of(header: &[u8], payload: &[u8]) -> Vec<u8> {
    with_checksum(&[header, &[0xf0, payload.len() as u8 - 15], payload].concat())
}

#[test]
fn chunk_and_record() {
    let stored = Chunk::parse(chunk_of(CHUNK_HEADER, PAYLOAD).into()).unwrap();
    assert_eq!(stored.checkpoint(), Some(&checkpoint()));
    assert_eq!(decode_record(&[stored], Clock::ZERO).unwrap(), transactions());

    let mut encoder = RecordEncoder::new(ORIGIN, Clock(10));
    transactions().iter().for_each(|transaction| encoder.transaction(transaction));
    let expected = with_checksum(&[CHUNK_HEADER, &lz4_flex::compress(PAYLOAD)].concat());
    assert_eq!(encoder.finish(checkpoint())[0].as_bytes(), &expected);
}

#[test]
fn checksum_is_crc32c() {
    assert_eq!(with_checksum(b"123456789")[9..], [0x83, 0x92, 0x06, 0xe3]);
}

#[test]
fn packed_transaction() {
    let payload = &PAYLOAD[..29];
    // After 0, and a checkpoint that holds only the clock.
    let header = [1, 7, 0, 0, 29, 1, 20, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    let led_by_length = |chunk: Vec<u8>| [vec![chunk.len() as u8], chunk].concat();
    let transaction = transactions().remove(0);
    let written = with_checksum(&[&header[..], &lz4_flex::compress(payload)].concat());
    assert_eq!(pack_transaction(&transaction), led_by_length(written));
    assert_eq!(unpack_transaction(&led_by_length(chunk_of(&header, payload))), Ok(transaction));
}

#[test]
fn values() {
    let pins: [(Value, &[u8]); 8] = [
        (Value::Null, &[0]),
        (Value::Integer(-1), &[1, 1]),
        (Value::Integer(64), &[1, 0x80, 1]),
        (Value::Double(1.0), &[2, 0, 0, 0, 0, 0, 0, 0xf0, 0x3f]),
        (Value::Single(1.0), &[3, 0, 0, 0x80, 0x3f]),
        (Value::Decimal(b"1.10"), b"\x04\x041.10"),
        (Value::Text(b"hi"), b"\x05\x02hi"),
        (Value::Binary(&[0xff]), &[6, 1, 0xff]),
    ];
    for (value, bytes) in pins {
        assert_eq!(row(value).as_bytes(), bytes);
        assert_eq!(Row::from_encoded(bytes).unwrap().values().collect::<Vec<_>>(), [value]);
    }
}

#[test]
fn frames() {
    assert_eq!(ALPN, [b"toklat/1"]);
    let chunk = chunk_of(CHUNK_HEADER, PAYLOAD);
    let pins = [
        (Frame::Subscribe { cluster: 5, origin: ORIGIN, after: Clock(10) }, vec![1, 5, 7, 10]),
        (Frame::Chunk(Chunk::parse(chunk.clone().into()).unwrap()), [vec![2], chunk].concat()),
        (
            Frame::Progress { copies: [("n".into(), Clock(40))].into(), watermarks: frontiers() },
            vec![3, 1, 1, b'n', 40, 1, 8, 9],
        ),
        (Frame::Control("{}".into()), vec![6, b'{', b'}']),
        (Frame::Copy("ab".into()), vec![8, b'a', b'b']),
        (
            Frame::Route { from: "a".into(), to: "b".into(), hops_left: 3 },
            vec![7, 1, b'a', 1, b'b', 3],
        ),
        (Frame::Refusal("no".into()), vec![4, b'n', b'o']),
        (Frame::Admin(vec![0xff].into()), vec![5, 0xff]),
    ];
    for (frame, bytes) in pins {
        assert_eq!(frame.encode(), bytes);
        assert_eq!(Frame::decode(bytes.into()), Ok(frame));
    }
}

fn check_stored<T: Stored + PartialEq + Debug>(document: T, bytes: &[u8]) {
    assert_eq!(document.to_bytes(), bytes);
    assert_eq!(T::from_bytes(bytes), Ok(document));
    let newer = [&[2], &bytes[1..]].concat();
    assert_eq!(T::from_bytes(&newer), Err(DecodeError::Version { what: T::NAME, found: 2 }));
    assert!(T::from_bytes(&[bytes, &[0]].concat()).is_err());
    assert!((0..bytes.len()).all(|length| T::from_bytes(&bytes[..length]).is_err()));
}

#[test]
fn markers() {
    // Version, kind, announce, and a barrier's `seen`.
    check_stored(Marker::Barrier { announce: Clock(5), seen: frontiers() }, &[1, 0, 5, 1, 8, 9]);
    check_stored(Marker::Heartbeat { announce: Clock(5) }, &[1, 1, 5]);
}

#[test]
fn table_catalog() {
    #[rustfmt::skip]
    check_stored(catalog(), &[
        1,                                      // version
        1, 1, 1, b's', 1, b't',                 // one table: s.t
        4, 1, b'k', 0, 1, b'k', 1, 1, b'k', 2, 1, b'k', 3, // key columns and their equalities
        7,                                      // groups, each of the one column c:
        1, 1, b'c', 0,                          //   latest
        1, 1, b'c', 1,                          //   earliest
        1, 1, b'c', 2, 1, b'c',                 //   maximum by c
        1, 1, b'c', 3, 1, b'c',                 //   minimum by c
        1, 1, b'c', 4,                          //   delta
        1, 1, b'c', 5, 1, b'c', 1, 1, b'v',     //   priority by c, in the order [v]
        1, 1, b'c', 6, 7,                       //   home at origin 7
        1,                                      // on delete: latest
        1, 1, 1, b's', 1, b't', 1, 1, b'g',     // generated columns: g of s.t
    ]);
}

#[test]
fn origin_is_the_xxh3_of_the_name() {
    assert_eq!(Origin::of_site(""), Origin(0x2d06_8005_38d3_0000));
    assert_eq!(Origin::of_life("", 258), Origin(0x2d06_8005_38d3_0102));
}
