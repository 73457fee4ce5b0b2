//! What NCCL cannot do: scaling, and 16-bit integers. The kernels are PTX, which the driver compiles
//! for whatever GPU it has. They round as the CPU's kernels do.

use roundel_collectives::DataType;

/// How a kernel's input and output are laid out.
#[derive(Clone, Copy)]
pub(crate) enum Kernel {
    /// Both are of the tensor's type.
    Scale,
    /// The output is int32.
    Widen,
    /// The input is int32, which wraps around to the tensor's type.
    Narrow,
}

impl Kernel {
    pub(crate) fn name(self, dtype: DataType) -> String {
        format!("{}_{dtype}", ["scale", "widen", "narrow"][self as usize])
    }

    fn source(self, dtype: DataType) -> String {
        let (name, size) = (self.name(dtype), dtype.size());
        let (from_size, to_size) = [(size, size), (size, 4), (4, size)][self as usize];
        let body = body(dtype, matches!(self, Self::Widen));
        format!(
            "
.visible .entry {name}(.param .u64 from, .param .u64 to, .param .u64 count, .param .f64 factor, .param .u64 divisor)
{{
    .reg .pred %flag;
    .reg .b16 %half;
    .reg .b32 %block, %width, %thread, %blocks, %bits, %odd;
    .reg .f32 %single, %by;
    .reg .f64 %double, %factor, %over;
    .reg .b64 %from, %to, %count, %divisor, %index, %stride, %source, %target, %whole;
    ld.param.u64 %from, [from];
    ld.param.u64 %to, [to];
    ld.param.u64 %count, [count];
    ld.param.f64 %factor, [factor];
    ld.param.u64 %divisor, [divisor];
    cvta.to.global.u64 %from, %from;
    cvta.to.global.u64 %to, %to;
    cvt.rn.f32.f64 %by, %factor;
    cvt.rn.f64.u64 %over, %divisor;
    mov.u32 %block, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mov.u32 %thread, %tid.x;
    mov.u32 %blocks, %nctaid.x;
    cvt.u64.u32 %index, %thread;
    mad.wide.u32 %index, %block, %width, %index;
    mul.wide.u32 %stride, %blocks, %width;
NEXT:
    setp.ge.u64 %flag, %index, %count;
    @%flag ret;
    mad.lo.u64 %source, %index, {from_size}, %from;
    mad.lo.u64 %target, %index, {to_size}, %to;
    {body}
    add.u64 %index, %index, %stride;
    bra NEXT;
}}
"
        )
    }
}

fn body(dtype: DataType, widened: bool) -> String {
    let (kind, min, max): (_, i64, i64) = match dtype {
        DataType::Bool | DataType::Uint8 => ("u8", 0, u8::MAX.into()),
        DataType::Int8 => ("s8", i8::MIN.into(), i8::MAX.into()),
        DataType::Uint16 => ("u16", 0, u16::MAX.into()),
        DataType::Int16 => ("s16", i16::MIN.into(), i16::MAX.into()),
        DataType::Int32 => ("s32", i32::MIN.into(), i32::MAX.into()),
        DataType::Int64 => ("s64", i64::MIN, i64::MAX),
        DataType::Float16 => return FLOAT16.into(),
        DataType::Bfloat16 => return BFLOAT16.into(),
        DataType::Float32 => return FLOAT32.into(),
        DataType::Float64 => return FLOAT64.into(),
    };
    let stored = if widened { "s32" } else { kind };
    // Without a factor the division is exact, also past the 53 bits of a double.
    format!(
        "ld.global.{kind} %whole, [%source];
    setp.eq.f64 %flag, %factor, 0d3FF0000000000000;
    @%flag div.s64 %whole, %whole, %divisor;
    @%flag bra STORE;
    cvt.rn.f64.s64 %double, %whole;
    mul.rn.f64 %double, %double, %factor;
    div.rn.f64 %double, %double, %over;
    cvt.rzi.s64.f64 %whole, %double;
    max.s64 %whole, %whole, {min:#x};
    min.s64 %whole, %whole, {max:#x};
STORE:
    st.global.{stored} [%target], %whole;"
    )
}

const FLOAT16: &str = "ld.global.b16 %half, [%source];
    cvt.f32.f16 %single, %half;
    mul.rn.f32 %single, %single, %by;
    cvt.rn.f16.f32 %half, %single;
    st.global.b16 [%target], %half;";

// By its bits, because only GPUs from Ampere on can convert it. Ties round to even.
const BFLOAT16: &str = "ld.global.u16 %bits, [%source];
    shl.b32 %bits, %bits, 16;
    mov.b32 %single, %bits;
    mul.rn.f32 %single, %single, %by;
    mov.b32 %bits, %single;
    bfe.u32 %odd, %bits, 16, 1;
    add.u32 %bits, %bits, %odd;
    add.u32 %bits, %bits, 0x7fff;
    shr.u32 %bits, %bits, 16;
    setp.nan.f32 %flag, %single, %single;
    @%flag mov.b32 %bits, 0x7fc0;
    st.global.u16 [%target], %bits;";

const FLOAT32: &str = "ld.global.f32 %single, [%source];
    mul.rn.f32 %single, %single, %by;
    st.global.f32 [%target], %single;";

const FLOAT64: &str = "ld.global.f64 %double, [%source];
    mul.rn.f64 %double, %double, %factor;
    st.global.f64 [%target], %double;";

fn all() -> impl Iterator<Item = (Kernel, DataType)> {
    let shorts = [DataType::Int16, DataType::Uint16].into_iter();
    let scales = DataType::ALL.into_iter().map(|dtype| (Kernel::Scale, dtype));
    scales.chain(shorts.flat_map(|dtype| [(Kernel::Widen, dtype), (Kernel::Narrow, dtype)]))
}

pub(crate) fn kernel_names() -> impl Iterator<Item = String> {
    all().map(|(kernel, dtype)| kernel.name(dtype))
}

/// The source of all kernels.
pub fn ptx() -> String {
    let sources: String = all().map(|(kernel, dtype)| kernel.source(dtype)).collect();
    format!(".version 6.0\n.target sm_50\n.address_size 64\n{sources}")
}
