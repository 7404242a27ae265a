//! `raphson solve`. Tasks are solved in batches, and each batch is written and dropped before the next.

use std::time::Instant;

use raphson::{
    Error, Export, Model, OutputRow, OutputTable, Plot, Points, Problem, Quantities, Ranks, Reference, Result, Results,
    Solution, SolveOptions, Task, TaskList,
};

use crate::arguments::{GlobalArguments, SolveArguments};
use crate::console::{self, ProgressDisplay, Report};
use crate::inputs::{InputFiles, load_model};
use crate::interrupt::InterruptGuard;
use crate::solve_batches::BatchSweep;
use crate::sweep_report::SweepReport;

/// The tasks of a batch per thread, with no model and with one. Ctrl-C loses at most one batch.
const BATCH_TASKS_PER_THREAD: usize = 8;
const MODEL_BATCH_TASKS_PER_THREAD: usize = 128;

/// The files that grow with each task.
pub struct Writers {
    pub export: Option<Export>,
    table: Option<OutputTable>,
    /// The tasks that have a result.
    task_count: usize,
}

impl Writers {
    /// With no result, existing files are unchanged.
    fn finish(self) -> Result<()> {
        self.export.map_or(Ok(()), Export::finish)?;
        self.table.filter(|_| self.task_count > 0).map_or(Ok(()), OutputTable::finish)
    }

    fn append<'a>(&mut self, results: &Results, rows: impl IntoIterator<Item = OutputRow<'a>>) -> Result<()> {
        if let Some(export) = &mut self.export {
            export.append(results)?;
        }
        self.append_rows(rows, results.solutions.len())
    }

    /// `result_count` of the rows have a result.
    pub fn append_rows<'a>(
        &mut self,
        rows: impl IntoIterator<Item = OutputRow<'a>>,
        result_count: usize,
    ) -> Result<()> {
        if let Some(table) = &mut self.table {
            rows.into_iter().try_for_each(|row| table.append(row))?;
        }
        self.task_count += result_count;
        Ok(())
    }
}

pub fn run(arguments: &SolveArguments, global: &GlobalArguments, ranks: Option<&dyn Ranks>) -> Result<Report> {
    let problem = arguments.tasks.configure_problem(Problem::from_file_trusting_exact(&arguments.tasks.file)?)?;
    let base_task = arguments.tasks.build_base_task(&problem)?;
    let sweep = arguments.tasks.build_sweep(&base_task, arguments.sample, global.seed)?;
    let is_sweep = sweep.is_some();
    let tasks = sweep.unwrap_or_else(|| TaskList::single(&base_task));
    let model =
        arguments.model.as_ref().map(|path| load_model(path, &problem, arguments.bare, global.device)).transpose()?;
    let quantities = Quantities::new(&problem, &arguments.also)?;
    let points = arguments.at.as_ref().map(|path| Points::read_for(path, tasks.iter())).transpose()?;
    let references = match &arguments.reference {
        Some(path) => Reference::read(path, &tasks.iter().collect::<Vec<_>>())?,
        None => Vec::new(),
    };
    problem.check_aliases()?;
    let options = SolveOptions {
        tol: arguments.tol,
        gradient: arguments.gradient,
        quantities: Some(&quantities),
        points: points.as_ref(),
        ..SolveOptions::default()
    };
    options.check(&base_task)?;

    // The outputs are opened first, so that an invalid path fails before the solving time is spent.
    let other_paths = [&arguments.at, &arguments.model, &arguments.reference].into_iter().filter_map(Option::as_deref);
    let input_files = InputFiles::new(&problem, arguments.tasks.paths().chain(other_paths));
    let mut export =
        input_files.open_output(arguments.output.as_deref(), ranks, |path| Export::new(path, tasks.task_count()))?;
    let table = input_files.open_output(arguments.outputs.as_deref(), ranks, |path| {
        OutputTable::new(path, &problem, arguments.gradient)
    })?;
    let plot = input_files.open_output(arguments.plot.as_deref(), ranks, |path| Plot::new(path))?;
    if arguments.output.is_none() && points.is_some() && !global.json {
        export = Some(Export::to_standard_output()?);
    }
    let has_results = export.is_some() || table.is_some() || plot.is_some() || global.json;
    let is_silent = !has_results && references.is_empty() && problem.outputs().is_empty();
    let prints_outputs = !is_sweep || table.is_none() && !global.json;
    let exports_fields = arguments.output.is_some() || export.is_some();
    let mut report = SweepReport::new(&problem, is_sweep, global.json, prints_outputs);
    let writers = InterruptGuard::new(Writers { export, table, task_count: 0 }, |writers| {
        let is_writing = writers.export.is_some() || writers.table.is_some();
        let message = format!("; the {} finished tasks were written", writers.task_count);
        writers.finish().map(|()| if is_writing { message } else { String::new() })
    });

    let is_root = ranks.is_none_or(|ranks| ranks.rank() == 0);
    let new_batch_sweep = |model| BatchSweep::new(model, arguments, &tasks, points.as_ref(), exports_fields);
    let batch_sweep = model.as_ref().map(new_batch_sweep).transpose()?.flatten();
    let task_count = if batch_sweep.is_some() { 0 } else { tasks.task_count() };
    // Sending a reduced model's answers to the first rank would take longer than computing them there.
    if let Some(batch_sweep) = batch_sweep.filter(|_| is_root) {
        batch_sweep.run(&tasks, &writers, &mut report)?;
    }

    let progress = ProgressDisplay::new();
    let batch_size = choose_batch_size(model.as_ref(), ranks);
    let mut plotted = Vec::new();
    for first_index in (0..task_count).step_by(batch_size) {
        let batch: Vec<_> = tasks.iter_range(first_index..first_index + batch_size).collect();
        let on_progress = |stage, fraction: f64| {
            progress.update(stage, (first_index as f64 + fraction * batch.len() as f64) / tasks.task_count() as f64)
        };
        let start = Instant::now();
        let options = SolveOptions { progress: Some(&on_progress), ..options };
        let Some(outcomes) = solve_tasks(&batch, model.as_ref(), options, ranks)? else { continue };
        report.elapsed_seconds += start.elapsed().as_secs_f64();

        let outcomes: Vec<_> = outcomes.into_iter().map(recover_best_solution).collect();
        let indexed = || (first_index..).zip(&outcomes);
        let solutions: Vec<_> = indexed()
            .filter_map(|(index, outcome)| Some((is_sweep.then_some(index), outcome.as_ref().ok()?)))
            .collect();
        let results = Results { solutions: &solutions, quantities: &quantities, points: points.as_ref() };
        let rows = indexed().zip(&batch).map(|((index, outcome), task)| to_row(index, task, outcome.as_ref().ok()));
        writers.update(|writers| writers.append(&results, rows))?;
        for (index, outcome) in (first_index..).zip(outcomes) {
            if let Some(solution) = outcome.as_ref().ok().filter(|_| plotted.len() < Plot::MAX_TASK_COUNT) {
                plotted.extend(plot.is_some().then(|| (index, solution.clone())));
            }
            report.add_outcome(index, outcome, references.get(index))?;
        }
    }
    drop(progress);
    if !is_root {
        return Ok(Report::default());
    }
    writers.finish(Writers::finish)?;
    let report = report.finish()?;

    let solutions: Vec<_> = plotted.iter().map(|(index, solution)| (is_sweep.then_some(*index), solution)).collect();
    let plotted_references: Vec<_> = plotted.iter().filter_map(|(index, _)| references.get(*index).cloned()).collect();
    let results = Results { solutions: &solutions, quantities: &quantities, points: points.as_ref() };
    if let Some(plot) = plot
        && let Some(caption) = plot.draw_sweep(&results, &plotted_references, tasks.task_count())?
    {
        console::print_message(&format!("note: {caption}"));
    }
    if is_silent {
        console::print_message("nothing was written: add `-o OUT.csv` to keep the result");
    }
    Ok(report)
}

/// The same on every rank.
fn choose_batch_size(model: Option<&Model>, ranks: Option<&dyn Ranks>) -> usize {
    let mut thread_count = [rayon::current_num_threads() as f64];
    if let Some(ranks) = ranks {
        ranks.sum(&mut thread_count);
    }
    thread_count[0] as usize * if model.is_some() { MODEL_BATCH_TASKS_PER_THREAD } else { BATCH_TASKS_PER_THREAD }
}

/// Returns one outcome per task, or `None` on every rank but the first.
fn solve_tasks(
    tasks: &[Task],
    model: Option<&Model>,
    options: SolveOptions,
    ranks: Option<&dyn Ranks>,
) -> Result<Option<Vec<Result<Solution>>>> {
    let solve = |tasks: &[Task]| match model {
        Some(model) => model.solve_all(tasks, options),
        None => Ok(raphson::solve_all(tasks, options)),
    };
    match ranks {
        Some(ranks) => raphson::shared_sweep(ranks, tasks, solve),
        None => solve(tasks).map(Some),
    }
}

pub fn recover_best_solution(outcome: Result<Solution>) -> Result<Solution> {
    match outcome {
        Err(Error::NotConverged(best)) => Ok(*best),
        other => other,
    }
}

fn to_row<'a>(task_index: usize, task: &'a Task, solution: Option<&'a Solution>) -> OutputRow<'a> {
    OutputRow {
        task_index,
        params: task.params(),
        outputs: solution.map_or(&[], Solution::output_values),
        gradients: solution.map_or(&[], Solution::gradients),
        error_estimate: solution.map_or(f64::INFINITY, Solution::error_estimate),
        is_converged: solution.is_some_and(|solution| solution.shortfall().is_none()),
    }
}
