//! ETDRK4 steps of one size, on one grid.

use std::f64::consts::TAU;
use std::sync::Arc;

use nalgebra::Complex;
use raphson_dsl::StateVariable;
use realfft::{ComplexToReal, RealFftPlanner, RealToComplex};

use super::Spectrum;
use super::splitting::Splitting;
use crate::backend::Column;

pub(super) struct Stepper<'a> {
    splitting: &'a Splitting<'a>,
    time_step: f64,
    positions: Vec<f64>,
    forward_fft: Arc<dyn RealToComplex<f64>>,
    inverse_fft: Arc<dyn ComplexToReal<f64>>,
    explicit_variables: Vec<ExplicitVariable>,
    /// One per entry of a [`Spectrum`].
    coefficients: Vec<EtdCoefficients>,
}

/// A space derivative that the nonlinear part `N` reads.
struct ExplicitVariable {
    variable: StateVariable,
    component: usize,
    /// The derivative's Fourier symbol for each mode.
    symbols: Vec<Complex<f64>>,
}

/// The ETDRK4 coefficients of one mode, for `z = L·h`.
struct EtdCoefficients {
    /// `exp(z/2)`.
    half_propagator: Complex<f64>,
    /// The weight of `N` in a half step.
    half_weight: Complex<f64>,
    /// The weights of `N` in the full step: at its start, at each of the two midpoint stages, and at its end.
    start_weight: Complex<f64>,
    midpoint_weight: Complex<f64>,
    end_weight: Complex<f64>,
}

impl EtdCoefficients {
    fn new(z: Complex<f64>, time_step: f64) -> Self {
        let [phi_1, phi_2, phi_3] = compute_phi_functions(z).map(|phi| time_step * phi);
        let [half_phi_1, ..] = compute_phi_functions(z / 2.0);
        Self {
            half_propagator: (z / 2.0).exp(),
            half_weight: time_step / 2.0 * half_phi_1,
            start_weight: phi_1 - 3.0 * phi_2 + 4.0 * phi_3,
            midpoint_weight: 2.0 * phi_2 - 4.0 * phi_3,
            end_weight: 4.0 * phi_3 - phi_2,
        }
    }
}

/// `φ_k(z)`, the sum over `n` of `z^n/(n + k)!`, for `k` from 1 to 3.
fn compute_phi_functions(z: Complex<f64>) -> [Complex<f64>; 3] {
    /// The series ends with the denominator `21!`, which reaches double precision for `|z| < 1`.
    const MAX_FACTORIAL: i32 = 21;
    // The closed forms suffer from cancellation near zero.
    if z.norm() < 1.0 {
        let phi_3 = (4..=MAX_FACTORIAL).rev().fold(Complex::ONE, |sum, n| 1.0 + sum * z / f64::from(n)) / 6.0;
        let phi_2 = 0.5 + z * phi_3;
        return [1.0 + z * phi_2, phi_2, phi_3];
    }
    let phi_1 = (z.exp() - 1.0) / z;
    let phi_2 = (phi_1 - 1.0) / z;
    [phi_1, phi_2, (phi_2 - 0.5) / z]
}

impl<'a> Stepper<'a> {
    pub fn new(splitting: &'a Splitting<'a>, point_count: usize, time_step: f64) -> Self {
        let space = splitting.space;
        let mode_count = point_count / 2;
        let compute_symbol =
            |mode: usize, order: u8| Complex::new(0.0, TAU * mode as f64 / space.length).powu(order.into());

        let mut coefficients = Vec::new();
        for (component, time_derivative) in splitting.time_derivatives.iter().enumerate() {
            for mode in 0..mode_count {
                let terms = splitting.linear_terms.iter().filter(|term| term.component == component);
                let symbol: Complex<f64> =
                    terms.map(|term| compute_symbol(mode, term.space_order) * term.coefficient).sum();
                coefficients.push(EtdCoefficients::new(-time_step * symbol / time_derivative.coefficient, time_step));
            }
        }

        let mut explicit_variables = Vec::new();
        for &variable in splitting.variables() {
            let StateVariable::Jet { component, orders, .. } = variable else { continue };
            let is_linear_term = splitting.linear_terms.iter().any(|term| term.variable == variable);
            if orders.0[splitting.time.axis] == 0 && !is_linear_term {
                let symbols = (0..mode_count).map(|mode| compute_symbol(mode, orders.0[space.axis])).collect();
                explicit_variables.push(ExplicitVariable { variable, component, symbols });
            }
        }

        let compute_position = |index: usize| space.start + space.length * index as f64 / point_count as f64;
        let mut planner = RealFftPlanner::new();
        Self {
            splitting,
            time_step,
            positions: (0..point_count).map(compute_position).collect(),
            forward_fft: planner.plan_fft_forward(point_count),
            inverse_fft: planner.plan_fft_inverse(point_count),
            explicit_variables,
            coefficients,
        }
    }

    pub fn point_count(&self) -> usize {
        self.positions.len()
    }

    /// The Nyquist mode is omitted, because its odd derivatives are not representable on the grid.
    fn mode_count(&self) -> usize {
        self.point_count() / 2
    }

    /// Pads a coarser grid's `state` with zero modes.
    pub fn pad_spectrum(&self, state: &Spectrum) -> Spectrum {
        let mut padded = Spectrum::new();
        for modes in state.chunks(state.len() / self.splitting.component_count()) {
            padded.extend(modes);
            padded.resize(padded.len() + self.mode_count() - modes.len(), Complex::ZERO);
        }
        padded
    }

    pub fn compute_initial_state(&self) -> Spectrum {
        let splitting = self.splitting;
        let mut state = Spectrum::new();
        for condition in &splitting.initial_conditions {
            let get_state = |_| Column::Constant(0.0);
            let outputs =
                splitting.evaluate_constraint(condition.constraint, &self.positions, splitting.time.start, get_state);
            let residuals = self.get_output(&outputs, condition.residual_output);
            let jacobian_entries = self.get_output(&outputs, condition.jacobian_output);
            let quotients = residuals.iter().zip(jacobian_entries).map(|(residual, entry)| residual / entry).collect();
            self.append_modes(&mut state, quotients, -1.0);
        }
        state
    }

    /// Takes one step from the state `u` at `time`. The stages `a`, `b` and `c` are named as in Cox and Matthews.
    pub fn advance(&self, u: &Spectrum, time: f64) -> Spectrum {
        let midpoint = time + self.time_step / 2.0;
        let nonlinear_u = self.evaluate_nonlinear_part(u, time);
        let a = self.map_modes(|k, etd| etd.half_propagator * u[k] + etd.half_weight * nonlinear_u[k]);
        let nonlinear_a = self.evaluate_nonlinear_part(&a, midpoint);
        let b = self.map_modes(|k, etd| etd.half_propagator * u[k] + etd.half_weight * nonlinear_a[k]);
        let nonlinear_b = self.evaluate_nonlinear_part(&b, midpoint);
        let c = self
            .map_modes(|k, etd| etd.half_propagator * a[k] + etd.half_weight * (2.0 * nonlinear_b[k] - nonlinear_u[k]));
        let nonlinear_c = self.evaluate_nonlinear_part(&c, time + self.time_step);
        self.map_modes(|k, etd| {
            etd.half_propagator * etd.half_propagator * u[k]
                + etd.start_weight * nonlinear_u[k]
                + etd.midpoint_weight * (nonlinear_a[k] + nonlinear_b[k])
                + etd.end_weight * nonlinear_c[k]
        })
    }

    fn map_modes(&self, compute_mode: impl Fn(usize, &EtdCoefficients) -> Complex<f64>) -> Spectrum {
        self.coefficients.iter().enumerate().map(|(index, coefficients)| compute_mode(index, coefficients)).collect()
    }

    /// `N(state)`, evaluated on the grid and transformed back.
    fn evaluate_nonlinear_part(&self, state: &Spectrum, time: f64) -> Spectrum {
        let derivatives: Vec<_> =
            self.explicit_variables.iter().map(|explicit| self.evaluate_derivative(state, explicit)).collect();
        let get_state = |variable| {
            let index = self.explicit_variables.iter().position(|explicit| explicit.variable == variable);
            index.map_or(Column::Constant(0.0), |index| Column::PerPoint(&derivatives[index]))
        };
        let outputs = self.splitting.evaluate_equations(&self.positions, time, get_state);
        let mut spectrum = Spectrum::with_capacity(state.len());
        for time_derivative in &self.splitting.time_derivatives {
            let residuals = self.get_output(&outputs, time_derivative.equation).to_vec();
            self.append_modes(&mut spectrum, residuals, -1.0 / time_derivative.coefficient);
        }
        spectrum
    }

    /// The values of a space derivative of `state` on the grid.
    fn evaluate_derivative(&self, state: &Spectrum, explicit: &ExplicitVariable) -> Vec<f64> {
        let modes = state[explicit.component * self.mode_count()..].iter().zip(&explicit.symbols);
        let nyquist_mode = [Complex::ZERO];
        let mut modes: Vec<_> = modes.map(|(mode, symbol)| mode * symbol).chain(nyquist_mode).collect();
        modes[0].im = 0.0;
        let mut values = self.inverse_fft.make_output_vec();
        self.inverse_fft
            .process(&mut modes, &mut values)
            .expect("the buffer lengths match the FFT plan, and the first and last modes are real");
        values
    }

    /// Appends the Fourier coefficients of `factor` times the grid `values` to `spectrum`.
    fn append_modes(&self, spectrum: &mut Spectrum, mut values: Vec<f64>, factor: f64) {
        let mut modes = self.forward_fft.make_output_vec();
        self.forward_fft.process(&mut values, &mut modes).expect("the buffer lengths match the FFT plan");
        let scale = factor / self.point_count() as f64;
        spectrum.extend(modes[..self.mode_count()].iter().map(|mode| mode * scale));
    }

    /// One output of a constraint's kernel at all grid points.
    fn get_output<'o>(&self, outputs: &'o [f64], index: usize) -> &'o [f64] {
        &outputs[index * self.point_count()..][..self.point_count()]
    }
}
