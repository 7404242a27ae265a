//! Training with the method `newton`, and solving with its models.

use std::f64::consts::TAU;

use raphson::{Family, Method, Model, Pde, Problem, Scores};
use raphson_tests::{COUPLED, assert_error_within_estimate, sample_points};

use crate::support::{
    CORNER, HELD_OUT_K, SYMMETRIC_INTERVAL, UNIT_INTERVAL, UPTAKE_MODEL, Uptake, measure_corner_error,
    measure_kink_error, measure_prediction_error, parse_kink, task_with_k, train_family, train_model,
};

fn score_model(model: &Model, family: &Family) -> Scores {
    raphson::evaluate(model, family, 0, &|_, _| ()).unwrap()
}

#[test]
fn user_defined_nonlinearity_solves_and_trains() {
    let task = Uptake { k: 3.3 };
    for solution in [raphson::solve(&task).unwrap(), UPTAKE_MODEL.solve(&task).unwrap()] {
        let error = assert_error_within_estimate(&solution, &[UNIT_INTERVAL], |point| vec![(3.3 * point[0]).cosh()]);
        assert!(error < 1e-5, "{error:e}");
    }
    let scores = score_model(&UPTAKE_MODEL, &Family::new(&task));
    assert!(scores.tasks == 32 && scores.seen_in_training == 0 && scores.worst_rel_l2 < 1e-5, "{scores:?}");
}

#[test]
fn system_with_time_slabs_and_a_parametric_domain() {
    let source = "domain t in [0, T]; field p, q; param T in [8, 12]; p_t = -q; q_t = p; [p, q] = [1, 0] at t = 0
        method { time_blocks = 4, width = 10, depth = 2, train_tasks = 4, validation_tasks = 2 }";
    let problem = Problem::parse(source).unwrap();
    let model = train_model(&problem, Method::Newton, 10);
    let task = problem.task().with("T", 11.0).unwrap();
    let reference = |point: &[f64]| vec![point[0].cos(), point[0].sin()];
    let error = measure_prediction_error(&model, &task, &[[0.0, 11.0]], reference);
    assert!(error < 1e-4, "{error:e}");
    assert_error_within_estimate(&model.solve(&task).unwrap(), &[[0.0, 11.0]], reference);
}

#[test]
fn family_of_input_functions() {
    let source = "domain x in [0, 1]; field u; input f(x) in fourier(terms = 3, amplitude = [0.5, 1], modes = {1, 2})
        u - u_xx = f; periodic x; method { width = 16, depth = 2, train_tasks = 8, validation_tasks = 4 }";
    let problem = Problem::parse(source).unwrap();
    let model = train_model(&problem, Method::Newton, 30);
    let task = problem.task().with_text("f", "cos(2*pi*x)").unwrap();
    let reference = |point: &[f64]| vec![(TAU * point[0]).cos() / (1.0 + TAU * TAU)];
    let error = measure_prediction_error(&model, &task, &[UNIT_INTERVAL], reference);
    assert!(error < 1e-3, "{error:e}");
}

#[test]
fn training_fits_user_labels() {
    let problem = parse_kink("");
    let build_family = |label_scale: f64| {
        let tasks = (0..10).map(|index| {
            let k = 1.0 + index as f64 / 9.0;
            let points = sample_points(&problem, &[SYMMETRIC_INTERVAL], 50 + index);
            let labels = points.iter().map(|point| label_scale * (k * point[0]).tanh()).collect();
            task_with_k(&problem, k).with_labels(&points, labels).unwrap()
        });
        Family::of(tasks).unwrap()
    };
    assert!(measure_kink_error(&train_family(&build_family(1.0), Method::Newton, 20), HELD_OUT_K) < 1e-5);
    // Labels of twice the solution give a relative error of 1, unless training also used the equations.
    let doubled_model = train_family(&build_family(2.0), Method::Dnn, 600).bare().unwrap();
    let error = measure_kink_error(&doubled_model, 1.5);
    assert!((error - 1.0).abs() < 0.05, "{error}");
}

/// Truncated iterations are scored by `evaluate`, since `Predictor` rejects a solve that has not converged.
#[test]
fn newton_converges_in_fewer_steps_than_picard() {
    let source = "domain t in [0, 1]; field y; param k = 1 in [0.5, 1.5]; exact y = 1/(1 + k*t)
        y_t = -k*y^2; y = 1 at t = 0";
    let problem = Problem::parse(source).unwrap();
    let model_bytes = train_model(&problem, Method::Newton, 10).to_bytes();
    let measure_error = |settings: &str| {
        let problem = problem.with_method(settings).unwrap();
        let model = Model::from_bytes(&model_bytes, &problem).unwrap();
        score_model(&model, &Family::of([problem.task()]).unwrap()).rel_l2
    };
    let mut picard_errors = Vec::new();
    for guess in ["start", "zero", "one"] {
        let newton_error = measure_error(&format!("rows = newton, first_guess = {guess}, newton_steps = 4"));
        let picard_error = measure_error(&format!("rows = picard, first_guess = {guess}, newton_steps = 4"));
        assert!(
            newton_error < 1e-5 && picard_error > 100.0 * newton_error,
            "{guess}: Newton {newton_error:e}, Picard {picard_error:e}"
        );
        picard_errors.push(picard_error);
    }
    // From zero, Picard's first step gives y = 1, so it lags the other two guesses by one step.
    assert!(picard_errors[1] > 2.0 * picard_errors[0].max(picard_errors[2]), "{picard_errors:?}");
    assert!(measure_error("rows = picard, first_guess = random") < 1e-6);
}

#[test]
fn coupled_system_reuses_its_factorization_without_losing_accuracy() {
    let problem = Problem::parse(COUPLED).unwrap();
    let model_bytes = train_model(&problem, Method::Newton, 0).to_bytes();
    let score =
        |problem: &Problem| score_model(&Model::from_bytes(&model_bytes, problem).unwrap(), &Family::new(problem));
    let reusing = score(&problem);
    // With `newton_steps` stated, every step factorizes.
    let refactorizing = score(&problem.with_method("newton_steps = 20").unwrap());
    assert!(reusing.operations < 0.6 * refactorizing.operations, "{reusing:?} and {refactorizing:?}");
    assert!(
        reusing.worst_rel_l2 < 1e-6 && reusing.rel_l2 < 2.0 * refactorizing.rel_l2,
        "{reusing:?} and {refactorizing:?}"
    );
}

#[test]
fn smooth_family_reaches_eight_digits() {
    let source = "domain x in [0, 1], y in [0, 1]; field u; param k in [1, 2]; exact u = exp(-k*x)*cos(3*k*y)
        lap(u) - u^3 = exact; u = exact on boundary
        method { depth = 1, width = 200, train_tasks = 4, validation_tasks = 3, test_tasks = 4 }";
    let family = Family::new(&Problem::parse(source).unwrap());
    let scores = score_model(&train_family(&family, Method::Newton, 25), &family);
    assert!(scores.rel_l2 < 1e-8, "{scores:?}");
}

#[test]
fn family_with_an_interface() {
    let source = "domain x in [-1, 1]; field u; param k = 2 in [1, 5]; split x = 0.3; let a = if(x < 0.3, 1, k)
        diff(a*u_x, x) = 0; jump(u) = 1 at x = 0.3; jump(a*u_x) = 0 at x = 0.3; u = 0 on boundary";
    let problem = Problem::parse(source).unwrap();
    let model = Model::from_bytes(&train_model(&problem, Method::Newton, 10).to_bytes(), &problem).unwrap();
    let solution = model.solve(&task_with_k(&problem, 4.0)).unwrap();
    let flux = -1.0 / (1.3 + 0.7 / 4.0);
    let error = assert_error_within_estimate(&solution, &[SYMMETRIC_INTERVAL], |point| {
        vec![if point[0] < 0.3 { flux * (point[0] + 1.0) } else { flux / 4.0 * (point[0] - 1.0) }]
    });
    assert!(error < 1e-5, "{error:e}");
}

#[test]
fn corner_singularity_does_not_pollute_the_interior() {
    let error = measure_corner_error(&train_model(&Problem::parse(CORNER).unwrap(), Method::Newton, 200).to_bytes());
    assert!(error < 1e-4, "{error:e}");
}
