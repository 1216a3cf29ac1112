//! A term without its environment. Rustler's `Term` is three times as large, and moving one is slow.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use rustler::sys::{self, ErlNifTerm};
use rustler::{Env, Term};

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Bare<'a>(ErlNifTerm, PhantomData<Term<'a>>);

impl<'a> Bare<'a> {
    #[inline(always)]
    pub fn of(term: Term<'a>) -> Self {
        Self(term.as_c_arg(), PhantomData)
    }

    #[inline(always)]
    pub fn term(self, env: Env<'a>) -> Term<'a> {
        // SAFETY: each environment has a lifetime of its own, so this is the term's.
        unsafe { Term::new(env, self.0) }
    }

    pub fn list(env: Env<'a>, items: &[Self]) -> Self {
        // SAFETY: the items are this environment's, and have the layout of its terms.
        let list = unsafe {
            sys::enif_make_list_from_array(
                env.as_c_arg(),
                items.as_ptr().cast(),
                items.len() as u32,
            )
        };
        Self(list, PhantomData)
    }

    pub fn tuple(env: Env<'a>, items: &[Self]) -> Self {
        // SAFETY: as in `list`.
        let tuple = unsafe {
            sys::enif_make_tuple_from_array(
                env.as_c_arg(),
                items.as_ptr().cast(),
                items.len() as u32,
            )
        };
        Self(tuple, PhantomData)
    }

    /// `None` if a key is repeated. OTP 25 crashes if a thread that is no scheduler gives it more than
    /// 128 keys at once, so the rest go in one by one.
    pub fn map(env: Env<'a>, keys: &[Self], values: &[Self]) -> Option<Self> {
        let (first, mut made) = (keys.len().min(values.len()).min(128), MaybeUninit::uninit());
        // SAFETY: as in `list`, for that many of each. The call sets `made` if it succeeds.
        let made = unsafe {
            let (keys, values) = (keys.as_ptr().cast(), values.as_ptr().cast());
            let is_made = sys::enif_make_map_from_arrays(
                env.as_c_arg(),
                keys,
                values,
                first,
                made.as_mut_ptr(),
            );
            (is_made != 0).then(|| Self(made.assume_init(), PhantomData))?
        };
        let mut map = made.term(env);
        for (key, value) in keys[first..].iter().zip(&values[first..]) {
            map = map.map_put(key.term(env), value.term(env)).ok()?;
        }
        (map.map_size().ok()? == keys.len()).then(|| Self::of(map))
    }
}
