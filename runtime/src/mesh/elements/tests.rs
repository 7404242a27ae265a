use std::f64::consts::PI;

use super::*;
use crate::problem::{Pde, Problem};

/// The volume of the domain and the area of its boundary, by the quadrature of its initial mesh.
fn integrate_geometry(axes: &str, region: &str) -> [f64; 2] {
    let source = format!("domain {axes}; region shape: {region}; field u; lap(u) = 1; u = 0 on boundary");
    let task = Problem::parse(&source).unwrap().task();
    let weak_form = task.derive_weak_form().unwrap();
    let geometry = ImplicitGeometry { domain: task.checked_domain().unwrap(), level_sets: &weak_form.level_sets };
    let mesh = ElementMesh::new(&geometry, &Subdivision::Element { degree: 4 }).unwrap();
    let rule = QuadratureRule::gauss(12);
    let measure = |points: &QuadraturePoints| points.weights.iter().sum::<f64>();
    let (mut volume, mut area) = (0.0, 0.0);
    for element in 0..mesh.elements.len() {
        let (interior, boundaries) = mesh.sample_element(&geometry, element, &rule);
        volume += measure(&interior);
        area += boundaries.iter().map(|(_, points)| measure(points)).sum::<f64>();
    }
    for face in &mesh.faces {
        area +=
            mesh.sample_face(&geometry, face, &rule).boundary.iter().map(|(_, _, points)| measure(points)).sum::<f64>();
    }
    [volume, area]
}

#[test]
fn quadrature_gives_the_volume_and_the_boundary_area() {
    const SQUARE: &str = "x in [-1, 1], y in [-1, 1]";
    const CUBE: &str = "x in [-1, 1], y in [-1, 1], z in [-1, 1]";
    let cases = [
        (SQUARE, "x^2 + y^2 < 1", [PI, 2.0 * PI]),
        (SQUARE, "(x - 0.3)^2 + (y - 0.1)^2 > 0.01^2", [4.0 - 1e-4 * PI, 8.0 + 0.02 * PI]),
        ("x in [-1e-5, 1e-5], y in [-1e5, 1e5]", "(1e5*x)^2 + (1e-5*y)^2 > 0.25", [4.0 - 0.25 * PI, 6e5]),
        (SQUARE, "x < 0.2 or y < -0.5", [2.8, 8.0]),
        (SQUARE, "abs(x - 0.1) + abs(y) < 0.7", [0.98, 2.8 * 2f64.sqrt()]),
        (CUBE, "x^2 + y^2 + z^2 < 1", [4.0 / 3.0 * PI, 4.0 * PI]),
        (CUBE, "x^2 + y^2 > 0.25", [8.0 - 0.5 * PI, 24.0 + 1.5 * PI]),
    ];
    for (axes, region, expected) in cases {
        let actual = integrate_geometry(axes, region);
        for (actual, expected) in actual.into_iter().zip(expected) {
            assert!((actual / expected - 1.0).abs() < 1e-6, "{region}: {actual} instead of {expected}");
        }
    }
}
