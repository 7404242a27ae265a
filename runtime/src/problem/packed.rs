//! The params and inputs of a batch of tasks in a flat buffer for the GPU, with the CUDA code that reads it.

use raphson_dsl::emit::cuda_function;
use raphson_dsl::{Formula, Var};

use super::input_functions::{FourierSeries, Spline};
use super::task::{InputValue, Task};

/// Each task's record is padded to a multiple of this length, so that most batches have the same shape.
const RECORD_ALIGNMENT: usize = 256;

// The tags that `inputs.cu` dispatches on.
const SERIES_TAG: usize = 0;
const SPLINE_TAG: usize = 1;
const FIRST_FORMULA_TAG: usize = 2;

#[derive(Default)]
pub(crate) struct PackedInputs {
    /// CUDA source that defines `raphson_input`.
    pub code: String,
    /// One record per task: its params, the offset of each input, then the inputs. An input starts with its tag.
    pub data: Vec<f64>,
}

impl PackedInputs {
    pub fn new(tasks: &[Task]) -> Self {
        let mut formula_sources = Vec::new();
        let records: Vec<_> = tasks.iter().map(|task| pack_task(task, &mut formula_sources)).collect();
        let record_length = records.iter().map(Vec::len).max().unwrap_or(0).next_multiple_of(RECORD_ALIGNMENT);
        let mut data = Vec::with_capacity(records.len() * record_length);
        for mut record in records {
            record.resize(record_length, 0.0);
            data.extend(record);
        }
        Self { code: emit_dispatcher(&formula_sources, tasks[0].params.len()), data }
    }
}

/// Returns the record of `task`, and appends to `formula_sources` each formula that is not yet in it.
fn pack_task(task: &Task, formula_sources: &mut Vec<String>) -> Vec<f64> {
    let param_count = task.params.len();
    let mut record = task.params.clone();
    record.resize(param_count + task.inputs.len(), 0.0);
    for (input, value) in task.inputs.iter().enumerate() {
        record[param_count + input] = record.len() as f64;
        if let Some(InputValue::Series(series)) = value.as_deref() {
            series.pack_into(&mut record);
        } else if let Some(formula) = task.formula(input) {
            let source = emit_formula(formula);
            let index = formula_sources.iter().position(|existing| *existing == source).unwrap_or_else(|| {
                formula_sources.push(source);
                formula_sources.len() - 1
            });
            record.push((FIRST_FORMULA_TAG + index) as f64);
        } else {
            task.spline(input).expect("a task with a domain has all its inputs").pack_into(&mut record);
        }
    }
    record
}

/// Fills the placeholders of `inputs.cu`.
fn emit_dispatcher(formula_sources: &[String], param_count: usize) -> String {
    let mut namespaces = String::new();
    let mut cases = String::new();
    for (index, source) in formula_sources.iter().enumerate() {
        let tag = FIRST_FORMULA_TAG + index;
        namespaces += &format!("namespace formula{index} {{{source}}}\n");
        cases += &format!("        case {tag}: return formula{index}::value(numbers, orders, at);\n");
    }
    include_str!("inputs.cu")
        .replace("$FORMULAS", &namespaces)
        .replace("$PARAMS", &param_count.to_string())
        .replace("$CASES", &cases)
}

/// Emits one function per derivative of `formula`, and a function `value` that selects one by its orders.
fn emit_formula(formula: &Formula) -> String {
    let format_argument = |var: &Var| match var {
        Var::Coordinate(argument) => format!("at[{argument}], "),
        Var::Param(index) => format!("params[{index}], "),
        Var::Normal(_) | Var::State(_) => unreachable!("a formula uses only its arguments and the params"),
    };
    let mut functions = String::new();
    let mut cases = String::new();
    for (index, (orders, tape)) in formula.derivatives.iter().enumerate() {
        let arguments: String = tape.inputs.iter().map(format_argument).collect();
        let orders = u32::from_le_bytes(orders.0);
        functions += &cuda_function(&format!("derivative{index}"), tape);
        cases += &format!(
            "    if (orders == {orders}) {{ const double in[] = {{{arguments}0.0}}; derivative{index}(in, &out, 0); }}\n"
        );
    }
    format!(
        "{functions}RAPHSON_FN double value(const double* params, int orders, const double* at) {{
    double out = nan(\"\");\n{cases}    return out;\n}}\n"
    )
}

impl FourierSeries {
    fn pack_into(&self, record: &mut Vec<f64>) {
        record.extend([SERIES_TAG as f64, self.terms.len() as f64]);
        record.extend(self.interval);
        for term in &self.terms {
            record.extend([term.mode, term.amplitude.re, term.amplitude.im]);
        }
    }
}

impl Spline {
    fn pack_into(&self, record: &mut Vec<f64>) {
        record.extend([SPLINE_TAG as f64, self.knots.len() as f64]);
        record.extend(&self.knots);
        record.extend(&self.values);
        record.extend(&self.second_derivatives);
    }
}
