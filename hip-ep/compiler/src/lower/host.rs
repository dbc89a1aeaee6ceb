//! Folds primitives over small tensors whose elements the host knows, as numbers or as expressions of sizes.
//! This is what keeps shape arithmetic off the device.

use std::rc::Rc;

use hip_ep_ir::{DType, Expr, Op, Scalar, ScalarOp, TensorType};

use super::fraction::{self, Fraction};

const MOST_ELEMENTS: i64 = 64;
/// Longer expressions are left to the device, since arithmetic can double their length at each step.
const LONGEST: usize = 512;

#[derive(Clone, Debug)]
pub(super) enum Known {
    Int(Expr),
    Float(f64),
    Fraction(Fraction),
}

impl Known {
    pub fn as_scalar(&self) -> Option<Scalar> {
        match self {
            Self::Int(expr) => expr.as_const().map(Scalar::Int),
            Self::Float(value) => Some(Scalar::Float(*value)),
            Self::Fraction(_) => None,
        }
    }

    pub fn as_int(&self) -> Option<Expr> {
        if let Self::Int(expr) = self { Some(expr.clone()) } else { None }
    }
}

impl From<Scalar> for Known {
    fn from(scalar: Scalar) -> Self {
        match scalar {
            Scalar::Int(value) => Self::Int(value.into()),
            Scalar::Float(value) => Self::Float(value),
        }
    }
}

pub(super) fn is_small(ty: &TensorType) -> bool {
    ty.fixed_shape().is_some_and(|shape| {
        shape.iter().all(|&size| size >= 0) && shape.into_iter().fold(1, i64::saturating_mul) <= MOST_ELEMENTS
    })
}

pub(super) fn fold(op: &Op, operands: &[(TensorType, Rc<[Known]>)], result: &TensorType) -> Option<Vec<Known>> {
    let at = |operand: usize, index: &[Expr], coordinates: &[Expr]| {
        let (ty, elements) = &operands[operand];
        let index: Vec<Expr> = index.iter().map(|expr| expr.at(coordinates)).collect();
        elements.get(usize::try_from(Expr::offset(&index, &ty.shape).as_const()?).ok()?).cloned()
    };
    let count = result.count().as_const()? as usize;
    let element = |position: usize| {
        let mut coordinates = Expr::from(position as i64).unravel(&result.shape);
        match op {
            Op::Iota(expr) if is_symbolic(result.dtype) => Some(Known::Int(expr.at(&coordinates))),
            Op::Map(op) => {
                let arguments: Vec<&Known> =
                    operands.iter().map(|(_, all)| all.get(position)).collect::<Option<_>>()?;
                scalar(*op, &arguments, operands[0].0.dtype, result.dtype)
            }
            Op::Reshape | Op::Refine | Op::Materialize => operands[0].1.get(position).cloned(),
            Op::Transpose(_) | Op::View(_) => {
                at(0, &crate::analysis::source_coordinates(op, &coordinates, &result.shape, &operands[0].0.shape), &[])
            }
            Op::Join(pieces) => {
                let last = pieces.len() - 1;
                let chosen = pieces[..last].iter().position(|piece| !piece.condition.at(&coordinates).is(0));
                if let Some(chosen) = chosen {
                    pieces[chosen].condition.at(&coordinates).as_const()?;
                }
                let chosen = chosen.unwrap_or(last);
                at(chosen, &pieces[chosen].index, &coordinates)
            }
            Op::Gather { index, limits } => {
                for ((_, indices), limit) in operands[1..].iter().zip(limits) {
                    let (index, limit) = (indices[position].as_int()?.as_const()?, limit.as_const()?);
                    coordinates.push((-limit..limit).contains(&index).then(|| index.rem_euclid(limit))?.into());
                }
                at(0, index, &coordinates)
            }
            Op::Reduce { combine, .. } => {
                let run = operands[0].1.len() / count;
                let (first, rest) = operands[0].1[position * run..][..run].split_first()?;
                let step = |sum: Known, next| scalar(combine.op(), &[&sum, next], result.dtype, result.dtype);
                rest.iter().try_fold(first.clone(), step).filter(|_| !result.dtype.is_half())
            }
            _ => None,
        }
    };
    (0..count).map(element).collect()
}

/// Whether elements of this type may be expressions. Sizes are taken to fit 32 bits where a model says they do.
fn is_symbolic(dtype: DType) -> bool {
    matches!(dtype, DType::I64 | DType::I32 | DType::Bool)
}

fn scalar(op: ScalarOp, arguments: &[&Known], from: DType, to: DType) -> Option<Known> {
    let value = match (op, arguments) {
        _ if from == DType::U64 || to == DType::U64 => return None,
        (ScalarOp::Select, [Known::Int(condition), then, otherwise]) => match condition.as_const() {
            Some(condition) => (*if condition != 0 { then } else { otherwise }).clone(),
            None => Known::Int(condition.select(then.as_int()?, otherwise.as_int()?)),
        },
        _ if fraction::is_involved(op, arguments, to) => return fraction::apply(op, arguments, from, to),
        (ScalarOp::Cast, [Known::Int(a)]) if to == DType::Bool => Known::Int(a.differs(0)),
        (ScalarOp::Cast | ScalarOp::Narrow, [a]) => (*a).clone(),
        (_, [Known::Int(a), ..]) => Known::Int(integer(op, a, &arguments.last()?.as_int()?, from)?),
        (_, [Known::Float(a), ..]) => float(op, *a, arguments.last()?.as_scalar()?.to_f64())?,
        _ => return None,
    };
    match (value.as_scalar(), &value) {
        (Some(number), _) => Scalar::decode(to, &number.encode(to), 0).map(Known::from),
        (None, Known::Fraction(_)) => Some(value),
        (None, Known::Int(expr)) if is_symbolic(to) && expr.weight() <= LONGEST => Some(value),
        _ => None,
    }
}

fn integer(op: ScalarOp, a: &Expr, b: &Expr, dtype: DType) -> Option<Expr> {
    let sign = |x: &Expr| x.at_least(0) * 2 - 1;
    let truncated = || match (a.as_const(), b.as_const()) {
        (Some(a), Some(b)) => a.checked_div(b).map(Expr::from),
        _ => Some((a * sign(a)).div_floor(b * sign(b)) * sign(a) * sign(b)),
    };
    Some(match op {
        ScalarOp::Neg => -a,
        ScalarOp::Abs => a * sign(a),
        ScalarOp::Add => a + b,
        ScalarOp::Sub => a - b,
        ScalarOp::Mul => a * b,
        ScalarOp::Div => truncated()?,
        ScalarOp::Rem if a.is_non_negative() && b.is_non_negative() => a.modulo(b),
        ScalarOp::Rem => a - truncated()? * b,
        ScalarOp::Max => a.maximum(b),
        ScalarOp::Min => a.minimum(b),
        ScalarOp::Equal => a.equals(b),
        ScalarOp::Less => a.less_than(b),
        ScalarOp::LessOrEqual => b.at_least(a),
        ScalarOp::Not if dtype == DType::Bool => a.negated(),
        ScalarOp::And if dtype == DType::Bool => a.and(b),
        ScalarOp::Or if dtype == DType::Bool => a.or(b),
        ScalarOp::Xor if dtype == DType::Bool => a.differs(b),
        _ => return None,
    })
}

fn float(op: ScalarOp, a: f64, b: f64) -> Option<Known> {
    let truth = |holds: bool| Some(Known::Int(i64::from(holds).into()));
    Some(Known::Float(match op {
        ScalarOp::Equal => return truth(a == b),
        ScalarOp::Less => return truth(a < b),
        ScalarOp::LessOrEqual => return truth(a <= b),
        ScalarOp::Neg => -a,
        ScalarOp::Abs => a.abs(),
        ScalarOp::Floor => a.floor(),
        ScalarOp::Ceil => a.ceil(),
        ScalarOp::Round => a.round_ties_even(),
        ScalarOp::Sqrt => a.sqrt(),
        ScalarOp::Add => a + b,
        ScalarOp::Sub => a - b,
        ScalarOp::Mul => a * b,
        ScalarOp::Div => a / b,
        ScalarOp::Pow => a.powf(b),
        ScalarOp::Max if !(a.is_nan() || b.is_nan()) => a.max(b),
        ScalarOp::Min if !(a.is_nan() || b.is_nan()) => a.min(b),
        _ => return None,
    }))
}
