//! Our bindings and kernels against NVIDIA's own headers, libraries and assembler. No GPU is needed.
#![allow(clippy::unwrap_used)]

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use roundel_gpu::nccl::{Library, Version, abi};
use tempfile::TempDir;

/// Of all that `nccl.h` takes from CUDA's headers, our calls use only the stream.
const CUDA_STAND_IN: &str = "#include <stddef.h>\n#define __CUDA_BF16_TYPES_EXIST__\n\
    typedef struct CUstream_st *cudaStream_t;\ntypedef struct CUevent_st *cudaEvent_t;\n";

fn nvidia(path: &str) -> PathBuf {
    let tools =
        std::env::var_os("ROUNDEL_TOOLS").expect("run `make test-rust`, which installs NVIDIA's files");
    Path::new(&tools).join("nvidia").join(path)
}

fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The header's version, and those of `assertions` that it does not bear out.
fn judge(release: &str, assertions: &[String]) -> (Version, Vec<String>) {
    let folder = TempDir::new().unwrap();
    for header in ["cuda_runtime.h", "cuda_fp16.h", "cuda_bf16.h", "cuda_fp8.h"] {
        fs::write(folder.path().join(header), CUDA_STAND_IN).unwrap();
    }
    let checks: String =
        assertions.iter().map(|holds| format!("if (!({holds})) puts({holds:?});\n")).collect();
    let source = format!(
        "#include <limits.h>\n#include <stdio.h>\n#include <nccl.h>\nint main(void) {{\n\
         ncclConfig_t defaults = NCCL_CONFIG_INITIALIZER;\nprintf(\"%d\\n\", NCCL_VERSION_CODE);\n{checks}}}\n"
    );
    fs::write(folder.path().join("check.c"), source).unwrap();
    let mut compiler = Command::new("cc");
    compiler.current_dir(&folder).args(["check.c", "-o", "check", "-DCUDART_VERSION=12000", "-I.", "-I"]);
    succeed(compiler.arg(nvidia(release).join("nvidia/nccl/include")));
    let output = succeed(&mut Command::new(folder.path().join("check")));
    let mut lines = output.lines().map(String::from);
    (Version(lines.next().unwrap().parse().unwrap()), lines.collect())
}

#[test]
fn every_symbol_constant_and_layout_is_that_of_the_oldest_and_the_newest_nccl() {
    let versions = ["oldest", "newest"].map(|release| {
        let (version, _) = judge(release, &[]);
        let (_, wrong) = judge(release, &abi::c_assertions(version));
        assert_eq!(wrong, [""; 0], "in NCCL {version}");
        assert_eq!(
            Library::load(&nvidia(release).join("nvidia/nccl/lib/libnccl.so.2")).unwrap().version,
            version
        );
        version
    });
    assert!(versions[0] == abi::MIN_VERSION && versions[1] > abi::MIN_VERSION);
}

#[test]
fn a_wrong_constant_offset_or_signature_would_be_caught() {
    let spoil = |holds: &String| {
        let spoilt =
            holds.replace("ncclMin == 3", "ncclMin == 5").replace("blocking) == 16", "blocking) == 20");
        Some(spoilt.replace("(int *)", "(size_t)")).filter(|spoilt| spoilt != holds)
    };
    let spoilt: Vec<_> = abi::c_assertions(abi::MIN_VERSION).iter().filter_map(spoil).collect();
    assert_eq!((spoilt.len(), judge("newest", &spoilt).1), (3, spoilt));
}

#[test]
fn the_kernels_assemble_for_old_and_new_gpus() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("kernels.ptx"), roundel_gpu::ptx()).unwrap();
    for gpu in ["sm_52", "sm_80", "sm_90", "sm_120"] {
        let mut assembler = Command::new(nvidia("compiler/nvidia/cuda_nvcc/bin/ptxas"));
        succeed(assembler.current_dir(&folder).args(["--gpu-name", gpu, "kernels.ptx"]));
    }
}
