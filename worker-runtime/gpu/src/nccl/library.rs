//! Finding and loading `libnccl.so.2`.
#![expect(unsafe_code, reason = "a library that is loaded at run time")]

use std::ffi::{CStr, OsStr, c_uint};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use libloading::os::unix::{self, RTLD_LOCAL, RTLD_NOW};
use parking_lot::Mutex;
use roundel_config::Environment;

use super::abi::{self, Comm, Functions, MIN_VERSION, Registration, UniqueId};
use super::version::Version;
use crate::error::{Error, Result};

const SONAME: &str = "libnccl.so.2";
const OVERRIDE_VARIABLE: &str = "ROUNDEL_NCCL_LIBRARY";
const RTLD_NOLOAD: i32 = if cfg!(target_os = "macos") { 0x10 } else { 0x4 };

static PYTHON_PATH: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// A loaded NCCL.
pub struct Library {
    pub(crate) functions: Functions,
    pub(crate) registration: Option<Registration>,
    /// Its version.
    pub version: Version,
    /// Where it was found, for people.
    pub origin: String,
}

/// Names the folders in which pip's `nvidia-nccl` packages are looked for.
pub fn search_python_path(folders: Vec<PathBuf>) {
    *PYTHON_PATH.lock() = folders;
}

/// The process's NCCL. The framework's own comes first, since two in one process can deadlock.
pub fn library() -> Result<&'static Library> {
    static LOADED: OnceLock<Library> = OnceLock::new();
    if let Some(library) = LOADED.get() {
        return Ok(library);
    }
    let in_pip =
        |folder: &PathBuf| Some(folder.join("nvidia/nccl/lib").join(SONAME)).filter(|file| file.exists());
    let library = if let Some(path) = Environment::of_process().path(OVERRIDE_VARIABLE) {
        Library::load(&path)?
    } else if let Ok(loaded) = open(SONAME.as_ref(), RTLD_NOLOAD) {
        Library::bind(loaded, "the copy that was loaded already".into())?
    } else if let Some(path) = PYTHON_PATH.lock().iter().find_map(in_pip) {
        Library::load(&path)?
    } else {
        let absent =
            format!("{SONAME} is neither loaded, nor in a pip package nvidia-nccl, nor on the system");
        Library::bind(
            open(SONAME.as_ref(), 0).map_err(|_| Error::Unsupported(absent))?,
            "the system's copy".into(),
        )?
    };
    tracing::info!("using NCCL {} ({})", library.version, library.origin);
    Ok(LOADED.get_or_init(|| library))
}

fn open(name: &OsStr, flags: i32) -> std::result::Result<unix::Library, libloading::Error> {
    // SAFETY: loading NCCL runs only its own initialisers.
    unsafe { unix::Library::open(Some(name), RTLD_NOW | RTLD_LOCAL | flags) }
}

fn unusable(origin: &str, error: &libloading::Error) -> Error {
    let cause = std::error::Error::source(error).map_or_else(|| error.to_string(), ToString::to_string);
    Error::Unsupported(format!("the NCCL at {origin} cannot be used: {cause}"))
}

impl Library {
    /// Loads this file, for good.
    pub fn load(path: &Path) -> Result<Self> {
        let origin = path.display().to_string();
        Self::bind(open(path.as_os_str(), 0).map_err(|error| unusable(&origin, &error))?, origin)
    }

    fn bind(library: unix::Library, origin: String) -> Result<Self> {
        let functions = Functions::find(&library).map_err(|error| unusable(&origin, &error))?;
        let registration = Registration::find(&library).ok();
        std::mem::forget(library);
        let mut code = 0;
        // SAFETY: it writes one integer.
        unsafe { (functions.get_version)(&mut code) };
        let version = Version(code as u32);
        if version < MIN_VERSION {
            return Err(Error::Unsupported(format!("NCCL {version} ({origin}) is older than {MIN_VERSION}")));
        }
        Ok(Self { functions, registration, version, origin })
    }

    /// Starts listening for the ranks of a new communicator.
    pub fn unique_id(&self) -> Result<UniqueId> {
        let mut id = UniqueId([0; 128]);
        // SAFETY: it writes one id.
        self.check("ncclGetUniqueId", unsafe { (self.functions.get_unique_id)(&mut id) }).map(|_| id)
    }

    /// Returns whether the call has ended. In a non-blocking communicator it may still be under way.
    pub(crate) fn check(&self, what: &str, code: c_uint) -> Result<bool> {
        if matches!(code, abi::SUCCESS | abi::IN_PROGRESS) {
            return Ok(code == abi::SUCCESS);
        }
        // SAFETY: both return a C string that outlives this, and the second does not use its argument.
        let [name, detail] = unsafe {
            [
                (self.functions.get_error_string)(code),
                (self.functions.get_last_error)(Comm(std::ptr::null_mut())),
            ]
            .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        let message =
            format!("{what} failed: {name}. {detail}").trim_end_matches(['.', ' ', '\n']).to_owned();
        Err(match code {
            abi::INVALID_ARGUMENT | abi::INVALID_USAGE => Error::Fatal(message),
            _ => Error::Nccl(message),
        })
    }
}
