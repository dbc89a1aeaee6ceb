//! Tests of expressions.

use super::eval::{floor_div, floor_mod};
use super::*;

fn size(id: u32) -> Expr {
    Symbol { id, signed: false }.into()
}

fn parse(text: &str, extents: &[Expr]) -> Expr {
    Expr::parse(text, extents).unwrap()
}

#[test]
fn unravelling_an_offset_and_ravelling_it_again_cancels() {
    let shapes = [
        vec![2.into(), 3.into(), 5.into(), 7.into()],
        vec![size(0), size(1), 12.into(), 32.into()],
        vec![size(0), parse("div(s1 + 1, 2)", &[]), size(2) + 3, 64.into()],
    ];
    for shape in shapes {
        let flat = Expr::var(0, &Expr::product(&shape));
        assert_eq!(Expr::offset(&flat.unravel(&shape), &shape), flat, "{shape:?}");
        let coordinates = Expr::coordinates(&shape);
        assert_eq!(Expr::offset(&coordinates, &shape).unravel(&shape), coordinates, "{shape:?}");
    }
}

#[test]
fn a_vector_lane_leaves_divisions() {
    let extents = [size(0), 8.into()];
    assert_eq!(parse("div(8*i0 + i1, 32)", &extents).to_string(), "div(i0, 4)");
    assert_eq!(parse("mod(8*i0 + i1, 32)", &extents).to_string(), "i1 + 8*mod(i0, 4)");
    assert_eq!(parse("nonnegative(63 - 8*i0 - i1)", &extents).to_string(), "nonnegative(-i0 + 7)");
}

#[test]
fn strided_sizes_stay_flat() {
    assert_eq!(parse("div(div(s0 - 1, 2) + 1 - 1, 2) + 1", &[]).to_string(), "div(s0 + 3, 4)");
}

#[test]
fn broadcasting_is_a_set() {
    let (a, b) = (Expr::broadcast([size(1), size(0)]), Expr::broadcast([size(0), 1.into(), size(1)]));
    assert_eq!(Expr::broadcast([a.clone(), size(0)]), b);
    assert_eq!(Expr::broadcast([a, 5.into()]), 5.into());
}

#[test]
fn malformed_text_is_refused() {
    for text in ["", "1 +", "div(1)", "i0", "s", "(1", "1 2", "99999999999999999999", &"(".repeat(200)] {
        assert!(Expr::parse(text, &[]).is_err(), "{text}");
    }
}

struct Random(u64);

impl Random {
    fn below(&mut self, limit: i64) -> i64 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as i64 % limit
    }

    /// An expression, and its value computed without any simplification.
    fn expr(&mut self, leaves: &[(Expr, i64)], divisors: &[(Expr, i64)], depth: u32) -> (Expr, i64) {
        if depth == 0 {
            let constant = self.below(20) - 6;
            return leaves
                .get(self.below(leaves.len() as i64 + 2) as usize)
                .cloned()
                .unwrap_or((constant.into(), constant));
        }
        let ((a, x), (b, y)) = (self.expr(leaves, divisors, depth - 1), self.expr(leaves, divisors, depth - 1));
        let (d, z) = divisors[self.below(divisors.len() as i64) as usize].clone();
        match self.below(13) {
            0 => (a - b, x - y),
            1..=3 => ((a * d + b).recombined(), x * z + y),
            4 | 5 => (a.div_floor(d), floor_div(x, z)),
            6 | 7 => (a.modulo(d), floor_mod(x, z)),
            8 => (a.minimum(b), x.min(y)),
            9 => (a.maximum(b), x.max(y)),
            10 => (a.less_than(b), (x < y).into()),
            11 => (a.differs(b), (x != y).into()),
            _ => (a.at_least(b), (x >= y).into()),
        }
    }
}

#[test]
fn simplification_keeps_values_bounds_and_text() {
    let mut random = Random(1);
    for _ in 0..20_000 {
        let symbols = [random.below(5) + 1, random.below(5) + 1, random.below(21) - 10];
        let extents = [size(0), 4.into(), size(0) * size(1), size(1) + 2];
        let at: Vec<i64> = extents.iter().map(|extent| random.below(extent.eval(&symbols))).collect();
        let valued = |expr: Expr| (expr.clone(), expr.eval_at(&symbols, &at));
        let sizes = [size(0), size(1), Symbol { id: 2, signed: true }.into()];
        let leaves: Vec<_> = Expr::coordinates(&extents).into_iter().chain(sizes).map(valued).collect();
        let divisors = [2.into(), 3.into(), 4.into(), 8.into(), size(0), size(0) * 4, size(1) + 2].map(valued);

        let depth = 1 + random.below(3) as u32;
        let (expr, value) = random.expr(&leaves, &divisors, depth);
        assert_eq!(expr.eval_at(&symbols, &at), value, "{expr} with {symbols:?} at {at:?}");
        let (low, high) = expr.range();
        assert!((low..=high).contains(&value.into()), "{expr} is {value}, outside {low}..={high}");
        assert_eq!(parse(&expr.to_string(), &extents).eval_at(&symbols, &at), value, "{expr}");
    }
}

#[test]
fn a_huge_bound_proves_nothing() {
    let row = (size(0) * size(0)).minimum(1 << 60) * 128;
    assert_eq!(Expr::var(0, &(&row * size(1))).div_floor(row).eval_at(&[1, 3], &[300]), 2);
}
