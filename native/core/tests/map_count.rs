//! A holder near `vm.max_map_count`. This is a process of its own, since it uses up its mappings.

use gpu_mat_core::{
    Access, Allocation, DType, Device, Layout, Limits, Node, OpenOptions, Reason, ShareOptions,
    Site, Terms, Wait,
};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

/// Makes mappings that the kernel cannot merge, and never frees them.
fn use_up(count: usize) {
    for index in 0..count {
        let protection = if index % 2 == 0 { ProtFlags::READ } else { ProtFlags::empty() };
        // SAFETY: the kernel picks the address, so nothing that exists is replaced.
        unsafe { mmap_anonymous(std::ptr::null_mut(), 1, protection, MapFlags::PRIVATE) }.unwrap();
    }
}

#[test]
fn opens_are_refused_while_the_process_still_has_mappings_and_idle_ones_make_room() {
    let limit = std::fs::read_to_string("/proc/sys/vm/max_map_count").unwrap();
    let limit: usize = limit.trim().parse().unwrap();
    if limit > 1 << 21 {
        return eprintln!("Skipped 1 test that needs vm.max_map_count of 2,097,152 or less");
    }
    let [owner, holder] = [(); 2].map(|()| Node::start(Limits::default()).unwrap());
    let wanted = Allocation::like(&Layout::dense(DType::U8, vec![4]).unwrap(), Device::Host);
    let terms =
        Terms { access: Access::Read, opens: None, ttl_ms: None, moved: false, tags: vec![] };
    let (site, stream, deadline) = (Site::default(), None, None);
    let options = ShareOptions { terms, copy: None, also_copy: |_| false, site, stream, deadline };
    let share = |_| {
        let mat = owner.allocate(wanted.as_ref().unwrap(), None, Wait::Yes).unwrap();
        owner.share(&mat, &options, Wait::Yes).unwrap().wait().unwrap()
    };
    // Few enough that the library has not counted the process's mappings yet.
    let handles: Vec<_> = (0..200).map(share).collect();
    let used = std::fs::read_to_string("/proc/self/maps").unwrap().lines().count();
    use_up(limit - used - 4096 - 100);

    let open =
        |handle: &gpu_mat_core::Handle| holder.open(handle.clone(), OpenOptions::default()).wait();
    let opened: Vec<_> = handles.iter().map_while(|handle| open(handle).ok()).collect();
    let refused = handles.last().unwrap();
    assert!((20..200).contains(&opened.len()), "{}", opened.len());
    assert_eq!(open(refused).err().unwrap().reason, Reason::Limit);
    use_up(2000);

    opened.iter().for_each(|it| holder.release(it, None, Wait::Yes).unwrap().wait().unwrap());
    assert!(open(refused).is_ok());
}
