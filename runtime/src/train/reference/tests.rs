//! Tests of the Fourier solver against closed forms.

use std::f64::consts::PI;

use raphson_dsl::quasi_random;

use super::ReferenceSolution;
use crate::problem::{Pde, Problem};

/// Solves `statements` on a periodic domain.
fn compute_reference(statements: &str) -> ReferenceSolution {
    let problem = Problem::parse(&format!("domain x in [-1, 1], t in [0, 1]; periodic x; {statements}")).unwrap();
    ReferenceSolution::compute(&problem.task(), None).unwrap()
}

/// `exact` maps `x` and `t` to all components.
#[track_caller]
fn assert_fourier_solution_matches(statements: &str, exact: impl Fn(f64, f64) -> Vec<f64>) {
    let reference = compute_reference(statements);
    assert!(matches!(reference, ReferenceSolution::Fourier { .. }));
    let points: Vec<_> = (0..500).map(quasi_random).map(|[x, t, ..]| [2.0 * x - 1.0, t, 0.0, 0.0]).collect();
    let expected_values = points.iter().flat_map(|&[x, t, ..]| exact(x, t));
    let mut squared_error = 0.0;
    for (actual, expected) in reference.evaluate(&points).into_iter().zip(expected_values) {
        squared_error += (actual - expected).powi(2);
    }
    let error = (squared_error / points.len() as f64).sqrt();
    assert!(error < 2e-7, "the RMS error is {error:e}");
}

/// By the Cole-Hopf transform, `u` is the mean of `(x - y)/t` over the initial positions `y`, weighted by the exponential
/// of `exponent`. The integration variable is `z = (x - y)/sqrt(4·viscosity·t)`.
fn evaluate_cole_hopf(viscosity: f64, x: f64, t: f64) -> f64 {
    let exponent = |z: f64| -(PI * (x - (4.0 * viscosity * t).sqrt() * z)).cos() / (2.0 * PI * viscosity) - z * z;
    let nodes = || (-3000..=3000).map(|index| f64::from(index) / 100.0);
    let max_exponent = nodes().map(exponent).fold(f64::MIN, f64::max);
    let moment = |power| nodes().map(|z| z.powi(power) * (exponent(z) - max_exponent).exp()).sum::<f64>();
    (4.0 * viscosity / t).sqrt() * moment(1) / moment(0)
}

#[test]
fn burgers_matches_cole_hopf() {
    for viscosity in [0.05, 0.005, 0.001] {
        let statements = format!("field u; u_t + u*u_x = {viscosity}*u_xx; u = -sin(pi*x) at t = 0");
        assert_fourier_solution_matches(&statements, |x, t| vec![evaluate_cole_hopf(viscosity, x, t)]);
    }
}

#[test]
fn forced_dispersive_equation_matches_closed_form() {
    let statements = "field u; 2*u_t + u_xxx/10 = 2*cos(t); 3*u = 3*cos(pi*x) at t = 0";
    assert_fourier_solution_matches(statements, |x, t| vec![(PI * x + PI.powi(3) * t / 20.0).cos() + t.sin()]);
}

#[test]
fn coupled_system_matches_closed_form() {
    let statements = "field u, v; v_t = v_xx/10 + u; u_t = u_xx/10 - v; [u, v] = [sin(pi*x), 0] at t = 0";
    assert_fourier_solution_matches(statements, |x, t| {
        let amplitude = (PI * x).sin() * (-PI * PI * t / 10.0).exp();
        vec![amplitude * t.cos(), amplitude * t.sin()]
    });
}

#[test]
fn unsupported_problems_fall_back_to_the_adaptive_solver() {
    for statements in [
        "field u; u_t = (2 + sin(pi*x))*u_xx; u = sin(pi*x) at t = 0",
        "field u; u_tt = u_xx; u = sin(pi*x) at t = 0; u_t = 0 at t = 0",
    ] {
        assert!(matches!(compute_reference(statements), ReferenceSolution::Solved { .. }), "{statements}");
    }
}
