//! `Operator`: derived Newton rows against published ones.

use raphson::nalgebra::{SVector, Vector1, Vector2};
use raphson::{Operator, pde};

/// A term's linearisation `jacobian·next + constant` at the iterate `jet`: the Jacobian's entries, then the constant.
fn linearise_term<const C: usize, const P: usize, const J: usize>(
    term: Operator<C, P, J, 2>,
    params: [f64; P],
    jet: SVector<f64, J>,
) -> Vec<f64> {
    let (residual, rows) = term.linearise(&[0.0; C], &params, &jet);
    let constant = residual[0] - (rows * jet)[0];
    rows.row(0).iter().copied().chain([constant]).collect()
}

#[track_caller]
fn assert_close(actual: Vec<f64>, expected: [f64; 3]) {
    assert_eq!(actual.len(), expected.len());
    for (actual, expected) in actual.iter().zip(expected) {
        assert!((actual - expected).abs() <= 1e-14 * expected.abs().max(1.0), "expected {expected}, got {actual}");
    }
}

/// Table 1 of the Newton-PINet paper. The second equation only makes `u` a field, and gives every jet `u_x`.
#[test]
fn rows_match_the_papers_table() {
    for (u, u_x, m) in [(0.7_f64, -1.3, 2.0), (1.9, 0.4, 3.0), (0.2, 2.5, 2.5_f64)] {
        let jet = Vector2::new(u, u_x);
        assert_close(
            linearise_term(pde!(u^m = 0; u_x = 0), [m], jet),
            [m * u.powf(m - 1.0), 0.0, (1.0 - m) * u.powf(m)],
        );
        assert_close(
            linearise_term(pde!(u^m*u_x = 0; u_x = 0), [m], jet),
            [m * u.powf(m - 1.0) * u_x, u.powf(m), -m * u.powf(m) * u_x],
        );
        assert_close(linearise_term(pde!(sinh(u) = 0; u_x = 0), [], jet), [u.cosh(), 0.0, u.sinh() - u.cosh() * u]);
        assert_close(linearise_term(pde!(exp(u) = 0; u_x = 0), [], jet), [u.exp(), 0.0, u.exp() - u.exp() * u]);
        assert_close(
            linearise_term(pde!(u*ln(u) = 0; u_x = 0), [], jet),
            [u.ln() + 1.0, 0.0, u * u.ln() - (u.ln() + 1.0) * u],
        );
    }
}

#[test]
fn operator_lists_its_coordinates_params_and_jet() {
    let system = pde!(fn drag(a) = c*a*abs(a); u_t + drag(u) = v_y*sin(z); v_t = λ*v_yy);
    assert_eq!((system.coordinates, system.params), (["y", "z", "t"], ["c", "λ"]));
    assert_eq!(system.jet, ["u", "u_t", "v_t", "v_y", "v_yy"]);
    let (residual, rows) = system.linearise(&[0.0, 0.5, 0.0], &[2.0, 3.0], &[-3.0, 1.0, 4.0, 5.0, 6.0].into());
    assert_eq!(residual, Vector2::new(1.0 - 18.0 - 5.0 * 0.5_f64.sin(), 4.0 - 18.0));
    assert_eq!(rows.transpose().as_slice(), [12.0, 1.0, 0.0, -(0.5_f64.sin()), 0.0, 0.0, 0.0, 1.0, 0.0, -3.0]);
}

#[test]
fn literals_and_operator_precedence_follow_mathematics() {
    let jet = Vector1::new(3.0);
    assert_eq!(
        pde!(u_x = 2. + .5 + 1e-1 + 1.E-1 + 2.e+1).residual(&[0.0], &[], &jet)[0],
        3.0 - (2.0 + 0.5 + 0.1 + 0.1 + 20.0)
    );
    assert_eq!(pde!(-u_x ^ 2 = 0).residual(&[0.0], &[], &jet)[0], -9.0);
    assert_eq!(pde!(2 * *u_x * *2 = 0).residual(&[0.0], &[], &jet)[0], 512.0);
    assert_eq!(pde!(u_x * 2 ^ -1 = -6 / 2 / 3).residual(&[0.0], &[], &jet)[0], 2.5);
}

#[test]
fn rows_stay_finite_where_the_term_is_smooth() {
    let derivative = |operator: Operator<1, 0, 1, 1>, u_x: f64| operator.rows(&[0.0], &[], &Vector1::new(u_x))[0];
    assert_eq!(derivative(pde!(tanh(u_x) + sech(u_x) = 0), 1e4), 0.0);
    assert_eq!(derivative(pde!(if(u_x > 0, sqrt(u_x), 2*u_x) = 0), -1.0), 2.0);
    assert_eq!(derivative(pde!(abs(u_x) ^ 2 + u_x = 0), 0.0), 1.0);
}
