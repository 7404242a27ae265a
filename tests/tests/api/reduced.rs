//! Reduced models against closed forms: on fresh tasks, on the corners of the ranges, and outside them.

use std::f64::consts::PI;

use raphson::{BatchOptions, Family, Method, Model, Pde, Points, Problem, SolveOptions, Task, TrainOptions};
use raphson_tests::sample_points;

use crate::support::assert_error_contains;

/// A fin whose length is a param. Its solution is `q*cosh(m*(L - x))/(m*sinh(m*L))`.
const FIN: &str = "domain x in [0, L]; field T; param L = 1 in [0.5, 2]; param m = 1 in [1, 3]; param q = 1 in [1, 2]
    T_xx = m^2*T; -T_x = q at x = 0; T_x = 0 at x = L
    output tip = T at x = L; output loss = integral(T^2)";
const FIN_RANGES: [[f64; 2]; 3] = [[0.5, 2.0], [1.0, 3.0], [1.0, 2.0]];

fn compute_fin_temperature(params: &[f64], x: f64) -> f64 {
    let &[length, m, q] = params else { panic!("the fin has three params") };
    q * (m * (length - x)).cosh() / (m * (m * length).sinh())
}

fn compute_fin_outputs(params: &[f64]) -> [f64; 2] {
    let &[length, m, _] = params else { panic!("the fin has three params") };
    let tip = compute_fin_temperature(params, length);
    [tip, tip * tip * (length / 2.0 + (2.0 * m * length).sinh() / (4.0 * m))]
}

fn train_reduced(problem: &Problem) -> Model {
    let training = raphson::train(problem).unwrap();
    assert_eq!(training.model.method(), Method::Reduced);
    assert!(training.worst_validation_error <= 1e-5, "{:e}", training.worst_validation_error);
    Model::from_bytes(&training.model.to_bytes(), problem).unwrap()
}

/// Every corner of `ranges`, and then `count` tasks inside.
fn list_tasks(ranges: &[[f64; 2]], count: usize) -> Vec<Vec<f64>> {
    let get_corner =
        |index: usize| ranges.iter().enumerate().map(|(param, range)| range[(index >> param) & 1]).collect();
    let get_inner = |index: usize| {
        let fractions = [13.0_f64, 17.0, 19.0].map(|prime| (prime.sqrt() * (index + 1) as f64).fract());
        ranges.iter().zip(fractions).map(|([low, high], fraction)| low + (high - low) * fraction).collect()
    };
    (0..1 << ranges.len()).map(get_corner).chain((0..count).map(get_inner)).collect()
}

fn build_task(problem: &Problem, params: &[f64]) -> Task {
    problem
        .params()
        .into_iter()
        .zip(params)
        .fold(problem.task(), |task, (name, &value)| task.with(name, value).unwrap())
}

/// The L2 norm of the error over that of `expected` less its mean. Values outside a task's domain are NaN.
fn compute_error_over_variation(actual: &[f64], expected: &[f64]) -> f64 {
    let pairs: Vec<_> = actual.iter().zip(expected).filter(|(actual, _)| !actual.is_nan()).collect();
    assert!(2 * pairs.len() > actual.len(), "most points lie in the domain");
    let mean = pairs.iter().map(|&(_, expected)| expected).sum::<f64>() / pairs.len() as f64;
    let error: f64 = pairs.iter().map(|&(actual, expected)| (actual - expected).powi(2)).sum();
    (error / pairs.iter().map(|&(_, expected)| (expected - mean).powi(2)).sum::<f64>()).sqrt()
}

/// Asserts that the model answers nearly all tasks itself, and that no error is far above its estimate.
#[track_caller]
fn assert_learns(
    text: &str,
    ranges: &[[f64; 2]],
    bounds: &[[f64; 2]],
    solution: impl Fn(&[f64], &[f64]) -> f64,
) -> Model {
    let problem = Problem::parse(text).unwrap();
    let model = train_reduced(&problem);
    let points = sample_points(&problem, bounds, 400);
    let tasks = list_tasks(ranges, 200);
    let mut solver =
        model.batch_solver(&problem, BatchOptions { points: Some(&points), ..BatchOptions::default() }).unwrap();
    let batch = solver.solve(&tasks.concat()).unwrap();
    assert!(batch.fallback_count <= 4 && batch.failures.is_empty(), "{} were declined", batch.fallback_count);
    for (index, params) in tasks.iter().enumerate() {
        let expected: Vec<_> = points.iter().map(|point| solution(params, point)).collect();
        let error = compute_error_over_variation(batch.get_values(index), &expected);
        let estimate = batch.error_estimates[index];
        assert!(
            error <= 5.0 * estimate.max(1e-12) && estimate <= 1e-5,
            "{params:?}: error {error:e}, estimate {estimate:e}"
        );
    }
    model
}

#[test]
fn learns_a_split_and_a_bound_that_move() {
    let text = "domain x in [0, L]; split x = s; field T; param L = 1.5 in [1, 2]; param s = 0.5 in [0.2, 0.8]
        param k = 2 in [1, 20]; let c = if(x < s, 1, k)
        diff(c*T_x, x) = -1; jump(T) = 0 at x = s; jump(c*T_x) = 0 at x = s; T = 300 at x = 0; T_x = 0 at x = L";
    let solution = |params: &[f64], point: &[f64]| {
        let &[length, split, k] = params else { panic!("there are three params") };
        let integrate_flux = |x: f64| length * x - x * x / 2.0;
        300.0 + integrate_flux(point[0].min(split)) + (integrate_flux(point[0].max(split)) - integrate_flux(split)) / k
    };
    let model = assert_learns(text, &[[1.0, 2.0], [0.2, 0.8], [1.0, 20.0]], &[[0.0, 1.5]], solution);

    let params = [1.9, 0.3, 7.0];
    let answer = model.solve(&build_task(&Problem::parse(text).unwrap(), &params)).unwrap();
    for x in [0.0, 0.29, 0.31, 1.9] {
        assert!((answer.value("T", &[x]).unwrap() - solution(&params, &[x])).abs() < 1e-5, "x = {x}");
    }
}

#[test]
fn learns_a_hole_that_moves() {
    let text = "domain x in [0, 2], y in [0, 1]; field u; param R = 0.2 in [0.15, 0.25]; param c = 1 in [0.8, 1.2]
        region hole: (x - c)^2 + (y - 0.5)^2 > R^2; exact u = ln(((x - c)^2 + (y - 0.5)^2)/R^2)
        lap(u) - u^2 = exact; u = exact on box; dn(u) - u = -2/R on hole";
    assert_learns(text, &[[0.15, 0.25], [0.8, 1.2]], &[[0.0, 2.0], [0.0, 1.0]], |params, point| {
        (((point[0] - params[1]).powi(2) + (point[1] - 0.5).powi(2)) / params[0].powi(2)).ln()
    });
}

#[test]
fn learns_a_travelling_front() {
    let text = "domain x in [-1, 2], t in [0, 1]; field u; param c = 0.5 in [0, 1]; param g = 0.1 in [0.08, 0.2]
        exact u = c - tanh((x - c*t)/(2*g)); u_t + u*u_x = g*u_xx; u = exact at t = 0; u = exact on boundary";
    assert_learns(text, &[[0.0, 1.0], [0.08, 0.2]], &[[-1.0, 2.0], [0.0, 1.0]], |params, point| {
        params[0] - ((point[0] - params[0] * point[1]) / (2.0 * params[1])).tanh()
    });
}

#[test]
fn learns_an_integral_on_a_periodic_domain() {
    let text = "domain x in [0, 2], t in [0, 1]; field u; param r = 1 in [0.2, 1]
        u_t = 0.1*u_xx - r*u*integral(u); u = 1 + cos(pi*x)/2 at t = 0; periodic x";
    assert_learns(text, &[[0.2, 1.0]], &[[0.0, 2.0], [0.0, 1.0]], |params, point| {
        (1.0 + (-0.1 * PI * PI * point[1]).exp() * (PI * point[0]).cos() / 2.0) / (1.0 + 2.0 * params[0] * point[1])
    });
}

#[test]
fn learns_an_unknown() {
    let text = "domain x in [0, L]; field u; param L = 1 in [1, 1.2]; unknown k = 8
        u_xx + k*x = 0; u = 0 on boundary; u_x = 1 at x = 0";
    let model = assert_learns(text, &[[1.0, 1.2]], &[[0.0, 1.0]], |params, point| {
        point[0] - point[0].powi(3) / params[0].powi(2)
    });
    let solution = model.solve(&build_task(&Problem::parse(text).unwrap(), &[1.13])).unwrap();
    let [(_, k)] = solution.unknowns()[..] else { panic!("there is one unknown") };
    assert!((k * 1.13_f64.powi(2) / 6.0 - 1.0).abs() <= solution.error_estimate().max(1e-12), "{k}");
}

#[test]
fn outputs_and_gradients_agree_with_closed_forms() {
    let problem = Problem::parse(FIN).unwrap();
    let model = train_reduced(&problem);
    let mut tasks = list_tasks(&FIN_RANGES, 200);
    tasks.push(vec![3.0, 0.5, 1.0]);
    let mut solver = model.batch_solver(&problem, BatchOptions { gradient: true, ..BatchOptions::default() }).unwrap();
    let batch = solver.solve(&tasks.concat()).unwrap();
    assert!(
        (1..=5).contains(&batch.fallback_count) && batch.failures.is_empty(),
        "{} were declined",
        batch.fallback_count
    );
    for (index, params) in tasks.iter().enumerate() {
        for (output, expected) in compute_fin_outputs(params).into_iter().enumerate() {
            let error = (batch.get_outputs(index)[output] / expected - 1.0).abs();
            assert!(error <= 5.0 * batch.error_estimates[index].max(1e-12), "{params:?}, output {output}: {error:e}");
            for param in 0..3 {
                let evaluate_at = |shift: f64| {
                    let mut shifted = params.clone();
                    shifted[param] += shift;
                    compute_fin_outputs(&shifted)[output]
                };
                let derivative = (evaluate_at(1e-5) - evaluate_at(-1e-5)) / 2e-5;
                let error = (batch.get_gradients(index)[3 * output + param] - derivative).abs();
                // Ten times the tolerance, relative to at least a thousandth of the output.
                let max_error = 1e-4 * derivative.abs().max(1e-3 * expected);
                assert!(error <= max_error, "{params:?}, output {output}, param {param}: {error:e}");
            }
        }
    }

    // A task's result does not depend on the other tasks of its batch.
    let solution = model
        .solve_with(&build_task(&problem, &tasks[11]), SolveOptions { gradient: true, ..SolveOptions::default() })
        .unwrap();
    assert_eq!(solution.gradients(), batch.get_gradients(11));

    // An output that was not trained comes from the full solve.
    let changed = Problem::parse(&FIN.replace("tip = T at x = L", "tip = 2*T at x = L")).unwrap();
    let solution = Model::from_bytes(&model.to_bytes(), &changed).unwrap().solve(&changed).unwrap();
    assert!((solution.output("tip").unwrap() / compute_fin_temperature(&[1.0; 3], 1.0) - 2.0).abs() < 1e-4);
}

#[test]
fn full_solve_takes_over_where_the_model_does_not_hold() {
    // No training task is likely to fall into the window, where the source gains a term that the modes lack.
    let text = "domain x in [0, 1]; field u; param k = 2 in [1, 4]; param a = 1; input f(x) = 1
        -u_xx = a*k*f + if(2.5 < k < 2.5000001, 9*pi^2*sin(3*pi*x), 0); u = 0 on boundary";
    let problem = Problem::parse(text).unwrap();
    let model = train_reduced(&problem);
    let points = Points::new(&problem, [[0.5]]).unwrap();
    let options = BatchOptions { points: Some(&points), ..BatchOptions::default() };
    for (task, options, expected, expected_fallback_count) in [
        (build_task(&problem, &[3.0, 1.0]), options, 0.375, 0),
        (build_task(&problem, &[8.0, 1.0]), options, 1.0, 1),
        (build_task(&problem, &[3.0, 2.0]), options, 0.75, 1),
        (build_task(&problem, &[2.50000005, 1.0]), options, 0.3125 - 1.0, 1),
        (problem.task().with_text("f", "12*x^2").unwrap(), options, 0.875, 1),
    ] {
        let mut solver = model.batch_solver(&task, options).unwrap();
        let batch = solver.solve(task.params()).unwrap();
        assert!((batch.values[0] - expected).abs() < 1e-5 && batch.converged[0], "{task:?}: {batch:?}");
        assert_eq!(batch.fallback_count, expected_fallback_count, "{task:?}");
        assert!((model.solve(&task).unwrap().value("u", &[0.5]).unwrap() - expected).abs() < 1e-5, "{task:?}");
    }
    assert_error_contains(model.batch_solver(&problem, options).unwrap().solve(&[1.0; 3]), "2 params");
}

#[test]
fn default_method_is_newton_where_reduced_does_not_apply() {
    let text = "domain x in [0, 1]; field u; param k = 2 in [1, 4]; -u_xx = k*f; u = 0 on boundary";
    let sampled = Problem::parse(&format!("{text}; input f(x) = 1 in grf(sigma = 25, tau = 5, gamma = 4)")).unwrap();
    let options = TrainOptions { method: Method::Reduced, ..TrainOptions::default() };
    assert_error_contains(raphson::train_with(&Family::new(&sampled), options), "a sampled input");
    let training = raphson::train_with(&Family::new(&sampled).holding("f"), TrainOptions::default()).unwrap();
    assert_eq!(training.model.method(), Method::Reduced);

    // All solutions are zero, so there is nothing to take modes of.
    let vanishing = Problem::parse(&format!("{text}; let f = u")).unwrap();
    assert_error_contains(raphson::train_with(&Family::new(&vanishing), options), "cannot learn");
    let network = Problem::parse(&format!("{text}; let f = 1; method {{ width = 8, depth = 1, steps = 1 }}")).unwrap();
    assert_eq!(raphson::train(&network).unwrap().model.method(), Method::Newton);
}

#[test]
fn model_of_format_5_opens_with_its_statements_in_any_order() {
    let path = format!("{}/models/fin-reduced-5.safetensors", env!("CARGO_MANIFEST_DIR"));
    let text = FIN.lines().take(2).flat_map(|line| line.split(';')).collect::<Vec<_>>();
    for statements in [text.clone(), text.into_iter().rev().collect()] {
        let problem = Problem::parse(&statements.join("\n")).unwrap();
        let task = problem.task().with("L", 1.7).unwrap().with("m", 2.2).unwrap().with("q", 1.3).unwrap();
        let points = Points::new(&task, [[0.4]]).unwrap();
        let model = Model::load(&path, &problem).unwrap();
        let mut solver =
            model.batch_solver(&task, BatchOptions { points: Some(&points), ..BatchOptions::default() }).unwrap();
        let batch = solver.solve(task.params()).unwrap();
        assert_eq!(batch.fallback_count, 0);
        assert!((batch.values[0] / compute_fin_temperature(&[1.7, 2.2, 1.3], 0.4) - 1.0).abs() < 1e-5, "{batch:?}");
    }
}
