use proptest::prelude::*;

use super::*;
use crate::DType;

fn sample() -> Handle {
    Handle::new(Body {
        owner: 0x0f0e_0d0c_0b0a_0908_0706_0504_0302_0100,
        protocol: 1,
        network: 0x11,
        id: 0x22,
        secret: 0x33,
        block: 0x44,
        gpu: Some([0x55; 16]),
        memory: Memory::Vmm,
        access: Access::Write,
        moved: true,
        layout: Layout::new(DType::F32, vec![2, 3], vec![16, 4], 8).unwrap(),
        name: "a@b".into(),
    })
}

/// Other versions and other languages read these bytes: see docs/protocol.md.
#[test]
fn format_1_is_these_bytes() {
    let expected = concat!(
        "474d4154",
        "0100",
        "000102030405060708090a0b0c0d0e0f",
        "0100",
        "1100000000000000",
        "2200000000000000",
        "33000000000000000000000000000000",
        "4400000000000000",
        "0155555555555555555555555555555555",
        "01000000",
        "01000000",
        "01",
        "09000000",
        "020000000000000002000000000000000300000000000000",
        "020000000000000010000000000000000400000000000000",
        "0800000000000000",
        "0300000000000000614062",
        "ed34d997f18ab050",
    );
    assert_eq!(crate::hex(sample().bytes()), expected);
    assert_eq!(Handle::parse(sample().bytes()).unwrap().body, sample().body);
}

#[test]
fn a_sibling_is_the_handle_with_another_id_and_secret() {
    let expected = Handle::new(Body { id: u64::MAX - 1, secret: u128::MAX - 2, ..sample().body });
    let sibling = sample().sibling(expected.body.id, expected.body.secret);
    assert_eq!(sibling, (expected.bytes.clone(), expected.ticket()));
}

#[test]
fn only_the_later_types_take_format_2() {
    for (index, dtype) in DType::ALL.into_iter().enumerate() {
        let layout = Layout::dense(dtype, vec![2]).unwrap();
        let bytes = Handle::new(Body { layout, ..sample().body }).bytes;
        let format = if index < 12 { 1 } else { 2 };
        assert_eq!((bytes[4], bytes[90]), (format, index as u8));
        assert_eq!(Handle::parse(&bytes).unwrap().layout().dtype(), dtype);
        let other = frame(3 - u16::from(format), &bytes[HEADER..bytes.len() - DIGEST]);
        assert!(Handle::parse(&other).unwrap_err().message.contains("malformed"));
    }
    let later = DType::ALL[12..].iter().map(|dtype| dtype.python_name());
    assert!(later.eq(["bool", "float8_e5m2", "float8_e4m3fn", "complex64", "complex128"]));
}

#[test]
fn every_flipped_bit_and_every_truncation_is_refused() {
    let bytes = sample().bytes;
    let flipped = (0..bytes.len() * 8).map(|bit| {
        let mut damaged = bytes.clone();
        damaged[bit / 8] ^= 1 << (bit % 8);
        damaged
    });
    let truncated = (0..bytes.len()).map(|len| bytes[..len].to_vec());
    for damaged in flipped.chain(truncated).chain([[&bytes[..], &[0]].concat()]) {
        assert_eq!(Handle::parse(&damaged).unwrap_err().reason, Reason::InvalidHandle);
    }
}

#[test]
fn a_newer_format_asks_for_an_upgrade() {
    let mut bytes = [&MAGIC[..], &[3, 0, 9, 9, 9]].concat();
    bytes.extend(digest(&bytes).to_le_bytes());
    assert!(Handle::parse(&bytes).unwrap_err().message.contains("upgrade"));
}

proptest! {
    #![proptest_config(crate::seeded(20_000))]

    #[test]
    fn an_edited_body_under_a_right_checksum_is_refused_or_sound(
        edits in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..6),
    ) {
        let bytes = sample().bytes;
        let mut body = bytes[HEADER..bytes.len() - DIGEST].to_vec();
        edits.into_iter().for_each(|(at, byte)| *at.get_mut(&mut body) = byte);
        crate::fuzz::handle(&body);
    }
}
