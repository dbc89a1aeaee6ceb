//! Sets of axes, which a model may give as data.

use hip_ep_ir::Expr;

use crate::lower::{Builder, Onnx, Result, ensure};

/// For each axis of a tensor, the condition that it is in the set. All are constants unless the axes are data.
pub struct AxisSet(pub Vec<Expr>);

/// `axis` counted from the front, checked to be one of `rank`.
pub fn wrap(b: &Builder, axis: &Expr, rank: usize) -> Expr {
    let rank = rank as i64;
    b.check((axis + rank).within(2 * rank), &format!("axis {{}} is out of range for {rank} dimensions"), &[axis]);
    axis.modulo(rank)
}

impl AxisSet {
    pub fn new(b: &Builder, axes: &[Expr], rank: usize) -> Self {
        let axes: Vec<Expr> = axes.iter().map(|axis| wrap(b, axis, rank)).collect();
        let member = |axis: i64| Expr::sum(axes.iter().map(|listed| listed.equals(axis))).differs(0);
        Self((0..rank as i64).map(member).collect())
    }

    /// Like [`AxisSet::new`], for operators whose result has a rank that depends on the number of axes.
    pub fn distinct(b: &Builder, axes: &[Expr], rank: usize) -> Self {
        let set = Self::new(b, axes, rank);
        b.check(Expr::sum(set.0.clone()).equals(axes.len() as i64), "an axis is listed twice", &[]);
        set
    }

    /// The members, if they do not depend on data.
    pub fn fixed(&self) -> Option<Vec<usize>> {
        let members: Vec<i64> = self.0.iter().map(Expr::as_const).collect::<Option<_>>()?;
        Some((0..members.len()).filter(|&axis| members[axis] != 0).collect())
    }

    /// For each axis, how many of those before it are not in the set.
    fn positions_outside(&self) -> Vec<Expr> {
        (0..self.0.len()).map(|axis| Expr::from(axis as i64) - Expr::sum(self.0[..axis].to_vec())).collect()
    }

    /// The `rank` sizes of `shape` that are not in the set.
    pub fn remove_from(&self, b: &Builder, shape: &[Expr], rank: usize) -> Vec<Expr> {
        let positions = self.positions_outside();
        let size = |wanted: i64| {
            let candidate = |axis: usize| self.0[axis].negated() * positions[axis].equals(wanted) * &shape[axis];
            b.dimension(Expr::sum((0..shape.len()).map(candidate)))
        };
        (0..rank as i64).map(size).collect()
    }

    /// `shape` with a size of 1 inserted at each axis of the set.
    pub fn insert_into(&self, b: &Builder, shape: &[Expr]) -> Vec<Expr> {
        let size = |(member, position): (&Expr, Expr)| b.dimension(member.select(1, Builder::pick(shape, &position)));
        self.0.iter().zip(self.positions_outside()).map(size).collect()
    }
}

/// `shape` seen as three sizes: those before `axis`, which data may choose, that one, and those after.
pub fn around(b: &Builder, shape: &[Expr], axis: &Expr) -> [Expr; 3] {
    let span = |within: &dyn Fn(Expr) -> Expr| {
        let sizes = (0..).zip(shape).map(|(at, size): (i64, _)| b.dimension(within(axis - at).select(size, 1)));
        b.dimension(Expr::product(&sizes.collect::<Vec<_>>()))
    };
    [span(&|ahead| ahead.at_least(1)), span(&|ahead| ahead.equals(0)), span(&|ahead| ahead.less_than(0))]
}

/// The attribute `axes`, each counted from the front and listed once.
pub fn listed(n: &Onnx<'_, '_>, rank: usize) -> Result<Option<Vec<usize>>> {
    let Some(axes) = n.ints("axes")?.filter(|axes| !axes.is_empty()) else { return Ok(None) };
    let axes: Vec<usize> = axes.into_iter().map(|axis| Onnx::wrap_axis(axis, rank)).collect::<Result<_>>()?;
    ensure!((0..axes.len()).all(|at| !axes[..at].contains(&axes[at])), "an axis is listed twice");
    Ok(Some(axes))
}
