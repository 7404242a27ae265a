//! The value of `pde!(...)`: residuals and their Jacobian, for use in an external solver.

use nalgebra::{SMatrix, SVector};

pub(crate) type Evaluate<const C: usize, const P: usize, const J: usize, const E: usize> =
    fn(&[f64; C], &[f64; P], &SVector<f64, J>) -> (SVector<f64, E>, SMatrix<f64, E, J>);

/// `E` equations in `C` coordinates, `P` params and a jet of `J` derivatives.
///
/// ```
/// use raphson::nalgebra::{RowVector4, Vector4};
///
/// let burgers = raphson::pde!(u_t + u*u_x - g*u_xx = 0);
/// assert_eq!((burgers.coordinates, burgers.params), (["x", "t"], ["g"]));
/// assert_eq!(burgers.jet, ["u", "u_t", "u_x", "u_xx"]);
///
/// let jet = Vector4::new(2.0, 1.0, 3.0, 4.0);
/// assert_eq!(burgers.residual(&[0.0, 0.0], &[0.5], &jet)[0], 5.0);
/// assert_eq!(burgers.rows(&[0.0, 0.0], &[0.5], &jet), RowVector4::new(3.0, 1.0, 2.0, -0.5));
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Operator<const C: usize, const P: usize, const J: usize, const E: usize> {
    /// Those of `x`, `y`, `z` and `t` that the equations use, in that order.
    pub coordinates: [&'static str; C],
    /// In the order of their first use.
    pub params: [&'static str; P],
    /// The fields' derivatives that the equations use, field by field.
    pub jet: [&'static str; J],
    pub(crate) evaluate: Evaluate<C, P, J, E>,
}

impl<const C: usize, const P: usize, const J: usize, const E: usize> Operator<C, P, J, E> {
    /// Each equation's left side minus its right side.
    pub fn residual(&self, point: &[f64; C], params: &[f64; P], jet: &SVector<f64, J>) -> SVector<f64, E> {
        let (residual, _) = self.linearise(point, params, jet);
        residual
    }

    /// The Jacobian of the residuals with respect to the jet. A Newton step solves `rows*δ = -residual`.
    pub fn rows(&self, point: &[f64; C], params: &[f64; P], jet: &SVector<f64, J>) -> SMatrix<f64, E, J> {
        let (_, jacobian) = self.linearise(point, params, jet);
        jacobian
    }

    /// The residuals and the Jacobian, from one evaluation.
    #[inline]
    pub fn linearise(
        &self,
        point: &[f64; C],
        params: &[f64; P],
        jet: &SVector<f64, J>,
    ) -> (SVector<f64, E>, SMatrix<f64, E, J>) {
        (self.evaluate)(point, params, jet)
    }
}
