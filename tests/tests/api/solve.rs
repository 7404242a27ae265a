//! Solves with no training, against closed forms. Each also checks the true error against the estimate.

use std::f64::consts::PI;

use raphson::{Error, Problem, Solution, SolveOptions};
use raphson_equations::Burgers;
use raphson_tests::{assert_error_within_estimate, cole_hopf};

use crate::support::UNIT_INTERVAL;

#[track_caller]
pub fn solve_source(source: &str) -> Solution {
    raphson::solve(&Problem::parse(source).unwrap()).unwrap()
}

#[track_caller]
pub fn assert_solves_to(source: &str, bounds: &[[f64; 2]], reference: impl Fn(&[f64]) -> f64) {
    assert_error_within_estimate(&solve_source(source), bounds, |point| vec![reference(point)]);
}

#[track_caller]
pub fn assert_not_converged(source: &str, expected_reason: &str) -> Solution {
    match raphson::solve(&Problem::parse(source).unwrap()) {
        Err(Error::NotConverged(best)) if best.shortfall().is_some_and(|message| message.contains(expected_reason)) => {
            *best
        }
        other => panic!("expected `{expected_reason}`, got {other:?}"),
    }
}

fn sum_series(terms: std::ops::Range<u32>, term: impl Fn(f64) -> f64) -> f64 {
    terms.map(f64::from).map(term).sum()
}

#[test]
fn burgers_with_a_thin_front() {
    let solution = raphson::solve(&Burgers { g: 0.001 }).unwrap();
    assert_error_within_estimate(&solution, &[[-1.0, 1.0], UNIT_INTERVAL], |point| {
        vec![cole_hopf(0.001, point[0], point[1])]
    });
    assert!((solution.value("u", &[0.001, 0.8]).unwrap() - cole_hopf(0.001, 0.001, 0.8)).abs() < 1e-5);
    // With a wrong Jacobian, Newton's method often still converges, in more steps.
    assert!(solution.newton_steps() < 400, "{}", solution.newton_steps());
}

#[test]
fn kdv_soliton() {
    let source = "domain x in [-20, 20], t in [0, 4]; field u; u_t + 6*u*u_x + u_xxx = 0; u = sech(x/2)^2/2 at t = 0; periodic x";
    assert_solves_to(source, &[[-20.0, 20.0], [0.0, 4.0]], |point| 0.5 / ((point[0] - point[1]) / 2.0).cosh().powi(2));
}

#[test]
fn schrodinger_soliton() {
    let source = "domain x in [-20, 20], t in [0, 2]; complex field h; i*h_t + h_xx/2 + abs(h)^2*h = 0; h = sech(x) at t = 0; periodic x";
    assert_error_within_estimate(&solve_source(source), &[[-20.0, 20.0], [0.0, 2.0]], |point| {
        vec![(point[1] / 2.0).cos() / point[0].cosh(), (point[1] / 2.0).sin() / point[0].cosh()]
    });
}

#[test]
fn ordinary_differential_equations() {
    assert_solves_to(
        "domain t in [0, 100]; field y; y_tt + y = 0; y = 1 at t = 0; y_t = 0 at t = 0",
        &[[0.0, 100.0]],
        |point| point[0].cos(),
    );
    assert_solves_to("domain t in [0, 30]; field y; y_t = y*(1 - y); y = 1e-8 at t = 0", &[[0.0, 30.0]], |point| {
        1.0 / (1.0 + (1e8 - 1.0) * (-point[0]).exp())
    });
    assert_solves_to(
        "domain t in [0, 2]; field y; y_t = -1e6*(y - cos(t)) - sin(t); y = 1 at t = 0",
        &[[0.0, 2.0]],
        |point| point[0].cos(),
    );
    assert_solves_to("domain t in [0, 2]; field y; y_t = y; y = 1 at t = 2", &[[0.0, 2.0]], |point| {
        (point[0] - 2.0).exp()
    });
    assert_solves_to("domain t in [0, 2]; field y; y_t = if(t < 0.7, 1, -2); y = 0 at t = 0", &[[0.0, 2.0]], |point| {
        point[0].min(2.1 - 2.0 * point[0])
    });
}

#[test]
fn two_point_boundary_value_problems() {
    assert_solves_to(
        "domain x in [0, 1]; field u; 1e-4*u_xx + u_x = 0; u = 0 at x = 0; u = 1 at x = 1",
        &[UNIT_INTERVAL],
        |point| -(-1e4 * point[0]).exp_m1(),
    );
    assert_solves_to(
        "domain x in [0, 1]; field u; u_xx + 40000*u = 0; u = 0 at x = 0; u = 1 at x = 1",
        &[UNIT_INTERVAL],
        |point| (200.0 * point[0]).sin() / 200f64.sin(),
    );
    assert_solves_to(
        "domain x in [0, 1]; field w; w_xxxx = 24; w = 0 on boundary; w_x = 0 on boundary",
        &[UNIT_INTERVAL],
        |point| (point[0] * (1.0 - point[0])).powi(2),
    );
    assert_solves_to(
        "domain r in [0, 3]; field u; u_rr + 2*u_r/r + u^5 = 0; u = 1 at r = 0; u_r = 0 at r = 0",
        &[[0.0, 3.0]],
        |point| (1.0 + point[0] * point[0] / 3.0).powf(-0.5),
    );
    assert_solves_to(
        "domain x in [0, 1]; field u; diff(u^3*u_x, x) = 0; u = 1 at x = 0; u = 2 at x = 1",
        &[UNIT_INTERVAL],
        |point| (1.0 + 15.0 * point[0]).powf(0.25),
    );
}

#[test]
fn narrow_source_is_resolved() {
    let source = "domain x in [0, 1]; field u; -u_xx = 1 + 2000*sech(2000*(x - 0.37))^2/2; u = 0 on boundary";
    let ramp = |s: f64| (s.abs() + (-4000.0 * s.abs()).exp().ln_1p() / 2000.0) / 2.0;
    assert_solves_to(source, &[UNIT_INTERVAL], |point| {
        point[0] * (1.0 - point[0]) / 2.0 - ramp(point[0] - 0.37)
            + (1.0 - point[0]) * ramp(0.37)
            + point[0] * ramp(0.63)
    });
}

#[test]
fn thin_layer_in_a_coefficient_is_resolved() {
    let source = "domain x in [0, 1]; field u; diff((2 + tanh((x - 0.3)/1e-8))*u_x, x) = 0; u = x on boundary";
    assert_solves_to(source, &[UNIT_INTERVAL], |point| point[0].min(0.2 + point[0] / 3.0) / (0.2 + 1.0 / 3.0));
}

#[test]
fn extreme_units() {
    let source = "domain x in [0, 2e-6], t in [0, 1e-3]; field c; c_t = 1e-9*c_xx; c = 0 on boundary; c = 3e20*sin(pi*x/2e-6) at t = 0";
    assert_solves_to(source, &[[0.0, 2e-6], [0.0, 1e-3]], |point| {
        3e20 * (PI * point[0] / 2e-6).sin() * (-250.0 * PI * PI * point[1]).exp()
    });
}

#[test]
fn incompatible_initial_and_boundary_conditions() {
    let source = "domain x in [0, 1], t in [0, 0.2]; field u; u_t = u_xx; u = 0 on boundary; u = 1 at t = 0; method { tol = 1e-5 }";
    let mode =
        |k: f64, point: &[f64]| 4.0 / (k * PI) * (k * PI * point[0]).sin() * (-(k * PI).powi(2) * point[1]).exp();
    assert_solves_to(source, &[UNIT_INTERVAL, [0.0, 0.2]], |point| sum_series(0..400, |n| mode(2.0 * n + 1.0, point)));
}

#[test]
fn discontinuous_dirichlet_condition() {
    let source = "domain x in [0, 1], y in [0, 1]; field T; lap(T) = 0; T = 1 at y = 0; T = 0 on boundary where y > 0; method { tol = 1e-5 }";
    let mode = |k: f64, point: &[f64]| {
        4.0 / k * (k * point[0]).sin() * ((-k * point[1]).exp() - (k * (point[1] - 2.0)).exp()) / -(-2.0 * k).exp_m1()
    };
    assert_solves_to(source, &[UNIT_INTERVAL, UNIT_INTERVAL], |point| {
        sum_series(0..20_000, |n| mode((2.0 * n + 1.0) * PI, point))
    });
}

#[test]
fn curved_boundaries() {
    let disc = "domain x in [-1, 1], y in [-1, 1]; region rim: x^2 + y^2 < 1; field u\n";
    let square = [[-1.0, 1.0]; 2];
    assert_solves_to(&format!("{disc}lap(u) = 0; dn(u) + u = 4*(x^3 - 3*x*y^2) on rim"), &square, |point| {
        point[0].powi(3) - 3.0 * point[0] * point[1] * point[1]
    });
    assert_solves_to(&format!("{disc}lap(u) + 16/25*2*exp(u) = 0; u = 0 on rim"), &square, |point| {
        2.0 * (1.25 / (1.0 + (point[0] * point[0] + point[1] * point[1]) / 4.0)).ln()
    });
}

#[test]
fn small_hole_is_resolved() {
    let source =
        "domain x in [0, 1], y in [0, 1]; field u; let square = (x - 0.37)^2 + (y - 0.61)^2; region well: square > 1e-8
        lap(u) = 0; u = ln(square) on boundary; method { tol = 1e-4 }";
    assert_solves_to(source, &[UNIT_INTERVAL, UNIT_INTERVAL], |point| {
        ((point[0] - 0.37).powi(2) + (point[1] - 0.61).powi(2)).ln()
    });
}

#[test]
fn material_interface() {
    let source = "domain x in [0, 1]; split x = 0.3; field T; let k = if(x < 0.3, 1, 10)
        diff(k*T_x, x) = 0; jump([T, k*T_x]) = 0 at x = 0.3; T = 0 at x = 0; T = 0.37 at x = 1";
    assert_solves_to(source, &[UNIT_INTERVAL], |point| point[0].min(0.27 + point[0] / 10.0));
}

#[test]
fn three_dimensions() {
    let source = "domain x in [0, 1], y in [0, 1], z in [0, 1]; field u; exact u = exp(x*y)*cos(z); lap(u) - u^3 = exact; u = exact on boundary";
    assert_solves_to(source, &[UNIT_INTERVAL; 3], |point| (point[0] * point[1]).exp() * point[2].cos());
}

#[test]
fn channel_flow_with_a_vanishing_field() {
    let source = "domain x in [0, 2], y in [0, 1]; field u, v, p; let U = [u, v]
        dot(U, grad(U)) + grad(p) = 0.1*lap(U); div(U) = 0; U = [y*(1 - y), 0] on boundary; p = 0 at x = 0, y = 0";
    assert_error_within_estimate(&solve_source(source), &[[0.0, 2.0], UNIT_INTERVAL], |point| {
        vec![point[1] * (1.0 - point[1]), 0.0, -0.2 * point[0]]
    });
}

#[test]
fn integrals_and_unknowns() {
    assert_solves_to("domain x in [0, 2]; field p; p_x = -p; integral(p) = 1", &[[0.0, 2.0]], |point| {
        (-point[0]).exp() / -(-2f64).exp_m1()
    });
    let solution =
        solve_source("domain x in [0, 1]; field u; unknown k = 8; u_xx + k*u = 0; u = 0 on boundary; u_x = 1 at x = 0");
    assert_error_within_estimate(&solution, &[UNIT_INTERVAL], |point| vec![(PI * point[0]).sin() / PI]);
    let (_, eigenvalue) = solution.unknowns()[0];
    assert!((eigenvalue - PI * PI).abs() < 1e-6, "{eigenvalue}");
}

#[test]
fn unknown_rate_in_a_nonlocal_evolution_equation() {
    // The mean of the solution, which is its value at x = 0.5, is the logistic curve.
    let logistic = |t: f64| 1.0 / (1.0 + 99.0 * (-3.0 * t).exp());
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("x,t,u\n0.5,1,{}", logistic(1.0))).unwrap();
    let source = format!(
        "domain x in [0, 1], t in [0, 2]; field u; unknown r = 1; u_t = 0.1*u_xx + r*u*(1 - integral(u))
         u_x = 0 on boundary; u = 0.01*(1 + cos(pi*x)/2) at t = 0; observe u from {:?}",
        file.path()
    );
    let solution = solve_source(&source);
    let (_, rate) = solution.unknowns()[0];
    assert!((rate - 3.0).abs() < 1e-5, "{rate}");
    assert_error_within_estimate(&solution, &[UNIT_INTERVAL, [0.0, 2.0]], |point| {
        vec![logistic(point[1]) * (1.0 + (PI * point[0]).cos() * (-0.1 * PI * PI * point[1]).exp() / 2.0)]
    });
}

#[test]
fn wave_equation_in_two_dimensions() {
    let source = "domain x in [0, 1], y in [0, 1], t in [0, 2]; field u; u_tt = lap(u); u = 0 on boundary
        u = sin(pi*x)*sin(2*pi*y) at t = 0; u_t = 0 at t = 0";
    assert_solves_to(source, &[UNIT_INTERVAL, UNIT_INTERVAL, [0.0, 2.0]], |point| {
        (PI * point[0]).sin() * (2.0 * PI * point[1]).sin() * (5f64.sqrt() * PI * point[2]).cos()
    });
}

#[test]
fn tight_tolerances() {
    let options = SolveOptions { tol: Some(1e-11), ..SolveOptions::default() };
    let solution = raphson::solve_with(&Burgers { g: 0.1 }, options).unwrap();
    assert_error_within_estimate(&solution, &[[-1.0, 1.0], UNIT_INTERVAL], |point| {
        vec![cole_hopf(0.1, point[0], point[1])]
    });
}

#[test]
fn blow_up_is_located() {
    let best = assert_not_converged("domain t in [0, 2]; field y; y_t = y^2; y = 1 at t = 0", "t = 1");
    assert!((best.value("y", &[0.5]).unwrap() - 2.0).abs() < 1e-5 && best.value("y", &[1.5]).unwrap().is_nan());
}

#[test]
fn nonlinear_inflow_needs_a_boundary_condition() {
    let source = "domain x in [0, 1], t in [0, 1]; field u; u_t + u*u_x = 0; u = 1 + x at t = 0\n";
    assert_not_converged(&format!("{source}u = 2/(1 + t) at x = 1"), "flows into the domain at x = 0");
    assert_solves_to(&format!("{source}u = 1/(1 + t) at x = 0"), &[UNIT_INTERVAL, UNIT_INTERVAL], |point| {
        (1.0 + point[0]) / (1.0 + point[1])
    });
}

#[test]
fn problems_without_a_unique_solution_do_not_converge() {
    let declarations = "domain x in [0, 1]; field u\n";
    assert_not_converged(&format!("{declarations}u_xx = cos(pi*x); u_x = 0 on boundary"), "do not determine `u`");
    assert_not_converged(&format!("{declarations}u_xx = 0; u = 0 on boundary; u = 1 at x = 0"), "contradict");
    assert_not_converged(&format!("{declarations}u_xx = 1; u = 0 on boundary; u_x = 1 at x = 0"), "contradict");
    assert_not_converged(
        &format!("{declarations}u_x = 1; periodic x; u = 0 at x = 0; method {{ tol = 1e-3 }}"),
        "no solution",
    );
    assert_not_converged(&format!("{declarations}u_xx + 4*exp(u) = 0; u = 0 on boundary"), "solution");
    assert_not_converged(&format!("{declarations}u_xx = ln(x - 0.5); u = 0 on boundary"), "not finite at x = 0.");
}
