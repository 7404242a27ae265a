//! Singular corners, at which least squares loses flux or force. No route may then report success.

use raphson::{Error, Family, Problem, Solution, SolveOptions, TrainOptions};

/// A 10:1 beam in plane stress, clamped at one end, with a parabolic shear load of 1 at the other.
const CANTILEVER: &str = "domain x in [0, 1], y in [-0.05, 0.05]; field u, v; param nu = 0.3 in [0.25, 0.35]
    let sxy = (u_y + v_x)/(2*(1 + nu))
    let S = [[(u_x + nu*v_y)/(1 - nu^2), sxy], [sxy, (v_y + nu*u_x)/(1 - nu^2)]]
    div(S) = 0; [u, v] = 0 at x = 0; dot(S, normal) = 0 at y = 0.05; dot(S, normal) = 0 at y = -0.05
    dot(S, normal) = [0, 15*(1 - (y/0.05)^2)] at x = 1";
/// Timoshenko's `L³/3EI + L/κGA`, with `κ` = 5/6. It neglects the restraint of the clamp, which is below 0.3%.
const TIP_DEFLECTION: f64 = 4000.0 + 31.2;

fn solve_to(source: &str, tol: f64) -> raphson::Result<Solution> {
    raphson::solve_with(&Problem::parse(source).unwrap(), SolveOptions { tol: Some(tol), ..Default::default() })
}

#[track_caller]
fn assert_tip_deflection(solution: &Solution) {
    let deflection = solution.value("v", &[1.0, 0.0]).unwrap();
    assert!((deflection / TIP_DEFLECTION - 1.0).abs() < 3e-3, "{deflection}");
}

/// Asserts that a solve reports its leak, or else gives `expected` at `point` within its tolerance.
#[track_caller]
fn assert_no_false_success(result: raphson::Result<Solution>, field: &str, point: &[f64], expected: f64) {
    match result {
        Ok(solution) => {
            let actual = solution.value(field, point).unwrap();
            assert!(
                (actual / expected - 1.0).abs() <= solution.tol(),
                "{actual} instead of {expected} in {solution:?}"
            );
        }
        Err(Error::NotConverged(best)) => {
            assert!(best.shortfall().unwrap().contains("loses flux or force"), "{best:?}")
        }
        Err(error) => panic!("{error}"),
    }
}

#[test]
fn cantilever_bends_as_beam_theory_predicts() {
    for tol in [1e-1, 1e-2, 1e-3, 1e-6] {
        assert_tip_deflection(&solve_to(CANTILEVER, tol).unwrap());
    }
}

#[test]
fn clamped_l_shaped_plate_is_right_or_fails() {
    let plate = "domain x in [-1, 1], y in [-1, 1]; region ell: x < 0 or y < 0; field w
        lap(lap(w)) = 1; w = 0 on boundary; dn(w) = 0 on boundary";
    // From NGSolve's Hellan-Herrmann-Johnson elements of degree 5, with seven layers of grading at the corner.
    let expected = 3.318e-3;
    for tol in [3e-1, 1e-1, 3e-2] {
        assert_no_false_success(solve_to(plate, tol), "w", &[-0.25, -0.25], expected);
    }
}

#[test]
fn cantilever_with_no_weak_form_is_right_or_fails() {
    let with_unknown = format!("{CANTILEVER}; unknown tip = 1; v = tip at x = 1, y = 0");
    assert_no_false_success(solve_to(&with_unknown, 1e-1), "v", &[1.0, 0.0], TIP_DEFLECTION);
}

#[test]
fn estimate_of_a_model_exposes_its_leak() {
    let settings = "depth = 1, width = 48, points = 300, train_tasks = 3, validation_tasks = 2, test_tasks = 2";
    let problem = Problem::parse(CANTILEVER).unwrap().with_method(settings).unwrap();
    let options = TrainOptions { steps: Some(0), ..Default::default() };
    let model = raphson::train_with(&Family::new(&problem), options).unwrap().model;
    let Err(Error::NotConverged(prediction)) = model.solve(&problem) else { panic!("the model does not leak") };
    let error = (prediction.value("v", &[1.0, 0.0]).unwrap() / TIP_DEFLECTION - 1.0).abs();
    assert!(error > 0.05 && prediction.error_estimate() > 0.8 * error, "{error} in {prediction:?}");
    assert_tip_deflection(&model.solve_with(&problem, SolveOptions { tol: Some(1e-4), ..Default::default() }).unwrap());
}
