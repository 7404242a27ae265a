//! Monotone coordinate transforms that stretch the regions where a solution has fine structure.

use serde::{Deserialize, Serialize};

use crate::backend::tanh_all;

/// The mean of `tanh((x - centre)/width)` over its steps, on the reference interval.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Warp {
    pub axis: usize,
    /// Each step's centre and width.
    pub steps: Vec<[f64; 2]>,
}

impl Warp {
    /// The width of a step divided by that of its interval. Above one, adjacent steps blend without oscillation.
    const OVERLAP: f64 = 1.5;

    /// A point this far below a jump is on its lower side.
    pub const JUMP_OFFSET: f64 = 1e-10;

    /// The width of a jump's step: small enough that `tanh` saturates within half of [`Self::JUMP_OFFSET`].
    const JUMP_WIDTH: f64 = 0.01 * Self::JUMP_OFFSET;

    /// -1 below `position` and 1 from there on, with zero derivatives on both sides.
    pub fn jump(axis: usize, position: f64) -> Self {
        Self::jump_centred(axis, position - 0.5 * Self::JUMP_OFFSET)
    }

    /// A [jump](Self::jump), given the centre of its step.
    pub fn jump_centred(axis: usize, centre: f64) -> Self {
        Self { axis, steps: vec![[centre, Self::JUMP_WIDTH]] }
    }

    /// Gives each interval between the sorted `breakpoints` an equal fraction of the warped coordinate's range.
    pub fn equalising(axis: usize, breakpoints: &[f64]) -> Self {
        let create_step = |ends: &[f64]| [0.5 * (ends[0] + ends[1]), Self::OVERLAP * (ends[1] - ends[0])];
        Self { axis, steps: breakpoints.windows(2).map(create_step).collect() }
    }

    /// The derivative of the given `order` at each position.
    pub(super) fn evaluate_derivative(&self, order: u8, positions: &[f64]) -> Vec<f64> {
        let polynomial = compute_tanh_derivative_polynomial(order);
        let mut sums = vec![0.0; positions.len()];
        for &[centre, width] in &self.steps {
            let factor = width.powi(-i32::from(order)) / self.steps.len() as f64;
            let arguments = positions.iter().map(|position| (position - centre) / width).collect();
            for (sum, tanh) in sums.iter_mut().zip(tanh_all(arguments)) {
                *sum += factor * polynomial.iter().rev().fold(0.0, |value, coefficient| value * tanh + coefficient);
            }
        }
        sums
    }
}

/// The coefficients, lowest power first, of the polynomial `P` for which that derivative of `tanh` is `P(tanh)`.
fn compute_tanh_derivative_polynomial(order: u8) -> Vec<f64> {
    let mut polynomial = vec![0.0, 1.0];
    for _ in 0..order {
        // Differentiating maps P to P'·(1 - tanh²).
        let derivative =
            |power: usize| polynomial.get(power + 1).map_or(0.0, |coefficient| (power + 1) as f64 * coefficient);
        let product = |power: usize| derivative(power) - power.checked_sub(2).map_or(0.0, derivative);
        polynomial = (0..=polynomial.len()).map(product).collect();
    }
    polynomial
}
