//! Compares the derivatives of both bases with finite differences.

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use raphson_dsl::{Activation, Features, MAX_AXES, MultiIndex, Point, jets, with_coordinate};

use super::basis::Basis;
use super::legendre::LegendreBasis;
use crate::nn::{Encoding, Network, Singularity, Warp, WeightInit};

fn assert_derivatives_match_finite_differences(basis: &dyn Basis) {
    const STEP: f64 = 1e-6;
    let coefficients: Vec<_> = (0..basis.len()).map(|index| (index as f64).sin()).collect();
    let evaluate = |point: Point, orders: MultiIndex| basis.evaluate_combinations(&[point], orders, &coefficients)[0];
    let point = [0.3, -0.6, 0.1, 0.8];
    for orders in jets::closure(&[MultiIndex([3, 0, 0, 0]), MultiIndex([1, 1, 0, 1])]) {
        for axis in 0..MAX_AXES {
            let above = evaluate(with_coordinate(point, axis, point[axis] + STEP), orders);
            let below = evaluate(with_coordinate(point, axis, point[axis] - STEP), orders);
            let expected = (above - below) / (2.0 * STEP);
            let actual = evaluate(point, orders.raised(axis));
            assert!(
                (expected - actual).abs() < 1e-6 * actual.abs().max(above.abs()),
                "the derivative of {orders:?} along axis {axis} is {actual}, expected {expected}"
            );
        }
    }
}

#[test]
fn differentiates_legendre_polynomials() {
    assert_derivatives_match_finite_differences(&LegendreBasis::new(0..4, 6));
}

#[test]
fn differentiates_networks_with_warps_a_jump_and_singularities() {
    let build_singularity =
        |axes, is_sharp| Singularity { centre: [0.1, -1.0, 0.5, 0.0], axes, core_radius: 0.01, is_sharp };
    let warps = (0..4).map(|axis| Warp::equalising(axis, &[-1.0, 0.0, 0.25, 0.5, 1.0])).chain([Warp::jump(1, 0.2)]);
    let encoding = Encoding {
        axis_count: 4,
        warps: warps.collect(),
        singularities: vec![build_singularity(vec![0, 1], true), build_singularity(vec![0, 2, 3], false)],
    };
    let weight_init = WeightInit {
        coordinate_scales: [1.0; 4],
        warp_scales: [1.0; 4],
        singularity_scale: 1.0,
        hidden_gain: 1.0,
        is_harmonic: [false; 4],
    };
    for activation in [Activation::Sin, Activation::Tanh, Activation::Gaussian] {
        let layers = weight_init.draw_layers(&encoding, [7, 3], &mut ChaCha8Rng::seed_from_u64(0));
        let network = Network { encoding: encoding.clone(), layers, activation, features: Features::AllLayers };
        assert_derivatives_match_finite_differences(&network);
    }
}
