//! Row scaling, which makes a least-squares solution independent of the problem's units.
//!
//! Each row is divided by the size that its terms would have if every field were as large as its scale and varied over
//! the local length `h`. A scaled residual then reads as a relative error in the fields. For residual `R` at one point:
//!
//! ```text
//! gain(v) = (sharpness / h)^order(v)
//! size    = Σᵥ |∂R/∂v| · scale(v) · gain(v)              over the state variables v
//! floor   = min_relative_size · mean(size)                over the constraint's points
//! scale   = √quadrature_weight · row_weight · constraint_weight / max(size, floor)
//! ```
//!
//! Patch assembly evaluates these functions on `f64`. Batch assembly traces them into device kernels.

use std::ops::{Div, Mul};

use raphson_dsl::pointwise::Value;
use raphson_dsl::{Constraint, MultiIndex, Point, StateVariable};

/// A number at one point: an `f64`, or a traced [`Value`].
pub(super) trait Scalar: Copy + From<f64> + Mul<Output = Self> + Div<Output = Self> {
    fn abs(self) -> Self;
    fn sqrt(self) -> Self;
}

macro_rules! impl_scalar {
    ($($type:ty),*) => {$(
        impl Scalar for $type {
            fn abs(self) -> Self {
                <$type>::abs(self)
            }

            fn sqrt(self) -> Self {
                <$type>::sqrt(self)
            }
        }
    )*};
}

impl_scalar!(f64, Value);

/// The parameters of the row scaling.
///
/// Models are trained and run with the defaults, and a model file does not record them. Changing a default therefore
/// changes the predictions of stored models.
#[derive(Clone, Copy)]
pub(super) struct RowScalingOptions {
    /// How many times a field is assumed to change by its scale over the local length. Default: 1.
    pub sharpness: f64,
    /// The lower bound on a row's size, relative to the mean over the points. It keeps a row whose Jacobian entries all
    /// vanish by chance from dominating. Default: 0.01.
    pub min_relative_size: f64,
    /// The weight of an equation of lower order than the others, such as `div(U) = 0`. Least squares would otherwise
    /// give up conservation of mass to reduce the other residuals. Default: 10.
    pub lower_order_weight: f64,
}

impl Default for RowScalingOptions {
    fn default() -> Self {
        Self { sharpness: 1.0, min_relative_size: 1e-2, lower_order_weight: 10.0 }
    }
}

impl RowScalingOptions {
    /// The size of the derivative `orders` of a field of unit scale, given the local length along each axis.
    pub fn compute_derivative_gain(&self, orders: MultiIndex, lengths: &Point) -> f64 {
        orders.steps().map(|axis| self.sharpness / lengths[axis]).product()
    }

    /// The lower bound on the size of a residual's rows, given the sum of the sizes at its `point_count` points.
    pub fn compute_size_floor<T: Scalar>(&self, size_sum: T, point_count: usize) -> T {
        size_sum * T::from(self.min_relative_size / point_count as f64)
    }

    /// The weight of each residual of `constraint`.
    pub fn compute_constraint_weights(&self, constraint: &Constraint) -> Vec<f64> {
        let mut residual_orders = vec![0; constraint.residuals.len()];
        if constraint.is_equations() {
            for entry in &constraint.jacobian {
                if let StateVariable::Jet { orders, .. } = constraint.variables[entry.variable] {
                    residual_orders[entry.residual] = residual_orders[entry.residual].max(orders.total());
                }
            }
        }
        let max_order = residual_orders.iter().copied().max().unwrap_or(0);
        residual_orders.into_iter().map(|order| if order < max_order { self.lower_order_weight } else { 1.0 }).collect()
    }
}

/// One term of a row's size. `variable_size` is in the units of the variable that `jacobian_entry` differentiates by.
pub(super) fn compute_term_size<T: Scalar>(jacobian_entry: T, variable_size: T) -> T {
    jacobian_entry.abs() * variable_size
}

/// The factor that multiplies a row. `size` includes the floor.
pub(super) fn compute_row_scale<T: Scalar>(size: T, quadrature_weight: T, row_weight: T, constraint_weight: f64) -> T {
    quadrature_weight.sqrt() * row_weight * T::from(constraint_weight) / size
}

#[cfg(test)]
mod tests {
    use candle_core::{DType, Device};

    use super::*;
    use crate::backend::{download, map, upload};
    use crate::problem::Problem;

    /// The scale of a row with one term, in the arithmetic of `T`.
    fn scale_example_row<T: Scalar>(jacobian_entry: T, max: fn(T, T) -> T) -> T {
        let options = RowScalingOptions::default();
        let gain = options.compute_derivative_gain(MultiIndex([2, 1, 0, 0]), &[0.5, 0.125, 0.0, 0.0]);
        let floor = options.compute_size_floor(T::from(400.0), 4);
        let size = max(compute_term_size(jacobian_entry, T::from(gain)), floor);
        compute_row_scale(size, T::from(0.25), T::from(3.0), 10.0)
    }

    /// Also pins the defaults that stored models depend on.
    #[test]
    fn scales_numbers_and_traced_values_by_the_same_formula() -> candle_core::Result<()> {
        // The gain is 32 and the floor is 1, which the last two rows are raised to.
        let jacobian_entries = [-2.0, 0.5, 1e-3, 0.0];
        let expected = [15.0 / 64.0, 15.0 / 16.0, 15.0, 15.0];
        assert_eq!(jacobian_entries.map(|entry| scale_example_row(entry, f64::max)), expected);

        let entries = upload(jacobian_entries.to_vec(), [1, 1, 4], DType::F64, &Device::Cpu)?;
        let traced = map([&entries], |[entries]| vec![scale_example_row(entries[0], Value::max)])?;
        assert_eq!(download(&traced)?, expected);
        Ok(())
    }

    #[test]
    fn weights_only_equations_of_lower_order() -> crate::error::Result<()> {
        let problem = Problem::parse(
            "domain x in [0, 1]; field u, v; u_xx + v = 0; v_x + u = 0; [u, v_x] = [0, 1] at x = 0; u = 1 at x = 1",
        )?;
        for constraint in &problem.program().constraints {
            let expected =
                if constraint.is_equations() { vec![1.0, 10.0] } else { vec![1.0; constraint.residuals.len()] };
            assert_eq!(RowScalingOptions::default().compute_constraint_weights(constraint), expected);
        }
        Ok(())
    }
}
