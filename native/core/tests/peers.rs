//! An owner against peers that misbehave, and at its limits. Several nodes share this process.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use gpu_mat_core::{
    Access, Allocation, DType, Device, Handle, Layout, Limits, Mat, Node, OpenOptions, Reason,
    Result, ShareOptions, Site, Terms, Wait,
};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketType};

const CONTENT: &[u8] = b"the owner's bytes";

fn start() -> &'static Node {
    Node::start(Limits::default()).unwrap()
}

fn upload(owner: &Node) -> Mat {
    let layout = Layout::dense(DType::U8, vec![CONTENT.len() as u64]).unwrap();
    let mat =
        owner.allocate(&Allocation::like(&layout, Device::Host).unwrap(), None, Wait::Yes).unwrap();
    owner.write(&mat, CONTENT, None).unwrap();
    mat
}

fn share(owner: &'static Node, mat: &Mat) -> Result<Handle> {
    let terms =
        Terms { access: Access::Read, opens: None, ttl_ms: None, moved: false, tags: vec![] };
    owner
        .share(
            mat,
            &ShareOptions {
                terms,
                copy: None,
                also_copy: |_| false,
                site: Site::default(),
                stream: None,
                deadline: None,
            },
            Wait::Yes,
        )?
        .wait()
}

fn open(holder: &'static Node, handle: &Handle) -> Result<Mat> {
    let reference = holder.open(handle.clone(), OpenOptions::default()).wait()?;
    Ok(Mat { reference, layout: handle.layout().clone() })
}

fn assert_content(node: &Node, mat: &Mat) {
    let mut bytes = [MaybeUninit::new(0); CONTENT.len()];
    node.read(mat, 0, &mut bytes, None).unwrap();
    // SAFETY: the array was initialised.
    assert_eq!(bytes.map(|byte| unsafe { byte.assume_init() }), CONTENT);
}

fn reason<T>(result: Result<T>) -> Option<Reason> {
    result.err().map(|error| error.reason)
}

/// A connection that speaks by hand, from the offsets in docs/protocol.md.
struct Stranger(OwnedFd);

impl Stranger {
    fn connect(handle: &Handle) -> Self {
        let owner = u128::from_le_bytes(handle.bytes()[6..22].try_into().unwrap());
        let address = SocketAddrUnix::new_abstract_name(format!("gpu_mat-{owner:032x}").as_bytes());
        let socket = net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
        net::connect(&socket, &address.unwrap()).unwrap();
        Self(socket)
    }

    fn greet(handle: &Handle, version: u8) -> Self {
        let stranger = Self::connect(handle);
        stranger.send(&[&[0, 0, 0, 0, version, 0][..], &[0; 12]].concat());
        stranger
    }

    fn send(&self, bytes: &[u8]) {
        net::send(&self.0, bytes, SendFlags::NOSIGNAL).unwrap();
    }

    /// The next packet as text; empty once the owner has closed.
    fn hear(&self) -> String {
        let mut bytes = [0; 4096];
        match net::recv(&self.0, &mut bytes, RecvFlags::empty()) {
            Err(Errno::CONNRESET) => self.hear(),
            // The board and the ring come ahead of the first lease.
            Ok((4, _)) => self.hear(),
            read => String::from_utf8_lossy(&bytes[..read.unwrap().0]).into(),
        }
    }
}

fn open_request(handle: &Handle) -> Vec<u8> {
    let bytes = handle.bytes();
    [&[1, 0, 0, 0][..], &[9; 8], &bytes[32..56], &bytes[bytes.len() - 8..], &[0]].concat()
}

#[test]
fn garbage_and_half_messages_end_that_connection_and_no_other() {
    let (owner, holder) = (start(), start());
    let handle = share(owner, &upload(owner)).unwrap();
    let opened = open(holder, &handle).unwrap();
    let _silent = Stranger::connect(&handle);

    for packet in [&b"GET / HTTP/1.1"[..], &open_request(&handle)[..20], &[0xff; 5000], &[]] {
        let stranger = Stranger::greet(&handle, 3);
        stranger.send(packet);
        assert_eq!(stranger.hear(), "");
    }
    let unannounced = Stranger::connect(&handle);
    unannounced.send(&open_request(&handle));
    assert_eq!(unannounced.hear(), "");

    assert_eq!(owner.stats().leases, 1);
    assert_content(holder, &opened);
    assert_content(holder, &open(holder, &handle).unwrap());
}

#[test]
fn a_wrong_secret_or_digest_gets_nothing() {
    let owner = start();
    let handle = share(owner, &upload(owner)).unwrap();
    let stranger = Stranger::greet(&handle, 3);
    for (field, at) in [("id", 12), ("secret", 20), ("digest", 36)] {
        let mut request = open_request(&handle);
        request[at] ^= 1;
        stranger.send(&request);
        assert!(stranger.hear().contains("invalid_handle"), "{field}");
    }
    assert_eq!(owner.stats().leases, 0);
    stranger.send(&open_request(&handle));
    assert!(!stranger.hear().contains("invalid_handle"));
    assert_eq!(owner.stats().leases, 1);
}

#[test]
fn one_peer_cannot_release_the_lease_of_another() {
    let owner = start();
    let handle = share(owner, &upload(owner)).unwrap();
    let (first, second) = (Stranger::greet(&handle, 3), Stranger::greet(&handle, 3));
    first.send(&open_request(&handle));
    first.hear();
    second.send(&[&[4, 0, 0, 0][..], &[9; 8]].concat());
    second.send(&[&[9, 0, 0, 0][..], &[1; 8]].concat());
    second.hear();
    assert_eq!(owner.stats().leases, 1);
}

#[test]
fn a_holder_of_another_protocol_version_is_told_which_side_to_upgrade() {
    let owner = start();
    let handle = share(owner, &upload(owner)).unwrap();
    for (version, side) in [(1, "this side"), (2, "this side"), (200, "the owner")] {
        let stranger = Stranger::greet(&handle, version);
        assert!(stranger.hear().contains(&format!("not {version}: upgrade GpuMat on {side}")));
        assert_eq!(stranger.hear(), "");
    }
}

#[test]
fn a_handle_of_protocol_1_is_read_and_its_owner_is_refused_if_it_still_runs() {
    let (owner, holder) = (start(), start());
    let mut bytes = share(owner, &upload(owner)).unwrap().bytes().to_vec();
    let mut edit = |at: usize, byte: fn(u8) -> u8| {
        bytes[at] = byte(bytes[at]);
        let (signed, digest) = bytes.split_last_chunk_mut().unwrap();
        *digest = siphasher::sip::SipHasher13::new().hash(signed).to_le_bytes();
        open(holder, &Handle::parse(&bytes).unwrap()).err().unwrap()
    };
    let old = edit(22, |_protocol| 1);
    assert!(old.reason == Reason::Unsupported && old.message.contains("older GpuMat"));
    assert_eq!(edit(6, |owner| !owner).reason, Reason::OwnerDown);
}

#[test]
fn a_peer_that_never_reads_holds_up_nobody() {
    let (owner, holder) = (start(), start());
    let handle = share(owner, &upload(owner)).unwrap();
    let deaf = Stranger::greet(&handle, 3);
    (0..5000).for_each(|_| deaf.send(&[&[9, 0, 0, 0][..], &[1; 8]].concat()));
    assert_content(holder, &open(holder, &handle).unwrap());
}

#[test]
fn each_limit_refuses_and_recovers() {
    let owner = Node::start(Limits { peers: 2, handles: 2, leases: 3 }).unwrap();
    let mat = upload(owner);
    let (handle, spare) = (share(owner, &mat).unwrap(), share(owner, &mat).unwrap());
    assert_eq!(reason(share(owner, &mat)), Some(Reason::Limit));
    owner.revoke(spare.clone(), Site::default(), None).wait().unwrap();
    share(owner, &mat).unwrap();

    let (first, second) = (start(), start());
    let opened: Vec<_> = (0..3).map(|_| open(first, &handle).unwrap()).collect();
    assert_eq!(reason(open(first, &handle)), Some(Reason::Limit));
    opened
        .iter()
        .for_each(|mat| first.release(&mat.reference, None, Wait::Yes).unwrap().wait().unwrap());
    assert_content(first, &open(first, &handle).unwrap());

    let occupant = Stranger::greet(&handle, 3);
    assert!(open(second, &handle).err().unwrap().message.contains("serves 2 processes"));
    drop(occupant);
    let deadline = Instant::now() + Duration::from_secs(10);
    while reason(open(second, &handle)) == Some(Reason::Limit) && Instant::now() < deadline {}
    assert_content(second, &open(second, &handle).unwrap());
}

#[test]
fn three_hundred_peers_hold_one_buffer_at_once() {
    let owner = start();
    let mat = upload(owner);
    let handle = share(owner, &mat).unwrap();
    let peers: Vec<_> = (0..300).map(|_| Stranger::greet(&handle, 3)).collect();
    peers.iter().for_each(|peer| peer.send(&open_request(&handle)));
    peers.iter().for_each(|peer| assert!(!peer.hear().is_empty()));
    assert_eq!(owner.stats().leases, 300);

    // The refusal of a write reads their sockets first, and finds them closed.
    drop(peers);
    owner.revoke(handle.clone(), Site::default(), None).wait().unwrap();
    owner.write(&mat, CONTENT, None).unwrap();
}
