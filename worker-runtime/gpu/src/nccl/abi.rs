//! The part of `nccl.h` that is used. Enums are plain integers, since newer libraries add values. A
//! test holds [`c_assertions`] to the headers of the oldest and the newest supported version.
#![expect(unsafe_code, reason = "symbols of a library that is loaded at run time")]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::mem::offset_of;

use super::version::Version;

/// The oldest NCCL that works. It came with PyTorch 2.1.
pub const MIN_VERSION: Version = Version(21_801);

macro_rules! constants {
    ($($name:ident = $value:literal as $c_name:ident,)*) => {
        $(pub(crate) const $name: c_uint = $value;)*
        const CONSTANTS: &[(&str, c_uint)] = &[$((stringify!($c_name), $name)),*];
    };
}

constants! {
    SUCCESS = 0 as ncclSuccess,
    INVALID_ARGUMENT = 4 as ncclInvalidArgument,
    INVALID_USAGE = 5 as ncclInvalidUsage,
    IN_PROGRESS = 7 as ncclInProgress,
    INT8 = 0 as ncclInt8,
    UINT8 = 1 as ncclUint8,
    INT32 = 2 as ncclInt32,
    INT64 = 4 as ncclInt64,
    FLOAT16 = 6 as ncclFloat16,
    FLOAT32 = 7 as ncclFloat32,
    FLOAT64 = 8 as ncclFloat64,
    BFLOAT16 = 9 as ncclBfloat16,
    SUM = 0 as ncclSum,
    PRODUCT = 1 as ncclProd,
    MAX = 2 as ncclMax,
    MIN = 3 as ncclMin,
}

/// What one rank makes, and all ranks of a communicator present.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

/// The layout of the oldest version. Newer ones read only `size` bytes, and default the rest.
#[repr(C)]
pub(crate) struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    cga_cluster_size: c_int,
    min_ctas: c_int,
    max_ctas: c_int,
    net_name: *const c_char,
    split_share: c_int,
    /// Padding in the oldest version, and an option in later ones.
    next_option: c_int,
}

const MAGIC: c_uint = 0xcafe_beef;
const UNSET: c_int = c_int::MIN;

impl Config {
    pub(crate) const NON_BLOCKING: Self = Self {
        size: size_of::<Self>(),
        magic: MAGIC,
        version: MIN_VERSION.0,
        blocking: 0,
        cga_cluster_size: UNSET,
        min_ctas: UNSET,
        max_ctas: UNSET,
        net_name: std::ptr::null(),
        split_share: UNSET,
        next_option: UNSET,
    };
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Comm(pub(crate) *mut c_void);

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct CudaStream(pub(crate) *mut c_void);

/// The C type that a Rust type stands for.
trait InC {
    const NAME: &str;
}

macro_rules! c_types {
    ($($rust:ty => $c:literal,)*) => { $(impl InC for $rust { const NAME: &str = $c; })* };
}

c_types! {
    c_int => "int",
    c_uint => "unsigned",
    usize => "size_t",
    *mut c_int => "int *",
    *mut c_uint => "ncclResult_t *",
    *const c_char => "const char *",
    *const c_void => "const void *",
    *mut c_void => "void *",
    *mut *mut c_void => "void **",
    Comm => "ncclComm_t",
    *mut Comm => "ncclComm_t *",
    CudaStream => "cudaStream_t",
    UniqueId => "ncclUniqueId",
    *mut UniqueId => "ncclUniqueId *",
    *mut Config => "ncclConfig_t *",
}

macro_rules! functions {
    ($table:ident, $in_c:ident; $($field:ident = $symbol:ident($($parameter:ty),*) -> $result:ty;)*) => {
        pub(crate) struct $table {
            $(pub(crate) $field: unsafe extern "C" fn($($parameter),*) -> $result,)*
        }

        impl $table {
            /// The library must never be unloaded.
            pub(crate) fn find(library: &libloading::os::unix::Library) -> Result<Self, libloading::Error> {
                // SAFETY: each type is the one that `nccl.h` declares.
                Ok(unsafe { Self { $($field: *library.get(stringify!($symbol).as_bytes())?,)* } })
            }
        }

        const $in_c: &[(&str, &str, &[&str])] =
            &[$((stringify!($symbol), <$result>::NAME, &[$(<$parameter>::NAME),*])),*];
    };
}

functions! {
    Functions, FUNCTIONS;
    get_version = ncclGetVersion(*mut c_int) -> c_uint;
    get_unique_id = ncclGetUniqueId(*mut UniqueId) -> c_uint;
    get_error_string = ncclGetErrorString(c_uint) -> *const c_char;
    get_last_error = ncclGetLastError(Comm) -> *const c_char;
    init = ncclCommInitRankConfig(*mut Comm, c_int, UniqueId, c_int, *mut Config) -> c_uint;
    get_async_error = ncclCommGetAsyncError(Comm, *mut c_uint) -> c_uint;
    count = ncclCommCount(Comm, *mut c_int) -> c_uint;
    finalize = ncclCommFinalize(Comm) -> c_uint;
    destroy = ncclCommDestroy(Comm) -> c_uint;
    abort = ncclCommAbort(Comm) -> c_uint;
    group_start = ncclGroupStart() -> c_uint;
    group_end = ncclGroupEnd() -> c_uint;
    all_reduce = ncclAllReduce(*const c_void, *mut c_void, usize, c_uint, c_uint, Comm, CudaStream) -> c_uint;
    reduce = ncclReduce(*const c_void, *mut c_void, usize, c_uint, c_uint, c_int, Comm, CudaStream) -> c_uint;
    reduce_scatter = ncclReduceScatter(*const c_void, *mut c_void, usize, c_uint, c_uint, Comm, CudaStream) -> c_uint;
    all_gather = ncclAllGather(*const c_void, *mut c_void, usize, c_uint, Comm, CudaStream) -> c_uint;
    broadcast = ncclBroadcast(*const c_void, *mut c_void, usize, c_uint, c_int, Comm, CudaStream) -> c_uint;
    send = ncclSend(*const c_void, usize, c_uint, c_int, Comm, CudaStream) -> c_uint;
    receive = ncclRecv(*mut c_void, usize, c_uint, c_int, Comm, CudaStream) -> c_uint;
}

// NCCL has these from 2.19 on.
functions! {
    Registration, REGISTRATION;
    register = ncclCommRegister(Comm, *mut c_void, usize, *mut *mut c_void) -> c_uint;
    deregister = ncclCommDeregister(Comm, *mut c_void) -> c_uint;
}

/// All that this file takes for granted of a `version`, as C expressions over its `nccl.h` and a
/// `ncclConfig_t defaults`.
pub fn c_assertions(version: Version) -> Vec<String> {
    let later = if version > MIN_VERSION { REGISTRATION } else { &[] };
    let constants = CONSTANTS.iter().map(|(name, value)| format!("{name} == {value}"));
    let functions = FUNCTIONS.iter().chain(later).map(|(name, result, parameters)| {
        let parameters = if parameters.is_empty() { "void".into() } else { parameters.join(", ") };
        format!("__builtin_types_compatible_p(__typeof__({name}), {result} ({parameters}))")
    });
    let unset = UNSET.to_string();
    let fields = [
        ("size", offset_of!(Config, size), size_of::<usize>(), "sizeof(ncclConfig_t)"),
        ("magic", offset_of!(Config, magic), 4, &MAGIC.to_string()),
        ("version", offset_of!(Config, version), 4, "NCCL_VERSION_CODE"),
        ("blocking", offset_of!(Config, blocking), 4, &unset),
        ("cgaClusterSize", offset_of!(Config, cga_cluster_size), 4, &unset),
        ("minCTAs", offset_of!(Config, min_ctas), 4, &unset),
        ("maxCTAs", offset_of!(Config, max_ctas), 4, &unset),
        ("netName", offset_of!(Config, net_name), size_of::<usize>(), "NULL"),
        ("splitShare", offset_of!(Config, split_share), 4, &unset),
    ]
    .map(|(name, offset, size, default)| {
        format!("offsetof(ncclConfig_t, {name}) == {offset} && sizeof(defaults.{name}) == {size} && defaults.{name} == {default}")
    });
    let sizes = [
        format!(
            "sizeof(ncclUniqueId) == {} && _Alignof(ncclUniqueId) == {}",
            size_of::<UniqueId>(),
            align_of::<UniqueId>()
        ),
        format!(
            "NCCL_VERSION_CODE > {MIN_VERSION} || sizeof(ncclConfig_t) == {}",
            size_of::<Config>(),
            MIN_VERSION = MIN_VERSION.0
        ),
    ];
    constants.chain(functions).chain(fields).chain(sizes).collect()
}
