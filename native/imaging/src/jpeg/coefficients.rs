//! Has libjpeg read a file's codes, and keeps the coefficients.
//!
//! They go to a block from our cache, in place of libjpeg's own arrays. Those would be fresh pages
//! each time, which take a third as long to get as the codes take to read.

use std::ffi::c_int;

use gpu_mat_core::{Allocation, DType, Device, Layout, Mat, Node, Result, Wait};
use mozjpeg_sys::{
    JBLOCK, JBLOCKARRAY, JDIMENSION, boolean, jpeg_common_struct, jpeg_read_coefficients,
    jvirt_barray_control,
};

use super::file::File;
use super::libjpeg::with_decoder;
use crate::scratch::Share;

/// The blocks of each component, row by row.
pub struct Coefficients {
    components: Vec<Component>,
    memory: Mat,
    _share: Share,
}

struct Component {
    /// Its first block's place in the memory, and its blocks across and down.
    first: usize,
    blocks: [usize; 2],
    steps: [u16; 64],
}

/// What libjpeg's two callbacks work on.
struct Arrays {
    /// How many blocks each is to have, across and down, and its rows.
    all: Vec<([usize; 2], Vec<*mut JBLOCK>)>,
    given: usize,
}

impl Coefficients {
    /// libjpeg makes up the blocks that a file lacks, so it must be verified before these are used.
    pub fn read(node: &Node, file: &File) -> Result<Self> {
        let (header, mut components, mut end) = (&file.header, Vec::new(), 0);
        let (size, most) = ([header.width, header.height], header.most_sampling());
        for &(across, down) in &header.sampling {
            let sampling = [across, down].map(u64::from);
            let units = [0, 1].map(|axis| size[axis].div_ceil(8 * u64::from(most[axis])));
            let blocks = [0, 1].map(|axis| (units[axis] * sampling[axis]) as usize);
            components.push(Component { first: end, blocks, steps: [0; 64] });
            end += blocks[0] * blocks[1];
        }
        // The size is rounded up, so that other files find this block in the cache.
        let bytes = ((end * size_of::<JBLOCK>()) as u64).next_power_of_two();
        let _share = Share::wait_for(bytes)?;
        let wanted = Allocation::like(&Layout::dense(DType::U8, vec![bytes])?, Device::Host)?;
        let memory = node.allocate(&wanted, None, Wait::Yes)?;
        let start = memory.address()? as *mut JBLOCK;
        let rows = |it: &Component| {
            let row = |y| start.wrapping_add(it.first + y * it.blocks[0]);
            (it.blocks, (0..it.blocks[1]).map(row).collect())
        };
        let mut arrays = Arrays { all: components.iter().map(rows).collect(), given: 0 };
        // SAFETY: the memory is ours alone, and has `end` blocks. `arrays` outlives the decoder, which
        // has a memory manager and a description of each component.
        with_decoder(file.bytes(), header, |it| unsafe {
            start.write_bytes(0, end);
            it.common.client_data = (&raw mut arrays).cast();
            (*it.common.mem).request_virt_barray = Some(request);
            (*it.common.mem).access_virt_barray = Some(access);
            !jpeg_read_coefficients(it).is_null()
                && components.iter_mut().enumerate().all(|(index, component)| {
                    let table = (*it.comp_info.add(index)).quant_table.as_ref();
                    table.map(|table| component.steps = table.quantval).is_some()
                })
        })?;
        Ok(Self { components, memory, _share })
    }

    pub fn bytes(&self) -> usize {
        self.components.iter().map(|it| it.blocks[0] * it.blocks[1] * size_of::<JBLOCK>()).sum()
    }

    /// A component's quantisation table, row by row.
    pub fn steps(&self, component: usize) -> [u16; 64] {
        self.components[component].steps
    }

    /// Fills `out` with a component's blocks from one on, along its row.
    pub fn copy(&self, component: usize, corner: [u32; 2], out: &mut [JBLOCK]) {
        let (it, [x, y]) = (&self.components[component], corner.map(|at| at as usize));
        let start = self.memory.address().expect("never released") as *const JBLOCK;
        // SAFETY: `read` has filled this many blocks of our memory, and nothing writes to them.
        let all = unsafe { std::slice::from_raw_parts(start, self.bytes() / size_of::<JBLOCK>()) };
        out.copy_from_slice(&all[it.first + y * it.blocks[0] + x..][..out.len()]);
    }
}

/// libjpeg asks for each component's array in turn. An array is named by its index.
unsafe extern "C-unwind" fn request(
    decoder: &mut jpeg_common_struct,
    _pool: c_int,
    _zeroed: boolean,
    across: JDIMENSION,
    down: JDIMENSION,
    _rows_at_once: JDIMENSION,
) -> *mut jvirt_barray_control {
    // SAFETY: `Coefficients::read` has set it, and does not use it meanwhile.
    let arrays = unsafe { &mut *decoder.client_data.cast::<Arrays>() };
    assert_eq!(arrays.all[arrays.given].0, [across as usize, down as usize]);
    arrays.given += 1;
    std::ptr::without_provenance_mut(arrays.given - 1)
}

unsafe extern "C-unwind" fn access(
    decoder: &mut jpeg_common_struct,
    array: *mut jvirt_barray_control,
    first_row: JDIMENSION,
    rows: JDIMENSION,
    _writes: boolean,
) -> JBLOCKARRAY {
    // SAFETY: as in `request`.
    let arrays = unsafe { &mut *decoder.client_data.cast::<Arrays>() };
    arrays.all[array.addr()].1[first_row as usize..][..rows as usize].as_mut_ptr()
}
