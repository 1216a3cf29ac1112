use std::num::NonZeroU32;

use proptest::prelude::*;

use super::*;
use crate::wire::codec::{decode, encode};
use crate::wire::{Format, FromChannel, Mode, ToChannel};
use crate::{Access, DType, Reason, fuzz};

/// Each message, and its bytes in groups of one field. See docs/protocol.md.
fn samples() -> Vec<(Vec<u8>, String)> {
    let ticket = Ticket { id: 1, secret: 2, digest: 3 };
    let layout = Layout::dense(DType::U16, vec![5]).unwrap();
    let opens = NonZeroU32::new(2);
    let terms = Terms { access: Access::Write, opens, ttl_ms: None, moved: false, tags: vec![9] };
    let identity = Identity { pid: 7, name: "a".into() };
    let refusal = Refusal::from(Reason::Limit.because("x"));
    let reply = |outcome| ToHolder::Reply { request: 4, outcome };
    let to_owner = [
        (ToOwner::Hello { version: 1, identity }, "0:4 1:2 7:4 1:8 61:1"),
        (ToOwner::Open { lease: 4, ticket, mapped: true }, "1:4 4:8 1:8 2:16 3:8 1:1"),
        (ToOwner::Confirm { lease: 4 }, "2:4 4:8"),
        (ToOwner::Undo { lease: 4 }, "3:4 4:8"),
        (ToOwner::Release { lease: 4 }, "4:4 4:8"),
        (ToOwner::Revoke { request: 4, ticket }, "5:4 4:8 1:8 2:16 3:8"),
        (ToOwner::RevokeTag { request: 4, tag: 9 }, "6:4 4:8 9:8"),
        (
            ToOwner::Forward { request: 4, lease: 5, layout, terms },
            "7:4 4:8 5:8 1:4 1:8 5:8 1:8 2:8 0:8 1:4 1:1 2:4 0:1 0:1 1:8 9:8",
        ),
        (ToOwner::Resume { request: 4, lease: 5 }, "8:4 4:8 5:8"),
        (ToOwner::Sync { request: 4 }, "9:4 4:8"),
        (ToOwner::Unmapped { block: 6 }, "a:4 6:8"),
        (ToOwner::Collected { round: 8 }, "b:4 8:8"),
        (ToOwner::Wake, "c:4"),
    ];
    let to_holder = [
        (ToHolder::Goodbye { refusal: refusal.clone() }, "0:4 5:8 74696d696c:5 1:8 78:1"),
        (reply(Ok(Answer::Done)), "1:4 4:8 0:4 0:4"),
        (reply(Ok(Answer::Opened { block_len: 2, ipc: vec![3] })), "1:4 4:8 0:4 1:4 2:8 1:8 3:1"),
        (reply(Ok(Answer::Forwarded { handle: vec![3] })), "1:4 4:8 0:4 2:4 1:8 3:1"),
        (reply(Err(refusal)), "1:4 4:8 1:4 5:8 74696d696c:5 1:8 78:1"),
        (ToHolder::Unmap { block: 6 }, "2:4 6:8"),
        (ToHolder::Collect { round: 8 }, "3:4 8:8"),
        (ToHolder::OpenTable, "4:4"),
        (ToHolder::ClaimLog, "5:4"),
    ];
    let to_owner = to_owner.iter().map(|(message, fields)| (encode(message), spell(fields)));
    to_owner
        .chain(to_holder.iter().map(|(message, fields)| (encode(message), spell(fields))))
        .collect()
}

fn samples_of_version_3() -> Vec<(Vec<u8>, String)> {
    let ticket = Ticket { id: 1, secret: 2, digest: 3 };
    let layout = Layout::dense(DType::U16, vec![5]).unwrap();
    let attach = |role| encode(&ToOwner::Attach { link: 4, ticket, role });
    let subscriber = Role::Subscriber { mode: Mode::Latest, max_held: NonZeroU32::MIN };
    let why = Refusal::from(Reason::Limit.because("x"));
    let outcome = Ok(Answer::Explained { text: "x".into() });
    let frame = FromChannel::Frame { handle: vec![3], seq: 5, skipped: 6, format: Format::Erlang };
    let loaned = |outcome| encode(&FromChannel::Loaned { request: 4, outcome });
    let samples = [
        (attach(Role::Publisher), "d:4 4:8 1:8 2:16 3:8 0:4"),
        (attach(subscriber), "d:4 4:8 1:8 2:16 3:8 1:4 1:4 1:4"),
        (attach(Role::Reserved(9)), "d:4 4:8 1:8 2:16 3:8 2:4 9:8"),
        (encode(&ToOwner::Detach { link: 4 }), "e:4 4:8"),
        (encode(&ToOwner::Bell { link: 4 }), "f:4 4:8"),
        (encode(&ToOwner::Ask { link: 4 }), "10:4 4:8"),
        (encode(&ToOwner::Explain { request: 5, link: 4 }), "11:4 5:8 4:8"),
        (encode(&ToHolder::Bell { link: 4 }), "6:4 4:8"),
        (encode(&ToHolder::Reply { request: 4, outcome }), "1:4 4:8 0:4 3:4 1:8 78:1"),
        (encode(&ToChannel::Loan { request: 4, timeout_ms: Some(7) }), "0:4 4:8 1:1 7:8"),
        (encode(&ToChannel::Cancel { request: 4 }), "1:4 4:8"),
        (
            encode(&ToChannel::Publish { slot: 2, lease: 5, layout }),
            "2:4 2:4 5:8 1:4 1:8 5:8 1:8 2:8 0:8",
        ),
        (encode(&frame), "0:4 1:8 3:1 5:8 6:8 1:4"),
        (loaned(Ok((2, vec![3].into()))), "1:4 4:8 0:4 2:4 1:8 3:1"),
        (loaned(Err(why.clone())), "1:4 4:8 1:4 5:8 74696d696c:5 1:8 78:1"),
        (encode(&FromChannel::Ended { why }), "2:4 5:8 74696d696c:5 1:8 78:1"),
        (encode(&FromChannel::Spare { slot: 2, handle: vec![3] }), "3:4 2:4 1:8 3:1"),
    ];
    samples.into_iter().map(|(bytes, fields)| (bytes, spell(fields))).collect()
}

/// A field is a hexadecimal value and its width in bytes, little-endian.
fn spell(fields: &str) -> String {
    let field = |field: &str| {
        let (value, width) = field.split_once(':').unwrap();
        crate::hex(
            &u128::from_str_radix(value, 16).unwrap().to_le_bytes()[..width.parse().unwrap()],
        )
    };
    fields.split(' ').map(field).collect()
}

#[test]
fn version_1_is_these_bytes() {
    for (bytes, expected) in samples() {
        assert_eq!(crate::hex(&bytes), expected);
    }
}

#[test]
fn version_3_adds_these_bytes() {
    for (bytes, expected) in samples_of_version_3() {
        assert_eq!(crate::hex(&bytes), expected);
    }
}

#[test]
fn half_a_message_and_a_huge_length_do_not_decode() {
    let hello = &samples()[0].0;
    assert!((0..hello.len()).all(|len| decode::<ToOwner>(&hello[..len]).is_none()));
    assert!(decode::<ToOwner>(&[&hello[..10], &[0xff; 8]].concat()).is_none());
}

proptest! {
    #![proptest_config(crate::seeded(20_000))]

    #[test]
    fn an_edited_message_is_refused_or_canonical(
        which in any::<prop::sample::Index>(),
        edits in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..4),
    ) {
        let mut bytes = which.get(&[samples(), samples_of_version_3()].concat()).0.clone();
        edits.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
        fuzz::message(&bytes);
    }
}
