//! Gives a mat's elements as nested lists.

use gpu_mat_core::{DType, Kind, Layout};
use gpu_mat_imaging::{load, load_integer};
use rustler::{Encoder, Env, Term};

use crate::call::{checked, later};
use crate::runtime::node;
use crate::terms::{self, IntoTerm};
use crate::{resource, streams};

#[rustler::nif]
fn to_list<'a>(env: Env<'a>, tag: Term<'a>, src: Term<'a>, stream: Term<'a>) -> Term<'a> {
    checked(env, || {
        let (src, stream) = (resource::mat(src)?, streams::decode(stream)?);
        Ok(later(tag, move || {
            src.check()?;
            let len = src.layout.bytes();
            gpu_mat_core::check_host_room(len)?;
            let mut words = Vec::<u64>::with_capacity(len.div_ceil(8) as usize);
            // SAFETY: the vector has room for that many bytes, which may be uninitialised.
            let bytes =
                unsafe { std::slice::from_raw_parts_mut(words.as_mut_ptr().cast(), len as usize) };
            node().read(&src, 0, bytes, stream.as_ref())?;
            Ok(Values { words, layout: src.layout })
        }))
    })
}

/// The dense elements are in the vector's spare room.
struct Values {
    words: Vec<u64>,
    layout: Layout,
}

impl IntoTerm for Values {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        // SAFETY: `read` has written all the elements, and they are aligned.
        unsafe { nested(env, self.words.as_ptr().cast(), self.layout.dtype(), self.layout.shape()) }
    }
}

/// # Safety
/// `at` has the dense, aligned elements of that shape.
unsafe fn nested<'a>(env: Env<'a>, at: *const u8, dtype: DType, shape: &[u64]) -> Term<'a> {
    // SAFETY: the caller's promise, and each row is a part of those elements.
    unsafe {
        let Some((&rows, inner)) = shape.split_first() else { return element(env, at, dtype) };
        let step = inner.iter().fold(dtype.size(), |bytes, &size| bytes.saturating_mul(size));
        (0..rows).rfold(Term::list_new_empty(env), |list, row| {
            list.list_prepend(nested(env, at.add((row * step) as usize), dtype, inner))
        })
    }
}

/// # Safety
/// `at` has an aligned element of that type.
unsafe fn element(env: Env<'_>, at: *const u8, dtype: DType) -> Term<'_> {
    // SAFETY: the caller's promise, and a complex element has two parts.
    unsafe {
        let part = |index: u64| {
            terms::float(env, load(at.add((index * dtype.size() / 2) as usize), dtype))
        };
        match dtype.kind() {
            Kind::Unsigned => (load_integer(at as u64, dtype) as u64).encode(env),
            Kind::Signed => (load_integer(at as u64, dtype) as i64).encode(env),
            Kind::Float | Kind::FiniteFloat => part(0),
            Kind::Complex => (part(0), part(1)).encode(env),
            Kind::Bool => (load(at, dtype) != 0.0).encode(env),
        }
    }
}
