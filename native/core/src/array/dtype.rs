//! Element types, made from the rows of `dtype_table.rs`.

use serde::{Deserialize, Serialize};

/// How an element's bits are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// An integer without a sign.
    Unsigned,
    /// An integer in two's complement.
    Signed,
    /// A sign, an exponent and a fraction, as in IEEE 754.
    Float,
    /// A float with no infinities, whose only NaN has all bits set after the sign.
    FiniteFloat,
    /// A real and then an imaginary float, of half the bits each.
    Complex,
    /// A byte that is true unless it is 0. True is written as 1.
    Bool,
}

macro_rules! dtypes {
    ($($name:ident = ($kind:ident, $bits:literal, $exponent:literal, $nx:literal, $python:literal),)*) => {
        /// An element type.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        #[allow(non_camel_case_types)]
        pub enum DType { $(#[doc = $python] $name,)* }

        impl DType {
            /// Every type, in the order of the table.
            pub const ALL: [Self; [$($bits),*].len()] = [$(Self::$name),*];

            /// How an element's bits are read.
            pub const fn kind(self) -> Kind {
                match self { $(Self::$name => Kind::$kind,)* }
            }

            /// The bits in one element.
            pub const fn bits(self) -> u32 {
                match self { $(Self::$name => $bits,)* }
            }

            /// The bits of the exponent of a float, or of each part of a complex number; 0 for other kinds.
            pub const fn exponent_bits(self) -> u32 {
                match self { $(Self::$name => $exponent,)* }
            }

            /// The atom in Nx's `{kind, bits}`.
            pub const fn nx_kind(self) -> &'static str {
                match self { $(Self::$name => $nx,)* }
            }

            /// The name that NumPy and PyTorch use.
            pub const fn python_name(self) -> &'static str {
                match self { $(Self::$name => $python,)* }
            }
        }
    };
}

include!("dtype_table.rs");

impl DType {
    /// The bytes in one element.
    pub const fn size(self) -> u64 {
        self.bits() as u64 / 8
    }
}
