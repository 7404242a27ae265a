//! Prints a program's tapes as Rust or CUDA. The printers only translate instructions: all derivation is done by now.
//!
//! Nothing that the user wrote is copied as it stands. Names become ASCII identifiers behind a prefix, and comments
//! are made from those identifiers alone.

mod cuda;
mod rust;

pub use cuda::{CUDA_PRELUDE, cuda, cuda_function};
pub use rust::{RustTarget, rust, rust_functions, rust_items};
use rustc_hash::FxHashSet;

use crate::explain::names::greek;
use crate::{Program, Support, Tape, Var};

/// A constraint's tape, with names for the function and for its inputs and outputs.
struct Listing<'a> {
    tape: &'a Tape,
    name: String,
    summary: String,
    inputs: Vec<String>,
    outputs: Vec<String>,
}

fn listings(program: &Program) -> impl Iterator<Item = Listing<'_>> {
    program.constraints.iter().enumerate().map(|(index, constraint)| {
        let axis = |axis: usize| ascii(&program.axes[axis].name);
        let pinned: Vec<_> = constraint.pins.iter().map(|pin| axis(pin.axis)).collect();
        let (name, summary) = match constraint.support {
            _ if constraint.is_equations() => ("equations".to_owned(), "The equations".to_owned()),
            Support::Join(along) => (
                format!("join_{index}"),
                format!("Smoothness along {}, across patches and periodic faces", axis(along)),
            ),
            Support::Integrand(integral) => {
                (format!("integrand_{index}"), format!("The integrand of integral{}, less its mean", integral + 1))
            }
            Support::Global => (format!("constraint_{index}"), "A constraint on all of space".to_owned()),
            Support::Domain | Support::Split(_) => {
                (format!("condition_{index}"), format!("A condition at fixed {}", pinned.join(", ")))
            }
            Support::Boundary | Support::BoxFaces | Support::Region(_) => {
                (format!("condition_{index}"), "A condition on a boundary".to_owned())
            }
        };
        let mut used_names = FxHashSet::default();
        let inputs = constraint.tape.inputs.iter().enumerate().map(|(position, &var)| {
            let name = format!("v_{}", ascii(&var_name(program, var)));
            if used_names.insert(name.clone()) { name } else { format!("v{position}{}", &name[1..]) }
        });
        let residuals = (1..=constraint.residuals.len()).map(|residual| format!("R{residual}"));
        let label_entry = |entry: &crate::JacobianEntry| {
            format!(
                "dR{}/d({})",
                entry.residual + 1,
                ascii(&program.variable_name(constraint.variables[entry.variable]))
            )
        };
        Listing {
            tape: &constraint.tape,
            name,
            summary,
            inputs: inputs.collect(),
            outputs: residuals.chain(constraint.jacobian.iter().map(label_entry)).collect(),
        }
    })
}

fn var_name(program: &Program, var: Var) -> String {
    match var {
        Var::Coordinate(axis) => program.axes[axis].name.clone(),
        Var::Normal(axis) => format!("normal_{}", program.axes[axis].name),
        Var::Param(index) => program.params[index].name.clone(),
        Var::State(variable) => program.variable_name(variable),
    }
}

/// Letters, digits and single underscores only.
fn ascii(name: &str) -> String {
    let transliterate = |c: char| match c {
        '+' => "_upper".to_owned(),
        '-' => "_lower".to_owned(),
        '.' | '_' => "_".to_owned(),
        _ if c.is_ascii_alphanumeric() => c.to_string(),
        _ => greek(c).map_or_else(|| format!("U{:X}", u32::from(c)), str::to_owned),
    };
    let transliterated: String = name.chars().map(transliterate).collect();
    transliterated.split('_').filter(|word| !word.is_empty()).collect::<Vec<_>>().join("_")
}

impl Listing<'_> {
    /// The name of a step's result.
    fn step_name(&self, step: usize) -> String {
        self.inputs.get(step).cloned().unwrap_or_else(|| format!("t{}", step - self.inputs.len()))
    }

    fn comment(&self) -> [String; 3] {
        [
            format!("{}: residuals, then their Newton rows.", self.summary),
            format!("Inputs: {}.", self.inputs.join(", ")),
            format!("Outputs: {}.", self.outputs.join(", ")),
        ]
    }
}
