//! Outputs, their gradients and extra columns, against closed forms.

use std::f64::consts::PI;

use raphson::{Error, Family, Pde, Points, Problem, Quantities, Solution, SolveOptions, TaskList, TrainOptions};

const TOL: f64 = 1e-6;

/// Every output's closed form, given the params in the order of their declaration.
type ClosedForms = fn(&[f64]) -> Vec<f64>;

/// Asserts each output to ten times the estimate, and each derivative to ten times the tolerance.
#[track_caller]
fn assert_closed_forms(solution: &Solution, closed_forms: ClosedForms) {
    let params = solution.task().params();
    let expected = closed_forms(params);
    assert_eq!(solution.outputs().len(), expected.len());
    assert!(solution.error_estimate() <= solution.tol());
    let measure_error = |actual: f64, expected: f64| {
        (actual - expected).abs() / if expected.abs() > 1e-9 { expected.abs() } else { 1.0 }
    };
    for (index, (name, actual)) in solution.outputs().into_iter().enumerate() {
        let error = measure_error(actual, expected[index]);
        assert!(error <= 10.0 * solution.error_estimate(), "{name} = {actual}, not {}: {solution:?}", expected[index]);
        for (param_index, param) in solution.task().problem().params().into_iter().enumerate() {
            let step = 1e-3 * params[param_index];
            let evaluate = |offset: f64| {
                let mut moved = params.to_vec();
                moved[param_index] += offset * step;
                closed_forms(&moved)[index]
            };
            let difference = |offset: f64| evaluate(offset) - evaluate(-offset);
            let expected = (45.0 * difference(1.0) - 9.0 * difference(2.0) + difference(3.0)) / (60.0 * step);
            let actual = solution.gradient(name, param).unwrap();
            let error = measure_error(actual, expected);
            assert!(error <= 10.0 * solution.tol(), "d({name})/d({param}) = {actual}, not {expected}");
        }
    }
}

#[track_caller]
fn assert_solves_to(source: &str, tol: f64, closed_forms: ClosedForms) {
    let options = SolveOptions { tol: Some(tol), gradient: true, ..SolveOptions::default() };
    assert_closed_forms(&raphson::solve_with(&Problem::parse(source).unwrap(), options).unwrap(), closed_forms);
}

#[track_caller]
fn assert_not_converged(source: &str, expected_message: &str) {
    let outcome = raphson::solve(&Problem::parse(source).unwrap());
    let Err(Error::NotConverged(best)) = outcome else { panic!("{outcome:?}") };
    assert!(best.shortfall().unwrap().contains(expected_message), "{best:?}");
}

raphson::pde! {
    struct Fin;
    domain x in [0, L];
    field T;
    param L = 1 in [0.9, 1.2];
    param m = 2 in [1.8, 2.5];
    T_xx = m^2*T;
    T = 1 at x = 0;
    T_x = 0 at x = L;
    output tip = T at x = L;
    output fixed = T at x = 0.5;
    output heat = -T_x at x = 0;
    output mean = integral(T)/integral(1);
    output drop = maximum(T) - minimum(T);
    output hot_length = integral(if(T > 0.6, 1, 0));
    output vanishing = T_x at x = L;
}

fn compute_fin_outputs(params: &[f64]) -> Vec<f64> {
    let &[length, m] = params else { panic!("{params:?}") };
    let tip = (m * length).cosh().recip();
    let heat = m * (m * length).tanh();
    let hot_length = length - (0.6 / tip).acosh() / m;
    vec![tip, (m * (length - 0.5)).cosh() * tip, heat, heat / (m * m * length), 1.0 - tip, hot_length, 0.0]
}

#[test]
fn outputs_follow_a_moving_end_at_any_tolerance() {
    for tol in [1e-3, TOL, 1e-10] {
        let options = SolveOptions { tol: Some(tol), gradient: true, ..SolveOptions::default() };
        assert_closed_forms(&raphson::solve_with(&Fin::default(), options).unwrap(), compute_fin_outputs);
    }
    let solution = raphson::solve(&Fin::default()).unwrap();
    assert!(solution.gradient("tip", "m").is_err() && solution.output("top").is_err());
}

#[test]
fn outputs_range_over_faces_lines_and_parts_of_a_plate() {
    let source = "domain x in [0, a], y in [0, b]; field u; param a = 2, b = 1, k = 3
        -k*lap(u) = sin(pi*x/a)*sin(pi*y/b); u = 0 on boundary
        output peak = maximum(u)
        output outflow = integral(-k*dn(u)) on boundary
        output line = integral(u) at x = 0.3
        output third = integral(u) where x < a/3
        output slope = maximum(u_x) at x = 0
        output steepest = minimum(dn(u)) on boundary
        output spread = integral((u - integral(u)/(a*b))^2)";
    assert_solves_to(source, TOL, |params| {
        let &[a, b, k] = params else { panic!("{params:?}") };
        let peak = (k * PI * PI * (a.powi(-2) + b.powi(-2))).recip();
        let line = peak * (0.3 * PI / a).sin() * 2.0 * b / PI;
        let spread = peak * peak * a * b * (0.25 - 16.0 / PI.powi(4));
        vec![peak, 4.0 * a * b / (PI * PI), line, peak * a * b / (PI * PI), peak * PI / a, -peak * PI / b, spread]
    });
}

/// The hole touches the cuts of the mesh, so it enters other elements as soon as it grows.
#[test]
fn outputs_follow_a_hole() {
    let source = "domain x in [0, 1], y in [0, 1]; field T; param R = 0.5, h = 4
        region rim: x^2 + y^2 < 1; region hole: x^2 + y^2 > R^2
        lap(T) = 0; T = 1 on rim; -dn(T) = h*T on hole; dn(T) = 0 on box
        output inflow = integral(dn(T)) on rim
        output moment = maximum(x*y*T) on hole
        output wall = R*T at x = 0.6*R, y = 0.8*R
        output area = integral(1)";
    assert_solves_to(source, 1e-5, |params| {
        let &[radius, h] = params else { panic!("{params:?}") };
        let flux = (1.0 / (h * radius) - radius.ln()).recip();
        vec![0.5 * PI * flux, 0.5 * radius * flux / h, flux / h, 0.25 * PI * (1.0 - radius * radius)]
    });
}

/// The gradient is infinite at the re-entrant corner, but the heat that enters must leave.
#[test]
fn flux_past_a_singular_corner_balances() {
    let source = "domain x in [0, 1], y in [0, 2]; field T; param w = 0.4, q = 3; region wet: y < 1 or x < w
        lap(T) = 0; -dn(T) = T on wet; dn(T) = q at y = 0; dn(T) = 0 on box where y > 0
        output heat = integral(-dn(T)) on wet
        output length = integral(1) on wet
        output bump = maximum(x - 9*(y - 1.37)^2) on wet
        output reach = maximum(x + y) on boundary";
    assert_solves_to(source, 1e-5, |params| vec![params[1], 2.0 - params[0], params[0], 2.0 + params[0]]);
}

#[test]
fn area_within_a_contour_of_the_solution() {
    let source = "domain x in [-1, 1], y in [-1, 1]; field u; param q = 4; exact u = q*(2 - x^2 - y^2)/4
        lap(u) = -q; u = exact on boundary
        output area = integral(if(u > 1.7, 1, 0))";
    assert_solves_to(source, TOL, |params| vec![PI * (2.0 - 6.8 / params[0])]);
}

#[test]
fn outputs_read_both_sides_of_a_moving_split() {
    let source = "domain x in [0, 1]; field T; param s = 0.5, c = 4; split x = s; let k = if(x > s, c, 1)
        diff(k*T_x, x) = 0; jump(k*T_x) = 0 at x = s; jump(T) = 0.1*k*T_x at x = s; T = 0 at x = 0; T = 1 at x = 1
        output flux = k*T_x at x = s
        output step = jump(T) at x = s";
    assert_solves_to(source, TOL, |params| {
        let flux = (params[0] + (1.0 - params[0]) / params[1] + 0.1).recip();
        vec![flux, 0.1 * flux]
    });
}

#[test]
fn gradients_pass_through_time_slabs() {
    let heat = "domain x in [0, L], t in [0, E]; field u; param L = 1, E = 0.4, k = 0.5
        u_t = k*u_xx; u = sin(pi*x/L) at t = 0; u = 0 on boundary
        output mean = integral(u)/integral(1) at t = 0.2
        output outflow = integral(-k*dn(u)) on boundary
        output rate = u_t at x = L/2";
    assert_solves_to(heat, TOL, |params| {
        let &[length, end, k] = params else { panic!("{params:?}") };
        let rate = -k * (PI / length).powi(2);
        vec![2.0 / PI * (0.2 * rate).exp(), 2.0 * k * PI / length * (end * rate).exp(), rate * (end * rate).exp()]
    });
    let nonlocal = "domain x in [0, L], t in [0, 1]; field u; param L = 0.8
        u_t = u_xx - u*integral(u); u = 1 at t = 0; u_x = 0 on boundary; output last = u at x = 0";
    assert_solves_to(nonlocal, TOL, |params| vec![1.0 / (1.0 + params[0])]);
    let backwards = "domain t in [0, 3]; field u; param r = 0.7; u_t = r*u; u = 1 at t = 3; output first = u";
    assert_solves_to(backwards, TOL, |params| vec![(-3.0 * params[0]).exp()]);
}

#[test]
fn gradient_of_a_pressure_and_of_an_unknown() {
    let flow = "domain x in [0, 1], y in [0, 1]; field u, v, p; param a = 1.5; let U = [u, v]
        dot(U, grad(U)) + grad(p) = lap(U); div(U) = 0; U = [a*x, -a*y] on boundary; p = a at x = 0, y = 0
        output force = integral(p) at x = 1";
    assert_solves_to(flow, TOL, |params| vec![params[0] - params[0].powi(2) * 2.0 / 3.0]);
    let string = "domain x in [0, L]; field u; unknown k = 8; param L = 1
        u_xx + k*u = 0; u = 0 on boundary; u_x = 1 at x = 0; output stiffness = k";
    assert_solves_to(string, TOL, |params| vec![(PI / params[0]).powi(2)]);
}

/// The Jacobian omits the motion of the switch, so the tangent problem does not give this gradient.
#[test]
fn gradient_through_a_switch_on_the_solution() {
    let source = "domain t in [0, 2]; field u; param a = 1.2
        u_t = a*if(u > 1, 2, 1)*u; u = 0.1 at t = 0; output last = u";
    assert_solves_to(source, 1e-4, |params| vec![0.01 * (4.0 * params[0]).exp()]);
}

#[test]
fn a_small_difference_meets_the_tolerance_at_its_own_size() {
    let source = "domain x in [0, 1], t in [0, 0.1]; field u
        u_t = u_xx; u = sin(pi*x) + 1e-5*sin(3*pi*x) at t = 0; u = 0 on boundary
        let ripple = u - exp(-pi^2*t)*sin(pi*x)
        method { tol = 1e-3 }";
    let problem = Problem::parse(source).unwrap();
    let quantities = Quantities::new(&problem, &["ripple", "u_t - u_xx"]).unwrap();
    let points = Points::new(&problem, [[0.5, 0.05]]).unwrap();
    let options = SolveOptions { quantities: Some(&quantities), points: Some(&points), ..SolveOptions::default() };
    let solution = raphson::solve_with(&problem, options).unwrap();
    let expected = -1e-5 * (-0.45 * PI * PI).exp();
    let error = quantities.at(&solution, &points).unwrap()[1][0] / expected - 1.0;
    assert!(error.abs() <= 10.0 * solution.error_estimate(), "{error:e}: {solution:?}");
}

#[test]
fn outputs_of_a_pulse_include_a_time_at_which_the_field_vanishes() {
    let source = "domain x in [0, 1], t in [0, 2]; field u; param s = 0.5
        u_t = u_xx - u + if(t < s, 1, 0); u = 0 at t = 0; u_x = 0 on boundary
        output mass = integral(u)
        output start = u at x = 0.3, t = 0";
    assert_solves_to(source, TOL, |params| vec![params[0].exp_m1() * (-2.0_f64).exp(), 0.0]);
}

#[test]
fn outputs_with_no_finite_value_do_not_converge() {
    let rod = "domain x in [0, 1]; field u; u_xx = -2; u = 0 on boundary\n";
    assert_not_converged(&format!("{rod}output a = integral(1/u)"), "the output `a`");
    assert_not_converged(&format!("{rod}output a = maximum(sqrt(u - 0.1))"), "not a finite number");
    let crack = "domain x in [-1, 1], y in [0, 1]; field u; lap(u) = -1; method { tol = 1e-2 }
        u = 0 at y = 0 where x < 0; dn(u) = 0 at y = 0 where x >= 0; dn(u) = 0 on box where y > 0
        output stress = maximum(abs(grad(u)))";
    assert_not_converged(crack, "the output `stress`");
}

#[test]
fn a_network_model_gives_outputs_and_gradients() {
    let method = "newton".parse().unwrap();
    let options = TrainOptions { method, steps: Some(0), ..TrainOptions::default() };
    let model = raphson::train_with(&Family::new(&Fin::default()), options).unwrap().model;
    let options = SolveOptions { tol: Some(TOL), gradient: true, ..SolveOptions::default() };
    assert_closed_forms(&model.solve_with(&Fin { L: 1.1, m: 2.2 }, options).unwrap(), compute_fin_outputs);
}

#[test]
fn a_sampled_task_depends_only_on_the_seed_and_its_index() {
    let list_params = |tasks: &TaskList, start: usize| -> Vec<Vec<f64>> {
        tasks.iter_range(start..usize::MAX).map(|task| task.params().to_vec()).collect()
    };
    let task = Fin::default().task();
    let all = list_params(&TaskList::sample(&task, 2000, 7, &[]).unwrap(), 0);
    assert_eq!(list_params(&TaskList::sample(&task, 50, 7, &[]).unwrap(), 13), all[13..50]);
    assert_ne!(list_params(&TaskList::sample(&task, 50, 8, &[]).unwrap(), 0), all[..50]);
    assert_eq!(list_params(&TaskList::sample(&task, 1, 7, &["L"]).unwrap(), 0), [[1.0, all[0][1]]]);
    let mean_length = all.iter().map(|params| params[0]).sum::<f64>() / 2000.0;
    assert!((mean_length - 1.05).abs() < 0.01 && all.iter().all(|params| (1.8..=2.5).contains(&params[1])));
}
