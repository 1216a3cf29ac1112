//! Functions that resize, draw, convert, join, move point clouds and run users' kernels.

use gpu_mat_core::{DType, Grid, Layout, Mat, Promise, Reason, Result, Wait};
use gpu_mat_imaging::{Argument, Filter, Format, Kernel, Matrix, Place, Recipe, Turn, Yuv};
use rustler::{Atom, Binary, Env, NifMap, NifUnitEnum, Resource, ResourceArc, Term};

use crate::call::{Orphan, checked, later_from, later_with};
use crate::lists::with_list;
use crate::runtime::node;
use crate::terms::{self, Plain, argument};
use crate::{brief, resource, streams};

#[derive(NifUnitEnum)]
enum FilterName {
    Nearest,
    Linear,
    PillowBilinear,
    PillowBicubic,
}

#[derive(NifUnitEnum)]
enum FormatName {
    Nv12,
    I420,
    Yuyv,
    P010,
    I444,
}

#[derive(NifUnitEnum)]
enum MatrixName {
    Bt601,
    Bt709,
    Bt2020,
}

/// How YUV frames are read.
#[derive(NifMap)]
struct Coding {
    format: FormatName,
    matrix: MatrixName,
    full_range: bool,
    quarters: u32,
    mirror: bool,
    shown: Option<(u16, u16)>,
}

struct KernelResource(Kernel);

#[rustler::resource_impl]
impl Resource for KernelResource {}

/// Exactly `N`, from a list.
fn array<'a, T: rustler::Decoder<'a>, const N: usize>(term: Term<'a>) -> Result<[T; N]> {
    let list: Vec<T> = argument(term, "a list of numbers in range")?;
    list.try_into().map_err(|_| Reason::Argument.because(format!("expected {N} numbers")))
}

/// The records of `N` words in a binary.
fn records<const N: usize>(bytes: &[u8]) -> impl Iterator<Item = [i64; N]> {
    bytes.as_chunks().0.as_chunks().0.iter().map(|words| words.map(i64::from_ne_bytes))
}

fn picture(resource: Term<'_>, dtype: DType, words: [i64; 7]) -> Result<Mat> {
    let [h, w, c, row, column, channel, offset] = words.map(i64::cast_unsigned);
    let layout = Layout::new(dtype, vec![h, w, c], vec![row, column, channel], offset)?;
    Ok(Mat { layout, reference: resource::reference(resource)? })
}

fn place([y, x, h, w, rows, columns, top, left]: [i64; 8]) -> Place {
    Place { origin: [y, x], size: [h, w], resized: [rows, columns], corner: [top, left] }
}

fn yuv(Coding { format, matrix, full_range, quarters, mirror, .. }: Coding) -> Yuv {
    let format = match format {
        FormatName::Nv12 => Format::Nv12,
        FormatName::I420 => Format::I420,
        FormatName::Yuyv => Format::Yuyv,
        FormatName::P010 => Format::P010,
        FormatName::I444 => Format::I444,
    };
    let matrix = match matrix {
        MatrixName::Bt601 => Matrix::Bt601,
        MatrixName::Bt709 => Matrix::Bt709,
        MatrixName::Bt2020 => Matrix::Bt2020,
    };
    Yuv::new(format, matrix, full_range, Turn::new(quarters, mirror))
}

/// `sources` is `{type, resources, layouts, places}`. The last two are binaries with the words that
/// `picture` and `place` take, because copying and decoding them as terms would delay the kernel.
#[rustler::nif]
fn preprocess<'a>(
    env: Env<'a>,
    tag: Term<'a>,
    sources: Term<'a>,
    dst: Term<'a>,
    (filter, channels, pad, scale, shift): (FilterName, Term<'a>, Term<'a>, Term<'a>, Term<'a>),
    frames: Option<Coding>,
    stream: Term<'a>,
) -> Term<'a> {
    checked(env, || {
        let filter = match filter {
            FilterName::Nearest => Filter::Nearest,
            FilterName::Linear => Filter::Linear,
            FilterName::PillowBilinear => Filter::PillowBilinear,
            FilterName::PillowBicubic => Filter::PillowBicubic,
        };
        let recipe = Recipe {
            filter,
            channels: array(channels)?,
            pad: array(pad)?,
            scale: array(scale)?,
            shift: array(shift)?,
            shown: frames.as_ref().and_then(|it| it.shown).map(Into::into),
            yuv: frames.map(yuv),
        };
        let (dst, stream) = (resource::mat(dst)?, streams::decode(stream)?);
        let is_small = brief::to_compute([&dst, &dst]) && dst.layout.shape().first() == Some(&1);
        let lone = is_small.then(|| images(sources)).transpose()?;
        let lone = lone.filter(|(pictures, places)| is_brief(pictures, places, &dst));
        let run = move |(pictures, places): (Vec<Mat>, Vec<Place>)| {
            gpu_mat_imaging::preprocess(node(), &pictures, &places, &dst, recipe, stream.as_ref())
        };
        let answer = lone.and_then(|lone| brief::attempt(tag, true, || run(lone)));
        Ok(answer.unwrap_or_else(|| later_from(tag, sources, move |it| run(images(it)?))))
    })
}

fn images(sources: Term<'_>) -> Result<(Vec<Mat>, Vec<Place>)> {
    let (dtype, resources, layouts, places): (Term, Vec<Term>, Binary, Binary) =
        argument(sources, "images")?;
    let (dtype, each) = (terms::dtype(dtype)?, resources.into_iter().zip(records(&layouts)));
    let pictures = each.map(|(resource, words)| picture(resource, dtype, words));
    Ok((pictures.collect::<Result<_>>()?, records(&places).map(place).collect()))
}

/// Each of the source's rows may be resized for each of the output's, so long thin pictures are slow.
fn is_brief(pictures: &[Mat], places: &[Place], dst: &Mat) -> bool {
    const SIDE: u64 = 128;
    let is_short = |mat: &Mat| mat.layout.shape().iter().all(|&side| side <= SIDE);
    matches!((pictures, places), ([src], [_]) if brief::to_compute([src, dst]) && is_short(src) && is_short(dst))
}

/// `boxes` is a binary with four words for each: left, top, right and bottom.
#[rustler::nif]
fn draw_boxes<'a>(
    env: Env<'a>,
    tag: Term<'a>,
    picture: Term<'a>,
    boxes: Term<'a>,
    color: Term<'a>,
    thickness: u16,
    stream: Term<'a>,
) -> Term<'a> {
    checked(env, || {
        let (picture, color, stream) =
            (resource::mat(picture)?, array(color)?, streams::decode(stream)?);
        Ok(later_with(tag, boxes, move |boxes| {
            let boxes: Vec<_> = records(boxes).collect();
            gpu_mat_imaging::draw_boxes(node(), &picture, &boxes, color, thickness, stream.as_ref())
        }))
    })
}

#[rustler::nif]
fn convert<'a>(
    env: Env<'a>,
    tag: Term<'a>,
    src: Term<'a>,
    dst: Term<'a>,
    scale_shift: (f64, f64),
    stream: Term<'a>,
) -> Term<'a> {
    checked(env, || {
        let (src, dst, stream) =
            (resource::mat(src)?, resource::mat(dst)?, streams::decode(stream)?);
        Ok(brief::or_later(tag, brief::to_compute([&src, &dst]), move || {
            gpu_mat_imaging::convert(node(), &src, &dst, scale_shift, stream.as_ref())
        }))
    })
}

#[rustler::nif]
fn concatenate<'a>(
    env: Env<'a>,
    tag: Term<'a>,
    sources: Term<'a>,
    dst: Term<'a>,
    stream: Term<'a>,
) -> Term<'a> {
    checked(env, || {
        let (dst, stream) = (resource::mat(dst)?, streams::decode(stream)?);
        Ok(with_list((tag, Orphan::Drop), sources, resource::mat, move |sources, wait| {
            let join = || gpu_mat_imaging::concatenate(node(), sources, &dst, stream.as_ref());
            match wait.allowed() {
                Ok(()) => join(),
                Err(_) if brief::to_copy(sources.iter().chain([&dst])) => Wait::never(join),
                refusal => refusal,
            }
            .map(Promise::ready)
        }))
    })
}

#[rustler::nif]
fn transform<'a>(
    env: Env<'a>,
    tag: Term<'a>,
    src: Term<'a>,
    dst: Term<'a>,
    matrix: Term<'a>,
    stream: Term<'a>,
) -> Term<'a> {
    checked(env, || {
        let (src, dst, matrix, stream) =
            (resource::mat(src)?, resource::mat(dst)?, array(matrix)?, streams::decode(stream)?);
        Ok(brief::or_later(tag, brief::to_compute([&src, &dst]), move || {
            gpu_mat_imaging::transform(node(), &src, &dst, matrix, stream.as_ref())
        }))
    })
}

#[derive(NifMap)]
struct Program<'a> {
    source: Binary<'a>,
    name: Binary<'a>,
    options: Vec<Binary<'a>>,
}

/// `texts` is a [`Program`]. Gives `{kernel, [{kind, bytes}]}`.
#[rustler::nif]
fn kernel_compile<'a>(env: Env<'a>, tag: Term<'a>, texts: Term<'a>, device: Term<'a>) -> Term<'a> {
    checked(env, || {
        let device = terms::device(device)?;
        Ok(later_from(tag, texts, move |texts| {
            let Program { source, name, options } = argument(texts, "binaries")?;
            let options: Vec<_> = options.iter().map(|option| option.to_vec()).collect();
            let kernel = Kernel::compile(device, &source, &name, &options)?;
            let parameters: Vec<_> =
                kernel.parameters().iter().map(|&(kind, bytes)| (u32::from(kind), bytes)).collect();
            Ok(Plain((ResourceArc::new(KernelResource(kernel)), parameters)))
        }))
    })
}

#[derive(NifMap)]
struct Launch<'a> {
    blocks: Term<'a>,
    threads: Term<'a>,
    shared_bytes: u32,
}

/// Each argument is a binary or `{access, mat}`.
#[rustler::nif]
fn kernel_launch<'a>(
    env: Env<'a>,
    tag: Term<'a>,
    kernel: Term<'a>,
    arguments: Term<'a>,
    launch: Launch<'a>,
    stream: Term<'a>,
) -> Term<'a> {
    let Launch { blocks, threads, shared_bytes } = launch;
    checked(env, || {
        let kernel: ResourceArc<KernelResource> =
            argument(kernel, "a kernel that was compiled on this node")?;
        let (grid, stream) = (
            Grid { blocks: array(blocks)?, threads: array(threads)?, shared_bytes },
            streams::decode(stream)?,
        );
        Ok(later_from(tag, arguments, move |arguments| {
            let arguments = argument::<Vec<Term>>(arguments, "arguments")?
                .into_iter()
                .map(kernel_argument)
                .collect::<Result<Vec<_>>>()?;
            // SAFETY: the kernel is its author's responsibility, as the docs of `launch` say.
            unsafe { kernel.0.launch(node(), &arguments, grid, stream.as_ref()) }
        }))
    })
}

fn kernel_argument(term: Term<'_>) -> Result<Argument> {
    if let Ok(bytes) = term.decode::<Binary>() {
        return Ok(Argument::Bytes(bytes.to_vec()));
    }
    let (access, mat): (Atom, Term) = argument(term, "a mat or a binary")?;
    Ok(Argument::Mat(resource::mat(mat)?, terms::access(access)))
}
