//! Conversions between terms and the core's types.

use gpu_mat_core::{Access, DType, Device, Layout, MAX_RANK, Memory, Origin, Reason, Result};
use once_cell::sync::OnceCell;
use rustler::types::tuple::{get_tuple, make_tuple};
use rustler::{Atom, Decoder, Encoder, Env, NewBinary, OwnedBinary, Term, TermType};

pub mod atoms {
    rustler::atoms! {
        allocated, borrowed, collect, cuda, default, expired, gpu_mat_owner_down, gpu_mat_released,
        holder_down, host, owner_down, pending, read, shared, vmm, write,
        ended, external, gpu_mat_frame, message, starving, term, infinity, nan, neg_infinity,
    }
}

/// Like `Encoder`, but for the core's types, and consuming.
pub trait IntoTerm {
    fn into_term(self, env: Env<'_>) -> Term<'_>;
}

/// Anything that Rustler can encode as it is.
pub struct Plain<T>(pub T);

impl<T: Encoder> IntoTerm for Plain<T> {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        self.0.encode(env)
    }
}

impl IntoTerm for () {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        rustler::types::atom::nil().encode(env)
    }
}

impl<T: IntoTerm> IntoTerm for Option<T> {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        self.map_or_else(|| ().into_term(env), |value| value.into_term(env))
    }
}

impl<T: IntoTerm> IntoTerm for Vec<T> {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        self.into_iter().map(|item| item.into_term(env)).collect::<Vec<_>>().encode(env)
    }
}

impl<A: IntoTerm, B: IntoTerm> IntoTerm for (A, B) {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        (self.0.into_term(env), self.1.into_term(env)).encode(env)
    }
}

impl IntoTerm for OwnedBinary {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        self.release(env).to_term(env)
    }
}

impl IntoTerm for &[u8] {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        NewBinary::from_slice(env, self).into()
    }
}

impl IntoTerm for Device {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        match self {
            Self::Host => atoms::host().encode(env),
            Self::Cuda(ordinal) => (atoms::cuda(), ordinal).encode(env),
        }
    }
}

impl IntoTerm for Access {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        if self == Self::Write { atoms::write() } else { atoms::read() }.encode(env)
    }
}

impl IntoTerm for Memory {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        if self == Self::Vmm { atoms::vmm() } else { atoms::default() }.encode(env)
    }
}

impl IntoTerm for Origin {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        match self {
            Self::Allocated => atoms::allocated(),
            Self::Borrowed => atoms::borrowed(),
            Self::Shared => atoms::shared(),
        }
        .encode(env)
    }
}

/// `{kind, bits}`
impl IntoTerm for DType {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        (kind(env, self), self.bits()).encode(env)
    }
}

pub fn tuple<'a>(env: Env<'a>, sizes: &[u64]) -> Term<'a> {
    make_tuple(env, &sizes.iter().map(|size| size.encode(env)).collect::<Vec<_>>())
}

/// `{type, shape, strides, offset}`
impl IntoTerm for &Layout {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        let (shape, strides) = (tuple(env, self.shape()), tuple(env, self.strides()));
        (self.dtype().into_term(env), shape, strides, self.offset()).encode(env)
    }
}

impl IntoTerm for Layout {
    fn into_term(self, env: Env<'_>) -> Term<'_> {
        (&self).into_term(env)
    }
}

/// The VM has no floats that are not finite, so those are atoms.
#[inline]
pub fn float(env: Env<'_>, value: f64) -> Term<'_> {
    match value {
        _ if value.is_finite() => value.encode(env),
        f64::INFINITY => atoms::infinity().encode(env),
        f64::NEG_INFINITY => atoms::neg_infinity().encode(env),
        _ => atoms::nan().encode(env),
    }
}

/// The float that such an atom stands for.
pub fn not_finite(term: Term<'_>) -> Option<f64> {
    let all = [
        (atoms::nan(), f64::NAN),
        (atoms::infinity(), f64::INFINITY),
        (atoms::neg_infinity(), f64::NEG_INFINITY),
    ];
    all.into_iter().find(|(atom, _)| *atom == term).map(|(_, value)| value)
}

/// Before OTP 26, only the external format has the name of an atom beyond Latin-1. It follows the
/// version, a tag, and a length of one byte or two.
pub fn atom_name(atom: Term<'_>) -> String {
    const SHORT_NAME: u8 = 119;
    atom.atom_to_string().unwrap_or_else(|_| {
        let bytes = atom.to_binary();
        String::from_utf8_lossy(&bytes[if bytes[1] == SHORT_NAME { 3 } else { 4 }..]).into()
    })
}

/// Unlike `get_tuple`, it does not copy the items.
pub fn tuple_size(tuple: Term<'_>) -> usize {
    let (mut size, mut items) = (0, std::ptr::null());
    // SAFETY: the term is its environment's, and the pointers are to locals.
    unsafe {
        rustler::sys::enif_get_tuple(
            tuple.get_env().as_c_arg(),
            tuple.as_c_arg(),
            &mut size,
            &mut items,
        )
    };
    size as usize
}

/// A map with atom keys.
pub fn map<'a>(env: Env<'a>, pairs: &[(&str, Term<'a>)]) -> Term<'a> {
    let key = |name| Atom::from_str(env, name).expect("a short name");
    let pairs: Vec<_> = pairs.iter().map(|&(name, value)| (key(name), value)).collect();
    Term::map_from_pairs(env, &pairs).expect("distinct keys")
}

/// Decodes an argument, or fails with an error that says what was `expected`.
pub fn argument<'a, T: Decoder<'a>>(term: Term<'a>, expected: &str) -> Result<T> {
    term.decode().map_err(|_| Reason::Argument.because(format!("expected {expected}")))
}

/// `None` for nil. Rustler's own `Option<Term>` would decode nil as `Some`.
pub fn present(term: Term<'_>) -> Option<Term<'_>> {
    (rustler::types::atom::nil() != term).then_some(term)
}

pub fn device(term: Term<'_>) -> Result<Device> {
    if atoms::host() == term {
        return Ok(Device::Host);
    }
    let (_, ordinal): (Atom, Term) = argument(term, "a device")?;
    Ok(Device::Cuda(ordinal.decode().map_err(|_| Reason::NoCuda.because("there is no such GPU"))?))
}

pub fn access(atom: Atom) -> Access {
    if atom == atoms::write() { Access::Write } else { Access::Read }
}

pub fn memory(atom: Atom) -> Memory {
    if atom == atoms::vmm() { Memory::Vmm } else { Memory::Default }
}

/// `{type, shape, strides, offset}`, whose tuples the caller has found to be short.
pub fn layout(term: Term<'_>) -> Result<Layout> {
    let (dtype, shape, strides, offset): (Term, Term, Term, Term) = argument(term, "a layout")?;
    Layout::new(self::dtype(dtype)?, sizes(shape)?, sizes(strides)?, size(offset)?)
}

pub fn size(term: Term<'_>) -> Result<u64> {
    term.decode().map_err(|_| match term.get_type() {
        TermType::Integer => {
            Reason::OutOfBounds.because("a size, stride or offset is negative or overflows 64 bits")
        }
        _ => {
            Reason::Argument.because("expected the mat's shape, strides and offset to be integers")
        }
    })
}

fn sizes(term: Term<'_>) -> Result<Vec<u64>> {
    let malformed =
        |_| Reason::Argument.because(format!("expected a tuple of at most {MAX_RANK} integers"));
    get_tuple(term).map_err(malformed)?.into_iter().map(size).collect()
}

pub fn dtype(term: Term<'_>) -> Result<DType> {
    const EXPECTED: &str = "the mat's type to be one of Nx's, such as {:u, 8}";
    let (wanted, bits): (Atom, u32) = argument(term, EXPECTED)?;
    let found = DType::ALL
        .into_iter()
        .find(|&dtype| dtype.bits() == bits && kind(term.get_env(), dtype) == wanted);
    found.ok_or_else(|| Reason::Argument.because(format!("expected {EXPECTED}")))
}

/// The atom in Nx's `{kind, bits}`. The atoms are made once, because every call decodes a type.
pub fn kind(env: Env<'_>, dtype: DType) -> Atom {
    static KINDS: OnceCell<[Atom; DType::ALL.len()]> = OnceCell::new();
    let atom = |dtype: DType| Atom::from_str(env, dtype.nx_kind()).expect("a short name");
    KINDS.get_or_init(|| DType::ALL.map(atom))[dtype as usize]
}
