//! Decoders refuse bad input, or make something well formed of it. They never panic, and never
//! trust a length: allocating one of the `HUGE_LENGTHS` would abort the test.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::*;
use crate::pinned::PAYLOAD;

/// 2^60 and the largest number, in bincode and in LEB128.
const HUGE_LENGTHS: [&[u8]; 4] = [
    &[253, 0, 0, 0, 0, 0, 0, 0, 0x10],
    &[253, 255, 255, 255, 255, 255, 255, 255, 255],
    &[0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x10],
    &[255, 255, 255, 255, 255, 255, 255, 255, 255, 1],
];

/// A valid chunk, ending at clock 40, that claims to expand to `length` bytes.
fn chunk_around(payload: &[u8], length: u32) -> Result<Chunk, DecodeError> {
    let checkpoint = Some(Checkpoint { clock: Clock(40), ..Checkpoint::default() });
    let header = (1u8, ORIGIN, Clock(10), 0u32, length, checkpoint);
    let header = bincode::serde::encode_to_vec(header, bincode::config::standard()).unwrap();
    Chunk::parse(with_checksum(&[header, lz4_flex::compress(payload)].concat()).into())
}

fn samples() -> Vec<Vec<u8>> {
    let chunk = encode(10, &transactions()).remove(0);
    vec![
        PAYLOAD.to_vec(),
        chunk.as_bytes()[..chunk.as_bytes().len() - 4].to_vec(),
        pack_transaction(&transactions()[1]),
        Frame::Chunk(chunk).encode().to_vec(),
        Frame::Progress { copies: [("n1".into(), Clock(1))].into(), watermarks: frontiers() }
            .encode()
            .to_vec(),
        Frame::Route { from: "a".into(), to: "b".into(), hops_left: 3 }.encode().to_vec(),
        Marker::Barrier { announce: Clock(1), seen: frontiers() }.to_bytes(),
        catalog().to_bytes(),
        row(Value::Text(b"text")).as_bytes().to_vec(),
    ]
}

/// Gives `bytes` to every decoder, also behind a valid checksum and as a record's payload.
fn decode_as_everything(bytes: &[u8]) {
    if let Ok(frame) = Frame::decode(bytes.to_vec().into()) {
        assert_eq!(Frame::decode(frame.encode()), Ok(frame));
    }
    if let Ok(marker) = Marker::from_bytes(bytes) {
        assert_eq!(Marker::from_bytes(&marker.to_bytes()), Ok(marker));
    }
    if let Ok(catalog) = Catalog::from_bytes(bytes) {
        assert_eq!(Catalog::from_bytes(&catalog.to_bytes()), Ok(catalog));
    }
    if let Ok(row) = Row::from_encoded(bytes.to_vec()) {
        assert!(Row::from_iter(row.values()).values().eq(row.values()));
    }
    let chunks =
        [Chunk::parse(with_checksum(bytes).into()), chunk_around(bytes, bytes.len() as u32)];
    let records = chunks.into_iter().flatten().flat_map(|chunk| decode_record(&[chunk], Clock(0)));
    for transaction in records.flatten().chain(unpack_transaction(bytes)) {
        assert!(transaction.lcrs.is_sorted_by_key(|lcr| lcr.clock));
        for lcr in &transaction.lcrs {
            let mut rows = lcr.edit.before().into_iter().chain(lcr.edit.after());
            assert!(rows.all(|row| row.values().count() == lcr.shape.columns.len()));
        }
        assert_eq!(unpack_transaction(&pack_transaction(&transaction)), Ok(transaction));
    }
}

#[test]
fn a_huge_length_in_place_of_any_byte_is_not_allocated() {
    for sample in samples() {
        for at in 0..sample.len() {
            decode_as_everything(&sample[..at]);
            for length in HUGE_LENGTHS {
                decode_as_everything(&[&sample[..at], length, &sample[at + 1..]].concat());
            }
        }
    }
}

#[test]
fn a_chunk_must_expand_to_its_stated_length_within_the_limit() {
    let decode = |length| decode_record(&[chunk_around(PAYLOAD, length)?], Clock::ZERO);
    let length = PAYLOAD.len() as u32;
    assert_eq!(decode(length), Ok(transactions()));
    for wrong in [length - 1, length + 1] {
        assert_eq!(decode(wrong), Err(DecodeError::Malformed("compressed data")));
    }
    assert_eq!(decode(CHUNK_PAYLOAD_BYTES as u32 + 1), Err(DecodeError::Malformed("chunk header")));
}

#[test]
fn any_flipped_bit_fails_a_chunk_checksum() {
    let chunk = encode(10, &transactions()).remove(0);
    for bit in 0..chunk.as_bytes().len() * 8 {
        let mut bytes = chunk.as_bytes().to_vec();
        bytes[bit / 8] ^= 1 << (bit % 8);
        assert_eq!(Chunk::parse(bytes.into()), Err(DecodeError::Checksum));
    }
}

/// Small numbers are mostly kinds and lengths that lead further into a decoder.
fn byte() -> impl Strategy<Value = u8> {
    prop_oneof![0..12u8, any::<u8>()]
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::with_cases(4000) })]

    #[test]
    fn arbitrary_bytes(bytes in vec(byte(), 0..80)) {
        decode_as_everything(&bytes);
    }

    #[test]
    fn mutated_samples(
        mut bytes in select(samples()),
        edits in vec((any::<Index>(), 0..3usize, vec(byte(), 0..3)), 1..4),
    ) {
        for (at, removed, inserted) in edits {
            let at = at.index(bytes.len() + 1);
            bytes.splice(at..bytes.len().min(at + removed), inserted);
        }
        decode_as_everything(&bytes);
    }
}
