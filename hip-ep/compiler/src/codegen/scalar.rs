//! How element types, numbers and scalar functions are spelled. The functions are in `kernels/common.hip`.

use hip_ep_ir::{Combine, DType, Scalar, ScalarOp};

/// The type of an element in memory.
pub fn storage_type(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool => "bool",
        DType::I4 => "i4",
        DType::I8 => "i8",
        DType::I16 => "i16",
        DType::I32 => "i32",
        DType::I64 => "i64",
        DType::U4 | DType::F4E2M1 => "u4",
        DType::U8 | DType::F8E4M3 | DType::F8E4M3Uz | DType::F8E5M2 | DType::F8E5M2Uz | DType::F8E8M0 => "u8",
        DType::U16 => "u16",
        DType::U32 => "u32",
        DType::U64 => "u64",
        DType::F16 => "f16",
        DType::BF16 => "bf16",
        DType::F32 => "float",
        DType::F64 => "double",
    }
}

/// The type of an element in a register.
pub fn compute_type(dtype: DType) -> &'static str {
    storage_type(match dtype {
        DType::F16 | DType::BF16 => DType::F32,
        DType::I4 => DType::I8,
        DType::U4 | DType::F4E2M1 => DType::U8,
        other => other,
    })
}

pub fn literal(dtype: DType, value: Scalar) -> String {
    let (float, int) = (value.to_f64(), value.to_i64());
    match compute_type(dtype) {
        "double" if float.is_finite() => format!("({float:e})"),
        "float" if float.is_finite() => format!("({:e}f)", float as f32),
        ty @ ("float" | "double") => format!("({ty})bits_as<float>({:#x}u)", (float as f32).to_bits()),
        ty if i32::try_from(int).is_ok() => format!("({ty})({int})"),
        ty => format!("({ty}){int:#x}ull"),
    }
}

/// `op` applied to `arguments`, the last of which is of type `from`, giving a `to`.
pub fn apply(op: ScalarOp, arguments: &[&str], from: DType, to: DType) -> String {
    let (a, b, ty) = (arguments[0], arguments[arguments.len() - 1], compute_type(to));
    let infix = |operator: &str| format!("({ty})({a} {operator} {b})");
    match op {
        ScalarOp::Cast | ScalarOp::Demote if to.is_half() => format!("widen(narrow<{}>((float){a}))", storage_type(to)),
        ScalarOp::Cast if to == DType::Bool => format!("{a} != 0"),
        // Out of range, these wrap as they do on a CPU.
        ScalarOp::Cast if from.is_float() && to.is_integer() && to.bits() < 32 => format!("({ty})(i32){a}"),
        ScalarOp::Cast if from.is_float() && to == DType::U32 => format!("({ty})(i64){a}"),
        ScalarOp::Cast => format!("({ty}){a}"),
        ScalarOp::Narrow => a.to_owned(),
        ScalarOp::Bitcast if from.is_minifloat() || to.is_minifloat() => format!("({ty}){a}"),
        ScalarOp::Bitcast => format!("widen(bits_as<{}>(narrow<{}>({a})))", storage_type(to), storage_type(from)),
        ScalarOp::Select | ScalarOp::SelectOrKeep => format!("{a} ? {} : {b}", arguments[1]),
        ScalarOp::Quantize => format!("quantize<{ty}>({})", arguments.join(", ")),
        ScalarOp::Not if to == DType::Bool => format!("!{a}"),
        ScalarOp::Not => format!("({ty})~{a}"),
        ScalarOp::And => infix("&"),
        ScalarOp::Or => infix("|"),
        ScalarOp::Xor => infix("^"),
        ScalarOp::Equal => infix("=="),
        ScalarOp::Less => infix("<"),
        ScalarOp::LessOrEqual => infix("<="),
        ScalarOp::Div if to.is_float() => format!("{a} / {b}"),
        ScalarOp::Neg if to.is_float() => format!("-{a}"),
        _ => format!("op_{op}({})", arguments.join(", ")),
    }
}

/// One step of a reduction. A product that is spelled `a * b` may be contracted into it.
pub fn fold(combine: Combine, total: &str, value: &str, dtype: DType) -> String {
    match combine {
        Combine::Sum if dtype.is_float() => format!("{total} + {value}"),
        _ => apply(combine.op(), &[total, value], dtype, dtype),
    }
}
