//! Writes a term as a message, a time slice at a time. `GpuMat.Message.Writer` runs the steps.
//!
//! A step gives one of these:
//!
//! - `{:done, parts, found}`: the message's binaries, and `{path, term}` for each term that the caller
//!   has yet to check. Those are mats and tensors, long texts, and maps whose keys may clash.
//! - `{:more, paused}`
//! - `{:pairs, paused, map}`: the next step must be given this large map's keys and values in one list.
//! - `{:error, path, why}`
//!
//! The lists and the paths have their last item first.

use std::ops::Deref;

use gpu_mat_message::{HANDLE, HANDLE_BYTES, HEADER_BYTES, Limit, TUPLE, text};
use parking_lot::Mutex;
use rmp::Marker;
use rmp::encode::{self, ByteBuf};
use rustler::types::{atom, tuple::get_tuple};
use rustler::{Binary, Encoder, Env, MapIterator, Resource, ResourceArc, Term, TermType};

use super::atoms;
use super::bare::Bare;
use crate::terms::{self, IntoTerm};

/// The work of one step, in values, and the bytes that count as one value.
const STEP: usize = 8_000;
const BYTES_PER_VALUE: usize = 32;
/// A longer binary becomes a part of its own, without a copy.
const LONG_BINARY: usize = 32 << 10;
const LARGE_MAP: usize = 256;
/// A longer list is counted as it is written.
const LONG_LIST: usize = 4_096;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    List,
    LongList,
    Tuple,
    Map,
}

/// A list, a tuple or a map that has begun.
struct Level {
    kind: Kind,
    /// The items that have been taken from it. A key counts as one.
    taken: usize,
    /// Where its header is: the chunk, the position in that, and the position in the message.
    header: (usize, usize, usize),
}

/// What a pause keeps, beside terms.
#[derive(Default)]
struct Progress {
    /// The finished chunks, the bytes of all the finished parts, and the chunk that is being written.
    chunks: Vec<Vec<u8>>,
    written: usize,
    bytes: ByteBuf,
    levels: Vec<Level>,
    /// What counts against the limits.
    values: usize,
    size: usize,
}

struct Paused(Mutex<Progress>);

#[rustler::resource_impl]
impl Resource for Paused {}

struct Chunk(Vec<u8>);

#[rustler::resource_impl]
impl Resource for Chunk {}

struct Writer<'a> {
    env: Env<'a>,
    progress: Progress,
    /// For each level, the items that are left and the current key.
    rests: Vec<[Bare<'a>; 2]>,
    /// Room for one map's keys and values.
    pairs: Vec<Bare<'a>>,
    /// Each part is a long binary, or nil for the next chunk.
    parts: Term<'a>,
    found: Term<'a>,
    /// A handle's token for each mat and tensor that is left. Without them, the bytes are of no use.
    tokens: Term<'a>,
    work: usize,
}

enum Stop<'a> {
    Pairs(Term<'a>),
    Error(Term<'a>),
}

type Step<'a> = Result<(), Stop<'a>>;
type Saved<'a> = (ResourceArc<Paused>, Vec<(Term<'a>, Term<'a>)>, Term<'a>, Term<'a>, Term<'a>);

#[rustler::nif]
fn write_message<'a>(env: Env<'a>, term: Term<'a>, tokens: Term<'a>) -> Term<'a> {
    let (progress, rests, none) = (Progress::default(), Vec::new(), Term::list_new_empty(env));
    let mut writer = Writer {
        env,
        progress,
        rests,
        pairs: Vec::new(),
        parts: none,
        found: none,
        tokens,
        work: 0,
    };
    let outcome = writer.value(term);
    writer.run(outcome)
}

/// `pairs` is nil, unless the last step has asked for them.
#[rustler::nif]
fn write_more<'a>(env: Env<'a>, paused: Saved<'a>, pairs: Term<'a>) -> Term<'a> {
    let (progress, mut rests, parts, found, tokens) = paused;
    if let Some((pairs, (rest, _))) = terms::present(pairs).zip(rests.last_mut()) {
        *rest = pairs;
    }
    let (progress, work) = (std::mem::take(&mut *progress.0.lock()), rests.len());
    let rests = rests.into_iter().map(|(rest, key)| [rest, key].map(Bare::of)).collect();
    Writer { env, progress, rests, pairs: Vec::new(), parts, found, tokens, work }.run(Ok(()))
}

impl<'a> Writer<'a> {
    fn run(mut self, mut outcome: Step<'a>) -> Term<'a> {
        while outcome.is_ok() && self.work < STEP && !self.rests.is_empty() {
            outcome = self.next_item();
        }
        let env = self.env;
        // A time slice is about 20,000 values.
        rustler::schedule::consume_timeslice(env, (self.work / 200).clamp(1, 100) as i32);
        match outcome {
            Ok(()) if self.rests.is_empty() => self.finish(),
            Ok(()) => (atoms::more(), self.pause()).encode(env),
            Err(Stop::Pairs(map)) => (atoms::pairs(), self.pause(), map).encode(env),
            Err(Stop::Error(why)) => (atom::error(), self.path(), why).encode(env),
        }
    }

    fn pause(mut self) -> Saved<'a> {
        if self.progress.bytes.as_slice().len() > LONG_BINARY {
            self.end_chunk();
        }
        (
            ResourceArc::new(Paused(Mutex::new(self.progress))),
            self.rests.iter().map(|it| it.map(|it| it.term(self.env)).into()).collect(),
            self.parts,
            self.found,
            self.tokens,
        )
    }

    fn finish(mut self) -> Term<'a> {
        self.end_chunk();
        let (env, chunks) = (self.env, &mut self.progress.chunks);
        let parts = self.parts.into_list_iterator().expect("a list").map(|part| {
            terms::present(part).unwrap_or_else(|| match chunks.pop().expect("one for each nil") {
                short if short.len() <= LONG_BINARY => short.deref().into_term(env),
                long => ResourceArc::new(Chunk(long)).make_binary(env, |it| &it.0).to_term(env),
            })
        });
        (atoms::done(), parts.collect::<Vec<_>>(), self.found).encode(env)
    }

    fn end_chunk(&mut self) {
        let chunk = std::mem::take(&mut self.progress.bytes).into_vec();
        self.progress.written += chunk.len();
        self.progress.chunks.push(chunk);
        self.parts = self.parts.list_prepend(atom::nil());
    }

    #[inline(always)]
    fn next_item(&mut self) -> Step<'a> {
        let [rest, key] = self.rests.last_mut().expect("a level has begun");
        let level = self.progress.levels.last_mut().expect("one for each rest");
        let Ok((item, tail)) = rest.term(self.env).list_get_cell() else { return self.end_level() };
        (*rest, level.taken) = (Bare::of(tail), level.taken + 1);
        if level.taken % 2 == 1 {
            *key = Bare::of(item);
        }
        self.value(item)
    }

    #[inline(always)]
    fn value(&mut self, term: Term<'a>) -> Step<'a> {
        match term.get_type() {
            TermType::Float => {
                let mut bytes = [Marker::F64.to_u8(); 9];
                bytes[1..].copy_from_slice(&term.decode::<f64>().unwrap_or_default().to_be_bytes());
                self.count(0)?.as_mut_vec().extend_from_slice(&bytes);
            }
            TermType::Integer => match term.decode() {
                Ok(number) => _ = encode::write_sint(self.count(0)?, number),
                Err(_) => {
                    let number = term.decode().map_err(|_| self.refuse(atoms::integer()))?;
                    _ = encode::write_uint(self.count(0)?, number);
                }
            },
            TermType::Binary => return self.binary(term, true),
            TermType::Atom => return self.atom(term),
            TermType::List => return self.list(term),
            TermType::Tuple => return self.tuple(term),
            TermType::Map => return self.map(term),
            _ => return Err(self.refuse((atoms::value(), term))),
        }
        Ok(())
    }

    fn atom(&mut self, term: Term<'a>) -> Step<'a> {
        if atom::nil() == term {
            _ = encode::write_nil(self.count(0)?);
        } else if let Ok(flag) = term.decode() {
            _ = encode::write_bool(self.count(0)?, flag);
        } else if let Some(number) = terms::not_finite(term) {
            _ = encode::write_f64(self.count(0)?, number);
        } else {
            let name = terms::atom_name(term);
            self.work += 2;
            _ = encode::write_str(self.count(name.len())?, &name);
        }
        Ok(())
    }

    #[inline(always)]
    fn binary(&mut self, term: Term<'a>, is_text: bool) -> Step<'a> {
        let bytes = Binary::from_term(term).map_err(|_| self.refuse((atoms::value(), term)))?;
        let (out, len) = (self.count(bytes.len())?, bytes.len() as u32);
        _ = if is_text { encode::write_str_len(out, len) } else { encode::write_bin_len(out, len) };
        if is_text && (bytes.len() > LONG_BINARY || !bytes.is_ascii() && text(&bytes).is_none()) {
            self.find(term);
        }
        self.contents(bytes);
        Ok(())
    }

    #[inline(always)]
    fn contents(&mut self, bytes: Binary<'a>) {
        if bytes.len() <= LONG_BINARY {
            self.work += bytes.len() / BYTES_PER_VALUE;
            return self.progress.bytes.as_mut_vec().extend_from_slice(&bytes);
        }
        self.end_chunk();
        (self.parts, self.work) = (self.parts.list_prepend(bytes), self.work + 10);
        self.progress.written += bytes.len();
    }

    fn list(&mut self, list: Term<'a>) -> Step<'a> {
        let cells =
            std::iter::successors(list.list_get_cell().ok(), |(_, tail)| tail.list_get_cell().ok());
        let len = cells.take(LONG_LIST + 1).count();
        let kind = if len > LONG_LIST { Kind::LongList } else { Kind::List };
        self.work += len / 8;
        _ = encode::write_array_len(
            self.begin(kind, Bare::of(list))?,
            if len > LONG_LIST { u32::MAX } else { len as u32 },
        );
        Ok(())
    }

    fn tuple(&mut self, tuple: Term<'a>) -> Step<'a> {
        self.check(Limit::Tuple, terms::tuple_size(tuple))?;
        let items = &get_tuple(tuple).unwrap_or_default()[..];
        if let &[tag, bytes] = items
            && atoms::bytes() == tag
            && bytes.is_binary()
        {
            return self.binary(bytes, false);
        }
        self.work += items.len() / 2;
        let out = self.begin(Kind::Tuple, Bare::of(items.encode(self.env)))?;
        _ = encode::write_ext_meta(out, u32::MAX, TUPLE);
        _ = encode::write_array_len(out, items.len() as u32);
        Ok(())
    }

    fn map(&mut self, map: Term<'a>) -> Step<'a> {
        let name = map.map_get(atoms::__struct__()).ok().filter(|it| it.is_atom());
        let token =
            name.filter(|&it| atoms::handle() == it).and_then(|_| map.map_get(atoms::token()).ok());
        if let Some(Ok(token)) = token.map(Binary::from_term) {
            return self.handle(token, token.len());
        }
        if name.is_some_and(|it| atoms::mat() == it || atoms::tensor() == it) {
            self.find(map);
            let Ok((token, rest)) = self.tokens.list_get_cell() else {
                return self.count(HANDLE_BYTES).map(drop);
            };
            self.tokens = rest;
            return self.handle(
                Binary::from_term(token).map_err(|_| self.refuse((atoms::value(), token)))?,
                HANDLE_BYTES,
            );
        }
        let len = map.map_size().unwrap_or_default() - usize::from(name.is_some());
        // Keys cannot clash if all are atoms, or all are texts and integers.
        let mut kinds = 0;
        self.pairs.clear();
        for (key, value) in
            (len <= LARGE_MAP).then(|| MapIterator::new(map)).flatten().into_iter().flatten()
        {
            if name.is_none() || atoms::__struct__() != key {
                self.pairs.extend([Bare::of(key), Bare::of(value)]);
                kinds |= match key.get_type() {
                    TermType::Atom => 1,
                    TermType::Binary | TermType::Integer => 2,
                    _ => 3,
                };
            }
        }
        if kinds == 3 || len > LARGE_MAP {
            self.find(map);
        }
        self.work += 4 + self.pairs.len();
        _ = encode::write_map_len(
            self.begin(Kind::Map, Bare::list(self.env, &self.pairs))?,
            len as u32,
        );
        if len > LARGE_MAP { Err(Stop::Pairs(map)) } else { Ok(()) }
    }

    fn handle(&mut self, token: Binary<'a>, size: usize) -> Step<'a> {
        _ = encode::write_ext_meta(self.count(size)?, token.len() as u32, HANDLE);
        self.contents(token);
        Ok(())
    }

    /// Gives the buffer to write the header to.
    #[inline(always)]
    fn begin(&mut self, kind: Kind, items: Bare<'a>) -> Result<&mut ByteBuf, Stop<'a>> {
        self.check(Limit::Depth, self.rests.len() + 1)?;
        let at = self.count(0)?.as_slice().len();
        let header = (self.progress.chunks.len(), at, self.progress.written + at);
        self.progress.levels.push(Level { kind, taken: 0, header });
        self.rests.push([items; 2]);
        Ok(&mut self.progress.bytes)
    }

    /// A long list's header and a tuple's have four bytes for a size that is known only now.
    fn end_level(&mut self) -> Step<'a> {
        const TUPLE_HEADER: usize = 6;
        let ([rest, _], level) =
            self.rests.pop().zip(self.progress.levels.pop()).expect("a level has begun");
        if !rest.term(self.env).is_empty_list() {
            return Err(self.refuse(atoms::improper()));
        }
        let (Progress { chunks, bytes, written, .. }, (chunk, at, start)) =
            (&mut self.progress, level.header);
        let size = match level.kind {
            Kind::List | Kind::Map => return Ok(()),
            Kind::LongList => level.taken,
            Kind::Tuple => *written + bytes.as_slice().len() - start - TUPLE_HEADER,
        };
        match chunks.get_mut(chunk) {
            None if level.kind == Kind::Tuple && size <= 255 => {
                // Its size takes one byte, after the marker that is two before the one for four.
                let bytes = bytes.as_mut_vec();
                (bytes[at], bytes[at + 4]) = (bytes[at] - 2, size as u8);
                bytes.drain(at + 1..at + 4);
            }
            done => done.unwrap_or(bytes.as_mut_vec())[at + 1..at + 5]
                .copy_from_slice(&(size as u32).to_be_bytes()),
        }
        Ok(())
    }

    /// Counts a value against the limits, and gives the buffer to write it to.
    #[inline(always)]
    fn count(&mut self, contents: usize) -> Result<&mut ByteBuf, Stop<'a>> {
        self.work += 1;
        self.progress.values += 1;
        self.progress.size += HEADER_BYTES + contents;
        self.check(Limit::Values, self.progress.values)?;
        self.check(Limit::Bytes, self.progress.size).map(|()| &mut self.progress.bytes)
    }

    #[inline(always)]
    fn check(&self, limit: Limit, amount: usize) -> Step<'a> {
        limit.check(amount).map_err(|why| self.refuse((atoms::limit(), why)))
    }

    fn refuse(&self, why: impl Encoder) -> Stop<'a> {
        Stop::Error(why.encode(self.env))
    }

    fn find(&mut self, term: Term<'a>) {
        self.work += 4 + self.rests.len();
        self.found = self.found.list_prepend((self.path(), term));
    }

    /// The keys and indices that lead to the current value. A key has the path of its map.
    fn path(&self) -> Term<'a> {
        let levels = self.progress.levels.iter().zip(&self.rests);
        let outside_keys =
            levels.take_while(|(level, _)| level.kind != Kind::Map || level.taken % 2 == 0);
        outside_keys.fold(Term::list_new_empty(self.env), |path, (level, &[_, key])| {
            path.list_prepend(if level.kind == Kind::Map {
                key.term(self.env)
            } else {
                (level.taken - 1).encode(self.env)
            })
        })
    }
}
