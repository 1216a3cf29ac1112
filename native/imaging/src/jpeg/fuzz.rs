//! What must hold for any bytes at all. The fuzz target and the kernels' tests call this.

use std::sync::Arc;

use gpu_mat_core::{Limits, Node};
use once_cell::sync::Lazy;

use super::cpu;
use super::file::File;
use super::header::Header;
use super::kernels::{self, Fault, Source};
use super::verify::walk;
use crate::orientation::Orientation;
use crate::picture::{Mode, Window};

const MAX_PIXELS: u64 = 1 << 18;

pub(super) static NODE: Lazy<&Node> = Lazy::new(|| Node::start(Limits::default()).expect("a node"));

/// The quick proof of completeness agrees with the exact one, and the kernels with the CPU.
pub fn fuzz(bytes: &[u8]) {
    let Some(file) = open(bytes).filter(|file| file.pixels() <= MAX_PIXELS) else { return };
    let [quick, exact] = [0, usize::MAX].map(|least| walk(file.bytes(), &file.header, least).ok());
    assert_eq!(quick, exact);
    let pick = |shift: usize| bytes.len() >> shift;
    let mode = [Mode::Rgb, Mode::Bgr, Mode::Gray][pick(0) % 3];
    let window = (pick(0) % 5 == 0).then(|| [1, 2, 0, 3].map(|shift| (pick(shift) % 67) as u32));
    compare(&file, mode, Orientation(1 + (pick(1) % 8) as u8), window);
}

pub(super) fn open(bytes: &[u8]) -> Option<Arc<File>> {
    File::new(Box::new(bytes.to_vec()), Header::parse(bytes).ok()?).ok()
}

/// Checks that whatever the kernels decode has the CPU's pixels. Gives their outcomes from the file's
/// own codes and from libjpeg's coefficients, or `None` where they do not take the file.
pub(super) fn compare(
    file: &Arc<File>,
    mode: Mode,
    orientation: Orientation,
    window: Option<Window>,
) -> [Option<Result<(), Fault>>; 2] {
    let size = [file.header.height, file.header.width];
    let expected = cpu::decode(file, mode).and_then(|stored| orientation.turn(stored, size));
    let ([height, width], channels) = (orientation.arrange(size), mode.channels() as usize);
    let whole = [width as u32, height as u32];
    let [left, top, right, bottom] = Orientation::UPRIGHT
        .stored(window.unwrap_or([0, 0, u32::MAX, u32::MAX]), whole)
        .map(|it| it as usize);
    [Source::coded(file), file.verdict().and_then(|_| Source::read(&NODE, file))].map(|source| {
        let outcome = kernels::cpu::decode(&[(&source.ok()?, mode, orientation, window)]).remove(0);
        Some(outcome.map(|pixels| {
            let expected = expected.as_ref().expect("the kernels accept only what the CPU does");
            assert_eq!(pixels.len(), expected.len());
            for row in (top..bottom).map(|y| y * width as usize) {
                let bytes = (row + left) * channels..(row + right) * channels;
                assert_eq!(
                    pixels[bytes.clone()],
                    expected[bytes],
                    "in row {}",
                    row / width as usize
                );
            }
        }))
    })
}
