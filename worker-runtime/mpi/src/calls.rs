//! MPI's C functions, once for both ABIs. They differ only in the type and the values of handles.
#![expect(unsafe_code, reason = "a library that is loaded at run time")]

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;

use libloading::os::unix::Library;

use crate::abi::{Abi, Element, Op};
use crate::error::{Error, Result};

const MPICH_COMM_WORLD: c_int = 0x4400_0000;
const MPICH_BYTE: c_int = 0x4c00_010d;
/// In the order of [`Element`] and of [`Op`].
const MPICH_ELEMENTS: [c_int; 4] = [0x4c00_0439, 0x4c00_083a, 0x4c00_040a, 0x4c00_080b];
const MPICH_OPS: [c_int; 4] = [0x5800_0003, 0x5800_0002, 0x5800_0001, 0x5800_0004];
const OPEN_MPI_ELEMENTS: [&str; 4] = ["int32_t", "int64_t", "float", "double"];
const OPEN_MPI_OPS: [&str; 4] = ["op_sum", "op_min", "op_max", "op_prod"];
/// Tells our `MPI_Comm_create_group` from one that another thread makes at the same time.
const GROUP_TAG: c_int = 0x524e;

macro_rules! functions {
    ($($name:ident($($parameter:ty),*);)*) => {
        #[expect(non_snake_case, reason = "the names are MPI's")]
        #[derive(Clone)]
        struct Functions<Handle> {
            world: Handle,
            byte: Handle,
            elements: [Handle; 4],
            ops: [Handle; 4],
            in_place: usize,
            /// An extension, which both families have.
            query_cuda: Option<unsafe extern "C" fn() -> c_int>,
            $($name: unsafe extern "C" fn($($parameter),*) -> c_int,)*
        }

        #[expect(non_snake_case, reason = "the names are MPI's")]
        impl<Handle> Functions<Handle> {
            fn find(
                library: &Library,
                [world, byte]: [Handle; 2],
                [elements, ops]: [[Handle; 4]; 2],
                in_place: usize,
            ) -> Loaded<Self> {
                // SAFETY: the signatures are the standard's, and `bind` picks the ABI's type of handle.
                unsafe {
                    let query_cuda = library.get("MPIX_Query_cuda_support").ok().map(|symbol| *symbol);
                    let ($($name,)*) = ($(*library.get(stringify!($name))?,)*);
                    Ok(Self { world, byte, elements, ops, in_place, query_cuda, $($name,)* })
                }
            }
        }
    };
}

functions! {
    MPI_Initialized(*mut c_int);
    MPI_Finalized(*mut c_int);
    MPI_Init_thread(*mut c_int, *mut *mut *mut c_char, c_int, *mut c_int);
    MPI_Query_thread(*mut c_int);
    MPI_Finalize();
    MPI_Comm_rank(Handle, *mut c_int);
    MPI_Comm_size(Handle, *mut c_int);
    MPI_Comm_group(Handle, *mut Handle);
    MPI_Comm_create_group(Handle, Handle, c_int, *mut Handle);
    MPI_Comm_free(*mut Handle);
    MPI_Group_incl(Handle, c_int, *const c_int, *mut Handle);
    MPI_Group_free(*mut Handle);
    MPI_Bcast(*mut c_void, c_int, Handle, c_int, Handle);
    MPI_Allreduce(usize, usize, c_int, Handle, Handle, Handle);
    MPI_Reduce_scatter(usize, usize, Counts, Handle, Handle, Handle);
    MPI_Allgatherv(usize, c_int, Handle, usize, Counts, Counts, Handle, Handle);
    MPI_Alltoallv(usize, Counts, Counts, Handle, usize, Counts, Counts, Handle, Handle);
}

type Counts = *const c_int;
/// Counts and displacements.
type Layout = [Vec<c_int>; 2];

type Loaded<T> = std::result::Result<T, libloading::Error>;

/// Makes a call, and gives the integer that it wrote to `$out`, if there is one.
macro_rules! call {
    ($functions:ident.$name:ident($($argument:expr),*)) => {
        match ($functions.$name)($($argument),*) {
            0 => Ok(()),
            code => Err(Error::Call(stringify!($name), code)),
        }
    };
    ($functions:ident.$name:ident($($argument:expr),*) -> $out:ty) => {{
        let mut out = <$out>::default();
        call!($functions.$name($($argument,)* &mut out)).map(|()| out)
    }};
}

/// The calls that need no communicator of ours. All but the first three need an MPI that runs.
pub(crate) trait Calls: Send {
    fn is_initialized(&self) -> Result<bool>;
    fn is_finalized(&self) -> Result<bool>;
    fn initialize(&self, thread_level: c_int) -> Result<()>;
    fn thread_level(&self) -> Result<c_int>;
    fn finalize(&self) -> Result<()>;
    fn rank_and_size(&self) -> Result<(c_int, c_int)>;
    /// From the first of `ranks` to the rest. Nobody else takes part.
    fn broadcast(&self, ranks: &[c_int], bytes: &mut Vec<u8>) -> Result<()>;
    fn is_cuda_aware(&self) -> bool;
    /// Only `ranks` take part.
    fn communicator(&self, ranks: &[c_int]) -> Result<Box<dyn Collectives>>;
}

/// The calls on one communicator. The caller vouches that counts and displacements stay within their
/// buffers, and are one for each rank.
pub(crate) trait Collectives: Send + Sync {
    unsafe fn allreduce(&self, address: usize, count: c_int, element: Element, op: Op) -> Result<()>;
    unsafe fn reducescatter(&self, address: usize, counts: &[c_int], element: Element, op: Op) -> Result<()>;
    unsafe fn broadcast(&self, address: usize, bytes: c_int, root: c_int) -> Result<()>;
    unsafe fn allgather(&self, mine: &[u8], all: &mut [u8], layout: &Layout) -> Result<()>;
    unsafe fn alltoall(
        &self,
        input: &[u8],
        sent: &Layout,
        output: &mut [u8],
        received: &Layout,
    ) -> Result<()>;
}

/// Looks up the library's functions and handles. The library stays loaded for good.
pub(crate) fn bind(library: Library, abi: Abi) -> Loaded<Box<dyn Calls>> {
    let library = std::mem::ManuallyDrop::new(library);
    // SAFETY: only the object's address is taken.
    let address = |name: &str| unsafe {
        library.get::<*mut c_void>(format!("ompi_mpi_{name}")).map(|object| *object as usize)
    };
    Ok(match abi {
        Abi::Mpich => Box::new(Functions::find(
            &library,
            [MPICH_COMM_WORLD, MPICH_BYTE],
            [MPICH_ELEMENTS, MPICH_OPS],
            usize::MAX,
        )?),
        Abi::OpenMpi => {
            let all =
                |[a, b, c, d]: [&str; 4]| Loaded::Ok([address(a)?, address(b)?, address(c)?, address(d)?]);
            let tables = [all(OPEN_MPI_ELEMENTS)?, all(OPEN_MPI_OPS)?];
            Box::new(Functions::find(&library, [address("comm_world")?, address("byte")?], tables, 1)?)
        }
    })
}

impl<Handle: Copy + Default + Send + Sync + 'static> Calls for Functions<Handle> {
    fn is_initialized(&self) -> Result<bool> {
        // SAFETY: it writes one integer.
        unsafe { Ok(call!(self.MPI_Initialized() -> c_int)? != 0) }
    }

    fn is_finalized(&self) -> Result<bool> {
        // SAFETY: it writes one integer.
        unsafe { Ok(call!(self.MPI_Finalized() -> c_int)? != 0) }
    }

    fn initialize(&self, thread_level: c_int) -> Result<()> {
        // SAFETY: the standard allows null for the arguments, and it writes one integer.
        unsafe { call!(self.MPI_Init_thread(null_mut(), null_mut(), thread_level) -> c_int).map(drop) }
    }

    fn thread_level(&self) -> Result<c_int> {
        // SAFETY: it writes one integer.
        unsafe { call!(self.MPI_Query_thread() -> c_int) }
    }

    fn finalize(&self) -> Result<()> {
        // SAFETY: it takes nothing.
        unsafe { call!(self.MPI_Finalize()) }
    }

    fn rank_and_size(&self) -> Result<(c_int, c_int)> {
        // SAFETY: each takes a predefined handle, and writes one integer.
        unsafe {
            Ok((
                call!(self.MPI_Comm_rank(self.world) -> c_int)?,
                call!(self.MPI_Comm_size(self.world) -> c_int)?,
            ))
        }
    }

    fn broadcast(&self, ranks: &[c_int], bytes: &mut Vec<u8>) -> Result<()> {
        let own = self.communicator(ranks)?;
        // SAFETY: the address comes with the length of its own buffer.
        let send =
            |bytes: &mut [u8]| unsafe { own.broadcast(bytes.as_mut_ptr() as usize, bytes.len() as c_int, 0) };
        let mut length = (bytes.len() as u32).to_le_bytes();
        send(&mut length)?;
        bytes.resize(u32::from_le_bytes(length) as usize, 0);
        send(bytes)
    }

    fn is_cuda_aware(&self) -> bool {
        // SAFETY: it takes nothing.
        self.query_cuda.is_some_and(|query| unsafe { query() } == 1)
    }

    /// In a communicator of its own, no message can meet one of the script's.
    fn communicator(&self, ranks: &[c_int]) -> Result<Box<dyn Collectives>> {
        // SAFETY: each group is used between the calls that make and free it, and `ranks` comes with its length.
        unsafe {
            let mut all = call!(self.MPI_Comm_group(self.world) -> Handle)?;
            let mut some = call!(self.MPI_Group_incl(all, ranks.len() as c_int, ranks.as_ptr()) -> Handle)?;
            let handle = call!(self.MPI_Comm_create_group(self.world, some, GROUP_TAG) -> Handle)?;
            call!(self.MPI_Group_free(&mut some))?;
            call!(self.MPI_Group_free(&mut all))?;
            Ok(Box::new(OwnedComm { mpi: self.clone(), handle }))
        }
    }
}

/// An empty slice may point at 1, which to Open MPI means `MPI_IN_PLACE`.
fn address_of(start: *const u8, length: usize) -> usize {
    if length == 0 { 0 } else { start as usize }
}

/// A communicator that this crate has made, and frees.
struct OwnedComm<Handle: Copy> {
    mpi: Functions<Handle>,
    handle: Handle,
}

impl<Handle: Copy> Drop for OwnedComm<Handle> {
    fn drop(&mut self) {
        let Self { mpi, handle } = self;
        // SAFETY: the handle is freed once, and only while MPI runs.
        unsafe {
            if call!(mpi.MPI_Finalized() -> c_int).is_ok_and(|finalized| finalized == 0) {
                let _ = call!(mpi.MPI_Comm_free(handle));
            }
        }
    }
}

#[expect(unsafe_op_in_unsafe_fn, reason = "each is one call, which its caller vouches for")]
impl<Handle: Copy + Send + Sync> Collectives for OwnedComm<Handle> {
    unsafe fn allreduce(&self, address: usize, count: c_int, element: Element, op: Op) -> Result<()> {
        let (mpi, element, op) = (&self.mpi, self.mpi.elements[element as usize], self.mpi.ops[op as usize]);
        call!(mpi.MPI_Allreduce(mpi.in_place, address, count, element, op, self.handle))
    }

    unsafe fn reducescatter(&self, address: usize, counts: &[c_int], element: Element, op: Op) -> Result<()> {
        let (mpi, element, op) = (&self.mpi, self.mpi.elements[element as usize], self.mpi.ops[op as usize]);
        call!(mpi.MPI_Reduce_scatter(mpi.in_place, address, counts.as_ptr(), element, op, self.handle))
    }

    unsafe fn broadcast(&self, address: usize, bytes: c_int, root: c_int) -> Result<()> {
        let mpi = &self.mpi;
        call!(mpi.MPI_Bcast(address as *mut c_void, bytes, mpi.byte, root, self.handle))
    }

    unsafe fn allgather(&self, mine: &[u8], all: &mut [u8], [counts, starts]: &Layout) -> Result<()> {
        let (mpi, byte, length) = (&self.mpi, self.mpi.byte, mine.len() as c_int);
        let (counts, starts) = (counts.as_ptr(), starts.as_ptr());
        call!(mpi.MPI_Allgatherv(
            address_of(mine.as_ptr(), mine.len()),
            length,
            byte,
            address_of(all.as_mut_ptr(), all.len()),
            counts,
            starts,
            byte,
            self.handle
        ))
    }

    unsafe fn alltoall(
        &self,
        input: &[u8],
        sent: &Layout,
        output: &mut [u8],
        received: &Layout,
    ) -> Result<()> {
        let mpi = &self.mpi;
        let from = address_of(input.as_ptr(), input.len());
        let to = address_of(output.as_mut_ptr(), output.len());
        let [send_counts, send_starts] = sent.each_ref().map(|each| each.as_ptr());
        let [receive_counts, receive_starts] = received.each_ref().map(|each| each.as_ptr());
        call!(mpi.MPI_Alltoallv(
            from,
            send_counts,
            send_starts,
            mpi.byte,
            to,
            receive_counts,
            receive_starts,
            mpi.byte,
            self.handle
        ))
    }
}
