//! Problems on which two discretizations can agree and both be wrong, and problems that only look like those.

use std::f64::consts::PI;

use libm::erfc;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{Case, Expected};

const KINDS: [fn(&mut Sampler) -> Case; 18] = [
    sample_rebound,
    sample_slow_passage,
    sample_seeded_growth,
    sample_pulse,
    sample_pulse_in_space,
    sample_narrow_steady_source,
    sample_latent_heat,
    sample_offset,
    sample_resonance,
    sample_flux_balance,
    sample_inflow,
    sample_double_well,
    sample_saturating_wall,
    sample_saturating_volume,
    sample_vessel,
    sample_switched_wall,
    sample_reentrant_corner,
    sample_mixed_boundary,
];
pub const KIND_COUNT: usize = KINDS.len();
const UNIT: [f64; 2] = [0.0, 1.0];

pub fn sample_case(seed: usize) -> Case {
    KINDS[seed % KIND_COUNT](&mut Sampler(ChaCha8Rng::seed_from_u64(seed as u64)))
}

/// A pulse of width 1 in `z` as text, and its integral, which steps from -1 to 1.
type Pulse = (&'static str, fn(f64) -> f64);

struct Sampler(ChaCha8Rng);

impl Sampler {
    fn draw(&mut self, low: f64, high: f64) -> f64 {
        self.0.random_range(low..high)
    }

    fn draw_log(&mut self, low: f64, high: f64) -> f64 {
        self.draw(low.ln(), high.ln()).exp()
    }

    fn draw_index(&mut self, count: usize) -> usize {
        self.0.random_range(0..count)
    }

    fn draw_pulse(&mut self) -> Pulse {
        let steps: [Pulse; 5] = [
            ("if(abs(z) < 1, 1, 0)", |z| z.clamp(-1.0, 1.0)),
            ("2/sqrt(pi)*exp(-z^2)", libm::erf),
            ("2/pi/(1 + z^2)", |z| 2.0 / PI * z.atan()),
            ("(1 + z^2)^-1.5", |z| z / z.hypot(1.0)),
            ("2*max(0, 1 - abs(z))", |z| z.signum() * (1.0 - (1.0 - z.abs()).max(0.0).powi(2))),
        ];
        steps[self.draw_index(steps.len())]
    }

    /// A case on the box `bounds` with `axes`, at a random tolerance down to `min_tol`.
    fn build(&mut self, axes: &str, bounds: &[[f64; 2]], min_tol: f64, statements: String, expected: Expected) -> Case {
        let intervals = axes.chars().zip(bounds).map(|(axis, [low, high])| format!("{axis} in [{low}, {high}]"));
        let domain = intervals.collect::<Vec<_>>().join(", ");
        let source = format!("domain {domain}; method {{ tol = {:e} }}\n{statements}", self.draw_log(min_tol, 1e-3));
        Case { source, bounds: bounds.to_vec(), expected }
    }
}

fn solution(function: impl Fn(&[f64]) -> f64 + 'static) -> Expected {
    Expected::Solution(Box::new(function))
}

/// The logistic equation `u_t = rate*u - u^2`, after `duration` from `start`.
fn advance_logistic(start: f64, rate: f64, duration: f64) -> f64 {
    1.0 / ((-rate * duration).exp() / start - (-rate * duration).exp_m1() / rate)
}

fn sample_rebound(sampler: &mut Sampler) -> Case {
    let decay = sampler.draw_log(0.1, 5.0);
    let depth = sampler.draw(5.0, 80.0);
    let turn = depth / decay;
    let end = turn + depth * sampler.draw(1.1, 3.0);
    let statements = format!("field u; u_t = if(t < {turn}, -{decay}, 1)*u - u^2; u = 0.5 at t = 0");
    let exact = move |point: &[f64]| {
        advance_logistic(advance_logistic(0.5, -decay, point[0].min(turn)), 1.0, (point[0] - turn).max(0.0))
    };
    sampler.build("t", &[[0.0, end]], 1e-8, statements, solution(exact))
}

fn sample_slow_passage(sampler: &mut Sampler) -> Case {
    let turn = sampler.draw(3.0, 10.0);
    let diffusivity = sampler.draw_log(0.01, 0.3);
    let end = 2.0 * (turn + diffusivity * PI * PI) + sampler.draw(-0.2, 0.2);
    let statements =
        format!("field u; u_t = {diffusivity}*u_xx + (t - {turn})*u; u = sin(pi*x) at t = 0; u = 0 on boundary");
    let exact =
        move |point: &[f64]| (point[1] * (0.5 * point[1] - turn - diffusivity * PI * PI)).exp() * (PI * point[0]).sin();
    sampler.build("xt", &[UNIT, [0.0, end]], 1e-7, statements, solution(exact))
}

/// A tiny seed on an unstable equilibrium, beside a field that it feeds.
fn sample_seeded_growth(sampler: &mut Sampler) -> Case {
    let seed = sampler.draw_log(1e-30, 1e-5);
    let end = -seed.ln() * sampler.draw(1.1, 6.0);
    let statements = format!("field u, v; u_t = u*(1 - u); v_t = u - v/10; [u, v] = [{seed:e}, 1] at t = 0");
    sampler.build("t", &[[0.0, end]], 1e-8, statements, solution(move |point| advance_logistic(seed, 1.0, point[0])))
}

fn sample_pulse(sampler: &mut Sampler) -> Case {
    let (pulse, step) = sampler.draw_pulse();
    let centre = sampler.draw(0.1, 0.9);
    let width = sampler.draw_log(1e-8, 1e-3);
    let statements =
        format!("field u; let z = (t - {centre})/{width:e}; u_t = cos(5*t) + ({pulse})/{width:e}; u = 0 at t = 0");
    let exact =
        move |point: &[f64]| (5.0 * point[0]).sin() / 5.0 + step((point[0] - centre) / width) - step(-centre / width);
    sampler.build("t", &[UNIT], 1e-7, statements, solution(exact))
}

/// A flash that heats a neutral mode.
fn sample_pulse_in_space(sampler: &mut Sampler) -> Case {
    let (pulse, step) = sampler.draw_pulse();
    let centre = sampler.draw(0.1, 0.9);
    let width = sampler.draw_log(1e-7, 1e-3);
    let statements = format!(
        "field u; let z = (t - {centre})/{width:e}; u_t = u_xx + pi^2*(u - integral(u)) + cos(pi*x)*({pulse})/{width:e}
        u = cos(pi*x) at t = 0; u_x = 0 on boundary"
    );
    let exact =
        move |point: &[f64]| (PI * point[0]).cos() * (1.0 + step((point[1] - centre) / width) - step(-centre / width));
    sampler.build("xt", &[UNIT; 2], 1e-6, statements, solution(exact))
}

fn sample_narrow_steady_source(sampler: &mut Sampler) -> Case {
    let [x, y] = [(); 2].map(|()| sampler.draw(0.1, 0.9));
    let width = sampler.draw_log(1e-6, 1e-2);
    if sampler.draw_index(2) == 0 {
        let statements = format!(
            "field u; let s = {width:e}^2 + (x - {x})^2; u_xx = {width:e}^2/s^1.5 - 9*sin(3*x); u = sqrt(s) + sin(3*x) on boundary"
        );
        let exact = move |point: &[f64]| width.hypot(point[0] - x) + (3.0 * point[0]).sin();
        return sampler.build("x", &[UNIT], 1e-8, statements, solution(exact));
    }
    let statements = format!(
        "field u; let s = {width:e}^2 + (x - {x})^2 + (y - {y})^2; lap(u) = 4*{width:e}^2/s^2; u = ln(s) on boundary"
    );
    let exact = move |point: &[f64]| (width * width + (point[0] - x).powi(2) + (point[1] - y).powi(2)).ln();
    sampler.build("xy", &[UNIT; 2], 1e-5, statements, solution(exact))
}

/// Cooling from 1 towards -1, with a large capacity in a window around 0.
fn sample_latent_heat(sampler: &mut Sampler) -> Case {
    let half_width = sampler.draw_log(1e-4, 0.2);
    let capacity = 1.0 + sampler.draw(0.1, 1.0) / half_width;
    let statements = format!("field u; if(abs(u) < {half_width:e}, {capacity}, 1)*u_t = -(u + 1); u = 1 at t = 0");
    let start = (2.0 / (1.0 + half_width)).ln();
    let duration = capacity * ((1.0 + half_width) / (1.0 - half_width)).ln();
    let exact = move |point: &[f64]| {
        let time_in_window = (point[0] - start).clamp(0.0, duration);
        2.0 * (time_in_window - time_in_window / capacity - point[0]).exp() - 1.0
    };
    sampler.build("t", &[[0.0, 6.0]], 1e-8, statements, solution(exact))
}

fn sample_offset(sampler: &mut Sampler) -> Case {
    let offset = sampler.draw_log(1e2, 1e7);
    let k = (1 + sampler.draw_index(5)) as f64 * PI;
    match sampler.draw_index(3) {
        0 => {
            let statements =
                format!("field u; u_tt = u_xx; [u, u_t] = [{offset} + cos({k}*x), 0] at t = 0; u_x = 0 on boundary");
            let exact = move |point: &[f64]| offset + (k * point[0]).cos() * (k * point[1]).cos();
            sampler.build("xt", &[UNIT; 2], 1e-6, statements, solution(exact))
        }
        1 => {
            let statements = format!(
                "field u; let s = sin({k}*x)*sin({k}*y); lap(u) = (u - {offset})^3 - s^3 - 2*{k}^2*s; u = {offset} on boundary"
            );
            let exact = move |point: &[f64]| offset + (k * point[0]).sin() * (k * point[1]).sin();
            sampler.build("xy", &[UNIT; 2], 1e-6, statements, solution(exact))
        }
        _ => {
            let statements =
                format!("field u, v; u_t = {k}*v; v_t = {k}*({offset} - u); [u, v] = [{offset}, 1] at t = 0");
            sampler.build("t", &[[0.0, 5.0]], 1e-6, statements, solution(move |point| offset + (k * point[0]).sin()))
        }
    }
}

/// A smooth particular solution of a string, a membrane or a beam, at an eigenvalue or beside one.
fn sample_resonance(sampler: &mut Sampler) -> Case {
    let kind = sampler.draw_index(3);
    let mode = 1 + sampler.draw_index([40, 8, 12][kind]);
    let is_resonant = sampler.draw_index(2) == 0;
    let detuning = if is_resonant { 0.0 } else { sampler.draw_log(1e-3, 0.4) };
    let eigenvalue = format!("(({mode}^2 + {})*pi^2 + {detuning})", usize::from(kind == 1));
    let operator =
        [format!("u_xx + {eigenvalue}*u"), format!("lap(u) + {eigenvalue}*u"), format!("u_xxxx - {eigenvalue}^2*u")];
    let supports = if kind == 2 { "u_xx = exact on boundary" } else { "" };
    let statements =
        format!("field u; exact u = exp(x); {} = exact; u = exact on boundary; {supports}", operator[kind]);
    let expected = if is_resonant { Expected::IllPosed } else { solution(|point| point[0].exp()) };
    let axis_count = 1 + usize::from(kind == 1);
    sampler.build(&"xy"[..axis_count], &[UNIT; 2][..axis_count], 1e-7, statements, expected)
}

/// Neumann conditions with a gauge at a corner, whose fluxes balance the source or miss it.
fn sample_flux_balance(sampler: &mut Sampler) -> Case {
    let offset = sampler.draw_log(1.0, 1e3);
    let is_balanced = sampler.draw_index(2) == 0;
    let imbalance = if is_balanced { 0.0 } else { sampler.draw_log(0.05, 10.0) };
    let statements = format!(
        "field u; let s = exp(x)*cos(2*y); lap(u) = {imbalance} - 3*s; dn(u) = dn(s) on boundary; u = {offset} + 1 at x = 0, y = 0"
    );
    let exact = move |point: &[f64]| offset + point[0].exp() * (2.0 * point[1]).cos();
    sampler.build("xy", &[UNIT; 2], 1e-7, statements, if is_balanced { solution(exact) } else { Expected::IllPosed })
}

/// Shallow water, which needs one condition at each end if it is subcritical, and else two at the inlet.
fn sample_inflow(sampler: &mut Sampler) -> Case {
    let is_subcritical = sampler.draw_index(2) == 0;
    let speed = if is_subcritical { sampler.draw(-0.5, 0.5) } else { sampler.draw(1.5, 3.0) };
    let condition_at_outlet = sampler.draw_index(2) == 0;
    let second_condition = match (condition_at_outlet, sampler.draw_index(3)) {
        (_, 0) => "",
        (true, _) if is_subcritical => "h = exact at x = 1",
        (_, _) if is_subcritical => "u = exact at x = 1",
        _ => "h = exact at x = 0",
    };
    let statements = format!(
        "field h, u; exact [h, u] = [1 + sin(3*x - t)/10, {speed} + cos(2*x + t)/10]
        h_t + diff(h*u, x) = exact; u_t + u*u_x + h_x = exact; [h, u] = exact at t = 0; u = exact at x = 0; {second_condition}"
    );
    let exact = |point: &[f64]| 1.0 + (3.0 * point[0] - point[1]).sin() / 10.0;
    sampler.build(
        "xt",
        &[UNIT; 2],
        1e-7,
        statements,
        if second_condition.is_empty() { Expected::IllPosed } else { solution(exact) },
    )
}

/// The stationary density in two wells. A high barrier makes their shares depend on rounding errors.
fn sample_double_well(sampler: &mut Sampler) -> Case {
    let is_separated = sampler.draw_index(3) == 0;
    let noise = if is_separated { sampler.draw_log(0.003, 0.02) } else { sampler.draw_log(0.1, 1.0) };
    let tilt = noise * sampler.draw(0.2, 2.0);
    let statements = format!(
        "field p; let flux = {noise}*p_x + (4*x*(x^2 - 1) + {tilt})*p; flux_x = 0; flux = 0 on boundary; integral(p) = 1"
    );
    let evaluate_weight = move |x: f64| (-((x * x - 1.0).powi(2) + tilt * x) / noise).exp();
    let interval_count = 200_000;
    let step = 4.0 / f64::from(interval_count);
    let total: f64 =
        (0..interval_count).map(|index| step * evaluate_weight(step * (f64::from(index) + 0.5) - 2.0)).sum();
    let expected =
        if is_separated { Expected::IllPosed } else { solution(move |point| evaluate_weight(point[0]) / total) };
    sampler.build("x", &[[-2.0, 2.0]], 1e-7, statements, expected)
}

/// Monod uptake on a wall. The value there is the positive root of a quadratic.
fn sample_saturating_wall(sampler: &mut Sampler) -> Case {
    let saturation = sampler.draw_log(1e-6, 1e-1);
    let rate = sampler.draw_log(0.3, 30.0);
    let statements = format!("field c; c_xx = 0; c = 1 at x = 0; -c_x = {rate}*c/(c + {saturation:e}) at x = 1");
    let linear = rate + saturation - 1.0;
    let root = (linear * linear + 4.0 * saturation).sqrt();
    let at_wall = if linear > 0.0 { 2.0 * saturation / (linear + root) } else { 0.5 * (root - linear) };
    sampler.build("x", &[UNIT], 1e-8, statements, solution(move |point| 1.0 + (at_wall - 1.0) * point[0]))
}

/// Monod uptake in the volume.
fn sample_saturating_volume(sampler: &mut Sampler) -> Case {
    let saturation = sampler.draw_log(1e-4, 1e-1);
    let decay = sampler.draw(3.0, 12.0);
    // The rate depends on position so that `exp(-decay*x)` solves the equation.
    let statements = format!(
        "field c; let s = exp(-{decay}*x); c_xx = {decay}^2*(s + {saturation:e})*c/(c + {saturation:e})
        c = 1 at x = 0; c_x = s_x at x = 1"
    );
    sampler.build("x", &[UNIT], 1e-8, statements, solution(move |point| (-decay * point[0]).exp()))
}

/// A stirred vessel that empties into a clean half-space (Carslaw and Jaeger, section 12.4).
fn sample_vessel(sampler: &mut Sampler) -> Case {
    let h = sampler.draw_log(0.2, 3.0);
    let statements =
        format!("field c; c_t = c_xx; c_t = {h}*c_x at x = 0; c = 0 at x = 12; c = if(x > 0, 0, 1) at t = 0");
    let exact = move |point: &[f64]| {
        let root = point[1].sqrt();
        (h * point[0] + h * h * point[1]).exp() * erfc(0.5 * point[0] / root + h * root)
    };
    sampler.build("xt", &[[0.0, 12.0], UNIT], 1e-4, statements, solution(exact))
}

/// A half-space at rest, whose surface value is switched on later.
fn sample_switched_wall(sampler: &mut Sampler) -> Case {
    let start = sampler.draw(0.1, 0.7);
    let ambient = [0.0, 293.0][sampler.draw_index(2)];
    let statements = format!(
        "field u; u_t = u_xx; u = {ambient} + if(t < {start}, 0, 1) at x = 0; u = {ambient} at x = 12; u = {ambient} at t = 0"
    );
    let exact = move |point: &[f64]| {
        ambient + if point[1] > start { erfc(0.5 * point[0] / (point[1] - start).sqrt()) } else { 0.0 }
    };
    sampler.build("xt", &[[0.0, 12.0], UNIT], 1e-4, statements, solution(exact))
}

/// The singular harmonic function of a wedge that is cut out around the negative x axis, turned by a random angle.
fn sample_reentrant_corner(sampler: &mut Sampler) -> Case {
    let is_aligned = sampler.draw_index(2) == 0;
    let half_gap = if is_aligned { PI / 4.0 } else { sampler.draw(0.2, 1.3) };
    let turn = if is_aligned { PI / 4.0 } else { sampler.draw(-0.5, 0.5) };
    let exponent = 0.5 * PI / (PI - half_gap);
    let (sin, cos) = turn.sin_cos();
    let region = if is_aligned { "x > 0 or y > 0".to_owned() } else { format!("abs(b) > -a*{}", half_gap.tan()) };
    let statements = format!(
        "field u; let a = {cos}*x + {sin}*y; let b = {cos}*y - {sin}*x; region wedge: {region}
        lap(u) = 0; u = 0 on wedge; u = (x^2 + y^2)^({exponent}/2)*cos({exponent}*atan2(b, a)) on box"
    );
    let exact = move |point: &[f64]| {
        let angle = (cos * point[1] - sin * point[0]).atan2(cos * point[0] + sin * point[1]);
        point[0].hypot(point[1]).powf(exponent) * (exponent * angle).cos()
    };
    sampler.build("xy", &[[-1.0, 1.0]; 2], 1e-5, statements, solution(exact))
}

/// The square-root singularity where a fixed value meets an insulated wall.
fn sample_mixed_boundary(sampler: &mut Sampler) -> Case {
    let tip = sampler.draw(0.2, 0.8);
    let statements = format!(
        "field u; let s = ((x - {tip})^2 + y^2)^0.25*cos(atan2(y, x - {tip})/2); lap(u) = 0
        u = 0 at y = 0 where x < {tip}; u_y = 0 at y = 0 where x >= {tip}; u = s on boundary where y > 0"
    );
    let exact =
        move |point: &[f64]| (point[0] - tip).hypot(point[1]).sqrt() * (0.5 * point[1].atan2(point[0] - tip)).cos();
    sampler.build("xy", &[UNIT; 2], 1e-6, statements, solution(exact))
}
