//! Errors, as TensorFlow's status codes. Each code becomes one class of `tf.errors`.

use std::ffi::{CStr, CString, c_int};

use roundel_engine::{AllocationError, Error, ErrorKind};

use super::api::{Object, api};

const UNKNOWN: c_int = 2;
const INVALID_ARGUMENT: c_int = 3;
const RESOURCE_EXHAUSTED: c_int = 8;
const FAILED_PRECONDITION: c_int = 9;
const ABORTED: c_int = 10;
const UNIMPLEMENTED: c_int = 12;
const INTERNAL: c_int = 13;

pub(super) struct Failure {
    code: c_int,
    pub(super) message: String,
}

pub(super) type Result<T> = std::result::Result<T, Failure>;

impl Failure {
    pub(super) fn invalid(message: impl Into<String>) -> Self {
        Self { code: INVALID_ARGUMENT, message: message.into() }
    }

    pub(super) fn not_ready(message: impl Into<String>) -> Self {
        Self { code: FAILED_PRECONDITION, message: message.into() }
    }

    pub(super) fn aborted(error: Error) -> Self {
        Self { code: ABORTED, message: error.to_string() }
    }

    /// Hands `report` a status that holds this failure.
    pub(super) fn report(&self, report: impl FnOnce(Object)) {
        let message = CString::new(self.message.replace('\0', " ")).unwrap_or_default();
        let _ = checked(|status| {
            // SAFETY: the status is live, and it copies the message.
            unsafe { (api().TF_SetStatus)(status, self.code, message.as_ptr()) };
            report(status);
        });
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let code = match (error.kind(), &error) {
            (_, Error::Invalid(_)) => INVALID_ARGUMENT,
            (_, Error::Unsupported(_)) => UNIMPLEMENTED,
            (_, Error::Device(_)) => INTERNAL,
            (_, Error::Allocation(AllocationError::OutOfMemory(_))) => RESOURCE_EXHAUSTED,
            (ErrorKind::BadRequest, _) => FAILED_PRECONDITION,
            // Horovod's code, which scripts catch. It says too little, so `elastic.run` asks the session for the kind.
            (ErrorKind::Recoverable | ErrorKind::Fatal | ErrorKind::Interrupted, _) => UNKNOWN,
        };
        Self { code, message: error.to_string() }
    }
}

/// Makes a call that takes a status, and looks at it.
pub(super) fn checked<T>(call: impl FnOnce(Object) -> T) -> Result<T> {
    let api = api();
    // SAFETY: the status lives from its first use here to its last, and the message is copied first.
    unsafe {
        let status = (api.TF_NewStatus)();
        let value = call(status);
        let result = match (api.TF_GetCode)(status) {
            0 => Ok(value),
            code => Err(Failure {
                code,
                message: CStr::from_ptr((api.TF_Message)(status)).to_string_lossy().into(),
            }),
        };
        (api.TF_DeleteStatus)(status);
        result
    }
}
