//! The CPU back end, within a limit on the working memory of all the pictures in progress.

use gpu_mat_core::{Device, Mat, Result};

use super::backend::Backend;
use super::job::{Job, Source};
use crate::jpeg::file::PIXELS_PER_BYTE;
use crate::orientation::Orientation;
use crate::picture::Mode;
use crate::scratch::Share;
use crate::{formats, jpeg};

/// This is the last back end, so it hands nothing on.
pub fn run(mut job: Job) -> Option<(Backend, Job)> {
    match decode(&job) {
        Ok(target) => {
            job.orientation = Orientation::UPRIGHT;
            job.finish(target, Backend::Cpu);
        }
        Err(error) => job.fail(error),
    }
    None
}

/// A new mat with the upright picture.
fn decode(job: &Job) -> Result<Mat> {
    let (mode, pixels) = (job.call.how.mode, job.size[0] * job.size[1]);
    let allocate = || job.target(job.orientation.arrange(job.size));
    let turning = if job.orientation == Orientation::UPRIGHT { 0 } else { 3 * pixels };
    let (_share, stored, target) = match &job.source {
        Source::Jpeg(file) => {
            let target = allocate()?;
            jpeg::file::verify_soon([file].into_iter()).start();
            let working = jpeg::working_bytes(pixels, file.header.is_progressive());
            let share = Share::wait_for(working + turning)?;
            if target.reference.device() == Device::Host
                && turning == 0
                && jpeg::cpu::needs_no_conversion(file, mode)
            {
                return fill(target, |pixels| jpeg::cpu::decode_into(file, mode, pixels));
            }
            (share, jpeg::cpu::decode(file, mode)?, target)
        }
        Source::Other(format, _) => {
            let mut file = formats::File::open(*format, job.bytes())?;
            let share = Share::wait_for(file.working_bytes() + turning)?;
            // Only reading shows whether a short file has the pixels that it claims, so its buffer comes last.
            let is_short = pixels > PIXELS_PER_BYTE * job.bytes().len() as u64;
            if (job.device, mode, turning, is_short) == (Device::Host, Mode::Rgb, 0, false) {
                return fill(allocate()?, |pixels| {
                    pixels.fill(0);
                    file.read_into(pixels)
                });
            }
            (share, file.read(mode)?, allocate()?)
        }
    };
    job.call.node.initialize(&target.reference, 0, &job.orientation.turn(stored, job.size)?)?;
    Ok(target)
}

/// Decodes straight into a mat that has just been made on the host.
fn fill(target: Mat, decode: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Mat> {
    let (start, len) = (target.address()? as *mut u8, target.layout.bytes() as usize);
    // SAFETY: the mat is new, dense host memory, and nobody else has seen it.
    decode(unsafe { std::slice::from_raw_parts_mut(start, len) }).map(|()| target)
}
