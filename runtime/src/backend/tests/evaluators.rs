//! One suite for every evaluator: the scalar tape, the SIMD interpreter, the macro's Rust, and the emitted Rust and
//! CUDA, which are compiled and run here.

use std::fmt::Write;
use std::process::Command;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use raphson_dsl::{Function, Tape, Var};

use crate::backend::{Column, Kernel};
use crate::problem::{Pde, Problem, Task};

raphson_macros::include_pde!(pub struct Everything, "src/backend/tests/everything.pde");

/// Not a multiple of the lane count, and more than one register of the interpreter holds.
pub const POINT_COUNT: usize = 139;

/// For each input of a tape, one value per point.
type InputColumns = [Vec<f64>];

fn generate_random_inputs(tape: &Tape, rng: &mut ChaCha8Rng) -> Vec<Vec<f64>> {
    tape.inputs.iter().map(|_| (0..POINT_COUNT).map(|_| rng.random_range(-1.5..1.5)).collect()).collect()
}

pub fn find_input_index(tape: &Tape, var: Var) -> usize {
    tape.inputs.iter().position(|&input| input == var).unwrap()
}

/// Converts `[points, outputs]` to `[outputs, points]`.
fn transpose_outputs(by_point: &[f64]) -> Vec<f64> {
    let output_count = by_point.len() / POINT_COUNT;
    (0..output_count).flat_map(|output| by_point[output..].iter().step_by(output_count).copied()).collect()
}

fn evaluate_kernel(kernel: &Kernel, task: &Task, inputs: &InputColumns) -> Vec<f64> {
    kernel.run(POINT_COUNT, task, |var| {
        Column::PerPoint(&inputs[find_input_index(&task.program().equations().tape, var)])
    })
}

pub fn evaluate_scalar_tape(task: &Task, inputs: &InputColumns) -> Vec<f64> {
    let tape = &task.program().equations().tape;
    let evaluate_point = |point: usize| {
        tape.evaluate(|var| inputs[find_input_index(tape, var)][point], task, |outputs| outputs.collect::<Vec<_>>())
    };
    transpose_outputs(&(0..POINT_COUNT).flat_map(evaluate_point).collect::<Vec<_>>())
}

/// Compiles and runs a program that prints its outputs point by point.
fn compile_and_run(compiler: &str, flags: &[&str], file_name: &str, source: &str) -> Vec<f64> {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join(file_name), source).unwrap();
    let build =
        Command::new(compiler).args(flags).args([file_name, "-o", "program"]).current_dir(&directory).output().unwrap();
    assert!(build.status.success(), "{}", String::from_utf8_lossy(&build.stderr));
    let stdout = String::from_utf8(Command::new(directory.path().join("program")).output().unwrap().stdout).unwrap();
    transpose_outputs(&stdout.split_whitespace().map(|number| number.parse().unwrap()).collect::<Vec<_>>())
}

/// The inputs as the rows of an array literal, with the brackets of Rust or C++.
fn format_array_rows(inputs: &InputColumns, [open, close]: [char; 2]) -> String {
    let mut text = String::new();
    for point in 0..POINT_COUNT {
        let row: Vec<_> = inputs.iter().map(|input| format!("{:?}", input[point])).collect();
        writeln!(text, "{open}{}{close},", row.join(", ")).unwrap();
    }
    text
}

/// The program defines the problem's only input, `s^3 + sin(s)`, and its derivatives.
fn evaluate_emitted_rust(problem: &Problem, inputs: &InputColumns) -> Vec<f64> {
    let main = format!(
        "fn main() {{
            let k = |_, orders: [u8; 4], s: &[f64]| [s[0].powi(3) + s[0].sin(), 3.0 * s[0] * s[0] + s[0].cos(), 6.0 * s[0] - s[0].sin()][orders[0] as usize];
            for row in [{}] {{ for output in equations(&row, &k) {{ println!(\"{{output:e}}\"); }} }}
        }}",
        format_array_rows(inputs, ['[', ']'])
    );
    compile_and_run("rustc", &["--edition=2024", "-Dwarnings"], "main.rs", &(problem.to_rust() + &main))
}

/// Like [`evaluate_emitted_rust`], with the CUDA source compiled as host C++.
fn evaluate_emitted_cuda(problem: &Problem, inputs: &InputColumns) -> Vec<f64> {
    let main = format!(
        "#include <stdio.h>
        RAPHSON_FN double raphson_input(const void*, int, int order, int, int, int, double s, double, double, double) {{
            return order == 0 ? s*s*s + sin(s) : order == 1 ? 3*s*s + cos(s) : 6*s - sin(s);
        }}
        int main() {{
            const double rows[][{}] = {{ {} }};
            double out[{}];
            for (const auto& row : rows) {{ equations(row, out, nullptr); for (double value : out) printf(\"%.17e\\n\", value); }}
        }}",
        inputs.len(),
        format_array_rows(inputs, ['{', '}']),
        problem.program().equations().tape.outputs.len()
    );
    compile_and_run("c++", &["-Wall", "-Wextra", "-Werror"], "main.cpp", &(problem.to_cuda() + &main))
}

#[track_caller]
pub fn assert_all_close(label: &str, actual: &[f64], expected: &[f64]) {
    assert_eq!(actual.len(), expected.len(), "{label}");
    for (actual, expected) in actual.iter().zip(expected) {
        let tolerance = 1e-11 * expected.abs().max(1.0);
        assert!((actual - expected).abs() <= tolerance, "{label}: got {actual}, expected {expected}");
    }
}

/// Compares the Jacobian's entries with central differences, and returns the number of entries compared.
///
/// An entry is skipped if the differences at two step sizes disagree, as they do near a kink or a singularity.
#[track_caller]
fn assert_jacobian_matches_differences(kernel: &Kernel, task: &Task, inputs: &InputColumns) -> usize {
    const STEP: f64 = 1e-5;
    let equations = task.program().equations();
    let residual_count = equations.residuals.len();
    let outputs = evaluate_kernel(kernel, task, inputs);
    let mut compared_count = 0;
    for (variable_index, &variable) in equations.variables.iter().enumerate() {
        let evaluate_perturbed = |step: f64| {
            let mut perturbed = inputs.to_vec();
            for value in &mut perturbed[find_input_index(&equations.tape, Var::State(variable))] {
                *value += step;
            }
            evaluate_kernel(kernel, task, &perturbed)
        };
        let [fine, coarse] = [STEP, 2.0 * STEP].map(|step| -> Vec<f64> {
            let forward = evaluate_perturbed(step);
            let backward = evaluate_perturbed(-step);
            forward.iter().zip(backward).map(|(forward, backward)| (forward - backward) / (2.0 * step)).collect()
        });
        for residual in 0..residual_count {
            let entry_index = equations
                .jacobian
                .iter()
                .position(|entry| entry.residual == residual && entry.variable == variable_index);
            for point in 0..POINT_COUNT {
                let row = residual * POINT_COUNT + point;
                let actual = entry_index.map_or(0.0, |index| outputs[(residual_count + index) * POINT_COUNT + point]);
                let expected = fine[row];
                let scale = expected.abs().max(outputs[row].abs()).max(1.0);
                if (expected - coarse[row]).abs() < 1e-7 * scale && scale < 1e6 {
                    assert!(
                        (actual - expected).abs() < 1e-6 * scale,
                        "derivative with respect to {}: got {actual}, expected {expected}",
                        task.program().variable_name(variable)
                    );
                    compared_count += 1;
                }
            }
        }
    }
    compared_count
}

#[test]
fn all_evaluators_agree_with_each_other_and_with_differences() {
    let task = Everything::default().task();
    let problem = &task.problem;
    let equations = task.program().equations();
    let inputs = generate_random_inputs(&equations.tape, &mut ChaCha8Rng::seed_from_u64(1));
    let interpreted_kernel = Kernel::interpreted(&equations.tape);
    let generated_kernel = &problem.kernels()[0];
    assert!(format!("{generated_kernel:?}").contains("Generated"), "expected the kernel that the macro generated");

    let expected = evaluate_scalar_tape(&task, &inputs);
    let generated_outputs = evaluate_kernel(generated_kernel, &task, &inputs);
    assert_eq!(generated_outputs, evaluate_kernel(&interpreted_kernel, &task, &inputs));
    assert_all_close("the macro", &generated_outputs, &expected);
    assert_all_close("emitted Rust", &evaluate_emitted_rust(problem, &inputs), &expected);
    assert_all_close("emitted CUDA", &evaluate_emitted_cuda(problem, &inputs), &expected);

    let entry_count = equations.variables.len() * equations.residuals.len() * POINT_COUNT;
    for kernel in [&interpreted_kernel, generated_kernel] {
        assert!(assert_jacobian_matches_differences(kernel, &task, &inputs) > entry_count * 99 / 100);
    }
}

const U_VALUE: f64 = 0.3;
const X_VALUE: f64 = 0.9;
/// The leaves of random expressions, with their values.
const LEAVES: [(&str, f64); 9] = [
    ("u", U_VALUE),
    ("x", X_VALUE),
    ("u_x", -0.8),
    ("u_xx", 1.1),
    ("v", -0.4),
    ("2", 2.0),
    ("(-1)", -1.0),
    ("0", 0.0),
    ("pi", std::f64::consts::PI),
];

/// Returns the text of an expression over [`LEAVES`], and its value.
fn generate_random_expression(rng: &mut ChaCha8Rng, depth: usize) -> (String, f64) {
    if depth == 0 || rng.random_bool(0.1) {
        let (name, value) = LEAVES[rng.random_range(0..LEAVES.len())];
        return (name.to_owned(), value);
    }
    let (a, a_value) = generate_random_expression(rng, depth - 1);
    let (b, b_value) = generate_random_expression(rng, depth - 1);
    let (c, c_value) = generate_random_expression(rng, depth - 1);
    let function = Function::ALL[rng.random_range(0..Function::ALL.len())];
    match rng.random_range(0..14) {
        0 | 1 => (format!("({a} + {b})"), a_value + b_value),
        2 => (format!("({a} - {b})"), a_value - b_value),
        3 | 4 => (format!("({a}*{b})"), a_value * b_value),
        5 => (format!("({a}/(3 + sin({b})))"), a_value / (3.0 + b_value.sin())),
        6 => (format!("(-{a})"), -a_value),
        7 => (format!("({a}^2)"), a_value * a_value),
        8 => (format!("((2 + cos({a}))^{b})"), (2.0 + a_value.cos()).powf(b_value)),
        9 => (format!("max({a}, {b})"), a_value.max(b_value)),
        10 => (format!("if(u < x, {b}, {c})"), if U_VALUE < X_VALUE { b_value } else { c_value }),
        _ if matches!(function, Function::Ln | Function::Sqrt | Function::Asin | Function::Acos | Function::Sign) => {
            (format!("{}(0.5 + sin({a})/3)", function.name()), function.apply(0.5 + a_value.sin() / 3.0))
        }
        _ => (format!("{}({a})", function.name()), function.apply(a_value)),
    }
}

#[test]
fn random_expressions_have_the_expected_values_and_jacobians() {
    let mut rng = ChaCha8Rng::seed_from_u64(2);
    let mut compared_count = 0;
    for _ in 0..300 {
        let (text, expected) = generate_random_expression(&mut rng, 4);
        let task = Problem::parse(&format!("{text} = v_t")).unwrap().task();
        let tape = &task.program().equations().tape;
        let leaf_value = |var| match var {
            Var::State(variable) => {
                let variable_name = task.program().variable_name(variable);
                LEAVES.iter().find(|(name, _)| *name == variable_name).map_or(0.0, |&(_, value)| value)
            }
            // `u` is inferred to be a param if the expression has none of its derivatives.
            Var::Param(_) => U_VALUE,
            _ => X_VALUE,
        };
        let actual = tape.evaluate(leaf_value, &task, |outputs| outputs.next().unwrap());
        assert!(
            actual == expected || (actual - expected).abs() <= 1e-9 * expected.abs().max(1.0),
            "{text}: got {actual}, expected {expected}"
        );
        let inputs = generate_random_inputs(tape, &mut rng);
        compared_count += assert_jacobian_matches_differences(&task.problem.kernels()[0], &task, &inputs);
    }
    assert!(compared_count > 100_000, "only {compared_count} entries were compared");
}

#[test]
fn simd_functions_match_the_standard_library_at_edge_cases() {
    let edge_cases = [
        0.0,
        -0.0,
        1e-300,
        1e-9,
        1.0,
        std::f64::consts::PI,
        19.9,
        20.1,
        699.0,
        709.5,
        746.0,
        9e8,
        1e15,
        f64::INFINITY,
        f64::NAN,
    ];
    // Each edge case fills a whole vector, so that it takes the fast path if it is in range.
    let mut arguments: Vec<f64> =
        edge_cases.into_iter().flat_map(|value| [[value; 8], [-value; 8]]).flatten().collect();
    let mut rng = ChaCha8Rng::seed_from_u64(3);
    arguments.extend((0..4000).map(|_| rng.random_range(-1.0..1.0) * 10f64.powf(rng.random_range(-3.0..2.8))));
    for function in Function::ALL {
        let task = Problem::parse(&format!("{}(x) = u_x", function.name())).unwrap().task();
        let outputs = task.problem.kernels()[0].run(arguments.len(), &task, |var| {
            if var == Var::Coordinate(0) { Column::PerPoint(&arguments) } else { Column::Constant(0.0) }
        });
        for (&argument, &actual) in arguments.iter().zip(&outputs) {
            let expected = function.apply(argument);
            let is_close = (actual - expected).abs() <= 1e-15 * expected.abs() + 1e-31 * argument.abs().min(1e9);
            assert!(
                is_close || actual == expected || actual.is_nan() && expected.is_nan(),
                "{}({argument:e}): got {actual:e}, expected {expected:e}",
                function.name()
            );
        }
    }
}
