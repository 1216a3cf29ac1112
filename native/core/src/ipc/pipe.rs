//! Records in both directions between two processes, through memory that only they share.
//!
//! Each direction is a ring of words. A record is two chunks, a message and a payload, and a chunk
//! is its length in bytes and then its words. A chunk may be longer than the ring: what does not
//! fit waits in the sender, so sending never blocks. A side that is about to sleep sets a flag, and
//! the other then *rings the bell*, which is a message on their socket. Each side keeps its own
//! counters and checks the other's, so damage to the page can only garble records.

use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::memory::host::shm::Words;
use crate::os::fork::Descriptor;
use crate::wire::codec::{decode, encode_into};
use crate::{Reason, Result};

// What the writer and the reader change is on different cache lines.
const HEAD: usize = 0;
const TAIL: usize = 8;
const READER_SLEEPS: usize = 16;
const WRITER_SLEEPS: usize = 17;
const FIRST: usize = 24;
const RING: u64 = 8192;
const HALF: usize = FIRST + RING as usize;
const MAX_CHUNK: u64 = 1 << 32;

/// Bytes that several pipes may be sending at once.
pub(crate) type Payload = Arc<Vec<u8>>;

pub(crate) struct Pipe {
    words: Words,
    /// Where the half that we write starts, and the half that we read.
    outgoing: usize,
    incoming: usize,
    head: u64,
    tail: u64,
    /// The other side's counters, when we last looked.
    their_tail: u64,
    their_head: u64,
    /// The chunks that are not wholly written, and how many words of the first one are.
    unsent: VecDeque<Payload>,
    sent_words: usize,
    /// The length of the chunk that is being read, and its bytes so far.
    chunk: Option<(usize, Vec<u8>)>,
    /// A record's first chunk, while its second is being read.
    message: Option<Vec<u8>>,
    must_ring: bool,
    /// Where messages are encoded.
    scratch: Vec<u8>,
}

impl Pipe {
    /// The owner's side, and the file to pass on. The first record for it rings the bell.
    pub fn create() -> Result<(Self, Descriptor)> {
        let (words, file) = Words::create(2 * HALF)?;
        let pipe = Self::new(words, 0, HALF);
        pipe.words[pipe.incoming + READER_SLEEPS].store(1, SeqCst);
        Ok((pipe, file))
    }

    /// The holder's side.
    pub fn open(file: &Descriptor) -> Result<Self> {
        Ok(Self::new(Words::open(file.as_fd(), 2 * HALF)?, HALF, 0))
    }

    fn new(words: Words, outgoing: usize, incoming: usize) -> Self {
        Self {
            words,
            outgoing,
            incoming,
            head: 0,
            tail: 0,
            their_tail: 0,
            their_head: 0,
            unsent: VecDeque::new(),
            sent_words: 0,
            chunk: None,
            message: None,
            must_ring: false,
            scratch: Vec::new(),
        }
    }

    pub fn send(&mut self, message: &impl Serialize, payload: Option<&Payload>) {
        let (start, mut bytes) = (self.head, std::mem::take(&mut self.scratch));
        bytes.clear();
        encode_into(message, &mut bytes);
        let body = payload.map_or(&[][..], |it| it);
        if self.unsent.is_empty() && words_of(&bytes) + words_of(body) <= self.room() {
            self.write_words(&bytes, 0..words_of(&bytes));
            self.write_words(body, 0..words_of(body));
            self.announce(start);
        } else {
            self.unsent.extend([Arc::new(bytes.clone()), payload.cloned().unwrap_or_default()]);
            self.flush();
        }
        self.scratch = bytes;
    }

    /// The number of records that are not wholly in the ring yet.
    pub fn unsent(&self) -> usize {
        self.unsent.len().div_ceil(2)
    }

    /// Whether the other side has read all that was sent.
    pub fn is_all_read(&self) -> bool {
        self.unsent.is_empty() && self.words[self.outgoing + TAIL].load(SeqCst) == self.head
    }

    /// Writes what fits. If something is left, the other side rings when it has made room.
    pub fn flush(&mut self) {
        let start = self.head;
        self.write();
        if !self.unsent.is_empty() {
            self.words[self.outgoing + WRITER_SLEEPS].store(1, SeqCst);
            self.their_tail = self.words[self.outgoing + TAIL].load(SeqCst);
            self.write();
        }
        self.announce(start);
    }

    /// Lets the other side read what has been written since the head was at `start`.
    fn announce(&mut self, start: u64) {
        if self.head != start {
            self.words[self.outgoing + HEAD].store(self.head, SeqCst);
            self.must_ring |= self.take_flag(self.outgoing + READER_SLEEPS);
        }
    }

    /// The words that can be written now. The other side's counter is read only when they are few.
    fn room(&mut self) -> usize {
        if self.head.wrapping_sub(self.their_tail) > RING / 2 {
            self.their_tail = self.words[self.outgoing + TAIL].load(SeqCst);
        }
        RING.saturating_sub(self.head.wrapping_sub(self.their_tail)) as usize
    }

    fn write(&mut self) {
        let mut room = self.room();
        while let Some(chunk) = self.unsent.front().cloned() {
            let part = self.sent_words..words_of(&chunk).min(self.sent_words + room);
            (room, self.sent_words) = (room - part.len(), part.end);
            self.write_words(&chunk, part);
            if self.sent_words < words_of(&chunk) {
                return;
            }
            self.sent_words = 0;
            self.unsent.pop_front();
        }
    }

    /// Writes some of a chunk's words, of which the first is its length.
    fn write_words(&mut self, chunk: &[u8], part: Range<usize>) {
        let ring = &self.words[self.outgoing + FIRST..][..RING as usize];
        for (position, index) in (self.head..).zip(part.clone()) {
            let word = index.checked_sub(1).map_or(chunk.len() as u64, |at| word(chunk, at));
            ring[(position % RING) as usize].store(word, Relaxed);
        }
        self.head += part.len() as u64;
    }

    /// The next whole record. It reads at most one ring of words. After an error the pipe is useless.
    pub fn receive<M: DeserializeOwned>(&mut self) -> Result<Option<(M, Vec<u8>)>> {
        let garbled = || Reason::System.because("a channel's peer has broken the protocol");
        let start = self.tail;
        if !self.has_news() {
            return Ok(None);
        }
        if self.their_head.wrapping_sub(self.tail) > RING {
            return Err(garbled());
        }
        let ring = &self.words[self.incoming + FIRST..][..RING as usize];
        let mut record = None;
        while record.is_none() && self.tail != self.their_head {
            let word = ring[(self.tail % RING) as usize].load(Relaxed);
            self.tail += 1;
            match &mut self.chunk {
                Some((_, bytes)) => bytes.extend_from_slice(&word.to_le_bytes()),
                None if word > MAX_CHUNK => return Err(garbled()),
                None => {
                    let room = word.next_multiple_of(8).min(8 * RING) as usize;
                    self.chunk = Some((word as usize, Vec::with_capacity(room)));
                }
            }
            if let Some((len, mut bytes)) = self.chunk.take_if(|(len, bytes)| bytes.len() >= *len) {
                bytes.truncate(len);
                match self.message.take() {
                    Some(message) => record = Some((decode(&message).ok_or_else(garbled)?, bytes)),
                    None => self.message = Some(bytes),
                }
            }
        }
        if self.tail != start {
            self.words[self.incoming + TAIL].store(self.tail, SeqCst);
            self.must_ring |= self.take_flag(self.incoming + WRITER_SLEEPS);
        }
        Ok(record)
    }

    /// Whether there are words to read.
    pub fn has_news(&mut self) -> bool {
        if self.tail == self.their_head {
            self.their_head = self.words[self.incoming + HEAD].load(SeqCst);
        }
        self.tail != self.their_head
    }

    /// Asks for the bell at the next write. False if there is something to read already.
    pub fn sleep(&mut self) -> bool {
        self.words[self.incoming + READER_SLEEPS].store(1, SeqCst);
        !self.has_news()
    }

    /// Whether the caller must ring the other side's bell for what it has just sent or received.
    pub fn take_bell(&mut self) -> bool {
        std::mem::take(&mut self.must_ring)
    }

    fn take_flag(&self, index: usize) -> bool {
        self.words[index].load(SeqCst) != 0 && self.words[index].swap(0, SeqCst) != 0
    }
}

fn words_of(chunk: &[u8]) -> usize {
    1 + chunk.len().div_ceil(8)
}

/// The last word of a chunk is padded with zeroes.
fn word(bytes: &[u8], index: usize) -> u64 {
    let rest = &bytes[8 * index..];
    u64::from_le_bytes(rest.first_chunk().copied().unwrap_or_else(|| {
        let mut padded = [0; 8];
        padded[..rest.len()].copy_from_slice(rest);
        padded
    }))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn pair() -> (Pipe, Pipe) {
        let (owner, file) = Pipe::create().unwrap();
        (owner, Pipe::open(&file).unwrap())
    }

    proptest! {
        #![proptest_config(crate::seeded(50))]

        /// Each side acts only when its bell rings, so a lost ring loses records.
        #[test]
        fn records_of_any_size_arrive_whole_and_in_order(
            sizes in prop::collection::vec(prop_oneof![0..40usize, 60_000..200_000usize], 1..12),
        ) {
            let (mut reader, mut writer) = pair();
            let payload = |size: usize| (0..size).map(|at| (at % 251) as u8).collect::<Vec<_>>();
            sizes.iter().for_each(|&size| writer.send(&size, Some(&Arc::new(payload(size)))));
            let mut records: Vec<(usize, _)> = Vec::new();
            while writer.take_bell() {
                while !reader.sleep() {
                    records.extend(reader.receive().unwrap());
                }
                if reader.take_bell() {
                    writer.flush();
                }
            }
            let expected: Vec<_> = sizes.iter().map(|&size| (size, payload(size))).collect();
            prop_assert!(records == expected);
        }

        #[test]
        fn a_damaged_page_gives_errors_or_garbled_records_and_nothing_worse(
            edits in prop::collection::vec((0..FIRST + 16, prop_oneof![0..99u64, any::<u64>()]), 1..6),
        ) {
            let (mut reader, mut writer) = pair();
            writer.send(&7u64, Some(&Arc::new(vec![1; 30])));
            edits.into_iter().for_each(|(at, word)| writer.words[HALF + at].store(word, SeqCst));
            writer.send(&8u64, Some(&Arc::new(vec![1; 100_000])));
            let mut records = std::iter::from_fn(|| reader.receive::<u64>().ok().flatten());
            prop_assert!(records.nth(RING as usize).is_none());
        }
    }
}
