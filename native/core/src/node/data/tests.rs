//! The order of work, tested on queues that run nothing until someone waits for it.

use std::num::NonZero;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use super::*;
use crate::memory::deferred::Deferred;
use crate::{Borrow, Foreign, Handle, Limits, OpenOptions, ShareOptions, Terms};

/// How long another thread gets to return too early. A slow machine can only miss a fault.
const CHANCE: Duration = Duration::from_millis(50);

fn node() -> &'static Node {
    Node::start(Limits::default()).unwrap()
}

fn stream() -> (Stream, Arc<Deferred>) {
    let queue = Deferred::new();
    (Stream::on_host(queue.clone()), queue)
}

/// A mat of one byte.
fn mat(node: &Node, value: u8) -> Mat {
    let wanted = Allocation::like(&Layout::dense(DType::U8, vec![1]).unwrap(), Device::Host);
    let mat = node.allocate(&wanted.unwrap(), None, Wait::Yes).unwrap();
    node.write(&mat, &[value], None).unwrap();
    mat
}

/// What the memory holds now, whatever is queued on it.
fn peek(mat: &Mat) -> u8 {
    // SAFETY: the mat keeps its byte of host memory mapped.
    unsafe { (mat.address().unwrap() as *const u8).read_volatile() }
}

fn read(node: &Node, mat: &Mat) -> u8 {
    let mut out = [MaybeUninit::new(0)];
    node.read(mat, 0, &mut out, None).unwrap();
    // SAFETY: it was initialised above.
    unsafe { out[0].assume_init() }
}

/// A mat that holds 1, with a queued write of 2.
fn being_written(node: &Node) -> (Mat, Stream) {
    let (mat, (stream, _)) = (mat(node, 1), stream());
    node.fill(&mat, &[2], Some(&stream)).unwrap();
    assert_eq!(peek(&mat), 1);
    (mat, stream)
}

/// A mat that holds 1, and one that holds 0 and has a queued copy of the first.
fn being_read(node: &Node) -> (Mat, Mat, Stream) {
    let (source, copy, (stream, _)) = (mat(node, 1), mat(node, 0), stream());
    node.copy(&source, &copy, Some(&stream)).unwrap();
    assert_eq!(peek(&copy), 0);
    (source, copy, stream)
}

fn share(node: &'static Node, mat: &Mat, access: Access) -> Handle {
    share_or_move(node, mat, access, false)
}

fn share_or_move(node: &'static Node, mat: &Mat, access: Access, moved: bool) -> Handle {
    let terms = Terms { access, opens: NonZero::new(1), ttl_ms: None, moved, tags: vec![] };
    let (site, stream, deadline) = Default::default();
    let options = ShareOptions { terms, copy: None, also_copy: |_| false, site, stream, deadline };
    node.share(mat, &options, Wait::Yes).unwrap().wait().unwrap()
}

/// Another node, and its writable mat on a buffer that holds 1.
fn held_for_writing(moved: bool) -> (&'static Node, Mat) {
    let (owner, holder) = (node(), node());
    let mat = mat(owner, 1);
    let opened =
        holder.open(share_or_move(owner, &mat, Access::Write, moved), OpenOptions::default());
    (holder, Mat { reference: opened.wait().unwrap(), layout: mat.layout })
}

#[test]
fn a_read_waits_for_writes() {
    let node = node();
    assert_eq!(read(node, &being_written(node).0), 2);
}

#[test]
fn readers_do_not_wait_for_each_other() {
    let node = node();
    let (source, copy, _) = being_read(node);
    node.copy(&source, &mat(node, 0), None).unwrap();
    assert_eq!(read(node, &source), 1);
    share(node, &source, Access::Read);
    assert_eq!(peek(&copy), 0);
}

#[test]
fn every_kind_of_write_waits_for_reads_and_writes() {
    let node = node();
    type Write<'a> = &'a dyn Fn(&Mat) -> Result<()>;
    let writes: [Write<'_>; 6] = [
        &|to| node.write(to, &[3], None),
        &|to| node.initialize(&to.reference, 0, &[3]),
        &|to| node.fill(to, &[3], None),
        &|to| node.fill(to, &[3], Some(&stream().0)),
        &|to| node.copy(&mat(node, 3), to, Some(&stream().0)),
        &|to| transfer_across(mat(node, 3).acquire()?, to.acquire()?, None),
    ];
    for (index, write) in writes.iter().enumerate() {
        let (source, copy, _) = being_read(node);
        write(&source).unwrap();
        assert_eq!((read(node, &source), read(node, &copy)), (3, 1), "write {index}");

        let (mat, earlier) = being_written(node);
        write(&mat).unwrap();
        read(node, &mat);
        earlier.synchronize().unwrap();
        assert_eq!(peek(&mat), 3, "write {index}");
    }
}

#[test]
fn a_copy_on_another_stream_follows_writes_without_blocking() {
    let node = node();
    let ((source, _), copy, (later, _)) = (being_written(node), mat(node, 0), stream());
    node.copy(&source, &copy, Some(&later)).unwrap();
    assert_eq!(peek(&source), 1);
    later.synchronize().unwrap();
    assert_eq!(peek(&copy), 2);
}

#[test]
fn a_transfer_between_devices_waits_for_writes_to_its_source() {
    let node = node();
    let ((source, _), copy) = (being_written(node), mat(node, 0));
    transfer_across(source.acquire().unwrap(), copy.acquire().unwrap(), None).unwrap();
    assert_eq!(peek(&copy), 2);
}

#[test]
fn a_later_read_on_a_stream_does_not_hide_its_write() {
    let node = node();
    let (source, stream) = being_written(node);
    node.copy(&source, &mat(node, 0), Some(&stream)).unwrap();
    assert_eq!(read(node, &source), 2);
}

#[test]
fn a_write_waits_for_the_reads_on_every_stream() {
    let node = node();
    let ((source, first, _), second) = (being_read(node), mat(node, 0));
    node.copy(&source, &second, Some(&stream().0)).unwrap();
    node.write(&source, &[3], None).unwrap();
    assert_eq!((peek(&first), peek(&second)), (1, 1));
}

#[test]
fn a_buffer_remembers_one_write_for_each_stream() {
    let node = node();
    let (mat, stream) = being_written(node);
    (3..10).for_each(|value| node.fill(&mat, &[value], Some(&stream)).unwrap());
    assert_eq!(mat.acquire().unwrap().0.buffer().order.pending(Scope::All).len(), 1);
    assert_eq!(read(node, &mat), 9);
}

#[test]
fn a_fence_implies_only_earlier_ones_on_its_own_queue() {
    let fence = |queue: &Arc<Deferred>| queue.clone().fence(Box::new(())).unwrap().unwrap();
    let queue = Deferred::new();
    let (first, second, other) = (fence(&queue), fence(&queue), fence(&Deferred::new()));
    assert!(second.implies(&first) && !first.implies(&second) && !second.implies(&other));
}

#[test]
fn synchronize_waits_for_reads_or_says_that_it_would_block() {
    let node = node();
    let (source, copy, _) = being_read(node);
    let synchronize = |wait| node.synchronize(&source.reference, None, wait);
    assert_eq!(synchronize(Wait::No).unwrap_err().reason, Reason::WouldBlock);
    synchronize(Wait::Yes).unwrap();
    assert_eq!(peek(&copy), 1);
    synchronize(Wait::No).unwrap();
}

#[test]
fn a_share_waits_for_writes_before_the_handle_starts_to_age() {
    let node = node();
    let (mat, (stream, queue), (tell, told)) = (mat(node, 1), stream(), mpsc::channel());
    queue.push(move || tell.send(node.stats().handles).unwrap());
    node.fill(&mat, &[2], Some(&stream)).unwrap();
    share(node, &mat, Access::Read);
    assert_eq!((peek(&mat), told.try_recv()), (2, Ok(0)));
}

#[test]
fn a_share_for_writing_waits_for_reads() {
    let node = node();
    let (source, copy, _) = being_read(node);
    share(node, &source, Access::Write);
    assert_eq!(peek(&copy), 1);
}

#[test]
fn a_share_or_forward_waits_for_a_write_that_is_still_being_queued() {
    let owner = node();
    for (node, mat) in [(owner, mat(owner, 1)), held_for_writing(false)] {
        let ((stream, queue), (tell, told)) = (stream(), mpsc::channel());
        let work = |_: &[u64], _: Option<RawStream<'_>>| {
            let shared = mat.clone();
            thread::spawn(move || {
                share(node, &shared, Access::Read);
                tell.send(peek(&shared)).unwrap();
            });
            thread::sleep(CHANCE);
            // SAFETY: `compute` keeps the mat's memory until the work is done.
            unsafe { queue.fill(&mat.acquire()?.1, &[2]) }
        };
        node.compute(Device::Host, &[(&mat, Access::Write)], Some(&stream), work).unwrap();
        assert_eq!(told.recv(), Ok(2));
    }
}

#[test]
fn a_release_waits_for_reads() {
    let node = node();
    let (source, copy, stream) = being_read(node);
    let refused = node.release(&source.reference, None, Wait::No).err();
    assert_eq!(refused.map(|error| error.reason), Some(Reason::WouldBlock));
    thread::scope(|scope| {
        let released = scope.spawn(|| {
            node.release(&source.reference, None, Wait::Yes).unwrap().wait().unwrap();
            peek(&copy)
        });
        thread::sleep(CHANCE);
        stream.synchronize().unwrap();
        assert_eq!(released.join().unwrap(), 1);
    });
}

#[test]
fn a_dropped_mat_is_not_reused_under_queued_work() {
    let node = node();
    let (source, copy, _) = being_read(node);
    drop(source);
    node.settle();
    let _next = mat(node, 9);
    assert_eq!(read(node, &copy), 1);
}

#[test]
fn an_address_is_given_after_writes_or_with_a_stream_that_follows_them() {
    let node = node();
    let (mat, _) = being_written(node);
    node.address(&mat, false, None, Wait::Yes).unwrap();
    assert_eq!(peek(&mat), 2);

    let ((mat, _), (theirs, _)) = (being_written(node), stream());
    node.address(&mat, false, Some(&theirs), Wait::Yes).unwrap();
    assert_eq!(peek(&mat), 1);
    theirs.synchronize().unwrap();
    assert_eq!(peek(&mat), 2);
}

#[test]
fn borrowed_memory_is_read_after_the_stream_that_produces_it() {
    let (node, (stream, queue)) = (node(), stream());
    let foreign = mat(self::node(), 1);
    // SAFETY: `foreign` outlives the work, which the read below waits for.
    unsafe { queue.fill(&foreign.acquire().unwrap().1, &[2]).unwrap() };
    let borrow = Borrow {
        pointer: Foreign::Address(foreign.address().unwrap()),
        layout: foreign.layout.clone(),
        device: Some(Device::Host),
        access: None,
        stream: Some(stream),
    };
    // SAFETY: `foreign` outlives every use of the result.
    let reference = unsafe { node.borrow(&borrow, |_| None).unwrap() };
    assert_eq!(read(node, &Mat { reference, layout: borrow.layout }), 2);
}

#[test]
fn work_that_names_no_stream_is_finished_only_if_others_can_see_the_memory() {
    let node = node();
    let (private, exposed, shared) = (mat(node, 1), mat(node, 1), mat(node, 1));
    node.address(&exposed, false, None, Wait::Yes).unwrap();
    share(node, &shared, Access::Write);
    let ((holder, held), (taker, forwarded)) = (held_for_writing(false), held_for_writing(true));
    share(taker, &forwarded, Access::Write);
    Deferred::by_default(|queue| {
        for (node, mat) in [(node, &exposed), (node, &shared), (holder, &held), (taker, &forwarded)]
        {
            node.fill(mat, &[2], None).unwrap();
            assert_eq!(peek(mat), 2);
            node.fill(mat, &[3], Some(&stream().0)).unwrap();
            assert_eq!(peek(mat), 2);
        }
        assert!(queue.is_idle());
        node.fill(&private, &[2], None).unwrap();
        assert_eq!((peek(&private), read(node, &private)), (1, 2));
    });
}

/// A mat that holds 1, on which foreign code has queued a write of 2 that left no fence.
fn being_written_by_foreign_code(node: &Node) -> (Mat, Stream, Arc<Deferred>) {
    let (mat, (stream, queue)) = (mat(node, 1), stream());
    node.address(&mat, false, None, Wait::Yes).unwrap();
    // SAFETY: nodes are never dropped, so the block stays mapped, in use or in the cache.
    unsafe { queue.fill(&mat.acquire().unwrap().1, &[2]).unwrap() };
    (mat, stream, queue)
}

#[test]
fn calls_wait_for_foreign_work_on_the_named_stream_or_else_on_all() {
    let node = node();
    type Call<'a> = &'a dyn Fn(&Mat, Option<&Stream>);
    let calls: [Call<'_>; 3] = [
        &|mat, stream| node.synchronize(&mat.reference, stream, Wait::Yes).unwrap(),
        &|mat, stream| drop(node.release(&mat.reference, stream, Wait::Yes).unwrap()),
        &|mat, stream| node.read(mat, 0, &mut [MaybeUninit::new(0)], stream).unwrap(),
    ];
    Deferred::by_default(|_| {
        for (call, named) in calls.iter().flat_map(|call| [(call, true), (call, false)]) {
            let (mat, stream, queue) = being_written_by_foreign_code(node);
            let (_other, _, unrelated) = being_written_by_foreign_code(node);
            call(&mat, named.then_some(&stream));
            assert_eq!((queue.is_idle(), unrelated.is_idle()), (true, !named));
            Deferred::finish_all();
        }
    });
}

#[test]
fn a_copy_and_a_share_wait_for_foreign_work() {
    let node = node();
    Deferred::by_default(|_| {
        let ((source, ..), copy) = (being_written_by_foreign_code(node), mat(node, 0));
        node.copy(&source, &copy, None).unwrap();
        assert_eq!(peek(&copy), 2);

        let (shared, ..) = being_written_by_foreign_code(node);
        share(node, &shared, Access::Read);
        assert_eq!(peek(&shared), 2);
    });
}

#[test]
fn a_dropped_mat_that_queued_work_reads_ends_once_that_work_is_retired() {
    let node = node();
    let (source, copy) = (mat(node, 1), mat(node, 0));
    let trace = source.reference.trace().unwrap();
    Deferred::by_default(|_| {
        node.copy(&source, &copy, None).unwrap();
        drop(source);
        node.settle();
        assert!(!trace.has_ended());
        node.retire_work(Device::Host).unwrap();
        node.settle();
        assert!(trace.has_ended());
    });
}
