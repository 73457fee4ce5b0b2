//! Where the library is looked for.
#![expect(unsafe_code, reason = "a library that is loaded at run time")]

use std::path::{Path, PathBuf};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY, RTLD_LOCAL};
use roundel_config::Environment;

use crate::abi::Abi;
use crate::error::{Error, Result};

const OVERRIDE_VARIABLE: &str = "ROUNDEL_MPI_LIBRARY";
const RTLD_NOLOAD: i32 = if cfg!(target_os = "macos") { 0x10 } else { 0x4 };

fn file_names(abi: Abi) -> &'static [&'static str] {
    match abi {
        Abi::OpenMpi if cfg!(target_os = "macos") => &["libmpi.40.dylib"],
        Abi::Mpich if cfg!(target_os = "macos") => &["libmpi.12.dylib"],
        Abi::OpenMpi => &["libmpi.so.40"],
        // Debian and Cray rename it, and MVAPICH counts from 0.
        Abi::Mpich => &["libmpi.so.12", "libmpich.so.12", "libmpi_cray.so.12", "libmpi.so.0"],
    }
}

fn open(file: &Path, abi: Abi, flags: i32) -> Result<Library> {
    let unusable = |cause| Error::Unusable(file.display().to_string(), cause);
    // SAFETY: loading an MPI library runs only its own initialisers.
    let library = unsafe { Library::open(Some(file), RTLD_LAZY | flags) }.map_err(|error| {
        unusable(std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string))
    })?;
    // SAFETY: the symbol is not used.
    let is_open_mpi = unsafe { library.get::<*const ()>("ompi_mpi_comm_world") }.is_ok();
    if is_open_mpi == (abi == Abi::OpenMpi) {
        Ok(library)
    } else {
        Err(unusable(format!("it does not go with {abi}'s launcher")))
    }
}

/// The programs of this process's parent, its parent's parent, and so on. One is the launcher's daemon.
fn ancestors() -> impl Iterator<Item = PathBuf> {
    let parent = |pid: &u32| {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
    };
    std::iter::successors(Some(std::os::unix::process::parent_id()), parent)
        .filter_map(|pid| std::fs::read_link(format!("/proc/{pid}/exe")).ok())
}

/// The folders of libraries that were installed together with `program`.
fn folders_beside(program: PathBuf) -> Vec<PathBuf> {
    let prefix = program.parent().and_then(Path::parent);
    prefix.map_or_else(Vec::new, |prefix| ["lib", "lib64", "lib/release"].map(|lib| prefix.join(lib)).into())
}

/// A copy that is loaded already comes first, since two in one process cannot share the launcher.
/// Then comes the launcher's own, and then whichever the system offers.
fn find(abi: Abi, flags: i32) -> Result<(Library, String)> {
    let load = |file: PathBuf, flags| Ok((open(&file, abi, flags)?, file.display().to_string()));
    let environment = Environment::of_process();
    if let Some(file) = environment.path(OVERRIDE_VARIABLE) {
        return load(file, flags);
    }
    let names = || file_names(abi).iter().map(PathBuf::from);
    let beside = |programs: Vec<PathBuf>| {
        let folders = programs.into_iter().flat_map(folders_beside);
        folders.flat_map(|folder| names().map(move |name| folder.join(name))).filter(|file| file.exists())
    };
    let is_launcher = |program: &PathBuf| {
        let name = program.file_name().unwrap_or_default().to_string_lossy();
        ["mpi", "hydra", "orte", "prte"].iter().any(|start| name.starts_with(start))
    };
    let path = environment.path("PATH").unwrap_or_default();
    let on_path =
        std::env::split_paths(&path).filter_map(|folder| folder.join("mpiexec").canonicalize().ok());
    let files = beside(ancestors().filter(is_launcher).collect())
        .chain(names())
        .chain(beside(on_path.chain(std::env::current_exe()).collect()));
    let loaded = names().map(|name| (name, flags | RTLD_NOLOAD));
    let mut attempts = loaded.chain(files.map(|file| (file, flags)));
    attempts.find_map(|(file, flags)| load(file, flags).ok()).ok_or(Error::Absent(abi))
}

/// The library and its path. Its symbols become global, because Open MPI's plugins look for them.
pub(crate) fn load(abi: Abi) -> Result<(Library, String)> {
    find(abi, RTLD_GLOBAL)
}

/// Whether there is a library of this family. MPI is not started.
pub fn is_installed(abi: Abi) -> bool {
    // Some have initialisers that do not expect to be unloaded.
    find(abi, RTLD_LOCAL).map(std::mem::forget).is_ok()
}
