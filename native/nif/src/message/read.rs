//! Builds the term of a message, with a handle in the place of each mat. It opens nothing.
//!
//! A long message is read by a worker. The VM gives its term to the caller without a copy.

use gpu_mat_core::{Reason, Result};
use gpu_mat_message::{Reader, Token, duplicate_key, scan_at_most};
use rustler::env::SavedTerm;
use rustler::{Binary, Encoder, Env, OwnedEnv, Term};

use super::atoms;
use super::bare::Bare;
use crate::brief;
use crate::call::later;
use crate::terms::{self, IntoTerm, Plain, argument};

/// A message is read on the scheduler if it is this short, or else if it has this few values.
const SHORT: usize = 4_096;
const FEW: usize = 1_024;
const TEXTS: usize = 61;

/// Gives `{:ok, {:ok, {term, whether it has handles}}}`, or an error inside the first `{:ok, _}`.
#[rustler::nif]
fn read_message<'a>(env: Env<'a>, tag: Term<'a>, message: Binary<'a>) -> Term<'a> {
    let most_values = if message.len() <= SHORT { SHORT } else { FEW };
    let attempt = || match read(message.to_term(env), most_values) {
        Err(error) if error.reason == Reason::WouldBlock => Err(error),
        outcome => Ok(outcome),
    };
    if let Some(answer) = brief::attempt(tag, brief::to_read(&message), attempt) {
        return answer;
    }
    let kept = OwnedEnv::new();
    let saved = kept.save(message);
    later(tag, move || Ok(Long(kept, saved)))
}

struct Long(OwnedEnv, SavedTerm);

impl IntoTerm for Long {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        read(self.0.run(|kept| self.1.load(kept).in_env(env)), usize::MAX).into_term(env)
    }
}

fn read(message: Term<'_>, most_values: usize) -> Result<Plain<(Term<'_>, bool)>> {
    let (env, message): (_, Binary) = (message.get_env(), argument(message, "a binary")?);
    let has_handles = !scan_at_most(message.as_slice(), most_values)?.is_empty();
    let mut builder = Builder {
        env,
        message,
        stack: Vec::new(),
        sides: Default::default(),
        texts: [None; TEXTS],
    };
    builder.push(&mut Reader(message.as_slice()))?;
    Ok(Plain((builder.stack[0].term(env), has_handles)))
}

struct Builder<'a> {
    env: Env<'a>,
    message: Binary<'a>,
    /// The items of the lists, tuples and maps that have begun.
    stack: Vec<Bare<'a>>,
    /// Room for one map's keys, and for its values.
    sides: [Vec<Bare<'a>>; 2],
    /// Recent short texts. Keys and labels repeat, and then share one term.
    texts: [Option<(&'a [u8], Bare<'a>)>; TEXTS],
}

impl<'a> Builder<'a> {
    /// Puts the next value on the stack. `scan` has passed the message, which bounds the recursion
    /// and the lengths.
    #[inline(always)]
    fn push(&mut self, reader: &mut Reader<'a>) -> Result<()> {
        let env = self.env;
        let term = match reader.token()? {
            Token::Nil => Bare::of(().into_term(env)),
            Token::Bool(value) => Bare::of(value.encode(env)),
            Token::Signed(value) => Bare::of(value.encode(env)),
            Token::Unsigned(value) => Bare::of(value.encode(env)),
            Token::Float(value) => Bare::of(terms::float(env, value)),
            Token::Text(text @ &[first, .., last]) if text.len() < 32 => {
                let slot = &mut self.texts
                    [(usize::from(first) * 7 + usize::from(last) + text.len()) % TEXTS];
                slot.take_if(|(known, _)| *known != text);
                slot.get_or_insert_with(|| (text, Bare::of(text.into_term(env)))).1
            }
            Token::Text(bytes) | Token::Bytes(bytes) => Bare::of(self.binary(bytes)),
            Token::Handle(bytes) => Bare::of(self.handle(bytes)),
            Token::List(len) => {
                return self.items(reader, len, |items, _| Some(Bare::list(env, items)));
            }
            Token::Tuple(len, mut inner) => {
                return self.items(&mut inner, len, |items, _| Some(Bare::tuple(env, items)));
            }
            Token::Map(len) => {
                return self.items(reader, 2 * len, |items, sides| {
                    for (side, terms) in sides.iter_mut().enumerate() {
                        terms.clear();
                        terms.extend(items.chunks_exact(2).map(|pair| pair[side]));
                    }
                    Bare::map(env, &sides[0], &sides[1])
                });
            }
        };
        self.stack.push(term);
        Ok(())
    }

    /// `build` fails if a key is repeated.
    fn items(
        &mut self,
        reader: &mut Reader<'a>,
        len: usize,
        build: impl FnOnce(&[Bare<'a>], &mut [Vec<Bare<'a>>; 2]) -> Option<Bare<'a>>,
    ) -> Result<()> {
        let start = self.stack.len();
        self.stack.reserve(len);
        for _ in 0..len {
            self.push(reader)?;
        }
        let Some(built) = build(&self.stack[start..], &mut self.sides) else {
            return Err(duplicate_key());
        };
        self.stack.truncate(start);
        self.stack.push(built);
        Ok(())
    }

    /// A part of a binary keeps all of it alive, so only the greater part of a message is not copied.
    fn binary(&self, bytes: &[u8]) -> Term<'a> {
        if bytes.len() <= SHORT.max(self.message.len() / 2) {
            return bytes.into_term(self.env);
        }
        let start = bytes.as_ptr().addr() - self.message.as_ptr().addr();
        self.message.make_subbinary(start, bytes.len()).expect("a part of it").to_term(self.env)
    }

    /// It has only its token, which has not been checked.
    fn handle(&self, token: &[u8]) -> Term<'a> {
        let (env, nil) = (self.env, ().into_term(self.env));
        let keys =
            [atoms::__struct__(), atoms::token(), atoms::type_(), atoms::shape(), atoms::access()];
        let values = [atoms::handle().encode(env), self.binary(token), nil, nil, nil];
        Term::map_from_arrays(env, &keys, &values).expect("distinct keys")
    }
}
