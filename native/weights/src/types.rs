//! The format's element types, and ours.

use gpu_mat_core::DType;
use safetensors::Dtype;

/// `None` for the one type that the format lacks.
pub fn theirs(dtype: DType) -> Option<Dtype> {
    Some(match dtype {
        DType::U8 => Dtype::U8,
        DType::U16 => Dtype::U16,
        DType::U32 => Dtype::U32,
        DType::U64 => Dtype::U64,
        DType::S8 => Dtype::I8,
        DType::S16 => Dtype::I16,
        DType::S32 => Dtype::I32,
        DType::S64 => Dtype::I64,
        DType::F16 => Dtype::F16,
        DType::F32 => Dtype::F32,
        DType::F64 => Dtype::F64,
        DType::BF16 => Dtype::BF16,
        DType::BOOL => Dtype::BOOL,
        DType::F8 => Dtype::F8_E5M2,
        DType::F8_E4M3FN => Dtype::F8_E4M3,
        DType::C64 => Dtype::C64,
        DType::C128 => return None,
    })
}

pub fn ours(dtype: Dtype) -> Option<DType> {
    DType::ALL.into_iter().find(|&it| theirs(it) == Some(dtype))
}
