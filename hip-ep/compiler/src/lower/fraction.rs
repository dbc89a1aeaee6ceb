//! Sizes that a model casts to floats, scales, and rounds back to integers, followed as exact fractions.
//!
//! Only steps whose floating-point result is certain are followed. The others go to the device, and are read back.

use hip_ep_ir::{DType, Expr, ScalarOp};

use super::host::Known;

/// Every integer up to this is a `float32`.
const EXACT_UP_TO: i64 = 1 << 24;
/// A constant with a larger numerator or denominator would leave too few bits for a size.
const LARGEST_PART: i64 = 1 << 10;
const LONGEST: usize = 64;

#[derive(Clone, Debug)]
pub(super) struct Fraction {
    numerator: Expr,
    /// Positive. Unless it is a power of two the float has been rounded, though never across an integer.
    denominator: i64,
    /// The condition under which the steps so far have lost no digit.
    pub is_exact: Expr,
}

impl Fraction {
    fn of(known: &Known) -> Option<Self> {
        let (numerator, denominator) = match known {
            Known::Fraction(fraction) => return Some(fraction.clone()),
            Known::Int(size) => return Self::new(size.clone(), 1, 1.into()),
            Known::Float(value) => {
                let scale =
                    (0..=LARGEST_PART.ilog2()).map(|power| 1 << power).find(|&d| (value * d as f64).fract() == 0.0)?;
                let numerator = (value * scale as f64) as i64;
                (Some(numerator).filter(|n| scale == 1 || n.abs() <= LARGEST_PART)?, scale)
            }
        };
        Self::new(numerator.into(), denominator, 1.into())
    }

    fn new(numerator: Expr, denominator: i64, so_far: Expr) -> Option<Self> {
        let is_exact = so_far.and((&numerator + EXACT_UP_TO).within(2 * EXACT_UP_TO));
        let plain = numerator.weight() <= LONGEST && numerator.symbols().iter().all(|symbol| !symbol.signed);
        (plain && denominator <= EXACT_UP_TO && !is_exact.is(0)).then_some(Self { numerator, denominator, is_exact })
    }

    fn is_rounded(&self) -> bool {
        self.denominator.count_ones() != 1
    }

    fn floor(&self) -> Expr {
        self.numerator.div_floor(self.denominator)
    }

    fn ceil(&self) -> Expr {
        self.numerator.div_ceil(self.denominator)
    }
}

/// Whether `op` takes a fraction, or makes one of a size.
pub(super) fn is_involved(op: ScalarOp, arguments: &[&Known], to: DType) -> bool {
    let is_size = matches!(arguments, [Known::Int(size)] if size.as_const().is_none());
    arguments.iter().any(|known| matches!(known, Known::Fraction(_)))
        || (op == ScalarOp::Cast && to.is_float() && is_size)
}

pub(super) fn apply(op: ScalarOp, arguments: &[&Known], from: DType, to: DType) -> Option<Known> {
    let (a, b) = (Fraction::of(arguments[0])?, Fraction::of(arguments.last()?)?);
    let (numerator, denominator) = match op {
        ScalarOp::Cast if matches!(to, DType::I64 | DType::I32) => {
            return Some(Known::Int(a.numerator.at_least(0).select(a.floor(), a.ceil())));
        }
        _ if !matches!(to, DType::F32 | DType::F64) || from.is_half() => return None,
        ScalarOp::Cast => (a.numerator, a.denominator),
        ScalarOp::Neg => (-a.numerator, a.denominator),
        ScalarOp::Floor => (a.floor(), 1),
        ScalarOp::Ceil => (a.ceil(), 1),
        _ if a.is_rounded() || b.is_rounded() => return None,
        ScalarOp::Mul if a.numerator.as_const().or(b.numerator.as_const()).is_some() => {
            (a.numerator * b.numerator, a.denominator * b.denominator)
        }
        ScalarOp::Div => {
            let divisor = b.numerator.as_const().filter(|&divisor| divisor > 0)?;
            (a.numerator * b.denominator, a.denominator * divisor)
        }
        ScalarOp::Add | ScalarOp::Sub | ScalarOp::Min | ScalarOp::Max => {
            let common = a.denominator.max(b.denominator);
            let (x, y) = (a.numerator * (common / a.denominator), b.numerator * (common / b.denominator));
            match op {
                ScalarOp::Add => (x + y, common),
                ScalarOp::Sub => (x - y, common),
                ScalarOp::Min => (x.minimum(y), common),
                _ => (x.maximum(y), common),
            }
        }
        _ => return None,
    };
    Fraction::new(numerator, denominator, a.is_exact.and(b.is_exact)).map(Known::Fraction)
}
