//! The collectives as TensorFlow ops, registered through its C interface. Nothing is linked.
//!
//! The kernels are asynchronous, so a rank that waits for one collective can start all others.
#![expect(unsafe_code, reason = "this is a foreign interface")]

mod api;
mod context;
mod current;
mod done;
mod kernel;
mod status;

use std::ffi::CStr;
use std::path::PathBuf;

use pyo3::exceptions::PyImportError;
use pyo3::prelude::*;

use api::{Create, Object, api, async_api};
use context::Context;
pub(crate) use current::use_in_kernels;
use done::Done;
use kernel::{Kernel, Kind};
use status::checked;

/// An op's definition. Saved graphs hold these names and signatures, so they must not change.
struct Op {
    name: &'static CStr,
    kind: Kind,
    types: Option<&'static CStr>,
    inputs: &'static [&'static CStr],
    outputs: &'static [&'static CStr],
}

const fn on_group(name: &'static CStr, kind: Kind) -> Op {
    let (inputs, outputs) = (&[c"tensors: T", c"label: uint8"], &[c"results: T"]);
    Op { name, kind, types: Some(c"T: list(type)"), inputs, outputs }
}

const OPS: [Op; 7] = [
    on_group(c"RoundelAllreduce", Kind::Allreduce),
    on_group(c"RoundelAllgather", Kind::Allgather),
    on_group(c"RoundelBroadcast", Kind::Broadcast),
    on_group(c"RoundelReducescatter", Kind::Reducescatter),
    Op {
        name: c"RoundelAlltoall",
        kind: Kind::Alltoall,
        types: Some(c"T: type"),
        inputs: &[c"tensor: T", c"splits: int32", c"label: uint8"],
        outputs: &[c"result: T", c"received: int32"],
    },
    Op { name: c"RoundelJoin", kind: Kind::Join, types: None, inputs: &[], outputs: &[c"last: int32"] },
    Op { name: c"RoundelPlace", kind: Kind::Topology, types: None, inputs: &[], outputs: &[c"fact: int32"] },
];

/// A C callback has no closure, so each op needs a function of its own.
const CREATE: [Create; OPS.len()] =
    [create::<0>, create::<1>, create::<2>, create::<3>, create::<4>, create::<5>, create::<6>];

/// Every op has all these attributes. What `argument` means depends on the op: see `Action`.
const ATTRIBUTES: [&CStr; 6] = [
    c"naming: int = 0",
    c"per_iteration: int = 0",
    c"process_set: int = 0",
    c"argument: int = 0",
    c"prescale_bits: int = 0",
    c"postscale_bits: int = 0",
];

unsafe extern "C" fn create<const OP: usize>(construction: Object) -> Object {
    // SAFETY: TensorFlow passes a live construction, which owns the name.
    let node = unsafe {
        let name = (api().TF_OpKernelConstruction_GetName)(construction);
        String::from_utf8_lossy(std::slice::from_raw_parts(name.data, name.length))
    };
    let attribute = |name: &CStr| {
        let (get, mut value) = (api().TF_OpKernelConstruction_GetAttrInt64, 0);
        // SAFETY: as above. A missing attribute leaves its default in the value.
        let _ = checked(|status| unsafe { get(construction, name.as_ptr(), &raw mut value, status) });
        value
    };
    Box::into_raw(Box::new(Kernel::new(OPS[OP].kind, &node, attribute))).cast()
}

unsafe extern "C" fn delete(kernel: Object) {
    // SAFETY: `create` made it, and TensorFlow deletes it once, after its last run.
    drop(unsafe { Box::from_raw(kernel.cast::<Kernel>()) });
}

unsafe extern "C" fn compute(kernel: Object, context: Object) {
    // SAFETY: `create` made the kernel, and the context lives until this returns.
    let (kernel, context) = unsafe { (&*kernel.cast::<Kernel>(), Context::new(context)) };
    context.set_status(kernel.compute(context));
}

unsafe extern "C" fn start(kernel: Object, context: Object, done: Object) {
    let api = async_api().expect("only with it is this function registered");
    // SAFETY: `create` made the kernel. The context lives until `done` is called, its last use.
    unsafe { (*kernel.cast::<Kernel>()).start(Context::new(context), Done::keep(api, done)) }
}

/// The Python side sets the shapes, which the C interface cannot express.
unsafe extern "C" fn infer_shapes(context: Object, status: Object) {
    // SAFETY: TensorFlow passes both.
    unsafe { (api().TF_ShapeInferenceContextSetUnknownShape)(context, status) }
}

fn register(op: &Op, create: Create) -> status::Result<()> {
    let (api, name, device) = (api(), op.name.as_ptr(), c"CPU".as_ptr());
    // SAFETY: the texts are static, and each builder is used until its registration takes it over.
    unsafe {
        let builder = (api.TF_NewOpDefinitionBuilder)(name);
        for attribute in op.types.iter().chain(&ATTRIBUTES) {
            (api.TF_OpDefinitionBuilderAddAttr)(builder, attribute.as_ptr());
        }
        for input in op.inputs {
            (api.TF_OpDefinitionBuilderAddInput)(builder, input.as_ptr());
        }
        for output in op.outputs {
            (api.TF_OpDefinitionBuilderAddOutput)(builder, output.as_ptr());
        }
        // An op that is not stateful could be folded, merged or pruned on one rank while others wait for it.
        (api.TF_OpDefinitionBuilderSetIsStateful)(builder, true);
        (api.TF_OpDefinitionBuilderSetShapeInferenceFunction)(builder, infer_shapes);
        checked(|status| (api.TF_RegisterOpDefinition)(builder, status))?;

        let builder = match async_api().filter(|_| op.kind != Kind::Topology) {
            Some(api) => (api.TF_NewAsyncKernelBuilder)(name, device, create, start, delete),
            None => (api.TF_NewKernelBuilder)(name, device, create, compute, delete),
        };
        checked(|status| (api.TF_RegisterKernelBuilder)(name, builder, status))
    }
}

/// Registers the ops with the TensorFlow that `libraries` make up. Returns whether they are asynchronous.
/// `blocking` asks for what a TensorFlow without asynchronous kernels gets. Only the first call counts.
#[pyfunction]
#[pyo3(signature = (libraries, blocking = false))]
pub(crate) fn register_tensorflow_ops(libraries: Vec<PathBuf>, blocking: bool) -> PyResult<bool> {
    let refuse = |problem| PyImportError::new_err(format!("Cannot register Horovod's ops: {problem}."));
    if api::load(&libraries, blocking).map_err(refuse)? {
        for (op, create) in OPS.iter().zip(CREATE) {
            register(op, create).map_err(|failure| refuse(failure.message))?;
        }
    }
    Ok(async_api().is_some())
}
