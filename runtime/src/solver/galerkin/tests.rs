//! The Galerkin solver against closed forms. Calling it directly rules out the fallback to least squares.

use std::f64::consts::PI;

use raphson_dsl::quasi_random;

use super::*;
use crate::monitor::NO_PROGRESS;
use crate::problem::{Pde, Problem};

const SQUARE: &str = "domain x in [0, 1], y in [0, 1]";
const CENTRED_SQUARE: &str = "domain x in [-1, 1], y in [-1, 1]";
const TOLERANCES: [f64; 3] = [1e-2, 1e-4, 1e-7];

fn solve_source(source: &str, tol: f64) -> Result<(Solution, Termination), Unsuitable> {
    let task = Problem::parse(source).unwrap().task();
    solve_galerkin(&task, task.checked_domain().unwrap(), tol, None, NO_PROGRESS)
}

/// Asserts that each tolerance is met, and that each component's true error is within three times the estimate.
#[track_caller]
fn assert_converges<const N: usize>(source: &str, tolerances: &[f64], reference: impl Fn(Point) -> [f64; N]) {
    for &tol in tolerances {
        let (solution, termination) = solve_source(source, tol).unwrap();
        assert_eq!(termination, Termination::Converged, "{solution:?}");
        let domain = solution.task.checked_domain().unwrap();
        let candidates = (1..3000).map(|index| domain.point_at(quasi_random(index)));
        let points: Vec<_> = candidates.filter(|&point| domain.in_regions(point)).collect();
        let values = solution.function.values(&points);
        assert_eq!(values.len(), N * points.len());
        for component in 0..N {
            let (mut squared_error, mut squared_norm) = (0.0, 0.0);
            for (&point, actual) in points.iter().zip(values.chunks(N)) {
                let expected = reference(point)[component];
                squared_error += (actual[component] - expected).powi(2);
                squared_norm += expected.powi(2);
            }
            let error = f64::sqrt(squared_error / squared_norm);
            assert!(error <= 3.0 * solution.error_estimate, "component {component}: {error:e} in {solution:?}");
        }
    }
}

#[test]
fn reentrant_corner() {
    let source = format!(
        "{CENTRED_SQUARE}; region ell: x > 0 or y > 0; field u; lap(u) = 0
        u = (x^2 + y^2)^(1/3)*cos(2/3*atan2(y - x, x + y)) on boundary"
    );
    // At 1e-9 the grading is so deep that neighbours' cuts differ by rounding.
    assert_converges(&source, &[1e-2, 1e-5, 1e-9], |[x, y, ..]| {
        [x.hypot(y).powf(2.0 / 3.0) * (2.0 / 3.0 * (y - x).atan2(x + y)).cos()]
    });
}

#[test]
fn reentrant_corner_between_slanted_edges() {
    let source = format!(
        "{CENTRED_SQUARE}; region wedge: x > -abs(y); field u; lap(u) = 0
        u = (x^2 + y^2)^(1/3)*cos(2/3*atan2(y, x)) on boundary"
    );
    assert_converges(&source, &TOLERANCES, |[x, y, ..]| [x.hypot(y).powf(2.0 / 3.0) * (2.0 / 3.0 * y.atan2(x)).cos()]);
}

#[test]
fn change_of_condition_along_an_edge() {
    let source = "domain x in [-1, 1], y in [0, 1]; field u; exact u = sqrt((sqrt(x^2 + y^2) + x)/2); lap(u) = 0
        u = exact at y = 1; u = exact at x = -1; u = exact at x = 1
        u = 0 at y = 0 where x < 0; u_y = 0 at y = 0 where x >= 0";
    assert_converges(source, &TOLERANCES, |[x, y, ..]| [((x.hypot(y) + x) / 2.0).sqrt()]);
}

#[test]
fn hole_far_smaller_than_the_box() {
    let source = format!(
        "{CENTRED_SQUARE}; region hole: (x - 0.3)^2 + (y - 0.1)^2 > 0.002^2; field u; lap(u) = 0
        u = log((x - 0.3)^2 + (y - 0.1)^2) on boundary"
    );
    assert_converges(&source, &[1e-2, 1e-5], |[x, y, ..]| [2.0 * (x - 0.3).hypot(y - 0.1).ln()]);
}

#[test]
fn materials_that_meet_at_a_split() {
    let source = format!(
        "{SQUARE}; split x = 0.4; field u; let k = if(x < 0.4, 1, 50); div(k*grad(u)) = -4*(x - 0.4)*cos(2*y)
        jump(u) = 0 at x = 0.4; jump(k*u_x) = 0 at x = 0.4; u = (x - 0.4)/k*cos(2*y) + 1 on boundary"
    );
    assert_converges(&source, &TOLERANCES, |[x, y, ..]| {
        [(x - 0.4) / if x < 0.4 { 1.0 } else { 50.0 } * (2.0 * y).cos() + 1.0]
    });
}

#[test]
fn periodic_axis_with_a_robin_condition() {
    let source = "domain x in [0, 2], y in [0, 1]; field u; exact u = exp(sin(pi*x))*cos(y); lap(u) - u^3 = exact
        periodic x; u = exact at y = 0; u_y + 2*u = exact at y = 1";
    assert_converges(source, &TOLERANCES, |[x, y, ..]| [(PI * x).sin().exp() * y.cos()]);
}

#[test]
fn flux_that_is_nonlinear_in_the_gradient() {
    // Scherk's minimal surface.
    let source = format!(
        "{CENTRED_SQUARE}; field u; div(grad(u)/sqrt(1 + u_x^2 + u_y^2)) = 0
        u = log(cos(1.2*y)/cos(1.2*x))/1.2 on boundary"
    );
    assert_converges(&source, &TOLERANCES, |[x, y, ..]| [((1.2 * y).cos() / (1.2 * x).cos()).ln() / 1.2]);
}

#[test]
fn outflow_layer_of_strong_convection() {
    let source = format!(
        "{SQUARE}; field u; exact u = (1 - exp((x - 1)/0.001))*sin(pi*y)
        u_x + 0.3*u_y - 0.001*lap(u) = exact; u = exact on boundary"
    );
    assert_converges(&source, &TOLERANCES, |[x, y, ..]| [(1.0 - ((x - 1.0) / 0.001).exp()) * (PI * y).sin()]);
}

#[test]
fn kovasznay_flow() {
    let source =
        "domain x in [-0.5, 1], y in [-0.5, 1.5]; field u, v, p; let l = 20 - sqrt(400 + 4*pi^2); let U = [u, v]
        dot(U, grad(U)) + grad(p) = lap(U)/40; div(U) = 0; p = 0 at x = 0, y = 0
        U = [1 - exp(l*x)*cos(2*pi*y), l/(2*pi)*exp(l*x)*sin(2*pi*y)] on boundary";
    let rate = 20.0 - (400.0 + 4.0 * PI * PI).sqrt();
    assert_converges(source, &TOLERANCES, |[x, y, ..]| {
        let (decay, angle) = ((rate * x).exp(), 2.0 * PI * y);
        [1.0 - decay * angle.cos(), rate / (2.0 * PI) * decay * angle.sin(), (1.0 - decay * decay) / 2.0]
    });
}

#[test]
fn elasticity_with_tractions_and_symmetry_planes() {
    // Lamé's solution around a circular hole.
    let source = "domain x in [0, 3], y in [0, 3]; region hole: x^2 + y^2 > 1; field u, v
        exact [u, v] = [x + 2*x/(x^2 + y^2), y + 2*y/(x^2 + y^2)]
        let d = u_x + v_y; let S = [[3*d + 2*u_x, u_y + v_x], [u_y + v_x, 3*d + 2*v_y]]; div(S) = 0
        [u, u_y + v_x] = 0 at x = 0; [v, u_y + v_x] = 0 at y = 0
        dot(S, normal) = exact on hole; dot(S, normal) = exact at x = 3; dot(S, normal) = exact at y = 3";
    assert_converges(source, &TOLERANCES, |[x, y, ..]| [x, y].map(|axis| axis * (1.0 + 2.0 / (x * x + y * y))));
}

#[test]
fn radiating_ball_that_touches_its_box() {
    let source = format!(
        "{CENTRED_SQUARE}, z in [-1, 1]; region ball: x^2 + y^2 + z^2 < 1; field u; exact u = exp(x)*cos(y) + z^3 + 2
        lap(u) - u^2 = exact; dn(u) + u^4 = exact on ball; guess u = 2"
    );
    assert_converges(&source, &[1e-2, 1e-4], |[x, y, z, _]| [x.exp() * y.cos() + z.powi(3) + 2.0]);
}

#[test]
fn chain_of_fields_that_couple_through_sources() {
    let mut source = format!("{SQUARE}; field c0, c1, c2, c3, c4, c5, c6, c7");
    for index in 0..8 {
        let (previous, next) = ((index + 7) % 8, (index + 1) % 8);
        source += &format!(
            "; exact c{index} = 2 + sin(x + {index}*y/3); c{index} = exact on boundary
            lap(c{index}) - c{index}^2 + 2*c{previous} + c{next} = exact"
        );
    }
    assert_converges::<8>(&source, &TOLERANCES, |[x, y, ..]| {
        std::array::from_fn(|index| 2.0 + (x + index as f64 * y / 3.0).sin())
    });
}

#[test]
fn declines_problems_that_are_not_well_posed_elliptic_ones() {
    let floating =
        solve_source(&format!("{SQUARE}; field u; (1 + u^2)*lap(u) = 0; dn(u) = 0 on boundary; guess u = x"), 1e-4);
    assert!(matches!(floating, Err(Unsuitable::Underdetermined | Unsuitable::NewtonFailed(_))), "{floating:?}");
    let wave = solve_source(&format!("{SQUARE}; field u; u_xx - 0.37*u_yy = 1; u = 0 on boundary"), 1e-4);
    assert!(matches!(wave, Err(Unsuitable::NotElliptic)), "{wave:?}");
}
