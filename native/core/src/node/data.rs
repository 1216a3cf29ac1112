//! Moving and setting bytes, in the right order and never under a reader.
//!
//! Work within one GPU is queued, on `stream` or else on the device's own, and the call returns.
//! A call that has host memory on either side returns when its bytes have arrived.

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::time::Instant;

use super::buffers::Allocation;
use super::facade::Node;
use crate::buffer::{Buffer, Mat, Origin, Reference, Scope, Use};
use crate::memory::{Queue, Span};
use crate::os::locks::RwLockReadGuard;
use crate::{
    Access, DType, Device, Layout, Promise, RawStream, Reason, Result, Stream, Tuple, Wait,
};

impl Node {
    /// Copies dense bytes into a mat.
    pub fn write(&self, dst: &Mat, bytes: &[u8], stream: Option<&Stream>) -> Result<()> {
        let (to, span) = dst.acquire()?;
        if bytes.len() as u64 != span.bytes {
            return Err(Reason::Argument.because(format!(
                "expected {} bytes for shape {}, got {}",
                span.bytes,
                Tuple(&span.shape),
                bytes.len()
            )));
        }
        let buffer = to.buffer();
        Stream::check(stream, &[buffer.device])?;
        let _writing = self.begin_write(buffer, &to, &dst.layout)?;
        buffer.settle(Scope::All, stream, Wait::Yes)?;
        // SAFETY: `to` keeps the checked span, and `bytes` has its size.
        unsafe {
            buffer.device.backend()?.upload(&span, &span.dense_window(bytes.as_ptr() as u64, 0))
        }
    }

    /// Copies dense bytes into part of a buffer that this node has allocated, even if the
    /// reference is read-only. Like any write, it is refused while the buffer has readers.
    pub fn initialize(&self, dst: &Reference, first: u64, bytes: &[u8]) -> Result<()> {
        let to = dst.acquire()?;
        let layout = Layout::dense(DType::U8, vec![bytes.len() as u64])?.at(first)?;
        let (span, buffer) = (to.span(&layout)?, to.buffer());
        if to.origin != Origin::Allocated {
            return Err(Reason::ReadOnly.because("only a new buffer can be initialised"));
        }
        let _writing = self.exclude_readers(buffer)?;
        buffer.settle(Scope::All, None, Wait::Yes)?;
        // SAFETY: `to` keeps the checked span, which is in our own writable block.
        unsafe {
            buffer.device.backend()?.upload(&span, &span.dense_window(bytes.as_ptr() as u64, 0))
        }
    }

    /// Fills all of `out` with the mat's bytes in row-major order, from byte number `first`.
    pub fn read(
        &self,
        src: &Mat,
        first: u64,
        out: &mut [MaybeUninit<u8>],
        stream: Option<&Stream>,
    ) -> Result<()> {
        let (from, span) = src.acquire()?;
        let (buffer, len) = (from.buffer(), out.len() as u64);
        if first.checked_add(len).is_none_or(|end| end > span.bytes) {
            return Err(
                Reason::OutOfBounds.because(format!("the mat has only {} bytes", span.bytes))
            );
        }
        Stream::check(stream, &[buffer.device])?;
        buffer.settle(Scope::Writes, stream, Wait::Yes)?;
        let dense = span.dense_window(out.as_mut_ptr() as u64, first);
        // SAFETY: `from` keeps the checked span, and `out` is ours and has room for the range.
        unsafe { buffer.device.backend()?.download(&dense, &span, first, len) }
    }

    /// Sets every element. `values` has the bytes of one, or of one for each index of the last axis.
    pub fn fill(&self, dst: &Mat, values: &[u8], stream: Option<&Stream>) -> Result<()> {
        let (to, span) = dst.acquire()?;
        let (mut part, len, mut step) = (span, values.len() as u64, 0);
        if len != part.element {
            if part.shape.pop().and_then(|channels| channels.checked_mul(part.element)) != Some(len)
            {
                return Err(Reason::Argument.because("expected one value, or one for each channel"));
            }
            step = part.strides.pop().expect("one for each axis");
            part.bytes /= (len / part.element).max(1);
        }
        let buffer = to.buffer().clone();
        Stream::check(stream, &[buffer.device])?;
        let _writing = self.begin_write(&buffer, &to, &dst.layout)?;
        submit(buffer.device, vec![(to, Access::Write)], stream, |queue| {
            values.chunks(part.element as usize).try_for_each(|element| {
                // SAFETY: `submit` holds `to`, which keeps the checked span, until the work is
                // done. `part` is that span, or its elements at one index of the last axis.
                let queued = unsafe { queue.fill(&part, element) };
                part.address = part.address.wrapping_add(step);
                queued
            })
        })
    }

    /// Zeroes the whole of a new buffer.
    pub(super) fn zero(&self, reference: &Reference, stream: Option<&Stream>) -> Result<()> {
        let to = reference.acquire()?;
        let span = to.span(&Layout::dense(DType::U8, vec![to.buffer().len])?)?;
        // SAFETY: as in `fill`; the block is ours, so it is writable.
        submit(reference.device(), vec![(to, Access::Write)], stream, |queue| unsafe {
            queue.fill(&span, &[0])
        })
    }

    /// Copies between mats of one type and shape, on any devices. They may overlap.
    pub fn copy(&self, src: &Mat, dst: &Mat, stream: Option<&Stream>) -> Result<()> {
        let to = dst.reference.acquire()?;
        let _writing = self.begin_write(to.buffer(), &to, &dst.layout)?;
        self.copy_unguarded(src, dst, stream)
    }

    /// Makes a buffer and copies `src` into it.
    pub fn clone_into_new(
        &self,
        src: &Mat,
        wanted: &Allocation,
        stream: Option<&Stream>,
    ) -> Result<Mat> {
        // A source that is released or out of bounds costs no allocation.
        src.check()?;
        let copy = self.allocate(wanted, None, Wait::Yes)?;
        self.copy_unguarded(src, &copy, stream).map(|()| copy)
    }

    /// `dst` is writable memory that the caller may write.
    fn copy_unguarded(&self, src: &Mat, dst: &Mat, stream: Option<&Stream>) -> Result<()> {
        let ((from, source), (to, target)) = (src.acquire()?, dst.acquire()?);
        let (a, b) = (&src.layout, &dst.layout);
        if a.dtype() != b.dtype() || a.shape() != b.shape() {
            let describe = |it: &Layout| {
                format!(
                    "{{:{}, {}}} {}",
                    it.dtype().nx_kind(),
                    it.dtype().bits(),
                    Tuple(it.shape())
                )
            };
            return Err(Reason::Argument.because(format!(
                "cannot copy {} to {}: types and shapes must be equal",
                describe(a),
                describe(b)
            )));
        }
        let devices = [from.buffer().device, to.buffer().device];
        Stream::check(stream, &devices)?;
        let end =
            |span: &Span, layout: &Layout| span.address + (layout.extent().end - layout.offset());
        let overlap = source.address < end(&target, b) && target.address < end(&source, a);
        let detour = match devices {
            [from, to] if from == to => overlap.then_some(to),
            [Device::Cuda(_), Device::Cuda(_)] => Some(Device::Host),
            _ => None,
        };
        let Some(device) = detour else { return transfer((from, source), (to, target), stream) };
        let between = self.allocate(&Allocation::like(a, device)?, None, Wait::Yes)?;
        transfer((from, source), between.acquire()?, stream)?;
        transfer(between.acquire()?, (to, target), stream)
    }

    /// Runs work of the caller's own on mats of `device`, in order like any other.
    ///
    /// `work` gets the address of each mat's first element, checked against its bounds and its
    /// access. On a GPU it also gets a stream, and the memory lasts until what it queues there is
    /// done. On the host it does its work at once. If it fails it must have nothing queued.
    pub fn compute(
        &self,
        device: Device,
        mats: &[(&Mat, Access)],
        stream: Option<&Stream>,
        work: impl FnOnce(&[u64], Option<RawStream<'_>>) -> Result<()>,
    ) -> Result<()> {
        Stream::check(stream, &[device])?;
        let (mut uses, mut addresses, mut written) = (Vec::new(), Vec::new(), BTreeMap::new());
        for &(mat, access) in mats {
            let (using, span) = mat.acquire()?;
            if mat.reference.device() != device {
                return Err(Reason::WrongDevice.because(format!(
                    "this call works on {device}, and one of its mats is on {}: clone it there",
                    mat.reference.device()
                )));
            }
            if access == Access::Write {
                check_writable(&using, &mat.layout)?;
                written.insert(using.buffer().id, (using.buffer().clone(), uses.len()));
            }
            addresses.push(span.address);
            uses.push((using, access));
        }
        // Once for each buffer and in one order, or two calls and two shares could deadlock.
        let begin = written.values().map(|(buffer, index)| {
            self.begin_write(buffer, &uses[*index].0, &mats[*index].0.layout)
        });
        let _writing = begin.collect::<Result<Vec<_>>>()?;
        submit(device, uses, stream, |queue| work(&addresses, queue.cuda_stream()?))
    }

    /// Waits for the work that has been queued on a mat's buffer, by us or by foreign code.
    pub fn synchronize(
        &self,
        reference: &Reference,
        stream: Option<&Stream>,
        wait: Wait,
    ) -> Result<()> {
        Stream::check(stream, &[reference.device()])?;
        reference.acquire()?.buffer().settle(Scope::All, stream, wait)
    }

    /// Waits for everything that this process has queued on a device, foreign work included.
    /// Inside a [`crate::Lane`], it waits only for that lane's foreign work.
    pub fn synchronize_device(&self, device: Device) -> Result<()> {
        device.backend()?.synchronize()
    }

    /// Must come before a write to a mat that another process owns. If the mat has been shared
    /// for reading since its last write, this asks the owner whether the readers have gone.
    pub fn resume(
        &self,
        reference: &Reference,
        deadline: Option<Instant>,
        wait: Wait,
    ) -> Result<Promise<()>> {
        let using = reference.acquire()?;
        match using.lease().filter(|it| using.access == Access::Write && it.is_suspended()) {
            Some(lease) => wait.allowed().map(|()| lease.resume(using.buffer(), deadline)),
            None => Ok(Promise::ready(())),
        }
    }

    /// Gets leave to write. Until the guard is dropped, a share of the buffer waits for us.
    fn begin_write<'a>(
        &self,
        buffer: &'a Buffer,
        to: &Use,
        layout: &Layout,
    ) -> Result<RwLockReadGuard<'a, ()>> {
        check_writable(to, layout)?;
        let guard = self.exclude_readers(buffer)?;
        if to.lease().is_some_and(|lease| lease.is_suspended()) {
            return Err(Reason::Shared.because(
                "the buffer cannot be written, because it has just been shared for reading",
            ));
        }
        Ok(guard)
    }

    /// Fails if one of our own buffers has readers, and keeps new ones out until the guard is dropped.
    pub(super) fn exclude_readers<'a>(
        &self,
        buffer: &'a Buffer,
    ) -> Result<RwLockReadGuard<'a, ()>> {
        let guard = buffer.order.begin_write()?;
        if buffer.block().is_some() {
            self.owner.step_after_releases(buffer.id, Wait::Yes, |shared| {
                shared.ledger.check(buffer.id, Access::Write)
            })?;
        }
        Ok(guard)
    }
}

fn check_writable(to: &Use, layout: &Layout) -> Result<()> {
    if to.access == Access::Read {
        return Err(Reason::ReadOnly
            .because("this mat is read-only: clone it, or share it with `access: :write`"));
    }
    if layout.repeats() {
        return Err(
            Reason::Argument.because("cannot write to a mat whose elements overlap each other")
        );
    }
    Ok(())
}

/// Copies between spans of one shape that do not overlap and are not on two different GPUs.
fn transfer(
    (from, src): (Use, Span),
    (to, dst): (Use, Span),
    stream: Option<&Stream>,
) -> Result<()> {
    let (source, target) = (from.buffer().device, to.buffer().device);
    if source == target {
        let uses = vec![(from, Access::Read), (to, Access::Write)];
        // SAFETY: `submit` holds both uses, which keep the checked spans, until the work is done.
        return submit(source, uses, stream, |queue| unsafe { queue.copy(&dst, &src) });
    }
    transfer_across((from, src), (to, dst), stream)
}

/// Copies between the host and another device. No one queue can order both sides, so this waits
/// for the earlier work on each, and returns when the bytes have arrived.
fn transfer_across(
    (from, src): (Use, Span),
    (to, dst): (Use, Span),
    stream: Option<&Stream>,
) -> Result<()> {
    let (source, target) = (from.buffer().device, to.buffer().device);
    from.buffer().settle(Scope::Writes, stream, Wait::Yes)?;
    to.buffer().settle(Scope::All, stream, Wait::Yes)?;
    // SAFETY: both uses keep their checked spans until these calls return, with the work done.
    unsafe {
        match source {
            Device::Host => target.backend()?.upload(&dst, &src),
            Device::Cuda(_) => source.backend()?.download(&dst, &src, 0, src.bytes),
        }
    }
}

/// Queues work on buffers of one device, after the earlier work that it conflicts with.
///
/// A caller that names a stream promises that any foreign work is on it, and waits for our work
/// itself. Without a stream, if others can see the memory, this waits for foreign work first and
/// for our own before it returns.
fn submit(
    device: Device,
    uses: Vec<(Use, Access)>,
    stream: Option<&Stream>,
    work: impl FnOnce(&dyn Queue) -> Result<()>,
) -> Result<()> {
    let buffers: Vec<_> =
        uses.iter().map(|(using, access)| (using.buffer().clone(), *access)).collect();
    let stream = Stream::on(stream, device);
    let queue =
        stream.map_or_else(|| device.backend()?.queue(), |stream| Ok(stream.queue.clone()))?;
    let exposed = buffers.iter().find(|(buffer, _)| stream.is_none() && buffer.order.is_exposed());
    exposed.map_or(Ok(()), |(buffer, _)| buffer.finish_foreign(None, Wait::Yes))?;
    for (buffer, access) in &buffers {
        buffer.precede(&*queue, Scope::before(*access))?;
    }
    work(&*queue)?;
    let Some(fence) = queue.fence(Box::new(uses))? else { return Ok(()) };
    buffers.iter().for_each(|(buffer, access)| buffer.order.record(&fence, *access));
    let observed = stream.is_none() && buffers.iter().any(|(buffer, _)| buffer.order.is_observed());
    if observed { fence.wait() } else { Ok(()) }
}

#[cfg(test)]
mod tests;
