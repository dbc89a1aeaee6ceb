//! The distance between a tensor and its reference.

use hip_ep_ir::{DType, Scalar};

use crate::Element;

/// Sums over pairs of elements. Add them to stack tensors.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Distance {
    /// The L2 norm of the differences, over the pairs that are finite.
    pub l2: f64,
    /// The L2 norm of the reference, over the same pairs.
    pub reference_l2: f64,
    pub elements: usize,
    /// Pairs left out because either side is NaN or infinite.
    pub non_finite: usize,
    /// Those of them whose sides disagree.
    pub mismatched: usize,
}

impl Distance {
    /// Compares as many elements as both hold.
    pub fn between(element: Element, actual: &[u8], reference: &[u8]) -> Self {
        let mut distance = Self::default();
        let (mut differences, mut references) = (Norm::default(), Norm::default());
        let wide = |value: i64| if element == DType::U64.into() { i128::from(value as u64) } else { value.into() };
        for pair in (0..).map_while(|index| element.decode(actual, index).zip(element.decode(reference, index))) {
            distance.elements += 1;
            let (difference, size) = match pair {
                // Subtracted first, since a double cannot tell large neighbours apart.
                (Scalar::Int(a), Scalar::Int(b)) => ((wide(a) - wide(b)) as f64, wide(b) as f64),
                (Scalar::Float(a), Scalar::Float(b)) if a.is_finite() && b.is_finite() => (a - b, b),
                (a, b) => {
                    distance.non_finite += 1;
                    distance.mismatched += usize::from(a != b && !(a.to_f64().is_nan() && b.to_f64().is_nan()));
                    continue;
                }
            };
            differences.add(difference);
            references.add(size);
        }
        Self { l2: differences.value(), reference_l2: references.value(), ..distance }
    }

    /// The distance as a share of the reference's norm: infinite if only the reference is zero.
    pub fn relative_l2(&self) -> f64 {
        if self.l2 == 0.0 { 0.0 } else { self.l2 / self.reference_l2 }
    }

    pub fn is_within(&self, tolerance: f64) -> bool {
        self.mismatched == 0 && self.relative_l2() <= tolerance
    }
}

impl std::ops::AddAssign for Distance {
    fn add_assign(&mut self, other: Self) {
        self.l2 = self.l2.hypot(other.l2);
        self.reference_l2 = self.reference_l2.hypot(other.reference_l2);
        self.elements += other.elements;
        self.non_finite += other.non_finite;
        self.mismatched += other.mismatched;
    }
}

/// A sum of squares in units of its largest term, so that it neither overflows nor vanishes.
#[derive(Default)]
struct Norm {
    unit: f64,
    sum: f64,
}

impl Norm {
    fn add(&mut self, value: f64) {
        let value = value.abs();
        if value > self.unit {
            (self.sum, self.unit) = (1.0 + self.sum * (self.unit / value).powi(2), value);
        } else if value > 0.0 {
            self.sum += (value / self.unit).powi(2);
        }
    }

    fn value(&self) -> f64 {
        self.unit * self.sum.sqrt()
    }
}

/// The relative L2 that rounding in this type explains, over a whole model. Integers must be equal.
pub fn default_tolerance(element: Element) -> f64 {
    match element {
        Element::Plain(DType::F64) => 1e-9,
        Element::Plain(DType::F32) => 1e-4,
        Element::Plain(DType::F16) => 1e-2,
        Element::Plain(DType::BF16) | Element::Float8 { .. } => 5e-2,
        Element::Plain(_) => 0.0,
    }
}

/// A number as C's `%g` prints it.
pub fn format_g(value: f64) -> String {
    if !value.is_finite() {
        return value.to_string().to_lowercase();
    }
    let scientific = format!("{value:.5e}");
    let (digits, exponent) = scientific.split_once('e').expect("the format has an exponent");
    let exponent: i32 = exponent.parse().expect("an exponent is an integer");
    let trimmed = |text: &str| {
        if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.') } else { text }.to_owned()
    };
    if (-4..6).contains(&exponent) {
        trimmed(&format!("{value:.*}", (5 - exponent) as usize))
    } else {
        format!("{}e{exponent:+03}", trimmed(digits))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_print_as_in_c() {
        let values = [0.0, 100000.0, 999999.5, 1234567.0, 0.0001, 0.00001234, 2.5, 1.0 / 3.0, 1e100, f64::INFINITY];
        let texts = ["0", "100000", "1e+06", "1.23457e+06", "0.0001", "1.234e-05", "2.5", "0.333333", "1e+100", "inf"];
        assert_eq!(values.map(format_g), texts);
    }

    #[test]
    fn only_one_sided_non_finite_values_mismatch() {
        let bytes = |values: [f64; 6]| values.map(f64::to_le_bytes).concat();
        let actual = bytes([3e200, 4e200, f64::NAN, f64::INFINITY, f64::NAN, f64::INFINITY]);
        let reference = bytes([0.0, 8e200, f64::NAN, f64::INFINITY, 1.0, f64::NEG_INFINITY]);
        let distance = Distance::between(DType::F64.into(), &actual, &reference);
        assert_eq!((distance.elements, distance.non_finite, distance.mismatched), (6, 4, 2));
        assert!((distance.relative_l2() - 0.625).abs() < 1e-15 && !distance.is_within(1.0));
    }

    #[test]
    fn large_integers_differ_by_one() {
        let distance = Distance::between(DType::U64.into(), &(1_u64 << 63).to_le_bytes(), &i64::MAX.to_le_bytes());
        assert_eq!(distance.l2, 1.0);
    }
}
