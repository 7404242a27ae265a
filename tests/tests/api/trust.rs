//! Problems that invite a wrong answer with a small estimate, or a false diagnosis. `calibration` has seeded families of
//! them. These need a table, an independent integrator or a particular message.

use std::f64::consts::PI;
use std::fmt::Write;

use raphson::{Error, Pde, Problem, Solution};
use raphson_tests::assert_error_within_estimate;

use crate::solve::{assert_not_converged, assert_solves_to, solve_source};
use crate::support::UNIT_INTERVAL;

/// The classical Runge-Kutta method. Returns the state after each of `step_count` steps, the initial one first.
fn integrate<const N: usize>(
    rate: impl Fn(f64, [f64; N]) -> [f64; N],
    start: [f64; N],
    end: f64,
    step_count: usize,
) -> Vec<[f64; N]> {
    let step = end / step_count as f64;
    let mut states = vec![start];
    for index in 0..step_count {
        let state = states[index];
        let advance = |slope: [f64; N], fraction: f64| std::array::from_fn(|i| state[i] + fraction * step * slope[i]);
        // The rate may jump at the ends of a step, so it is read in the middle.
        let time = (index as f64 + 0.5) * step;
        let first = rate(time, state);
        let second = rate(time, advance(first, 0.5));
        let third = rate(time, advance(second, 0.5));
        let fourth = rate(time, advance(third, 1.0));
        states.push(advance(std::array::from_fn(|i| first[i] + 2.0 * (second[i] + third[i]) + fourth[i]), 1.0 / 6.0));
    }
    states
}

#[track_caller]
fn assert_value(solution: &Solution, field: &str, point: &[f64], expected: f64, tolerance: f64) {
    let actual = solution.value(field, point).unwrap();
    assert!((actual - expected).abs() < tolerance, "`{field}` at {point:?} is {actual}, expected {expected}");
}

fn write_table(directory: &tempfile::TempDir, header: &str, rows: impl Iterator<Item = [f64; 2]>) -> String {
    let mut text = format!("{header}\n");
    rows.for_each(|[argument, value]| writeln!(text, "{argument},{value}").unwrap());
    let path = directory.path().join("table.csv");
    std::fs::write(&path, text).unwrap();
    path.to_str().unwrap().to_owned()
}

#[test]
fn epidemic_with_a_latent_stage_has_its_second_wave() {
    let solution = solve_source(
        "domain t in [0, 600]; field S, E, I; let b = if(30 < t < 230, 0.02, 0.8)
        S_t = -b*S*I; E_t = b*S*I - E/3; I_t = E/3 - I/4; [S, E, I] = [1, 0, 1e-5] at t = 0",
    );
    let rate = |t: f64, [s, e, i]: [f64; 3]| {
        let infections = if (30.0..230.0).contains(&t) { 0.02 } else { 0.8 } * s * i;
        [-infections, infections - e / 3.0, e / 3.0 - i / 4.0]
    };
    let states = integrate(rate, [1.0, 0.0, 1e-5], 600.0, 30_000);
    assert!(states[11_500][2] < 1e-18 && states[30_000][0] < 0.1, "the infection must all but vanish, and return");
    for (index, [susceptible, ..]) in states.into_iter().enumerate().step_by(1000) {
        assert_value(&solution, "S", &[index as f64 / 50.0], susceptible, 1e-6);
    }
}

#[test]
fn field_regrows_through_an_integral_or_around_an_offset() {
    let source = "domain x in [0, 1], t in [0, 60]; field u; u_t = u_xx - u + if(t < 30, 0, 2)*integral(u); u = 1 at t = 0; u_x = 0 on boundary";
    assert_solves_to(source, &[UNIT_INTERVAL, [0.0, 60.0]], |point| ((point[1] - 30.0).abs() - 30.0).exp());
    let solution = solve_source("domain t in [0, 24]; field T; T_t = if(t < 12, -1, 1)*(T - 300); T = 301 at t = 0");
    assert_value(&solution, "T", &[24.0], 301.0, 10.0 * solution.error_estimate());
}

#[test]
fn field_regrows_through_a_boundary_condition() {
    let solution = solve_source(
        "domain x in [0, 1], t in [0, 8]; field u; u_t = u_xx; u = 1 at t = 0; u_x = 0 at x = 0
        u_x = if(t < 7, -1e3, 4*tanh(4))*u at x = 1; method { tol = 1e-4 }",
    );
    // The mode `cosh(4*x)` grows at the rate 16, and the others decay.
    let [earlier, later] = [7.9, 8.0].map(|t| solution.value("u", &[1.0, t]).unwrap());
    assert!(later > 0.05 && ((later / earlier).ln() - 1.6).abs() < 1e-3, "{earlier}, {later}");
}

#[test]
fn steady_source_that_a_threshold_switches_on_is_located() {
    let source = "domain x in [0, 1]; field T; T_xx = -if(T > 0.4, 3, 0); T = 0 at x = 0; T = 1 at x = 1";
    // The threshold is reached at `1 - d`, where the slopes on its two sides agree.
    let get_mismatch = |d: f64| 0.4 / (1.0 - d) - 0.6 / d - 1.5 * d;
    let d = (0..60).fold(0.8, |d, _| d - get_mismatch(d) * 1e-7 / (get_mismatch(d + 1e-7) - get_mismatch(d)));
    assert_solves_to(source, &[UNIT_INTERVAL], |point| {
        0.4 / (1.0 - d) * point[0] - 1.5 * (point[0] - 1.0 + d).max(0.0).powi(2)
    });
}

#[test]
fn switch_just_before_the_end_is_not_missed() {
    let solution = solve_source("domain t in [0, 2]; field u; u_t = 1.152*if(u > 1, 2, 1)*u; u = 0.1 at t = 0");
    assert_value(&solution, "u", &[2.0], (0.1 * 2.304f64.exp()).powi(2), 1e-7);
}

#[test]
fn pole_of_a_coefficient_on_the_axis_is_no_feature() {
    let source = "domain r in [0, 1]; field c; c_rr + 2*c_r/r = 9*c; c_r = 0 at r = 0; c = sinh(3) at r = 1";
    assert_solves_to(source, &[UNIT_INTERVAL], |point| (3.0 * point[0]).sinh() / point[0]);
    assert!(solve_source(source).newton_steps() < 10);
}

#[test]
fn field_that_rounds_to_an_equilibrium_does_not_converge() {
    let source = "domain t in [0, 130]; field u; u_t = if(t < 60, 1, -1)*u*(1 - u); u = 0.5 at t = 0";
    assert_not_converged(source, "small errors");
}

#[test]
fn spike_in_a_long_table_is_not_missed() {
    let directory = tempfile::tempdir().unwrap();
    let path = write_table(&directory, "t,rain", (0..=5000).map(|hour| [hour, i32::from(hour == 3217)].map(f64::from)));
    let source = "domain x in [0, 1], t in [0, 5000]; field h; input rain(t)
        h_t = h_xx/1e4 + rain*sin(pi*x); h = 0 at t = 0; h = 0 on boundary";
    let task = Problem::parse(source).unwrap().task().with_table("rain", path).unwrap();
    // A cardinal spline has the area of one row, and no first or second moment.
    let expected = (-PI * PI / 1e4 * (4000.0 - 3217.0)).exp();
    assert_value(&raphson::solve(&task).unwrap(), "h", &[0.5, 4000.0], expected, 1e-6);
}

#[test]
fn spike_in_a_table_of_a_field_is_not_missed() {
    let directory = tempfile::tempdir().unwrap();
    let capacity = |row: i32| [f64::from(row) / 1000.0 - 0.5, if row == 877 { 301.0 } else { 1.0 }];
    let path = write_table(&directory, "s,c", (0..=2000).map(capacity));
    let source = "domain t in [0, 1]; field u; input c(s); c(u)*u_t = 1; u = 0 at t = 0";
    let task = Problem::parse(source).unwrap().task().with_table("c", path).unwrap();
    // The spline dips below zero beside the spike, so the equation has no solution past it.
    assert!(matches!(raphson::solve(&task), Err(Error::NotConverged(_))));

    let bump = |row: i32| [f64::from(row) / 1000.0 - 0.5, 1.0 + 30.0 * (-(f64::from(row - 877) / 3.0).powi(2)).exp()];
    let task = task.with_table("c", write_table(&directory, "s,c", (0..=2000).map(bump))).unwrap();
    assert_value(&raphson::solve(&task).unwrap(), "u", &[1.0], 1.0 - 0.09 * PI.sqrt(), 1e-5);
}

#[test]
fn every_pulse_of_a_comb_is_counted() {
    let solution = solve_source("domain t in [0, 500*pi]; field u; u_t = if(sin(t)^2 < 1e-10, 1e5, 0); u = 0 at t = 0");
    assert_value(&solution, "u", &[500.0 * PI], 1000.0, 1e-3);
}

#[test]
fn flash_at_one_point_of_a_rod_at_rest_deposits_its_heat() {
    let solution = solve_source(
        "domain x in [0, 1], t in [0, 3]; field u; let w = 2e-3; method { tol = 1e-3 }
        u_t = u_xx + exp(-((x - 0.37)^2 + (t - 0.41)^2)/w^2)/w^2; u = 0 at t = 0; u_x = 0 on boundary",
    );
    assert_value(&solution, "u", &[0.9, 3.0], PI, 3e-3);
}

#[test]
fn narrow_weight_in_an_integral_is_resolved() {
    let source = "domain x in [0, 1], t in [0, 1]; field u; let w = 1e-4
        u_t = u_xx - integral(u/(1 + ((x - 0.3)/w)^2))/w
        u = 1 at t = 0; u_x = 0 on boundary";
    let rate = 7e3f64.atan() + 3e3f64.atan();
    assert_solves_to(source, &[UNIT_INTERVAL; 2], |point| (-rate * point[1]).exp());
}

#[test]
fn relay_oscillator_keeps_its_period() {
    let source = "domain t in [0, 20]; field u; u_tt = -sign(u); [u, u_t] = [0.5, 0] at t = 0";
    assert_solves_to(source, &[[0.0, 20.0]], |point| {
        let half_periods = (point[0] / 2.0).round();
        (PI * half_periods).cos() * (0.5 - 0.5 * (point[0] - 2.0 * half_periods).powi(2))
    });
}

#[test]
fn stiff_kinetics_over_eleven_decades_do_not_blow_up() {
    let solution = solve_source(
        "domain t in [0, 1e11]; field a, b, c; [a, b, c] = [1, 0, 0] at t = 0
        a_t = -0.04*a + 1e4*b*c; b_t = 0.04*a - 1e4*b*c - 3e7*b^2; c_t = 3e7*b^2",
    );
    // The reference value of Robertson's problem in the Bari test set.
    assert_value(&solution, "a", &[1e11], 2.083_340_149_7e-8, 1e-11);
}

#[test]
fn component_that_stays_zero_is_determined() {
    let source = "domain t in [0, 2]; field a, b, c; a_t = 90*b; b_t = -90*a; c_t = -c; [a, b, c] = [0, 1, 0] at t = 0";
    let exact = |point: &[f64]| vec![(90.0 * point[0]).sin(), (90.0 * point[0]).cos(), 0.0];
    assert_error_within_estimate(&solve_source(source), &[[0.0, 2.0]], exact);
}

#[test]
fn constant_field_beside_a_varying_one_converges() {
    let source = "domain x in [0, 1], t in [0, 1]; field u, T; u_t = u_xx*T/300; T_t = T_xx + u*T_x
        [u, T] = [0, 300] on boundary; [u, T] = [sin(pi*x), 300] at t = 0";
    let exact = |point: &[f64]| vec![(PI * point[0]).sin() * (-PI * PI * point[1]).exp(), 300.0];
    assert_error_within_estimate(&solve_source(source), &[UNIT_INTERVAL; 2], exact);
}

#[test]
fn nutrient_stays_positive_in_a_dead_core() {
    let solution =
        solve_source("domain x in [0, 1]; field c; c_xx = 200*c/(c + 1e-5); c = 1 at x = 0; c_x = 0 at x = 1");
    assert_value(&solution, "c", &[0.6], 0.0, 1e-6);
    // The first integral gives the distance at which the value is 0.5.
    let slope = |c: f64| (400.0 * (c - 1e-5 * (1.0 + c / 1e-5).ln())).sqrt();
    let distance: f64 = (0..10_000).map(|index| 5e-5 / slope(0.5 + 5e-5 * (f64::from(index) + 0.5))).sum();
    assert_value(&solution, "c", &[distance], 0.5, 1e-6);
}

#[test]
fn removable_singularity_is_crossed() {
    let source = "domain t in [0, 10]; field u; u_tt = -u*(sin(u)/u)*(u/sin(u)); [u, u_t] = [1, 0] at t = 0";
    assert_solves_to(source, &[[0.0, 10.0]], |point| point[0].cos());
}

#[test]
fn initial_value_stated_on_a_dynamic_boundary_is_kept() {
    let solution = solve_source(
        "domain x in [0, 1], t in [0, 8]; field c; c_t = c_xx; c_t = c_x at x = 0; c_x = 0 at x = 1
        c = 0 at t = 0; c = 1 at x = 0, t = 0; method { tol = 1e-4 }",
    );
    // The vessel and the wall have the same capacity.
    assert_value(&solution, "c", &[0.7, 8.0], 0.5, 1e-4);
}

#[test]
fn problems_with_no_solution_or_many_are_named() {
    let square = "domain x in [0, 1], y in [0, 1]";
    let strip = "domain x in [0, 1], t in [0, 1]";
    let cases = [
        ("domain t in [0, 1]; field u; u_tt + (14*pi)^2*u = 1; periodic t".to_owned(), "do not determine `u`"),
        (
            "domain x in [-1, 1]; field u; u_xx/100 = x*u_x; u = 1.5 + x/2 on boundary".to_owned(),
            "do not determine `u`",
        ),
        (
            format!("{square}; field u; lap(u) = cos(pi*x) + 0.001; dn(u) = 0 on boundary; integral(u) = 300"),
            "do not balance",
        ),
        (
            format!("{square}; region rim: x^2 + y^2 < 1; field c; c_x + (1 + c^2)*c_y = 0; c = y at x = 0"),
            "flows into",
        ),
        (
            format!(
                "{strip}; field a, b; a_t + a_x = 0; b_t = b_x; [a, b] = [x, x] at t = 0; a = 1 - t at x = 1; b = t at x = 0"
            ),
            "flows into",
        ),
    ];
    for (source, reason) in cases {
        assert_not_converged(&source, reason);
    }
}

#[test]
fn shock_is_right_or_fails_and_a_fan_is_solved() {
    let build_source = |left: f64, right: f64| {
        format!(
            "domain x in [-1, 1], t in [0, 0.5]; field u; u_t + u*u_x = 0; u = if(x < 0, {left}, {right}) at t = 0; u = {left} at x = -1; method {{ tol = 3e-2 }}"
        )
    };
    match raphson::solve(&Problem::parse(&build_source(1.5, 0.1)).unwrap()) {
        Ok(solution) => assert_value(&solution, "u", &[0.3, 0.5], 1.5, 0.1),
        Err(error) => assert!(matches!(error, Error::NotConverged(_)), "{error}"),
    }
    assert_value(&solve_source(&build_source(0.2, 1.0)), "u", &[0.3, 0.5], 0.6, 0.02);
}

#[test]
fn walls_of_a_gas_need_one_condition() {
    solve_source(
        "domain x in [0, 1], t in [0, 0.3]; field r, u, p; u = 0 on boundary
        r_t + diff(r*u, x) = 0; u_t + u*u_x + p_x/r = 0; p_t + u*p_x + 1.4*p*u_x = 0
        [r, u, p] = [1 + cos(pi*x)/10, 0, 1 + cos(pi*x)/10] at t = 0",
    );
}

#[test]
fn fit_reports_its_misfit_and_fails_in_a_local_minimum() {
    let directory = tempfile::tempdir().unwrap();
    let noise = |index: i32| if index % 2 == 0 { 0.01 } else { -0.01 };
    let rows = (1..=60).map(|index| [f64::from(index) / 20.0, (0.45 * f64::from(index)).sin() + noise(index)]);
    let path = write_table(&directory, "t,u", rows);
    let build_source = |guess: f64| {
        format!(
            "domain t in [0, 3]; field u; unknown w = {guess}; u_t = w*cos(w*t); u = 0 at t = 0; observe u from \"{path}\""
        )
    };
    let solution = solve_source(&build_source(8.8));
    assert!((solution.unknowns()[0].1 - 9.0).abs() < 1e-3 && (solution.rms_misfit().unwrap() - 0.01).abs() < 1e-4);
    assert_not_converged(&build_source(4.0), "misfit");
}

#[test]
fn system_that_cannot_fit_is_refused_before_any_work() {
    let names: Vec<_> = (0..1000).map(|index| format!("u{index}")).collect();
    let mut source = format!("domain x in [0, 1], t in [0, 1]; field {}\n", names.join(", "));
    for name in &names {
        writeln!(source, "{name}_t = {name}_xx + u0; {name} = 0 on boundary; {name} = x*(1 - x) at t = 0").unwrap();
    }
    assert_eq!(assert_not_converged(&source, "memory limit").newton_steps(), 0);
}
