//! Bare pointers, out and in.

use std::any::Any;
use std::sync::Arc;

use super::facade::Node;
use crate::buffer::{Buffer, Grant, Key, Mat, Origin, Reference, Scope, Source};
use crate::memory::{Export, Region, cuda, host};
use crate::{Access, Device, Error, IpcHandle, Layout, Reason, Result, Stream, Wait, locate};

/// A bare pointer.
#[derive(Clone, Debug)]
pub enum Foreign {
    /// An address in this process.
    Address(u64),
    /// The driver's handle to an allocation.
    Ipc(IpcHandle),
    /// The name of a POSIX shared memory object.
    Named(Vec<u8>),
}

/// Memory to be wrapped.
pub struct Borrow {
    /// Where the layout's offset counts from.
    pub pointer: Foreign,
    /// The mat's layout.
    pub layout: Layout,
    /// `None` leaves it to the driver, which rules out foreign host memory.
    pub device: Option<Device>,
    /// `None` takes what the memory allows.
    pub access: Option<Access>,
    /// Where its owner has queued the work that produces it. Our work comes after that.
    pub stream: Option<Stream>,
}

impl Node {
    /// The address of a mat's first element, once queued work is done. Given a stream, it makes
    /// that wait for the work instead.
    pub fn address(
        &self,
        mat: &Mat,
        strided: bool,
        stream: Option<&Stream>,
        wait: Wait,
    ) -> Result<u64> {
        let (using, span) = mat.acquire()?;
        check_dense(&mat.layout, strided)?;
        let (buffer, scope) = (using.buffer(), Scope::before(using.access));
        Stream::check(stream, &[buffer.device])?;
        match (buffer.order.finish(scope, Wait::No), Stream::on(stream, buffer.device)) {
            (Ok(()), _) => {}
            (_, Some(stream)) => {
                wait.allowed().and_then(|()| buffer.precede(&*stream.queue, scope))?
            }
            (_, None) => buffer.order.finish(scope, wait)?,
        }
        using.expose(Some(Key::Address(using.window.start)));
        Ok(span.address)
    }

    /// The IPC handle of a mat that starts its allocation, once queued work is done.
    pub fn ipc_handle(
        &self,
        mat: &Mat,
        strided: bool,
        stream: Option<&Stream>,
    ) -> Result<IpcHandle> {
        let (using, span) = mat.acquire()?;
        check_dense(&mat.layout, strided)?;
        let buffer = using.buffer();
        let Device::Cuda(ordinal) = buffer.device else {
            return Err(not_exportable("host memory has no :cuda_ipc handle"));
        };
        let gpu = cuda::gpu(ordinal)?;
        let (start, export) = match (&buffer.source, buffer.imported_as()) {
            (Source::Own(block), _) => (block.address, block.export(Wait::Yes)?.clone()),
            (Source::Mapped(_), _) => {
                return Err(not_exportable("only a buffer's owner can give its :cuda_ipc handle"));
            }
            (Source::Borrowed(_), Some(handle)) => (buffer.address, Export::Ipc(handle)),
            (Source::Borrowed(_), None) => (
                cuda::foreign::allocation(gpu, buffer.address)?.start,
                Export::Ipc(cuda::foreign::ipc_handle(gpu, buffer.address)?),
            ),
        };
        let Export::Ipc(handle) = export else {
            return Err(not_exportable(":vmm memory has no :cuda_ipc handle"));
        };
        if span.address != start {
            return Err(not_exportable(&format!(
                "a :cuda_ipc handle carries no offset, and this view starts {} bytes into its allocation",
                span.address - start
            )));
        }
        Stream::check(stream, &[buffer.device])?;
        buffer.settle(Scope::All, stream, Wait::Yes)?;
        if let Some(block) = buffer.block() {
            // A stale handle would open the block's next buffer.
            block.never_recycle();
        }
        using.expose(Some(Key::Ipc(handle)));
        Ok(handle)
    }

    /// Another reference to the same view, which lasts whatever happens to this one. Never blocks.
    pub fn duplicate(&self, mat: &Mat) -> Result<Reference> {
        mat.regrant().map(Reference::new)
    }

    /// Wraps memory that a bare pointer names. On success `keep_alive` is given the memory's
    /// address, and its result is dropped, on one of the library's threads, after the last
    /// reference and its GPU work have ended.
    ///
    /// # Safety
    /// Memory that is not this node's own stays mapped for as long as the result is in use, and
    /// holds nothing that Rust code relies on. This checks only that it is mapped now.
    pub unsafe fn borrow(
        &self,
        borrow: &Borrow,
        keep_alive: impl FnOnce(u64) -> Option<Box<dyn Any + Send + Sync>>,
    ) -> Result<Reference> {
        let grant = match self.find_known(borrow)? {
            Some(grant) => grant,
            None => self.wrap_foreign(borrow)?,
        };
        let buffer = grant.buffer();
        Stream::check(borrow.stream.as_ref(), &[buffer.device])?;
        if let Some(stream) = Stream::on(borrow.stream.as_ref(), buffer.device)
            && let Some(fence) = stream.queue.clone().fence(Box::new(()))?
        {
            buffer.order.record(&fence, Access::Write);
        }
        let keep_alive = keep_alive(grant.base);
        let reference = Reference::new(grant.keeping_alive(keep_alive));
        reference.acquire()?.expose(match borrow.pointer {
            Foreign::Ipc(handle) => Some(Key::Ipc(handle)),
            // Its owner may free it and allocate there again, so an address alone is no identity.
            Foreign::Address(_) | Foreign::Named(_) => None,
        });
        Ok(reference)
    }

    /// Wraps an array that another library describes, and takes its word for the bounds.
    ///
    /// # Safety
    /// The array is readable memory of `device` until [`Node::release`] of the result has returned,
    /// and is written only if it is this node's own.
    pub unsafe fn borrow_array(
        &self,
        (address, layout): (u64, Layout),
        device: Device,
        wait: Wait,
    ) -> Result<Mat> {
        let pointer = Foreign::Address(address);
        let borrow = Borrow { pointer, layout, device: Some(device), access: None, stream: None };
        let grant = match self.find_known(&borrow)? {
            Some(grant) => grant,
            // The driver can copy between contexts, but only a kernel can gather.
            None if cuda::foreign::finish_elsewhere(address, wait)?
                && !borrow.layout.is_contiguous() =>
            {
                return Err(Reason::NotContiguous.because(
                    "this array is strided and in a CUDA context of its own: make a dense copy",
                ));
            }
            None => self.grant_foreign(&borrow.layout, (device, address), Access::Write, None),
        };
        let reference = Reference::new(grant);
        reference.acquire()?.expose(None);
        Ok(Mat { reference, layout: borrow.layout })
    }

    /// A grant on memory that this node already has.
    fn find_known(&self, borrow: &Borrow) -> Result<Option<Grant>> {
        let key = match borrow.pointer {
            Foreign::Address(address) => Key::Address(address),
            Foreign::Ipc(handle) => Key::Ipc(handle),
            Foreign::Named(_) => return Ok(None),
        };
        let mut refusal = None;
        for known in Grant::find(key) {
            let buffer = known.buffer();
            let base = if let Key::Address(address) = key { address } else { buffer.address };
            match known.derive(base, &borrow.layout, borrow.access.unwrap_or(Access::Write)) {
                Ok(grant) => {
                    return check_device(borrow.device, buffer.device).map(|()| Some(grant));
                }
                // Foreign memory may well go on past the part that we were lent.
                Err(_) if matches!(buffer.source, Source::Borrowed(_)) => {}
                Err(error) => refusal = Some(error),
            }
        }
        match (refusal, key) {
            (Some(error), _) => Err(error),
            (None, Key::Address(address)) if self.heap.manages(address) => {
                Err(Reason::InvalidPointer.because(format!(
                    "{address:#x} is the address of a mat that has been released"
                )))
            }
            _ => Ok(None),
        }
    }

    fn wrap_foreign(&self, borrow: &Borrow) -> Result<Grant> {
        let len = borrow.layout.extent().end;
        let (device, address, allowed, mapping) = match (borrow.pointer.clone(), borrow.device) {
            (Foreign::Address(0), _) => {
                return Err(Reason::InvalidPointer.because("the pointer is null"));
            }
            (Foreign::Address(address), _) if address.checked_add(len).is_none() => {
                return Err(
                    Reason::InvalidPointer.because(format!("{address:#x} is not a usable address"))
                );
            }
            (Foreign::Address(address), Some(Device::Host)) => {
                (Device::Host, address, host::system::probe(&(address..address + len))?, None)
            }
            (Foreign::Address(address), wanted) => {
                wanted.map(Device::backend).transpose()?;
                let device = locate(address, len).map_err(|error| not_on_a_gpu(address, error))?;
                check_device(wanted, device)?;
                (device, address, Access::Write, None)
            }
            (Foreign::Ipc(_), Some(Device::Host)) => {
                return Err(
                    Reason::WrongDevice.because("a :cuda_ipc handle cannot be opened on the host")
                );
            }
            (Foreign::Ipc(handle), wanted) => {
                let device = wanted.unwrap_or(Device::Cuda(0));
                let backend = device.backend()?;
                let region =
                    backend.import(&Export::Ipc(handle), len, Access::Write).map_err(unopenable)?;
                (device, region.address(), Access::Write, Some(region))
            }
            (Foreign::Named(name), wanted) => {
                check_device(wanted, Device::Host)?;
                let (region, allowed) = host::named::open(&name, len, borrow.access)?;
                (Device::Host, region.address(), allowed, Some(region))
            }
        };
        if mapping.is_none() {
            cuda::foreign::finish_elsewhere(address, Wait::Yes)?;
        }
        let access = borrow.access.unwrap_or(allowed);
        if access > allowed {
            return Err(
                Reason::ReadOnly.because(format!("the memory at {address:#x} is mapped read-only"))
            );
        }
        Ok(self.grant_foreign(&borrow.layout, (device, address), access, mapping))
    }

    fn grant_foreign(
        &self,
        layout: &Layout,
        (device, address): (Device, u64),
        access: Access,
        mapping: Option<Box<dyn Region>>,
    ) -> Grant {
        let (extent, source) = (layout.extent(), Source::Borrowed(mapping));
        let buffer = Buffer::new(self.heap, device, address, extent.end, source);
        Grant::new(Arc::new(buffer), extent, access, Origin::Borrowed)
    }
}

fn check_dense(layout: &Layout, strided: bool) -> Result<()> {
    if strided || layout.is_contiguous() {
        return Ok(());
    }
    Err(Reason::NotContiguous.because(format!(
        "a bare pointer carries no layout, and this mat has strides {}: make a dense copy with \
         GpuMat.clone/2, or pass `strided: true` and send the strides along",
        crate::Tuple(layout.strides())
    )))
}

fn check_device(wanted: Option<Device>, actual: Device) -> Result<()> {
    match wanted {
        Some(wanted) if wanted != actual => {
            Err(Reason::WrongDevice.because(format!("the memory is on {actual}, not on {wanted}")))
        }
        _ => Ok(()),
    }
}

fn not_exportable(why: &str) -> Error {
    Reason::NotExportable.because(format!("{why}: use GpuMat.share/2, or export a clone on a GPU"))
}

fn not_on_a_gpu(address: u64, error: Error) -> Error {
    match error.reason {
        Reason::NoCuda | Reason::InvalidPointer => Reason::InvalidPointer.because(format!(
            "{address:#x} is neither GPU memory nor a live mat's; foreign host memory needs `device: :host`"
        )),
        _ => error,
    }
}

fn unopenable(error: Error) -> Error {
    if error.reason != Reason::Cuda {
        return error;
    }
    let why = format!(
        "the :cuda_ipc handle cannot be opened ({error}): it is damaged, its memory is freed, or \
         it was made in this OS process or on another machine"
    );
    Error { message: why.into(), ..error.recast(Reason::InvalidPointer) }
}
