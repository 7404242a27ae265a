//! Manufactured problems of mixed kinds, scales and difficulty.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{Case, Expected};

/// The coordinates, and statements in `U`, the field over its scale, and in `X`, `Y`, `Z`, `T`, the coordinates over
/// theirs. `D(f, x, n)` is the derivative in the scaled coordinate.
const TEMPLATES: [(&str, &str); 14] = [
    ("t", "D(U, t, 1) + 3*U + U^3 = exact; u = exact at t = 0"),
    ("t", "D(U, t, 2) + D(U, t, 1)/2 + 9*sin(U) = exact; u = exact at t = 0; u_t = exact at t = 0"),
    ("x", "D(U, x, 2)/50 + D(U, x, 1) - sinh(U) = exact; u = exact on boundary"),
    // With the derivative instead of the flux, this condition would allow several solutions.
    (
        "x",
        "D((1 + U^2)*D(U, x, 1), x, 1) = exact; u = exact at x = 0; (1 + U^2)*D(U, x, 1) + U + U^3 = exact at x = L_0",
    ),
    ("x", "D(U, x, 4) + 20*U + U^3 = exact; u = exact on boundary; dn(u) = exact on boundary"),
    ("xt", "D(U, t, 1) + U*D(U, x, 1) - D(U, x, 2)/20 = exact; u = exact at t = 0; u = exact on boundary"),
    (
        "xt",
        "D(U, t, 1) - D(U, x, 2)/5 + U^3 - U + integral(U)/L_0 = exact; u = exact at t = 0; dn(u) = exact on boundary",
    ),
    ("xt", "D(U, t, 2) - D(U, x, 2) + sin(U) = exact; [u, u_t] = exact at t = 0; u = exact on boundary"),
    ("xt", "D(U, t, 1) + (1 + X/2)*D(U, x, 1) + tanh(U) = exact; u = exact at t = 0; u = exact at x = 0"),
    ("xy", "D(U, x, 2) + D(U, y, 2) - exp(U) = exact; u = exact on boundary where Y < 1; u_y = exact at y = L_1"),
    (
        "xy",
        "region hole: (X - 0.6)^2 + 2*(Y - 0.45)^2 > 0.06; D(U, x, 2) + D(U, y, 2) - U^3 = exact; u = exact on boundary",
    ),
    ("xy", "D(U, x, 2) + D(U, y, 2) + 10*D(U, x, 1) + 30*U = exact; u = exact on boundary"),
    ("xyt", "D(U, t, 1) - D(U, x, 2)/9 - D(U, y, 2)/9 + U^3 = exact; u = exact at t = 0; u = exact on boundary"),
    ("xyz", "D(U, x, 2) + D(U, y, 2) + D(U, z, 2) - U^3 = exact; u = exact on boundary"),
];

/// `amplitude*function(offset + wave_vector·point)`, on the unit box.
struct Term {
    function_name: &'static str,
    function: fn(f64) -> f64,
    amplitude: f64,
    offset: f64,
    wave_vector: Vec<f64>,
}

impl Term {
    fn sample(
        function_name: &'static str,
        function: fn(f64) -> f64,
        sharpness_factor: f64,
        dimension: usize,
        rng: &mut ChaCha8Rng,
    ) -> Self {
        let max_sharpness = sharpness_factor * [200.0, 25.0, 3.0][dimension - 1];
        let sharpness = max_sharpness.max(1.0).powf(rng.random());
        let wave_vector: Vec<_> = (0..dimension).map(|_| sharpness * rng.random_range(-1.0..1.0)).collect();
        let amplitude = rng.random_range(0.1..0.7);
        // The phase vanishes at a random point of the box.
        let offset = -wave_vector.iter().map(|wavenumber| wavenumber * rng.random::<f64>()).sum::<f64>();
        Self { function_name, function, amplitude, offset, wave_vector }
    }

    fn to_source(&self, coordinates: &str) -> String {
        let mut phase = self.offset.to_string();
        for (wavenumber, axis) in self.wave_vector.iter().zip(coordinates.to_uppercase().chars()) {
            phase += &format!(" + {wavenumber}*{axis}");
        }
        format!("{}*{}({phase})", self.amplitude, self.function_name)
    }

    fn evaluate(&self, point: &[f64]) -> f64 {
        let product: f64 = self.wave_vector.iter().zip(point).map(|(wavenumber, position)| wavenumber * position).sum();
        self.amplitude * (self.function)(self.offset + product)
    }
}

/// A template whose solution is a wave, a front and a bump, in random units.
struct ManufacturedProblem {
    coordinates: &'static str,
    statements: &'static str,
    terms: [Term; 3],
    field_scale: f64,
    lengths: Vec<f64>,
    tol: f64,
}

impl ManufacturedProblem {
    fn sample(seed: usize) -> Self {
        let mut rng = ChaCha8Rng::seed_from_u64(seed as u64);
        let (coordinates, statements) = TEMPLATES[seed % TEMPLATES.len()];
        let dimension = coordinates.len();
        let terms = [
            Term::sample("cos", f64::cos, 0.3, dimension, &mut rng),
            Term::sample("tanh", f64::tanh, 1.0, dimension, &mut rng),
            Term::sample("sech", |phase| phase.cosh().recip(), 0.6, dimension, &mut rng),
        ];
        let field_scale = 10f64.powf(rng.random_range(-9.0..9.0));
        let lengths = (0..dimension).map(|_| 10f64.powf(rng.random_range(-6.0..6.0))).collect();
        let max_digits = if dimension > 2 { 6.0 } else { 9.0 };
        let tol = 10f64.powf(-rng.random_range(3.0..max_digits));
        Self { coordinates, statements, terms, field_scale, lengths, tol }
    }

    fn to_source(&self) -> String {
        let Self { coordinates, statements, field_scale, tol, .. } = self;
        let exact = self.terms.each_ref().map(|term| term.to_source(coordinates)).join(" + ");
        let mut source = format!(
            "field u; let U = u/{field_scale:e}; exact u = {field_scale:e}*({exact}); method {{ tol = {tol:e} }}\n"
        );
        // The length of the axis `s`, as a sum in which only that axis has a nonzero term.
        let mut axis_length = String::new();
        for (index, (axis, length)) in coordinates.chars().zip(&self.lengths).enumerate() {
            let scaled_axis = axis.to_uppercase();
            source += &format!(
                "let L_{index} = {length:e}; domain {axis} in [0, L_{index}]; let {scaled_axis} = {axis}/L_{index}\n"
            );
            axis_length += &format!("diff({axis}, s)*L_{index} + ");
        }
        source + &format!("fn D(f, s, n) = diff(f, s, n)*({axis_length}0)^n\n{statements}")
    }

    fn evaluate_exact(&self, point: &[f64]) -> f64 {
        let scaled_point: Vec<_> =
            point.iter().zip(&self.lengths).map(|(position, length)| position / length).collect();
        self.field_scale * self.terms.iter().map(|term| term.evaluate(&scaled_point)).sum::<f64>()
    }
}

pub const TEMPLATE_COUNT: usize = TEMPLATES.len();

pub fn sample_case(seed: usize) -> Case {
    let problem = ManufacturedProblem::sample(seed);
    Case {
        source: problem.to_source(),
        bounds: problem.lengths.iter().map(|&length| [0.0, length]).collect(),
        expected: Expected::Solution(Box::new(move |point| problem.evaluate_exact(point))),
    }
}
