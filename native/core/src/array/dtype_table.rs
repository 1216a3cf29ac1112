// The one table of element types. `dtype.rs` includes it, and the Elixir library reads it when it
// is compiled, so keep each row on one line. The order of the rows is part of the handle format.
// A variant in lower case is the type's short name in Elixir.
//
// variant = (kind, bits, exponent bits, Nx's name for the kind, NumPy's and PyTorch's name)
dtypes! {
    U8 = (Unsigned, 8, 0, "u", "uint8"),
    U16 = (Unsigned, 16, 0, "u", "uint16"),
    U32 = (Unsigned, 32, 0, "u", "uint32"),
    U64 = (Unsigned, 64, 0, "u", "uint64"),
    S8 = (Signed, 8, 0, "s", "int8"),
    S16 = (Signed, 16, 0, "s", "int16"),
    S32 = (Signed, 32, 0, "s", "int32"),
    S64 = (Signed, 64, 0, "s", "int64"),
    F16 = (Float, 16, 5, "f", "float16"),
    F32 = (Float, 32, 8, "f", "float32"),
    F64 = (Float, 64, 11, "f", "float64"),
    BF16 = (Float, 16, 8, "bf", "bfloat16"),
    BOOL = (Bool, 8, 0, "bool", "bool"),
    F8 = (Float, 8, 5, "f", "float8_e5m2"),
    F8_E4M3FN = (FiniteFloat, 8, 4, "f8_e4m3fn", "float8_e4m3fn"),
    C64 = (Complex, 64, 8, "c", "complex64"),
    C128 = (Complex, 128, 11, "c", "complex128"),
}
