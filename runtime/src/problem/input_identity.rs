//! Tells whether two tasks have the same input functions and outputs, which the fingerprint leaves out.

use std::sync::Arc;

use raphson_dsl::{MultiIndex, Var};
use sha2::{Digest, Sha256};

use super::compiled::Problem;
use super::task::{InputValue, Task};

fn compute_hash(text: &str) -> String {
    Sha256::digest(text).iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Problem {
    /// A hash of the `output` statements, without their spaces.
    pub(crate) fn compute_output_hash(&self) -> String {
        let statements =
            self.program().outputs.iter().map(|output| self.source()[output.span.range()].replace(' ', ""));
        compute_hash(&statements.collect::<Vec<_>>().join("\n"))
    }
}

impl Task {
    /// A hash of the definitions of the input functions. Equal functions that are written differently, or compiled by
    /// another release, may have different hashes.
    pub(crate) fn compute_input_hash(&self) -> String {
        if self.inputs.is_empty() {
            return String::new();
        }
        let mut definitions = Vec::new();
        for (index, input) in self.program().inputs.iter().enumerate() {
            let formula = self.formula(index);
            let tape =
                formula.and_then(|formula| formula.derivatives.iter().find(|(orders, _)| *orders == MultiIndex::NONE));
            let series = self.inputs[index].as_deref().filter(|value| matches!(value, InputValue::Series(_)));
            definitions.push(format!("{} {tape:?} {:?} {series:?}", input.name, self.spline(index)));
        }
        definitions.sort();
        compute_hash(&definitions.join("\n"))
    }

    /// Whether `other` is known to have the same inputs, because it shares their storage.
    pub(crate) fn has_same_inputs(&self, other: &Self) -> bool {
        let get_address = |input: &Option<Arc<InputValue>>| input.as_ref().map(Arc::as_ptr);
        self.inputs.is_empty()
            || std::ptr::eq(self.program(), other.program())
                && self.inputs.iter().map(get_address).eq(other.inputs.iter().map(get_address))
    }

    /// Whether the formula of any input reads a param.
    pub(crate) fn do_inputs_read_params(&self) -> bool {
        let tapes =
            (0..self.inputs.len()).filter_map(|index| self.formula(index)).flat_map(|formula| &formula.derivatives);
        tapes.flat_map(|(_, tape)| &tape.inputs).any(|var| matches!(var, Var::Param(_)))
    }
}
